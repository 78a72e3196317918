"""The `pseudo_weights` step: inverse propensity weighting of a nonprobability sample."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated, Literal

from pydantic import Field

from nrsim.base.arrays import FloatArray
from nrsim.base.errors import error_location
from nrsim.base.settings import ColumnNames, Proportion, ResponseModelName
from nrsim.survey.weighting.nonresponse import validate_propensity_model
from nrsim.survey.weighting.response_adjustment import (
    IpwOptions,
    ResponseAdjustment,
    compute_ipw_adjustment,
    estimate_population_size,
)
from nrsim.survey.weighting.step import AvailableInputs, StepContext, WeightingStep


class PseudoWeightStep(WeightingStep):
    """Weight each opt-in member by the inverse of its participation propensity: w = 1 / p.

    The propensities are estimated by comparing the members with the reference sample.
    """

    kind: Literal["pseudo_weights"] = "pseudo_weights"
    model: ResponseModelName = ResponseModelName("logistic")
    """The model of participation."""
    covariates: ColumnNames | None = None
    """The model's covariates. The default is all that both samples have."""
    classes: Annotated[int, Field(ge=1, le=10_000)] | None = None
    """Stratify the propensities into this many classes of about equal size."""
    floor: Proportion | None = None
    """The smallest propensity. The default is 5% of the overall participation rate."""
    scale: bool = True
    """Scale the weights to the total weight of the reference sample."""

    def apply(self, weights: FloatArray, context: StepContext) -> ResponseAdjustment:
        assert context.phase
        estimate_population_size(weights, context.phase)  # Fails if the reference sample is empty.
        options = IpwOptions(
            is_weighted=True,
            is_smooth=context.fit_cache.models.response_models[self.model].is_smooth,
            class_count=self.classes,
            floor=self.floor,
            scale=self.scale,
        )
        fit_participation = partial(
            context.fit_cache.fit_participation, self.model, self.covariates, context.phase, weights
        )
        return compute_ipw_adjustment(weights, context, fit_participation, options)

    def get_adjusted_phase(self, phase_names: Sequence[str]) -> int:
        return len(phase_names) - 1

    @property
    def requires_reference_sample(self) -> bool:
        return True

    def get_required_covariates(self, inputs: AvailableInputs) -> Sequence[str]:
        model = inputs.models.response_models[self.model]
        return model.get_required_covariates(inputs.resolve_covariates(self.covariates))

    def validate_inputs(self, inputs: AvailableInputs) -> None:
        model = inputs.models.response_models[self.model]
        covariates = inputs.resolve_covariates(self.covariates)
        with error_location("model"):
            validate_propensity_model(inputs, model, covariates)
            if not model.weighted:
                raise ValueError(
                    "the reference sample represents the population only with its weights;"
                    " use a model with weighted = true"
                )
