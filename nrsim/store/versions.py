"""The library versions that a run records, and that its workers and later drivers must match."""

import platform
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from importlib import metadata, util
from pathlib import Path

import nrsim

# A different release of any of these may change an estimate.
NUMERICAL_LIBRARIES = ("nrsim", "numpy", "scipy", "pandas", "numba", "xgboost", "scikit-learn")


@cache
def get_installed_versions() -> dict[str, str]:
    """Return the versions of Python and the libraries, read without importing the libraries."""
    versions = {"nrsim": nrsim.__version__, "python": platform.python_version()}
    for library in (*NUMERICAL_LIBRARIES[1:], "pyarrow", "dask", "distributed"):
        distribution_names = ("xgboost-cpu", library) if library == "xgboost" else (library,)
        installed_versions = (
            distribution.version
            for name in distribution_names
            for distribution in metadata.distributions(name=name)
        )
        versions[library] = next(installed_versions, "absent")
    # xgboost and xgboost-cpu install into one directory. If both are installed, only the VERSION
    # file shows which was installed last.
    if (spec := util.find_spec("xgboost")) and spec.origin:
        with suppress(OSError):
            versions["xgboost"] = Path(spec.origin).with_name("VERSION").read_text("utf-8").strip()
    return versions


def select_numerical_versions(versions: Mapping[str, str]) -> dict[str, str]:
    """Return the entries of `versions` for `NUMERICAL_LIBRARIES`."""
    return {library: versions.get(library, "absent") for library in NUMERICAL_LIBRARIES}
