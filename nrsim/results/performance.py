"""All performance measures of one scenario, after Morris, White and Crowther (2019).

This adds interval coverage and weight diagnostics to the accuracy measures. Inputs have shape
(method, estimand, replication), and results have shape (method, estimand).
"""

import numpy as np
from scipy.special import stdtrit

from nrsim.base.arrays import FloatArray
from nrsim.results.accuracy import MethodComparison
from nrsim.results.blocks import ReplicationBlock
from nrsim.results.control_variates import ControlVariateRegression
from nrsim.results.moments import (
    MomentAccumulator,
    MonteCarloEstimate,
    compute_sqrt_derivative,
    divide_or_nan,
)
from nrsim.simulation.estimate_schema import COUNT_COLUMN_DEFAULTS, SHARE_COLUMNS

CONFIDENCE_LEVEL = 0.95

# The column prefix of each variance estimator: Taylor linearization, and replicate weights.
VARIANCE_PREFIXES = ("", "replicate_")
# Stored columns whose means are reported with an MCSE, and those reported without one.
WEIGHT_DIAGNOSTIC_COLUMNS = ("design_effect", "largest_factor")
AVERAGED_COLUMNS = (*COUNT_COLUMN_DEFAULTS, *SHARE_COLUMNS.values(), "sample_size")
PERFORMANCE_INPUT_COLUMNS = (
    "replicate",
    "estimate",
    "respondents",
    *(f"{prefix}standard_error" for prefix in VARIANCE_PREFIXES),
    *(f"{prefix}degrees_of_freedom" for prefix in VARIANCE_PREFIXES),
    *WEIGHT_DIAGNOSTIC_COLUMNS,
    *AVERAGED_COLUMNS,
)


class PerformanceAccumulator:
    """Accumulate a scenario's summary columns, in memory independent of the replication count.

    Args:
        method_count: The number of methods.
        true_values: Shape (estimand,).
        baseline_index: The method that paired differences are taken from.
        regression: The control variate fit, if the study uses control variates.

    Attributes:
        comparison: The accuracy measures, corrected by `regression` if there is one.
    """

    def __init__(
        self,
        method_count: int,
        true_values: FloatArray,
        baseline_index: int,
        regression: ControlVariateRegression | None = None,
    ) -> None:
        cell_shape = method_count, len(true_values)
        self._regression = regression
        self._uncorrected = MethodComparison(method_count, true_values, baseline_index)
        self.comparison = self._uncorrected
        if regression:
            self.comparison = MethodComparison(method_count, true_values, baseline_index)
        self._intervals = {prefix: IntervalAccumulator(cell_shape) for prefix in VARIANCE_PREFIXES}
        self._means = {
            column: MomentAccumulator.create_empty(1, cell_shape)
            for column in (*WEIGHT_DIAGNOSTIC_COLUMNS, *AVERAGED_COLUMNS, "response_rate")
        }

    def add_block(self, block: ReplicationBlock) -> None:
        """Accumulate `block`, which has `PERFORMANCE_INPUT_COLUMNS` and any control variates."""
        errors, shifted_errors = self._uncorrected.add_block(block)
        if self._regression:
            self.comparison.add_block(block, self._regression.compute_corrections(block))
        for prefix, intervals in self._intervals.items():
            if block.has_values(f"{prefix}standard_error"):
                intervals.add_replications(
                    errors,
                    shifted_errors,
                    block[f"{prefix}standard_error"],
                    block[f"{prefix}degrees_of_freedom"],
                )
        for column in (*WEIGHT_DIAGNOSTIC_COLUMNS, *AVERAGED_COLUMNS):
            self._means[column].add_replications(block[column])
        response_rates = divide_or_nan(100 * block["respondents"], block["sample_size"])
        self._means["response_rate"].add_replications(response_rates)

    def compute_summary_columns(
        self, full_sample_index: int | None = None
    ) -> dict[str, FloatArray]:
        """Return the summary's numeric columns, in order.

        "efficiency" is relative to method `full_sample_index`, and is omitted if that is None.
        """
        accuracy = self._uncorrected.accuracy
        replication_count = self._uncorrected.replication_count
        cell_shape = accuracy.success_counts.shape
        accuracy_measures = self.comparison.compute_measures(full_sample_index)
        columns: dict[str, FloatArray] = {
            "replications": np.full(cell_shape, float(replication_count)),
            "failed": replication_count - accuracy.success_counts,
            "truth": np.broadcast_to(accuracy.true_values, cell_shape),
        }

        def add_measure(name: str, measure: MonteCarloEstimate) -> None:
            columns[name], columns[f"{name}_mcse"] = measure

        for name in ("relative_bias", "rrmse", "bias", "rmse"):
            add_measure(name, accuracy_measures.pop(name))
        add_measure("empirical_se", accuracy.estimate_empirical_se())
        for prefix, intervals in self._intervals.items():
            for name, measure in intervals.compute_measures().items():
                add_measure(prefix + name, measure)
            columns[f"{prefix}intervals"] = intervals.interval_counts
        for name in WEIGHT_DIAGNOSTIC_COLUMNS:
            add_measure(name, self._means[name].estimate_mean())
        for name in [name for name in accuracy_measures if name.endswith("_difference")]:
            add_measure(name, accuracy_measures.pop(name))
        for name in (*AVERAGED_COLUMNS, "response_rate"):
            columns[name] = self._means[name].compute_mean()
        for name, measure in accuracy_measures.items():
            add_measure(name, measure)
        if self._regression:
            columns["control_variates"] = self._regression.enabled_cells.astype(np.float64)
            for name, measure in self._uncorrected.compute_measures(full_sample_index).items():
                add_measure(f"plain_{name}", measure)
        return columns


class IntervalAccumulator:
    """Accumulate the performance of one variance estimator and of its Student t intervals."""

    def __init__(self, cell_shape: tuple[int, int]) -> None:
        # Its variables are the shifted error, the square of that, and the variance estimate.
        self._variance_moments = MomentAccumulator.create_empty(3, cell_shape)
        self._coverage_moments = MomentAccumulator.create_empty(1, cell_shape)
        self._width_moments = MomentAccumulator.create_empty(1, cell_shape)

    @property
    def interval_counts(self) -> FloatArray:
        """The number of replications that have both an estimate and a standard error."""
        return self._coverage_moments.count

    def add_replications(
        self,
        errors: FloatArray,
        shifted_errors: FloatArray,
        standard_errors: FloatArray,
        degrees_of_freedom: FloatArray,
    ) -> None:
        """Accumulate intervals. The first two arguments are `add_estimates`'s results."""
        unique_degrees, inverse = np.unique(degrees_of_freedom, return_inverse=True)
        critical_values = stdtrit(unique_degrees, (1 + CONFIDENCE_LEVEL) / 2)[inverse]
        half_widths = np.where(np.isnan(errors), np.nan, critical_values * standard_errors)
        self._variance_moments.add_replications(
            shifted_errors, shifted_errors**2, standard_errors**2
        )
        self._coverage_moments.add_replications(
            np.where(np.isnan(half_widths), np.nan, np.abs(errors) <= half_widths)
        )
        self._width_moments.add_replications(2 * half_widths)

    def compute_measures(self) -> dict[str, MonteCarloEstimate]:
        """Return the relative error of the standard error, the coverage and the mean width.

        The relative error is 100 * (sqrt(mean variance estimate / empirical variance) - 1).
        """
        moments = self._variance_moments
        empirical_variance = moments.compute_variance(1)
        variance_ratio = divide_or_nan(moments.compute_mean(2), empirical_variance)
        gradient = [
            divide_or_nan(-variance_ratio * derivative, empirical_variance)
            for derivative in moments.compute_variance_gradient()
        ]
        gradient.append(divide_or_nan(1, empirical_variance))
        relative_error = MonteCarloEstimate(
            np.sqrt(variance_ratio) - 1,
            moments.compute_mcse(*gradient) * compute_sqrt_derivative(variance_ratio),
        )
        coverage, coverage_mcse = self._coverage_moments.estimate_mean()
        # At 0% or 100% coverage the MCSE would be 0; use the 1 / n that one exception would give.
        coverage_mcse = np.maximum(coverage_mcse, divide_or_nan(1, self.interval_counts))
        return {
            "se_relative_error": relative_error.scale_by(100),
            "coverage": MonteCarloEstimate(coverage, coverage_mcse).scale_by(100),
            "interval_width": self._width_moments.estimate_mean(),
        }
