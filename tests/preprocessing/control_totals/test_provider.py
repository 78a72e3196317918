"""Calibration of a real sample: the long layout, continuous totals and households."""

import numpy as np
import pandas as pd
import pytest

import nrsim
from tests.studies import make_households, make_study, simulate_replication
from tests.survey.weighting.calibration.helpers import make_calibration_method

METHODS = {
    "both": make_calibration_method(
        margins=["region", ["female", "ages"]], totals=["age"], cap=2.5
    ),
    "amount": make_calibration_method(totals=["age"], distance="linear"),
    "homes": make_calibration_method(margins=["region"], totals=["age"], by_cluster=True),
    "instrument": make_calibration_method(totals=["age"], instruments=["spend"]),
    "sample": make_calibration_method(margins=["region"], totals=["age"], to="sample"),
    "twice": make_calibration_method(
        *make_calibration_method(margins=["size"], to="sample")["steps"], margins=["region"]
    ),
    "nested": make_calibration_method(margins=["region", ["female", "region"]]),
}
STUDY_OPTIONS = {"derive": {"ages": "band(age, 40)"}, "outcomes": {"spend": {}}}


@pytest.fixture(scope="module")
def replication():
    return simulate_replication(make_study(METHODS, **STUDY_OPTIONS))


@pytest.fixture
def sample(replication):
    cases = make_households().iloc[replication.sample.rows]
    spend = cases["spend"].where(replication.is_respondent)
    return cases.assign(
        spend=spend, base=replication.sample.weights, responded=replication.is_respondent
    )


@pytest.fixture
def totals():
    """The population's control totals, in the long layout."""
    frame = make_households().assign(ages=lambda frame: np.where(frame["age"] < 40, "<40", "40+"))
    rows = [
        (" by ".join(margin), " by ".join(map(str, levels)), len(cases))
        for margin in (["region"], ["ages", "female"], ["female", "region"])
        for levels, cases in frame.groupby(margin)
    ]
    rows += [("age", None, frame["age"].sum()), ("(all)", None, len(frame))]
    return pd.DataFrame(rows, columns=["variable", "level", "total"])


def run_weight(name, sample, totals, **options):
    study = make_study(METHODS, **STUDY_OPTIONS)
    design_options = {"weight": "base", "responded": "responded"}
    return nrsim.weight(study, name, sample, totals=totals, **design_options, **options).frame


@pytest.mark.parametrize("name", METHODS)
def test_weight_calibration_matches_simulation(name, replication, sample, totals, tmp_path):
    totals.to_csv(file := tmp_path / "totals.csv", index=False)
    final_weights = run_weight(name, sample, None if name == "sample" else file)["final_weight"]
    np.testing.assert_allclose(
        final_weights[replication.is_respondent], replication.results[name].weighting.weights
    )


def test_by_cluster_replicates_have_equal_household_weights_and_meet_totals(sample, totals):
    frame = run_weight("homes", sample, totals, bootstrap=2, strata="region").query("responded")
    assert (frame.groupby("household")["replicate_weight_2"].nunique() == 1).all()
    assert frame["replicate_weight_2"] @ frame["age"] == pytest.approx(
        make_households()["age"].sum()
    )


def test_by_cluster_accepts_household_ids_reused_across_psus(sample, totals):
    renumbered = sample.assign(area=sample["household"] // 50, household=sample["household"] % 50)
    actual = run_weight("homes", renumbered, totals, cluster="area")["final_weight"]
    np.testing.assert_allclose(actual, run_weight("homes", sample, totals)["final_weight"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda frame: frame.drop(columns="household"),
            "column 'household', which is not in this file",
        ),
        (
            lambda frame: frame.assign(household=frame["household"].shift()),
            "which is missing in data row 1",
        ),
    ],
)
def test_by_cluster_rejects_missing_household_ids(sample, totals, change, message):
    with pytest.raises(nrsim.InputError, match=f"by_cluster needs .*{message}"):
        run_weight("homes", change(sample), totals, cluster="region")


def test_nested_margins_empty_cell_keeps_region_totals(sample, totals):
    subsample = sample.query("not (female == 1 and region == 'west')").iloc[::3]
    by_region = run_weight("nested", subsample, totals).groupby("region")["final_weight"].sum()
    np.testing.assert_allclose(by_region, make_households().groupby("region").size())


def test_nested_margins_rounding_difference_is_reconciled(sample, totals):
    rounded = totals["total"] * 1000 + (totals["level"] == "1 by west") * 100
    by_region = run_weight("nested", sample, totals.assign(total=rounded)).groupby("region")
    np.testing.assert_allclose(by_region["final_weight"].sum(), 1000 * totals["total"][:3])


def test_population_size_row_after_long_margin_is_not_dropped_as_footer(sample, tmp_path):
    rows = [f"size,{size},{1000 * size}" for size in range(1, 10)]
    text = "\n".join(["variable,level,total", "gain,,0", *rows, "(all),,45000"])
    (file := tmp_path / "totals.csv").write_text(text)
    study = make_study({"m": make_calibration_method(totals=["gain"])}, derive={"gain": "age - 50"})
    result = nrsim.weight(study, "m", sample, weight="base", responded="responded", totals=file)
    assert result.frame["final_weight"].sum() == pytest.approx(45_000)


def replace_total(name, total):
    """Return a function that sets the total of the rows that contain `name`."""
    return lambda table: table.assign(total=table["total"].mask((table == name).any(axis=1), total))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        (
            "amount",
            lambda table: table.iloc[:-1],
            r"size: it is required .*; add the row \(all\),,",
        ),
        ("amount", lambda table: table.replace("age", "aeg"), "total of age: .*did you mean 'aeg'"),
        (
            "amount",
            lambda table: pd.concat([table, table.iloc[[-2]]]),
            "total of age: it has two rows",
        ),
        ("amount", replace_total("age", np.nan), "its total is blank, not a number"),
        ("amount", replace_total("age", 53.5), "below every respondent's value"),
        ("amount", replace_total("(all)", 0), "size: .* not a number above 0"),
        ("amount", lambda table: table.drop(columns="level"), "unknown column 'level'"),
        (
            "amount",
            lambda table: table.iloc[-1:, 1:].set_axis(["region", "total"], axis=1),
            "needs a file with the columns variable, level",
        ),
        (
            "both",
            replace_total("(all)", 9000),
            r"\(all\) and region: .* same sum, .* 9,000 and 5,105",
        ),
        (
            "both",
            lambda table: table.replace("region", "regoin", regex=True),
            "did you mean 'regoin'",
        ),
        (
            "both",
            lambda table: table.replace("<40 by 0", "<40"),
            "'<40' needs a value for each of ages by",
        ),
        (
            "nested",
            lambda table: table.replace({"north": "west", "west": "north"}),
            "margins region and female by region: they give region=north the totals",
        ),
        ("sample", lambda table: table, "omit this option"),
    ],
)
def test_long_layout_rejects_invalid_totals(sample, totals, name, change, message):
    with pytest.raises(nrsim.InputError, match=message):
        run_weight(name, sample, change(totals))
