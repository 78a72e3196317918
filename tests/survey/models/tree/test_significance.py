"""The tree's tests make the same decisions as plain resampling, and have the nominal size."""

import itertools
import math

import numpy as np
import pytest
from scipy.stats import chisquare, hypergeom

from nrsim.survey.models.tree.significance import BATCH_SIZE, ORDERED, draw_permutation_statistics
from tests.survey.models.tree.reference_tree import (
    COVARIATE_GENERATORS,
    TARGET_TRANSFORMS,
    TEST_NAMES,
    WEIGHT_GENERATORS,
    compute_p_value,
    compute_scores,
    draw_clustered_noise,
    draw_covariate,
    grow_tree,
    resample_scores,
)


def is_significant(column, is_categorical, target, weights, cluster_ids, **settings):
    """Return whether the root splits, which with `min_leaf=1` depends only on its test."""
    arrays = column[:, None], [is_categorical], target, weights, cluster_ids
    return len(grow_tree(*arrays, min_leaf=1, **settings).leaf_means) > 1


def compute_reference_p_value(sample, test, draw_count, rng):
    column, is_categorical, target, weights, cluster_ids = sample
    scores = compute_scores(target, weights)
    resampled = resample_scores(scores, weights, cluster_ids, test, draw_count, rng)
    return compute_p_value(column, is_categorical, scores, resampled)


def check_decisions(
    test, covariate, rng, *, repeat_count, max_rows, draw_count, alpha=0.05, permutations=1000
):
    """Check each decision whose reference p-value is far from `alpha`; return those p-values."""
    margin = 4 * math.sqrt(alpha * (1 - alpha) * (1 / permutations + 1 / draw_count))
    settings = {"test": test, "alpha": alpha, "permutations": permutations}
    p_values = []
    for _, weight_kind, target_kind in itertools.product(
        range(repeat_count), WEIGHT_GENERATORS, TARGET_TRANSFORMS
    ):
        row_count = int(math.exp(rng.uniform(math.log(30), math.log(max_rows))))
        column, is_categorical = draw_covariate(covariate, rng, row_count)
        weights = WEIGHT_GENERATORS[weight_kind](rng, row_count)
        cluster_ids, noise = draw_clustered_noise(rng, row_count)
        # An effect of a few standard errors gives p-values on both sides of alpha.
        effect = np.nan_to_num(column % 2 if is_categorical else column, nan=1.0)
        effect = (effect - effect.mean()) / (effect.std() or 1)
        effect = effect * rng.uniform(0, 12) / math.sqrt(row_count)
        target = TARGET_TRANSFORMS[target_kind](noise + effect)
        if np.ptp(target) == 0:
            continue
        sample = column, is_categorical, target, weights, cluster_ids
        p_value = compute_reference_p_value(sample, test, draw_count, rng)
        if abs(p_value - alpha) > margin:
            decision = is_significant(*sample, seed=len(p_values), **settings)
            assert decision == (p_value <= alpha), (row_count, weight_kind, target_kind, p_value)
            p_values.append(p_value)
    return np.array(p_values)


@pytest.mark.slow
@pytest.mark.parametrize("covariate", COVARIATE_GENERATORS)
@pytest.mark.parametrize("test", TEST_NAMES)
def test_decisions_match_reference(test, covariate):
    rng = np.random.default_rng(1)
    p_values = check_decisions(test, covariate, rng, repeat_count=4, max_rows=500, draw_count=2000)
    assert (p_values < 0.05).any()
    assert (p_values > 0.05).any()


@pytest.mark.slow
@pytest.mark.parametrize(("alpha", "permutations"), [(0.01, 5000), (0.3, 1000), (0.2, 100)])
@pytest.mark.parametrize("test", TEST_NAMES)
def test_decisions_with_nondefault_settings_match_reference(test, alpha, permutations):
    rng = np.random.default_rng(2)
    sizes = {"repeat_count": 3, "max_rows": 300, "draw_count": 4000}
    p_values = check_decisions(test, "tied", rng, alpha=alpha, permutations=permutations, **sizes)
    assert (p_values < alpha).any()
    assert (p_values > alpha).any()


@pytest.mark.validate
@pytest.mark.parametrize("covariate", COVARIATE_GENERATORS)
@pytest.mark.parametrize("test", TEST_NAMES)
def test_decisions_on_many_large_samples_match_reference(test, covariate):
    rng = np.random.default_rng(3)
    p_values = check_decisions(
        test, covariate, rng, repeat_count=20, max_rows=4000, draw_count=4000
    )
    assert (p_values < 0.05).any()
    assert ((p_values > 0.05) & (p_values < 0.2)).any()


@pytest.mark.parametrize(
    ("row_count", "group_size", "success_count"), [(20, 10, 10), (200, 3, 20), (600, 40, 30)]
)
def test_permutation_decisions_match_hypergeometric_test(row_count, group_size, success_count):
    """With equal weights and a 0/1 target, the normal approximation is at its worst."""
    overlaps = np.arange(min(group_size, success_count) + 1)
    probabilities = hypergeom.pmf(overlaps, row_count, success_count, group_size)
    deviations = np.abs(overlaps - group_size * success_count / row_count)
    rows = np.arange(row_count)
    column = (rows < group_size).astype(float)
    for overlap in overlaps:
        p_value = probabilities[deviations >= deviations[overlap] - 1e-9].sum()
        if abs(p_value - 0.05) <= 0.025:
            continue
        first_success = group_size - overlap
        target = ((rows >= first_success) & (rows < first_success + success_count)).astype(float)
        sample = column, False, target, np.ones(row_count), rows
        for seed in range(5):
            decision = is_significant(*sample, seed=seed, test="permutation")
            assert decision == (p_value <= 0.05), (overlap, p_value)


def test_draw_permutation_statistics_samples_subsets_uniformly():
    # With powers of 2, every subset has a different total.
    scores = 2.0 ** np.arange(6)
    batches = [
        draw_permutation_statistics(np.array([3, 3]), ORDERED, scores, np.uint64(key))
        for key in range(300)
    ]
    counts = np.unique(batches, return_counts=True)[1]
    assert (len(counts), counts.sum()) == (math.comb(6, 3), 300 * BATCH_SIZE)
    assert chisquare(counts).pvalue > 0.001


def generate_null_samples(covariate, row_count, sample_count, *, is_complex_design):
    """Yield samples in which the target is independent of the covariate.

    In a complex design the target is clustered, and high covariate values have 10 times the weight.
    """
    rng = np.random.default_rng(5)
    for _ in range(sample_count):
        column, is_categorical = draw_covariate(covariate, rng, row_count)
        cluster_ids = np.arange(row_count)
        weights = np.ones(row_count)
        noise = rng.normal(size=row_count)
        if is_complex_design:
            cluster_ids, noise = draw_clustered_noise(rng, row_count)
            column = column[cluster_ids // 3]
            weights = np.where(column > np.nanmedian(column), 10.0, 1.0)
        yield column, is_categorical, noise, weights, cluster_ids


def compute_rejection_rate(test, samples):
    decisions = [
        is_significant(*sample, seed=seed, test=test) for seed, sample in enumerate(samples)
    ]
    return np.mean(decisions)


@pytest.mark.slow
@pytest.mark.parametrize("covariate", ["binary", "continuous", "with missing", "few categories"])
@pytest.mark.parametrize(("test", "row_count"), [("permutation", 400), ("sign-flip", 2000)])
def test_type_1_error_is_alpha(test, row_count, covariate):
    samples = generate_null_samples(
        covariate, row_count, 1500, is_complex_design=test == "sign-flip"
    )
    assert compute_rejection_rate(test, samples) == pytest.approx(0.05, abs=0.018)


@pytest.mark.validate
@pytest.mark.parametrize(
    "covariate", [name for name in COVARIATE_GENERATORS if name != "rare binary"]
)
@pytest.mark.parametrize(
    ("test", "row_count"), [("permutation", 300), ("permutation", 4000), ("sign-flip", 4000)]
)
def test_type_1_error_over_many_samples_is_alpha(test, row_count, covariate):
    samples = generate_null_samples(
        covariate, row_count, 10_000, is_complex_design=test == "sign-flip"
    )
    assert compute_rejection_rate(test, samples) == pytest.approx(0.05, abs=0.008)


@pytest.mark.validate
@pytest.mark.parametrize("covariate", COVARIATE_GENERATORS)
@pytest.mark.parametrize("test", TEST_NAMES)
def test_type_1_error_in_small_clustered_sample_matches_reference(test, covariate):
    """Neither test has exactly the nominal size here, but the shortcuts must not change it."""
    samples = list(generate_null_samples(covariate, 300, 1000, is_complex_design=True))
    rng = np.random.default_rng(6)
    p_values = np.array([compute_reference_p_value(sample, test, 1000, rng) for sample in samples])
    expected = np.mean(p_values <= 0.05)
    assert compute_rejection_rate(test, samples) == pytest.approx(expected, abs=0.015)


def test_permutation_type_1_error_is_inflated_in_complex_design():
    samples = generate_null_samples("continuous", 400, 300, is_complex_design=True)
    assert compute_rejection_rate("permutation", samples) > 0.15
