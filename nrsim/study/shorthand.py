"""Expansion of a method's shorthand keys, such as `trim = 4`, into its full settings."""

from typing import Any, NamedTuple

from nrsim.base.errors import KeyPath, SettingError, format_unknown_name
from nrsim.survey.method import Method


class StepShorthand(NamedTuple):
    """The meaning of a shorthand key: the setting `key` of a weighting step of this `kind`."""

    kind: str
    key: str


# The order of the entries is the order in which their steps are applied.
STEP_SHORTHANDS = {
    "response_model": StepShorthand("nonresponse", "model"),
    "outcome_model": StepShorthand("nonresponse", "outcome_model"),
    "covariates": StepShorthand("nonresponse", "covariates"),
    "classes": StepShorthand("nonresponse", "classes"),
    "min_respondents": StepShorthand("nonresponse", "min_respondents"),
    "max_factor": StepShorthand("nonresponse", "max_factor"),
    "floor": StepShorthand("nonresponse", "floor"),
    "trim": StepShorthand("trim", "cap"),
    "rake": StepShorthand("calibrate", "margins"),
}
SHORTHAND_KEYS = [*STEP_SHORTHANDS, "doubly_robust", "bootstrap"]
# Values that are equivalent to omitting the key.
DISABLED_VALUES = {"rake": [], "doubly_robust": False, "bootstrap": 0}


def expand_shorthand(table: dict[str, Any]) -> tuple[dict[str, Any], dict[KeyPath, str]]:
    """Replace the shorthand keys in a method's `table` by `steps`, `estimator` and `replicates`.

    Returns:
        The expanded table, and the shorthand key that produced each new key path. Error messages
        use the latter to name the key that the user wrote.

    Raises:
        SettingError: A key is unknown, or conflicts with another.
    """
    shorthands = {
        key: table[key]
        for key in SHORTHAND_KEYS
        if key in table and not _is_disabled(key, table[key])
    }
    method = {key: value for key, value in table.items() if key not in SHORTHAND_KEYS}
    _validate_keys(shorthands, method)
    origins: dict[KeyPath, str] = {}
    if "doubly_robust" in shorthands:
        method["estimator"] = {"kind": "doubly_robust", "model": shorthands["outcome_model"]}
        origins["estimator", "model"] = "outcome_model"
        if "response_model" not in shorthands:
            del shorthands["outcome_model"]
    if "bootstrap" in shorthands:
        method["replicates"] = {"kind": "bootstrap", "count": shorthands["bootstrap"]}
        origins["replicates", "count"] = origins["replicates",] = "bootstrap"
    for key, (kind, step_key) in STEP_SHORTHANDS.items():
        if key not in shorthands:
            continue
        steps = method.setdefault("steps", [])
        if not steps or steps[-1]["kind"] != kind:
            steps.append({"kind": kind})
            origins["steps", len(steps) - 1] = key
        steps[-1][step_key] = shorthands[key]
        origins["steps", len(steps) - 1, step_key] = key
    return method, origins


def _is_disabled(key: str, value: Any) -> bool:
    """Return whether `value` disables `key`. Types are compared too, since False == 0."""
    disabled_value = DISABLED_VALUES.get(key)
    return type(value) is type(disabled_value) and value == disabled_value


def _validate_keys(shorthands: dict[str, Any], method: dict[str, Any]) -> None:
    """Check a method's `shorthands` against each other and its remaining keys, `method`."""
    for key in method:
        if key not in Method.model_fields:
            valid_keys = [*Method.model_fields, *SHORTHAND_KEYS]
            raise SettingError(format_unknown_name("key", key, valid_keys), key=(key,))
    for key in shorthands:
        if problem := _find_conflict(key, shorthands, method):
            raise SettingError(problem, key=(key,))


def _find_conflict(key: str, shorthands: dict[str, Any], method: dict[str, Any]) -> str | None:
    """Return an error message if the shorthand `key` is invalid in this method."""
    has_response_model = "response_model" in shorthands
    if key == "outcome_model" and "doubly_robust" in shorthands and not has_response_model:
        return None  # Only the estimator uses the model, so it adds no step.
    full_key = {"doubly_robust": "estimator", "bootstrap": "replicates"}.get(key, "steps")
    if full_key in method:
        return f"this method has `{full_key}`; move this setting there"
    if key == "doubly_robust" and shorthands[key] is not True:
        return "this should be true or false"
    if key == "doubly_robust" and "outcome_model" not in shorthands:
        return "this needs an outcome_model; name one"
    if key == "outcome_model" and not has_response_model:
        alternative = "remove it" if "estimator" in method else "doubly_robust = true"
        return f"nothing uses its predictions; add a response_model, or {alternative}"
    is_nonresponse_key = key in STEP_SHORTHANDS and STEP_SHORTHANDS[key].kind == "nonresponse"
    if is_nonresponse_key and not has_response_model:
        return f"{key} applies to a response_model; name one"
    return None
