"""The contract that every kind of weighting step must meet."""

from typing import Literal

import cloudpickle
import numpy as np
import pandas as pd
import pytest

from nrsim.survey.method import apply_methods
from nrsim.survey.weighting.step import StepContext, WeightingStep
from tests.nonprobability_survey import SRS, make_nonprobability_study, make_pseudo_weight_step
from tests.studies import (
    make_builder,
    make_households,
    make_study,
    simulate_estimates,
    simulate_replication,
)
from tests.survey.weighting.helpers import compute_standard_error_ratio

ORACLE_STEP = {"kind": "nonresponse", "model": "oracle"}
EXAMPLES = {
    "nonresponse": ORACLE_STEP,
    "trim": {"kind": "trim", "cap": 1.5},
    "calibrate": {"kind": "calibrate", "margins": ["region", ["female", "degree"]]},
    "plugin": {"kind": "plugin", "function": lambda sample, w: w * (1 + sample["female"] / 2)},
}
# `pseudo_weights` needs a nonprobability sample; see test_pseudo_weights.py.
KINDS = [kind for kind in WeightingStep.get_kinds() if kind != "pseudo_weights"]
UNEQUAL_DESIGN = {"kind": "poisson", "size": "size", "expected_sample": 600}


class DelegatingStep(WeightingStep):
    """A new kind of step that only calls another, and knows nothing of replicates."""

    kind: Literal["delegating"] = "delegating"
    inner: WeightingStep

    def apply(self, weights, context):
        return self.inner.apply(weights, context)

    def get_adjusted_phase(self, phase_names):
        return self.inner.get_adjusted_phase(phase_names)

    @property
    def may_adjust_nonresponse(self):
        return self.inner.may_adjust_nonresponse

    @property
    def plugin_functions(self):
        return self.inner.plugin_functions


@pytest.mark.parametrize("kind", KINDS)
def test_apply_is_a_pure_function_from_weights_to_weights(kind):
    study = make_study({"m": {"steps": [EXAMPLES[kind]]}}, design=UNEQUAL_DESIGN)
    [step] = study.settings.methods["m"].steps
    fit_cache = simulate_replication(study).fit_caches[False]
    [phase], base_weights = fit_cache.data.phases, fit_cache.data.sample.weights
    respondent_weights = base_weights[phase.respondent_indices]
    if step.get_adjusted_phase([""]) is None:
        weights, cases = respondent_weights, phase.eligible_respondents
    else:
        weights, cases = base_weights, phase.fielded_cases
    weights.flags.writeable = False
    context = StepContext(cases, fit_cache, phase, base_weights)

    result = step.apply(weights, context)

    assert result.weights.shape == respondent_weights.shape
    assert (np.isfinite(result.weights) & (result.weights > 0)).all()
    assert np.ptp(result.weights / respondent_weights) > 0.01
    assert all(type(count) is int for count in result.counts.values())
    unpickled = cloudpickle.loads(cloudpickle.dumps(step))
    assert np.array_equal(unpickled.apply(weights, context).weights, result.weights)
    table = step.to_table(lambda value: value, include_defaults=True)
    assert WeightingStep.from_table(table) == step


@pytest.mark.parametrize("kind", KINDS)
def test_builder_lists_plugin_functions_of_plain_and_delegating_steps(kind):
    expected = [EXAMPLES[kind]["function"]] if kind == "plugin" else []
    builder = make_builder(make_study({"m": {"steps": [EXAMPLES[kind]]}}))
    assert builder.plugin_objects == expected

    method = builder.methods["m"]
    steps = [DelegatingStep(inner=step) for step in method.steps]
    builder.methods["m"] = method.model_copy(update={"steps": steps})
    assert builder.plugin_objects == expected


def assert_delegation_changes_nothing(study):
    replication = simulate_replication(study)
    expected, method = replication.results["m"], study.settings.methods["m"]
    steps = [DelegatingStep(inner=step) for step in method.steps]
    [actual] = apply_methods(
        {"m": method.model_copy(update={"steps": steps})},
        replication.fit_caches[False],
        expected.evaluator.blocks,
    ).values()
    np.testing.assert_array_equal(actual.estimates, expected.estimates)
    np.testing.assert_array_equal(actual.standard_errors, expected.standard_errors)
    # A calibration's replicates are computed by cell, which rounds differently.
    np.testing.assert_allclose(
        actual.replicate_standard_errors, expected.replicate_standard_errors, rtol=1e-7
    )
    return actual


@pytest.mark.parametrize(
    "step",
    [
        *(EXAMPLES[kind] for kind in KINDS),
        ORACLE_STEP | {"model": "logistic", "classes": 5},
        ORACLE_STEP | {"model": "cells", "covariates": ["region", "age"], "min_respondents": 15},
    ],
)
def test_delegating_step_has_the_same_estimates_and_standard_errors(step):
    method = {"steps": [step], "replicates": {"kind": "jackknife", "count": 10}}
    assert_delegation_changes_nothing(make_study({"m": method}, design=UNEQUAL_DESIGN))


def test_delegating_step_keeps_the_full_sample_tree_in_the_jackknife():
    def make_cart_study(refit):
        replicates = {"kind": "jackknife", "refit": refit}
        method = {"steps": [ORACLE_STEP | {"model": "cart"}], "replicates": replicates}
        return make_study({"m": method}, outcomes={"spend": {}})

    result = assert_delegation_changes_nothing(make_cart_study("smooth"))
    refitted = simulate_replication(make_cart_study("all")).results["m"]
    assert result.replicate_standard_errors == pytest.approx(result.standard_errors, rel=0.1)
    assert refitted.replicate_standard_errors > 1.3 * result.standard_errors


@pytest.mark.parametrize("model", ["logistic", "cart"])
def test_delegating_step_has_the_same_pseudo_weight_results(model):
    method = {
        "steps": [make_pseudo_weight_step(model)],
        "replicates": {"kind": "jackknife", "count": 10},
    }
    assert_delegation_changes_nothing(
        make_nonprobability_study({"m": method}, reference=SRS, household_count=2000)
    )


def assert_standard_errors_match_spread(steps):
    study = make_study(
        {"m": {"steps": steps}},
        frame=make_households(4000),
        outcomes={"spend": {}},
        estimands=["mean", "total"],
        design=UNEQUAL_DESIGN,
    )
    for _, rows in simulate_estimates(study, 1500).groupby("estimand"):
        assert compute_standard_error_ratio(rows) == pytest.approx(1, rel=0.07)


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_linearized_standard_error_matches_monte_carlo_spread(kind):
    later_steps = [] if kind == "nonresponse" else [EXAMPLES[kind]]
    assert_standard_errors_match_spread([ORACLE_STEP, *later_steps])


@pytest.mark.slow
@pytest.mark.parametrize("order", ["calibrate trim", "calibrate trim calibrate", "trim trim"])
def test_linearized_standard_error_matches_spread_for_any_step_order(order):
    assert_standard_errors_match_spread([ORACLE_STEP, *(EXAMPLES[kind] for kind in order.split())])


@pytest.mark.slow
@pytest.mark.parametrize("design", [UNEQUAL_DESIGN, {"kind": "srs", "expected_sample": 600}])
def test_trimming_restores_variance_that_calibration_removed(design):
    """The margin explains the outcome, and its rarest respondents are capped."""
    steps = [{"kind": "calibrate", "margins": ["ages", "female"]}, {"kind": "trim", "cap": 1.8}]
    study = make_study(
        {"m": {"steps": steps}},
        frame=make_households(4000),
        design=design,
        response={"expression": "0.04*(age - 55) + 0.5*female"},
        derive={"ages": "band(age, 24, 30, 36, 42, 48, 54, 60, 66, 72, 78, 84)"},
        outcomes={"y": {"expression": "age + female"}},
    )
    rows = simulate_estimates(study, 1000)
    assert rows["trimmed"].mean() > 10
    # With few distinct weights the median jumps, and the linearization is conservative.
    assert 0.95 < compute_standard_error_ratio(rows) < 1.2


def test_shorthand_keys_give_the_same_method_as_explicit_steps():
    shorthand = {"outcome_model": "logistic", "response_model": "tree", "classes": 3, "floor": 0.3}
    shorthand |= {"trim": 1.5, "rake": ["region"], "doubly_robust": True, "bootstrap": 2}
    nonresponse = {"model": "tree", "outcome_model": "logistic", "classes": 3, "floor": 0.3}
    explicit = {
        "steps": [
            {"kind": "nonresponse", **nonresponse},
            {"kind": "trim", "cap": 1.5},
            {"kind": "calibrate", "margins": ["region"]},
        ],
        "estimator": {"kind": "doubly_robust", "model": "logistic"},
        "replicates": {"kind": "bootstrap", "count": 2},
    }
    assert make_study({"m": shorthand}).settings == make_study({"m": explicit}).settings
    tables = [simulate_estimates(make_study({"m": method}), 2) for method in (shorthand, explicit)]
    pd.testing.assert_frame_equal(*tables, check_exact=True)


def test_steps_apply_in_order_and_their_counts_are_summed():
    trim, calibrate = EXAMPLES["trim"], EXAMPLES["calibrate"]
    orders = {"once": [trim], "capped": [calibrate, trim], "twice": [trim, calibrate, trim]}
    methods = {name: {"steps": steps} for name, steps in orders.items()}
    results = simulate_replication(make_study(methods, design=UNEQUAL_DESIGN)).results
    raked, capped = (result.weights for result in results["capped"].weighting.step_results[1:])
    assert capped.max() == pytest.approx(1.5 * np.median(raked))
    assert capped.sum() == pytest.approx(len(make_households()))
    once, twice = (results[name].weighting for name in ("once", "twice"))
    second_count = twice.step_results[-1].counts["trimmed"]
    assert twice.counts["trimmed"] == once.counts["trimmed"] + second_count
