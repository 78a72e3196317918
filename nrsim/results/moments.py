"""Streaming first and second moments over replications, and delta-method Monte Carlo errors.

Every performance measure is a smooth function f of a few means over n replications. Its MCSE is
sqrt(g' S g / n), where g is the gradient of f and S is the variables' sample covariance matrix.
This does not assume that the estimates are normally distributed.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from nrsim.base.arrays import BoolArray, FloatArray, IntArray

# A centered sum of squares below this fraction of the uncentered terms is cancellation error.
_CANCELLATION_TOLERANCE = 1e-13


class MonteCarloEstimate(NamedTuple):
    """A performance measure and its Monte Carlo standard error."""

    value: FloatArray
    mcse: FloatArray

    def scale_by(self, factor: FloatArray | float) -> MonteCarloEstimate:
        return MonteCarloEstimate(self.value * factor, self.mcse * factor)


def divide_or_nan(numerator: FloatArray | float, denominator: FloatArray) -> FloatArray:
    """Return `numerator / denominator`, with NaN where `denominator` is not positive."""
    return numerator / np.where(denominator > 0, denominator, np.nan)


def compute_sqrt_derivative(values: FloatArray) -> FloatArray:
    """Return the derivative of the square root at `values`.

    The result is 0 at 0: a mean square of 0 means that no replication varied, so its MCSE is 0.
    """
    return 0.5 / np.sqrt(np.where(values == 0, np.inf, values))


@dataclass
class MomentAccumulator:
    """Running sums and cross-products of a few variables over replications, for each cell.

    Attributes:
        count: The number of replications in which every variable is finite, shape (*cells).
        sums: Shape (variable, *cells).
        products: Sums of cross-products, shape (variable, variable, *cells).
        incomplete_corrections: Moments of the control variate corrections of the replications that
            are not in `count`. They are subtracted too, because the corrections have expectation
            zero only when summed over all replications.
    """

    count: FloatArray
    sums: FloatArray
    products: FloatArray
    incomplete_corrections: MomentAccumulator | None = None

    @classmethod
    def create_empty(cls, variable_count: int, cell_shape: tuple[int, ...]) -> Self:
        return cls(
            count=np.zeros(cell_shape),
            sums=np.zeros((variable_count, *cell_shape)),
            products=np.zeros((variable_count, variable_count, *cell_shape)),
        )

    def add_replications(
        self, *variables: FloatArray, corrections: Sequence[FloatArray] = ()
    ) -> None:
        """Accumulate `variables`, skipping the replications in which any of them is not finite.

        Args:
            variables: One array of shape (*cells, replication) for each variable.
            corrections: Zero-mean control variate terms to subtract, one for each variable.
        """
        values = np.stack(variables)
        is_complete = np.isfinite(values).all(axis=0)
        if corrections:
            values -= corrections
            if not is_complete.all():
                if self.incomplete_corrections is None:
                    self.incomplete_corrections = self.create_empty(len(values), self.count.shape)
                self.incomplete_corrections.add_replications(
                    *np.where(is_complete, np.nan, corrections)
                )
        np.copyto(values, 0, where=~is_complete)
        self.count += is_complete.sum(axis=-1)
        self.sums += values.sum(axis=-1)
        self.products += (values[:, None] * values[None, :]).sum(axis=-1)

    def compute_mean(self, variable_index: int = 0) -> FloatArray:
        """Return the mean of one variable, with NaN in cells that have no replications."""
        total = self.sums[variable_index]
        if self.incomplete_corrections:
            total = total - self.incomplete_corrections.sums[variable_index]
        return divide_or_nan(total, self.count)

    def compute_variance(self, *coefficients: FloatArray | float) -> FloatArray:
        """Return the sample variance of a linear combination; omitted `coefficients` are 0."""
        total, square_terms = self._sum_linear_combination(coefficients)
        sum_of_squares = np.sum(square_terms, axis=0) - divide_or_nan(total**2, self.count)
        tolerance = _CANCELLATION_TOLERANCE * np.abs(square_terms).sum(axis=0)
        sum_of_squares[sum_of_squares < tolerance] = 0
        return divide_or_nan(sum_of_squares, self.count - 1)

    def compute_variance_gradient(self) -> tuple[FloatArray, FloatArray]:
        """Return the gradient of x's sample variance in (mean(x), mean(x^2)); x is variable 0."""
        bessel_factor = divide_or_nan(self.count, self.count - 1)
        return -2 * self.compute_mean(0) * bessel_factor, bessel_factor

    def compute_mcse(self, *gradient: FloatArray | float) -> FloatArray:
        """Return the delta-method MCSE of a function whose `gradient` in the means is given."""
        variance = self.compute_variance(*gradient)
        if self.incomplete_corrections:
            total, square_terms = self.incomplete_corrections._sum_linear_combination(gradient)
            sum_of_squares = np.sum(square_terms, axis=0).clip(min=0)
            sum_of_squares += divide_or_nan(total**2, self.count)
            variance = variance + divide_or_nan(sum_of_squares, self.count - 1)
        return np.sqrt(divide_or_nan(variance, self.count))

    def estimate_mean(self) -> MonteCarloEstimate:
        """Return the mean of variable 0 with its MCSE."""
        return MonteCarloEstimate(self.compute_mean(), self.compute_mcse(1))

    def _sum_linear_combination(
        self, coefficients: Sequence[FloatArray | float]
    ) -> tuple[FloatArray, list[FloatArray]]:
        """Return the sum of c'x over replications, and the terms of the sum of its square."""
        total = np.sum(
            [coefficient * self.sums[i] for i, coefficient in enumerate(coefficients)], axis=0
        )
        square_terms = [
            row_coefficient * column_coefficient * self.products[i, j]
            for i, row_coefficient in enumerate(coefficients)
            for j, column_coefficient in enumerate(coefficients)
        ]
        return total, square_terms


class PairedMomentAccumulator:
    """One variable's moments for every pair of methods, over the replications that both have.

    This lets a method be compared with the best one, which is known only after the last block.
    """

    def __init__(self, method_count: int, estimand_count: int) -> None:
        # Both are in the layout of `_compute_pairwise_sums`.
        self._sums = np.zeros((4, estimand_count, method_count, method_count))
        self._incomplete_correction_sums: FloatArray | None = None

    def add_replications(self, values: FloatArray, corrections: FloatArray | None = None) -> None:
        """Accumulate `values` minus any `corrections`, of shape (method, estimand, replication)."""
        is_present = np.isfinite(values)
        corrected_values = values if corrections is None else values - corrections
        self._sums += _compute_pairwise_sums(corrected_values, is_present)
        if corrections is not None and not is_present.all():
            incomplete_sums = _compute_pairwise_sums(corrections, np.ones_like(is_present))
            incomplete_sums -= _compute_pairwise_sums(corrections, is_present)
            if self._incomplete_correction_sums is None:
                self._incomplete_correction_sums = incomplete_sums
            else:
                self._incomplete_correction_sums += incomplete_sums

    def select_pairs(self, comparator_indices: IntArray) -> MomentAccumulator:
        """Pair every method with method `comparator_indices[estimand]`.

        In each cell of the result, variable 0 is the method's and variable 1 is the comparator's.
        """
        moments = _extract_pair_moments(self._sums, comparator_indices)
        if self._incomplete_correction_sums is not None:
            moments.incomplete_corrections = _extract_pair_moments(
                self._incomplete_correction_sums, comparator_indices
            )
        return moments


def _compute_pairwise_sums(values: FloatArray, is_present: BoolArray) -> FloatArray:
    """Return counts, sums, sums of squares and cross-products, shape (4, estimand, method, method).

    Entry [:, t, i, j] sums method i's `values` over the replications where i and j are present.
    """
    values = np.where(is_present, values, 0).swapaxes(0, 1)
    indicators = is_present.swapaxes(0, 1).astype(np.float64)
    return np.array(
        [
            indicators @ indicators.mT,
            values @ indicators.mT,
            values**2 @ indicators.mT,
            values @ values.mT,
        ]
    )


def _extract_pair_moments(
    pairwise_sums: FloatArray, comparator_indices: IntArray
) -> MomentAccumulator:
    """Extract each method's joint moments with its comparator from `_compute_pairwise_sums`."""
    counts, sums, squares, cross_products = pairwise_sums
    estimand_indices = np.arange(len(counts))
    method_indices = np.arange(counts.shape[1])[:, None]
    method_entries = estimand_indices, method_indices, comparator_indices
    comparator_entries = estimand_indices, comparator_indices, method_indices
    products = [
        [squares[method_entries], cross_products[method_entries]],
        [cross_products[method_entries], squares[comparator_entries]],
    ]
    return MomentAccumulator(
        count=counts[method_entries],
        sums=np.array([sums[method_entries], sums[comparator_entries]]),
        products=np.array(products),
    )
