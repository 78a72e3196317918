"""Weighted totals and quantiles by domain, from which every statistic is computed."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce
from operator import mul
from typing import NamedTuple

import numpy as np

from nrsim.base.arrays import FloatArray, IntArray
from nrsim.survey.estimation.linearized_estimates import LinearizedEstimates, apply_chain_rule
from nrsim.survey.variance.influence import Influence, InfluenceMatrix, build_domain_indicators

PROBABILITY_TOLERANCE = 1e-12
"""Absorbs rounding in cumulative weights, so that five of ten equal weights reach 0.5."""

type MarginOfErrorFunction = Callable[[LinearizedEstimates], FloatArray]
type CdfFunction = Callable[[FloatArray], LinearizedEstimates]
type WoodruffCache = dict[tuple[object, ...], WoodruffLinearization]


class AnalysisVariable(NamedTuple):
    """A variable whose total, or whose product with others, is estimated.

    Attributes:
        name: A name that identifies the values.
        values: The value of each respondent.
        fielded_values: The value of each case fielded in the last phase, if those are known.
        has_missing_values: Whether 0 replaces missing values outside a statistic's condition.
    """

    name: str
    values: FloatArray
    fielded_values: FloatArray | None = None
    has_missing_values: bool = False


class WoodruffLinearization(NamedTuple):
    """The tangent to the quantile function at one estimated quantile.

    Attributes:
        quantile: The estimate.
        probability: The estimated distribution function at `quantile`.
        inverse_density: The change in the quantile for a unit change in the probability.
    """

    quantile: float
    probability: float
    inverse_density: float


@dataclass(eq=False)
class DomainTotalEstimator:
    """Estimates totals, sum(w y), and quantiles in some domains of one partition.

    Attributes:
        get_variable: Returns a variable by name.
        weights: The final weight of each respondent.
        domain_codes: The domain of each respondent.
        domain_indices: The domains to estimate, in ascending order.
        compute_margin_of_error: Returns the half-width of a 95% confidence interval, which a
            quantile's variance needs. Estimates are linearized only if it is given.
        woodruff_cache: Linearized quantiles store their tangents here. A quantile that is not
            linearized follows a stored tangent, which is how a replicate estimates it.
        factored: Whether influence matrices are `FactoredInfluence`s.
    """

    get_variable: Callable[[str], AnalysisVariable]
    weights: FloatArray
    domain_codes: IntArray
    domain_indices: IntArray
    compute_margin_of_error: MarginOfErrorFunction | None = None
    woodruff_cache: WoodruffCache = field(default_factory=dict)
    factored: bool = False

    def __post_init__(self) -> None:
        self._is_single_domain = self.domain_indices[-1] == 0 and not np.count_nonzero(
            self.domain_codes
        )

    def estimate_total(self, *variables: AnalysisVariable) -> LinearizedEstimates:
        """Estimate the total of the product of `variables`; with none, the domain's size."""
        values = [variable.values for variable in variables]
        if self.compute_margin_of_error is None:
            return LinearizedEstimates(self.sum_by_domain(multiply_arrays([self.weights, *values])))
        gradient = reduce(mul, values, self.domain_indicators)
        return LinearizedEstimates(gradient @ self.weights, Influence(gradient))

    def estimate_size(self, *conditions: AnalysisVariable) -> LinearizedEstimates:
        """Estimate the number who meet the 0/1 `conditions`. It is NaN if no respondent does."""
        size = self._estimate_count(*conditions)
        indicators = [condition.values for condition in conditions]
        respondent_counts = self.sum_by_domain(multiply_arrays(indicators) if conditions else None)
        size.estimates[respondent_counts == 0] = np.nan
        return size

    def estimate_quantile(
        self, variable: AnalysisVariable, probability: float, *conditions: AnalysisVariable
    ) -> LinearizedEstimates:
        """Estimate the smallest value at which the distribution function F reaches `probability`.

        The influence is -dF / f. The density f is from Woodruff (1952): the confidence interval
        for F at the quantile is mapped to the variable's scale by the inverse of F.
        """
        names = variable.name, probability, *(condition.name for condition in conditions)
        cache_keys = [(*names, domain) for domain in self.domain_indices.tolist()]
        size = self.estimate_total(*conditions)

        def estimate_cdf(thresholds: FloatArray) -> LinearizedEstimates:
            indicator = self._build_threshold_indicator(variable, thresholds)
            return self.estimate_total(indicator, *conditions) / size

        if self.compute_margin_of_error is None and cache_keys[0] in self.woodruff_cache:
            tangents = np.array([self.woodruff_cache[key] for key in cache_keys])
            quantiles, probabilities, inverse_densities = tangents.T
            cdf_changes = estimate_cdf(quantiles).estimates - probabilities
            return LinearizedEstimates(quantiles - cdf_changes * inverse_densities)

        weights = multiply_arrays([self.weights, *(condition.values for condition in conditions)])
        ecdf = WeightedEcdf(variable.values, weights, self.domain_codes, self.domain_indices)
        quantiles = self._invert_cdf(ecdf, probability, estimate_cdf)
        if self.compute_margin_of_error is None:
            return LinearizedEstimates(quantiles)
        cdf = estimate_cdf(quantiles)
        inverse_densities = self._estimate_inverse_densities(
            ecdf, quantiles, self.compute_margin_of_error(cdf), estimate_cdf
        )
        for key, *tangent in zip(
            cache_keys, quantiles, cdf.estimates, inverse_densities, strict=True
        ):
            self.woodruff_cache[key] = WoodruffLinearization(*tangent)
        return apply_chain_rule(quantiles, (-inverse_densities, cdf))

    @cached_property
    def domain_indicators(self) -> InfluenceMatrix:
        """The (domains, respondents) matrix of domain membership."""
        return build_domain_indicators(
            self.domain_codes, self.domain_indices, factored=self.factored
        )

    def sum_by_domain(self, values: FloatArray | None) -> FloatArray:
        """Return the sum of `values` in each domain, or the respondent count for `None`."""
        if self._is_single_domain:  # bincount is slow when every addition goes to the same bin.
            total = len(self.domain_codes) if values is None else values.sum()
            return np.array([total], np.float64)
        sums = np.bincount(self.domain_codes, values, self.domain_indices[-1] + 1)
        return sums[self.domain_indices].astype(np.float64)

    def _estimate_count(self, *conditions: AnalysisVariable) -> LinearizedEstimates:
        """Estimate the denominator of a mean."""
        return self.estimate_total(*conditions)

    def _build_threshold_indicator(
        self, variable: AnalysisVariable, thresholds: FloatArray
    ) -> AnalysisVariable:
        """Return the indicator that `variable` is at most the threshold of the case's domain."""
        rows = np.searchsorted(self.domain_indices, self.domain_codes).clip(max=len(thresholds) - 1)
        is_at_most = np.less_equal(variable.values, thresholds[rows])
        return AnalysisVariable("", is_at_most.astype(np.float64))

    def _invert_cdf(
        self, ecdf: WeightedEcdf, probability: float, estimate_cdf: CdfFunction
    ) -> FloatArray:
        """Return each domain's quantile at `probability`."""
        return ecdf.compute_quantiles(np.full(len(self.domain_indices), probability))

    def _estimate_inverse_densities(
        self,
        ecdf: WeightedEcdf,
        quantiles: FloatArray,
        margins_of_error: FloatArray,
        estimate_cdf: CdfFunction,
    ) -> FloatArray:
        """Return the slope of the quantile function across each Woodruff interval."""
        lower, upper = ecdf.compute_probability_interval(quantiles, margins_of_error)
        widths = ecdf.compute_quantiles(upper) - ecdf.compute_quantiles(lower)
        return np.where(upper == lower, 0, widths / (upper - lower))


class WeightedEcdf:
    """The weighted empirical distribution function of a variable in each of some domains.

    Arguments and results have one value for each domain. An empty domain's quantiles are NaN.

    Attributes:
        support: Each domain's distinct values, in ascending order.
    """

    def __init__(
        self,
        values: FloatArray,
        weights: FloatArray,
        domain_codes: IntArray,
        domain_indices: IntArray,
    ) -> None:
        is_in_range = (domain_codes >= domain_indices[0]) & (domain_codes <= domain_indices[-1])
        order = np.flatnonzero((weights != 0) & is_in_range)
        # Two sorts are faster than `lexsort`, because numpy radix-sorts small integers.
        order = order[np.argsort(values[order])]
        narrow_codes = domain_codes[order].astype(np.min_scalar_type(int(domain_indices[-1])))
        order = order[np.argsort(narrow_codes, kind="stable")]
        starts, stops = np.searchsorted(domain_codes[order], [domain_indices, domain_indices + 1])
        self.support: list[FloatArray] = []
        self._probabilities: list[FloatArray] = []
        for start, stop in zip(starts, stops, strict=True):
            members = order[start:stop]
            sorted_values = values[members] if len(members) else np.full(1, np.nan)
            cumulative_weights = weights[members].cumsum() if len(members) else np.ones(1)
            is_last_of_value = np.append(sorted_values[1:] != sorted_values[:-1], True)
            self.support.append(sorted_values[is_last_of_value])
            probabilities = cumulative_weights[is_last_of_value] / cumulative_weights[-1]
            # Negative calibration weights would otherwise make the function decrease.
            self._probabilities.append(np.maximum.accumulate(probabilities))

    def compute_quantiles(self, probabilities: FloatArray) -> FloatArray:
        """Return the smallest value at which each function reaches its probability."""
        return _look_up(self._probabilities, probabilities - PROBABILITY_TOLERANCE, self.support)

    def compute_probabilities(self, values: FloatArray) -> FloatArray:
        """Evaluate each function at its entry of `values`, which must be in its `support`."""
        return _look_up(self.support, values, self._probabilities)

    def compute_probability_interval(
        self, values: FloatArray, margins_of_error: FloatArray
    ) -> tuple[FloatArray, FloatArray]:
        """Return the lower and upper confidence limits of each function at `values`."""
        probabilities = self.compute_probabilities(values)
        lower, upper = probabilities - margins_of_error, probabilities + margins_of_error
        return lower.clip(0, 1), upper.clip(0, 1)


def multiply_arrays(arrays: Sequence[FloatArray]) -> FloatArray:
    """Return the elementwise product of one or more `arrays`."""
    return reduce(mul, arrays)


def _look_up(keys: list[FloatArray], queries: FloatArray, results: list[FloatArray]) -> FloatArray:
    """Return, for each domain, the result at the first of its sorted keys to reach its query."""
    return np.array(
        [
            domain_results.take(domain_keys.searchsorted(query), mode="clip")
            for domain_keys, query, domain_results in zip(keys, queries, results, strict=True)
        ]
    )
