"""The `plugin` step: a user's own function."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, Self

import numpy as np
lazy import pandas as pd

from nrsim.base.arrays import FloatArray, IntArray
from nrsim.base.errors import ApiOption, MethodError, SettingError, format_unknown_name
from nrsim.survey.data import PhaseData
from nrsim.survey.variance.influence import Influence
from nrsim.survey.weighting.nonresponse import find_phase_index
from nrsim.survey.weighting.response_adjustment import ResponseAdjustment
from nrsim.survey.weighting.step import AvailableInputs, StepContext, StepResult, WeightingStep


class PluginStep(WeightingStep):
    """Call `function(sample, weights)`, which returns one new weight for each row of `sample`.

    Taylor linearization treats the function's adjustment factors as fixed.
    """

    kind: Literal["plugin"] = "plugin"
    function: Any
    """The name of a function in a plugin file or, from Python, the function itself."""
    phase: str | None = None
    """The phase whose nonresponse the function adjusts."""

    def apply(self, weights: FloatArray, context: StepContext) -> StepResult:
        phase = context.phase
        if phase is None:  # The step precedes the first phase's adjustment.
            frame = context.cases.covariates.to_frame().assign(responded=True)
            return _build_fixed_factor_result(
                weights, self._call_function(frame, weights, slice(None))
            )
        frame = _build_fielded_frame(phase)
        if context.cases is phase.eligible_respondents:  # It follows the phase's adjustment.
            indices = phase.eligible_respondent_indices
            padded_weights = np.zeros(len(phase.fielded_cases))
            padded_weights[indices] = weights
            new_weights = self._call_function(frame, padded_weights, indices)[indices]
            return _build_fixed_factor_result(weights, new_weights)

        # Any weight that the function leaves with nonrespondents is spread over the respondents.
        indices = phase.respondent_indices
        returned = self._call_function(frame, weights, indices)
        new_weights = returned[indices] * (returned.sum() / returned[indices].sum())
        return ResponseAdjustment(
            new_weights,
            phase=phase,
            propensities=weights[indices] / new_weights,
            is_scaled=_has_same_total(weights, new_weights),
        )

    def get_adjusted_phase(self, phase_names: Sequence[str]) -> int | None:
        return None if self.phase is None else find_phase_index(self.phase, phase_names)

    @property
    def may_adjust_nonresponse(self) -> bool:
        return True

    @property
    def requires_positive_weights(self) -> bool:
        return True

    def get_required_covariates(self, inputs: AvailableInputs) -> Sequence[str]:
        return inputs.respondent_variables

    @property
    def plugin_functions(self) -> Sequence[object]:
        return (self.function,)

    def bind_plugin_functions(self, functions: Mapping[str, object]) -> Self:
        if callable(self.function):
            return self
        if not (isinstance(self.function, str) and self.function in functions):
            problem = format_unknown_name("function", self.function, functions)
            fix = "a function of your own needs ", ApiOption("plugins")
            raise SettingError(problem, *fix, key=("function",))
        return self.model_copy(update={"function": functions[self.function]})

    def _call_function(
        self, frame: pd.DataFrame, weights: FloatArray, required_rows: IntArray | slice
    ) -> FloatArray:
        """Call the function, and require a positive weight in each of `required_rows`.

        An invalid weight in any other row becomes 0.
        """
        returned = self.function(frame, weights.copy())
        if isinstance(returned, pd.Series) and returned.index.inferred_type == "integer":
            returned = returned.sort_index()  # Sorting or grouping the frame reorders its rows.
        new_weights = np.array(returned, dtype=np.float64)
        if new_weights.shape != weights.shape:
            raise MethodError("the plugin step must give one weight for each row of its sample")
        is_valid = np.isfinite(new_weights) & (new_weights > 0)
        if not is_valid[required_rows].all():
            raise MethodError("the plugin step gave a respondent a weight that is not above 0")
        return np.where(is_valid, new_weights, 0)


class _UnscaledFactorResult(StepResult):
    """Weights that were multiplied by fixed factors, without restoring their total."""

    def backpropagate(self, influence: Influence, input_weights: FloatArray) -> Influence:
        gradient = influence.weight_gradient * (self.weights / input_weights)
        return influence._replace(weight_gradient=gradient)


def _build_fixed_factor_result(input_weights: FloatArray, weights: FloatArray) -> StepResult:
    """Choose the derivative by whether the function kept the total, which is all that is known."""
    if _has_same_total(input_weights, weights):
        return StepResult(weights)
    return _UnscaledFactorResult(weights)


def _has_same_total(input_weights: FloatArray, weights: FloatArray) -> bool:
    return bool(np.isclose(weights.sum(), input_weights.sum(), rtol=1e-9))


def _build_fielded_frame(phase: PhaseData) -> pd.DataFrame:
    """Return the fielded cases. What `phase` reveals is missing except for eligible respondents."""
    fielded = phase.fielded_cases.covariates.to_frame()
    revealed = phase.eligible_respondents.covariates.to_frame()
    revealed = revealed.drop(columns=fielded.columns, errors="ignore")
    revealed = revealed.set_axis(phase.eligible_respondent_indices)
    return fielded.join(revealed).assign(responded=phase.responded.copy())
