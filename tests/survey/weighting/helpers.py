"""Helpers that the tests of the weighting steps share."""

import numpy as np

from nrsim.survey.method import apply_method
from nrsim.survey.variance import taylor
from nrsim.survey.weighting.fit_cache import ModelFitCache
from tests.studies import make_households, make_study, simulate_replication


def simulate_weighted_sample(method, **options):
    """Return one sample with its `base` and `final` weights, and its `WeightingResult`."""
    replication = simulate_replication(make_study({"m": method}, **options))
    weighting = replication.results["m"].weighting
    sample = make_households().iloc[replication.sample.rows]
    sample = sample.assign(base=replication.sample.weights, final=0.0)
    sample.loc[replication.is_respondent, "final"] = weighting.weights
    return sample, weighting


def compute_standard_error_ratio(rows):
    """Return the root mean square of the standard errors over the spread of the estimates."""
    return np.sqrt(np.mean(rows["standard_error"] ** 2)) / rows["estimate"].std()


def compute_linearized_values(result):
    """Return the (estimands, sampled cases) linearized values of a `MethodResult`."""
    return taylor.compute_linearized_values(result.evaluator)


def differentiate_numerically(method, result, direction):
    """Return the estimates' derivative as the base weights change in proportion to `direction`."""
    fit_cache = result.evaluator.weighted_data.fit_cache

    def compute_estimates(factors):
        data = fit_cache.data.apply_replicate_factors(factors)
        reweighted = ModelFitCache(data, fit_cache.models, fit_cache.stream)
        evaluator = apply_method(method, reweighted, result.evaluator.blocks).evaluator
        return evaluator.compute_estimates()

    step = 1e-4 * direction
    return (compute_estimates(1 + step) - compute_estimates(1 - step)) / 2e-4
