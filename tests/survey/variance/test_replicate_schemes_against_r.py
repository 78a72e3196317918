"""Replicate standard errors against R's survey package; see r_replicates/make.R."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import nrsim
from nrsim.survey.sampling.schemes import FixedSizeScheme
from tests.studies import simulate_estimates

DATA_DIRECTORY = Path(__file__).with_name("r_replicates")
POPULATION, SAMPLES, VALUES = (
    pd.read_csv(DATA_DIRECTORY / f"{name}.csv") for name in ("population", "samples", "values")
)
TOTALS = pd.concat(
    POPULATION.groupby(margin).size().rename("total").reset_index() for margin in ("female", "old")
)
RAKE = {"rake": ["female", "old"]}
METHODS = {"plain": {}, "raked": RAKE, "adjusted": {"response_model": "cells"} | RAKE}
SCHEMES = {
    "JKn": {"kind": "jackknife"},
    "JK1": {"kind": "jackknife"},
    "BRR": {"kind": "brr"},
    "Fay": {"kind": "brr", "fay": 0.3},
    "SDR": {"kind": "sdr"},
}


def load_sample(design):
    return POPULATION.merge(SAMPLES[SAMPLES["design"] == design])


def make_study(methods, design=None):
    return nrsim.Study(
        population={"frame": POPULATION, "cluster": "household", "covariates": ["female"]},
        outcomes={"y": {}},
        estimands=["mean", "total"],
        scenarios={
            "s": {"design": design or {"kind": "srs", "take": 24}, "response": {"rate": 0.5}}
        },
        methods=methods,
    )


def weight_sample(sample, method, replicates):
    return nrsim.weight(
        make_study({"m": METHODS[method] | {"replicates": replicates}}),
        "m",
        sample if method == "adjusted" else sample.assign(responded=1),
        weight="base",
        responded="responded",
        strata="stratum",
        totals=None if method == "plain" else TOTALS,
    )


def estimate_from_weights(result, estimand):
    """Return the estimate and its standard error, computed from the exported weights."""
    weights, formula = result.frame.filter(like="_weight"), result.replicates
    estimates = result.frame["y"] @ weights / (weights.sum() if estimand == "mean" else 1)
    center = estimates.iloc[1:].mean() if formula.about_mean else estimates.iloc[0]
    return estimates.iloc[0], np.sqrt(formula.scales @ (estimates.iloc[1:] - center) ** 2)


@pytest.mark.parametrize("design", SCHEMES)
def test_exported_replicate_weights_match_r(design):
    for method, rows in VALUES[VALUES["design"] == design].groupby("method"):
        result = weight_sample(load_sample(design), method, SCHEMES[design])
        actual = [estimate_from_weights(result, estimand) for estimand in rows["estimand"]]
        if method == "plain" and design in ("JKn", "JK1", "BRR", "Fay"):
            assert {result.replicates.degrees_of_freedom} == set(rows["degrees_of_freedom"])
        np.testing.assert_allclose(actual, rows[["estimate", "standard_error"]], rtol=1e-6)


@pytest.mark.parametrize("design", ["JKn", "JK1"])
def test_simulated_jackknife_with_finite_population_correction_matches_r(design, monkeypatch):
    households = load_sample(design)["household"].unique() - 1
    monkeypatch.setattr(FixedSizeScheme, "select_units", lambda *_: households)
    stage = {"kind": "srs", "expected_fraction": 1 / 3} | (
        {"strata": "region"} if design == "JKn" else {}
    )
    settings = {"full_sample": True, "replicates": SCHEMES[design]}
    actual = simulate_estimates(
        make_study({name: METHODS[name] | settings for name in ("plain", "raked")}, stage), 1
    )
    expected = VALUES[VALUES["design"] == f"{design} corrected"]
    np.testing.assert_allclose(
        actual[["estimate", "replicate_standard_error", "replicate_degrees_of_freedom"]],
        expected[["estimate", "standard_error", "degrees_of_freedom"]],
        rtol=1e-6,
    )


@pytest.mark.validate
@pytest.mark.skipif(not shutil.which("Rscript"), reason="needs Rscript, with survey")
@pytest.mark.parametrize(
    ("design", "replicates", "type_arguments"),
    [
        ("JKn", {"kind": "jackknife"}, ""),
        ("JKn", {"kind": "jackknife", "count": 8}, 'type = "JK1", scale = 7/8, mse = TRUE'),
        ("JKn", {"kind": "brr"}, ""),
        ("BRR", {"kind": "brr"}, 'type = "BRR", mse = TRUE'),
        ("BRR", {"kind": "brr", "fay": 0.3}, 'type = "Fay", rho = 0.3, mse = TRUE'),
        ("SDR", {"kind": "sdr"}, 'type = "successive-difference", mse = TRUE'),
        ("JKn", {"kind": "bootstrap", "count": 20}, 'type = "bootstrap"'),
    ],
)
def test_printed_svrepdesign_call_and_named_type_reproduce_standard_error(
    design, replicates, type_arguments, tmp_path
):
    result = weight_sample(load_sample(design), "adjusted", replicates)
    frame = result.frame
    frame.assign(y=frame["y"].where(frame["responded"] == 1)).to_csv(tmp_path / "w.csv")
    calls = [str(result).partition("In R:")[2].partition("In Stata:")[0].strip()]
    if type_arguments:
        data = 'data = subset(weighted, responded == 1), repweights = "replicate_weight_[0-9]+"'
        calls.append(f"svrepdesign({data}, weights = ~final_weight, {type_arguments})")
    lines = [f"cat(format(SE(svymean(~y, {call})), digits = 12), '')" for call in calls]
    (tmp_path / "s.R").write_text(
        "\n".join(["library(survey); weighted <- read.csv('w.csv')", *lines])
    )
    process = subprocess.run(
        ["Rscript", "s.R"], cwd=tmp_path, capture_output=True, text=True, check=True
    )
    expected = [estimate_from_weights(result, "mean")[1]] * len(calls)
    assert [float(text) for text in process.stdout.split()] == pytest.approx(expected, rel=1e-6)
    assert "Warning" not in process.stderr
