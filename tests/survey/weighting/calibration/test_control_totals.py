"""Merging the categories of a margin that have no respondents."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from nrsim.base.settings import Grouping
from nrsim.survey.data import CategoricalAuxiliary
from nrsim.survey.partition import merge_empty_classes
from nrsim.survey.weighting.calibration.control_totals import merge_empty_categories
from tests.studies import make_households
from tests.survey.weighting.calibration.helpers import make_calibration_method, run_weighting


def make_frame():
    """Return counties nested in states and regions, with codes that do not reveal the nesting."""
    cases = make_households()
    cases["state"] = cases["region"].map({"north": 0, "south": 1, "west": 2})
    cases["state"] += 3 * (cases["household"] % 2)
    return cases.assign(county=cases["state"] + 6 * (cases["household"] % 4 // 2))


def calibrate_without_respondents(where, margins, **step):
    response = {"expression": f"0.7*(not ({where}))", "link": "identity"}
    design = {"kind": "bernoulli", "expected_sample": 1500}
    options = {"frame": make_frame(), "response": response, "design": design}
    return run_weighting(make_calibration_method(margins=margins, **step), **options)


def compute_count_errors(cases, by):
    """Return the nonzero differences between weighted and population counts, grouped `by`."""
    errors = cases.groupby(by)["final"].sum() - make_frame().groupby(by).size()
    return errors[errors.abs() > 1e-5].round().to_dict()


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.tuples(st.booleans(), st.integers(0, 3)), min_size=1, max_size=12))
def test_merge_empty_categories_matches_weighting_classes_for_one_margin(classes):
    occupied = np.array([item[0] for item in classes])
    distances = np.array([item[1] for item in classes[1:]], float)
    assume(occupied.any())
    [merged] = merge_empty_categories(
        {Grouping(): CategoricalAuxiliary(None, None, distances, [])}, [occupied], [~occupied]
    )
    assert merged.tolist() == merge_empty_classes(occupied, distances).tolist()


def test_raking_merges_category_without_respondents():
    response = {"expression": "0.7*(age < 80)", "link": "identity"}
    cases, weighting = run_weighting(
        {"rake": ["ages"]}, derive={"ages": "band(age, 60, 80)"}, response=response
    )
    ages = make_households()["age"]
    assert weighting.counts["merged_classes"] == 1
    assert weighting.weight_fractions["merged"] == pytest.approx((ages >= 80).mean())
    assert cases.query("age >= 60")["final"].sum() == pytest.approx((ages >= 60).sum())


@pytest.mark.parametrize("distance", ["raking", "linear"])
@pytest.mark.parametrize("coarse", ["region", ["region", "degree"]], ids=["nested", "overlapping"])
def test_empty_cell_merges_within_its_region(coarse, distance):
    margins = [["female", "region"], coarse]
    cases, _ = calibrate_without_respondents(
        "female and region == 'west'", margins, distance=distance
    )
    moved_count = len(make_frame().query("female == 1 and region == 'west'"))
    assert compute_count_errors(cases, coarse) == {}
    assert compute_count_errors(cases, ["female", "region"]) == {
        (1, "west"): -moved_count,
        (0, "west"): moved_count,
    }


@pytest.mark.parametrize(
    ("where", "merges"),
    [
        ("county == 1", {1: 7}),
        ("state == 1", {1: 4, 7: 10}),
        ("region == 'west'", {2: 4, 5: 10, 8: 10, 11: 10}),
    ],
)
def test_empty_county_merges_consistently_with_state_and_region(where, merges):
    cases, _ = calibrate_without_respondents(where, ["county", "region", "state"])
    counties, expected = make_frame()["county"].value_counts(), pd.Series(0, range(12))
    for county, receiving in merges.items():
        expected[[county, receiving]] += [-counties[county], counties[county]]
    assert compute_count_errors(cases, "county") == expected[expected != 0].to_dict()


def test_empty_state_merges_within_region_despite_missing_state_category():
    suppressed = make_frame().assign(
        state=lambda rows: rows["state"].mask(rows["household"] % 10 == 0)
    )
    response = {"expression": "0.7*where(missing(state), 1, state != 1)", "link": "identity"}
    cases, _ = run_weighting({"rake": ["region", "state"]}, frame=suppressed, response=response)
    receiving = cases.query("state == 4")["final"].sum()
    assert receiving == pytest.approx(suppressed["state"].isin([1, 4]).sum())


def test_empty_region_merges_consistently_in_overlapping_margins():
    margins = [["female", "region"], ["region", "degree"]]
    cases, weighting = calibrate_without_respondents("region == 'south'", margins)
    moved_count = (make_frame()["region"] == "south").sum()
    assert compute_count_errors(cases, "region") == {"south": -moved_count, "west": moved_count}
    assert weighting.counts["merged_classes"] == 4


def test_crossed_margin_is_dropped_when_any_merge_contradicts_others():
    where = "female and region == 'west'"
    cases, weighting = calibrate_without_respondents(
        where, ["female", "region", ["female", "region"]]
    )
    plain, _ = calibrate_without_respondents(where, ["female", "region"])
    np.testing.assert_allclose(cases["final"], plain["final"], rtol=1e-8)
    assert (weighting.counts["merged_classes"], weighting.weight_fractions["merged"]) == (6, 1)


def test_unsampled_category_is_not_merged_when_calibrating_to_sample():
    rare = make_households().assign(
        kind=lambda rows: np.where(rows.index < 10, rows.index, 10 + rows["female"])
    )
    cases, weighting = run_weighting(
        make_calibration_method(margins=["kind"], to="sample"), frame=rare
    )
    assert cases["kind"].nunique() == 2
    assert (weighting.counts["merged_classes"], weighting.weight_fractions["merged"]) == (0, 0)
    totals = cases.groupby("kind")[["base", "final"]].sum()
    np.testing.assert_allclose(totals["final"], totals["base"])
