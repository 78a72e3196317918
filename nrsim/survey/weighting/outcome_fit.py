"""An outcome model that is fitted to the respondents and predicts for all fielded cases."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from nrsim.base.arrays import FloatArray, IntArray
from nrsim.survey.covariates import Covariates
from nrsim.survey.data import PhaseData
from nrsim.survey.models.linearization import ModelLinearization, SurrogateLinearization
from nrsim.survey.models.model import Model, Prediction
from nrsim.survey.models.training import TrainingData
from nrsim.survey.partition import merge_empty_classes
from nrsim.survey.variance.influence import distribute_class_sums


@dataclass(frozen=True, eq=False)
class OutcomeFit:
    """One fit of an outcome model.

    Attributes:
        model: The model.
        training: The respondents that it was fitted to.
        fielded_covariates: The covariates of the fielded cases.
        training_indices: The index of each training case among the fielded cases.
        prediction: The predictions for the fielded cases.
    """

    model: Model
    training: TrainingData
    fielded_covariates: Covariates
    training_indices: IntArray
    prediction: Prediction

    @property
    def values(self) -> FloatArray:
        """The prediction for each fielded case."""
        return self.prediction.values

    @property
    def fit_weights(self) -> FloatArray:
        """The weight of each training case in the fit."""
        return self.training.weights if self.model.weighted else self.training.replicate_factors

    def compute_influence(self, gradient: FloatArray) -> FloatArray:
        """Return the (estimates, training cases) influence on some estimates through the fit.

        `gradient` holds the estimates' derivatives in each fielded case's prediction.
        """
        residuals = self.training.target - self.values[self.training_indices]
        if self.prediction.classes and not self.prediction.build_linearization:
            projected = np.asarray(distribute_class_sums(gradient, *self._class_weight_fractions))
        else:
            projected = self._linearization.apply_hat_transpose(gradient)
        return projected.take(self.training_indices, axis=1) * residuals

    def compute_one_step_update(self, gradient: FloatArray) -> FloatArray | float:
        """Return 0, because this fit is exact for its own sample. See `ReplicateOutcomeFit`."""
        return 0.0

    @cached_property
    def _fielded_weights(self) -> FloatArray:
        """`fit_weights` scaled to a mean of 1, with 0 for the fielded cases outside the fit."""
        weights = np.zeros(len(self.fielded_covariates))
        weights[self.training_indices] = self.fit_weights / self.fit_weights.mean()
        return weights

    @cached_property
    def _class_weight_fractions(self) -> tuple[IntArray, FloatArray]:
        """For a model of class means: each case's class, and its fraction of the class's weight."""
        classes, weights = self.prediction.classes, self._fielded_weights
        assert classes
        distances = classes.neighbor_distances
        is_occupied = np.bincount(classes.codes, weights, len(distances) + 1) > 0
        codes = merge_empty_classes(is_occupied, distances)[classes.codes]
        return codes, weights / np.bincount(codes, weights)[codes]

    @cached_property
    def _linearization(self) -> ModelLinearization:
        """The model's own linearization, or else that of a surrogate regression."""
        weights = self._fielded_weights
        if self.prediction.build_linearization:
            return self.prediction.build_linearization(weights)
        names = self.model.get_required_covariates(self.fielded_covariates.names)
        covariates = self.fielded_covariates.select_columns(names)
        training = TrainingData(covariates, self.values, weights, self.training.is_binary, weights)
        return SurrogateLinearization(training, self.values, is_weighted=False)


class ReplicateOutcomeFit:
    """The full sample's fit of a non-smooth model, which a replicate updates without refitting.

    Attributes:
        values: The full sample's prediction for each of the replicate's fielded cases.
    """

    def __init__(
        self, fit: OutcomeFit, full_sample_phase: PhaseData, phase: PhaseData, weights: FloatArray
    ) -> None:
        """`weights` belong to the cases fielded in the replicate's `phase`."""
        self._fit = fit
        self._full_sample_indices = phase.get_full_sample_indices(full_sample_phase)
        new_weights = np.zeros(len(full_sample_phase.fielded_cases))
        new_weights[self._full_sample_indices] = (
            weights if fit.model.weighted else phase.fielded_cases.replicate_factors
        )
        self._relative_changes = new_weights[fit.training_indices] / fit.fit_weights - 1
        self.values = fit.values[self._full_sample_indices]

    def compute_influence(self, gradient: FloatArray) -> FloatArray:
        """Return the influence of the full sample's training cases; see `OutcomeFit`."""
        full_sample_gradient = np.zeros((len(gradient), len(self._fit.fielded_covariates)))
        full_sample_gradient[:, self._full_sample_indices] = gradient
        return self._fit.compute_influence(full_sample_gradient)

    def compute_one_step_update(self, gradient: FloatArray) -> FloatArray | float:
        """Return the change in the estimates from one Newton step to the replicate's weights."""
        return self.compute_influence(gradient) @ self._relative_changes
