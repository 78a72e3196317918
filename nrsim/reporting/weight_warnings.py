"""Warn when a method's merging, propensity floor or trimming affects much of the total weight."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from nrsim.base.arrays import FloatArray
from nrsim.results.quoting import quote_name
from nrsim.results.summary import RunSummary
from nrsim.simulation.estimate_schema import SHARE_COLUMNS

WEIGHT_FRACTION_THRESHOLD = 0.05
MAX_WEIGHT_WARNINGS = 12
_MESSAGE_TEMPLATES = {
    "merged": "merges classes or categories that hold {:.0%} of the weight",
    "floored": "loses {:.0%} of the weight to the floor on propensities",
    "trimmed": "moves {:.0%} of the weight by trimming",
}


def iter_weight_warnings(
    method_name: str, fractions: Mapping[str, float], suffix: str = ""
) -> Iterator[str]:
    """Yield a warning for each of `fractions` that reaches `WEIGHT_FRACTION_THRESHOLD`.

    Args:
        method_name: The method to name.
        fractions: Fractions of the total weight, keyed by "merged", "floored" or "trimmed".
        suffix: Text to insert before the final period.
    """
    for diagnostic, template in _MESSAGE_TEMPLATES.items():
        if (fraction := fractions.get(diagnostic, 0)) >= WEIGHT_FRACTION_THRESHOLD:
            yield f"Warning: {quote_name(method_name)} {template.format(fraction)}{suffix}."


def list_mean_weight_warnings(
    scenario_names: Sequence[str],
    method_names: Sequence[str],
    mean_fractions: Mapping[str, FloatArray],
) -> list[str]:
    """Return up to `MAX_WEIGHT_WARNINGS` warnings, each naming a method's worst scenario.

    `mean_fractions` has each diagnostic's mean over replications, shape (scenario, method).
    """
    warnings: list[str] = []
    for method_index, method_name in enumerate(method_names):
        for diagnostic, values in mean_fractions.items():
            fractions = np.nan_to_num(values[:, method_index])
            suffix = f", on average in {quote_name(scenario_names[int(fractions.argmax())])}"
            other_count = int((fractions >= WEIGHT_FRACTION_THRESHOLD).sum()) - 1
            if other_count > 0:
                suffix += f" (and {WEIGHT_FRACTION_THRESHOLD:.0%} or more in {other_count:,} more)"
            warnings += iter_weight_warnings(method_name, {diagnostic: fractions.max()}, suffix)
    if (omitted_count := len(warnings) - MAX_WEIGHT_WARNINGS) > 0:
        warnings[MAX_WEIGHT_WARNINGS:] = [f"There are {omitted_count:,} more such warnings."]
    return warnings


def list_run_weight_warnings(summary: RunSummary) -> list[str]:
    """Return `list_mean_weight_warnings` for the scenarios and methods of a run."""
    # A method has the same weights for every estimand, so the first one suffices.
    mean_fractions = {
        diagnostic: summary.measures[column][:, :, 0]
        for diagnostic, column in SHARE_COLUMNS.items()
    }
    scenario_names = [scenario.name for scenario in summary.scenarios]
    return list_mean_weight_warnings(scenario_names, summary.manifest.methods, mean_fractions)
