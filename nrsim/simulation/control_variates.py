"""Control variates: sums over one replication whose expectation is exactly zero.

`nrsim.results.control_variates` regresses a method's errors on them to reduce Monte Carlo error.
With base weights d, response indicators R and true response propensities p, an estimand has twelve
sums over its domain:

    response component    sum_sample d (R - p) z / p
                          sum_sample d (R - p) z
    sampling component    sum_sample d z - sum_population z
                          sum_sample d p z - sum_population p z

The first of each pair corresponds to a perfect nonresponse adjustment, and the second to none. The
variable z is the estimand's influence function, its least-squares prediction from the method's
auxiliary variables, or the eligibility indicator. Any function of a population row would keep the
expectation at zero: z determines only the variance reduction, so it may be approximate.

The sums' covariance follows from the design. They are whitened with it, so that they are
uncorrelated with variance 1 and a summary needs nothing else to use them.

Extreme values of d, 1 / p and z are truncated. A value that a run rarely samples would otherwise
dominate a control variate's variance. It would then inflate the estimated MSE of a method that is
robust to it, and the Monte Carlo error would not show that.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import prod
from typing import NamedTuple

import numpy as np
import pandas as pd
lazy from scipy import sparse
lazy from scipy.sparse import csr_array
lazy from scipy.sparse.linalg import lsmr

from nrsim.base.arrays import BoolArray, FloatArray, IntArray
from nrsim.base.settings import Grouping
from nrsim.base.threads import limit_to_single_thread
from nrsim.preprocessing.columns import ColumnEvaluator
from nrsim.preprocessing.estimands import EstimandSet
from nrsim.preprocessing.groups import RowGroups, group_rows
from nrsim.simulation.control_variate_kernels import (
    SUM_COUNT,
    Float32Array,
    accumulate_cross_products,
    accumulate_sums,
    compute_whitening_matrices,
    whiten_sums,
)
from nrsim.survey.method import Method
from nrsim.survey.models.model import ModelRegistry
from nrsim.survey.sampling.design import SampleDesign
from nrsim.survey.sampling.joint_inclusion import NestingLevel, PairMoments, iterate_nesting_levels
from nrsim.survey.sampling.response import ResponsePropensities
from nrsim.survey.sampling.sample import Sample

RESPONSE_COMPONENT = 0
SAMPLING_COMPONENT = 1

# The limit on population rows times series. A worker passes over these cells once for each scenario
# and prediction set.
MAX_SERIES_CELLS = 10_000_000
# The predictions are fitted to a subsample of at most this many rows.
MAX_REGRESSION_ROWS = 20_000
# The fraction of rows in each tail that is ignored when a variable's range is measured.
WINSORIZING_TAIL = 0.001
# A weight or propensity within this factor of the mean is never truncated.
UNTRUNCATED_RATIO = 4
# The lowest propensity floor, as a fraction of the mean propensity.
MIN_RELATIVE_FLOOR = 0.05

Predictor = str | Grouping
# By population row: a variable, its prediction, the eligibility indicator and the domain code.
type SeriesArrays = tuple[Float32Array, Float32Array, BoolArray, IntArray]


class DomainSeries(NamedTuple):
    """One variable, to be summed within each domain of one partition of the population.

    Attributes:
        variable_index: The variable's row in `ControlVariateInputs.values`.
        domain_codes: The domain of each population row, shape (rows,).
        domain_count: The number of domains in the partition.
    """

    variable_index: int
    domain_codes: IntArray
    domain_count: int


class ControlVariateInputs(NamedTuple):
    """The variables z that control variates sum. They do not depend on the design or response.

    Attributes:
        values: Standardized influence functions, 0 in ineligible rows, shape (variables, rows).
        eligible: The eligibility indicator, shape (rows,).
        series: The pairs of variable and partition that are summed.
        target_indices: Each estimand's index among the concatenated domains of all `series`, or -1
            if it has no control variates.
        prediction_sets: Predictions of `values`. A set has one array for sampling, then one for
            each response phase. Methods with the same auxiliary variables share a set.
        set_index_by_method: The index of each method's prediction set, by method name.
    """

    values: Float32Array
    eligible: BoolArray
    series: Sequence[DomainSeries]
    target_indices: IntArray
    prediction_sets: Sequence[Sequence[Float32Array]] = ()
    set_index_by_method: Mapping[str, int] = {}


class ControlVariateInputBuilder:
    """Build `ControlVariateInputs` for a population, and share their arrays between scenarios.

    Args:
        columns: The population's columns.
        estimands: The study's estimands.
        partitions: The partitions into domains that `estimands.blocks` index.
        eligible: The rows that are eligible in the last phase, or None if all are.
    """

    def __init__(
        self,
        columns: ColumnEvaluator,
        estimands: EstimandSet,
        partitions: Sequence[RowGroups],
        eligible: BoolArray | None,
    ) -> None:
        self._columns = columns
        self._eligible = np.ones(len(columns), dtype=bool) if eligible is None else eligible
        self._base_inputs = self._build_base_inputs(estimands, partitions)
        self._predictions: dict[Sequence[Predictor], Float32Array] = {}

    def build_inputs(
        self, methods: Mapping[str, Method], models: ModelRegistry, hidden: Collection[str]
    ) -> ControlVariateInputs:
        """Return the inputs for `methods`, in a scenario that hides the columns `hidden`.

        A method's predictions use only its own auxiliary variables, so adding another method to
        the study does not change its control variates.
        """
        schedule = self._columns.study.schedule
        predictors_by_method = {
            name: schedule.get_adjustment_variables(method, models, hidden)
            for name, method in methods.items()
        }
        predictor_sets = list(dict.fromkeys(predictors_by_method.values()))
        for predictors in {*predictor_set for predictor_set in predictor_sets}:
            if predictors not in self._predictions:
                self._predictions[predictors] = self._predict_variables(predictors)
        return self._base_inputs._replace(
            prediction_sets=[
                [self._predictions[predictors] for predictors in predictor_set]
                for predictor_set in predictor_sets
            ],
            set_index_by_method={
                name: predictor_sets.index(predictor_set)
                for name, predictor_set in predictors_by_method.items()
            },
        )

    def _build_base_inputs(
        self, estimands: EstimandSet, partitions: Sequence[RowGroups]
    ) -> ControlVariateInputs:
        """Return the inputs without predictions.

        Every domain uses the influence function of the statistic in the whole population. Series
        beyond `MAX_SERIES_CELLS` are dropped, those of the whole population last.
        """
        block_keys = [
            (partition_index, statistic.control_variate_statistic)
            for statistic, partition_index, _ in estimands.blocks
        ]
        max_series_count = MAX_SERIES_CELLS // len(self._columns)
        series_keys = sorted(dict.fromkeys(block_keys), key=lambda key: key[0])[:max_series_count]
        statistics = list(dict.fromkeys(statistic for _, statistic in series_keys))
        values = np.empty((len(statistics), len(self._columns)), np.float32)
        for row, statistic in zip(values, statistics, strict=True):
            row[:] = self._standardize_values(
                estimands.compute_influence(statistic, self._eligible)
            )

        series = []
        offset_by_key = {}
        offset = 0
        for partition_index, statistic in series_keys:
            partition = partitions[partition_index]
            domain_count = len(partition.levels)
            series.append(DomainSeries(statistics.index(statistic), partition.codes, domain_count))
            offset_by_key[partition_index, statistic] = offset
            offset += domain_count
        target_indices = [
            offset_by_key[key] + domain_index if key in offset_by_key else -1
            for key, block in zip(block_keys, estimands.blocks, strict=True)
            for domain_index in block.domain_indices
        ]
        return ControlVariateInputs(
            values, self._eligible, series, np.array(target_indices, dtype=np.int64)
        )

    @limit_to_single_thread()
    def _predict_variables(self, predictors: Sequence[Predictor]) -> Float32Array:
        """Predict each variable from `predictors` by ridge regression, shape (variables, rows).

        With no predictors, return the variables themselves.
        """
        values = self._base_inputs.values
        if not (predictors and len(values)):
            return values
        eligible_rows = np.flatnonzero(self._eligible)
        rows = np.random.default_rng(0).choice(
            eligible_rows, min(len(eligible_rows), MAX_REGRESSION_ROWS), replace=False
        )
        blocks = [
            _build_design_block(self._encode_predictor(predictor)[rows]) for predictor in predictors
        ]
        matrix = sparse.hstack(blocks, format="csr")
        coefficients = np.array(
            [lsmr(matrix, variable[rows].astype(np.float64), damp=1.0)[0] for variable in values]
        )

        predictions = np.zeros_like(values)
        start = 0
        for predictor, block in zip(predictors, blocks, strict=True):
            encoded = self._encode_predictor(predictor)
            stop = start + block.shape[1]
            for prediction, effects in zip(predictions, coefficients[:, start:stop], strict=True):
                if encoded.dtype.kind == "i":
                    prediction += effects.take(encoded, mode="clip")
                else:
                    prediction += effects * encoded
            start = stop
        predictions *= self._eligible
        return predictions

    def _encode_predictor(self, predictor: Predictor) -> FloatArray | IntArray:
        """Return standardized floats for a numeric `predictor`, or else integer category codes."""
        columns = self._columns
        if isinstance(predictor, str):
            if predictor not in columns.study.settings.population.categorical:
                values = columns[predictor]
                if not isinstance(values, pd.Categorical):
                    return self._standardize_values(np.asarray(values))
            return group_rows(columns, [predictor], len(columns), self._eligible).codes
        return group_rows(columns, predictor, len(columns), self._eligible).codes

    def _standardize_values(self, values: FloatArray) -> FloatArray:
        """Winsorize `values`, then scale them to mean 0 and variance 1 among the eligible rows.

        The limits are the `WINSORIZING_TAIL` quantiles, each moved outward by half of their range.
        Missing and ineligible rows get 0.
        """
        is_valid = self._eligible & np.isfinite(values)
        standardized = np.zeros(len(values))
        if is_valid.any():
            stride = len(values) // (5 * MAX_REGRESSION_ROWS) + 1
            subsample = values[is_valid][::stride].astype(np.float64)
            lower, upper = np.quantile(
                subsample, [WINSORIZING_TAIL, 1 - WINSORIZING_TAIL], method="inverted_cdf"
            )
            if margin := (upper - lower) / 2:
                values = values.clip(lower - margin, upper + margin)
            np.subtract(values, values.mean(where=is_valid), standardized, where=is_valid)
            standardized /= standardized.std(where=is_valid) or 1
        return standardized


def _build_design_block(encoded: FloatArray | IntArray) -> csr_array:
    """Return indicator columns for integer category codes, or one column for floats."""
    if encoded.dtype.kind == "i":
        return csr_array((np.ones(len(encoded)), encoded, np.arange(len(encoded) + 1)))
    return csr_array(encoded[:, None])


class _SumMoments(NamedTuple):
    """What centers and whitens the sums.

    Attributes:
        means: The sums' expectations, shape (prediction sets, 2 components, domains, SUM_COUNT).
        whitening_matrices: The same shape, with one more axis of length SUM_COUNT.
    """

    means: FloatArray
    whitening_matrices: FloatArray


@dataclass(frozen=True, eq=False)
class ControlVariateGenerator:
    """Compute the control variates of one scenario's replications.

    A replication is a sequence of random draws. In the methods below, `draw_index` is 0 for the
    selection of the sample, and 1 + k for response phase k.

    Attributes:
        design: The scenario's sample design.
        responses: The true response propensities of each phase.
        inputs: The variables to sum.
    """

    design: SampleDesign
    responses: Sequence[ResponsePropensities]
    inputs: ControlVariateInputs

    @property
    def exact_count(self) -> int:
        """The number of leading control variates whose variance is exactly 1: 12, 6 or 0.

        Approximate joint inclusion probabilities make the sampling component inexact. They make
        the response component inexact too, if units of an earlier stage respond as a whole.
        """
        approximate_stages = [
            index
            for index, stage in enumerate(self.design.stages)
            if not stage.scheme.has_exact_joint_probabilities
        ]
        if not approximate_stages:
            return 2 * SUM_COUNT
        for response in self.responses:
            if response.stage_index is not None and response.stage_index < approximate_stages[-1]:
                return 0
        return SUM_COUNT

    def compute_values(
        self, sample: Sample, response_indicators: Sequence[BoolArray]
    ) -> FloatArray:
        """Return one replication's control variates, shape (prediction sets, estimands, 12).

        `response_indicators` says, for each phase, which cases of `sample` would respond if they
        were contacted. A control variate that is redundant or unavailable is NaN.
        """
        inputs = self.inputs
        if not inputs.series:
            shape = len(inputs.prediction_sets), len(inputs.target_indices), 2 * SUM_COUNT
            return np.full(shape, np.nan)
        sums = -self._moments.means
        rows = sample.rows
        propensities = [response.propensities[rows] for response in self.responses]
        capped_weights = sample.probability_sample_weights.clip(max=self._weight_cap)
        self._add_sums(sums, 0, rows, _compute_sampling_weights(capped_weights, propensities))

        weights = sample.weights if self._is_nonprobability else capped_weights
        for phase_index, factors in enumerate(self._iter_response_factors(propensities)):
            # Nonparticipants of a nonprobability sample are not in `sample`, so the expectation is
            # a population sum, which `means` has already subtracted.
            expected = 0.0 if self._is_nonprobability else propensities[phase_index]
            residuals = response_indicators[phase_index] - expected
            self._add_sums(sums, 1 + phase_index, rows, factors * (weights * residuals))
            weights = weights * response_indicators[phase_index]
        return whiten_sums(sums, self._moments.whitening_matrices, inputs.target_indices)

    @cached_property
    def _is_nonprobability(self) -> bool:
        return self.design.expected_nonprobability_size > 0

    @cached_property
    def _weight_cap(self) -> float:
        return compute_weight_cap(self.design)

    @cached_property
    def _propensity_floors(self) -> list[float]:
        sampling_fraction = 1.0
        if not self._is_nonprobability:
            sampling_fraction = self.design.expected_sample_size / self.design.unit_offsets[-1]
        return [
            compute_propensity_floor(response.propensities, sampling_fraction)
            for response in self.responses
        ]

    @cached_property
    def _moments(self) -> _SumMoments:
        """Compute the sums' means and covariances over all samples and responses.

        The covariance of two rows' weights depends only on the smallest group (stratum or
        sampling unit) that contains both. The sum over pairs of rows therefore telescopes into a
        sum of cross-products of group totals at each nesting level.
        """
        domain_count = sum(series.domain_count for series in self.inputs.series)
        shape = len(self.inputs.prediction_sets), 2, domain_count, SUM_COUNT
        means = np.zeros(shape)
        magnitudes = np.zeros(shape)
        covariances = np.zeros((*shape, SUM_COUNT))
        for draw_index, weights in enumerate(self._iter_expected_weights()):
            if draw_index == 0 or self._is_nonprobability:
                self._add_sums(means, draw_index, np.arange(weights.shape[1]), weights)
            for level in iterate_nesting_levels(self.design):
                factors = self._compute_pair_covariance(draw_index, level, level.within_group_pairs)
                factors -= self._compute_pair_covariance(
                    draw_index, level, level.between_group_pairs
                )
                if not factors.any():
                    continue
                for index, arrays in self._iter_series_arrays(draw_index):
                    products = np.zeros_like(covariances[index])
                    accumulate_cross_products(
                        products, level.rows, level.group_offsets, factors, weights, *arrays
                    )
                    covariances[index] += products
                    magnitudes[index] += abs(np.einsum("pjj->pj", products))
        return _SumMoments(means, compute_whitening_matrices(covariances, magnitudes))

    def _iter_response_factors(self, propensities: Sequence[FloatArray]) -> Iterator[FloatArray]:
        """Yield two multipliers of a respondent's weight for each phase, shape (2, cases).

        The first is the inverse of the floored probability of responding up to that phase. The
        second is the probability of responding in all later phases.
        """
        cumulative: FloatArray | float = 1.0
        for phase_index, floor in enumerate(self._propensity_floors):
            cumulative = cumulative * np.maximum(propensities[phase_index], floor)
            factors = np.empty((2, len(propensities[phase_index])))
            factors[0] = 1 / cumulative
            factors[1] = prod(propensities[phase_index + 1 :])
            yield factors

    def _compute_expected_capped_weights(self) -> FloatArray | float:
        """Return each population row's expected capped base weight, which is 0 if not sampled."""
        design = self.design
        if self._weight_cap == np.inf:
            return 1.0 if design.frequency_weights is None else design.frequency_weights
        unit_fractions = (self._weight_cap / design.base_weights).clip(max=1)
        expected = np.empty(design.unit_offsets[-1])
        rows = slice(None) if design.rows is None else design.rows
        expected[rows] = unit_fractions.repeat(np.diff(design.unit_offsets))
        return expected

    def _iter_expected_weights(self) -> Iterator[FloatArray]:
        """Yield each draw's two expected weights, shape (2, population rows)."""
        propensities = [response.propensities for response in self.responses]
        capped_weights = self._compute_expected_capped_weights()
        yield _compute_sampling_weights(capped_weights, propensities)
        initial_weights = 1.0 if self._is_nonprobability else capped_weights
        for phase_index, factors in enumerate(self._iter_response_factors(propensities)):
            factors *= prod(propensities[: phase_index + 1], start=initial_weights)
            yield factors

    def _compute_pair_covariance(
        self, draw_index: int, level: NestingLevel, pairs: PairMoments
    ) -> FloatArray:
        """Return a draw's contribution to Cov(w_i, w_j) / (E w_i E w_j), shape (groups,).

        `pairs` describes two rows i and j, for each group of `level`.
        """
        if draw_index == 0:
            return pairs.expected_weight_product - 1

        def compute_joint_response_ratio(response: ResponsePropensities) -> FloatArray | float:
            """Return P(both respond) / (p_i p_j): 1 / p within one responding unit, else 1."""
            stage_index = response.stage_index
            if stage_index is None:
                stage_index = len(self.design.stages)
            if pairs.shared_stage_count <= stage_index:
                return 1.0
            propensities: FloatArray = response.propensities[level.rows[level.group_offsets[:-1]]]
            return 1 / np.maximum(propensities, 1e-12)

        *earlier_ratios, ratio = map(compute_joint_response_ratio, self.responses[:draw_index])
        weight_products = pairs.expected_weight_product
        if self._is_nonprobability:
            weight_products = np.ones_like(weight_products)
        return np.asarray(weight_products * prod(earlier_ratios) * (ratio - 1))

    def _add_sums(
        self, sums: FloatArray, draw_index: int, rows: IntArray, weights: FloatArray
    ) -> None:
        """Add to `sums` every series' totals over `rows`, under `weights` of shape (2, rows)."""
        for index, arrays in self._iter_series_arrays(draw_index):
            accumulate_sums(sums[index], rows, weights, *arrays)

    def _iter_series_arrays(
        self, draw_index: int
    ) -> Iterator[tuple[tuple[int, int, slice], SeriesArrays]]:
        """Yield, for each prediction set and series, its index into the sums and its arrays."""
        values = self.inputs.values
        eligible = self.inputs.eligible
        component = RESPONSE_COMPONENT if draw_index else SAMPLING_COMPONENT
        for set_index, prediction_set in enumerate(self.inputs.prediction_sets):
            predictions = prediction_set[draw_index]
            start = 0
            for variable_index, domain_codes, domain_count in self.inputs.series:
                index = set_index, component, slice(start, start + domain_count)
                arrays = values[variable_index], predictions[variable_index], eligible, domain_codes
                yield index, arrays
                start += domain_count


def _compute_sampling_weights(
    weights: FloatArray | float, propensities: Sequence[FloatArray]
) -> FloatArray:
    """Return the sampling component's weights d and d p, shape (2, cases).

    `weights` is d, and p is the product of the phases' `propensities`.
    """
    stacked = np.empty((2, len(propensities[0])))
    stacked[0] = weights
    stacked[1] = prod(propensities, start=weights)
    return stacked


def compute_weight_cap(design: SampleDesign) -> float:
    """Return the base weight that one PSU's worth of sampled cases is expected to reach.

    The cap is at least `UNTRUNCATED_RATIO` times the mean weight, and infinite if no weight is
    above that. It is also infinite with frequency weights, which every sample shares.
    """
    if design.frequency_weights is not None:
        return np.inf
    weights = design.base_weights
    unit_sizes = np.diff(design.unit_offsets)
    min_cap = UNTRUNCATED_RATIO * unit_sizes.sum() / design.expected_sample_size
    is_large = weights > min_cap
    if not is_large.any():
        return np.inf
    cases_per_psu = design.expected_sample_size / design.stages[0].scheme.probabilities.sum()
    expected_counts = unit_sizes[is_large] / weights[is_large] / cases_per_psu
    return _find_typical_maximum(weights[is_large], expected_counts, default=min_cap)


def compute_propensity_floor(propensities: FloatArray, sampling_fraction: float) -> float:
    """Return the propensity at or below which a sample is expected to have one respondent.

    The floor is kept between `MIN_RELATIVE_FLOOR` and 1 / `UNTRUNCATED_RATIO` times the mean of
    `propensities`, which has one value for each population row.
    """
    mean = float(propensities.mean())
    max_floor = mean / UNTRUNCATED_RATIO
    small = propensities[propensities < max_floor]
    typical_minimum = -_find_typical_maximum(-small, sampling_fraction * small, default=-max_floor)
    return max(MIN_RELATIVE_FLOOR * mean, typical_minimum)


def _find_typical_maximum(values: FloatArray, expected_counts: FloatArray, default: float) -> float:
    """Return the largest of `values` that a sample is expected to reach or exceed at least once.

    `expected_counts` is the expected number of times that each value is sampled. If they sum to
    less than 1, return `default`.
    """
    order = np.argsort(-values, kind="stable")
    candidates = order[np.cumsum(expected_counts[order]) >= 1]
    return float(values[candidates[0]]) if len(candidates) else float(default)
