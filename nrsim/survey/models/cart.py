"""Classification and regression trees (CART; Breiman, Friedman, Olshen and Stone, 1984).

scikit-learn grows the trees. The random forest shares this module's interface to it.
"""

import math
from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field
lazy from sklearn import config_context
lazy from sklearn.tree import DecisionTreeRegressor

from nrsim.base.arrays import BoolArray, FloatArray, IntArray
from nrsim.base.random_streams import RandomStream
from nrsim.survey.covariates import Covariates
from nrsim.survey.models.model import PositiveCount, TreeDepth
from nrsim.survey.models.single_tree import SingleTreeModel
from nrsim.survey.models.training import TrainingData
from nrsim.survey.models.tree.structure import (
    CategorySplit,
    FittedTree,
    OrderedSplit,
    Split,
    find_shortest_threshold,
)

# scikit-learn's trees use float32, which can tie distinct float64 values but not their ranks.
RankMatrix = NDArray[np.float32]
# Integers up to this size are exact in float32, and need no ranking.
MAX_EXACT_INTEGER = 1e6


class CartModel(SingleTreeModel):
    """A regression tree, grown by weighted least squares and pruned by cost-complexity.

    The pruned tree minimizes (1 - R^2) + `cp` * (number of leaves).
    """

    kind: Literal["cart"] = "cart"
    cp: Annotated[float, Field(ge=0, le=1)] = 0.01
    """The complexity parameter: the gain in R^2 that each additional leaf must bring."""
    depth: TreeDepth = 30
    """The maximum number of splits from the root to a leaf."""
    min_leaf: PositiveCount = 50
    """The minimum number of cases in a leaf."""
    min_split: PositiveCount | None = None
    """The minimum number of cases in a node that is split; by default, and at least, twice
    `min_leaf`."""

    preload_modules = ("sklearn.tree",)

    def estimate_fit_seconds(self, sample_size: float) -> float:
        return 1e-3 + 4e-6 * sample_size

    def grow_tree(self, training: TrainingData, stream: RandomStream) -> FittedTree:
        """Grow the tree on ranks, and convert its splits back to the covariates' values."""
        covariates, weights = training.covariates, training.normalized_weights
        category_counts = covariates.category_counts
        ranks = compute_ranks(covariates, covariates)
        tree = RankRegressionTree(
            ranks,
            category_counts,
            training.target,
            weights,
            ccp_alpha=self.cp,
            max_depth=self.depth,
            min_samples_leaf=convert_to_row_count(self.min_leaf, training),
            min_samples_split=max(2, convert_to_row_count(self.min_split or 2, training)),
            # The seed only breaks ties, which all variance replicates should break the same way.
            random_state=0,
        )
        features = tree.order_categories(ranks)
        structure = tree.regressor.tree_
        nodes: list[Split | None] = []
        leaf_members: list[IntArray] = []

        def add_subtree(node: int, rows: IntArray) -> None:
            if structure.children_left[node] < 0:
                nodes.append(None)
                leaf_members.append(rows)
                return
            covariate = int(structure.feature[node])
            feature = features[rows, covariate]
            goes_left = feature <= structure.threshold[node]
            goes_left[np.isnan(feature)] = structure.missing_go_to_left[node]
            is_categorical = bool(category_counts[covariate])
            values = covariates.values[rows, covariate]
            nodes.append(_build_split(covariate, is_categorical, values, goes_left, weights[rows]))
            add_subtree(structure.children_left[node], rows[goes_left])
            add_subtree(structure.children_right[node], rows[~goes_left])

        add_subtree(0, np.arange(len(covariates)))
        return FittedTree.from_leaf_members(nodes, leaf_members, training.target, weights)


class RankRegressionTree:
    """A scikit-learn regression tree fitted to ranks, with categories ordered by their means.

    It minimizes weighted squared error, which for a 0/1 target is equivalent to Gini impurity.

    Args:
        ranks: Shape (cases, covariates), from `compute_ranks`.
        category_counts: Each covariate's number of categories, or 0 if it is numeric.
        target: Shape (cases,).
        weights: Shape (cases,).
        **parameters: Passed to `DecisionTreeRegressor`.

    Attributes:
        regressor: The fitted `DecisionTreeRegressor`, which predicts the standardized target.
    """

    def __init__(
        self,
        ranks: RankMatrix,
        category_counts: IntArray,
        target: FloatArray,
        weights: FloatArray,
        **parameters: Any,
    ) -> None:
        # With unit variance, each impurity is a fraction of the root's, and never falls below
        # scikit-learn's absolute tolerance merely because of the target's units.
        self._mean = weights @ target / weights.sum()
        self._scale = np.sqrt(weights @ (target - self._mean) ** 2 / weights.sum()) or 1.0
        standardized = (target - self._mean) / self._scale
        self._category_ranks = {}
        for covariate in np.flatnonzero(category_counts):
            codes = ranks[:, covariate].astype(np.int64)
            totals = np.bincount(codes, weights * standardized, category_counts[covariate])
            category_weights = np.bincount(codes, weights, category_counts[covariate])
            # An absent category gets 0, the overall mean.
            means = totals / np.where(category_weights, category_weights, 1)
            self._category_ranks[covariate] = np.argsort(np.argsort(means.round(12), kind="stable"))
        features = self.order_categories(ranks)
        self.regressor = DecisionTreeRegressor(**parameters)
        with config_context(skip_parameter_validation=True):
            # The input checks are slow, but scikit-learn detects missing values only in them.
            has_missing = bool(np.isnan(features).any())
            self.regressor.fit(features, standardized, weights, check_input=has_missing)

    def order_categories(self, ranks: RankMatrix) -> RankMatrix:
        """Return a copy of `ranks` with each category code replaced by the rank of its mean."""
        features = ranks.copy()
        for covariate, category_ranks in self._category_ranks.items():
            features[:, covariate] = category_ranks[ranks[:, covariate].astype(np.int64)]
        return features

    def predict(self, ranks: RankMatrix) -> FloatArray:
        """Return the leaf mean for each row of `ranks`, on the target's original scale."""
        standardized = self.regressor.predict(self.order_categories(ranks), check_input=False)
        predictions: FloatArray = self._mean + self._scale * standardized
        return predictions


def compute_ranks(covariates: Covariates, reference: Covariates) -> RankMatrix:
    """Replace each value of `covariates` by its rank among the distinct values in `reference`.

    Missing values stay NaN. Columns whose reference values are all small integers are not ranked.
    """
    ranks = covariates.values.clip(-MAX_EXACT_INTEGER, MAX_EXACT_INTEGER).astype(np.float32)
    nearest_integers = reference.values.round().clip(-MAX_EXACT_INTEGER, MAX_EXACT_INTEGER)
    needs_ranking = (np.abs(reference.values - nearest_integers) > 0).any(axis=0)
    for index in np.flatnonzero(needs_ranking):
        column = covariates.values[:, index]
        column_ranks = np.searchsorted(np.unique(reference.values[:, index]), column)
        ranks[:, index] = np.where(np.isnan(column), np.nan, column_ranks)
    return ranks


def convert_to_row_count(case_count: int, training: TrainingData) -> int:
    """Return how many rows of `training` represent `case_count` cases, on average.

    scikit-learn counts rows, but in a variance replicate each row counts by its replicate factor.
    """
    return max(1, round(case_count / float(training.replicate_factors.mean())))


def _build_split(
    covariate: int,
    is_categorical: bool,
    values: FloatArray,
    goes_left: BoolArray,
    weights: FloatArray,
) -> Split:
    """Return a split that divides a node's `values` as `goes_left` does.

    Categories and missing values that are absent from the node go to the side with more weight.
    """
    left_is_heavier = bool(weights @ goes_left >= weights @ ~goes_left)
    if is_categorical:
        codes = values.astype(np.int64)
        left_codes, right_codes = np.unique(codes[goes_left]), np.unique(codes[~goes_left])
        return CategorySplit(covariate, left_codes, right_codes, left_is_heavier)
    is_missing = np.isnan(values)
    left_values, right_values = values[goes_left & ~is_missing], values[~goes_left & ~is_missing]
    right_minimum = float(right_values.min()) if len(right_values) else math.nan
    threshold = find_shortest_threshold(float(left_values.max()), right_minimum)
    has_missing = bool(is_missing.any())
    missing_goes_left = bool(goes_left[is_missing][0]) if has_missing else left_is_heavier
    return OrderedSplit(covariate, threshold, missing_goes_left, has_missing)
