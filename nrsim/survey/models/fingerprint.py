"""Fingerprints of a user's scikit-learn estimator, which keep a run from mixing two versions of it.

`compute_signature` labels the estimator's random streams, so its output must never change, and it
does not follow imports beyond the first module. `find_dependency_versions` covers all the code that
the estimator can reach.
"""

import copyreg
import dis
import hashlib
import importlib.util
import inspect
import json
import sys
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import suppress
from functools import cache, partial
from importlib import metadata
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import CodeType, FunctionType, LazyImportType, MethodType, ModuleType
from typing import Any

import numpy as np
lazy from sklearn.base import clone

from nrsim.base.errors import RunError

# The key of the estimator's own hash in `find_dependency_versions`. Run directories store it.
OWN_CODE_KEY = "own code and settings"
# The version of a user's module is this prefix and a hash of its source.
SOURCE_VERSION_PREFIX = "source "
# Every run already records the versions of these packages.
_RECORDED_PACKAGES = {"nrsim", "numpy", "scipy", "pandas", "numba", "xgboost", "sklearn"}
# These attributes of a fitted hyperparameter search hold timings, which differ in every fit.
_TIMING_ATTRIBUTES = ("cv_results_", "refit_time_")
# The hash uses each moved module's released name, so that runs that plug in `nrsim.Tree` resume.
_RELEASED_MODULE_NAMES = {"nrsim.survey.models.tree.estimator": "nrsim.models.tree.estimator"}

# Each module's spec and version at the time that this process first found it imported.
_imported_versions: dict[str, tuple[object, str]] = {}
# Cached because it reads the file list of every installed package.
_get_package_distributions = cache(metadata.packages_distributions)


def compute_signature(estimator: Any) -> str:
    """Return the class name of `estimator`, with a hash of its parameters and user-defined code.

    Unlike a repr or a pickle, the signature is the same in every process.
    """
    serialized = json.dumps(_serialize_object(estimator, _get_components))
    return f"{type(estimator).__name__}-{_hash_bytes(serialized.encode())[:12]}"


def find_dependency_versions(estimator: Any) -> dict[str, str]:
    """Return the version of each module that `estimator` may import, without importing any.

    A library's version is its release, and a user module's is a hash of its source. The entry
    `OWN_CODE_KEY` is a hash of the estimator's parameters, code and reachable state.
    """
    # Cloning drops the estimator's own fitted state, so any that remains affects its predictions.
    # If cloning fails, fitting will report the error.
    with suppress(Exception):
        estimator = clone(estimator)
    collector = _ImportCollector()
    serialized = json.dumps(_serialize_object(estimator, collector.get_components))
    versions: dict[str, str] = {}
    while pending_names := collector.module_names - versions.keys():
        for name in pending_names:
            versions[name], code = _compile_module(name)
            parent_name = name.rpartition(".")[0]
            collector.module_names.add(parent_name or name)
            if code:
                collector.scan_code(code, name if _is_package(name) else parent_name)
        # After `import package.module` anywhere, any code can use `package.module` as an attribute.
        for name, version in versions.items():
            if version.startswith(SOURCE_VERSION_PREFIX) and _is_package(name):
                collector.module_names.update(
                    f"{name}.{attribute}" for attribute in collector.referenced_names
                )
    module_versions = {name: versions[name] for name in sorted(versions) if versions[name]}
    return {OWN_CODE_KEY: _hash_bytes(serialized.encode())} | module_versions


def check_dependencies_unchanged(versions: Mapping[str, str]) -> None:
    """Check that this worker has the module `versions` that the driver found.

    Raises:
        RunError: If a module differs on disk, or was imported when it had another version.
    """
    for name, version in versions.items():
        if _read_module_version(name)[0] != version:
            raise RunError(
                f"module {name}, which a plugin imports, has changed since the run began, or is "
                "missing or different on a worker. Completed replications are kept; restore the "
                "module and resume the run."
            )
        if spec := getattr(sys.modules.get(name), "__spec__", None):
            if name not in _imported_versions or _imported_versions[name][0] is not spec:
                _imported_versions[name] = spec, version
            if _imported_versions[name][1] != version:
                raise RunError(f"a worker imported {name} before it changed; restart the workers")


def resolve_lazy_import(value: Any) -> Any:
    """Return `value`, or the object that it imports if it is an unresolved `lazy import`."""
    return value.resolve() if isinstance(value, LazyImportType) else value


# User code that is pickled by value for the workers includes its globals, which may be lazy.
copyreg.pickle(LazyImportType, lambda proxy: (resolve_lazy_import, (proxy.resolve(),)))


def _serialize_object(
    value: Any, get_components: Callable[[Any], list[Any]], ancestor_ids: tuple[int, ...] = ()
) -> Any:
    """Convert `value` to nested lists of JSON scalars.

    Args:
        value: Any object.
        get_components: Returns the objects that determine a nonscalar object.
        ancestor_ids: The ids of the objects that contain `value`, to detect reference cycles.
    """
    value = resolve_lazy_import(value)
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if id(value) in ancestor_ids:
        return "itself"
    return [
        _serialize_object(component, get_components, (*ancestor_ids, id(value)))
        for component in get_components(value)
    ]


def _get_components(value: Any) -> list[Any]:
    """Return the objects that determine the signature of the nonscalar `value`."""
    match value:
        case np.ndarray() | np.generic():
            return [value.tolist()]
        case np.random.RandomState():
            return [value.get_state()]
        case Mapping():
            pairs = ([str(key), item] for key, item in value.items())
            return sorted(pairs, key=lambda pair: pair[0])
        case Set():
            return sorted(map(repr, value))
        case list() | tuple():
            return list(value)
        case ModuleType():
            return _get_module_components(value)
        case CodeType():
            return [value.co_code.hex(), value.co_names, value.co_consts]
        case partial():
            return [value.func, value.args, value.keywords]
        case MethodType():
            return [value.__func__, value.__self__]
        case staticmethod() | classmethod():
            return [value.__func__]
        case property():
            return [value.fget]
        case FunctionType() | type():
            return _get_definition_components(value)
    if hasattr(value, "get_params"):
        return [type(value), value.get_params(deep=False)]
    if hasattr(value, "to_dict"):
        # The repr of a long DataFrame is truncated.
        return [value.to_dict()]
    state: Any = vars(value) if hasattr(value, "__dict__") else repr(value).partition(" at 0x")[0]
    if hasattr(value, "rvs") and isinstance(state, dict):
        # A scipy distribution refers to numpy's global generator, which a search does not use.
        state = {name: item for name, item in state.items() if name != "_random_state"}
    return [type(value), getattr(value, "__name__", None) or state]


def _get_definition_components(definition: FunctionType | type) -> list[Any]:
    """Identify a function or class by name and module if importable, and otherwise by content."""
    module = sys.modules.get(definition.__module__)
    if module and module.__name__ != "__main__" and "<" not in definition.__qualname__:
        return [definition.__qualname__, module]
    if isinstance(definition, type):
        # scikit-learn and abc add attributes to every subclass.
        attributes = {
            name: attribute
            for name, attribute in vars(definition).items()
            if not name.startswith(("_abc", "set_", "_sklearn"))
            and (isinstance(attribute, FunctionType) or not name.startswith("__"))
        }
        return [definition.__qualname__, definition.__bases__, attributes]
    code = definition.__code__
    global_values = {name: definition.__globals__.get(name) for name in _iterate_names(code)}
    closure_values = [cell.cell_contents for cell in definition.__closure__ or ()]
    return [code, definition.__defaults__, definition.__kwdefaults__, closure_values, global_values]


def _iterate_names(code: CodeType) -> Iterator[str]:
    """Yield the global and attribute names in `code` and its nested code objects."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_names(constant)


def _get_module_components(module: ModuleType) -> list[Any]:
    """Identify a user's module by its source, and a library, which has a version, by its name."""
    package = module.__name__.partition(".")[0]
    path = getattr(module, "__file__", None) or ""
    is_library = package == "nrsim" or package in sys.stdlib_module_names or _is_installed(path)
    if is_library or not path.endswith(".py"):
        return [package]
    return [inspect.getsource(module)]


class _ImportCollector:
    """Collects the modules that an estimator refers to, while the estimator is serialized.

    Attributes:
        module_names: Candidate module names. Some may be attributes, or may not exist.
        referenced_names: Every global and attribute name in the code scanned so far.
    """

    def __init__(self) -> None:
        self.module_names: set[str] = set()
        self.referenced_names: set[str] = set()

    def get_components(self, value: Any) -> list[Any]:
        """Extend `_get_components` with the state that a signature omits, and record modules."""
        if isinstance(value, ModuleType):
            if _find_module_spec(value.__name__) or not hasattr(value, "__file__"):
                self.module_names.add(value.__name__)
                return [_RELEASED_MODULE_NAMES.get(value.__name__, value.__name__)]
            # The module was loaded from a path, and cannot be found by name.
            return [{name: item for name, item in vars(value).items() if not name.startswith("__")}]
        components = _get_components(value)
        if isinstance(value, CodeType):
            self.scan_code(value, "")
        elif isinstance(value, type):
            if not isinstance(components[1], ModuleType):
                setters = {
                    name: method
                    for name, method in vars(value).items()
                    if name.startswith("set_") and not name.endswith("_request")
                }
                components.append(setters)
        elif isinstance(value, property):
            components.append(value.fset)
        elif isinstance(value, FunctionType):
            if not isinstance(components[1], ModuleType):
                components.append(vars(value))
        elif hasattr(value, "get_params"):
            state = getattr(value, "__dict__", {})
            is_fitted = any(name.endswith("_") or name == "_Booster" for name in state)
            if is_fitted:
                components.append(
                    {name: item for name, item in state.items() if name not in _TIMING_ATTRIBUTES}
                )
        elif hasattr(value, "to_csv"):
            # Unlike `to_dict`, this keeps the row order and rows with duplicate labels.
            components.append(value.to_csv())
        elif isinstance(value, np.random.Generator):
            components.append(value.bit_generator.state)
        elif type(value).__module__.startswith(("sklearn.", "xgboost.")):
            # A fitted tree's state is available only through the pickle protocol.
            with suppress(TypeError):
                return [type(value), value.__reduce_ex__(2)[1:3]]
        else:
            # This covers a cached or compiled function, and an object with slots.
            attribute_names = ("__wrapped__", "pyfunc", *getattr(type(value), "__slots__", ()))
            components += [getattr(value, name, None) for name in attribute_names]
        return components

    def scan_code(self, code: CodeType, package: str) -> None:
        """Record the names and imports in `code`, resolving relative imports from `package`."""
        self.referenced_names.update(code.co_names)
        self.module_names.update(_iterate_imports(code, package))
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                self.scan_code(constant, package)


def _iterate_imports(code: CodeType, package: str) -> Iterator[str]:
    """Yield the name of each module that `code` may import, not counting its nested code."""
    instructions = [item for item in dis.get_instructions(code) if item.opname != "EXTENDED_ARG"]
    # The two instructions before IMPORT_NAME load its relative level and its `from` list.
    for level, from_list, instruction in zip(
        instructions, instructions[1:], instructions[2:], strict=False
    ):
        if instruction.opname == "IMPORT_NAME":
            with suppress(ImportError):
                name = importlib.util.resolve_name("." * level.argval + instruction.argval, package)
                yield name
                yield from (f"{name}.{member}" for member in from_list.argval or ())
    if {"import_module", "__import__"} & set(code.co_names):
        # With a dynamic import, any string constant that is a dotted name may be a module.
        for constant in code.co_consts:
            if isinstance(constant, str) and all(map(str.isidentifier, constant.split("."))):
                yield constant


def _compile_module(name: str) -> tuple[str, CodeType | None]:
    """Return the version of module `name`, and its compiled source, without executing it.

    The code is None if the source is invalid; importing the module will report that error.
    """
    version, source = _read_module_version(name)
    with suppress(SyntaxError, ValueError):
        return version, compile(source, name, "exec", dont_inherit=True)
    return version, None


def _read_module_version(name: str) -> tuple[str, bytes]:
    """Return the version of module `name`, and its source if it is a user's Python module.

    The version is empty if the module does not exist, or if every run records its version anyway.
    """
    package = name.partition(".")[0]
    if package in _RECORDED_PACKAGES or package in sys.stdlib_module_names:
        return "", b""
    if not (spec := _find_module_spec(name)):
        return "", b""
    if _is_installed(spec.origin or "") and (release := _get_release(package)):
        return release, b""
    get_data = getattr(spec.loader, "get_data", None)
    content = get_data(spec.origin) if get_data else b""
    source = content if isinstance(spec.loader, SourceFileLoader) else b""
    return SOURCE_VERSION_PREFIX + _hash_bytes(content), source


def _find_module_spec(name: str) -> ModuleSpec | None:
    """Find module `name` like `importlib.util.find_spec`, but without importing its parents."""
    parent_name, _, child_name = name.rpartition(".")
    with suppress(ImportError, ValueError):
        if not parent_name:
            return importlib.util.find_spec(name)
        if (parent := _find_module_spec(parent_name)) and parent.submodule_search_locations:
            return PathFinder.find_spec(child_name, list(parent.submodule_search_locations))
    return None


def _is_package(name: str) -> bool:
    return bool((spec := _find_module_spec(name)) and spec.submodule_search_locations)


def _is_installed(path: str) -> bool:
    return "site-packages" in path or "dist-packages" in path


@cache
def _get_release(package: str) -> str:
    """Return the versions of the distributions that provide the top-level `package`, or ""."""
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    distributions = _get_package_distributions().get(package, ())
    return " ".join(sorted(set(map(metadata.version, distributions))))


def _hash_bytes(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
