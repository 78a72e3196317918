"""Recursive partitioning for the survey regression tree, and the search for each split point."""

import math

import numpy as np

from nrsim.base.arrays import INT64_ZERO, BoolArray, FloatArray, IntArray
from nrsim.base.jit import jit_compile
from nrsim.survey.models.tree.levels import (
    LevelIndex,
    build_level_index,
    get_row_levels,
    subset_level_index,
)
from nrsim.survey.models.tree.significance import (
    RELATIVE_TIE_TOLERANCE,
    ResamplingCriterion,
    build_normal_table,
    select_split_covariate,
)
from nrsim.survey.models.tree.structure import (
    CategorySplit,
    FittedTree,
    OrderedSplit,
    Split,
    assign_leaf_indices,
    find_shortest_threshold,
    get_child_indices,
)
lazy from nrsim.survey.models.survey_tree import SurveyTreeModel

_STANDARD_NORMAL_DEVIATES = build_normal_table()
# The columns of a table of sums by level. The target's sum is unweighted.
_ROW_COUNT, _WEIGHT, _SCORE, _TARGET = range(4)


def grow_survey_tree(
    values: FloatArray,
    is_categorical: BoolArray,
    target: FloatArray,
    weights: FloatArray,
    cluster_ids: IntArray,
    settings: SurveyTreeModel,
    seed: int,
) -> FittedTree:
    """Grow a survey regression tree, by the method of Toth's R package rpms.

    At each node, a resampling test selects the covariate (see `significance`), and the split point
    minimizes the weighted squared error. The caller validates the input.

    Args:
        values: Shape (rows, covariates), with at least one row. A categorical column holds codes
            from 0. A numeric column holds finite numbers, or NaN for missing values.
        is_categorical: Shape (covariates,).
        target: Shape (rows,).
        weights: Shape (rows,). Positive, on any scale.
        cluster_ids: Shape (rows,). The sign-flip test gives all rows of a cluster the same sign.
        settings: The test, its significance level and number of resamples, and the leaf size.
        seed: The seed of the tests, in [0, 2^63).
    """
    is_categorical = np.array(is_categorical, dtype=np.bool_)
    target = np.asarray(target, np.float64)
    weights = np.asarray(weights, np.float64)
    cluster_ids = np.asarray(cluster_ids, np.int64)
    min_leaf = settings.min_leaf or math.ceil(len(target) ** 0.55)
    criterion = ResamplingCriterion(
        draw_count=settings.permutations,
        # The tolerance is for products such as 0.29 * 100, which is below 29 in floating point.
        max_exceedances=math.floor(settings.alpha * settings.permutations + 1e-9),
        uses_sign_flip=settings.test == "sign-flip",
    )

    nodes: list[Split | None] = []
    leaf_means, leaf_members = [], []
    # Each entry has a node's rows and, except at the root, the arguments of `subset_level_index`.
    stack: list[tuple[IntArray, tuple[LevelIndex, IntArray, int] | None]]
    stack = [(np.arange(len(target)), None)]
    while stack:
        rows, parent = stack.pop()
        node_target, node_weights = target[rows], weights[rows]
        mean, scores, target_varies = _compute_scores(node_target, node_weights)
        best_split = None
        if target_varies and len(rows) > 2 * min_leaf:
            levels = build_level_index(values) if parent is None else subset_level_index(*parent)
            covariate = select_split_covariate(
                levels,
                is_categorical,
                scores,
                node_weights,
                cluster_ids[rows],
                criterion,
                _STANDARD_NORMAL_DEVIATES,
                seed,
                len(nodes),
            )
            if covariate >= 0:
                best_split = _find_best_split(
                    levels,
                    covariate,
                    bool(is_categorical[covariate]),
                    node_target,
                    scores,
                    node_weights,
                    min_leaf,
                )
        if best_split is None:
            nodes.append(None)
            leaf_means.append(mean)
            leaf_members.append(rows)
        else:
            split, goes_left = best_split
            nodes.append(split)
            for indices in get_child_indices(goes_left):
                stack.append((rows[indices], (levels, indices, len(rows))))
    return FittedTree(nodes, np.array(leaf_means), assign_leaf_indices(leaf_members, len(target)))


@jit_compile
def _compute_scores(target: FloatArray, weights: FloatArray) -> tuple[float, FloatArray, bool]:
    """Return a node's weighted mean, its scores w (y - mean), and whether any score is nonzero.

    The scores, and `weights` in place, are scaled to a maximum absolute value of 1, so that their
    powers neither overflow nor underflow.
    """
    row_count = len(target)
    reference_row = 0
    for row in range(row_count):
        if weights[row] > weights[reference_row]:
            reference_row = row
    max_weight = weights[reference_row]
    # Subtracting one row's target keeps a constant target exact, and a large offset harmless.
    origin = target[reference_row]
    weight_sum = total = shifted_total = 0.0
    for row in range(row_count):
        weights[row] /= max_weight
        weight_sum += weights[row]
        total += weights[row] * target[row]
        shifted_total += weights[row] * (target[row] - origin)
    scores = np.empty(row_count)
    max_score = 0.0
    for row in range(row_count):
        scores[row] = weights[row] * (target[row] - origin - shifted_total / weight_sum)
        max_score = max(max_score, abs(scores[row]))
    if max_score == 0:
        return origin, scores, False
    for row in range(row_count):
        scores[row] /= max_score
    return total / weight_sum, scores, True


def _find_best_split(
    levels: LevelIndex,
    covariate: int,
    is_categorical: bool,
    target: FloatArray,
    scores: FloatArray,
    weights: FloatArray,
    min_leaf: int,
) -> tuple[Split, BoolArray] | None:
    """Find the split of a node on `covariate` that minimizes the weighted squared error.

    Categories are ordered by their unweighted mean target, and then split like numbers. Categories
    and missing values that are absent from the node go to the side with more weight.

    Returns:
        The split and whether each row goes left; or None if no split leaves `min_leaf` rows on
        both sides.
    """
    first_level, end_level = levels.level_offsets[covariate], levels.level_offsets[covariate + 1]
    level_values = levels.values[first_level:end_level][::-1]
    row_levels = get_row_levels(levels, covariate, len(target))
    sums = _sum_by_level(row_levels, len(level_values), target, scores, weights)
    split: Split
    if is_categorical:
        order = np.argsort(sums[:, _TARGET] / sums[:, _ROW_COUNT], kind="stable")
        _, left_count, left_is_heavier = _find_best_cut(sums[order], 0, min_leaf)
        if not left_count:
            return None
        codes = level_values[order].astype(np.int64)
        split = CategorySplit(covariate, codes[:left_count], codes[left_count:], left_is_heavier)
    else:
        has_missing = math.isnan(level_values[-1])
        left_count, missing_goes_left = _find_best_numeric_cut(sums, has_missing, min_leaf)
        if not left_count:
            return None
        threshold = find_shortest_threshold(
            float(level_values[left_count - 1]), float(level_values[left_count])
        )
        split = OrderedSplit(covariate, threshold, missing_goes_left, has_missing)
    return split, split.goes_left(level_values).take(row_levels)


@jit_compile
def _sum_by_level(
    row_levels: IntArray,
    level_count: int,
    target: FloatArray,
    scores: FloatArray,
    weights: FloatArray,
) -> FloatArray:
    """Return each level's row count and sums of weight, score and target: shape (levels, 4)."""
    sums = np.zeros((level_count, 4))
    for row in range(len(row_levels)):
        level = np.uint64(row_levels[row])
        sums[level, _ROW_COUNT] += 1
        sums[level, _WEIGHT] += weights[row]
        sums[level, _SCORE] += scores[row]
        sums[level, _TARGET] += target[row]
    return sums


@jit_compile
def _find_best_numeric_cut(sums: FloatArray, has_missing: bool, min_leaf: int) -> tuple[int, bool]:
    """Return the number of observed levels that go left (0 for no cut), and if missing values do.

    If `has_missing`, the last row of `sums` is the missing level, and it is tried on both sides.
    """
    gain, left_count, left_is_heavier = _find_best_cut(sums, INT64_ZERO, min_leaf)
    if not has_missing:
        return left_count, left_is_heavier
    rotated_gain, rotated_count, _ = _find_best_cut(sums, INT64_ZERO + 1, min_leaf)
    if rotated_count > 1 and rotated_gain > gain * (1 + RELATIVE_TIE_TOLERANCE):
        return rotated_count - 1, True
    return left_count, False


@jit_compile
def _find_best_cut(sums: FloatArray, rotation: int, min_leaf: int) -> tuple[float, int, bool]:
    """Find the best cut of a sequence of levels, with at least `min_leaf` rows on each side.

    The reduction in squared error is the sum over both sides of (sum of scores)^2 / (sum of
    weights). A `rotation` of 1 moves the last level of `sums` to the front.

    Returns:
        The reduction, the number of levels that go left (0 if there is no valid cut), and whether
        the left side has at least as much weight.
    """
    # Each side has its own sums: subtraction would lose a side with little weight to rounding.
    right_sums = np.empty((len(sums), 3))
    row_count = weight = score = 0.0
    for left_count in range(len(sums) - 1, 0, -1):
        level = left_count - rotation
        row_count += sums[level, _ROW_COUNT]
        weight += sums[level, _WEIGHT]
        score += sums[level, _SCORE]
        right_sums[left_count, _ROW_COUNT] = row_count
        right_sums[left_count, _WEIGHT] = weight
        right_sums[left_count, _SCORE] = score
    best_cut = (-1.0, 0, False)
    row_count = weight = score = 0.0
    for left_count in range(1, len(sums)):
        level = left_count - 1 - rotation
        row_count += sums[level, _ROW_COUNT]
        weight += sums[level, _WEIGHT]
        score += sums[level, _SCORE]
        right_weight = right_sums[left_count, _WEIGHT]
        gain = score**2 / weight + right_sums[left_count, _SCORE] ** 2 / right_weight
        is_valid = min(row_count, right_sums[left_count, _ROW_COUNT]) >= min_leaf
        if is_valid and gain > best_cut[0] * (1 + RELATIVE_TIE_TOLERANCE):
            best_cut = (gain, left_count, weight * (1 + RELATIVE_TIE_TOLERANCE) >= right_weight)
    return best_cut
