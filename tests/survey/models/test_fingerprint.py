"""An estimator's fingerprint covers all the code and state that it can reach, and nothing else."""

import importlib
import subprocess
import sys
from importlib import metadata

import numpy as np
import pandas as pd
import pytest
from scipy.stats import uniform
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV, RandomizedSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import nrsim
from nrsim.base.errors import RunError
from nrsim.study.plugins import load_plugin
from nrsim.survey.models.fingerprint import (
    OWN_CODE_KEY,
    check_dependencies_unchanged,
    compute_signature,
    find_dependency_versions,
)

PLUGIN_SOURCE = """
import functools, importlib
from sklearn.base import BaseEstimator
import my_direct
import my_package.used
from my_constants import SCALE
from my_unused import Other

@functools.cache
def get_cached():
    return 1

class Custom(BaseEstimator):
    def fit(self, X, y):
        from my_lazy import inner
        import typer, yaml
        importlib.import_module("my_dynamic")
        return my_direct.f() + my_package.used.N + SCALE + get_cached() + self.set_up()

    def set_up(self):
        return 3

    def predict(self, X): ...

custom = Custom()
"""
SOURCE_FILES = {
    "plugin.py": PLUGIN_SOURCE,
    "my_direct.py": "def f():\n    import my_indirect\n    return 1",
    "my_indirect.py": "N = 1",
    "my_constants.py": "SCALE = 1",
    "my_unused.py": "Other = 1",
    "my_dynamic.py": "N = 1",
    "my_package/__init__.py": "N = 1",
    "my_package/used.py": "N = 1",
    "my_package/unreachable.py": "N = 1",
    "my_lazy/__init__.py": "raise SystemExit('the dependency scan must not import this module')",
    "my_lazy/inner.py": "from .sub.leaf import N",
    "my_lazy/sub/leaf.py": "N = 1",
}
EDITABLE_FILES = [
    name for name, text in SOURCE_FILES.items() if "1" in text and "unused" not in name
]
SIGNATURE_SCRIPT = """
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from nrsim.survey.models.fingerprint import compute_signature

def sign_pipeline(function, alpha=1):
    return compute_signature(make_pipeline(FunctionTransformer(function), Ridge(alpha)))

def sign_subclass(shift):
    class Base(Ridge):
        SHIFT = shift
    class Shifted(Base):
        def predict(self, x):
            return super().predict(x) + self.SHIFT
    return compute_signature(Shifted())

signatures = [
    sign_pipeline(lambda x: x + 1),
    sign_pipeline(lambda x: x + 2),
    sign_pipeline(lambda x: x + 1, 2),
]
for k in (1, 2):
    signatures += [
        sign_pipeline((lambda n: lambda x: x[:, :n])(k)),
        sign_pipeline(lambda x, n=k: x * n),
        sign_pipeline(lambda x: x - k),
        sign_subclass(k),
    ]
"""
X = np.arange(8.0)[:, None]


@pytest.fixture
def find_versions(tmp_path, monkeypatch):
    """Return a function that edits a file, then finds the versions as a new process would."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    for name, text in SOURCE_FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)

    def unload_modules():
        for name in [name for name in sys.modules if name.startswith("my_")]:
            del sys.modules[name]

    def edit_and_find(name="plugin.py", old="", new=""):
        (tmp_path / name).write_text(SOURCE_FILES[name].replace(old, new))
        unload_modules()
        importlib.invalidate_caches()
        return find_dependency_versions(load_plugin(tmp_path / "plugin.py").estimators["custom"])

    yield edit_and_find
    unload_modules()


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [*((name, "1", "2") for name in EDITABLE_FILES), ("plugin.py", "return 3", "return 4")],
)
def test_dependency_versions_change_with_reachable_code(find_versions, name, old, new):
    is_unchanged = find_versions() == find_versions(name, old, new)
    assert is_unchanged == (name == "my_package/unreachable.py")


def test_dependency_versions_treat_lazy_and_eager_imports_alike(find_versions):
    imports = "lazy import my_direct\nlazy import my_package.used\nlazy from my_constants"
    assert find_versions("plugin.py", imports.replace("lazy ", ""), imports) == find_versions()


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("my_unused.py", "1", "2"),
        ("plugin.py", "class Custom", "import json\nsecond = 2\n\nclass Custom"),
        ("plugin.py", "custom = Custom()", "other = Custom()\ncustom = Custom()"),
    ],
)
def test_dependency_versions_ignore_other_estimators_and_modules(find_versions, name, old, new):
    assert find_versions() == find_versions(name, old, new)


def test_dependency_versions_identify_library_by_release(find_versions):
    versions = find_versions()
    assert versions["typer"] == metadata.version("typer")
    assert versions["yaml"] == metadata.version("PyYAML")
    assert not any(name.startswith(("sklearn", "functools")) for name in versions)


def test_check_dependencies_unchanged_rejects_edited_and_stale_modules(find_versions, tmp_path):
    versions = find_versions()
    del versions[OWN_CODE_KEY]
    check_dependencies_unchanged(versions)
    (tmp_path / "my_direct.py").write_text("def f(): return 2")
    with pytest.raises(RunError, match=r"module my_direct, .* has changed"):
        check_dependencies_unchanged(versions)
    estimator = load_plugin(tmp_path / "plugin.py").estimators["custom"]
    new_version = find_dependency_versions(estimator)["my_direct"]
    with pytest.raises(RunError, match="imported my_direct before it changed"):
        check_dependencies_unchanged({"my_direct": new_version})


def test_fingerprint_of_scipy_distribution_depends_only_on_parameters():
    def compute_fingerprint(scale):
        # Advance the global generator, whose state differs in every process.
        np.random.random()
        search = RandomizedSearchCV(Ridge(), {"alpha": uniform(0, scale)}, random_state=1)
        return compute_signature(search), find_dependency_versions(search)

    assert compute_fingerprint(1) == compute_fingerprint(1) != compute_fingerprint(2)


@pytest.mark.parametrize(
    "make_state",
    [
        lambda scale: Ridge().fit(X, X[:, 0] * scale),
        lambda scale: RandomForestRegressor(2, random_state=0).fit(X, X[:, 0] * scale),
        lambda scale: GridSearchCV(Ridge(), {"alpha": [1]}, cv=2).fit(X, X[:, 0] * scale),
        lambda value: pd.Series([value, 5], index=[0, 0]),
        np.random.default_rng,
    ],
)
def test_dependency_versions_include_state_captured_by_closure(make_state):
    def find_closure_versions(argument):
        state = make_state(argument)
        return find_dependency_versions(
            make_pipeline(FunctionTransformer(lambda _: state), Ridge())
        )

    assert find_closure_versions(1) == find_closure_versions(1) != find_closure_versions(2)


def test_dependency_versions_ignore_fitted_state_of_estimator_itself():
    pipeline = make_pipeline(Ridge())
    assert find_dependency_versions(pipeline) == find_dependency_versions(pipeline.fit(X, X[:, 0]))


def test_fingerprint_of_tree_equals_that_of_release_0_2_0():
    assert compute_signature(nrsim.Tree()) == "Tree-513e01b4d013"
    assert find_dependency_versions(nrsim.Tree()) == {OWN_CODE_KEY: "f6760ce229c34229"}


@pytest.mark.slow
def test_signature_depends_on_parameters_and_code_but_not_process():
    namespace = {"__name__": "__main__"}
    exec(SIGNATURE_SCRIPT, namespace)
    signatures = namespace["signatures"]
    command = [sys.executable, "-c", SIGNATURE_SCRIPT + "print(*signatures)"]
    assert subprocess.check_output(command, text=True).split() == signatures
    assert len(set(signatures)) == len(signatures) == 11
