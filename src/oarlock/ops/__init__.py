"""The ops, a file for each family, and the functions that compose them."""

from oarlock.ir import Value
from oarlock.ops.activations import *
from oarlock.ops.control import *
from oarlock.ops.convolution import *
from oarlock.ops.einsum import *
from oarlock.ops.elementwise import *
from oarlock.ops.indexing import *
from oarlock.ops.movement import *
from oarlock.ops.normalization import *
from oarlock.ops.pooling import *
from oarlock.ops.products import *
from oarlock.ops.recurrent import *
from oarlock.ops.reduction import *
from oarlock.ops.resize import *
from oarlock.ops.shapes import *
from oarlock.ops.sources import *
from oarlock.ops.windows import *


def _apply(function: str, *operands: Operand) -> Value:
    return matmul(*operands) if function == "matmul" else FUNCTIONS[function](*operands)


Value.apply = _apply
