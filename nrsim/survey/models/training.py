"""The data that a model is fitted to."""

from dataclasses import dataclass, replace
from functools import cached_property

from nrsim.base.arrays import BoolArray, FloatArray, IntArray
from nrsim.survey.covariates import Covariates


@dataclass(frozen=True, eq=False)
class TrainingData:
    """The cases that a model is fitted to. Each array has shape (cases,).

    Attributes:
        covariates: The predictors.
        target: The response indicator or outcome to predict.
        weights: The survey weights, including any replicate factors.
        is_binary: Whether the target is 0 or 1 in the whole population, not only in these cases.
        replicate_factors: Each case's multiplier in a variance replicate; 1 in the full sample.
        phase_index: The response phase, if the target is a response indicator.
        cluster_count: The number of clusters in the full sample, so that a replicate that drops
            some keeps the same cross-fitting folds. 0 means the count is taken from the data.
    """

    covariates: Covariates
    target: FloatArray
    weights: FloatArray
    is_binary: bool
    replicate_factors: FloatArray
    phase_index: int = 0
    cluster_count: int = 0

    def take(self, indices: IntArray | BoolArray) -> TrainingData:
        """Return the cases that `indices` selects, as integer indices or a boolean mask."""
        return replace(
            self,
            covariates=self.covariates.take(indices),
            target=self.target[indices],
            weights=self.weights[indices],
            replicate_factors=self.replicate_factors[indices],
        )

    @cached_property
    def target_mean(self) -> float:
        """The weighted mean of the target."""
        return float(self.weights @ self.target / self.weights.sum())

    @property
    def normalized_weights(self) -> FloatArray:
        """The weights scaled to mean 1, so that a penalty is independent of the sampling rate."""
        return self.weights / float(self.weights.mean())
