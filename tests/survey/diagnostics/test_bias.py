"""One sample's estimate of each method's bias, against the bias over many samples."""

import numpy as np
import pytest

from nrsim.survey.diagnostics.attribution import compute_term_effects
from nrsim.survey.diagnostics.bias import estimate_biases
from nrsim.survey.diagnostics.encompassing import EncompassingAdjustment
from tests.studies import make_builder, make_households, make_study

METHODS = {
    "cells": {"response_model": "cells", "covariates": ["region"], "rake": ["region"]},
    "logistic": {"response_model": "logistic"},
}


def build_simulation():
    study = make_study(
        METHODS,
        frame=make_households(8000),
        design={"kind": "srs", "expected_sample": 500},
        outcomes={"spend": {}},
        response={"expression": "0.02*(age - 45)"},
    )
    builder = make_builder(study)
    return builder.simulation, builder.scenario_truths["s"][0]


def estimate_replication_biases(simulation, index):
    replication = simulation.run_replication("s", index)
    methods, results = simulation.scenarios["s"].methods, replication.results
    adjustment = EncompassingAdjustment(methods, results, replication.fit_caches[False])
    return results, estimate_biases(methods, results, "cells", adjustment, replication.sample)


@pytest.mark.slow
def test_estimate_biases_is_unbiased_with_accurate_standard_errors():
    simulation, truth = build_simulation()
    replications = [estimate_replication_biases(simulation, index) for index in range(300)]
    contrasts = [item["logistic"].values - item["cells"].values for _, item in replications]
    contrast_errors = [item["logistic"].contrast_errors for _, item in replications]
    assert np.mean(np.square(contrast_errors)) ** 0.5 == pytest.approx(np.std(contrasts), rel=0.15)
    errors = np.array([results["cells"].estimates[0] - truth for results, _ in replications])
    values, standard_errors = np.array([item["cells"][:2] for _, item in replications]).T[0]
    assert errors.mean() > 2 * errors.std()
    assert values.mean() == pytest.approx(errors.mean(), abs=3 * np.std(errors - values) / 300**0.5)
    assert np.mean(standard_errors**2) ** 0.5 == pytest.approx(values.std(), rel=0.15)


def test_compute_term_effects_finds_omitted_predictor():
    results, biases = estimate_replication_biases(build_simulation()[0], 0)
    result = results["cells"]
    data = result.evaluator.weighted_data.data
    effects = compute_term_effects(
        data.phases[-1].fielded_cases.covariates.take(data.respondent_indices),
        [],
        data.outcomes[0],
        result.weighting.weights,
        biases["cells"].reference_weights,
    )
    largest = max(effects, key=lambda effect: effect.bias_share)
    assert (largest.names, largest.bias_share) == (("age",), pytest.approx(1, abs=0.2))
