"""Quantiles, ratios, slopes and estimators, against R's survey package and direct formulas."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import nrsim
from tests.studies import (
    make_builder,
    make_households,
    make_study,
    simulate_estimates,
    simulate_replication,
)

TEST_DIRECTORY = Path(__file__).parent
R_STATISTICS = {  # see r_statistics/make.R
    "median": "median(y)",
    "low among the old": "quantile(y, 0.25, where=old)",
    "ratio": "total(y) / total(measure)",
    "gap": "mean(y, where=old) - mean(y, where=not old)",
    "slope": "slope(y, measure, old)",
    "curved": "log(total(y)) * sqrt(total(measure))",
}


@pytest.mark.parametrize("method", ["plain", "raked"])
def test_estimates_and_standard_errors_match_r(method):
    totals = {"variable": [*["female"] * 2, *["old"] * 2], "level": [0, 1] * 2}
    study = nrsim.Study(
        sample={
            "weight": "own_weight",
            "responded": "1",
            "strata": "region",
            "cluster": "household",
        },
        statistics=R_STATISTICS,
        domains=["female"],
        methods={"plain": {}, "raked": {"rake": ["female", "old"]}},
    )
    totals = (
        pd.DataFrame(totals | {"total": [2400, 2600, 2900, 2100]}) if method == "raked" else None
    )
    actual = nrsim.weight(
        study, method, TEST_DIRECTORY / "r_survey/population.csv", totals=totals
    ).estimates
    expected = pd.read_csv(TEST_DIRECTORY / "r_statistics/values.csv").query("method == @method")
    merged = actual.merge(expected, on=["outcome", "domain"])
    assert len(merged) == 18
    np.testing.assert_allclose(merged["estimate_x"], merged["estimate_y"], rtol=1e-6)
    np.testing.assert_allclose(merged["standard_error_x"], merged["standard_error_y"], rtol=1e-6)


@pytest.mark.parametrize("seed", range(5))
def test_true_quantiles_match_numpy(seed):
    rng = np.random.default_rng(seed)
    frame = make_households(40, seed).assign(spend=lambda rows: rows["spend"].round(-(seed % 2)))
    level = rng.choice([0.1, 0.25, 0.5, 0.75, 0.9])
    options = {"statistics": {"q": f"quantile(spend, {level})"}, "domains": ["region"]}
    study = make_study(
        frame=frame, design={"kind": "census", "weight": "age"}, outcomes={}, **options
    )
    expected = [
        np.quantile(domain["spend"], level, method="inverted_cdf", weights=domain["age"])
        for domain in [frame, *(domain for _, domain in frame.groupby("region"))]
    ]
    assert simulate_estimates(study, 1)["truth"].tolist() == expected


def test_statistic_is_omitted_in_domains_where_undefined():
    gap = {"gap": "mean(spend, where=female) - mean(spend, where=not female)"}
    rows = simulate_estimates(
        make_study(outcomes={}, statistics=gap, domains=["female", "region"]), 1
    )
    assert rows["domain"].tolist() == ["all", "region=north", "region=south", "region=west"]
    assert set(rows["estimand"]) == {"statistic"}
    means = make_households().groupby("female")["spend"].mean()
    assert rows["truth"][0] == pytest.approx(means[1] - means[0])


def simulate_sample(methods, **options):
    """Return the sampled rows, with base weights `d` and response `r`, and the results."""
    replication = simulate_replication(make_study(methods, outcomes={"spend": {}}, **options))
    cases = (
        make_households()
        .iloc[replication.sample.rows]
        .assign(d=replication.sample.weights, r=replication.is_respondent)
    )
    return cases, replication.results


def predict_least_squares(cases, y, columns):
    """Predict `y` for all `cases`, by least squares on the respondents."""
    x = np.column_stack([np.ones(len(cases)), cases[columns]])
    return x @ np.linalg.lstsq(x[cases["r"]], y[cases["r"]])[0]


def test_estimators_match_formulas_with_separate_outcome_model():
    model = {"model": "linear", "covariates": ["age"]}
    nonresponse_step = {
        "kind": "nonresponse",
        "model": "logistic",
        "covariates": ["income", "female"],
    }
    cases, results = simulate_sample(
        {
            "normalized": {"steps": [nonresponse_step]},
            "unnormalized": {"steps": [nonresponse_step | {"scale": False}]},
            "prediction": {"estimator": {"kind": "prediction"} | model},
            "robust": {"steps": [nonresponse_step], "estimator": {"kind": "doubly_robust"} | model},
            "augmented": {
                "steps": [nonresponse_step | {"scale": False}],
                "estimator": {"kind": "doubly_robust"} | model,
            },
        }
    )
    predicted = predict_least_squares(cases, cases["spend"], ["age"])
    w = results["unnormalized"].weighting.weights
    y, residuals = cases["spend"][cases["r"]], (cases["spend"] - predicted)[cases["r"]]
    expected = {
        "normalized": w @ y / w.sum(),
        "unnormalized": w @ y / cases["d"].sum(),
        "prediction": predicted.mean(),
        "robust": predicted.mean() + w @ residuals / w.sum(),
        "augmented": predicted.mean() + w @ residuals / cases["d"].sum(),
    }
    assert {name: result.estimates[0] for name, result in results.items()} == pytest.approx(
        expected, rel=1e-8
    )
    assert expected["normalized"] != pytest.approx(expected["unnormalized"], rel=1e-6)


def test_predicted_median_inverts_predicted_cdf():
    estimator = {"kind": "prediction", "model": "cells", "covariates": ["female"]}
    cases, results = simulate_sample({"m": {"estimator": estimator}}, estimands=["median"])
    respondents = cases.query("r")
    weights = respondents["female"].map(
        cases["female"].value_counts() / respondents["female"].value_counts()
    )
    expected = np.quantile(respondents["spend"], 0.5, method="inverted_cdf", weights=weights)
    assert results["m"].estimates[0] == expected


def test_statistic_ignores_unobserved_values_of_nonrespondents():
    methods = {"m": {"estimator": {"kind": "doubly_robust", "model": "linear"}}}
    options = {"outcomes": {}, "statistics": {"s": "slope(spend, degree, age, where=size > 1)"}}
    replication, frame = simulate_replication(make_study(methods, **options)), make_households()
    unobserved_rows = frame.index.difference(replication.sample.rows[replication.is_respondent])
    frame.loc[unobserved_rows, ["spend", "degree", "size"]] = 7
    repeated = simulate_replication(make_study(methods, frame=frame, **options))
    assert repeated.results["m"].estimates == replication.results["m"].estimates


def test_default_covariates_exclude_measured_variables():
    statistics = {"s": "slope(spend, age) / total(income, where=not missing(income))"}
    study = make_study(statistics=statistics, population={"covariates": None})
    assert make_builder(study).settings.population.covariates == [
        "size",
        "region",
        "age",
        "female",
        "degree",
    ]


def test_jackknife_matches_linearization_for_quantiles_and_fixed_models():
    jackknife = {"replicates": {"kind": "jackknife"}}
    methods = {
        "weighted": jackknife,
        "by cells": jackknife
        | {"estimator": {"kind": "prediction", "model": "cells", "covariates": ["region"]}},
        "by tree": jackknife
        | {"estimator": {"kind": "prediction", "model": "tree", "covariates": ["age"]}},
    }
    design = {"kind": "srs", "expected_sample": 300}
    rows = simulate_estimates(
        make_study(methods, design=design, outcomes={"spend": {}}, estimands=["mean", "median"]), 1
    )
    np.testing.assert_allclose(rows["replicate_standard_error"], rows["standard_error"], rtol=0.05)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("spend", r"use a statistic, such as mean\(spend\)"),
        ("2 + 2", "the expression has no statistic"),
        ("avg(spend)", "unknown function 'avg'"),
        ("mean(spend - mean(spend))", r"mean\(\) cannot be inside another"),
        ("quantile(spend, 90)", "a share between 0 and 1"),
        ("quantile(spend, age)", "a share between 0 and 1"),
        ("slope(spend)", "from 1 to 20 regressors"),
        ("mean(spend, by=female)", "one named argument, as in where=female"),
        ("mean(spend) > 3", "can be combined only by"),
        ("mean(spnd)", "unknown column 'spnd'; did you mean 'spend'"),
        ("mean(income)", "column 'income' is missing in data rows"),
        ("slope(spend, region)", "region holds text"),
        ("slope(spend, age, 2 * age)", "this is undefined"),
        ("mean(spend, where=age > 200)", "this is undefined"),
    ],
)
def test_invalid_statistic_error_names_problem(text, message):
    with pytest.raises(nrsim.InputError, match=f"statistics.s: .*{message}"):
        make_builder(make_study(statistics={"s": text}))


PREDICTION = {"m": {"estimator": {"kind": "prediction", "model": "linear", "covariates": ["age"]}}}


def test_domain_derived_from_outcome_is_unknown_for_nonrespondents():
    options = {
        "outcomes": {},
        "statistics": {"people": "total(1)", "s": "mean(spend)"},
        "derive": {"rich": "spend > 25"},
        "domains": ["rich"],
    }
    replication, frame = simulate_replication(make_study(PREDICTION, **options)), make_households()
    frame.loc[
        frame.index.difference(replication.sample.rows[replication.is_respondent]), "spend"
    ] = 7
    repeated = simulate_replication(make_study(PREDICTION, frame=frame, **options))
    np.testing.assert_array_equal(
        repeated.results["m"].estimates, replication.results["m"].estimates
    )


def test_statistics_with_similar_expressions_do_not_share_fits():
    def estimate_last_statistic(statistics):
        study = make_study(PREDICTION, outcomes={}, statistics=statistics)
        return simulate_replication(study).results["m"].estimates[-1]

    target = {"own": "mean(spend + size * degree)"}
    assert estimate_last_statistic(
        {"other": "slope(degree, spend + size)"} | target
    ) == estimate_last_statistic(target)


def test_expression_is_distinct_from_column_of_same_name():
    frame = make_households().assign(**{"spend - age": 1.0, "spend + age": 2.0})
    statistics = {"a": "mean(spend + age)", "b": "mean(spend - age) - mean(`spend - age`)"}
    rows = simulate_estimates(
        make_study(frame=frame, outcomes={"spend + age": {}}, statistics=statistics), 1
    )
    spend, age = frame["spend"].mean(), frame["age"].mean()
    assert rows["truth"].tolist() == pytest.approx([2, spend + age, spend - age - 1])


def test_variable_missing_outside_condition_is_modeled_within_it():
    frame = make_households().assign(spend=lambda rows: rows["spend"].where(rows["female"] == 1))
    jackknife = {"replicates": {"kind": "jackknife"}}
    tree = {"estimator": PREDICTION["m"]["estimator"] | {"model": "tree"}}
    study = make_study(
        {"m": PREDICTION["m"] | jackknife, "tree": tree | jackknife},
        frame=frame,
        design={"kind": "srs", "expected_sample": 300},
        outcomes={},
        statistics={"s": "mean(spend, where=female)"},
    )
    replication = simulate_replication(study)
    women = (
        frame.iloc[replication.sample.rows].assign(r=replication.is_respondent).query("female == 1")
    )
    expected = predict_least_squares(women, women["spend"], ["age"]).mean()
    assert replication.results["m"].estimates[0] == pytest.approx(expected)
    for result in replication.results.values():
        assert result.replicate_standard_errors == pytest.approx(result.standard_errors, rel=0.05)
