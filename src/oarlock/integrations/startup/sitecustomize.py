"""`oarlock exec` puts this folder on PYTHONPATH, so that the program's child processes use Oarlock too."""

import sys
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

sys.path[:] = [folder for folder in sys.path if Path(folder) != Path(__file__).parent]

# The environment's own module of this name, which this one has hidden.
this = sys.modules.pop(__name__)
with suppress(ImportError):
    import_module(__name__)
sys.modules.setdefault(__name__, this)

if find_spec("oarlock"):  # another environment's Python may not have it
    import_module("oarlock.integrations.on_import").follow_parent()
