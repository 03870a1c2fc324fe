"""Marks for tests that need what only some operating systems have."""

import os
import sys

import pytest

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
on_posix = pytest.mark.skipif(os.name != "posix", reason="needs fork, modes of files or links")
on_windows = pytest.mark.skipif(sys.platform != "win32", reason="needs Windows")
