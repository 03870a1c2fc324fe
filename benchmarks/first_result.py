"""A process that loads a model and runs it once. What to run comes in pickled, and the outputs go out so."""

import os
import pickle
import sys

from benchmarks.engines import LOADERS

if __name__ == "__main__":
    answer = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # what an engine prints must not mix with the answer
    engine, path, settings, feeds = pickle.load(sys.stdin.buffer)
    pickle.dump(LOADERS[engine](path, settings, feeds)(feeds), answer)
    answer.flush()
    os._exit(0)  # the clock stops at the first result, not after the engine has tidied up
