"""Tools for testing ops, gradients and rewrite rules. Oarlock's own suite is written with them."""

from oarlock.testing.checks import (
    TOLERANCES,
    Case,
    assert_close,
    cases,
    check_gradient,
    check_output,
    random_array,
)
from oarlock.testing.configs import OpConfig, ProgramConfig, TensorConfig
from oarlock.testing.scanner import ScanReport, check_passes, remaining_ops, scan

__all__ = [
    "TOLERANCES",
    "Case",
    "OpConfig",
    "ProgramConfig",
    "ScanReport",
    "TensorConfig",
    "assert_close",
    "cases",
    "check_gradient",
    "check_output",
    "check_passes",
    "random_array",
    "remaining_ops",
    "scan",
]
