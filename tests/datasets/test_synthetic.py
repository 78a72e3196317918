"""The synthetic population against the 2017 NHIS, and the script that fits its tables."""

import json
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from nrsim.datasets import synthetic
from nrsim.datasets.nhis_variables import POPULATION_COLUMNS, SAMPLE_ADULT_COLUMNS
from nrsim.datasets.synthetic import generate_synthetic_nhis
from tests.datasets import theory


@pytest.fixture(scope="module")
def population():
    return generate_synthetic_nhis(0)


@pytest.fixture(scope="module")
def real_population(shared):
    return pd.read_parquet(shared / "reference" / "population-2017.parquet")


@pytest.fixture(scope="module")
def fit_script():
    return runpy.run_path(Path(__file__).parents[2] / "scripts" / "fit_synthetic.py")


def test_generate_synthetic_nhis_depends_only_on_seed(population):
    assert tuple(population) == POPULATION_COLUMNS
    assert 59_000 < len(population) < 61_000
    assert population.equals(generate_synthetic_nhis(0))
    assert not population.equals(generate_synthetic_nhis(1))


def test_generate_synthetic_nhis_gives_consistent_households(population):
    households = population.groupby("household")
    household_columns = ["household_size", "region", "income", "kids", "family_type", "food_worry"]
    assert (households[[*household_columns, "family_work_limitation"]].nunique() == 1).all(
        axis=None
    )
    adults = households["age"].transform("size")
    assert (population.household_size == adults + population.kids).all()
    assert population.household_size.max() <= 12
    assert (population.family_type.isin([3, 4]) == (population.kids > 0)).all()
    assert population.age.between(18, 85).all()
    interviewed = population[list(SAMPLE_ADULT_COLUMNS)].any(axis=1)
    assert interviewed.groupby(population.household).sum().max() == 1
    assert (population.filter(like="_cancer").max(axis=1) <= population.cancer).all()
    assert (population.unable_to_work <= population.family_work_limitation).all()
    assert (population.unable_to_work <= population.any_limitation).all()


def test_theory_formulas_match_reference_probabilities(real_population):
    frame = real_population.astype(float)
    np.testing.assert_allclose(
        theory.compute_outcome_probability(frame), real_population.p_y, atol=1e-9
    )
    np.testing.assert_allclose(
        theory.compute_response_propensity(frame, 0.42, 0.1), real_population.p_mar, atol=1e-9
    )
    np.testing.assert_allclose(
        theory.compute_response_propensity(frame, 0.84, 0.6), real_population.p_nmar, atol=1e-9
    )


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_generate_synthetic_nhis_matches_expected_figures_of_2017(real_population, seed):
    expected = theory.compute_expected_figures(real_population[list(POPULATION_COLUMNS)])
    assert theory.compute_expected_figures(generate_synthetic_nhis(seed)) == pytest.approx(
        expected, abs=0.6
    )


def test_generate_synthetic_nhis_matches_margins_and_correlations_of_2017(
    population, real_population
):
    names = list(POPULATION_COLUMNS[1:])
    assert population.dtypes.equals(real_population[list(POPULATION_COLUMNS)].dtypes)
    for name in names:
        actual, expected = (
            frame[name].value_counts(normalize=True) for frame in (population, real_population)
        )
        assert actual.sub(expected, fill_value=0).abs().max() < 0.02, name
    assert (population[names].corr() - real_population[names].corr()).abs().max(axis=None) < 0.1


def test_fit_tables_reproduces_bundled_tables(real_population, fit_script):
    bundled = (
        Path(synthetic.__file__).with_name(synthetic.TABLES_FILE_NAME).read_text(encoding="utf-8")
    )
    assert json.loads(json.dumps(fit_script["fit_tables"](real_population))) == json.loads(bundled)


def test_fit_table_suppresses_small_cells_and_rare_values(fit_script):
    group = np.repeat([0, 1, 2], [300, 200, 3])
    value = np.repeat([1, 77, 2, 88], [298, 2, 200, 3])
    table = fit_script["fit_table"](
        pd.DataFrame({"group": group, "x": value}), "x", {"group": [1, 2]}
    )
    assert table["values"] == [1, 2]
    assert table["shares"] == {"": [0, 1000], "0": [1000, 0]}
