"""The selection algorithms and inclusion probabilities of one-stage designs."""

from itertools import combinations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from nrsim.survey.sampling.selection import (
    select_poisson,
    select_simple_random,
    select_systematic_pps,
)
from nrsim.survey.sampling.stage import compute_inclusion_probabilities
from tests.studies import make_builder, make_households, make_study

FIRST_GROUP = np.array([0])
KINDS = {
    "bernoulli": {"kind": "bernoulli"},
    "poisson": {"kind": "poisson", "size": "size**2"},
    "srs": {"kind": "srs"},
    "pps": {"kind": "pps", "size": "size**2"},
}
OPTIONS = {
    "plain": {},
    "stratified": {"strata": "region"},
    "one-per-household": {"per_cluster": 1},
    "stratified-two-per-household": {"strata": "region", "per_cluster": 2},
}
DESIGNS = {
    f"{kind}-{option}": KINDS[kind] | OPTIONS[option] for kind in KINDS for option in OPTIONS
}


def build_design(settings, frame):
    return make_builder(make_study(design=settings, frame=frame)).simulation.scenarios["s"].design


def assert_inclusion_matches_weights(settings, frame, sample_count):
    """Assert that each row's inclusion frequency is 1 / base weight, within binomial error."""
    design, rng = build_design(settings, frame), np.random.default_rng(1)
    counts, probabilities = np.zeros(len(frame)), np.full(len(frame), np.nan)
    for _ in range(sample_count):
        sample = design.draw_sample(rng)
        assert len(set(sample.rows.tolist())) == len(sample)
        counts[sample.rows] += 1
        probabilities[sample.rows] = 1 / sample.weights
    tails = np.minimum(
        stats.binom.cdf(counts, sample_count, probabilities),
        stats.binom.sf(counts - 1, sample_count, probabilities),
    )
    assert tails.min() > 1e-4 / len(frame)
    assert counts.sum() / sample_count == pytest.approx(design.expected_sample_size, rel=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("name", DESIGNS)
def test_draw_sample_inclusion_frequencies_match_probabilities(name):
    assert_inclusion_matches_weights(
        DESIGNS[name] | {"expected_fraction": 0.6}, make_households(40), 3000
    )


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    st.lists(st.tuples(st.floats(1e-3, 1e3), st.integers(1, 9)), min_size=1, max_size=30),
    st.floats(0.01, 1),
)
def test_compute_inclusion_probabilities_keeps_expected_size_and_proportionality(
    clusters, fraction
):
    sizes, contributions = map(np.array, zip(*clusters, strict=True))
    probabilities = compute_inclusion_probabilities(
        sizes, contributions, 0 * contributions, np.array([fraction * contributions.sum()])
    )
    assert probabilities @ contributions == pytest.approx(fraction * contributions.sum())
    if (is_noncertainty := probabilities < 1).any():
        scale = (probabilities / sizes)[is_noncertainty][0]
        np.testing.assert_allclose(probabilities, np.minimum(1, scale * sizes))


def test_select_poisson_selects_independently():
    probabilities, rng = np.array([1, 0.8, 0.5, 0.1]), np.random.default_rng(2)
    patterns = [
        (2 ** select_poisson(probabilities, np.array([0, 4]), FIRST_GROUP, rng)).sum()
        for _ in range(20_000)
    ]
    bits = (np.arange(1, 16, 2)[:, None] >> np.arange(4)) & 1
    expected = np.where(bits, probabilities, 1 - probabilities).prod(axis=1) * len(patterns)
    assert stats.chisquare(np.bincount(patterns, minlength=16)[1::2], expected).pvalue > 1e-3


@pytest.mark.parametrize("kind", ["srs", "pps"])
def test_fixed_size_selection_with_equal_probabilities_is_uniform_over_subsets(kind):
    """For systematic sampling this holds only because the order is random."""
    offsets, counts, rng = np.array([0, 6]), np.array([3]), np.random.default_rng(3)
    subset_counts = dict.fromkeys(combinations(range(6), 3), 0)
    for _ in range(10_000):
        if kind == "srs":
            selected = select_simple_random(offsets, counts, FIRST_GROUP, rng)
        else:
            selected = select_systematic_pps(
                np.full(6, 0.5), np.arange(6), offsets, counts, FIRST_GROUP, rng
            )
        subset_counts[tuple(sorted(selected))] += 1
    assert stats.chisquare(list(subset_counts.values())).pvalue > 1e-3


@pytest.mark.parametrize(
    ("sample_size", "expected"),
    [
        ({"expected_sample": {"north": 30, "south": 20, "west": 50}}, [30, 20, 50]),
        ({"expected_sample": 101}, None),
    ],
)
def test_draw_sample_gives_each_stratum_its_fixed_size(sample_size, expected):
    frame = make_households()
    design = build_design(
        {"kind": "srs", "strata": "region", "per_cluster": 1} | sample_size, frame
    )
    actual = (
        frame["region"]
        .iloc[design.draw_sample(np.random.default_rng(0)).rows]
        .value_counts()
        .sort_index()
    )
    proportions = (
        frame.drop_duplicates("household")["region"].value_counts(normalize=True).sort_index()
    )
    assert actual.sum() == (sum(expected) if expected else 101)
    np.testing.assert_allclose(actual, expected or 101 * proportions, atol=0 if expected else 0.99)


def test_draw_sample_takes_whole_households_from_shuffled_frame():
    builder = make_builder(make_study(frame=make_households().sample(frac=1, random_state=0)))
    sample = builder.simulation.run_replication("s", 0).sample
    sampled_sizes = builder.population.frame["household"].iloc[sample.rows].value_counts()
    assert sampled_sizes.equals(
        builder.population.frame["household"].value_counts()[sampled_sizes.index]
    )


@pytest.mark.parametrize("stratum_count", [1, 7, 300])
def test_compute_inclusion_probabilities_equals_per_stratum_loop_exactly(stratum_count):
    rng = np.random.default_rng(stratum_count)
    strata = rng.permutation(np.arange(3000) % stratum_count)
    sizes, contributions = rng.pareto(1, 3000) + 0.01, rng.integers(1, 5, 3000)
    expected = np.bincount(strata, contributions) * rng.uniform(0.1, 0.9, stratum_count)
    actual = compute_inclusion_probabilities(sizes, contributions, strata, expected)
    assert 0 < (actual == 1).mean() < 1
    for stratum, expected_size in enumerate(expected):
        size, contribution = sizes[strata == stratum], contributions[strata == stratum]
        capped, reaches_one = None, np.zeros(len(size), dtype=bool)
        while not np.array_equal(capped, reaches_one):
            capped = reaches_one
            scale = (expected_size - contribution[capped].sum()) / (size * contribution)[
                ~capped
            ].sum()
            reaches_one = capped | (size * scale > 1 - 1e-12)
        assert np.array_equal(actual[strata == stratum], np.where(capped, 1, size * scale))
