"""The former home of these names, until nothing imports them from here."""

# ruff: noqa: F403
from oarlock.ops.axes import *
from oarlock.ops.rearranging import *
from oarlock.ops.reshaping import *
from oarlock.ops.slicing import *
