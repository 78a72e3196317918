"""The library versions that a run records."""

import sys

import pytest
import xgboost

from nrsim.store.versions import get_installed_versions


def test_get_installed_versions_reports_imported_xgboost():
    assert get_installed_versions()["xgboost"] == xgboost.__version__


@pytest.mark.parametrize("last_installed", ["3.0.1", "3.1.1"])
def test_get_installed_versions_reports_last_installed_xgboost_distribution(
    tmp_path, monkeypatch, last_installed
):
    for name, version in {"xgboost": "3.0.1", "xgboost_cpu": "3.1.1"}.items():
        metadata_directory = tmp_path / f"{name}-{version}.dist-info"
        metadata_directory.mkdir()
        (metadata_directory / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")
    package_directory = tmp_path / "xgboost"
    package_directory.mkdir()
    (package_directory / "__init__.py").touch()
    (package_directory / "VERSION").write_text(f"{last_installed}\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "xgboost")
    assert get_installed_versions.__wrapped__()["xgboost"] == last_installed
