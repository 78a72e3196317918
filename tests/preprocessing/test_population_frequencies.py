"""Expansion of a weighted file into a population by `population.frequency`."""

import numpy as np
import pandas as pd
import pytest

from nrsim.base.errors import InputError
from nrsim.preprocessing.population import build_population
from tests.studies import make_builder, make_households, make_study


def make_weighted_sample(seed=0):
    """Return a weighted sample of 40 areas, each too large to be repeated as a household is."""
    generator = np.random.default_rng(seed)
    area = np.repeat(np.arange(40), generator.integers(31, 400, 40))
    weight = generator.lognormal(9, 0.4, len(area)) * generator.lognormal(0, 0.5, 40)[area]
    y = generator.normal(0, 3, 40)[area] + np.log(weight) + generator.normal(0, 1, len(area))
    return pd.DataFrame({"area": area, "origin": area, "w-1": weight, "half": weight / 2, "y": y})


def expand_frame(frame, frequency, **population_keys):
    population = {
        "frequency": frequency,
        "cluster": "area",
        "covariates": ["origin"],
    } | population_keys
    options = {"response": {"rate": 0.5}, "outcomes": {"y": {}}}
    return build_population(make_study(frame=frame, population=population, **options)).frame


@pytest.mark.parametrize("size", [2000, 9000, 100_000])
@pytest.mark.parametrize("seed", range(3))
def test_expansion_preserves_area_proportions_at_any_size(size, seed):
    frame = make_weighted_sample(seed)
    population = expand_frame(frame, "half", size=size, seed=seed)
    proportions = frame.groupby("origin").half.sum() / frame.half.sum()
    copy_counts = population.groupby("origin").area.nunique().to_numpy()
    assert len(population) == size
    assert (
        abs(population.groupby("origin").size().to_numpy() - size * proportions) <= copy_counts
    ).all()
    assert (population.groupby("area").origin.nunique() == 1).all()
    assert population.y.mean() == pytest.approx(
        np.average(frame.y, weights=frame.half), abs=4 / size**0.5
    )


def test_frequency_accepts_column_name_or_expression():
    column, expression = (
        expand_frame(make_weighted_sample(), text, size=5000) for text in ("w-1", "2*half")
    )
    assert column.y.tolist() == expression.y.tolist()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("2*halv", "unknown column 'halv'"),
        ("final weight", "unknown column 'final weight'"),
        ("half*y", "'y' is defined by the study"),
        ("-half", "negative"),
        ("half*uniform(0, 1)", "draw"),
        ("100*half", "population.size"),
    ],
)
def test_invalid_frequency_raises_input_error(text, message):
    with pytest.raises(InputError, match=f"population.frequency: .*{message}"):
        expand_frame(make_weighted_sample(), text)


def test_size_at_limit_allows_last_household_to_exceed_it(monkeypatch):
    monkeypatch.setattr("nrsim.preprocessing.population.MAX_POPULATION_SIZE", 1001)
    frame = make_weighted_sample().head(300).assign(area=np.arange(300) // 3, half=1)
    sizes = {len(expand_frame(frame, "half", size=1001, seed=seed)) for seed in range(8)}
    assert sizes == {999, 1002}


def test_frequency_repeats_whole_households_as_new_clusters():
    frame = make_households(300).assign(count=lambda rows: rows["household"] % 3)
    population = make_builder(make_study(frame=frame, population={"frequency": "count"})).population
    assert len(population.frame) == frame["count"].sum()
    assert population.frame["smokes"].sum() == frame["count"] @ frame["smokes"]
    households = frame.drop_duplicates("household")
    assert np.array_equal(
        np.diff(population.cluster_starts), households["size"].repeat(households["count"])
    )


def test_frequency_varying_within_household_preserves_sizes_and_counts():
    frame = make_households(60).assign(person=lambda rows: np.arange(len(rows)))
    frame["count"] = 400 * (frame["person"] % 4)
    options = {"frequency": "count", "covariates": ["person", "size"]}
    population = make_builder(make_study(frame=frame, population=options)).population
    counts = np.bincount(population.frame["person"].astype(int), minlength=len(frame))
    np.testing.assert_allclose(counts, frame["count"], rtol=0.12)
    starts = population.cluster_starts
    assert np.array_equal(np.diff(starts), population.frame["size"].iloc[starts[:-1]])


def test_fractional_frequency_is_rounded_without_bias():
    frame = make_households().assign(count=0.3)
    builder = make_builder(
        make_study(frame=frame, population={"frequency": "count", "cluster": None})
    )
    assert len(builder.columns) == pytest.approx(0.3 * len(frame), rel=0.06)


def test_expansion_above_size_limit_raises_input_error():
    with pytest.raises(InputError, match=r"from 1 to 50,000,000; .* population.size"):
        make_builder(
            make_study(
                frame=make_households().assign(count=1e15), population={"frequency": "count"}
            )
        )
