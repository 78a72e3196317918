"""Estimate each method's nonresponse bias from one sample, with its standard error."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from nrsim.base.arrays import FloatArray
from nrsim.survey.diagnostics.encompassing import EncompassingAdjustment
from nrsim.survey.method import Method, MethodResult, apply_methods
from nrsim.survey.sampling.sample import Sample
from nrsim.survey.variance.taylor import compute_between_psu_variance, compute_linearized_values


class BiasEstimate(NamedTuple):
    """One method's estimates minus those of the encompassing adjustment, by estimand.

    Attributes:
        values: The differences, which estimate the bias if response is at random.
        standard_errors: Their linearized standard errors.
        contrast_errors: The standard errors of `values` minus the baseline method's.
        reference_weights: The final weights of the encompassing adjustment, by respondent.
    """

    values: FloatArray
    standard_errors: FloatArray
    contrast_errors: FloatArray
    reference_weights: FloatArray


def estimate_biases(
    methods: Mapping[str, Method],
    results: Mapping[str, MethodResult],
    baseline_name: str,
    adjustment: EncompassingAdjustment,
    single_stage_sample: Sample,
) -> dict[str, BiasEstimate]:
    """Compare each of `results` with the encompassing `adjustment`.

    Args:
        methods: The methods by name.
        results: Their results on the sample, including that of `baseline_name`.
        baseline_name: The method with which the others are contrasted.
        adjustment: The encompassing adjustment of the same sample.
        single_stage_sample: The sample as one stage that carries all of its variance.

    Returns:
        An estimate for each method whose calibration also succeeds after `adjustment`. It is empty
        if the baseline's does not.
    """

    def compute_standard_errors(linearized_values: FloatArray) -> FloatArray:
        return np.sqrt(compute_between_psu_variance(single_stage_sample, linearized_values))

    estimates: dict[str, BiasEstimate] = {}
    baseline_values = None
    for name in dict.fromkeys([baseline_name, *results]):
        result = results[name]
        [reference] = apply_methods(
            {name: adjustment.build_method(methods[name])},
            adjustment.fit_cache,
            result.evaluator.blocks,
        ).values()
        if isinstance(reference, Exception):
            if name == baseline_name:
                return {}
            continue
        values = compute_linearized_values(result.evaluator)
        values -= compute_linearized_values(reference.evaluator)
        if baseline_values is None:
            baseline_values = values
        estimates[name] = BiasEstimate(
            result.estimates - reference.estimates,
            compute_standard_errors(values),
            compute_standard_errors(values - baseline_values),
            reference.weighting.weights,
        )
    return estimates
