"""Array kernels that accumulate and whiten the sums of `nrsim.simulation.control_variates`."""

import numpy as np
from numpy.typing import NDArray

from nrsim.base.arrays import BoolArray, FloatArray, IntArray
from nrsim.base.jit import jit_compile

# The sums in each component: three variables z, each under two sets of weights.
SUM_COUNT = 6
# A residual variance below this fraction of the terms that it was computed from is rounding error.
COLLINEARITY_TOLERANCE = 1e-8

Float32Array = NDArray[np.float32]


def compute_whitening_matrices(covariances: FloatArray, magnitudes: FloatArray) -> FloatArray:
    """Return matrices W such that W @ sums is uncorrelated with variance 1.

    This uses Gram-Schmidt orthogonalization, whose result is stable under rounding, unlike an
    eigendecomposition's. A row of W is NaN if its sum is collinear with the earlier sums.

    Args:
        covariances: The sums' covariance matrices, shape (..., SUM_COUNT, SUM_COUNT).
        magnitudes: For each variance, the sum of the absolute values of its terms, which sets the
            scale of its rounding error. Shape (..., SUM_COUNT).
    """
    matrices = np.zeros_like(covariances)
    is_independent = np.zeros(magnitudes.shape, dtype=bool)
    for j, unit_vector in enumerate(np.eye(SUM_COUNT)):
        projections = np.einsum("...ki,...i->...k", matrices, covariances[..., j])
        residual = unit_vector - np.einsum("...k,...ki->...i", projections, matrices)
        variance = np.einsum("...i,...ik,...k->...", residual, covariances, residual)
        tolerance = COLLINEARITY_TOLERANCE * (residual**2 * magnitudes).sum(axis=-1)
        is_independent[..., j] = variance > tolerance
        norm = np.sqrt(np.where(is_independent[..., j], variance, np.inf))
        matrices[..., j, :] = residual / norm[..., None]
    matrices[~is_independent] = np.nan
    return matrices


@jit_compile
def whiten_sums(sums: FloatArray, matrices: FloatArray, target_indices: IntArray) -> FloatArray:
    """Return each estimand's control variates, shape (prediction sets, estimands, 12).

    `sums` are centered, and have shape (prediction sets, 2 components, domains, SUM_COUNT).
    `matrices` has one more axis of length SUM_COUNT. `target_indices` gives each estimand's index
    on their domain axis, or -1 for a result of NaN.
    """
    values = np.full((len(sums), len(target_indices), 2 * SUM_COUNT), np.nan)
    for set_index, target, column in np.ndindex(values.shape):
        domain = target_indices[target]
        if domain >= 0:
            component = column // SUM_COUNT
            total = 0.0
            for k in range(SUM_COUNT):
                factor = matrices[set_index, component, domain, column % SUM_COUNT, k]
                total += factor * sums[set_index, component, domain, k]
            values[set_index, target, column] = total
    return values


@jit_compile
def _add_row_terms(
    sums: FloatArray,
    domain: int,
    adjusted_weight: float,
    unadjusted_weight: float,
    value: float,
    prediction: float,
    is_eligible: bool,
) -> None:
    """Add one row's three variables, under each of its two weights, to `sums[domain]`."""
    for start, weight in ((0, adjusted_weight), (3, unadjusted_weight)):
        sums[domain, start] += weight * value
        sums[domain, start + 1] += weight * prediction
        sums[domain, start + 2] += weight * is_eligible


@jit_compile
def accumulate_sums(
    sums: FloatArray,
    rows: IntArray,
    weights: FloatArray,
    values: Float32Array,
    predictions: Float32Array,
    eligible: BoolArray,
    domain_codes: IntArray,
) -> None:
    """Add the weighted totals over the population `rows` to `sums`, shape (domains, SUM_COUNT).

    `weights` has shape (2, len(rows)). The later arrays are indexed by population row.
    """
    for index, row in enumerate(rows):
        variables = values[row], predictions[row], eligible[row]
        _add_row_terms(sums, domain_codes[row], weights[0, index], weights[1, index], *variables)


@jit_compile
def accumulate_cross_products(
    products: FloatArray,
    rows: IntArray,
    group_offsets: IntArray,
    group_factors: FloatArray,
    weights: FloatArray,
    values: Float32Array,
    predictions: Float32Array,
    eligible: BoolArray,
    domain_codes: IntArray,
) -> None:
    """Add `group_factors[g] * outer(t, t)` to `products`, for each group g and domain.

    t is the group's vector of weighted totals in the domain, and `products` has shape (domains,
    SUM_COUNT, SUM_COUNT). Group g is `rows[group_offsets[g]:group_offsets[g + 1]]`. `weights` has
    shape (2, population rows), and the later arrays are indexed by population row.
    """
    totals = np.zeros((len(products), SUM_COUNT))
    has_totals = np.zeros(len(products), np.bool_)
    for group, factor in enumerate(group_factors):
        for index in range(group_offsets[group], group_offsets[group + 1]):
            row = rows[index]
            has_totals[domain_codes[row]] = True
            variables = values[row], predictions[row], eligible[row]
            _add_row_terms(totals, domain_codes[row], weights[0, row], weights[1, row], *variables)
        # Visit only the domains that occur in the group, which may be few of many.
        for index in range(group_offsets[group], group_offsets[group + 1]):
            domain = domain_codes[rows[index]]
            if has_totals[domain]:
                for j in range(SUM_COUNT):
                    for k in range(SUM_COUNT):
                        products[domain, j, k] += factor * totals[domain, j] * totals[domain, k]
                totals[domain] = 0.0
                has_totals[domain] = False
