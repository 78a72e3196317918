"""Weighting a nonprobability sample, against published formulas, derivatives and true values."""

import shutil
import subprocess

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import fsolve
from scipy.special import expit

import nrsim
from tests.nonprobability_survey import (
    PPS,
    SRS,
    TWO_STAGES,
    make_nonprobability_study,
    make_pseudo_weight_step,
    make_reference_calibration_step,
)
from tests.studies import (
    MODEL_KINDS,
    make_builder,
    make_households,
    simulate_estimates,
    simulate_replication,
)
from tests.survey.weighting.helpers import (
    compute_linearized_values,
    differentiate_numerically,
)

CELL_STEP = make_pseudo_weight_step("cells", covariates=["region", "female"])
PREDICTION = {"kind": "prediction", "model": "linear"}
DOUBLY_ROBUST = {"kind": "doubly_robust", "model": "linear", "covariates": ["female"]}


def simulate_both_samples(study):
    """Return one replication, with its opt-in sample and its reference sample as frames."""
    replication = simulate_replication(study)
    sample = replication.sample
    frame = make_builder(study).population.frame.take(sample.rows).assign(d=sample.weights)
    frame = frame.astype({"age": float, "female": float, "region": str})
    return replication, frame[~sample.in_reference_sample], frame[sample.in_reference_sample]


def build_design_matrix(frame):
    regions = [frame["region"] == name for name in ("south", "west")]
    return np.column_stack([np.ones(len(frame)), frame["age"] / 50, frame["female"], *regions])


def test_estimates_and_variance_match_chen_li_and_wu():
    methods = {
        "ipw": [make_pseudo_weight_step()],
        "cells": [CELL_STEP],
        "mi": {"estimator": PREDICTION},
        "dr": {"steps": [make_pseudo_weight_step()], "estimator": DOUBLY_ROBUST},
    }
    poisson = {"kind": "poisson", "size": "age", "expected_sample": 600}
    population = {"frame": make_households(4000), "covariates": ["region", "age", "female"]}
    replication, a, b = simulate_both_samples(
        make_nonprobability_study(methods, reference=poisson, population=population)
    )
    xa, xb, y, d = (
        build_design_matrix(a),
        build_design_matrix(b),
        a["spend"].to_numpy(),
        b["d"].to_numpy(),
    )
    coefficients = fsolve(lambda s: xa.sum(axis=0) - d * expit(xb @ s) @ xb, [-3, 0, 0, 0, 0])
    pa, pb = expit(xa @ coefficients), expit(xb @ coefficients)
    mean, by_sex = np.average(y, weights=1 / pa), a.groupby("female")["spend"].mean()
    cell = ["region", "female"]
    expected = {
        "ipw": mean,
        "cells": a.groupby(cell)["spend"].mean() @ b.groupby(cell)["d"].sum() / d.sum(),
        "mi": np.average(xb @ np.linalg.lstsq(xa, y)[0], weights=d),
        "dr": np.average(y - a["female"].map(by_sex), weights=1 / pa)
        + np.average(b["female"].map(by_sex), weights=d),
    }
    assert {n: r.estimates[0] for n, r in replication.results.items()} == pytest.approx(
        expected, 1e-6
    )
    residual_coefficients = np.linalg.solve(
        xb.T * (d * pb * (1 - pb)) @ xb, (1 / pa - 1) * (y - mean) @ xa
    )
    variance = (1 - pa) @ ((y - mean) / pa - xa @ residual_coefficients) ** 2
    variance += (1 - 1 / d) @ (d * pb * (xb @ residual_coefficients)) ** 2
    # nrsim adds a leverage correction to their variance.
    assert 1 < replication.results["ipw"].standard_errors[0] / (variance**0.5 / sum(1 / pa)) < 1.01


SMOOTH_METHODS = {
    "scaling": [],
    "oracle": [make_pseudo_weight_step("oracle")],
    "logistic": [make_pseudo_weight_step()],
    "unscaled and floored": [make_pseudo_weight_step(scale=False, floor=0.03)],
    "linear": [make_pseudo_weight_step("linear", scale=False)],
    "cells": [CELL_STEP],
    "calibrate": [make_reference_calibration_step()],
    "rake": [make_reference_calibration_step(totals=[])],
    "logistic, then calibrate": [
        make_pseudo_weight_step(covariates=["age"]),
        make_reference_calibration_step(totals=[]),
    ],
    "calibrate to the population": [
        make_pseudo_weight_step(covariates=["age"]),
        make_reference_calibration_step(to="population"),
    ],
    "prediction": {"estimator": PREDICTION},
    "doubly robust": {"steps": [make_pseudo_weight_step()], "estimator": DOUBLY_ROBUST},
    "doubly robust, unscaled": {
        "steps": [make_pseudo_weight_step(scale=False)],
        "estimator": DOUBLY_ROBUST,
    },
}


@pytest.mark.parametrize("name", SMOOTH_METHODS)
def test_linearized_values_match_numerical_derivatives(name):
    study = make_nonprobability_study(
        {"m": SMOOTH_METHODS[name]}, estimands=["mean", "total"], household_count=2000
    )
    result = simulate_replication(study).results["m"]
    values = compute_linearized_values(result)
    for direction in np.random.default_rng(0).normal(size=(2, values.shape[1])):
        expected = differentiate_numerically(study.settings.methods["m"], result, direction)
        assert (abs(values @ direction - expected) < 1e-4 * np.linalg.norm(values, axis=1)).all()


@pytest.mark.slow
@pytest.mark.parametrize(("size", "reference"), [(600, 600), (300, 5000), (5000, 400)])
def test_every_model_removes_most_of_the_bias(size, reference):
    population = make_households(40_000).assign(decade=lambda frame: frame["age"] // 10)
    study = make_nonprobability_study(
        {"none": [], **{kind: [make_pseudo_weight_step(kind)] for kind in MODEL_KINDS}},
        size=size,
        reference=SRS | {"expected_sample": reference},
        population={"frame": population, "covariates": ["female", "region", "decade"]},
        outcomes={"y": {"expression": "age + 10*female"}},
    )
    rows = simulate_estimates(study, 8)
    bias = (rows["estimate"] - rows["truth"]).groupby(rows["method"]).mean()
    assert (abs(bias.drop("none")) < 0.3 * bias["none"]).all(), bias


@pytest.mark.parametrize("model", ["boosting", "ridge", "tree", "chaid", "cart", "forest"])
def test_nonresponse_step_balances_a_manually_stacked_sample(model):
    population, rng = make_households(4000), np.random.default_rng(0)
    members = population.sample(800, weights=np.exp(0.03 * population["age"]), random_state=rng)
    reference_cases = population.sample(800, random_state=rng)
    stack = pd.concat([members.assign(d=1.0, r=1), reference_cases.assign(d=20_000.0, r=0)])
    study = nrsim.Study(methods={"m": {"response_model": model, "covariates": ["age", "female"]}})
    frame = nrsim.weight(study, "m", stack.reset_index(drop=True), weight="d", responded="r").frame
    after, expected = (
        np.average(frame["age"], weights=frame["final_weight"]),
        reference_cases["age"].mean(),
    )
    assert abs(after - expected) < 0.25 * (members["age"].mean() - expected)


@pytest.mark.parametrize(
    "replicates",
    [
        {"kind": "bootstrap", "count": 150},
        {"kind": "jackknife"},
        {"kind": "brr", "fay": 0.5},
        {"kind": "sdr", "count": 160},
    ],
    ids=lambda replicates: replicates["kind"],
)
@pytest.mark.slow
def test_replicate_variance_includes_both_samples(replicates):
    """The sampling fractions are large, so the finite population corrections matter."""
    methods = {
        "logistic": {"steps": [make_pseudo_weight_step()]},
        "classes": {"steps": [make_pseudo_weight_step(classes=4)]},
        "calibrate": {"steps": [make_reference_calibration_step()]},
        "prediction": {"estimator": PREDICTION},
    }
    if replicates["kind"] != "bootstrap":  # The bootstrap would refit these slow models.
        methods["boosting"] = {"steps": [make_pseudo_weight_step("boosting")]}
        methods["tree"] = {
            "steps": [make_pseudo_weight_step("tree")],
            "estimator": PREDICTION | {"model": "cart"},
        }
    methods = {name: method | {"replicates": replicates} for name, method in methods.items()}
    study = make_nonprobability_study(
        methods, size=200, household_count=400, reference=SRS | {"expected_sample": 250}
    )
    # The bootstrap's ratio has a standard deviation of up to 0.08 between samples.
    rows = simulate_estimates(study, 8 if replicates["kind"] == "bootstrap" else 1)
    sample_ratios = rows["replicate_standard_error"] / rows["standard_error"]
    ratios = sample_ratios.groupby(rows["method"], observed=True).mean(skipna=False)
    assert ratios.between(0.85, 1.2).all(), ratios


@pytest.mark.skipif(not shutil.which("Rscript"), reason="needs R, with survey")
@pytest.mark.parametrize("distance", ["raking", "linear"])
def test_reference_calibration_matches_r(distance, tmp_path):
    replication, a, b = simulate_both_samples(
        make_nonprobability_study({"m": [make_reference_calibration_step(distance=distance)]})
    )
    a.to_csv(tmp_path / "a.csv"), b.to_csv(tmp_path / "b.csv")
    script = f"""
        suppressMessages(library(survey)); a <- read.csv("a.csv"); b <- read.csv("b.csv")
        f <- ~region + female + age; a$d <- sum(b$d) / nrow(a)
        totals <- colSums(model.matrix(f, b) * b$d)
        made <- calibrate(svydesign(~1, weights = ~d, data = a), f, totals, calfun = "{distance}",
                          epsilon = 1e-11)
        cat(sprintf("%.12g", weights(made)))"""
    r_weights = subprocess.check_output(["Rscript", "-e", script], cwd=tmp_path, text=True).split()
    assert replication.results["m"].weighting.weights == pytest.approx(
        np.array(r_weights, float), 1e-6
    )


def test_category_absent_from_reference_sample_is_merged():
    steps = {
        "raked": [make_reference_calibration_step(margins=["age"], totals=[])],
        "cells": [make_pseudo_weight_step("cells")],
    }
    replication, a, b = simulate_both_samples(
        make_nonprobability_study(steps, reference=SRS | {"expected_sample": 100})
    )
    assert set(a["age"]) - set(b["age"])
    for result in replication.results.values():
        assert result.weighting.weights.min() > 0
        assert result.weighting.weights.sum() == pytest.approx(b["d"].sum())
        assert result.weighting.counts["merged_classes"] > 0


@pytest.mark.parametrize("reference", [PPS, TWO_STAGES, {"kind": "census"}])
def test_method_receives_no_propensity_and_no_reference_outcome(reference):
    replication, a, _ = simulate_both_samples(
        make_nonprobability_study({"m": [make_pseudo_weight_step()]}, reference=reference)
    )
    data = replication.fit_caches[False].data
    sample, members = data.sample, data.phases[0].responded
    assert data.outcomes[0] == pytest.approx(a["spend"].to_numpy())
    assert (sample.weights[members] == 1).all()
    assert not sample.stages[0].probabilities[sample.psu_indices[members]].any()
    assert replication.results["m"].standard_errors[0] > 0


def test_hiding_every_covariate_gives_a_uniform_adjustment():
    methods = {
        "none": [],
        "logistic": [make_pseudo_weight_step()],
        "tree": [make_pseudo_weight_step("tree")],
        "c": [make_reference_calibration_step()],
    }
    rows = simulate_estimates(
        make_nonprobability_study(methods, scenario={"hidden": ["region", "age", "female"]}), 1
    )
    assert np.ptp(rows["estimate"]) < 1e-9 > np.ptp(rows["standard_error"])


def test_check_predicts_simulated_sample_size_and_bias():
    study = make_nonprobability_study(
        {"none": []}, size=[300, 900], reference=SRS | {"expected_sample": [200]}
    )
    check_result = nrsim.check(study)
    assert check_result.scenarios["expected_sample"].tolist() == pytest.approx([300, 900])
    assert check_result.scenarios["reference_sample"].tolist() == pytest.approx([200, 200], abs=2)
    rows = simulate_estimates(study, 200, "s (expected_sample=900, reference_expected_sample=200)")
    assert rows["sample_size"].mean() == pytest.approx(900, abs=7)
    bias = (rows["estimate"] - rows["truth"]).mean()
    assert bias == pytest.approx(check_result.bias["bias"].iloc[1], abs=0.07)


def test_nonprobability_run_is_summarized_and_replayed(tmp_path):
    study = make_nonprobability_study(
        {"none": [], "cells": [CELL_STEP], "mi": {"estimator": PREDICTION}}
    )
    nrsim.run(study, out=tmp_path / "run", reps=20, workers=0)
    summary = pd.read_csv(tmp_path / "run" / "summary.csv")
    assert summary["sample_size"].between(480, 520).all()
    assert summary["response_rate"].isna().all()
    replay = nrsim.replay(tmp_path / "run", replicate=3)
    assert replay.matches
    assert "opted in" in str(replay)
    assert (replay.sample["weight_cells"] > 0).sum() == replay.sample["opted_in"].sum()


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ({"response_model": "logistic"}, {}, "response_model.*pseudo_weights"),
        ({"full_sample": True}, {}, "oracle"),
        ([make_reference_calibration_step(to="sample")], {}, 'to = "reference_sample"'),
        ([{"kind": "trim", "cap": 3}, make_pseudo_weight_step()], {}, "no weights yet"),
        ([{"kind": "plugin", "function": abs}], {}, "no weights yet"),
        (
            [make_pseudo_weight_step("u")],
            {"models": {"u": {"kind": "tree", "weighted": False}}},
            "with its weights",
        ),
        ([], {"scenario": {"response": {"rate": 0.5}}}, "all who opt in respond"),
        ([], {"reference": None}, "reference_sample: .* require each other"),
        ([], {"reference": {"kind": "opt-in", "expected_sample": 9}}, "known probabilities"),
        ([], {"phases": {"one": {}, "two": {}}}, "no phases"),
        ([], {"size": 10**6}, "not fewer than"),
        (
            [make_pseudo_weight_step()],
            {"scenarios": {"s": {"design": SRS, "response": {"rate": 0.5}}}},
            "neither",
        ),
        ([], {"scenarios": {"s": {"design": SRS}}}, "response: this key is required"),
    ],
)
def test_invalid_nonprobability_study_is_rejected(method, options, message):
    with pytest.raises(nrsim.InputError, match=message):
        make_builder(make_nonprobability_study({"m": method}, **options)).simulation  # noqa: B018
