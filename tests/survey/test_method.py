"""Methods are isolated from unobserved values, from other methods and from their failures."""

import numpy as np
import pandas as pd
from sklearn.linear_model import Ridge

from nrsim.survey.method import apply_methods
from nrsim.survey.models.boosting import BoostingModel
from nrsim.survey.models.survey_tree import SurveyTreeModel
from nrsim.survey.weighting.fit_cache import ModelFitCache
from tests.studies import (
    make_builder,
    make_households,
    make_study,
    simulate_estimates,
    simulate_replication,
)

METHODS = {
    "unadjusted": {},
    "tree": {"response_model": "tree"},
    "cells": {"response_model": "cells", "covariates": ["region", "female"], "trim": 1.5},
    "classes": {
        "response_model": "logistic",
        "classes": 4,
        "rake": ["region", ["female", "degree"]],
    },
    "two-step": {"outcome_model": "boosting", "response_model": "boosting"},
    "robust": {"outcome_model": Ridge(), "response_model": "logistic", "doubly_robust": True},
}


def compute_results(frame, **options):
    """Response depends on columns that no test changes, so the same cases respond."""
    results = simulate_replication(
        make_study(METHODS, frame=frame, response={"expression": "size/2 - female"}, **options)
    ).results
    return [(result.weighting.weights, result.estimates) for result in results.values()]


def compare_results(first, second):
    return [
        np.array_equal(a[0], b[0]) and np.array_equal(a[1], b[1])
        for a, b in zip(first, second, strict=True)
    ]


def test_results_do_not_depend_on_nonrespondent_outcomes():
    frame = make_households()
    replication = simulate_replication(make_study(response={"expression": "size/2 - female"}))
    is_nonrespondent = frame.index.isin(replication.sample.rows[~replication.is_respondent])
    before = compute_results(frame)
    assert all(
        compare_results(
            before, compute_results(frame.assign(smokes=frame["smokes"] ^ is_nonrespondent))
        )
    )
    assert not any(
        compare_results(
            before, compute_results(frame.assign(smokes=frame["smokes"] ^ ~is_nonrespondent))
        )
    )


def test_domain_derived_from_an_outcome_is_unknown_for_nonrespondents():
    options = {"outcomes": {"y": {"expression": "spend"}}, "derive": {"b": "band(spend, 30)"}}
    method, frame = {"m": {"outcome_model": "logistic", "doubly_robust": True}}, make_households()
    replication = simulate_replication(make_study(method, domains=["b"], **options))
    frame.loc[replication.sample.rows[~replication.is_respondent], "spend"] = 0
    changed_replication = simulate_replication(
        make_study(method, domains=["b"], frame=frame, **options)
    )
    assert np.array_equal(
        replication.results["m"].estimates, changed_replication.results["m"].estimates
    )


def test_results_do_not_depend_on_hidden_covariates_or_their_derivatives():
    frame = make_households()
    options = {
        "derive": {"old": "age > 60", "very_old": "old and female"},
        "population": {"covariates": ["region", "female", "age", "very_old", "income"]},
    }
    changed = frame.assign(
        age=frame["age"].to_numpy()[::-1], degree=1 - frame["degree"].shift(fill_value=0)
    )
    hidden = options | {"scenario": {"hidden": ["age", "degree"]}}
    assert all(
        compare_results(compute_results(frame, **hidden), compute_results(changed, **hidden))
    )
    assert not all(
        compare_results(compute_results(frame, **options), compute_results(changed, **options))
    )


def test_adding_methods_leaves_other_results_bitwise_identical():
    methods = METHODS | {
        "resampled": {"response_model": "tree", "bootstrap": 3},
        "raked": {"rake": ["region"], "bootstrap": 3},
    }
    joint_rows = simulate_estimates(make_study(dict(reversed(methods.items()))), 3)
    for name, method in methods.items():
        method_rows = joint_rows[joint_rows["method"] == name].reset_index(drop=True)
        pd.testing.assert_frame_equal(
            simulate_estimates(make_study({name: method}), 3),
            method_rows,
            check_exact=True,
            check_dtype=False,
        )


def test_scenarios_share_their_random_numbers():
    scenarios = {
        name: {"design": {"kind": "srs", "expected_sample": 300}, "response": {"rate": rate}}
        for name, rate in (("low", 0.4), ("high", 0.6))
    }
    low, high = (
        simulate_replication(make_study(scenarios=scenarios), 5, name) for name in scenarios
    )
    assert np.array_equal(low.sample.rows, high.sample.rows)
    assert (high.is_respondent >= low.is_respondent).all()
    assert high.is_respondent.sum() > low.is_respondent.sum()


def test_methods_share_one_fit_of_the_same_model(monkeypatch):
    fit_calls, original_fit = [], BoostingModel.fit_predict
    monkeypatch.setattr(
        BoostingModel, "fit_predict", lambda *a: fit_calls.append(a) or original_fit(*a)
    )
    two_step = {"outcome_model": "xgb", "response_model": "xgb"}
    methods = {
        "a": two_step,
        "b": two_step | {"trim": 2},
        "c": {"outcome_model": "xgb", "response_model": "tree"},
    }
    simulate_replication(make_study(methods, models={"xgb": {"kind": "boosting", "folds": 0}}))
    assert len(fit_calls) == 2


def test_two_step_method_without_covariates_receives_only_predicted_outcomes(monkeypatch):
    received_names, original_fit = [], SurveyTreeModel.fit_predict
    monkeypatch.setattr(
        SurveyTreeModel,
        "fit_predict",
        lambda *a: received_names.append(a[2].names) or original_fit(*a),
    )
    method = {"outcome_model": "logistic", "covariates": [], "response_model": "tree"}
    simulate_replication(make_study({"m": method}, outcomes={"smokes": {}, "spend": {}}))
    assert received_names == [["predicted smokes", "predicted spend"]]


def test_method_failure_is_recorded_and_other_methods_continue():
    class Broken(Ridge):
        def fit(self, *args, **kwargs):
            raise ZeroDivisionError("on purpose")

    rows = simulate_estimates(
        make_study({"broken": {"response_model": Broken()}, "unadjusted": {}}), 2
    )
    assert rows["error"].tolist()[::2] == ["ZeroDivisionError"] * 2
    assert rows["estimate"].notna().tolist() == [False, True] * 2


def test_apply_methods_fails_every_method_without_respondents():
    scenario = make_builder(
        make_study({n: m | {"bootstrap": 2} for n, m in METHODS.items()})
    ).simulation.scenarios["s"]
    replication = scenario.run_replication(0, 0)
    empty_data = scenario.population.observe_sample(
        replication.sample, [np.zeros_like(replication.is_respondent)], [None]
    )
    fit_cache = ModelFitCache(empty_data, scenario.models, replication.fit_caches[False].stream)
    results = apply_methods(scenario.methods, fit_cache, scenario.blocks)
    assert {str(error) for error in results.values()} == {"no respondents"}
