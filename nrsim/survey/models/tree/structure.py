"""A fitted binary decision tree: its splits, its leaves, and the leaves' rules as text."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nrsim.base.arrays import BoolArray, FloatArray, IntArray
from nrsim.base.labels import format_value_label


@dataclass(frozen=True, slots=True)
class OrderedSplit:
    """A split of a numeric covariate at a threshold.

    Attributes:
        covariate_index: The covariate's column.
        threshold: Values up to this go left. It is infinite if only missing values go right.
        missing_goes_left: Whether missing values go left.
        has_training_missing: Whether the node's training data had missing values.
    """

    covariate_index: int
    threshold: float
    missing_goes_left: bool
    has_training_missing: bool

    def goes_left(self, column: FloatArray) -> BoolArray:
        """Return whether each value in `column` goes to the left child."""
        return ~(column > self.threshold) if self.missing_goes_left else column <= self.threshold


@dataclass(frozen=True, slots=True)
class CategorySplit:
    """A split of a categorical covariate into two sets of categories.

    Attributes:
        covariate_index: The covariate's column.
        left_categories: The codes that go left.
        right_categories: The codes that go right.
        unseen_goes_left: Whether codes that were absent from the node's training data go left.
    """

    covariate_index: int
    left_categories: IntArray
    right_categories: IntArray
    unseen_goes_left: bool

    def goes_left(self, column: FloatArray) -> BoolArray:
        """Return whether each code in `column` goes to the left child."""
        exceptions = self.right_categories if self.unseen_goes_left else self.left_categories
        # Out-of-range codes are clipped to the padding at either end of the lookup table.
        lookup_table = np.full(exceptions.max() + 3, self.unseen_goes_left)
        lookup_table[exceptions + 1] = not self.unseen_goes_left
        return lookup_table.take(column.astype(np.int64) + 1, mode="clip")


Split = OrderedSplit | CategorySplit
# The splits from the root to a node, each with whether the path goes left.
_NodePath = tuple[tuple[Split, bool], ...]


@dataclass(frozen=True)
class FittedTree:
    """A binary tree that predicts a mean for each leaf. Leaves are numbered from left to right.

    Attributes:
        nodes: Each node's split, or None for a leaf, in depth-first preorder.
        leaf_means: Shape (leaves,). The weighted mean of the target in each leaf.
        training_leaves: Shape (training rows,). The leaf of each training row.
    """

    nodes: list[Split | None]
    leaf_means: FloatArray
    training_leaves: IntArray

    @classmethod
    def from_leaf_members(
        cls,
        nodes: list[Split | None],
        leaf_members: Sequence[IntArray],
        target: FloatArray,
        weights: FloatArray,
    ) -> FittedTree:
        """Build a tree from its `nodes` and each leaf's training rows, computing the leaf means."""
        means = [
            (weights[rows] * target[rows]).sum() / weights[rows].sum() for rows in leaf_members
        ]
        return cls(nodes, np.array(means), assign_leaf_indices(leaf_members, len(target)))

    @property
    def leaf_sizes(self) -> IntArray:
        """The number of training rows in each leaf."""
        return np.bincount(self.training_leaves)

    def find_leaves(self, values: FloatArray) -> IntArray:
        """Return the leaf of each row of `values`, which has shape (rows, covariates)."""
        stack = [np.arange(len(values))]
        leaf_members = []
        for split in self.nodes:
            rows = stack.pop()
            if split is None:
                leaf_members.append(rows)
            else:
                goes_left = split.goes_left(values[:, split.covariate_index][rows])
                stack += [rows[indices] for indices in get_child_indices(goes_left)]
        return assign_leaf_indices(leaf_members, len(values))

    def format_rules(
        self, names: Sequence[str], category_labels: Sequence[Sequence[str] | None]
    ) -> list[str]:
        """Return each leaf's rule, such as "age > 30 and region in {north, east}".

        A training row satisfies the rule of its leaf and no other.

        Args:
            names: Each covariate's name.
            category_labels: Each covariate's labels in code order, or None if it is numeric.
        """
        rules = []
        stack: list[_NodePath] = [()]
        for split in self.nodes:
            path = stack.pop()
            if split is None:
                rules.append(_format_rule(path, names, category_labels))
            else:
                stack += [(*path, (split, False)), (*path, (split, True))]
        return rules


def get_child_indices(goes_left: BoolArray) -> tuple[IntArray, IntArray]:
    """Return the indices that go right and those that go left, in the order to push on a stack."""
    return (~goes_left).nonzero()[0], goes_left.nonzero()[0]


def assign_leaf_indices(leaf_members: Sequence[IntArray], row_count: int) -> IntArray:
    """Return the leaf of each of `row_count` rows, given the rows of each leaf."""
    leaf_indices = np.empty(row_count, np.int64)
    for leaf, rows in enumerate(leaf_members):
        leaf_indices[rows] = leaf
    return leaf_indices


def find_shortest_threshold(lower: float, upper: float) -> float:
    """Return a number in [`lower`, `upper`) with few digits, so that a rule is short but exact.

    The result is infinite if `upper` is NaN, which means that only missing values go right.
    """
    if math.isnan(upper):
        return math.inf
    for digit_count in range(1, 17):
        for unrounded in (lower / 2 + upper / 2, lower):
            threshold = float(f"{unrounded:.{digit_count}g}")
            if lower <= threshold < upper:
                return threshold
    return lower


def _format_rule(
    path: _NodePath, names: Sequence[str], category_labels: Sequence[Sequence[str] | None]
) -> str:
    """Return the rule of the leaf at the end of `path`, with one condition per covariate."""
    conditions: dict[int, str] = {}
    bounds: dict[int, tuple[float, float]] = {}
    # A deeper split on a covariate refines the earlier ones, so its condition replaces theirs.
    for split, is_left in path:
        index = split.covariate_index
        if isinstance(split, CategorySplit):
            labels = category_labels[index]
            codes = sorted(split.left_categories if is_left else split.right_categories)
            categories = ", ".join(str(code if labels is None else labels[code]) for code in codes)
            conditions[index] = f"{names[index]} in {{{categories}}}"
        else:
            lower, upper = bounds.get(index, (-math.inf, math.inf))
            if is_left:
                upper = min(upper, split.threshold)
            else:
                lower = split.threshold
            bounds[index] = lower, upper
            includes_missing = split.has_training_missing and split.missing_goes_left == is_left
            conditions[index] = _format_interval(names[index], lower, upper, includes_missing)
    return " and ".join(conditions.values()) or "all rows"


def _format_interval(name: str, lower: float, upper: float, includes_missing: bool) -> str:
    """Return the condition that the covariate `name` is in (`lower`, `upper`]."""
    if lower == math.inf:
        return f"{name} is missing"
    if lower == -math.inf and upper == math.inf:
        condition = f"{name} is not missing"
    elif upper == math.inf:
        condition = f"{name} > {format_value_label(lower)}"
    elif lower == -math.inf:
        condition = f"{name} <= {format_value_label(upper)}"
    else:
        condition = f"{format_value_label(lower)} < {name} <= {format_value_label(upper)}"
    return f"({condition} or {name} is missing)" if includes_missing else condition
