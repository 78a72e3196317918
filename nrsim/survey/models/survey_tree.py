"""The survey regression tree as a `Model`. The `tree` package has the algorithm."""

from typing import Annotated, Literal

from pydantic import Field

from nrsim.base.random_streams import RandomStream
from nrsim.survey.models.model import PositiveCount
from nrsim.survey.models.single_tree import SingleTreeModel
from nrsim.survey.models.training import TrainingData
from nrsim.survey.models.tree.growth import grow_survey_tree
from nrsim.survey.models.tree.structure import FittedTree


class SurveyTreeModel(SingleTreeModel):
    """A regression tree that splits a node only if a resampling test is significant.

    It follows the method of Toth's R package rpms.
    """

    kind: Literal["tree"] = "tree"
    alpha: Annotated[float, Field(gt=0, lt=1)] = 0.05
    """A covariate may split a node if its p-value is at most this."""
    permutations: Annotated[int, Field(ge=1, le=1_000_000)] = 1000
    """The number of resamples in each test."""
    min_leaf: PositiveCount | None = None
    """The minimum number of cases in a leaf; by default ceil(n^0.55) for n cases."""
    test: Literal["sign-flip", "permutation"] = "sign-flip"
    """The resampling test. Only "sign-flip" accounts for clusters and unequal weights."""

    seed_fields = ("alpha", "permutations", "min_leaf", "test")

    def grow_tree(self, training: TrainingData, stream: RandomStream) -> FittedTree:
        return grow_survey_tree(
            training.covariates.values,
            training.covariates.category_counts > 0,
            training.target,
            training.weights,
            training.covariates.cluster_ids,
            self,
            stream.compute_seed(63),
        )
