"""Weighting over several phases: fielded cases, eligibility, and what each step can observe."""

import numpy as np
import pandas as pd
import pytest
import tomlkit
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import nrsim
from tests.multistage_survey import (
    INTERVIEW_STEP,
    PHASES,
    RESPONSE_MECHANISMS,
    SCREENER_STEP,
    STAGES,
    make_multistage_population,
    make_multistage_study,
)
from tests.studies import invoke_cli, make_builder, simulate_estimates, simulate_replication

CELL_STEPS = [
    SCREENER_STEP | {"model": "cells", "covariates": ["urban"]},
    INTERVIEW_STEP | {"model": "cells", "covariates": ["female"]},
]


def test_two_phase_cell_weights_match_pandas():
    replication = simulate_replication(make_multistage_study({"m": {"steps": CELL_STEPS}}))
    screener, interview = replication.fit_caches[False].data.phases
    rows = (
        make_multistage_population()
        .iloc[replication.sample.rows]
        .assign(w=replication.sample.weights, r=screener.responded)
    )

    def adjust_within_cells(rows, by):
        sums = rows.assign(wr=rows["w"] * rows["r"]).groupby(by)[["w", "wr"]].transform("sum")
        return rows.assign(w=rows["w"] * sums["w"] / sums["wr"])[rows["r"]]

    assert (rows.groupby("household")["r"].nunique() == 1).all()
    rows = adjust_within_cells(rows, "urban").query("occupied == 1").assign(r=interview.responded)
    np.testing.assert_allclose(
        replication.results["m"].weighting.weights, adjust_within_cells(rows, "female")["w"]
    )


def test_true_values_margins_and_domains_exclude_ineligible_units():
    raked = {"rake": ["female"]}
    study = make_multistage_study(
        {"raked": raked, "full": {"full_sample": True}},
        estimands=["mean", "total"],
        domains=["female"],
    )
    rows, eligible = (
        simulate_estimates(study, 300),
        make_multistage_population().query("occupied == 1"),
    )
    truths = rows.groupby(["estimand", "domain"])["truth"].first()
    assert truths["total"].to_dict() == pytest.approx(
        {"all": eligible["spend"].sum()}
        | {f"female={f:.0f}": group.sum() for f, group in eligible.groupby("female")["spend"]}
    )
    assert simulate_replication(study).results["raked"].weighting.weights.sum() == pytest.approx(
        len(eligible)
    )
    errors = (rows["estimate"] - rows["truth"])[rows["method"] == "full"].groupby(
        [rows["estimand"], rows["domain"]]
    )
    assert (errors.mean().abs() < 3.5 * errors.sem()).all()


def test_each_phase_has_its_response_rate_among_eligible_units():
    screener, interview = (
        make_builder(make_multistage_study({"m": {}})).simulation.scenarios["s"].responses
    )
    assert screener.propensities.mean() == pytest.approx(0.7)
    assert interview.propensities[
        make_multistage_population()["occupied"] == 1
    ].mean() == pytest.approx(0.7)


@pytest.mark.slow
def test_correct_models_remove_the_bias_of_both_phases():
    oracles = [SCREENER_STEP | {"model": "oracle"}, INTERVIEW_STEP | {"model": "oracle"}]
    methods = {
        "none": {},
        "first": {"steps": [SCREENER_STEP]},
        "both": {"steps": [SCREENER_STEP, INTERVIEW_STEP]},
    }
    rows = simulate_estimates(make_multistage_study(methods | {"oracle": {"steps": oracles}}), 400)
    errors = (rows["estimate"] - rows["truth"]).groupby(rows["method"])
    z = (errors.mean() / errors.sem()).abs()
    assert z[["none", "first"]].min() > 10
    assert z[["both", "oracle"]].max() < 3


def weight_by_all_columns(sample, weights):
    numbers = sample.select_dtypes("number").fillna(0).to_numpy()
    return weights * (2 + np.sin(numbers.sum(axis=1) + numbers.sum()))


PLUGIN_STEP = {"kind": "plugin", "function": weight_by_all_columns}
SCREENER_OPTIONS = [
    [],
    [SCREENER_STEP],
    [SCREENER_STEP | {"model": "tree", "outcome_model": "linear", "min_respondents": 20}],
    [PLUGIN_STEP, PLUGIN_STEP | {"phase": "screener"}],
]
INTERMEDIATE_OPTIONS = [
    [],
    [PLUGIN_STEP],
    [{"kind": "trim", "quantiles": [0.05, 0.9], "by": "female"}],
]
INTERVIEW_OPTIONS = [
    [INTERVIEW_STEP],
    [INTERVIEW_STEP | {"model": "boosting", "classes": 3}, PLUGIN_STEP],
    [PLUGIN_STEP | {"phase": "interview"}, {"kind": "trim", "cap": 3, "by": "owner"}],
]


@pytest.mark.slow
@settings(derandomize=True, deadline=None, max_examples=15, phases=[Phase.generate])
@given(
    *map(st.sampled_from, (SCREENER_OPTIONS, INTERMEDIATE_OPTIONS, INTERVIEW_OPTIONS)),
    st.integers(0, 1000),
)
def test_unobserved_values_do_not_affect_weights(first, between, last, index):
    """Response depends on unchanged copies of the columns, so the same cases respond."""
    frame = make_multistage_population(40).assign(
        owner=lambda f: f["household"] % 2, a=lambda f: f["age"], lived_in=lambda f: f["occupied"]
    )
    method = {
        "steps": first + between + last,
        "estimator": {"kind": "doubly_robust", "model": "linear"},
    }

    def simulate(frame):
        study = make_multistage_study(
            {"m": method},
            frame=frame,
            design=[STAGES[0] | {"take": 15}, *STAGES[1:]],
            response=[RESPONSE_MECHANISMS[0], {"expression": "where(lived_in, 0.02*a, 0)"}],
            population={"respondent_only": ["owner"]},
            derive={"old": "age > 60"},
            domains=["old"],
        )
        return simulate_replication(study, index)

    def simulate_with_unobserved_scrambled(observed_rows):
        changed, rng = frame.copy(), np.random.default_rng(index)
        for name, rows in observed_rows.items():
            unobserved_rows = np.setdiff1d(frame.index, rows)
            changed.loc[unobserved_rows, name] = rng.choice(
                frame[name].dropna(), len(unobserved_rows)
            )
        return simulate(changed.fillna({"age": 50, "female": 0, "spend": 0})).results["m"]

    replication = simulate(frame)
    screener, interview = replication.fit_caches[False].data.phases
    screened, interviewed = (
        replication.sample.rows[phase.eligible_respondents.sample_indices]
        for phase in (screener, interview)
    )
    observed_rows = dict.fromkeys(["age", "female"], screened) | dict.fromkeys(
        ["spend", "owner"], interviewed
    )
    observed_rows["occupied"] = replication.sample.rows[screener.responded]
    before, after = replication.results["m"], simulate_with_unobserved_scrambled(observed_rows)
    assert np.array_equal(before.weighting.weights, after.weighting.weights)
    assert np.array_equal(before.estimates, after.estimates)
    assert np.array_equal(before.standard_errors, after.standard_errors)
    assert not np.array_equal(
        before.estimates,
        simulate_with_unobserved_scrambled(observed_rows | {"age": interviewed}).estimates,
    )


def test_wave_outcome_is_a_covariate_only_for_later_waves():
    received_frames = {}

    def record_frame(sample, weights):
        received_frames[len(received_frames)] = sample
        return weights

    steps = [
        {"kind": "plugin", "function": record_frame, "phase": wave} for wave in ("first", "second")
    ]
    study = make_multistage_study(
        {"m": {"steps": steps}},
        frame=make_multistage_population().dropna(),
        outcomes={
            "before": {"expression": "spend"},
            "after": {"expression": "before", "distribution": "normal", "sd": 1},
        },
        phases={"first": {"reveals": ["before"]}, "second": {}},
        response=[{"phase": "first", "rate": 0.8}, {"expression": "before/30"}],
    )
    simulate_replication(study)
    first, second = received_frames.values()
    assert list(first) == ["urban", "rooms", "before", "responded"]
    assert first["before"].notna().equals(first["responded"].rename("before"))
    assert len(second) == first["responded"].sum()
    assert second["before"].notna().all()
    assert second["after"].notna().equals(second["responded"].rename("after"))


def test_doubly_robust_estimator_uses_its_own_covariates():
    def make_aipw_method(**options):
        estimator = {"kind": "doubly_robust", "model": "linear"} | options
        return {"steps": CELL_STEPS, "estimator": estimator}

    replication = simulate_replication(
        make_multistage_study(
            {"all": make_aipw_method(), "own": make_aipw_method(covariates=["age", "rooms"])}
        )
    )
    weighting = replication.results["own"].weighting
    interview = replication.fit_caches[False].data.phases[-1]
    fielded, responded = (
        make_multistage_population().iloc[interview.fielded_cases.covariates.population_indices],
        interview.responded,
    )
    x, y = fielded.assign(one=1)[["one", "age", "rooms"]].to_numpy(), fielded["spend"].to_numpy()
    d, w = weighting.fielded_weights, weighting.weights
    weighted = x.T * d * responded
    predicted = x @ np.linalg.solve(weighted @ x, weighted @ y)
    mean = np.average((y - predicted)[responded], weights=w) + np.average(predicted, weights=d)
    assert replication.results["own"].estimates == pytest.approx([mean], rel=1e-8)
    assert replication.results["all"].estimates != pytest.approx([mean], rel=1e-6)
    with pytest.raises(nrsim.InputError, match=r"estimator\.covariates: 'spend' is not yet known"):
        make_builder(make_multistage_study({"m": make_aipw_method(covariates=["spend"])}))


@pytest.mark.parametrize("design", [STAGES, STAGES[0] | {"take": 8}])
def test_household_ids_can_repeat_across_psus(design):
    frame = make_multistage_population()
    frame["household"] -= frame.groupby("county")["household"].transform("min")
    step = {"kind": "calibrate", "totals": ["age"], "by_cluster": True}
    study = make_builder(
        make_multistage_study(
            {"m": {"steps": [step]}}, frame=frame, design=design, response=RESPONSE_MECHANISMS[1]
        )
    )
    replication = study.simulation.run_replication("s", 0)
    rows = study.population.frame.iloc[replication.sample.rows[replication.is_respondent]]
    household_weights = rows.assign(w=replication.results["m"].weighting.weights).groupby(
        ["county", "household"]
    )["w"]
    np.testing.assert_allclose(household_weights.min(), household_weights.max())
    assert household_weights.first().round(6).nunique() > rows["household"].nunique()


def test_default_covariates_exclude_unit_ids_and_revealed_columns():
    study = make_builder(make_multistage_study({"m": {}}, population={"covariates": None})).study
    assert study.settings.population.covariates == ["region", "homes", "urban", "rooms"]
    assert study.schedule.covariates[-2:] == ["age", "female"]


def test_predictors_of_a_revealed_random_outcome_remain_covariates():
    study = make_multistage_study(
        {"m": {}},
        population={"covariates": None},
        outcomes={"rent": {"expression": "rooms + urban", "distribution": "normal", "sd": 1}},
        phases=PHASES | {"screener": {"reveals": ["rent"], "eligible": "occupied"}},
    )
    assert {"urban", "rooms"} <= set(make_builder(study).study.settings.population.covariates)


def test_listed_covariate_stays_known_when_eligibility_uses_it():
    phases = PHASES | {"screener": PHASES["screener"] | {"eligible": "occupied and rooms > 1"}}
    steps = [{"kind": "calibrate", "totals": ["rooms"]}, SCREENER_STEP]
    assert (
        simulate_estimates(make_multistage_study({"m": {"steps": steps}}, phases=phases), 1)[
            "error"
        ]
        .isna()
        .all()
    )


RAKING_STEP = {"kind": "calibrate", "margins": ["female"]}
INVALID_STUDIES = {
    "'age' is not yet known": {"steps": [SCREENER_STEP | {"covariates": ["age"]}]},
    r"steps\[1\].model: 'female' is not yet known": {
        "steps": [SCREENER_STEP | {"model": "c"}],
        "models": {"c": {"kind": "cells", "columns": ["female"]}},
    },
    r"steps\[1\].margins\[1\]: 'female' is not yet known": {"steps": [RAKING_STEP, SCREENER_STEP]},
    "'occupied' is not yet known .* list it under population.covariates": {
        "steps": [RAKING_STEP | {"margins": ["occupied"]}, SCREENER_STEP]
    },
    r"steps\[1\].by: 'age' is not yet known": {
        "steps": [{"kind": "trim", "cap": 3, "by": "age"}, SCREENER_STEP],
        "derive": {"old": "age >= 65"},
        "phases": PHASES | {"screener": {"reveals": ["old"], "eligible": "occupied"}},
    },
    r"steps\[2\]: each phase's nonresponse is adjusted once": {
        "steps": [INTERVIEW_STEP, SCREENER_STEP]
    },
    "unknown phase 'screner'; did you mean": {"steps": [SCREENER_STEP | {"phase": "screner"}]},
    "unknown level 'state'": {"response": RESPONSE_MECHANISMS[0] | {"level": "state"}},
    "no stage of the design has the unit 'household'; to take all, add": {"design": STAGES[0]},
    r"by: 'spend' is continuous, .* cannot be a grouping": {
        "steps": [{"kind": "trim", "cap": 3, "by": "spend"}]
    },
    "two response mechanisms have the same phase": {
        "response": [{"rate": 0.5}, RESPONSE_MECHANISMS[1]]
    },
    "an earlier phase reveals 'age'": {"phases": PHASES | {"interview": {"reveals": ["age"]}}},
    "'rooms' is revealed by the last phase": {
        "phases": PHASES | {"interview": {"reveals": ["rooms"]}}
    },
    r"screener\.eligible: no row is eligible": {"phases": PHASES | {"screener": {"eligible": "0"}}},
    "column 'spend' is missing": {"phases": PHASES | {"screener": {}}},
}


@pytest.mark.parametrize("message", INVALID_STUDIES)
def test_invalid_phase_setting_raises_specific_error(message):
    options = dict(INVALID_STUDIES[message])
    with pytest.raises(nrsim.InputError, match=message):
        _ = make_builder(
            make_multistage_study({"m": {"steps": options.pop("steps", [])}}, **options)
        ).simulation


def test_weight_reproduces_simulated_two_phase_weights(tmp_path):
    steps = [
        SCREENER_STEP,
        INTERVIEW_STEP | {"classes": 4},
        {"kind": "trim", "cap": 2, "by": "region"},
    ]
    study = make_multistage_study({"m": {"steps": steps}})
    replication = simulate_replication(study)
    screener, interview = replication.fit_caches[False].data.phases
    sample = make_multistage_population().iloc[replication.sample.rows].reset_index(drop=True)
    sample = sample.assign(base=replication.sample.weights, screened=screener.responded.astype(int))
    sample["interviewed"] = pd.Series(
        interview.responded.astype(int), interview.fielded_cases.sample_indices
    )
    sample.loc[~screener.responded, ["age", "female", "occupied"]] = np.nan
    responded = {"screener": "screened", "interview": "interviewed"}
    result = nrsim.weight(study, "m", sample, weight="base", responded=responded, cluster="county")
    final = result.frame["final_weight"]
    np.testing.assert_allclose(
        final[replication.is_respondent], replication.results["m"].weighting.weights
    )
    assert not final[~replication.is_respondent].any()
    assert set(result.classes["phase"]) == {"interview"}
    with pytest.raises(nrsim.InputError, match="each of the study's phases, screener, interview"):
        nrsim.weight(study, "m", sample, weight="base", responded="interviewed")

    sample.to_csv(tmp_path / "sample.csv", index=False)
    table = study.table | {"population": study.table["population"] | {"file": "absent.csv"}}
    (tmp_path / "study.toml").write_text(tomlkit.dumps(table))
    flags = [f"--responded={phase}={name}" for phase, name in responded.items()]
    flags += ["--method=m", "--weight=base", "--cluster=county", "--out", tmp_path / "out.csv"]
    cli_result = invoke_cli(
        "weight", tmp_path / "study.toml", "--sample", tmp_path / "sample.csv", *flags
    )
    assert cli_result.exit_code == 0, cli_result.stderr
    np.testing.assert_allclose(pd.read_csv(tmp_path / "out.csv")["final_weight"], final)


@pytest.mark.parametrize(
    "steps",
    [
        [{"kind": "calibrate", "margins": ["tenure"], "to": "sample"}],
        [{"kind": "trim", "cap": 2, "by": "tenure"}, INTERVIEW_STEP],
    ],
)
def test_grouping_nonrespondents_by_respondent_only_column_is_rejected(steps):
    sample = (
        make_multistage_population()
        .dropna()
        .head(600)
        .assign(base=10.0, screened=1, answered=[0, 1, 1] * 200)
    )
    sample["tenure"] = [None, "own", "rent"] * 200
    responded = {"screener": "screened", "interview": "answered"}
    with pytest.raises(nrsim.InputError, match="'tenure' is missing for nearly every nonresp"):
        nrsim.weight(
            make_multistage_study({"m": {"steps": steps}}),
            "m",
            sample,
            weight="base",
            responded=responded,
        )
