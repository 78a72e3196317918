"""The resampling tests that select the covariate on which a survey tree's node splits.

Each row has a score e = w (y - mean). A numeric covariate's test statistic is the maximum absolute
cumulative sum (CUSUM) of the scores, in order of its values. A categorical covariate's is half the
sum of its categories' absolute score totals, which is the maximum CUSUM over all category orders.
The null distribution comes from permuting the scores, or from flipping their signs by cluster.

Only the decision p <= alpha is needed, so resamples are drawn in batches until it is clear. Scores
sum to zero, so every pass over a covariate's levels can omit the last level.
"""

import math
from typing import NamedTuple

import numpy as np

from nrsim.base.arrays import INT64_ZERO, BoolArray, FloatArray, IntArray
from nrsim.base.jit import jit_compile
from nrsim.survey.models.tree.levels import LevelIndex

# The number of resamples in a batch: one for each bit of a random 64-bit integer.
BATCH_SIZE = 64
NORMAL_TABLE_SIZE = 1 << 15
# Sums that differ by less than this, relative to the size of their terms, are tied.
RELATIVE_TIE_TOLERANCE = 1e-10
# Covariate types. The first level of an ORDERED_WITH_MISSING covariate holds its missing values.
ORDERED, ORDERED_WITH_MISSING, CATEGORICAL = range(3)
# Test decisions.
NOT_SIGNIFICANT, UNDECIDED, SIGNIFICANT = -1, 0, 1


class ResamplingCriterion(NamedTuple):
    """The decision rule of a resampling test.

    Attributes:
        draw_count: The number of resamples in the full test.
        max_exceedances: The test is significant if at most this many resampled statistics are as
            large as the observed one.
        uses_sign_flip: Whether to flip signs by cluster, rather than permute the scores.
    """

    draw_count: int
    max_exceedances: int
    uses_sign_flip: bool


def build_normal_table() -> FloatArray:
    """Return fixed standard normal deviates, rescaled to have exactly mean 0 and variance 1.

    The table wraps around, so a batch may start at any index below `NORMAL_TABLE_SIZE`.
    """
    table = np.random.default_rng(0).standard_normal(NORMAL_TABLE_SIZE)
    return np.resize((table - table.mean()) / table.std(), NORMAL_TABLE_SIZE + BATCH_SIZE)


@jit_compile
def select_split_covariate(
    levels: LevelIndex,
    is_categorical: BoolArray,
    scores: FloatArray,
    weights: FloatArray,
    cluster_ids: IntArray,
    criterion: ResamplingCriterion,
    normal_table: FloatArray,
    seed: int,
    node_index: int,
) -> int:
    """Return the significant covariate with the largest test statistic, or -1 if there is none.

    Covariates are tested in decreasing order of their statistics, until one is significant.

    Args:
        levels: The index of the node's rows.
        is_categorical: Shape (covariates,).
        scores: Shape (rows,). They sum to zero, and their maximum absolute value is 1.
        weights: Shape (rows,).
        cluster_ids: Shape (rows,).
        criterion: The test's decision rule.
        normal_table: The result of `build_normal_table`.
        seed: The tree's seed.
        node_index: The node's number, which selects its random stream.
    """
    covariate_count, row_count = len(is_categorical), len(scores)
    node_key = _generate_random_bits(_generate_random_bits(np.uint64(seed), 1), node_index)
    absolute_sum = squared_sum = fourth_power_sum = weight_sum = 0.0
    for row in range(row_count):
        absolute_sum += abs(scores[row])
        squared_sum += scores[row] ** 2
        fourth_power_sum += scores[row] ** 4
        weight_sum += weights[row]
    tie_tolerance = RELATIVE_TIE_TOLERANCE * absolute_sum

    offsets = levels.level_offsets
    covariate_types = np.empty(covariate_count, np.int64)
    # A constant covariate, or one that has been tested, has the statistic -inf.
    statistics = np.empty(covariate_count)
    for covariate in range(covariate_count):
        if is_categorical[covariate]:
            covariate_types[covariate] = CATEGORICAL
        elif math.isnan(levels.values[offsets[covariate]]):
            covariate_types[covariate] = ORDERED_WITH_MISSING
        else:
            covariate_types[covariate] = ORDERED
        statistics[covariate] = -np.inf
        if offsets[covariate + 1] - offsets[covariate] > 1:
            statistics[covariate] = _compute_max_cusum(
                levels, covariate, covariate_types[covariate], scores
            )

    permuted_scores = scores.copy()
    # Each batch's sum(flipped scores) / sum(weights), which all covariates share. The slice makes
    # an empty list whose element type numba can infer.
    flipped_means = [np.zeros(BATCH_SIZE)][:0]
    for _ in range(covariate_count):
        covariate = 0
        for candidate in range(covariate_count):
            if statistics[candidate] > statistics[covariate] + tie_tolerance:
                covariate = candidate
        if statistics[covariate] < 0:
            break
        observed = statistics[covariate] - tie_tolerance
        statistics[covariate] = -np.inf
        covariate_type = covariate_types[covariate]
        level_sizes = levels.row_counts[offsets[covariate] : offsets[covariate + 1]]
        decision = UNDECIDED
        if not criterion.uses_sign_flip:
            decision = _decide_by_normal_approximation(
                level_sizes,
                covariate_type,
                observed,
                row_count,
                squared_sum / (row_count - 1),
                math.sqrt(fourth_power_sum / squared_sum),
                criterion,
                normal_table,
                node_key,
            )
            if covariate_type != ORDERED_WITH_MISSING and level_sizes[0] > level_sizes[-1]:
                # Reversal keeps the null distribution, and the last level needs no random draws.
                level_sizes = level_sizes[::-1].copy()
        batch = exceedance_count = INT64_ZERO
        while decision == UNDECIDED:
            batch_key = _generate_random_bits(node_key, batch)
            if criterion.uses_sign_flip:
                if batch == len(flipped_means):
                    means = np.zeros(BATCH_SIZE)
                    for row in range(row_count):
                        scaled_score = scores[row] / weight_sum
                        _add_sign_flipped_score(means, scaled_score, cluster_ids[row], batch_key)
                    flipped_means.append(means)
                resampled = _draw_sign_flip_statistics(
                    levels,
                    covariate,
                    covariate_type,
                    scores,
                    weights,
                    cluster_ids,
                    flipped_means[batch],
                    batch_key,
                )
            else:
                resampled = draw_permutation_statistics(
                    level_sizes, covariate_type, permuted_scores, batch_key
                )
            exceedance_count, decision = _update_sequential_test(
                resampled, observed, batch, exceedance_count, criterion
            )
            batch += 1
        if decision == SIGNIFICANT:
            return covariate
    return -1


@jit_compile
def _update_sequential_test(
    resampled: FloatArray,
    observed: float,
    batch: int,
    exceedance_count: int,
    criterion: ResamplingCriterion,
) -> tuple[int, int]:
    """Add batch number `batch` to a test, and return the new `exceedance_count` and the decision.

    The test stops when the remaining draws cannot change the decision, or are very unlikely to. If
    the full test's count were borderline, the count so far would be hypergeometric; a count more
    than three standard deviations from that distribution's mean decides the test.
    """
    draw_count, max_exceedances, _ = criterion
    completed_count = min((batch + 1) * BATCH_SIZE, draw_count)
    for draw in range(completed_count - batch * BATCH_SIZE):
        exceedance_count += resampled[draw] >= observed
    borderline_rate = (max_exceedances + 0.5) / draw_count
    expected_count = completed_count * borderline_rate
    variance = expected_count * (1 - borderline_rate) * (1 - completed_count / draw_count)
    margin = 0.5 + 3 * math.sqrt(max(variance, 0.0))
    if exceedance_count > max_exceedances or exceedance_count > expected_count + margin:
        return exceedance_count, NOT_SIGNIFICANT
    max_final_count = exceedance_count + draw_count - completed_count
    if max_final_count <= max_exceedances or exceedance_count < expected_count - margin:
        return exceedance_count, SIGNIFICANT
    return exceedance_count, UNDECIDED


@jit_compile
def _decide_by_normal_approximation(
    level_sizes: IntArray,
    covariate_type: int,
    observed: float,
    row_count: int,
    score_variance: float,
    dominant_score: float,
    criterion: ResamplingCriterion,
    normal_table: FloatArray,
    node_key: np.uint64,
) -> int:
    """Decide a permutation test by treating level totals as normal, or return `UNDECIDED`.

    A level's total varies in steps of about `dominant_score`, sqrt(sum e^4 / sum e^2), so its
    quantiles differ from normal ones by about that much. A decision is returned only if it holds
    when the `observed` statistic is moved by this allowance in either direction. The allowance was
    checked by simulation, not proved. Without this shortcut, a tree of 40,000 rows takes four times
    as long.
    """
    test_size = (criterion.max_exceedances + 1) / (criterion.draw_count + 1)
    tail_depth = math.log(1 / test_size)
    # The approximation is worse far in the tail.
    allowance = dominant_score * max(1.0, tail_depth / 3)
    statistic_variance = 0.0
    cumulative_size = 0
    for level_size in level_sizes:
        cumulative_size += level_size
        if covariate_type == CATEGORICAL and len(level_sizes) > 2:
            # Each category's absolute total adds approximation error, especially a rare one's.
            total_sd = math.sqrt(score_variance * level_size * (1 - level_size / row_count))
            allowance += min(0.4 * total_sd, 0.15 * dominant_score**2 / total_sd)
            statistic_variance += 0.09 * total_sd**2
        else:
            cusum_variance = score_variance * cumulative_size * (1 - cumulative_size / row_count)
            statistic_variance = max(statistic_variance, cusum_variance)
    statistic_sd = math.sqrt(statistic_variance)
    # Ignore error that moves p by less than half of the full test's Monte Carlo standard error.
    relative_error = math.sqrt((1 - test_size) / (test_size * criterion.draw_count))
    negligible_error = 0.5 * relative_error / math.sqrt(2 * max(tail_depth, 1.0)) * statistic_sd
    allowance = max(allowance - negligible_error, 0.0)
    upper, lower = observed + allowance, observed - allowance

    if len(level_sizes) == 2:
        if math.erfc(upper / statistic_sd / math.sqrt(2)) > test_size:
            return NOT_SIGNIFICANT
        if math.erfc(lower / statistic_sd / math.sqrt(2)) <= test_size:
            return SIGNIFICANT
        return UNDECIDED
    if covariate_type != CATEGORICAL and lower > 0:
        # Kolmogorov's bound on a Brownian bridge, which the CUSUM observes at finitely many points.
        bridge_count = 2 if covariate_type == ORDERED_WITH_MISSING else 1
        if 2 * bridge_count * math.exp(-2 * lower**2 / (row_count * score_variance)) <= test_size:
            return SIGNIFICANT
    upper_decision = lower_decision = UNDECIDED
    batch = upper_count = lower_count = INT64_ZERO
    while upper_decision == UNDECIDED or lower_decision == UNDECIDED:
        batch_key = _generate_random_bits(node_key, -1 - batch)
        simulated = _draw_normal_statistics(
            level_sizes, covariate_type, row_count, score_variance, normal_table, batch_key
        )
        if upper_decision == UNDECIDED:
            upper_count, upper_decision = _update_sequential_test(
                simulated, upper, batch, upper_count, criterion
            )
        if lower_decision == UNDECIDED:
            lower_count, lower_decision = _update_sequential_test(
                simulated, lower, batch, lower_count, criterion
            )
        batch += 1
    return upper_decision if upper_decision == lower_decision else UNDECIDED


@jit_compile
def _update_statistic(
    covariate_type: int,
    is_first_level: bool,
    level_total: float,
    cusum: float,
    missing_total: float,
    statistic: float,
) -> tuple[float, float, float]:
    """Add one level's score total, and return the new `cusum`, `missing_total` and `statistic`.

    This defines the test statistic, for the observed scores and for every kind of resample.
    """
    if covariate_type == CATEGORICAL:
        # Half the sum of the absolute totals, with the remaining levels treated as one.
        statistic += (abs(level_total) + abs(cusum + level_total) - abs(cusum)) / 2
        return cusum + level_total, missing_total, statistic
    cusum += level_total
    if is_first_level and covariate_type == ORDERED_WITH_MISSING:
        missing_total = level_total
    # Rows with missing values may go to either side of a cut.
    return cusum, missing_total, max(statistic, max(abs(cusum), abs(cusum - missing_total)))


@jit_compile
def _compute_max_cusum(
    levels: LevelIndex, covariate: int, covariate_type: int, scores: FloatArray
) -> float:
    """Return the observed test statistic of `covariate`."""
    cusum = missing_total = statistic = 0.0
    first_level = levels.level_offsets[covariate]
    for level in range(first_level, levels.level_offsets[covariate + 1] - 1):
        level_total = 0.0
        for member in range(levels.member_offsets[level], levels.member_offsets[level + 1]):
            level_total += scores[levels.member_rows[np.uint64(member)]]
        cusum, missing_total, statistic = _update_statistic(
            covariate_type, level == first_level, level_total, cusum, missing_total, statistic
        )
    return statistic


@jit_compile
def draw_permutation_statistics(
    level_sizes: IntArray, covariate_type: int, scores: FloatArray, key: np.uint64
) -> FloatArray:
    """Return the statistics of a batch of random assignments of `scores` to the levels.

    Uses a partial Fisher-Yates shuffle from the random stream `key`, and leaves `scores` permuted.
    """
    statistics = np.empty(BATCH_SIZE)
    row_count = len(scores)
    swap_count = row_count - level_sizes[-1]
    swap_indices = np.empty(swap_count, np.uint32)
    for draw in range(BATCH_SIZE):
        # The random indices are generated in a separate loop, which the CPU can vectorize.
        for row in range(swap_count):
            bits = _generate_random_bits(key, draw * row_count + row) >> np.uint64(32)
            offset = bits * np.uint64(np.uint32(row_count - row)) >> np.uint64(32)
            swap_indices[row] = np.uint64(row) + offset
        cusum = missing_total = statistic = 0.0
        level_start = 0
        for level in range(len(level_sizes) - 1):
            level_total = 0.0
            for row in range(level_start, level_start + level_sizes[level]):
                index = np.uint64(row)
                swap_index = swap_indices[index]
                score = scores[swap_index]
                scores[swap_index] = scores[index]
                scores[index] = score
                level_total += score
            level_start += level_sizes[level]
            cusum, missing_total, statistic = _update_statistic(
                covariate_type, level == 0, level_total, cusum, missing_total, statistic
            )
        statistics[draw] = statistic
    return statistics


@jit_compile
def _draw_normal_statistics(
    level_sizes: IntArray,
    covariate_type: int,
    row_count: int,
    score_variance: float,
    normal_table: FloatArray,
    key: np.uint64,
) -> FloatArray:
    """Return a batch of statistics from normal level totals with the permutation covariance.

    Each level's total is drawn conditionally on the sum of the earlier levels' totals.
    """
    cusums = np.zeros(BATCH_SIZE)
    missing_totals = np.zeros(BATCH_SIZE)
    statistics = np.zeros(BATCH_SIZE)
    remaining_count = row_count
    for level in range(len(level_sizes) - 1):
        fraction = level_sizes[level] / remaining_count
        conditional_sd = math.sqrt(score_variance * level_sizes[level] * (1 - fraction))
        table_offset = _generate_random_bits(key, level) % np.uint64(NORMAL_TABLE_SIZE)
        for draw in range(BATCH_SIZE):
            deviate = normal_table[table_offset + np.uint64(draw)]
            cusums[draw], missing_totals[draw], statistics[draw] = _update_statistic(
                covariate_type,
                level == 0,
                conditional_sd * deviate - fraction * cusums[draw],
                cusums[draw],
                missing_totals[draw],
                statistics[draw],
            )
        remaining_count -= level_sizes[level]
    return statistics


@jit_compile
def _draw_sign_flip_statistics(
    levels: LevelIndex,
    covariate: int,
    covariate_type: int,
    scores: FloatArray,
    weights: FloatArray,
    cluster_ids: IntArray,
    flipped_means: FloatArray,
    key: np.uint64,
) -> FloatArray:
    """Return the statistics of a batch of resamples that give each cluster a random sign s.

    A resampled score is s e - w sum(s e) / sum(w), so the scores still sum to zero.
    `flipped_means` holds sum(s e) / sum(w) for each resample of the random stream `key`.
    """
    cusums = np.zeros(BATCH_SIZE)
    missing_totals = np.zeros(BATCH_SIZE)
    statistics = np.zeros(BATCH_SIZE)
    level_totals = np.zeros(BATCH_SIZE)
    first_level = levels.level_offsets[covariate]
    for level in range(first_level, levels.level_offsets[covariate + 1] - 1):
        level_weight = 0.0
        for member in range(levels.member_offsets[level], levels.member_offsets[level + 1]):
            row = levels.member_rows[np.uint64(member)]
            level_weight += weights[row]
            _add_sign_flipped_score(level_totals, scores[row], cluster_ids[row], key)
        for draw in range(BATCH_SIZE):
            cusums[draw], missing_totals[draw], statistics[draw] = _update_statistic(
                covariate_type,
                level == first_level,
                level_totals[draw] - level_weight * flipped_means[draw],
                cusums[draw],
                missing_totals[draw],
                statistics[draw],
            )
            level_totals[draw] = 0.0
    return statistics


@jit_compile
def _add_sign_flipped_score(
    totals: FloatArray, score: float, cluster_id: int, key: np.uint64
) -> None:
    """Add `score` to each of a batch's `totals`, with its cluster's sign in that resample."""
    sign_bits = _generate_random_bits(key, cluster_id)
    for draw in range(BATCH_SIZE):
        totals[draw] += score if sign_bits & (np.uint64(1) << np.uint64(draw)) else -score


@jit_compile
def _generate_random_bits(key: np.uint64, counter: int) -> np.uint64:
    """Return output number `counter` of the SplitMix64 generator with seed `key`."""
    bits = key + np.uint64(counter) * np.uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))
