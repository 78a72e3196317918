"""A user's own function as a step."""

import numpy as np
import pytest

import nrsim
from tests.multistage_survey import make_multistage_population, make_multistage_study
from tests.studies import (
    make_builder,
    make_households,
    make_study,
    simulate_estimates,
    simulate_replication,
)

PLUGIN_SOURCE = """
def by_region(sample, weights):
    sums = sample.assign(all=weights, own=weights * sample.responded).groupby("region")
    return weights * sample.responded * sums["all"].transform("sum") / sums["own"].transform("sum")
"""
CELL_METHOD = {"response_model": "cells", "covariates": ["region"]}


def make_plugin_step(function):
    return {"kind": "plugin", "function": function}


@pytest.mark.slow
def test_plugin_from_file_adjusts_runs_and_replays(tmp_path):
    (file := tmp_path / "mine.py").write_text(PLUGIN_SOURCE)
    methods = {
        "mine": {"steps": [make_plugin_step("by_region")], "bootstrap": 5},
        "cells": CELL_METHOD | {"bootstrap": 5},
    }
    run = nrsim.run(
        make_study(methods), tmp_path / "run", reps=3, plugins=file, workers=1, progress=False
    )
    rows = run.estimates()
    plugin_rows, cell_rows = (rows[rows["method"] == name] for name in methods)
    np.testing.assert_allclose(plugin_rows["estimate"], cell_rows["estimate"])
    assert nrsim.replay(tmp_path / "run", "s", 1, plugins=file).matches
    file.write_text(PLUGIN_SOURCE.replace("region", "female").replace("by_female", "by_region"))
    with pytest.raises(nrsim.InputError, match="another definition under the same name"):
        nrsim.run(
            make_study(methods), tmp_path / "run", reps=4, plugins=file, workers=0, progress=False
        )


def test_plugin_from_python_runs_and_replays(tmp_path):
    def double_women_weights(sample, weights):
        return weights * (1 + sample["female"])

    study = make_study({"m": {"steps": [make_plugin_step(double_women_weights)]}})
    nrsim.run(study, tmp_path, reps=2, workers=0, progress=False)
    assert nrsim.replay(tmp_path, "s", 1, estimators=[double_women_weights]).matches


@pytest.mark.parametrize("earlier_steps", [[], [{"kind": "nonresponse", "model": "logistic"}]])
def test_identity_plugin_leaves_estimates_and_errors_unchanged(earlier_steps):
    methods = {
        "with": {"steps": [*earlier_steps, make_plugin_step(lambda _, weights: weights)]},
        "without": {"steps": earlier_steps},
    }
    rows = simulate_estimates(make_study(methods, estimands=["mean", "total"]), 1)
    with_plugin, without_plugin = (
        rows[rows["method"] == name][["estimate", "standard_error"]] for name in methods
    )
    np.testing.assert_allclose(with_plugin, without_plugin, rtol=1e-12)


def test_plugin_receives_no_hidden_or_unobserved_values():
    received_frames = []
    method = {
        "steps": [
            make_plugin_step(lambda sample, weights: received_frames.append(sample) or weights)
        ]
    }
    options = {"scenario": {"hidden": ["age"]}, "population": {"respondent_only": ["degree"]}}
    replication = simulate_replication(make_study({"m": method}, **options))
    [sample], rows = (
        received_frames,
        make_households().iloc[replication.sample.rows].reset_index(drop=True),
    )
    assert list(sample) == ["region", "female", "income", "degree", "smokes", "responded"]
    assert sample["region"].tolist() == rows["region"].tolist()
    np.testing.assert_array_equal(sample["income"], rows["income"])
    for name in ("degree", "smokes"):
        np.testing.assert_array_equal(sample[name], rows[name].where(replication.is_respondent))


@pytest.mark.parametrize(
    ("function", "error"),
    [
        (lambda sample, weights: weights[sample.responded], "one weight for each row"),
        (lambda sample, weights: weights * sample["income"], "a weight that is not above 0"),
        (lambda sample, weights: sample["secret"], "^KeyError$"),
    ],
)
def test_plugin_error_is_recorded_as_method_failure(function, error):
    assert (
        simulate_estimates(make_study({"m": {"steps": [make_plugin_step(function)]}}), 1)["error"]
        .str.contains(error)
        .all()
    )


def test_function_name_without_plugin_file_is_rejected():
    with pytest.raises(
        nrsim.InputError, match=r"steps\[1\]\.function: unknown function 'os\.system'"
    ):
        make_builder(make_study({"m": {"steps": [make_plugin_step("os.system")]}}))


def test_returned_series_is_aligned_by_index():
    def weight_in_row_order(sample, weights):
        return weights * (1 + sample["female"])

    def weight_in_age_order(sample, weights):
        return weight_in_row_order(sample, weights)[sample.sort_values("age").index]

    methods = {
        f.__name__: {"steps": [make_plugin_step(f)]}
        for f in (weight_in_row_order, weight_in_age_order)
    }
    first, second = simulate_replication(make_study(methods)).results.values()
    np.testing.assert_array_equal(first.weighting.weights, second.weighting.weights)


def test_resume_is_rejected_when_a_plugin_input_becomes_respondent_only(tmp_path):
    def weight_by_age(sample, weights):
        return weights * sample["age"].fillna(1)

    def run_study(reps, **population):
        study = make_multistage_study(
            {"m": {"steps": [make_plugin_step(weight_by_age)]}}, population=population, **options
        )
        nrsim.run(study, tmp_path, reps=reps, workers=0, progress=False)

    options = {
        "frame": make_multistage_population().dropna(),
        "phases": {},
        "response": {"rate": 0.6},
    }
    run_study(1, covariates=["urban", "age"])
    with pytest.raises(nrsim.InputError, match="another definition under the same name"):
        run_study(2, covariates=["urban"], respondent_only=["age"])
