"""Bias and mean squared error of each method, alone and paired with other methods.

With e = estimate - true value, and means taken over replications: bias = mean(e), MSE = mean(e^2),
RMSE = sqrt(MSE) and the empirical standard error is sd(e) (Morris, White and Crowther 2019).

Unless stated otherwise, inputs have shape (method, estimand, replication) and results have shape
(method, estimand).
"""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nrsim.base.arrays import BoolArray, FloatArray, IntArray
from nrsim.base.labels import Estimand
from nrsim.results.blocks import (
    ROUNDING_TOLERANCE,
    ReplicationBlock,
    compute_errors,
    get_first_finite,
)
from nrsim.results.control_variates import ControlVariateCorrection, PairedCorrections
from nrsim.results.moments import (
    MomentAccumulator,
    MonteCarloEstimate,
    PairedMomentAccumulator,
    compute_sqrt_derivative,
    divide_or_nan,
)

# A gain's MCSE comes from this many groups of replications, formed by index modulo the count.
# Scenarios share random numbers by index, so the groups capture the correlation between them.
REPLICATION_GROUP_COUNT = 50
# The gain assigned to an estimand on which exactly one of two methods has an MSE of 0.
EXACT_ESTIMATE_GAIN = np.log(10)


class MethodComparison:
    """Accumulate every method's accuracy in one scenario, and its paired differences from others.

    Attributes:
        replication_count: The number of replications added, including failed ones.
        accuracy: Each method's unpaired measures.
        baseline_pairs: Each method paired with method `baseline_index`.
        gain_accumulator: Each method's gain over the baseline, across estimands.
    """

    def __init__(self, method_count: int, true_values: FloatArray, baseline_index: int) -> None:
        cell_shape = method_count, len(true_values)
        self.replication_count = 0
        self.accuracy = AccuracyAccumulator(method_count, true_values)
        self.baseline_pairs = PairedErrors(
            errors=MomentAccumulator.create_empty(2, cell_shape),
            squared_errors=MomentAccumulator.create_empty(2, cell_shape),
        )
        self.gain_accumulator = GainAccumulator(cell_shape)
        self._baseline_index = baseline_index
        self._pairwise_errors = PairedMomentAccumulator(*cell_shape)
        self._pairwise_squared_errors = PairedMomentAccumulator(*cell_shape)

    def add_block(
        self, block: ReplicationBlock, corrections: PairedCorrections | None = None
    ) -> tuple[FloatArray, FloatArray]:
        """Accumulate `block`'s estimates, minus any control variate `corrections`.

        Returns:
            The result of `AccuracyAccumulator.add_estimates`.
        """
        self.replication_count += block.replication_count
        correction = corrections.method if corrections else None
        errors, shifted_errors = self.accuracy.add_estimates(block["estimate"], correction)
        self._pairwise_errors.add_replications(errors, correction.error if correction else None)
        self._pairwise_squared_errors.add_replications(
            errors**2, correction.squared_error if correction else None
        )
        paired_errors = np.array(np.broadcast_arrays(errors, errors[self._baseline_index]))
        paired_squares = paired_errors**2
        error_corrections = [side.error for side in corrections or ()]
        square_corrections = [side.squared_error for side in corrections or ()]
        self.baseline_pairs.errors.add_replications(*paired_errors, corrections=error_corrections)
        self.baseline_pairs.squared_errors.add_replications(
            *paired_squares, corrections=square_corrections
        )
        self.gain_accumulator.add_replications(
            paired_squares, block.replication_indices, square_corrections
        )
        return errors, shifted_errors

    def pair_with(self, comparator_indices: IntArray) -> PairedErrors:
        """Pair every method with method `comparator_indices[estimand]`."""
        return PairedErrors(
            self._pairwise_errors.select_pairs(comparator_indices),
            self._pairwise_squared_errors.select_pairs(comparator_indices),
        )

    @property
    def overcorrected_cells(self) -> BoolArray:
        """The cells where control variate corrections made a variance or a paired MSE negative."""
        squared_errors = self.baseline_pairs.squared_errors
        return (
            (self.accuracy.compute_variance() < 0)
            | (squared_errors.compute_mean(0) < 0)
            | (squared_errors.compute_mean(1) < 0)
        )

    def compute_measures(self, full_sample_index: int | None) -> dict[str, MonteCarloEstimate]:
        """Return the accuracy measures, keyed by summary column.

        "efficiency" is relative to method `full_sample_index`, and is omitted if that is None.
        """
        percent_scale = self.accuracy.compute_percent_scale()
        measures = {}
        for suffix, source in (("", self.accuracy), ("_difference", self.baseline_pairs)):
            bias = source.estimate_bias()
            rmse = source.estimate_rmse()
            measures[f"relative_bias{suffix}"] = bias.scale_by(percent_scale)
            measures[f"rrmse{suffix}"] = rmse.scale_by(percent_scale)
            measures[f"bias{suffix}"] = bias
            measures[f"rmse{suffix}"] = rmse
        measures["mse"] = self.accuracy.estimate_mse()
        if full_sample_index is not None:
            pairs = self.pair_with(np.full(len(percent_scale), full_sample_index))
            measures["efficiency"] = pairs.estimate_efficiency()
        return measures


class AccuracyAccumulator:
    """Accumulate each method's errors from `true_values`, which has shape (estimand,)."""

    def __init__(self, method_count: int, true_values: FloatArray) -> None:
        self.true_values = true_values
        # Each cell's first error is subtracted from the rest. This avoids cancellation when the
        # bias is far larger than the standard deviation, as in a census with nonresponse.
        self._shift = np.full((method_count, len(true_values)), np.nan)
        # Variable 0 is the shifted error, and variable 1 is its square.
        self._moments = MomentAccumulator.create_empty(2, self._shift.shape)

    @property
    def success_counts(self) -> FloatArray:
        """The number of replications that produced an estimate."""
        return self._moments.count

    def add_estimates(
        self, estimates: FloatArray, correction: ControlVariateCorrection | None = None
    ) -> tuple[FloatArray, FloatArray]:
        """Accumulate `estimates` (NaN for a failure), minus any control variate `correction`.

        Returns:
            The uncorrected errors, and those errors minus a constant for each cell.
        """
        errors = compute_errors(estimates, self.true_values)
        self._shift = np.where(np.isnan(self._shift), get_first_finite(errors), self._shift)
        corrections: tuple[FloatArray, ...] = ()
        if correction:
            # Failed replications have corrections too, so the shift must be fixed now, even in a
            # cell that has no estimate yet.
            self._shift = np.nan_to_num(self._shift)
            corrections = (
                correction.error,
                correction.squared_error - 2 * self._shift[..., None] * correction.error,
            )
        shifted_errors = errors - self._shift[..., None]
        self._moments.add_replications(shifted_errors, shifted_errors**2, corrections=corrections)
        return errors, shifted_errors

    def estimate_bias(self) -> MonteCarloEstimate:
        mean, mcse = self._moments.estimate_mean()
        return MonteCarloEstimate(self._shift + mean, mcse)

    def estimate_mse(self) -> MonteCarloEstimate:
        moments, shift = self._moments, self._shift
        mse = moments.compute_mean(1) + 2 * shift * moments.compute_mean(0) + shift**2
        return MonteCarloEstimate(mse, moments.compute_mcse(2 * shift, 1))

    def estimate_rmse(self) -> MonteCarloEstimate:
        mse, mcse = self.estimate_mse()
        return MonteCarloEstimate(np.sqrt(mse), mcse * compute_sqrt_derivative(mse))

    def estimate_empirical_se(self) -> MonteCarloEstimate:
        """Return the standard deviation of the estimates over replications."""
        variance = self._moments.compute_variance(1)
        variance_mcse = self._moments.compute_mcse(*self._moments.compute_variance_gradient())
        return MonteCarloEstimate(
            np.sqrt(variance), variance_mcse * compute_sqrt_derivative(variance)
        )

    def compute_variance(self) -> FloatArray:
        """Return the MSE minus the squared bias, which control variates can make negative."""
        return self._moments.compute_mean(1) - self._moments.compute_mean(0) ** 2

    def compute_percent_scale(self) -> FloatArray:
        """Return 100 / |true value|, shape (estimand,), with NaN where the true value is zero.

        A true value that is negligible beside the RMSE, such as the mean of a centered outcome,
        counts as zero.
        """
        magnitudes = np.abs(self.true_values)
        tolerance = ROUNDING_TOLERANCE * np.fmax.reduce(self.estimate_rmse().value, axis=0)
        return divide_or_nan(100, np.where(magnitudes <= tolerance, 0, magnitudes))


class PairedErrors(NamedTuple):
    """The joint moments of each method (variable 0) and a comparator method (variable 1).

    Only replications where both succeeded count. Pairing cancels most of the Monte Carlo error of
    a difference.
    """

    errors: MomentAccumulator
    squared_errors: MomentAccumulator

    def estimate_bias(self, sign: int = -1) -> MonteCarloEstimate:
        """Return the method's bias minus the comparator's, or their sum if `sign` is 1."""
        value = self.errors.compute_mean(0) + sign * self.errors.compute_mean(1)
        return MonteCarloEstimate(value, self.errors.compute_mcse(1, sign))

    def estimate_mse(self) -> MonteCarloEstimate:
        """Return the method's MSE minus the comparator's."""
        difference = self.squared_errors.compute_mean(0) - self.squared_errors.compute_mean(1)
        return MonteCarloEstimate(difference, self.squared_errors.compute_mcse(1, -1))

    def estimate_rmse(self) -> MonteCarloEstimate:
        """Return the method's RMSE minus the comparator's."""
        # With control variates, an MSE over a few shared replications can be negative.
        method_mse, comparator_mse = (
            np.where(mse < 0, np.nan, mse) for mse in map(self.squared_errors.compute_mean, (0, 1))
        )
        mcse = self.squared_errors.compute_mcse(
            compute_sqrt_derivative(method_mse), -compute_sqrt_derivative(comparator_mse)
        )
        return MonteCarloEstimate(np.sqrt(method_mse) - np.sqrt(comparator_mse), mcse)

    def estimate_efficiency(self) -> MonteCarloEstimate:
        """Return the method's MSE as a percentage of the comparator's."""
        comparator_mse = self.squared_errors.compute_mean(1)
        mse_ratio = divide_or_nan(self.squared_errors.compute_mean(0), comparator_mse)
        reciprocal = divide_or_nan(1, comparator_mse)
        mcse = self.squared_errors.compute_mcse(reciprocal, -mse_ratio * reciprocal)
        return MonteCarloEstimate(mse_ratio, mcse).scale_by(100)


class GainAccumulator:
    """Accumulate each method's gain over the baseline, the statistic that the verdict tests.

    The gain is the weighted mean over estimands of log(baseline MSE / method MSE), on the
    replications where both succeeded. It is positive if the method is the more accurate.
    """

    def __init__(self, cell_shape: tuple[int, int]) -> None:
        # Sums of squared errors: the method's, then the baseline's.
        self._group_sums = np.zeros((2, *cell_shape, REPLICATION_GROUP_COUNT))

    def add_replications(
        self,
        squared_errors: FloatArray,
        replication_indices: IntArray,
        corrections: Sequence[FloatArray],
    ) -> None:
        """Add squared errors to the sums of their replication groups.

        Args:
            squared_errors: The method's and the baseline's, shape (2, method, estimand,
                replication).
            replication_indices: Shape (replication,).
            corrections: Control variate terms to subtract from those two, or an empty sequence.
        """
        paired_squares = np.where(np.isnan(squared_errors.sum(axis=0)), 0, squared_errors)
        if corrections:
            paired_squares -= corrections
        groups = replication_indices % REPLICATION_GROUP_COUNT
        self._group_sums += paired_squares @ np.eye(REPLICATION_GROUP_COUNT)[groups]

    def compute_gains(self, estimand_weights: FloatArray) -> FloatArray:
        """Return the gains and their linearization, shape (method, 1 + group).

        Column 0 is the gain. The others are each replication group's influence on it, from which
        `compute_gain_mcse` finds the MCSE. An estimand on which both MSEs are 0 is left out.
        """
        totals = self._group_sums.sum(axis=-1).clip(min=0)
        method_totals, baseline_totals = totals
        are_both_positive = (totals > 0).all(axis=0)
        weights = estimand_weights * (totals > 0).any(axis=0)
        with np.errstate(all="ignore"):
            log_ratios = np.where(
                are_both_positive,
                np.log(baseline_totals / method_totals),
                EXACT_ESTIMATE_GAIN * np.sign(baseline_totals - method_totals),
            )
            method_shares, baseline_shares = self._group_sums / totals[..., None]
        influences = np.where(are_both_positive[..., None], baseline_shares - method_shares, 0)
        estimand_gains = np.concatenate([log_ratios[..., None], influences], axis=-1)
        gains: FloatArray = np.einsum("mt,mtg->mg", weights, estimand_gains)
        gains /= weights.sum(axis=1, keepdims=True).clip(min=1e-300)
        return gains


def compute_gain_mcse(gains: FloatArray, replication_count: int) -> FloatArray:
    """Return the MCSE of `gains` from `GainAccumulator.compute_gains`, or of a weighted sum.

    For G groups with influences u, the MCSE is sqrt(G / (G - 1) * sum(u^2)).
    """
    group_count = min(replication_count, REPLICATION_GROUP_COUNT)
    sum_of_squares = (gains[..., 1:] ** 2).sum(axis=-1)
    return np.asarray(np.sqrt(sum_of_squares * group_count / max(group_count - 1, 1)))


def compute_estimand_weights(estimands: Sequence[Estimand]) -> FloatArray:
    """Return each estimand's weight in the gain.

    A whole-population estimand has weight 1. The domains of one statistic share a weight of 1.
    """
    keys = [(outcome, statistic, domain == "all") for outcome, statistic, domain in estimands]
    counts = Counter(keys)
    return np.array([1 / counts[key] for key in keys])
