"""Weights, estimates and standard errors against R's survey and sampling; see make.R."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import nrsim
from nrsim.survey.sampling.design import SampleDesign
from nrsim.survey.sampling.sample import Sample, SampledUnits
from tests.studies import make_builder

DATA_DIRECTORY = Path(__file__).with_name("r_calibration")
POPULATION, WEIGHTS, VALUES = (
    pd.read_csv(DATA_DIRECTORY / f"{name}.csv") for name in ("population", "weights", "values")
)
MARGINS_AND_TOTALS = {"margins": ["region", "female"], "totals": ["rooms", "income"]}
LINEAR = MARGINS_AND_TOTALS | {"distance": "linear"}
INSTRUMENTED = {"margins": ["region"], "totals": ["rooms"], "instruments": ["region", "y"]}
STEPS = {
    "linear": LINEAR,
    "raking": MARGINS_AND_TOTALS,
    "logit": MARGINS_AND_TOTALS | {"distance": "logit", "bounds": [0.5, 1.8]},
    "linear_bounded": LINEAR | {"bounds": [0.75, 1.3]},
    "raking_bounded": MARGINS_AND_TOTALS | {"bounds": [0.75, 1.3]},
    "tight": LINEAR | {"bounds": [0.85, 1.2]},
    "totals_alone": {"totals": ["rooms", "income"], "distance": "linear"},
    "nested": {"margins": ["region", ["female", "region"], "female"], "totals": ["rooms"]},
    "linear_households": LINEAR | {"by_cluster": True},
    "raking_households": MARGINS_AND_TOTALS | {"by_cluster": True},
    "logit_households": MARGINS_AND_TOTALS
    | {"distance": "logit", "bounds": [0.3, 2.5], "by_cluster": True},
    "linear_instruments": INSTRUMENTED | {"distance": "linear"},
    "raking_instruments": INSTRUMENTED,
    "logit_instruments": INSTRUMENTED | {"distance": "logit", "bounds": [0.4, 2.5]},
}


@pytest.fixture(scope="module")
def results():
    """Return every method's result on the households that R drew."""
    study = nrsim.Study(
        population={"frame": POPULATION, "cluster": "household", "covariates": []},
        outcomes={"y": {}},
        estimands=["mean", "total"],
        scenarios={"s": {"design": {"kind": "srs", "take": 60}, "response": {"rate": 0.5}}},
        methods={
            name: {"full_sample": True, "steps": [{"kind": "calibrate", **step}]}
            for name, step in STEPS.items()
        },
    )
    rows = WEIGHTS["row"].to_numpy()
    household_indices = pd.factorize(POPULATION["household"][rows])[0]
    units = SampledUnits(household_indices, np.full(60, 60 / 150), np.zeros(60, dtype=np.int64))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            SampleDesign, "draw_sample", lambda *_: Sample(rows, np.full(len(rows), 2.5), (units,))
        )
        return make_builder(study).simulation.run_replication("s", 0).results


@pytest.mark.parametrize("method", STEPS)
def test_calibrated_weights_match_r(results, method):
    np.testing.assert_allclose(results[method].weighting.weights, WEIGHTS[method], rtol=1e-6)


@pytest.mark.parametrize("method", VALUES["method"].unique())
def test_estimates_and_standard_errors_match_r(results, method):
    actual, expected = results[method], VALUES[VALUES["method"] == method]
    np.testing.assert_allclose(actual.estimates, expected["estimate"], rtol=1e-6)
    # With over a tenth of the weight at a bound, nrsim's residuals account for it and R's do not.
    errors_agree = np.allclose(
        actual.standard_errors, expected["standard_error"], rtol=1e-6, atol=0
    )
    assert errors_agree == (method != "tight")


@pytest.mark.parametrize("method", ["linear_bounded", "raking_bounded"])
def test_at_bounds_count_matches_r(results, method):
    bounded_count = WEIGHTS[method].isin([2.5 * 0.75, 2.5 * 1.3]).sum()
    assert results[method].weighting.counts["at_bounds"] == bounded_count > 3
