"""Estimates, standard errors and weights against R's survey package; see r_survey/make.R."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import nrsim
from nrsim.survey.sampling import selection
from tests.studies import make_builder

DATA_DIRECTORY = Path(__file__).with_name("r_survey")
POPULATION, SAMPLES, VALUES = (
    pd.read_csv(DATA_DIRECTORY / f"{name}.csv") for name in ("population", "samples", "values")
)


@pytest.fixture(params=SAMPLES["design"].unique())
def simulation_on_r_sample(request, monkeypatch):
    """Return a design's name and its simulation, with selection patched to R's sample."""
    kind, strata, per_cluster = request.param.split()
    r_sample = SAMPLES[SAMPLES["design"] == request.param]
    cases = POPULATION.iloc[r_sample["row"]]
    design = {
        "kind": kind,
        "per_cluster": int(per_cluster),
        "expected_sample": r_sample["expected"].iloc[0],
    }
    if strata == "stratified":
        sizes = dict(zip(cases["region"], r_sample["expected"], strict=True))
        design |= {"strata": "region", "expected_sample": sizes}
    if kind in ("poisson", "pps"):
        design["size"] = "measure"
    study = nrsim.Study(
        population={"frame": POPULATION, "cluster": "household", "covariates": []},
        outcomes={"y": {}},
        estimands=["mean", "total"],
        domains=["female"],
        scenarios={
            "s": {
                "design": {"kind": kind, "weight": "own_weight"} if kind == "census" else design,
                "response": {"rate": 0.5},
            }
        },
        methods={
            "full": {"full_sample": True},
            "raked": {"full_sample": True, "rake": ["region", ["female", "old"]]},
            "trimmed": {"full_sample": True, "trim": 1.6},
        },
    )
    simulation = make_builder(study).simulation
    psus, first_rows, unit_indices, member_counts = np.unique(
        cases["household"] - 1, return_index=True, return_inverse=True, return_counts=True
    )
    members = (
        cases["row"].to_numpy(),
        unit_indices,
        member_counts / cases["size"].to_numpy()[first_rows],
    )
    monkeypatch.setattr(
        type(simulation.scenarios["s"].design.stages[0].scheme), "select_units", lambda *_: psus
    )
    monkeypatch.setattr(selection, "subsample_members", lambda *_: members)
    return request.param, simulation


def test_base_raked_and_trimmed_weights_match_r(simulation_on_r_sample):
    name, simulation = simulation_on_r_sample
    for method, result in simulation.run_replication("s", 0).results.items():
        expected = SAMPLES.loc[SAMPLES["design"] == name, method]
        np.testing.assert_allclose(result.weighting.weights, expected, rtol=1e-6, err_msg=method)


def test_estimates_and_standard_errors_match_r(simulation_on_r_sample):
    name, simulation = simulation_on_r_sample
    actual = simulation.run_batch("s", range(1)).to_pandas()
    merged = actual.merge(VALUES[VALUES["design"] == name], on=["method", "estimand", "domain"])
    assert len(merged) == 18
    np.testing.assert_allclose(merged["estimate_x"], merged["estimate_y"], rtol=1e-6)

    # R treats trimmed weights as fixed, which test_trimming.py shows to understate the error.
    merged = merged[merged["method"] != "trimmed"]
    np.testing.assert_allclose(merged["standard_error_x"], merged["standard_error_y"], rtol=1e-6)


def test_r_samples_include_trimming_and_certainty_units():
    assert (SAMPLES["trimmed"] < SAMPLES["full"] - 1e-6).groupby(SAMPLES["design"]).any().sum() > 8
    assert (SAMPLES.loc[SAMPLES["design"] == "pps plain 9", "full"] == 1).any()
