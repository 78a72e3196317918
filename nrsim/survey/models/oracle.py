"""The oracle model, which returns the true response propensities of a simulation."""

from collections.abc import Sequence
from typing import Literal

from pydantic import PrivateAttr

from nrsim.base.arrays import FloatArray
from nrsim.base.random_streams import RandomStream
from nrsim.base.settings import ResponseModelName, Settings
from nrsim.survey.covariates import Covariates
from nrsim.survey.models.model import Model, ModelRegistry, Prediction
from nrsim.survey.models.propensity import PropensityEstimate
from nrsim.survey.models.training import TrainingData


class OracleModel(Model):
    """The true response propensities, which only a simulation knows.

    It fits nothing, and is the only model that reflects hidden covariates.
    """

    kind: Literal["oracle"] = "oracle"
    folds: Literal[0] = 0
    """Always 0, since there is no fit."""
    _propensities: Sequence[FloatArray] = PrivateAttr()

    @property
    def is_smooth(self) -> bool:
        return True

    @property
    def needs_balanced_weights(self) -> bool:
        return False

    @property
    def uses_true_propensities(self) -> bool:
        return True

    def with_true_propensities(self, propensities: Sequence[FloatArray]) -> OracleModel:
        """Return a copy that holds one scenario's `propensities`, by phase and population row."""
        oracle = self.model_copy()
        oracle._propensities = propensities
        return oracle

    def to_outcome_model(self) -> Model:
        raise ValueError(
            "the oracle knows only response propensities; name another model for outcomes"
        )

    def get_required_covariates(self, covariates: Sequence[str]) -> Sequence[str]:
        return ()

    def estimate_fit_seconds(self, sample_size: float) -> float:
        return 0.0

    def predict(
        self, training: TrainingData, covariates: Covariates, stream: RandomStream
    ) -> Prediction:
        return Prediction(self._propensities[training.phase_index][covariates.population_indices])

    def fit_participation(self, training: TrainingData, stream: RandomStream) -> PropensityEstimate:
        return PropensityEstimate(self.predict(training, training.covariates, stream).values)


def uses_oracle(method: Settings, models: ModelRegistry) -> bool:
    """Return whether any response model that `method` names uses the true propensities."""
    return any(
        models.response_models[name].uses_true_propensities
        for _, name in method.find_values(ResponseModelName)
    )
