"""The summary's tables, with a row for each method and a column group for each scenario.

Their footnotes are here too, and are shared by every output format and by the figures.
"""

import math
from collections.abc import Sequence

import numpy as np

from nrsim.base.arrays import FloatArray
from nrsim.base.text import sanitize_label
from nrsim.reporting.labels import (
    build_method_labels,
    build_scenario_labels,
    describe_estimand,
    list_abbreviation_notes,
)
from nrsim.reporting.table import ColumnGroup, DisplayTable, TableCell, TableColumn
from nrsim.results.control_variates import MIN_FIT_REPLICATIONS
from nrsim.results.quoting import quote_name
from nrsim.results.summary import RunSummary
from nrsim.simulation.estimate_schema import COUNT_COLUMN_DEFAULTS, SHARE_COLUMNS

UNRELIABLE_MARKER = "\N{DAGGER}"
_REPLICATE_ACRONYMS = {"brr": "BRR", "sdr": "SDR"}
# Each measure's heading and number of decimals, which is None if it is in the outcome's units.
_COLUMN_FORMATS = {
    "relative_bias": ("Rel. bias %", 2),
    "bias": ("Bias", None),
    "rrmse": ("RRMSE %", 2),
    "rmse": ("RMSE", None),
    "mse": ("MSE", None),
    "efficiency": ("Efficiency", 0),
    "empirical_se": ("Empirical SE", None),
    "failed": ("Failed", 0),
    "coverage": ("Coverage %", 1),
    "se_relative_error": ("SE error %", 1),
    "interval_width": ("Width", None),
    "response_rate": ("Response %", 1),
    "design_effect": ("Design effect", 2),
    "largest_factor": ("Largest factor", 2),
    "classes": ("Classes", 1),
    "merged_classes": ("Merged", 2),
    **{column: (f"{name.capitalize()} share", 3) for name, column in SHARE_COLUMNS.items()},
}
# The title of the table that compares a measure with its published values.
_PUBLISHED_TABLE_TITLES = {
    "relative_bias": "Bias",
    "rrmse": "Root mean squared error",
    "bias": "Bias, in the outcome's units",
    "rmse": "Root mean squared error, in the outcome's units",
    "mse": "Mean squared error",
    "efficiency": "Efficiency: mean squared error as a percentage of the full sample's",
    "rrmse_difference": "RRMSE difference",
    "rmse_difference": "RMSE difference",
}
_STEP_DIAGNOSTICS = (*COUNT_COLUMN_DEFAULTS, *SHARE_COLUMNS.values())
_HIDDEN_IF_ZERO = ("failed", *_STEP_DIAGNOSTICS)


class SummaryTableBuilder:
    """Build the tables of one estimand. Each method returns a list, and omits empty tables.

    Attributes:
        title: The estimand's label and its true value, or its range over `scenario_indices`.
    """

    def __init__(
        self, summary: RunSummary, scenario_indices: Sequence[int], estimand_index: int
    ) -> None:
        self._summary = summary
        self._scenario_indices = list(scenario_indices)
        self._estimand_index = estimand_index
        self._scenario_labels = build_scenario_labels(summary)
        self._method_cells = [TableCell(label) for label in build_method_labels(summary)]
        self._is_unreliable = summary.is_unreliable[:, :, estimand_index]
        true_values = summary.measures["truth"][self._scenario_indices, 0, estimand_index]
        low, high = _format_true_value(true_values.min()), _format_true_value(true_values.max())
        label = describe_estimand(summary.manifest.targets[estimand_index])
        self.title = f"{label} (true value {low if low == high else f'{low} to {high}'})"

    def build_accuracy_tables(self) -> list[DisplayTable]:
        """Tabulate bias and RMSE, with a separate table for each measure that is published."""
        published_measures = [
            name.removeprefix("published_")
            for name, values in self._summary.measures.items()
            if name.startswith("published_")
            and np.isfinite(values[self._scenario_indices, :, self._estimand_index]).any()
        ]
        main_measures = ("relative_bias", "rrmse")
        if set(main_measures).isdisjoint(published_measures):
            tables = self._build_table("Bias and RMSE", *main_measures, "failed")
        else:
            tables = self._build_published_table("relative_bias", "failed")
            tables += self._build_published_table("rrmse")
        for measure in published_measures:
            if measure not in main_measures:
                tables += self._build_published_table(measure)
        return tables

    def build_interval_tables(self, include_width: bool = False) -> list[DisplayTable]:
        """Tabulate coverage and the relative error of linearized and replicate standard errors."""
        measures = ["coverage", "se_relative_error"]
        if include_width:
            measures.append("interval_width")
        replicate_title = f"95% {get_replicate_label(self._summary)} intervals"
        return [
            *self._build_table("95% intervals", *measures),
            *self._build_table(replicate_title, *(f"replicate_{name}" for name in measures)),
        ]

    def build_difference_tables(self) -> list[DisplayTable]:
        """Tabulate the paired differences in bias and RMSE from the baseline."""
        baseline_label = self._method_cells[self._summary.baseline_index].value
        title = f"Difference from {quote_name(baseline_label)}"
        return self._build_table(title, "relative_bias_difference", "rrmse_difference")

    def build_weight_tables(self) -> list[DisplayTable]:
        """Tabulate the response rate and the weight diagnostics."""
        measures = "response_rate", "design_effect", "largest_factor", *_STEP_DIAGNOSTICS
        return self._build_table("Averages over replications", *measures)

    def _build_published_table(self, measure: str, *extra_measures: str) -> list[DisplayTable]:
        title = _PUBLISHED_TABLE_TITLES.get(measure, measure.replace("_", " ").capitalize())
        return self._build_table(title, measure, f"published_{measure}", *extra_measures)

    def _build_table(self, title: str, *measures: str) -> list[DisplayTable]:
        """Return a list of one table of `measures`, or an empty list if it would have no column."""
        groups = []
        for scenario_index in self._scenario_indices:
            candidates = (self._build_column(measure, scenario_index) for measure in measures)
            if columns := [column for column in candidates if column]:
                groups.append(ColumnGroup(self._scenario_labels[scenario_index], columns))
        if not groups:
            return []
        label_column = TableColumn("Method", self._method_cells, is_text=True)
        return [DisplayTable([label_column], tuple(groups), title)]

    def _build_column(self, measure: str, scenario_index: int) -> TableColumn | None:
        """Return `measure`'s column, or None if it has no values, or is a count of only zeros."""
        measures = self._summary.measures
        if measure not in measures:
            return None
        measure = self._summary.resolve_measure(measure, scenario_index, self._estimand_index)
        all_methods = scenario_index, slice(None), self._estimand_index
        values = measures[measure][all_methods]
        is_hidden_if_zero = measure in _HIDDEN_IF_ZERO and f"published_{measure}" not in measures
        if not (values > 0 if is_hidden_if_zero else ~np.isnan(values)).any():
            return None

        is_published = measure.startswith("published_")
        base_measure = measure.removeprefix("replicate_").removesuffix("_difference")
        default_format = base_measure.replace("_", " ").capitalize(), 2
        heading, decimals = _COLUMN_FORMATS.get(base_measure, default_format)
        if is_published:
            heading, decimals = "Published", _count_decimals(measures[measure])
        mcse = measures[f"{measure}_mcse"][all_methods] if f"{measure}_mcse" in measures else None
        if base_measure == "coverage" and mcse is not None:
            mcse = mcse.clip(min=0.1)  # in a long run, the MCSE of 100% would print as 0.0
        cells = format_cells(values, mcse, decimals)

        if measure != "failed" and not is_published:
            is_marked = self._is_unreliable[scenario_index]
            if measure.endswith("_difference"):
                is_marked = is_marked | is_marked[self._summary.baseline_index]
            for row in np.flatnonzero(is_marked & ~np.isnan(values)):
                cells[row] = cells[row]._replace(value=UNRELIABLE_MARKER + cells[row].value)
        return TableColumn(heading, cells)


def format_number(value: float, decimals: int) -> str:
    """Format `value` with `decimals`, or to 3 significant digits at extreme scales."""
    if math.isnan(value):
        return "n/a"
    if abs(value) >= 1e10 or decimals > 8:
        return f"{value:.3g}"
    return f"{value:z,.{decimals}f}"


def format_cells(
    values: FloatArray, mcse: FloatArray | None = None, decimals: int | None = 2
) -> list[TableCell]:
    """Format a column of `values` and their `mcse`, all with the same number of decimals.

    Up to two decimals are added if the largest MCSE would otherwise print as 0. If `decimals` is
    None, it is chosen to give the largest MCSE two significant digits, or the largest value four,
    whichever takes fewer decimals.
    """
    if mcse is None:
        return [TableCell(format_number(value, decimals or 0)) for value in values.tolist()]
    max_mcse = mcse[mcse > 0].max(initial=0)
    if decimals is None:
        max_value = max(np.abs(values[np.isfinite(values)]), default=0)
        decimals = max(1 - math.floor(math.log10(max(max_mcse, max_value / 100) or 0.1)), 0)
    if max_mcse:
        decimals = min(max(decimals, -math.floor(math.log10(max_mcse))), decimals + 2)
    return [
        TableCell(
            format_number(value, decimals),
            "" if math.isnan(error) else f"({format_number(error, decimals)})",
        )
        for value, error in zip(values.tolist(), mcse.tolist(), strict=True)
    ]


def get_replicate_label(summary: RunSummary) -> str:
    """Return the display name of the run's replicate weights, such as "jackknife" or "BRR"."""
    return _REPLICATE_ACRONYMS.get(summary.replicate_kind, summary.replicate_kind)


def describe_standard_errors(summary: RunSummary) -> str:
    """Return a sentence on how the run's standard errors were estimated."""
    if summary.manifest.begun_in_format_1:
        note = "The standard errors that nrsim 0.1.0 stored treat the fitted propensities as known"
    else:
        note = "Standard errors are by Taylor linearization (approximate for flexible models)"
    if "replicate_intervals" in summary.measures:
        note += f"; {get_replicate_label(summary)} standard errors repeat the weighting steps"
    return f"{note}."


def describe_control_variates(summary: RunSummary) -> str:
    """Return a sentence on whether the control variates that the study requests were applied."""
    is_corrected = summary.uses_control_variates[np.isfinite(summary.measures["bias"])]
    if not is_corrected.any():
        return (
            "Control variates are not used: "
            f"they must be stored for at least {MIN_FIT_REPLICATIONS} replications."
        )
    scope = "" if is_corrected.all() else " where possible"
    return f"Bias and RMSE use control variates{scope}; summary.csv also has uncorrected values."


def format_published_note(summary: RunSummary) -> str:
    """Return the study's note on its published values, or "" if it has no note or no values."""
    note = summary.manifest.published_note
    if not note or "published_rrmse" not in summary.measures:
        return ""
    return f"On the published figures: {sanitize_label(' '.join(note.split()), 600)}"


def list_marker_notes(summary: RunSummary, scenario_indices: Sequence[int]) -> list[str]:
    """Return notes that explain `UNRELIABLE_MARKER` and abbreviated labels, if either occurs."""
    notes = []
    if (summary.is_unreliable & np.isfinite(summary.measures["bias"])).any():
        notes.append(
            f"{UNRELIABLE_MARKER} Failed too often to rank: "
            "the value is conditional on success, and may be optimistic."
        )
    return notes + list_abbreviation_notes(summary, scenario_indices)


def list_footnotes(summary: RunSummary, include_intervals: bool) -> list[str]:
    """Return the notes for the accuracy tables, and for the interval tables if requested."""
    measures = summary.measures
    notes = ["Monte Carlo standard errors are in parentheses."]
    if "control_variates" in measures:
        notes.append(describe_control_variates(summary))
    if "published_rrmse" in measures and (source := summary.manifest.published_source):
        notes.append(f"Published: {sanitize_label(source, 300).rstrip('.')}.")
    if (np.isnan(measures["relative_bias"]) & np.isfinite(measures["bias"])).any():
        notes.append("Where the true value is zero, bias and RMSE are in the outcome's units.")
    if measures["failed"].any():
        notes.append("Failed: replications with no estimate, which the other measures exclude.")
    if include_intervals:
        notes.append(
            "SE error: relative error of the estimated against the empirical standard error."
        )
        notes.append(describe_standard_errors(summary))
    return notes


def _format_true_value(value: float) -> str:
    return f"{round(value):,.12g}" if abs(value) >= 1e5 else f"{value:,.6g}"


def _count_decimals(values: FloatArray) -> int:
    """Return the fewest decimals, up to 4, that represent all finite `values` exactly."""
    values = values[np.isfinite(values)]
    for decimals in range(4):
        if np.allclose(values, values.round(decimals), rtol=0, atol=1e-9):
            return decimals
    return 4
