"""A process that loads a model and runs it once. Its task, and then its outputs and peak, are pickled."""

import os
import pickle
import sys

from benchmarks.engines import LOADERS, peak_mb

if __name__ == "__main__":
    answer = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # what an engine prints must not mix with the answer
    engine, path, settings, feeds, is_static = pickle.load(sys.stdin.buffer)
    outputs = LOADERS[engine](path, settings, feeds if is_static else None)(feeds)
    pickle.dump((outputs, peak_mb()), answer)
    answer.flush()
    os._exit(0)  # the clock stops at the first result, not after the engine has tidied up
