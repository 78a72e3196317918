"""Array type aliases, and numerical helpers that several packages share."""

from typing import cast

import numpy as np
from numpy.typing import NDArray

FloatArray = NDArray[np.float64]
IntArray = NDArray[np.int64]
BoolArray = NDArray[np.bool_]

# The initial value of counters in numba code. numba types a plain 0 as a literal, and compiles a
# second specialization of any function that receives it.
INT64_ZERO = cast(int, np.int64(0))


def expit(logit: FloatArray) -> FloatArray:
    """Return the logistic function 1 / (1 + exp(-logit)) elementwise, without overflow."""
    probability: FloatArray = np.exp(-np.logaddexp(0, -logit))
    return probability


def compute_rounded_quantiles(values: FloatArray, fractions: list[float]) -> FloatArray:
    """Return quantiles of `values` that can be shown without disclosing anyone's exact value.

    They are rounded to two significant digits of the range between the 10th and 90th percentiles.
    """
    spread = np.ptp(np.quantile(values, [0.1, 0.9])) or np.ptp(values) or 1
    quantiles = np.quantile(values, fractions, method="lower")
    return np.asarray(quantiles.round(1 - int(np.floor(np.log10(spread)))))
