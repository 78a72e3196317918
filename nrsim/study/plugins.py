"""Plugin files: Python files that define scikit-learn estimators and weighting functions.

Loading a plugin runs its code, so only a function argument or a flag can name one. A study file
cannot.
"""

import ast
import hashlib
import runpy
import traceback
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import FunctionType
from typing import Any

from nrsim.base.errors import InputError
from nrsim.survey.models.fingerprint import compute_signature, resolve_lazy_import
from nrsim.survey.models.plugin import is_estimator


@dataclass(frozen=True)
class PluginFile:
    """The objects that a plugin file defines. Each dict is keyed by variable name.

    Attributes:
        source_hash: The SHA-256 hash of the whole file.
        estimators: The scikit-learn estimators, which can be used as models.
        functions: The functions, which can be used as weighting steps.
        definition_hashes: For each object, a hash of the statements that define it.
    """

    source_hash: str
    estimators: dict[str, Any]
    functions: dict[str, Any]
    definition_hashes: dict[str, str] = field(default_factory=dict)


def load_plugin(path: Path) -> PluginFile:
    """Run the Python file at `path`, and collect its top-level estimators and functions.

    Raises:
        InputError: The file does not exist, raises an exception, or defines no such object.
    """
    if not path.is_file():
        raise InputError(f"{path}: no such plugin file")
    source = path.read_bytes()
    try:
        # No module of this name can be imported, so cloudpickle serializes the code by value.
        variables = runpy.run_path(str(path), run_name="nrsim_plugin")
        variables = {name: resolve_lazy_import(value) for name, value in variables.items()}
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        line_numbers = [frame.lineno for frame in frames if frame.filename == str(path)]
        location = f"{path}, line {line_numbers[-1]}" if line_numbers else path
        raise InputError(f"{location}: {type(error).__name__}: {error}") from error
    estimators = {name: value for name, value in variables.items() if is_estimator(value)}
    functions = {
        name: value
        for name, value in variables.items()
        if isinstance(value, FunctionType | partial)
    }
    if not (estimators or functions):
        example = "my_forest = RandomForestRegressor(min_samples_leaf=20)"
        raise InputError(
            f"{path}: defines no estimator or function; add a line such as `{example}`"
        )
    statements = ast.parse(source).body
    hashes = {name: _hash_definition(name, statements) for name in estimators | functions}
    return PluginFile(hashlib.sha256(source).hexdigest(), estimators, functions, hashes)


def build_plugin_from_objects(objects: Iterable[Any]) -> PluginFile:
    """Wrap estimator and function `objects` as a plugin, keyed by their signatures.

    A run directory stores an object that was passed from Python as its signature, so this plugin
    resolves the names in a stored study.
    """
    estimators, functions = {}, {}
    for value in objects:
        if is_estimator(value):
            estimators[compute_signature(value)] = value
        else:
            functions[compute_signature(value)] = value
    return PluginFile("", estimators, functions)


def _hash_definition(variable: str, statements: list[ast.stmt]) -> str:
    """Hash the top-level `statements` on which `variable` may depend, directly or transitively.

    Editing an unrelated estimator in the same file therefore leaves the hash unchanged.
    """
    required_names = {variable}
    dependencies: list[ast.stmt] = []
    while True:
        previous_count = len(dependencies)
        dependencies = [
            statement for statement in statements if _find_mutated_names(statement) & required_names
        ]
        if len(dependencies) == previous_count:
            break
        required_names.update(*map(_find_names, dependencies))
    return hashlib.sha256("\n".join(map(ast.unparse, dependencies)).encode()).hexdigest()[:16]


def _find_mutated_names(statement: ast.stmt) -> set[str]:
    """Return the names that `statement` may bind or mutate, as `generator.seed(3)` does."""
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name}
    if isinstance(statement, ast.Assign):
        return set().union(*map(_find_names, statement.targets))
    return _find_names(statement)


def _find_names(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
