"""Warnings that merging, the propensity floor or trimming affects much of the weight."""

import re

import pytest

import nrsim
from tests.results.synthetic_runs import make_run, normalize_whitespace
from tests.studies import make_households, make_study, simulate_estimates, simulate_replication

METHODS = {
    "mild": {"response_model": "logistic", "trim": 30},
    "trimmed": {"response_model": "logistic", "trim": 1.8},
    "floored": {"response_model": "logistic", "floor": 0.7},
    "merged": {"response_model": "cells", "covariates": ["region"], "min_respondents": 90},
}
AGE_DEPENDENT_RESPONSE = {"expression": "0.08*(age - 45)"}


def find_warnings(text):
    """Return the method's name and the verb of each warning in `text`."""
    return re.findall(r"Warning: “(\w+)” (\w+)", normalize_whitespace(text))


@pytest.mark.usefixtures("cached_figures")
def test_every_run_output_warns_above_threshold(tmp_path):
    columns = {"trimmed_share": [[0.04, 0.02], [0.04, 0.12]], "merged_share": 0.0}
    run = make_run(tmp_path, [[9.0, 9.5], [12.0, 11.0]], columns=columns)
    assert "“b” moves 7% of the weight by trimming, on average in “S”." in run.table(brief=True)
    page = run.save_report().read_text("utf-8")
    for text in (run.table(), run.table("markdown"), run._repr_html_(), page):
        assert find_warnings(text) == [("b", "moves")]
    assert ("b", "moves") in find_warnings(run.table("latex"))
    assert "Trimmed share" in page
    assert "Merged share" not in page


def test_trimmed_share_equals_redistributed_fraction_of_weight():
    methods = {"trimmed": METHODS["trimmed"], "untrimmed": {"response_model": "logistic"}}
    study = make_study(methods, response=AGE_DEPENDENT_RESPONSE)
    results = simulate_replication(study).results.values()
    trimmed_weights, untrimmed_weights = (result.weighting.weights for result in results)
    expected = (untrimmed_weights - trimmed_weights).clip(min=0).sum() / untrimmed_weights.sum()
    assert simulate_estimates(study, 1)["trimmed_share"].tolist() == pytest.approx([expected, 0])


def test_check_and_weight_warn_above_threshold():
    expected = [("trimmed", "moves"), ("floored", "loses"), ("merged", "merges")]
    study = make_study(METHODS, response=AGE_DEPENDENT_RESPONSE)
    assert find_warnings(str(nrsim.check(study))) == expected
    replication = simulate_replication(study)
    sample = make_households().iloc[replication.sample.rows]
    sample = sample.assign(d=replication.sample.weights, r=replication.is_respondent)
    results = (nrsim.weight(study, name, sample, weight="d", responded="r") for name in METHODS)
    assert find_warnings(" ".join(map(str, results))) == expected
