"""Fixtures for every test package."""

import gc
from pathlib import Path

import pytest

import nrsim

SHARED_DIRECTORY = Path(__file__).resolve().parents[2] / "shared"


def pytest_configure(config):
    # Hypothesis looks for the owners of its generators, and cannot see frozen ones.
    config.addinivalue_line("filterwarnings", "ignore:It looks like `register_random` was passed")


def pytest_collection_finish():
    """Exempt the imported modules from garbage collection, which would traverse them repeatedly."""
    gc.freeze()


@pytest.fixture(scope="session")
def shared():
    """The directory of NHIS records and reference values, which cannot ship with the project."""
    if not SHARED_DIRECTORY.is_dir():
        pytest.skip("../shared is absent: it holds NHIS records, which the project may not ship")
    return SHARED_DIRECTORY


@pytest.fixture
def skip_reports(monkeypatch):
    """Make `nrsim.run` skip report.html, whose figures take most of a small run's time."""
    monkeypatch.setattr(nrsim.Run, "save_report", lambda self, path=None: None)
