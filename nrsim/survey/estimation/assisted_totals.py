"""Estimators of totals that use all cases fielded in the last phase, not only the respondents."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import mul

import numpy as np

from nrsim.base.arrays import BoolArray, FloatArray
from nrsim.survey.data import DomainPartition, PhaseData
from nrsim.survey.estimation.linearized_estimates import LinearizedEstimates
from nrsim.survey.estimation.totals import (
    PROBABILITY_TOLERANCE,
    AnalysisVariable,
    CdfFunction,
    DomainTotalEstimator,
    WeightedEcdf,
    multiply_arrays,
)
from nrsim.survey.variance.influence import (
    Influence,
    InfluenceMatrix,
    build_domain_indicators,
    scatter_columns,
)
from nrsim.survey.weighting.outcome_fit import OutcomeFit, ReplicateOutcomeFit
from nrsim.survey.weighting.pipeline import WeightingResult


@dataclass(eq=False, kw_only=True)
class _FieldedTotalEstimator(DomainTotalEstimator):
    """Adds the last `phase`, the `weighting` and the domains' `partition` to the base class."""

    phase: PhaseData
    weighting: WeightingResult
    partition: DomainPartition

    @cached_property
    def _fielded_weights(self) -> FloatArray:
        """The weights with which the fielded cases represent the population."""
        return self.phase.mask_nonprobability_cases(self.weighting.fielded_weights)

    @cached_property
    def _fielded_indicators(self) -> InfluenceMatrix:
        """(domains, fielded cases), or one row of ones if only respondents' domains are known."""
        if not self.partition.known_for_nonrespondents:
            return np.ones((1, len(self.phase.fielded_cases)))
        return build_domain_indicators(
            self.partition.codes, self.domain_indices, factored=self.factored
        )

    def _multiply_fielded_values(self, variables: Sequence[AnalysisVariable]) -> InfluenceMatrix:
        """Multiply the indicators by those `variables` that are known for all fielded cases."""
        known_values = (
            variable.fielded_values for variable in variables if variable.fielded_values is not None
        )
        return reduce(mul, known_values, self._fielded_indicators)


class UnnormalizedTotalEstimator(_FieldedTotalEstimator):
    """Totals for weights d / p that were not scaled to any sum.

    A mean is sum(w y) over respondents divided by sum(d) over fielded cases, as in the inverse
    probability weighted estimator of Kang and Schafer (2007).
    """

    def _estimate_count(self, *conditions: AnalysisVariable) -> LinearizedEstimates:
        if any(condition.fielded_values is None for condition in conditions):
            return self.estimate_total(*conditions)
        indicators = self._multiply_fielded_values(conditions)
        counts = indicators @ self._fielded_weights
        if self.compute_margin_of_error is None:
            return LinearizedEstimates(counts)
        influence = Influence(self.domain_indicators * 0.0, fielded_weight_gradient=indicators)
        return LinearizedEstimates(counts, influence)


@dataclass(eq=False, kw_only=True)
class ModelAssistedTotalEstimator(_FieldedTotalEstimator):
    """The prediction estimator sum(d m), or the AIPW estimator sum(d m) + sum(w (y - m)).

    The first sum is over the fielded cases, with weights d and predictions m. In a product of
    variables, only those that are unknown for nonrespondents are predicted. A quantile, or a
    domain that is known only for respondents, needs one instance for each domain.

    Attributes:
        fit_outcome: Fits the outcome model to a variable, among the respondents in a mask.
        adds_weighted_residuals: Whether to add the second sum, over the respondents.
    """

    fit_outcome: Callable[[AnalysisVariable, BoolArray], OutcomeFit | ReplicateOutcomeFit]
    adds_weighted_residuals: bool

    def estimate_total(self, *variables: AnalysisVariable) -> LinearizedEstimates:
        weights, fielded_weights = self.weights, self._fielded_weights
        respondent_indices = self.phase.eligible_respondent_indices
        indicators = np.asarray(self.domain_indicators)
        unknown = [variable for variable in variables if variable.fielded_values is None]
        if not self.partition.known_for_nonrespondents:
            name = f"in {self.partition.name} {self.domain_indices[0]}"
            unknown.append(AnalysisVariable(name, indicators[0]))
        predictions = known_product = np.asarray(self._multiply_fielded_values(variables))
        fit = None
        if unknown:
            known = [variable for variable in variables if variable.fielded_values is not None]
            target, in_training = _build_prediction_target(unknown, known)
            fit = self.fit_outcome(target, in_training)
            predictions = known_product * fit.values

        observed = multiply_arrays([indicators, *(variable.values for variable in variables)])
        residuals = observed - predictions.take(respondent_indices, axis=1)
        gradient = residuals * self.adds_weighted_residuals
        if self.weighting.is_normalized:  # Scale the fielded weights to the final weights' sum.
            mean_predictions = (predictions @ fielded_weights / fielded_weights.sum())[:, None]
            scale = float(weights.sum() / fielded_weights.sum())
            gradient = gradient + mean_predictions
            fielded_gradient = (predictions - mean_predictions) * scale
            estimates = gradient @ weights
        else:
            scale = 1.0
            fielded_gradient = predictions
            estimates = gradient @ weights + predictions @ fielded_weights

        direct_terms = None
        if fit:
            prediction_weights = fielded_weights * scale
            prediction_weights[respondent_indices] -= weights * self.adds_weighted_residuals
            prediction_gradient = known_product * prediction_weights
            estimates = estimates + fit.compute_one_step_update(prediction_gradient)
            if self.compute_margin_of_error:
                direct_terms = scatter_columns(
                    fit.compute_influence(prediction_gradient),
                    np.flatnonzero(in_training),
                    len(weights),
                )
        if self.compute_margin_of_error is None:
            return LinearizedEstimates(estimates)
        return LinearizedEstimates(estimates, Influence(gradient, direct_terms, fielded_gradient))

    def _build_threshold_indicator(
        self, variable: AnalysisVariable, thresholds: FloatArray
    ) -> AnalysisVariable:
        [threshold] = thresholds.tolist()
        fielded_values = variable.fielded_values
        return AnalysisVariable(
            f"`{variable.name}` <= {threshold!r}",
            (variable.values <= threshold) * 1.0,
            None if fielded_values is None else (fielded_values <= threshold) * 1.0,
            variable.has_missing_values,
        )

    def _invert_cdf(
        self, ecdf: WeightedEcdf, probability: float, estimate_cdf: CdfFunction
    ) -> FloatArray:
        """Bisect on the respondents' values, because each evaluation costs a model fit."""
        [support] = ecdf.support
        low, high = 0, len(support) - 1
        while low < high:
            middle = (low + high) // 2
            if estimate_cdf(support[[middle]]).estimates[0] >= probability - PROBABILITY_TOLERANCE:
                high = middle
            else:
                low = middle + 1
        return support[[low]]

    def _estimate_inverse_densities(
        self,
        ecdf: WeightedEcdf,
        quantiles: FloatArray,
        margins_of_error: FloatArray,
        estimate_cdf: CdfFunction,
    ) -> FloatArray:
        """Rescale the weighted ECDF's slope to that of the model-assisted distribution function."""
        inverse_densities = super()._estimate_inverse_densities(
            ecdf, quantiles, margins_of_error, estimate_cdf
        )
        if not inverse_densities[0] > 0:
            return inverse_densities
        interval = ecdf.compute_probability_interval(quantiles, margins_of_error)
        lower, upper = map(ecdf.compute_quantiles, interval)
        assisted_mass = estimate_cdf(upper).estimates - estimate_cdf(lower).estimates
        weighted_mass = ecdf.compute_probabilities(upper) - ecdf.compute_probabilities(lower)
        return inverse_densities * np.where(assisted_mass > 0, weighted_mass / assisted_mass, 1)


def _build_prediction_target(
    unknown: list[AnalysisVariable], known: list[AnalysisVariable]
) -> tuple[AnalysisVariable, BoolArray]:
    """Return the product of `unknown` under a unique name, and the respondents to fit it to.

    The zeros that replace missing values would bias the model, so if there are any it is fitted
    only where every `known` variable is nonzero.
    """
    names = [variable.name for variable in unknown]
    values = multiply_arrays([variable.values for variable in unknown])
    if known and any(variable.has_missing_values for variable in unknown):
        in_training = np.all([variable.values != 0 for variable in known], axis=0)
        if in_training.any():
            known_names = [variable.name for variable in known]
            return AnalysisVariable(f"`{names} where {known_names}`", values), in_training
    name = names[0] if len(names) == 1 else f"`{names}`"
    return AnalysisVariable(name, values), np.ones(len(values), dtype=bool)
