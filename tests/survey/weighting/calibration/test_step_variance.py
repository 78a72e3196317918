"""A calibration's standard errors, for the options that R cannot check."""

import numpy as np
import pandas as pd
import pytest

import nrsim
from nrsim.survey.variance.influence import Influence
from nrsim.survey.weighting.calibration import step as calibration_step
from nrsim.survey.weighting.fit_cache import ModelFitCache
from nrsim.survey.weighting.pipeline import compute_weights
from tests.studies import make_households, make_study, simulate_estimates, simulate_replication
from tests.survey.weighting.calibration.helpers import make_calibration_method

MARGINS_AND_TOTALS = {"margins": ["region", "female"], "totals": ["age"]}
INSTRUMENTS = MARGINS_AND_TOTALS | {"instruments": ["region", "female", "spend"]}
POISSON_DESIGN = {"kind": "poisson", "size": "size", "expected_sample": 1000}
RESPONSE = {"expression": "0.03*(age - 55) + 0.8*female - 0.9*(region == 'south')"}
ORACLE_STEP = {"kind": "nonresponse", "model": "oracle"}


@pytest.mark.parametrize("to", ["population", "sample"])
@pytest.mark.parametrize("by_cluster", [False, True])
@pytest.mark.parametrize(
    "step",
    [
        MARGINS_AND_TOTALS | {"distance": "linear"},
        INSTRUMENTS,
        INSTRUMENTS | {"distance": "logit", "bounds": [0.2, 5]},
        INSTRUMENTS | {"distance": "linear", "bounds": [0.6, 5]},
    ],
    ids=["linear", "instruments", "logit", "bounded"],
)
def test_backpropagate_matches_numerical_derivative(step, by_cluster, to):
    study = make_study(
        {"m": make_calibration_method(ORACLE_STEP, **step, by_cluster=by_cluster, to=to)},
        design=POISSON_DESIGN,
    )
    assert_linearization_matches_derivatives(study)


def test_backpropagate_matches_numerical_derivative_through_two_phases():
    linear = {"kind": "calibrate", "distance": "linear"}
    steps = [
        linear | MARGINS_AND_TOTALS,
        ORACLE_STEP | {"phase": "interview"},
        linear | {"margins": ["degree"], "totals": ["size"], "to": "sample"},
    ]
    phases = {"screener": {"reveals": ["degree"], "eligible": "age < 80"}, "interview": {}}
    response = [{"phase": "screener", "rate": 0.8}, RESPONSE | {"phase": "interview"}]
    assert_linearization_matches_derivatives(
        make_study({"m": {"steps": steps}}, phases=phases, response=response)
    )


def assert_linearization_matches_derivatives(study):
    fits = simulate_replication(study).fit_caches[False]
    steps = study.settings.methods["m"].steps
    data, psu_indices = fits.data, fits.data.sample.psu_indices

    def estimate_total(factors):
        refits = ModelFitCache(data.apply_replicate_factors(factors), fits.models, fits.stream)
        return compute_weights(steps, refits).weights @ data.outcomes[0]

    terms, _ = compute_weights(steps, fits).backpropagate(Influence(data.outcomes))
    for psu in range(8):
        perturbation = 1e-2 * (psu_indices == psu)
        derivative = (estimate_total(1 + perturbation) - estimate_total(1 - perturbation)) / 2e-2
        assert terms[0] @ (psu_indices == psu) == pytest.approx(derivative, rel=1e-3, abs=1e-4)


METHODS = {
    "raking": make_calibration_method(**MARGINS_AND_TOTALS),
    "logit": make_calibration_method(**MARGINS_AND_TOTALS, distance="logit", bounds=[0.3, 4]),
    "bounded": make_calibration_method(**MARGINS_AND_TOTALS, bounds=[0.5, 2.5]),
    "capped": make_calibration_method(**MARGINS_AND_TOTALS, cap=2.8),
    "households": make_calibration_method(**MARGINS_AND_TOTALS, by_cluster=True),
    "instruments": make_calibration_method(**INSTRUMENTS),
    "sample": make_calibration_method(**MARGINS_AND_TOTALS, to="sample"),
    "sample, all options": make_calibration_method(
        **MARGINS_AND_TOTALS, to="sample", by_cluster=True, cap=4, bounds=[0.1, 6]
    ),
    "sample, then population": make_calibration_method(
        *make_calibration_method(**MARGINS_AND_TOTALS, to="sample")["steps"], margins=["degree"]
    ),
    "after nonresponse": make_calibration_method(ORACLE_STEP, **MARGINS_AND_TOTALS, to="sample"),
}


@pytest.mark.validate
@pytest.mark.parametrize("household_count", [8000, 1000], ids=["5% sampled", "40% sampled"])
def test_standard_errors_match_empirical(household_count):
    options = {"outcomes": {"spend": {}}, "estimands": ["mean", "total"], "response": RESPONSE}
    rows = simulate_estimates(
        make_study(
            METHODS, frame=make_households(household_count), design=POISSON_DESIGN, **options
        ),
        2000,
    )
    assert rows["estimate"].notna().groupby(rows["method"]).mean().min() > 0.98
    ratios = rows.groupby(["method", "estimand"]).apply(
        lambda group: np.sqrt(np.mean(group["standard_error"] ** 2)) / group["estimate"].std()
    )
    assert ratios.between(0.95, 1.05).all(), ratios


@pytest.mark.validate
def test_standard_errors_match_empirical_with_many_weights_at_bound(monkeypatch):
    study = make_study(
        {"m": make_calibration_method(margins=["female"], totals=["age"], bounds=[0, 1.35])},
        frame=make_households(20_000),
        design={"kind": "bernoulli", "expected_sample": 4000},
        outcomes={"y": {"expression": "(age - 18)**3/5000 + spend/4"}},
        response={"expression": "0.03*(age - 55) + 0.4*female"},
    )

    def compute_standard_error_ratio():
        rows = simulate_estimates(study, 2000)
        return np.sqrt(np.mean(rows["standard_error"] ** 2)) / rows["estimate"].std()

    assert compute_standard_error_ratio() == pytest.approx(1, abs=0.05)
    monkeypatch.setattr(calibration_step, "MAX_BOUNDED_WEIGHT_FRACTION", 1)  # R's residuals
    assert compute_standard_error_ratio() < 0.5


@pytest.mark.validate
def test_outcome_as_instrument_removes_nonignorable_bias():
    methods = {
        "plain": make_calibration_method(totals=["age"]),
        "m": make_calibration_method(totals=["age"], instruments=["spend"]),
    }
    response = {"expression": "exp(-0.03*spend - 0.3)", "link": "identity"}
    rows = simulate_estimates(make_study(methods, outcomes={"spend": {}}, response=response), 1000)
    biases = (rows["estimate"] / rows["truth"] - 1).groupby(rows["method"]).mean()
    assert abs(biases["m"]) < 0.005 < 0.05 < abs(biases["plain"])


def make_schools_study(shared, settings):
    return nrsim.Study(
        population={"frame": pd.read_parquet(shared / "data/apipop.parquet"), "covariates": []},
        outcomes={"api00": {}},
        scenarios={
            "s": {
                "design": [{"kind": "srs", "unit": "dnum", "take": 60}, {"kind": "srs", "take": 5}],
                "response": {"expression": "0.006*api99 - 0.5*(stype == 'H')", "rate": 0.7},
            }
        },
        methods={"m": settings},
    )


@pytest.mark.validate
def test_california_schools_bias_and_rmse_match_r(shared):
    settings = make_calibration_method(margins=["stype"], totals=["api99"], distance="linear")
    rows = simulate_estimates(make_schools_study(shared, settings), 4000)
    errors = 100 * (rows["estimate"] / rows["truth"] - 1)
    assert errors.mean() == pytest.approx(0.1, abs=0.1)
    assert np.sqrt(np.mean(errors**2)) == pytest.approx(0.67, rel=0.1)


def test_raking_on_continuous_column_error_suggests_totals(shared):
    with pytest.raises(nrsim.InputError, match=r"'api99' is continuous.* totals = \['api99'\]"):
        simulate_estimates(make_schools_study(shared, {"rake": ["api99"]}), 1)
