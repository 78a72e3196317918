"""Chi-square automatic interaction detection (CHAID; Kass, 1980)."""

import math
from typing import Annotated, Literal, NamedTuple

import numpy as np
from pydantic import Field

from nrsim.base.arrays import INT64_ZERO, BoolArray, FloatArray, IntArray
from nrsim.base.jit import jit_compile
from nrsim.base.random_streams import RandomStream
from nrsim.base.settings import Proportion
from nrsim.survey.models.model import PositiveCount, TreeDepth
from nrsim.survey.models.single_tree import SingleTreeModel
from nrsim.survey.models.training import TrainingData
from nrsim.survey.models.tree.distributions import compute_log_chi_square_tail, compute_log_f_tail
from nrsim.survey.models.tree.structure import CategorySplit, FittedTree, OrderedSplit, Split

# Kass's covariate types. FLOATING is ordinal, with a last category for missing values that may
# merge with any other.
NOMINAL, ORDINAL, FLOATING = range(3)
# The columns of a table of sufficient statistics: the sums of k, w, w^2 / k, w y and w y^2, for
# replicate factor k, weight w and target y.
CASE_COUNT, WEIGHT, SQUARED_WEIGHT, TARGET_TOTAL, TARGET_SQUARES = range(5)
# Values this close are tied, and the first candidate is chosen, so rounding never decides.
TIE_TOLERANCE = 1e-9


class ChaidModel(SingleTreeModel):
    """A CHAID tree (Kass, 1980), whose leaves are weighting classes.

    At each node, it merges each covariate's categories that do not differ significantly, and splits
    on the covariate with the smallest Bonferroni-adjusted p-value.
    """

    kind: Literal["chaid"] = "chaid"
    alpha: Proportion = 0.05
    """A node is split only if its Bonferroni-adjusted p-value is at most this."""
    alpha_merge: Proportion = 0.05
    """Two groups of categories are merged if the p-value of their difference exceeds this."""
    depth: TreeDepth = 3
    """The maximum number of splits from the root to a leaf."""
    min_leaf: PositiveCount = 50
    """The minimum number of cases in a leaf."""
    min_split: PositiveCount | None = None
    """The minimum number of cases in a node that is split; by default, and at least, twice
    `min_leaf`."""
    bins: Annotated[int, Field(ge=2, le=100)] = 10
    """A numeric covariate with more distinct values than this is cut into this many quantile
    groups."""

    def grow_tree(self, training: TrainingData, stream: RandomStream) -> FittedTree:
        """Grow the tree, storing each multiway split as a chain of binary splits."""
        category_counts = training.covariates.category_counts
        factors, weights = training.replicate_factors, training.normalized_weights
        codes, upper_bounds, code_counts = _bin_covariates(
            training.covariates.values, category_counts, factors, self.bins
        )
        # Centering keeps a small variance around a large mean from being lost to rounding.
        target = training.target if training.is_binary else training.target - training.target_mean
        case_statistics = np.column_stack(
            [factors, weights, weights**2 / factors, weights * target, weights * target**2]
        )
        criteria = _SplitCriteria(
            training.is_binary,
            math.log(self.alpha),
            math.log(self.alpha_merge),
            float(self.min_leaf),
        )
        is_nominal = category_counts > 0
        min_split = max(self.min_split or 0, 2 * self.min_leaf) - TIE_TOLERANCE
        nodes: list[Split | None] = []
        leaf_members: list[IntArray] = []

        def add_subtree(rows: IntArray, depth: int) -> None:
            covariate = -1
            if depth < self.depth and factors[rows].sum() >= min_split:
                node_statistics = case_statistics.take(rows, axis=0)
                covariate, code_groups = _select_split(
                    codes, code_counts, is_nominal, rows, node_statistics, criteria
                )
            if covariate < 0:
                nodes.append(None)
                leaf_members.append(rows)
                return
            row_groups = code_groups[codes[covariate][rows]]
            default_group = int(np.bincount(row_groups, weights[rows]).round(6).argmax())
            last_group = code_groups.max()
            for group in range(last_group):
                split: Split
                if is_nominal[covariate]:
                    split = CategorySplit(
                        covariate,
                        left_categories=np.flatnonzero(code_groups == group),
                        right_categories=np.flatnonzero(code_groups > group),
                        unseen_goes_left=group == default_group,
                    )
                else:
                    split = _build_ordered_split(
                        covariate, group, code_groups, upper_bounds[covariate], default_group
                    )
                nodes.append(split)
                add_subtree(rows[row_groups == group], depth + 1)
            add_subtree(rows[row_groups == last_group], depth + 1)

        add_subtree(np.arange(len(target)), 0)
        return FittedTree.from_leaf_members(nodes, leaf_members, training.target, weights)


class _SplitCriteria(NamedTuple):
    """The settings of a `ChaidModel`, in a form that compiled code can read."""

    is_binary: bool
    log_alpha: float
    log_alpha_merge: float
    min_leaf: float


def _build_ordered_split(
    covariate: int, group: int, bin_groups: IntArray, upper_bounds: FloatArray, default_group: int
) -> OrderedSplit:
    """Return the binary split that sends `group` left and all later groups right.

    Args:
        covariate: The index of a numeric covariate.
        group: The group to separate.
        bin_groups: Each bin's group, or -1 if the bin is absent. The last bin holds missing values.
        upper_bounds: Each bin's largest value.
        default_group: The group for missing values if the node has none.
    """
    value_groups, missing_group = bin_groups[:-1], int(bin_groups[-1])
    threshold = math.inf
    if group < value_groups.max():
        threshold = float(upper_bounds[np.flatnonzero(value_groups == group)[-1]])
    return OrderedSplit(
        covariate,
        threshold,
        missing_goes_left=group == (default_group if missing_group < 0 else missing_group),
        has_training_missing=missing_group >= group,
    )


def _bin_covariates(
    values: FloatArray, category_counts: IntArray, replicate_factors: FloatArray, max_bins: int
) -> tuple[IntArray, FloatArray, IntArray]:
    """Code every covariate as categories, cutting numeric ones into at most `max_bins` bins.

    A numeric covariate has one more code, the last, for missing values.

    Returns:
        The codes, of shape (covariates, cases); each bin's largest value, of shape (covariates,
        `max_bins`); and each covariate's number of codes.
    """
    columns = np.ascontiguousarray(values.T)
    upper_bounds = np.full((len(columns), max_bins), np.inf)
    bin_counts = np.zeros(len(columns), np.int64)
    for index in (category_counts == 0).nonzero()[0].tolist():
        bin_counts[index] = _collect_distinct_values(columns[index], upper_bounds[index])
        if bin_counts[index] > max_bins:
            quantiles = _compute_quantiles(columns[index], replicate_factors, max_bins)
            bin_counts[index] = len(quantiles)
            upper_bounds[index, : len(quantiles)] = quantiles
    codes = _assign_codes(columns, category_counts, upper_bounds, bin_counts)
    return codes, upper_bounds, np.where(category_counts, category_counts, bin_counts + 1)


@jit_compile
def _collect_distinct_values(column: FloatArray, output: FloatArray) -> int:
    """Write the sorted distinct values of `column`, except NaN, to `output` and count them.

    Stops and returns `len(output) + 1` as soon as they do not fit.
    """
    distinct_count = 0
    for value in column:
        is_duplicate = np.isnan(value)
        for index in range(distinct_count):
            is_duplicate |= output[index] == value
        if not is_duplicate:
            if distinct_count == len(output):
                return distinct_count + 1
            index = distinct_count
            while index and output[index - 1] > value:
                output[index] = output[index - 1]
                index -= 1
            output[index] = value
            distinct_count += 1
    return distinct_count


def _compute_quantiles(column: FloatArray, frequencies: FloatArray, bin_count: int) -> FloatArray:
    """Return the distinct quantiles of `column` at 1 / `bin_count`, 2 / `bin_count`, ..., 1."""
    observed_rows = (~np.isnan(column)).nonzero()[0]
    sorted_rows = observed_rows[column[observed_rows].argsort()]
    cumulative_counts = frequencies[sorted_rows].cumsum()
    bin_size = cumulative_counts[-1] / bin_count
    ranks = cumulative_counts.searchsorted((np.arange(1, bin_count + 1) - TIE_TOLERANCE) * bin_size)
    return np.unique(column[sorted_rows[ranks]])


@jit_compile
def _assign_codes(
    columns: FloatArray, category_counts: IntArray, upper_bounds: FloatArray, bin_counts: IntArray
) -> IntArray:
    """Return the category or bin of each value in `columns`. NaN comes after the last bin."""
    codes = np.empty(columns.shape, np.int64)
    for index in range(len(columns)):
        for row in range(columns.shape[1]):
            codes[index, row] = int(columns[index, row]) if category_counts[index] else 0
        for upper_bound in upper_bounds[index, : bin_counts[index]]:
            for row in range(columns.shape[1]):
                codes[index, row] += not columns[index, row] <= upper_bound
    return codes


@jit_compile
def _select_split(
    codes: IntArray,
    code_counts: IntArray,
    is_nominal: BoolArray,
    rows: IntArray,
    case_statistics: FloatArray,
    criteria: _SplitCriteria,
) -> tuple[int, IntArray]:
    """Merge each covariate's categories in one node, and select the most significant covariate.

    Args:
        codes: Shape (covariates, cases), from `_bin_covariates`.
        code_counts: Each covariate's number of codes.
        is_nominal: Whether each covariate is categorical.
        rows: The node's cases.
        case_statistics: Shape (len(`rows`), 5). Each case's terms of the sufficient statistics.
        criteria: The significance levels and the minimum leaf size.

    Returns:
        The covariate's index, or -1 if none is significant; and the group of each of its codes, or
        -1 for a code that is absent from the node.
    """
    best_covariate, best_groups = -1, np.empty(0, np.int64)
    best_log_p = criteria.log_alpha + 2 * TIE_TOLERANCE
    for covariate in range(len(code_counts)):
        statistics = np.zeros((code_counts[covariate], case_statistics.shape[1]))
        for index in range(len(rows)):
            code = np.uint64(codes[covariate, rows[index]])
            for column in range(TARGET_SQUARES + 1):
                statistics[code, column] += case_statistics[index, column]
        present_codes = np.flatnonzero(statistics[:, CASE_COUNT])
        if len(present_codes) < 2:
            continue
        has_last_code = present_codes[-1] == code_counts[covariate] - 1
        covariate_type = (
            NOMINAL if is_nominal[covariate] else FLOATING if has_last_code else ORDINAL
        )
        statistics = statistics[present_codes]
        group_ids = _merge_categories(statistics, covariate_type, criteria)
        groups = np.flatnonzero(group_ids == np.arange(len(present_codes)))
        if len(groups) < 2:
            continue
        log_p = _compute_log_p_value(statistics, groups, criteria.is_binary)
        log_p += compute_log_bonferroni_multiplier(covariate_type, len(present_codes), len(groups))
        if log_p < best_log_p - TIE_TOLERANCE:
            best_covariate, best_log_p = covariate, log_p
            best_groups = np.full(code_counts[covariate], -1)
            for category in range(len(present_codes)):
                best_groups[present_codes[category]] = (groups < group_ids[category]).sum()
    return best_covariate, best_groups


@jit_compile
def _merge_categories(
    statistics: FloatArray, covariate_type: int, criteria: _SplitCriteria
) -> IntArray:
    """Merge categories until all groups differ significantly and have at least `min_leaf` cases.

    Returns each category's group, identified by the group's first category. That category's row of
    `statistics` is overwritten with the group's sums.
    """
    category_count = len(statistics)
    any_group = INT64_ZERO - 1
    group_ids = np.arange(category_count)
    pair_buffer = np.empty(2, np.int64)
    log_p_cache = np.full((category_count, category_count), np.nan)
    is_binary = criteria.is_binary
    for _merge_index in range(category_count - 1):
        groups = np.flatnonzero(group_ids == np.arange(category_count))
        first, second, log_p = _find_closest_pair(
            statistics, groups, covariate_type, any_group, log_p_cache, pair_buffer, is_binary
        )
        if len(groups) == 2 or log_p <= criteria.log_alpha_merge:
            smallest = groups[0]
            for group in groups:
                if statistics[group, CASE_COUNT] < statistics[smallest, CASE_COUNT] - TIE_TOLERANCE:
                    smallest = group
            if statistics[smallest, CASE_COUNT] >= criteria.min_leaf - TIE_TOLERANCE:
                break
            first, second, _ = _find_closest_pair(
                statistics, groups, covariate_type, smallest, log_p_cache, pair_buffer, is_binary
            )
        for column in range(statistics.shape[1]):
            statistics[first, column] += statistics[second, column]
        for category in range(category_count):
            log_p_cache[first, category] = log_p_cache[category, first] = np.nan
            if group_ids[category] == second:
                group_ids[category] = first
    return group_ids


@jit_compile
def _find_closest_pair(
    statistics: FloatArray,
    groups: IntArray,
    covariate_type: int,
    required_group: int,
    log_p_cache: FloatArray,
    pair_buffer: IntArray,
    is_binary: bool,
) -> tuple[int, int, float]:
    """Return the two mergeable `groups` that differ least significantly, and their log p-value.

    The pair includes `required_group`, unless that is -1. `log_p_cache` holds each pair's log
    p-value, or NaN if it must be computed. `pair_buffer` saves an allocation for each test.
    """
    best_pair = (-1, -1, -math.inf)
    floating_group = len(statistics) - 1 if covariate_type == FLOATING else -1
    for first_index in range(len(groups)):
        for second_index in range(first_index + 1, len(groups)):
            first, second = groups[first_index], groups[second_index]
            are_adjacent = second_index == first_index + 1
            can_merge = covariate_type == NOMINAL or are_adjacent or second == floating_group
            if can_merge and (required_group < 0 or required_group in (first, second)):
                if math.isnan(log_p_cache[first, second]):
                    pair_buffer[0], pair_buffer[1] = first, second
                    log_p = _compute_log_p_value(statistics, pair_buffer, is_binary)
                    log_p_cache[first, second] = log_p
                if log_p_cache[first, second] > best_pair[2] + TIE_TOLERANCE:
                    best_pair = (first, second, log_p_cache[first, second])
    return best_pair


@jit_compile
def _compute_log_p_value(statistics: FloatArray, groups: IntArray, is_binary: bool) -> float:
    """Test whether `groups` have equal weighted means, and return the log of the p-value.

    Uses Pearson's chi-square test if `is_binary`, and otherwise the one-way F test. Each group
    counts at Kish's effective sample size, (sum w)^2 / sum(w^2 / k).
    """
    effective_size = total = sum_of_squares = 0.0
    for group in groups:
        scale = statistics[group, WEIGHT] / statistics[group, SQUARED_WEIGHT]
        effective_size += scale * statistics[group, WEIGHT]
        total += scale * statistics[group, TARGET_TOTAL]
        sum_of_squares += scale * statistics[group, TARGET_SQUARES]
    mean = total / effective_size
    between_squares = 0.0
    for group in groups:
        deviation = statistics[group, TARGET_TOTAL] - mean * statistics[group, WEIGHT]
        between_squares += deviation**2 / statistics[group, SQUARED_WEIGHT]
    between_df = len(groups) - 1
    if is_binary:
        if not 0 < mean < 1:
            return 0.0
        return compute_log_chi_square_tail(between_squares / (mean * (1 - mean)), between_df)
    within_df = effective_size - len(groups)
    if within_df < TIE_TOLERANCE or sum_of_squares == 0:
        return 0.0
    # A smaller within-group sum of squares would be rounding error.
    within_squares = max(sum_of_squares - total * mean - between_squares, 1e-12 * sum_of_squares)
    f_statistic = between_squares / between_df / (within_squares / within_df)
    return compute_log_f_tail(f_statistic, between_df, within_df)


@jit_compile
def compute_log_bonferroni_multiplier(
    covariate_type: int, category_count: int, group_count: int
) -> float:
    """Return the log of the number of ways to merge c categories into r groups (Kass, 1980).

    The number is the Stirling number of the second kind S(c, r) if `covariate_type` is `NOMINAL`,
    C(c - 1, r - 1) if `ORDINAL`, and C(c - 2, r - 2) + r C(c - 2, r - 1) if `FLOATING`.
    """
    if covariate_type == NOMINAL:
        # The recurrence S(n, k) = S(n - 1, k - 1) + k S(n - 1, k), on the log scale.
        log_stirling = np.full(group_count + 1, -np.inf)
        log_stirling[1] = 0.0
        for n in range(2, category_count + 1):
            for k in range(min(n, group_count), 1, -1):
                log_stirling[k] = np.logaddexp(log_stirling[k - 1], log_stirling[k] + math.log(k))
        return float(log_stirling[group_count])
    merge_count = category_count - group_count
    log_ordinal = (
        math.lgamma(category_count) - math.lgamma(group_count) - math.lgamma(merge_count + 1)
    )
    if covariate_type == ORDINAL:
        return log_ordinal
    floating_ratio = (group_count - 1 + group_count * merge_count) / (category_count - 1)
    return log_ordinal + math.log(floating_ratio)
