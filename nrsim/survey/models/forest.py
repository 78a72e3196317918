"""A random forest (Breiman, 2001) that resamples clusters."""

import math
from dataclasses import replace
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from nrsim.base.errors import MethodError
from nrsim.base.random_streams import RandomStream
from nrsim.survey.covariates import Covariates
from nrsim.survey.models.cart import RankRegressionTree, compute_ranks, convert_to_row_count
from nrsim.survey.models.model import Model, PositiveCount, Prediction, TreeDepth
from nrsim.survey.models.propensity import PropensityEstimate
from nrsim.survey.models.training import TrainingData


class ForestModel(Model):
    """A random forest whose trees are grown on bootstrap samples of clusters.

    scikit-learn's forests resample rows, so their out-of-bag predictions use other members of a
    case's household.
    """

    kind: Literal["forest"] = "forest"
    trees: Annotated[int, Field(ge=1, le=10_000)] = 100
    """The number of trees."""
    mtry: PositiveCount | None = None
    """The number of covariates tried at each node; by default the square root of their number,
    rounded up."""
    depth: TreeDepth = 30
    """The maximum number of splits from the root to a leaf."""
    min_leaf: PositiveCount = 20
    """The minimum number of cases in a leaf."""
    out_of_bag: bool = True
    """Whether a case is predicted only by the trees that did not sample its cluster."""

    preload_modules = ("sklearn.tree",)

    def estimate_fit_seconds(self, sample_size: float) -> float:
        return self.trees * (5e-4 + 1e-6 * sample_size)

    def fit_predict(
        self, training: TrainingData, covariates: Covariates, stream: RandomStream
    ) -> Prediction:
        category_counts = covariates.category_counts
        covariate_count = len(category_counts)
        training_ranks = prediction_ranks = compute_ranks(training.covariates, training.covariates)
        if covariates is not training.covariates:
            prediction_ranks = compute_ranks(covariates, training.covariates)
        parameters = {
            "max_features": min(
                self.mtry or math.ceil(math.sqrt(covariate_count)), covariate_count
            ),
            "max_depth": self.depth,
            "min_samples_leaf": convert_to_row_count(self.min_leaf, training),
            "random_state": np.random.RandomState(stream.create_child("splits").compute_seed()),
        }
        weights = training.normalized_weights
        training_clusters = np.unique(training.covariates.cluster_ids)
        cluster_count = max(training_clusters[-1], covariates.cluster_ids.max()) + 1
        generator = stream.create_generator()
        prediction_sums = np.zeros(len(covariates))
        tree_counts = np.zeros(len(covariates))
        for _ in range(self.trees):
            bootstrap_sample = generator.choice(training_clusters, len(training_clusters))
            draw_counts = np.bincount(bootstrap_sample, minlength=cluster_count)
            multiplicities = draw_counts[training.covariates.cluster_ids]
            in_bag_rows = np.flatnonzero(multiplicities)
            if self.out_of_bag:
                predicted_rows = np.flatnonzero(draw_counts[covariates.cluster_ids] == 0)
            else:
                predicted_rows = np.arange(len(covariates))
            if len(predicted_rows):
                tree = RankRegressionTree(
                    training_ranks[in_bag_rows],
                    category_counts,
                    training.target[in_bag_rows],
                    (weights * multiplicities)[in_bag_rows],
                    **parameters,
                )
                prediction_sums[predicted_rows] += tree.predict(prediction_ranks[predicted_rows])
                tree_counts[predicted_rows] += 1
        if not tree_counts.any():
            raise MethodError(
                "too few clusters to predict out of bag: every bootstrap sample contains them all"
            )
        # In a small forest, a cluster may be in every bootstrap sample.
        values = np.where(tree_counts, prediction_sums / tree_counts.clip(1), training.target_mean)
        return Prediction(values.clip(training.target.min(), training.target.max()))

    def fit_participation(self, training: TrainingData, stream: RandomStream) -> PropensityEstimate:
        """Fit with `min_leaf` counted as if both samples were the size of the smaller one.

        A leaf of the usual size would hold almost no cases of a much smaller sample, and the noise
        in its odds would overcorrect.
        """
        sizes = np.bincount(training.target == 1, training.replicate_factors)
        factors = training.replicate_factors * (2 * sizes.min() / sizes.sum())
        return super().fit_participation(replace(training, replicate_factors=factors), stream)
