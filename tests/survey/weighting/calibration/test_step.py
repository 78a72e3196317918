"""The `calibrate` step in a study."""

import numpy as np
import pandas as pd
import pytest

import nrsim
from nrsim.base.errors import MethodError
from nrsim.results.summary import MAX_ERROR_MESSAGES
from nrsim.survey.weighting.calibration.step import CalibrationStep
from tests.studies import make_builder, make_households, make_study, simulate_estimates
from tests.survey.weighting.calibration.helpers import make_calibration_method, run_weighting


def test_raking_meets_crossed_banded_and_respondent_only_margins():
    cases, _ = run_weighting(
        {"rake": ["region", ["female", "ages"], "degree"]},
        derive={"ages": "band(age, 30, 60)"},
        population={"respondent_only": ["degree"]},
    )

    def compute_margins(frame, weights):
        ages = pd.cut(frame["age"], [0, 30, 60, 200], right=False)
        keys = [frame["region"], [frame["female"], ages], frame["degree"]]
        return np.concatenate([weights.groupby(key).sum() for key in keys])

    population = make_households()
    ones = pd.Series(1.0, population.index)
    np.testing.assert_allclose(
        compute_margins(cases, cases["final"]), compute_margins(population, ones), rtol=1e-8
    )


def test_conflicting_margins_error_names_margin():
    response = {"expression": "0.7*(female == (age > 70))", "link": "identity"}
    with pytest.raises(MethodError, match=r"misses the margin (female|old) by over [125]0+%"):
        run_weighting({"rake": ["female", "old"]}, derive={"old": "age > 70"}, response=response)


@pytest.mark.parametrize("to", ["population", "sample"])
def test_totals_without_margins_also_meet_population_size(to):
    cases, _ = run_weighting(make_calibration_method(totals=["age"], to=to))
    source = cases if to == "sample" else make_households().assign(base=1.0)
    assert cases["final"].sum() == pytest.approx(source["base"].sum())
    assert cases["final"] @ cases["age"] == pytest.approx(source["base"] @ source["age"])


def test_calibrating_one_margin_to_sample_equals_cell_weighting():
    options = {"outcomes": {"spend": {}}, "estimands": ["mean", "total"]}
    cells = {"response_model": "cells", "covariates": ["region"]}
    methods = {"cells": cells, "m": make_calibration_method(margins=["region"], to="sample")}
    rows = simulate_estimates(make_study(methods, **options), 3).groupby("method")
    actual, expected = rows.get_group("m"), rows.get_group("cells")
    np.testing.assert_allclose(actual["estimate"], expected["estimate"], rtol=1e-10)
    # Cells also allow for the degrees of freedom that they use.
    np.testing.assert_allclose(actual["standard_error"], expected["standard_error"], rtol=0.01)


def test_estimates_do_not_depend_on_other_methods():
    method = make_calibration_method(
        margins=["region"], totals=["size"], instruments=["region", "size"], to="sample"
    )
    other_methods = {
        "a": {"rake": ["size", "region"]},
        "b": make_calibration_method(totals=["size"]),
    }
    alone, together = (
        simulate_estimates(make_study(methods | {"m": method}), 2).query("method == 'm'")
        for methods in ({}, other_methods)
    )
    assert alone["estimate"].notna().all()
    assert alone["estimate"].tolist() == together["estimate"].tolist()


def test_inactive_limits_do_not_change_results():
    step = {"margins": ["region"], "totals": ["age"]}
    methods = {
        "plain": make_calibration_method(**step),
        "limited": make_calibration_method(**step, cap=20, bounds=[0.01, 20]),
    }
    plain, limited = simulate_estimates(make_study(methods), 1)[
        ["estimate", "standard_error"]
    ].to_numpy()
    np.testing.assert_allclose(limited, plain, rtol=1e-9)


def test_similar_failures_share_few_messages():
    step = make_calibration_method(margins=["region"], totals=["age"], bounds=[0.7, 1.3])
    errors = simulate_estimates(make_study({"m": step}), 40)["error"].dropna()
    assert errors.str.contains("tightest round bounds").sum() == len(errors) > 20
    assert errors.value_counts(normalize=True).head(MAX_ERROR_MESSAGES).sum() > 0.75


def test_instruments_may_be_crossed_and_respondent_only():
    crossed = ["region", "female"]
    step = make_calibration_method(
        margins=[crossed], totals=["age"], instruments=[crossed, "spend"]
    )
    cases, _ = run_weighting(step, population={"respondent_only": ["spend"]})
    assert cases["final"] @ cases["age"] == pytest.approx(make_households()["age"].sum())
    cell = cases.query("final > 0 and region == 'north' and female == 1")
    assert abs(np.corrcoef(np.log(cell["final"]), cell["spend"])[0, 1]) == pytest.approx(1)


def test_outcome_derived_from_hidden_column_remains_instrument():
    step = make_calibration_method(totals=["age"], instruments=["y"])
    options = {"outcomes": {"y": {"expression": "age + 9*female"}}}
    hidden, _ = run_weighting(step, scenario={"hidden": ["female"]}, **options)
    np.testing.assert_array_equal(hidden["final"], run_weighting(step, **options)[0]["final"])


@pytest.mark.parametrize(
    ("hidden", "remaining"),
    [
        ("region", {"totals": ["age"], "instruments": ["spend"]}),
        ("age", {"margins": ["region"]}),
        ("spend", {"margins": ["region"], "totals": ["age"]}),
        ("age region", None),
    ],
)
def test_drop_columns_keeps_valid_remainder(hidden, remaining):
    step = CalibrationStep(margins=["region"], totals=["age"], instruments=["region", "spend"])
    assert step.drop_columns(hidden.split()) == (remaining and CalibrationStep(**remaining))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rake": ["spend"]}, r"m.rake: 'spend' is continuous, .* totals = \['spend'\]"),
        (make_calibration_method(), "nothing to calibrate to"),
        (make_calibration_method(totals=["age", "age"]), "'age' is listed twice"),
        (
            make_calibration_method(totals=["region"]),
            "totals: 'region' is categorical.*under margins",
        ),
        (
            make_calibration_method(totals=["income"]),
            "totals: column 'income' is missing in data rows",
        ),
        (make_calibration_method(totals=["smokes"]), "leaks the outcome"),
        (make_calibration_method(totals=["age"], distance="logit"), "needs bounds"),
        (make_calibration_method(totals=["age"], bounds=[2, 50]), "bounds: .* either side of 1"),
        (make_calibration_method(totals=["age"], bounds=[2]), "bounds: .* either side of 1"),
        (make_calibration_method(totals=["age"], bounds=[-1, 2]), "no factor below 0"),
        (make_calibration_method(totals=["age"], instruments=["spnd"]), "did you mean 'spend'"),
        (
            make_calibration_method(margins=["region"], totals=["age"], instruments=["spend"]),
            "instruments: the instruments have rank 1, but the margins and totals 3",
        ),
    ],
)
def test_invalid_settings_are_rejected_before_sampling(settings, message):
    with pytest.raises(nrsim.InputError, match=message):
        _ = make_builder(make_study({"m": settings})).simulation
