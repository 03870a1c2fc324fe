"""Marks for tests that need what only some operating systems have."""

import os
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
on_posix = pytest.mark.skipif(os.name != "posix", reason="needs processes or files as on POSIX")
on_windows = pytest.mark.skipif(sys.platform != "win32", reason="needs Windows")


def _can_link():
    """Windows asks for a privilege, and Wine only pretends."""
    with tempfile.TemporaryDirectory() as folder, suppress(OSError):
        Path(folder, "link").symlink_to("nowhere")
        return Path(folder, "link").is_symlink()
    return False


HAS_LINKS = _can_link()
with_links = pytest.mark.skipif(not HAS_LINKS, reason="needs symbolic links")
