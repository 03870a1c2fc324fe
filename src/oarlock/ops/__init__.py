"""The ops, a file for each family, and the functions that compose them.

Whatever a family's file defines without a leading underscore is available as `ops.<name>`.
"""

# ruff: noqa: F403

from oarlock.ops.activations import *
from oarlock.ops.adjoints import *
from oarlock.ops.axes import *
from oarlock.ops.broadcasting import *
from oarlock.ops.combiners import *
from oarlock.ops.control import *
from oarlock.ops.convolution import *
from oarlock.ops.detection import *
from oarlock.ops.einsum import *
from oarlock.ops.elementwise import *
from oarlock.ops.fourier import *
from oarlock.ops.indexing import *
from oarlock.ops.maths import *
from oarlock.ops.noise import *
from oarlock.ops.normalization import *
from oarlock.ops.operators import *
from oarlock.ops.ordering import *
from oarlock.ops.patterns import *
from oarlock.ops.pooling import *
from oarlock.ops.products import *
from oarlock.ops.quantization import *
from oarlock.ops.rearranging import *
from oarlock.ops.recurrent import *
from oarlock.ops.reduction import *
from oarlock.ops.reshaping import *
from oarlock.ops.resize import *
from oarlock.ops.sampling import *
from oarlock.ops.scans import *
from oarlock.ops.shapes import *
from oarlock.ops.slicing import *
from oarlock.ops.solvers import *
from oarlock.ops.sources import *
from oarlock.ops.windows import *
