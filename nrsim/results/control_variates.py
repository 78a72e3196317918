"""Reduce Monte Carlo error by regressing each method's estimation error on control variates.

Each replication stores control variates C that have mean 0 and are uncorrelated with variance 1
(see `nrsim.simulation`). With b the coefficients of the error e on C, m the bias, and c = b'C, the
performance measures are computed from

    e - c    and    e^2 - (2 m c + c^2 - b'b).

b and m are cross-fitted: a replication's values come from the other folds only. The subtracted
terms therefore have expectation exactly zero, for any number of replications.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from nrsim.base.arrays import BoolArray, FloatArray
from nrsim.results.blocks import ReplicationBlock, compute_errors, get_first_finite
from nrsim.simulation.estimate_schema import CONTROL_VARIATE_COLUMNS, EXACT_CONTROLS_COLUMN

CONTROL_VARIATE_FIT_COLUMNS = (
    "replicate",
    "estimate",
    *CONTROL_VARIATE_COLUMNS,
    EXACT_CONTROLS_COLUMN,
)
# A replication's fold is its index modulo this.
CROSS_FITTING_FOLD_COUNT = 10
# With fewer replications, estimating the coefficients adds more variance than they remove.
MIN_FIT_REPLICATIONS = 30
# More replications would not noticeably improve the coefficients.
MAX_FIT_REPLICATIONS = 5000
# In units of replications. It bounds the coefficient of a control variate that has not varied.
_MIN_RIDGE_PENALTY = 0.1

# The variables of a cross-product matrix: a constant, an indicator that the dependent variable is
# present, that variable minus its shift (0 if absent), and then the control variates.
_CONSTANT, _PRESENT, _DEPENDENT = range(3)
_CONTROLS = slice(3, None)


class ControlVariateCorrection(NamedTuple):
    """Zero-mean terms to subtract from errors and from squared errors.

    Each has shape (method, estimand, replication).
    """

    error: FloatArray
    squared_error: FloatArray


class PairedCorrections(NamedTuple):
    """The corrections of both sides of each method's comparison with the baseline."""

    method: ControlVariateCorrection
    baseline: ControlVariateCorrection


class ControlVariateRegression:
    """Cross-fitted ridge regressions on the control variates, two for each cell.

    One is of the method's error. The other is of that error minus the baseline's.

    Args:
        blocks: The replications to fit, with `CONTROL_VARIATE_FIT_COLUMNS`.
        method_count: The number of methods.
        true_values: Shape (estimand,).
        baseline_index: The index of the baseline method.

    Attributes:
        enabled_cells: Where corrections are applied, shape (method, estimand).
    """

    def __init__(
        self,
        blocks: Iterable[ReplicationBlock],
        method_count: int,
        true_values: FloatArray,
        baseline_index: int,
    ) -> None:
        cell_shape = method_count, len(true_values)
        error_products = _CrossProductAccumulator(cell_shape)
        difference_products = _CrossProductAccumulator(cell_shape)
        for block in blocks:
            errors = compute_errors(block["estimate"], true_values)
            controls = [block[column] for column in CONTROL_VARIATE_COLUMNS]
            error_products.add_block(errors, controls, block)
            difference_products.add_block(errors - errors[baseline_index], controls, block)
        self.enabled_cells = error_products.has_enough_data
        self._baseline_index = baseline_index
        self._error_fit = error_products.fit_folds()
        self._difference_fit = difference_products.fit_folds()

    def disable_cells(self, cells: BoolArray) -> bool:
        """Stop correcting `cells`, a mask of shape (method, estimand).

        Returns:
            Whether any of them was enabled.
        """
        was_enabled = bool((self.enabled_cells & cells).any())
        self.enabled_cells = self.enabled_cells & ~cells
        return was_enabled

    def compute_corrections(self, block: ReplicationBlock) -> PairedCorrections:
        """Return the corrections of `block`'s errors, for each method and for the baseline.

        With separate fits, two methods that nearly agree would differ by those fits' sampling
        noise. So in a comparison, the baseline's coefficients are the method's minus those of the
        difference, unless the two separate fits leave less residual variance.
        """
        error_fit, difference_fit = self._error_fit, self._difference_fit
        method_correction = self._compute_correction(error_fit.coefficients, error_fit.mean, block)
        implied_baseline_correction = self._compute_correction(
            error_fit.coefficients - difference_fit.coefficients,
            error_fit.mean - difference_fit.mean,
            block,
        )
        separate_baseline_correction = np.array(method_correction)[:, [self._baseline_index]]
        baseline_variance = error_fit.residual_variance[:, [self._baseline_index]]
        # A baseline with no error, such as a calibrated total, must get no correction.
        is_baseline_exact = baseline_variance == 0
        has_lower_variance = (
            error_fit.residual_variance + baseline_variance < difference_fit.residual_variance
        )
        uses_separate_fits = (
            (has_lower_variance | is_baseline_exact)
            & self.enabled_cells
            & self.enabled_cells[self._baseline_index]
        )
        baseline_correction = np.where(
            _expand_folds(uses_separate_fits, block),
            separate_baseline_correction,
            implied_baseline_correction,
        )
        return PairedCorrections(method_correction, ControlVariateCorrection(*baseline_correction))

    def _compute_correction(
        self, coefficients: FloatArray, bias: FloatArray, block: ReplicationBlock
    ) -> ControlVariateCorrection:
        """Evaluate the module's formulas for `block`.

        Only the leading "exact" control variates are known to have unit covariance. The square of
        the other ones' part of c has no known expectation, so that term is not subtracted.

        Args:
            coefficients: b, shape (fold, method, estimand, control).
            bias: m, shape (fold, method, estimand).
        """
        exact_counts = block[EXACT_CONTROLS_COLUMN]
        exact_part, inexact_part, exact_variance = np.zeros((3, *exact_counts.shape))
        for index, column in enumerate(CONTROL_VARIATE_COLUMNS):
            control = block[column]
            slope = _expand_folds(coefficients[..., index] * self.enabled_cells, block)
            slope *= ~np.isnan(control)
            term = slope * np.nan_to_num(control)
            is_exact = index < exact_counts
            exact_part += term * is_exact
            inexact_part += term * ~is_exact
            exact_variance += slope**2 * is_exact
        error = exact_part + inexact_part
        centered_square = exact_part * (exact_part + 2 * inexact_part) - exact_variance
        squared_error = centered_square + 2 * _expand_folds(bias, block) * error
        return ControlVariateCorrection(error, squared_error)


class _RidgeFit(NamedTuple):
    """A ridge regression for each cell. Cross-fitted arrays have a leading fold axis.

    Attributes:
        coefficients: Shape (..., method, estimand, control).
        mean: The dependent variable's fitted value where every control variate is 0.
        residual_variance: The variance that the control variates do not explain.
    """

    coefficients: FloatArray
    mean: FloatArray
    residual_variance: FloatArray


class _CrossProductAccumulator:
    """Sufficient statistics for regressing one variable on the control variates, by fold."""

    def __init__(self, cell_shape: tuple[int, int]) -> None:
        # Each cell's first value is subtracted, to avoid cancellation when the mean is large.
        self._shift = np.full(cell_shape, np.nan)
        # Replications that have both a value and control variates; format 1 runs stored none.
        self._usable_counts = np.zeros(cell_shape)
        variable_count = _CONTROLS.start + len(CONTROL_VARIATE_COLUMNS)
        self._products = np.zeros(
            (CROSS_FITTING_FOLD_COUNT, *cell_shape, variable_count, variable_count)
        )

    @property
    def has_enough_data(self) -> BoolArray:
        """Which cells have `MIN_FIT_REPLICATIONS` and a nonzero control variate."""
        has_controls = self._products[..., _CONTROLS, _CONTROLS].any(axis=(0, -2, -1))
        return np.asarray((self._usable_counts >= MIN_FIT_REPLICATIONS) & has_controls)

    def add_block(
        self, values: FloatArray, controls: list[FloatArray], block: ReplicationBlock
    ) -> None:
        """Accumulate `values` and `controls`, each of shape (method, estimand, replication)."""
        self._shift = np.where(np.isnan(self._shift), get_first_finite(values), self._shift)
        self._usable_counts += np.isfinite(values + block[EXACT_CONTROLS_COLUMN]).sum(axis=-1)
        leading = np.ones_like(values), ~np.isnan(values), values - self._shift[..., None]
        variables = np.nan_to_num(np.stack([*leading, *controls], -2))
        folds = block.replication_indices % CROSS_FITTING_FOLD_COUNT
        for fold in np.unique(folds):
            fold_variables = variables[..., folds == fold]
            self._products[fold] += fold_variables @ fold_variables.mT

    def fit_folds(self) -> _RidgeFit:
        """Fit each fold's regression to the replications outside that fold."""
        total_products = self._products.sum(axis=0)
        fits = (_fit_ridge(total_products - fold_products) for fold_products in self._products)
        coefficients, mean, residual_variance = map(np.array, zip(*fits, strict=True))
        return _RidgeFit(coefficients, np.nan_to_num(mean + self._shift), residual_variance)


def _expand_folds(fold_values: NDArray[Any], block: ReplicationBlock) -> NDArray[Any]:
    """Give each replication its fold's value: shape (fold, ...) becomes (..., replication)."""
    folds = block.replication_indices % CROSS_FITTING_FOLD_COUNT
    return np.moveaxis(fold_values, 0, -1).take(folds, axis=-1)


def _fit_ridge(products: FloatArray) -> _RidgeFit:
    """Fit ridge regressions from cross-product matrices, shape (*cells, variable, variable).

    The penalty is k * residual variance / explained variance, for k control variates that vary.
    Weak control variates are thus shrunk toward 0, and add little noise.
    """
    count = products[..., _CONSTANT, _CONSTANT].clip(min=1)
    present_count = products[..., _PRESENT, _PRESENT].clip(min=1)
    mean = products[..., _PRESENT, _DEPENDENT] / present_count
    control_sums = products[..., _CONSTANT, _CONTROLS]
    total_squares = (products[..., _DEPENDENT, _DEPENDENT] - present_count * mean**2).clip(min=0)
    cross_products = (
        products[..., _DEPENDENT, _CONTROLS] - mean[..., None] * products[..., _PRESENT, _CONTROLS]
    )
    gram_matrix = products[..., _CONTROLS, _CONTROLS] - np.einsum(
        "...j,...k,...->...jk", control_sums, control_sums, 1 / count
    )
    control_count = np.count_nonzero(np.einsum("...jj->...j", gram_matrix), axis=-1)
    identity = np.eye(len(CONTROL_VARIATE_COLUMNS))

    def solve_coefficients(penalty: FloatArray) -> FloatArray:
        matrix = gram_matrix + (_MIN_RIDGE_PENALTY + penalty[..., None, None]) * identity
        return np.linalg.solve(matrix, cross_products[..., None])[..., 0]

    explained_squares = (solve_coefficients(np.zeros_like(mean)) * cross_products).sum(axis=-1)
    residual_squares = (total_squares - explained_squares).clip(min=0)
    residual_variance = residual_squares / (count - control_count - 1).clip(min=1)
    explained_variance = total_squares / (count - 1).clip(min=1) - residual_variance
    explained_variance = explained_variance.clip(min=1e-3 * residual_variance + 1e-300)
    coefficients = solve_coefficients(control_count * residual_variance / explained_variance)
    intercept = mean - (coefficients * control_sums).sum(axis=-1) / present_count
    return _RidgeFit(coefficients, intercept, residual_variance)
