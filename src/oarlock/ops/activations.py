"""Activation functions, as compositions of elementwise primitives."""

import math

from oarlock.ir import Value
from oarlock.ops.elementwise import Operand, erf, maximum, minimum, sigmoid, tanh, where


def relu(x: Value) -> Value:
    return maximum(x, 0)


def clip(x: Value, low: Operand, high: Operand) -> Value:
    return minimum(maximum(x, low), high)


def leaky_relu(x: Value, slope: Operand) -> Value:
    return where(x > 0, x, x * slope)


def hard_sigmoid(x: Value, slope: float = 1 / 6, offset: float = 0.5) -> Value:
    return clip(x * slope + offset, 0, 1)


def hard_swish(x: Value) -> Value:
    return x * hard_sigmoid(x)


def swish(x: Value) -> Value:
    return x * sigmoid(x)


def gelu(x: Value, approximate: bool = False) -> Value:
    if approximate:
        return x * (tanh(x * (x * x * 0.044715 + 1) * math.sqrt(2 / math.pi)) * 0.5 + 0.5)
    return x * (erf(x * math.sqrt(0.5)) * 0.5 + 0.5)
