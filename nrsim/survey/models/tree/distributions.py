"""Log upper-tail probabilities of the chi-square and F distributions, for compiled code.

numba cannot cache code that calls scipy's versions. In large samples those also underflow to 0,
which would make different p-values tie.
"""

import math

from nrsim.base.jit import jit_compile

CONTINUED_FRACTION_TOLERANCE = 1e-14


@jit_compile
def compute_log_chi_square_tail(statistic: float, degrees_of_freedom: int) -> float:
    """Return log P(X > `statistic`) for a chi-square variable X.

    Uses the recurrence Q(x; k + 2) = Q(x; k) + (x/2)^(k/2) exp(-x/2) / Gamma(k/2 + 1), starting
    from Q(x; 0) = 0 or Q(x; 1) = erfc(sqrt(x/2)).
    """
    half_statistic = statistic / 2
    if half_statistic <= 0:
        return 0.0
    log_tail = _compute_log_erfc(math.sqrt(half_statistic)) if degrees_of_freedom % 2 else -math.inf
    for k in range(degrees_of_freedom % 2, degrees_of_freedom, 2):
        log_term = k / 2 * math.log(half_statistic) - half_statistic - math.lgamma(k / 2 + 1)
        log_tail = max(log_tail, log_term) + math.log1p(math.exp(-abs(log_tail - log_term)))
    return log_tail


@jit_compile
def compute_log_f_tail(statistic: float, numerator_df: float, denominator_df: float) -> float:
    """Return log P(X > `statistic`) for an F variable X, whose degrees of freedom may be fractions.

    The tail is the regularized incomplete beta function I_x(a, b), where a = `denominator_df` / 2,
    b = `numerator_df` / 2 and x = 1 / (1 + `statistic` * b / a).
    """
    if statistic <= 0:
        return 0.0
    a, b = denominator_df / 2, numerator_df / 2
    odds = numerator_df * statistic / denominator_df
    if 1 / (1 + odds) < (a + 1) / (a + b + 2):
        return _compute_log_incomplete_beta(1 / (1 + odds), a, b)
    return math.log1p(-math.exp(_compute_log_incomplete_beta(odds / (1 + odds), b, a)))


@jit_compile
def _compute_log_erfc(x: float) -> float:
    """Return log erfc(`x`), by its asymptotic series where erfc would underflow."""
    if x < 25:
        return math.log(math.erfc(x))
    ratio = 1 / (2 * x * x)
    log_series = math.log1p(-ratio + 3 * ratio**2 - 15 * ratio**3)
    return -x * x - math.log(x * math.sqrt(math.pi)) + log_series


@jit_compile
def _compute_log_incomplete_beta(x: float, a: float, b: float) -> float:
    """Return log I_x(`a`, `b`), evaluating its continued fraction by Lentz's method.

    The fraction converges quickly for `x` below (`a` + 1) / (`a` + `b` + 2).
    """
    fraction = numerator_ratio = 1.0
    denominator_ratio = 0.0
    for step in range(1, 10_000):
        pair = step // 2
        term = x * (-(a + pair) * (a + b + pair) if step % 2 else pair * (b - pair))
        term /= (a + step - 1) * (a + step)
        numerator_ratio = 1 + term / numerator_ratio
        denominator_ratio = 1 / (1 + term * denominator_ratio)
        fraction *= numerator_ratio * denominator_ratio
        if abs(numerator_ratio * denominator_ratio - 1) < CONTINUED_FRACTION_TOLERANCE:
            break
    log_beta = math.lgamma(a) + math.lgamma(b) - math.lgamma(a + b)
    return a * math.log(x) + b * math.log1p(-x) - log_beta - math.log(a * fraction)
