"""Whole studies: the bundled ones, and the populations and fingerprints that settings define."""

import numpy as np
import pandas as pd
import pytest
import tomlkit

import nrsim
from nrsim.base.fingerprints import compute_fingerprint
from nrsim.commands.description import describe_simulation
from nrsim.study.study import find_bundled_studies
from tests.studies import (
    COVARIATES,
    make_builder,
    make_households,
    make_study,
    make_study_table,
    simulate_estimates,
)


def test_paper_expressions_match_reference_population(shared):
    path = shared / "reference" / "population-2017.parquet"
    reference = pd.read_parquet(path)
    builder = make_builder(nrsim.load_study("paper", population=reference.iloc[:, :31]))
    np.testing.assert_allclose(
        builder.columns["p_y"].clip(0, 1), reference["p_y"], rtol=0, atol=1e-9
    )
    for name, scenario in builder.simulation.scenarios.items():
        expected = reference[f"p_{name.lower()}"]
        np.testing.assert_allclose(scenario.propensities, expected, rtol=0, atol=1e-9)


def test_paper_literal_has_expected_unadjusted_biases(shared):
    population = shared / "reference" / "population-2017.parquet"
    builder = make_builder(nrsim.load_study("paper-literal", population=population))
    [y] = builder.outcomes
    scenarios = builder.simulation.scenarios
    for name, expected_bias in {"MAR": -28.5, "NMAR": 22.7}.items():
        respondent_mean = np.average(y, weights=scenarios[name].propensities)
        assert 100 * (respondent_mean / y.mean() - 1) == pytest.approx(expected_bias, abs=0.1)


def test_own_frame_example_produces_estimates(shared):
    study = nrsim.load_study(shared / "examples" / "own-frame.toml")
    rows = simulate_estimates(study, 2, "income unknown")
    assert len(rows) == 2 * 4 * 2
    assert rows["estimate"].between(0.05, 0.25).all()


@pytest.mark.parametrize("name", find_bundled_studies())
@pytest.mark.slow
def test_bundled_study_estimates_are_near_truth(name):
    study = nrsim.load_study(name)
    rows = simulate_estimates(study, 1, study.scenario_specs[0].name)
    assert rows["error"].isna().all()
    if name in ("kang-schafer", "chen-li-wu"):  # Their misspecified models are biased by design.
        rows = rows[~rows["method"].str.contains("wrong|unadjusted")]
    assert ((rows["estimate"] - rows["truth"]).abs() < 5 * rows["standard_error"]).all()


def test_variable_name_means_file_column_only_in_its_definition():
    outcomes = {"spend": {"expression": "spend / 10"}, "more": {"expression": "spend + 1"}}
    columns = make_builder(
        make_study(outcomes=outcomes, derive={"age": "age + 100", "d": "2*spend"})
    ).columns
    frame = make_households()
    np.testing.assert_allclose(columns["more"], frame["spend"] / 10 + 1)
    np.testing.assert_allclose(columns["d"], frame["spend"] / 5)
    np.testing.assert_allclose(columns["age"], frame["age"] + 100)


def test_random_outcomes_have_expected_means_and_variances():
    outcomes = {
        "b": {"expression": "0.3", "distribution": "bernoulli"},
        "n": {"expression": "5", "distribution": "normal", "sd": 2},
        "p": {"expression": "4", "distribution": "poisson"},
    }
    outcome_values = make_builder(
        make_study(outcomes=outcomes, frame=make_households(8000))
    ).outcomes
    np.testing.assert_allclose(outcome_values.mean(axis=1), [0.3, 5, 4], rtol=0.03)
    np.testing.assert_allclose(outcome_values.var(axis=1), [0.21, 4, 4], rtol=0.04)


def test_population_depends_on_population_seed_only():
    outcomes = {"y": {"expression": "0.5", "distribution": "bernoulli"}}
    outcome_values = [
        make_builder(make_study(outcomes=outcomes, **change)).outcomes
        for change in ({}, {"seed": 1}, {"population": {"seed": 1}})
    ]
    assert np.array_equal(outcome_values[0], outcome_values[1])
    assert not np.array_equal(outcome_values[0], outcome_values[2])


def test_default_covariates_exclude_ids_outcomes_and_respondent_only_columns():
    options = {"outcomes": {"y": {"expression": "smokes*spend"}}}
    options["population"] = {"covariates": None, "respondent_only": ["degree"]}
    covariates = make_builder(make_study(**options)).settings.population.covariates
    assert covariates == ["size", "region", "age", "female", "income"]


def test_special_characters_in_column_names_do_not_change_estimates():
    methods = {kind: {"response_model": kind} for kind in ("tree", "boosting", "logistic", "cells")}
    names = {"age": "Age [years] <18+>", "region": "class", "income": "hh.income, €"}
    ascii_study = make_study(methods, response={"expression": "age/50 - female"})
    renamed_study = make_study(
        methods,
        frame=make_households().rename(columns=names),
        population={"covariates": [names.get(name, name) for name in COVARIATES]},
        response={"expression": "`Age [years] <18+>`/50 - female"},
    )
    assert simulate_estimates(ascii_study, 2)["error"].isna().all()
    pd.testing.assert_frame_equal(
        simulate_estimates(renamed_study, 2), simulate_estimates(ascii_study, 2), check_exact=True
    )


def compute_study_fingerprint(study):
    return compute_fingerprint(describe_simulation(make_builder(study), 10).identity)


def test_fingerprint_ignores_paths_formats_spacing_and_presentation(tmp_path):
    make_households().assign(unused=1).to_csv(tmp_path / "f.csv", index=False, sep=";", decimal=",")
    settings = make_study_table(
        population={"file": "f.csv", "decimal": ","},
        response={"expression": "(age/50)  # edited_frame people answer"},
        replications=7,
        title="Mine",
        published={"source": "me", "figures": {}},
    )
    del settings["population"]["frame"]
    (tmp_path / "s.toml").write_text(tomlkit.dumps(settings), encoding="utf-8-sig", newline="\r\n")
    equivalent = make_study(response={"expression": "age / 50"})
    assert compute_study_fingerprint(
        nrsim.load_study(tmp_path / "s.toml")
    ) == compute_study_fingerprint(equivalent)


def test_fingerprint_depends_on_seed_settings_data_and_plugins(tmp_path):
    def load_plugin_study(alpha):
        source = f"from sklearn.linear_model import Ridge\nridge = Ridge({alpha})"
        (path := tmp_path / "plugin.py").write_text(source)
        return nrsim.load_study(make_study({"m": {"response_model": "ridge"}}), plugins=path)

    edited_frame = make_households()
    edited_frame.loc[5, "age"] += 1
    studies = [
        make_study(),
        make_study(seed=1),
        make_study({"unadjusted": {"trim": 3}}),
        make_study(frame=edited_frame),
        load_plugin_study(1),
        load_plugin_study(2),
    ]
    assert len(set(map(compute_study_fingerprint, studies))) == 6


def test_keep_uses_file_columns_and_drops_missing_conditions():
    options = {"outcomes": {"income": {"expression": "log(income)"}}}
    options["population"] = {"keep": "income > 10 and degree", "covariates": ["age"]}
    [log_income] = make_builder(make_study(**options)).outcomes
    np.testing.assert_allclose(
        log_income, np.log(make_households().query("income > 10 and degree == 1")["income"])
    )


def test_method_definition_ignores_unrelated_settings():
    def compute_identity(*arguments, **options):
        return describe_simulation(make_builder(make_study(*arguments, **options)), 10).identity

    methods = {
        "raked": {"rake": ["old"]},
        "cells": {"response_model": "cells", "covariates": ["age"]},
    }
    before = compute_identity(methods, derive={"old": "age > 60"})
    added_methods = {"new": {"rake": ["degree", "big"], "response_model": "mine"}}
    after = compute_identity(
        added_methods | methods,
        derive={"big": "size > 2", "old": "age > 60"},
        models={"mine": {"kind": "tree", "alpha": 0.1}},
        population={"covariates": ["size", "age"], "respondent_only": ["degree"]},
    )
    del after["methods"]["new"]
    assert after == before
    changed = compute_identity(methods, derive={"old": "age > 65"})
    assert changed["methods"].pop("raked") != before["methods"].pop("raked")
    assert changed == before


PLUGIN_SOURCE = """
import random
import numpy as np
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.linear_model import Ridge
cap = np.frompyfunc(lambda x: min(x, 5), 1, 1)
generator = random.Random(1)
mine = make_pipeline(FunctionTransformer(lambda x: cap(x) + generator.random()), Ridge())
"""


@pytest.mark.parametrize(
    ("old", "new", "is_unchanged"),
    [
        ("min(x, 5)", "min(x, 50)", False),
        ("Random(1)", "Random(2)", False),
        ("mine =", "generator.seed(3)\nmine =", False),
        ("mine =", "import math\n# Another.\nother = Ridge(np.pi + math.e)\nmine =", True),
    ],
)
def test_plugin_fingerprint_depends_only_on_defining_statements(tmp_path, old, new, is_unchanged):
    def compute_plugin_fingerprint(source):
        (path := tmp_path / "plugin.py").write_text(source)
        return compute_study_fingerprint(
            nrsim.load_study(make_study({"m": {"response_model": "mine"}}), plugins=path)
        )

    assert (
        compute_plugin_fingerprint(PLUGIN_SOURCE)
        == compute_plugin_fingerprint(PLUGIN_SOURCE.replace(old, new))
    ) == is_unchanged
