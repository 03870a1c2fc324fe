import pytest


@pytest.fixture
def guard_pages(monkeypatch):
    """A kernel that reads or writes past the end of a buffer crashes."""
    monkeypatch.setenv("OARLOCK_GUARD_PAGES", "after")
