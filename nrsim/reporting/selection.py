"""Select the scenarios and estimands that fit in a table or a figure."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from nrsim.base.errors import InputError, format_unknown_name
from nrsim.base.labels import Estimand, select_scenarios
from nrsim.results.summary import RunSummary

# Limits on a figure's panels, and on their method rows in total, for one estimand. They apply only
# if the caller names no scenarios.
MAX_FIGURE_PANELS = 36
MAX_FIGURE_ROWS = 600
# A figure shows several estimands only if their panels number at most this in total.
_MAX_MULTI_ESTIMAND_PANELS = 12
_MAX_FIGURE_ESTIMANDS = 4
# Matches the variables in a domain label such as "region=north, sex=f".
_DOMAIN_VARIABLE_PATTERN = re.compile(r"(?:^|, )([^=,]+)=")


class DisplaySelection(NamedTuple):
    """The scenarios and estimands to display, as indices into a `RunSummary`'s arrays."""

    scenario_indices: Sequence[int]
    estimand_indices: Sequence[int]

    def with_all_scenarios(self, summary: RunSummary) -> DisplaySelection:
        return self._replace(scenario_indices=range(len(summary.scenarios)))

    def describe_omissions(self, summary: RunSummary) -> str:
        """Return a sentence such as "Showing 3 of 9 scenarios.", or "" if nothing is omitted."""
        phrases = [
            f"{len(indices):,} of {len(items):,} {noun}"
            for indices, items, noun in (
                (self.scenario_indices, summary.scenarios, "scenarios"),
                (
                    self.estimand_indices,
                    summary.manifest.targets,
                    "estimands (outcomes and domains)",
                ),
            )
            if len(indices) < len(items)
        ]
        return f"Showing {' and '.join(phrases)}." if phrases else ""


def select_for_tables(
    summary: RunSummary, max_pairs: int | None = None, max_estimands: int | None = None
) -> DisplaySelection:
    """Select at most `max_pairs` (scenario, estimand) pairs and `max_estimands` estimands.

    Whole-population estimands come first. The domains of one statistic and grouping are selected
    either all together or not at all. A limit of None means no limit.
    """
    scenario_indices = range(len(summary.scenarios))[:max_pairs]
    estimands = summary.manifest.targets
    limit = max_estimands or len(estimands)
    if max_pairs:
        limit = min(limit, max_pairs // len(scenario_indices))
    groups = defaultdict(list)
    for index, (outcome, statistic, domain) in enumerate(estimands):
        groups[outcome, statistic, *_DOMAIN_VARIABLE_PATTERN.findall(domain)].append(index)
    estimand_indices: list[int] = []
    for group in sorted(groups.values(), key=lambda group: estimands[group[0]].domain != "all"):
        if len(estimand_indices) + len(group) <= limit:
            estimand_indices += group
    return DisplaySelection(scenario_indices, estimand_indices or [0])


def select_for_figure(
    summary: RunSummary, scenarios: Sequence[str] | str | None = None, **filters: str | None
) -> DisplaySelection:
    """Select the panels of a figure.

    Args:
        summary: The run's summary.
        scenarios: Scenario names. By default, as many as fit.
        filters: Required values of `Estimand`'s fields. `domain` defaults to "all".

    Raises:
        InputError: If a scenario, a filter or its value is unknown.
    """
    requested_names = [scenarios] if isinstance(scenarios, str) else list(scenarios or ())
    names = {scenario.name for scenario in select_scenarios(summary.scenarios, requested_names)}
    scenario_indices = [
        index for index, scenario in enumerate(summary.scenarios) if scenario.name in names
    ]
    if not requested_names:
        max_panels = min(MAX_FIGURE_PANELS, MAX_FIGURE_ROWS // len(summary.manifest.methods))
        scenario_indices = scenario_indices[:max_panels]
    estimands = dict(enumerate(summary.manifest.targets))
    has_overall_estimand = any(estimand.domain == "all" for estimand in estimands.values())
    if filters.get("domain") is None and has_overall_estimand:
        filters["domain"] = "all"
    for field, value in filters.items():
        if field not in Estimand._fields:
            options = ("scenarios", "methods", *Estimand._fields)
            raise InputError(format_unknown_name("option", field, options))
        if value is None:
            continue
        valid_values = dict.fromkeys(getattr(estimand, field) for estimand in estimands.values())
        if value not in valid_values:
            raise InputError(format_unknown_name(field, value, valid_values))
        estimands = {
            index: estimand
            for index, estimand in estimands.items()
            if getattr(estimand, field) == value
        }
    estimand_count = min(_MAX_MULTI_ESTIMAND_PANELS // len(scenario_indices), _MAX_FIGURE_ESTIMANDS)
    return DisplaySelection(scenario_indices, list(estimands)[: max(estimand_count, 1)])
