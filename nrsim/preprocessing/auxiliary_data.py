"""Build the auxiliary variables and control totals that weighting steps read in each phase.

A point in fieldwork is given as `completed_phases`: 0 is the start, and n is the end of phase n.
"""

from collections.abc import Collection, Mapping, Sequence
from functools import cache
from itertools import combinations
from typing import Protocol

import numpy as np
import pandas as pd

from nrsim.base.arrays import BoolArray, FloatArray, IntArray
from nrsim.base.errors import SettingError, error_location
from nrsim.base.settings import AuxiliaryColumn, ContinuousControl, ControlMargin, Grouping
from nrsim.preprocessing.columns import ColumnEvaluator
from nrsim.preprocessing.groups import MAX_CATEGORIES, RowGroups, find_common_blocks, group_rows
from nrsim.study.expressions import parse_expression, quote_name
from nrsim.survey.covariates import CovariateColumn
from nrsim.survey.data import CategoricalAuxiliary, ContinuousAuxiliary
from nrsim.survey.method import Method
from nrsim.survey.sampling.population import ObservableVariables
from nrsim.survey.weighting.step import WeightingStep

# A numeric column with more distinct values is continuous, unless it is listed as categorical.
MAX_INTEGER_CODES = 100
MAX_FRACTIONAL_CODES = 20


class TotalsProvider(Protocol):
    """A source of control totals for the eligible population.

    In both methods, `eligible` is a mask of shape (rows,), or None for all rows.

    Attributes:
        is_relative: Whether the margins give only proportions, so that the weights keep their
            sum. It is valid once the totals have been requested.
    """

    is_relative: bool

    def get_margin_totals(
        self, groups: RowGroups, eligible: BoolArray | None
    ) -> tuple[RowGroups, FloatArray]:
        """Return the population's categories, a superset of `groups`, and the total of each."""

    def get_continuous_total(
        self, name: str, values: FloatArray, eligible: BoolArray | None
    ) -> float:
        """Return the population total of the variable `name`, which has `values` by row."""


class PopulationTotalsProvider:
    """Compute control totals by summing a population's rows, with optional `frequency_weights`."""

    is_relative = False

    def __init__(self, frequency_weights: FloatArray | None) -> None:
        self._frequency_weights = frequency_weights

    def get_row_weights(self, eligible: BoolArray | None) -> FloatArray | None:
        """Return each row's frequency weight, or 0 if not `eligible`. None means all ones."""
        weights = self._frequency_weights
        if eligible is None:
            return weights
        return np.where(eligible, 1.0 if weights is None else weights, 0)

    def get_margin_totals(
        self, groups: RowGroups, eligible: BoolArray | None
    ) -> tuple[RowGroups, FloatArray]:
        return groups, np.bincount(groups.codes, self.get_row_weights(eligible)).astype(np.float64)

    def get_continuous_total(
        self, name: str, values: FloatArray, eligible: BoolArray | None
    ) -> float:
        weights = self.get_row_weights(eligible)
        return float(values.sum() if weights is None else values @ weights)


class AuxiliaryDataBuilder:
    """Build the `ObservableVariables` of each point in fieldwork.

    Row-level arrays are cached, so scenarios that differ only in their totals share them.

    Args:
        columns: An evaluator of the auxiliary variables.
        eligible_by_phase: Masks of the rows that can reach each point. None means all rows.
    """

    _totals: TotalsProvider

    def __init__(
        self, columns: ColumnEvaluator, eligible_by_phase: Sequence[BoolArray | None]
    ) -> None:
        self._columns = columns
        self._study = columns.study
        self._eligible_by_phase = eligible_by_phase
        self._get_row_groups = cache(self._build_row_groups)
        self._get_values = cache(self._evaluate_values)
        self._get_common_blocks = cache(self._find_common_blocks)
        # These three depend on the totals.
        self._get_categories = cache(self._build_categories)
        self._get_margin = cache(self._build_margin)
        self._get_continuous = cache(self._build_continuous)

    def build_observable_variables(
        self,
        methods: Mapping[str, Method],
        totals: TotalsProvider,
        covariate_columns: Sequence[CovariateColumn],
        hidden: Collection[str],
    ) -> list[ObservableVariables]:
        """Return what `methods` can observe at the start of fieldwork and after each phase.

        Args:
            methods: The methods, keyed by name.
            totals: The source of the control totals.
            covariate_columns: The columns of the population's covariate matrix.
            hidden: The names that a scenario withholds from the methods.
        """
        self._set_totals(totals)
        schedule = self._study.schedule
        times = range(schedule.phase_count + 1)
        margins = [dict[Grouping, CategoricalAuxiliary]() for _ in times]
        continuous = [dict[str, ContinuousAuxiliary]() for _ in times]
        margin_pairs: list[tuple[int, Grouping, Grouping]] = []
        for method_name, method in methods.items():
            scheduled_steps = schedule.schedule_steps(method)
            for step_index, (full_step, completed_phases, _) in enumerate(scheduled_steps):
                step = full_step.drop_columns(hidden)
                if not step:
                    continue
                with self._study.error_location("methods", method_name, "steps", step_index):
                    self._add_step_variables(step, completed_phases, margins, continuous)
                groupings = dict.fromkeys(margin for _, margin in step.find_values(ControlMargin))
                margin_pairs += [
                    (step.get_observation_time(first, completed_phases), first, second)
                    for first, second in combinations(groupings, 2)
                ]
        for time, first, second in margin_pairs:
            self._link_margins(margins[time], first, second, time)
        if totals.is_relative:
            margins = [
                {key: margin._replace(is_relative=True) for key, margin in phase_margins.items()}
                for phase_margins in margins
            ]
        return [
            ObservableVariables(
                self._eligible_by_phase[time],
                indices,
                tuple(covariate_columns[index] for index in indices.tolist()),
                margins[time],
                continuous[time],
            )
            for time, indices in enumerate(self._find_covariate_indices(covariate_columns, hidden))
        ]

    def _set_totals(self, totals: TotalsProvider) -> None:
        """Switch to `totals`, and clear the caches that depend on the previous ones."""
        self._totals = totals
        for cached_function in (self._get_categories, self._get_margin, self._get_continuous):
            cached_function.cache_clear()

    def _find_covariate_indices(
        self, covariate_columns: Sequence[CovariateColumn], hidden: Collection[str]
    ) -> list[IntArray]:
        """Return the indices of the `covariate_columns` observable at each point in fieldwork."""
        schedule = self._study.schedule
        observation_times = np.array(
            [
                np.inf if column.name in hidden else schedule.get_observation_time(column.name)
                for column in covariate_columns
            ]
        )
        indices = [
            np.flatnonzero(observation_times <= time) for time in range(schedule.phase_count + 1)
        ]
        # No model is fitted after the last phase, so only a plugin step reads covariates then.
        if not (observation_times == schedule.phase_count).any():
            indices[-1] = indices[-1][:0]
        return indices

    def _add_step_variables(
        self,
        step: WeightingStep,
        completed_phases: int,
        margins: Sequence[dict[Grouping, CategoricalAuxiliary]],
        continuous: Sequence[dict[str, ContinuousAuxiliary]],
    ) -> None:
        """Validate the auxiliary variables of `step`, and add them to `margins` and `continuous`.

        Both have one dictionary for each point in fieldwork.
        """
        is_categorical = self._columns.is_categorical
        category_count = 0
        for key_path, variable in step.auxiliary_variables:
            is_control = isinstance(variable, ControlMargin | ContinuousControl)
            needs_total = step.needs_population_total(variable)
            time = step.get_observation_time(variable, completed_phases)
            with error_location(key_path[0]):
                if isinstance(variable, AuxiliaryColumn) and not is_categorical(variable):
                    if needs_total or variable not in continuous[time]:
                        continuous[time][variable] = self._get_continuous(
                            variable, time, needs_total
                        )
                    continue
                if isinstance(variable, ContinuousControl):
                    problem = f"{variable!r} is categorical, so it has no continuous total"
                    raise SettingError(problem, "list it under margins")
                grouping = variable if isinstance(variable, Grouping) else Grouping([variable])
                for name in grouping:
                    self._reject_continuous(name, is_margin=is_control)
                if needs_total or grouping not in margins[time]:
                    margins[time][grouping] = self._get_margin(grouping, time, needs_total)
                if is_control:
                    category_count += len(margins[time][grouping].labels)
                if category_count > MAX_CATEGORIES:
                    problem = f"the margins have over {MAX_CATEGORIES:,} categories"
                    raise SettingError(problem, "calibrate to fewer or coarser margins")
        earliest = completed_phases
        if step.control_total_source == "sample":
            earliest -= 1  # the totals are estimated from the cases fielded in the phase
        step.validate_auxiliary_values(
            margins[earliest] | margins[completed_phases],
            continuous[earliest] | continuous[completed_phases],
            self._get_eligible_rows(completed_phases),
        )

    def _link_margins(
        self,
        margins: dict[Grouping, CategoricalAuxiliary],
        first: Grouping,
        second: Grouping,
        completed_phases: int,
    ) -> None:
        """Record in `margins` the blocks of categories whose totals `first` and `second` share."""
        first_groups, second_groups = (
            self._get_categories(key, completed_phases, margins[key].totals is not None)[0]
            for key in (first, second)
        )
        first_blocks, second_blocks = self._get_common_blocks(
            first_groups, second_groups, completed_phases
        )
        if not first_blocks.any():
            return
        for key, other, blocks in ((first, second, first_blocks), (second, first, second_blocks)):
            shared_groups = {**margins[key].shared_groups, other: blocks}
            margins[key] = margins[key]._replace(shared_groups=shared_groups)

    def _get_eligible_rows(self, completed_phases: int) -> BoolArray | slice:
        eligible = self._eligible_by_phase[completed_phases]
        return slice(None) if eligible is None else eligible

    def _build_row_groups(self, grouping: Grouping, completed_phases: int) -> RowGroups:
        eligible = self._eligible_by_phase[completed_phases]
        return group_rows(self._columns, grouping, MAX_CATEGORIES, eligible)

    def _evaluate_values(self, name: str, completed_phases: int) -> FloatArray:
        eligible = self._eligible_by_phase[completed_phases]
        expression = parse_expression(quote_name(name))
        return self._columns.evaluate_numeric(expression, required_rows=eligible)

    def _find_common_blocks(
        self, first: RowGroups, second: RowGroups, completed_phases: int
    ) -> tuple[IntArray, IntArray]:
        return find_common_blocks(first, second, self._get_eligible_rows(completed_phases))

    def _build_categories(
        self, grouping: Grouping, completed_phases: int, needs_total: bool
    ) -> tuple[RowGroups, FloatArray | None]:
        """Return the categories of `grouping`, and their control totals if `needs_total`."""
        groups = self._get_row_groups(grouping, completed_phases)
        if not needs_total:
            return groups, None
        return self._totals.get_margin_totals(groups, self._eligible_by_phase[completed_phases])

    def _build_margin(
        self, grouping: Grouping, completed_phases: int, needs_total: bool
    ) -> CategoricalAuxiliary:
        groups, totals = self._get_categories(grouping, completed_phases, needs_total)
        return CategoricalAuxiliary(
            groups.codes, totals, groups.neighbor_distances, groups.named_labels
        )

    def _build_continuous(
        self, name: str, completed_phases: int, needs_total: bool
    ) -> ContinuousAuxiliary:
        values = self._get_values(name, completed_phases)
        eligible = self._eligible_by_phase[completed_phases]
        total = self._totals.get_continuous_total(name, values, eligible) if needs_total else None
        return ContinuousAuxiliary(values, total)

    def _reject_continuous(self, name: str, *, is_margin: bool) -> None:
        """Raise SettingError if the column `name` has too many values to define categories."""
        if self._columns.is_categorical(name):
            return
        values = pd.unique(np.asarray(self._columns[name]))
        limit = MAX_FRACTIONAL_CODES if (values % 1 > 0).any() else MAX_INTEGER_CODES
        if len(values) <= limit:
            return
        role = "margin" if is_margin else "grouping"
        fix = "band() it; if its numbers are codes, list it under population.categorical"
        if is_margin:
            step_text = f'{{ kind = "calibrate", totals = [{name!r}] }}'
            fix = f"calibrate to its sum with {step_text}, or {fix}"
        problem = f"{name!r} is continuous, with {len(values):,} values, and cannot be a {role}"
        raise SettingError(problem, fix)
