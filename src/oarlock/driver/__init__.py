"""From a source to a program: the pipeline, variants, the hub, the cache and assembling."""
