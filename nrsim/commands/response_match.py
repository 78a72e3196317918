"""Compare a study's simulated response rates with those of its real sample, by subgroup."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from itertools import combinations, pairwise, product
from math import prod
from typing import NamedTuple

import numpy as np
import pandas as pd

from nrsim.base.arrays import BoolArray, FloatArray, IntArray, compute_rounded_quantiles
from nrsim.base.labels import MISSING_LABEL, format_value_label
from nrsim.base.text import sanitize_label
from nrsim.preprocessing.columns import ColumnEvaluator
from nrsim.preprocessing.groups import group_rows
from nrsim.preprocessing.real_sample.training_sample import TrainingSample
from nrsim.reporting.display import format_columns
from nrsim.simulation.builder import SimulationBuilder
from nrsim.simulation.scenario import Scenario
from nrsim.survey.variance.taylor import compute_between_psu_variance

OVERALL_GROUP = "everyone"
# A numeric covariate with more distinct values than this is binned at its quintiles.
MAX_UNBINNED_VALUES = 10
# A subgroup is compared only if it has at least this many fielded cases.
MIN_GROUP_SIZE = 10
MIN_CROSSED_GROUP_SIZE = 30
# Pairs are formed from this many covariates, the baseline method's first.
MAX_PAIRED_COVARIATES = 8
MAX_CROSSED_CELLS = 200
MAX_DISPLAYED_GROUPS = 6
COMPARISON_COLUMNS = [
    "scenario",
    "phase",
    "group",
    "asked",
    "real",
    "standard_error",
    "simulated",
    "z",
]


class _Subgroups(NamedTuple):
    """One partition into subgroups, coded alike in the real sample and the population."""

    labels: Sequence[str]
    sample_codes: IntArray
    population_codes: IntArray
    min_size: int = MIN_GROUP_SIZE


class _ObservedRate(NamedTuple):
    """A subgroup's base-weighted response rate in the real sample, with Kish's effective size."""

    code: int
    case_count: int
    effective_size: float
    rate: float
    standard_error: float


def compare_response_rates(
    builder: SimulationBuilder, sample: TrainingSample, scenarios: Mapping[str, Scenario]
) -> pd.DataFrame | None:
    """Compare the real and the expected simulated response rate in each subgroup.

    Returns:
        A table of `COMPARISON_COLUMNS` with a row for each of `scenarios`, each phase and each
        subgroup, or None if there are no rows. `z` is the simulated rate minus the real one, in
        standard errors. The largest absolute values come first.
    """
    rows = []
    for phase_index, phase_name in enumerate(builder.study.schedule.phase_names):
        row_patterns, partitions = _build_partitions(builder, sample, phase_index)
        observed_rates = [
            list(_iter_observed_rates(sample, phase_index, subgroups)) for subgroups in partitions
        ]
        for scenario_name, scenario in scenarios.items():
            if scenario.design.expected_nonprobability_size:
                continue
            counts = builder.planner.compute_expected_counts(
                scenario.design, scenario.responses[:phase_index]
            )
            expected = [
                np.bincount(row_patterns, weights).astype(np.float64)
                for weights in (counts, counts * scenario.responses[phase_index].propensities)
            ]
            for subgroups, rates in zip(partitions, observed_rates, strict=True):
                rows += [
                    (scenario_name, phase_name, *comparison)
                    for comparison in _iter_comparisons(subgroups, rates, *expected)
                ]
    if not rows:
        return None
    table = pd.DataFrame(rows, columns=COMPARISON_COLUMNS)
    return table.sort_values("z", key=lambda z: -z.abs(), kind="stable", ignore_index=True)


def format_response_match(table: pd.DataFrame) -> Iterator[str | pd.DataFrame]:
    """Yield a heading, and the worst subgroups of the scenario in `table` that matches best.

    The other scenarios of a sweep differ from the real sample on purpose, so they are omitted.
    """
    best_scenario = str((table["z"] ** 2).groupby(table["scenario"]).mean().idxmin())
    rows = table[table["scenario"] == best_scenario]
    is_overall = rows["group"] == OVERALL_GROUP
    subgroup_rows = rows[~is_overall]
    label = sanitize_label(best_scenario, None)
    if len(rows) < len(table):
        label += ", the scenario that matches best"
    mismatch_count = (subgroup_rows["z"].abs() > 2).sum()
    yield (
        f"Response rates in the real sample, and in {label}.\n"
        f"Subgroups that differ by over 2 standard errors: {mismatch_count:,} of"
        f" {len(subgroup_rows):,}. The largest differences come first."
    )

    displayed = pd.concat([subgroup_rows.head(MAX_DISPLAYED_GROUPS), rows[is_overall]])
    # Show the denominator of z, which can exceed the subgroup's own standard error.
    denominators = (displayed["simulated"] - displayed["real"]) / displayed["z"]
    displayed["standard_error"] = denominators.fillna(displayed["standard_error"])
    formats = {"phase": ""} if rows["phase"].ne("").any() else {}
    formats |= {"group": "", "asked": ",d"}
    formats |= dict.fromkeys(["real", "standard_error", "simulated"], ".1%")
    yield format_columns(displayed, formats)


def _iter_comparisons(
    subgroups: _Subgroups,
    observed_rates: Sequence[_ObservedRate],
    expected_counts: FloatArray,
    expected_respondents: FloatArray,
) -> Iterator[tuple[str, int, float, float, float, float]]:
    """Yield the `COMPARISON_COLUMNS` from `group` on, for each subgroup that the population has.

    `expected_counts` and `expected_respondents` give each covariate pattern's expected number of
    people who enter the phase, and who respond in it.
    """
    group_count = len(subgroups.labels)
    denominators = np.bincount(subgroups.population_codes, expected_counts, group_count)
    numerators = np.bincount(subgroups.population_codes, expected_respondents, group_count)
    for code, case_count, effective_size, real_rate, standard_error in observed_rates:
        if not denominators[code]:
            continue
        simulated_rate = numerators[code] / denominators[code]
        # The estimated standard error is 0 if all or none responded, so the binomial one at the
        # simulated rate is a lower bound.
        binomial_error = np.sqrt(abs(simulated_rate * (1 - simulated_rate)) / effective_size)
        z = (simulated_rate - real_rate) / max(standard_error, binomial_error, 1e-6)
        yield subgroups.labels[code], case_count, real_rate, standard_error, simulated_rate, z


def _iter_observed_rates(
    sample: TrainingSample, phase_index: int, subgroups: _Subgroups
) -> Iterator[_ObservedRate]:
    """Yield the real response rate of each subgroup that has enough fielded cases."""
    is_fielded = sample.dispositions.eligible_respondents[phase_index]
    responded = sample.dispositions.responded[phase_index]
    # The rate is a parameter of the response mechanism, not of this finite population. Inclusion
    # probabilities of 0 remove the finite population correction.
    psu_stage = sample.design.sample.stages[0]
    psu_stage = psu_stage._replace(probabilities=0 * psu_stage.probabilities)
    with_replacement = replace(sample.design.sample, stages=(psu_stage,))
    case_counts = np.bincount(subgroups.sample_codes[is_fielded])
    for code in np.flatnonzero(case_counts >= subgroups.min_size).tolist():
        weights = sample.design.weights * (is_fielded & (subgroups.sample_codes == code))
        weights /= weights.sum()
        rate = float(weights @ responded)
        residuals = np.array([weights * (responded - rate)])
        [variance] = compute_between_psu_variance(with_replacement, residuals)
        effective_size = 1 / float(weights @ weights)
        yield _ObservedRate(code, case_counts[code], effective_size, rate, np.sqrt(variance))


def _build_partitions(
    builder: SimulationBuilder, sample: TrainingSample, phase_index: int
) -> tuple[IntArray, list[_Subgroups]]:
    """Return each population row's covariate pattern, and the partitions to compare in a phase.

    They are the overall group, each covariate, pairs of covariates, and the crossing of all those
    that the baseline method uses. Their `population_codes` are by pattern.
    """
    by_name = dict(_iter_covariate_subgroups(builder, sample, phase_index))
    row_patterns = np.zeros(len(builder.columns), np.int64)
    for subgroups in by_name.values():
        keys = row_patterns * len(subgroups.labels) + subgroups.population_codes
        row_patterns = pd.factorize(keys)[0]
    pattern_rows = np.zeros(row_patterns.max() + 1, np.int64)
    pattern_rows[row_patterns] = np.arange(len(row_patterns))
    by_name = {
        name: subgroups._replace(population_codes=subgroups.population_codes[pattern_rows])
        for name, subgroups in by_name.items()
    }

    baseline = builder.methods[builder.baseline_name]
    required = builder.study.schedule.get_required_covariates(baseline, builder.models)
    baseline_names = tuple(name for name in required if name in by_name)
    crossed_names = list(dict.fromkeys([*baseline_names, *by_name]))[:MAX_PAIRED_COVARIATES]
    crossings = [
        reduce(_cross_subgroups, (by_name[name] for name in names))
        for names in dict.fromkeys([baseline_names, *combinations(crossed_names, 2)])
        if len(names) > 1 and prod(len(by_name[name].labels) for name in names) <= MAX_CROSSED_CELLS
    ]
    overall = _Subgroups([OVERALL_GROUP], np.zeros(len(sample), np.int64), 0 * pattern_rows)
    return row_patterns, [overall, *by_name.values(), *crossings]


def _cross_subgroups(outer: _Subgroups, inner: _Subgroups) -> _Subgroups:
    return _Subgroups(
        [", ".join(labels) for labels in product(outer.labels, inner.labels)],
        outer.sample_codes * len(inner.labels) + inner.sample_codes,
        outer.population_codes * len(inner.labels) + inner.population_codes,
        MIN_CROSSED_GROUP_SIZE,
    )


def _iter_covariate_subgroups(
    builder: SimulationBuilder, sample: TrainingSample, phase_index: int
) -> Iterator[tuple[str, _Subgroups]]:
    """Yield the name and the partition of each covariate that is known in the phase.

    Covariates that no fit uses are included, since they are where a fit is likely to be wrong.
    """
    study = builder.study
    population_columns = builder.columns
    is_fielded = sample.dispositions.eligible_respondents[phase_index]
    names = list(study.schedule.get_known_covariates(phase_index))
    for scenario in study.settings.scenarios.values():
        if fit := study.schedule.find_propensity_fits(scenario).get(phase_index):
            names += fit.covariates
    for name in filter(sample.file.has_variable, dict.fromkeys(names)):
        sample_columns = sample.load_columns([name])
        sample_values = sample_columns[name]
        population_values = population_columns[name]
        if (
            isinstance(sample_values, pd.Categorical)
            or isinstance(population_values, pd.Categorical)
            or name in study.settings.population.categorical
            or len(pd.unique(sample_values[is_fielded])) <= MAX_UNBINNED_VALUES
        ):
            yield name, _group_by_category(name, sample_columns, population_columns)
        else:
            yield name, _group_by_quintile(name, sample_values, population_values, is_fielded)


def _group_by_category(
    name: str, sample_columns: ColumnEvaluator, population_columns: ColumnEvaluator
) -> _Subgroups:
    """Partition by the values of column `name`, matching the two sources' categories by label."""
    sample_groups = group_rows(sample_columns, [name], len(sample_columns))
    population_groups = group_rows(population_columns, [name], len(population_columns))
    labels = pd.Index([*sample_groups.named_labels, *population_groups.named_labels]).unique()
    sample_codes, population_codes = (
        labels.get_indexer(pd.Index(groups.named_labels))[groups.codes]
        for groups in (sample_groups, population_groups)
    )
    return _Subgroups(list(labels), sample_codes, population_codes)


def _group_by_quintile(
    name: str, sample_values: FloatArray, population_values: FloatArray, is_fielded: BoolArray
) -> _Subgroups:
    """Partition at the fielded cases' quintiles, with a last subgroup for missing values."""
    observed_values = sample_values[is_fielded & ~np.isnan(sample_values)]
    edges = np.unique(compute_rounded_quantiles(observed_values, [0.2, 0.4, 0.6, 0.8]))
    edge_labels = list(map(format_value_label, edges))
    labels = [
        f"{name} <= {edge_labels[0]}",
        *(f"{lower} < {name} <= {upper}" for lower, upper in pairwise(edge_labels)),
        f"{name} > {edge_labels[-1]}",
        f"{name}={MISSING_LABEL}",
    ]
    sample_codes, population_codes = (
        np.where(np.isnan(values), len(edges) + 1, np.searchsorted(edges, values))
        for values in (sample_values, population_values)
    )
    return _Subgroups(labels, sample_codes, population_codes)
