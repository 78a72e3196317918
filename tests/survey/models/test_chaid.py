"""CHAID, against a reference implementation, scipy's tests, and small cases with known trees."""

import math
from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from nrsim.survey.models.chaid import (
    FLOATING,
    NOMINAL,
    ORDINAL,
    ChaidModel,
    compute_log_bonferroni_multiplier,
)
from tests.survey.models import reference_chaid
from tests.survey.models.samples import (
    REAL_COVARIATES,
    STREAM,
    count_splits,
    list_class_members,
    load_real_sample,
    make_synthetic_sample,
    make_training_data,
    predict_in_sample,
)

VALIDATION_SEEDS = [pytest.param(seed, marks=pytest.mark.validate) for seed in range(12, 400)]


def assert_matches_reference(training, model):
    """Check the leaves of `model` against the reference implementation, and return their number."""
    leaves = reference_chaid.find_leaf_members(training, model)
    expected = sorted(sorted(leaf.tolist()) for leaf in leaves)
    assert list_class_members(predict_in_sample(model, training).classes.codes) == expected
    return len(expected)


@pytest.mark.parametrize("seed", [*range(12), *VALIDATION_SEEDS])
def test_chaid_matches_reference_on_synthetic_data(seed):
    rng = np.random.default_rng(seed)
    sample = make_synthetic_sample(seed, 400, is_binary=seed % 2, is_weighted=seed % 3)
    replicate_factors = rng.choice([0.5, 1, 2.5], 400) if seed % 4 == 1 else 1
    model = ChaidModel(
        alpha=[0.05, 0.5][rng.integers(2)],
        alpha_merge=[0.01, 0.05, 0.4, 1.0][rng.integers(4)],
        depth=int(rng.integers(2, 4)),
        min_leaf=int(rng.integers(5, 40)),
        min_split=[None, 120][rng.integers(2)],
        bins=[4, 10][rng.integers(2)],
    )
    assert_matches_reference(make_training_data(*sample, replicate_factors), model)


@pytest.mark.parametrize("is_binary", [True, False])
@pytest.mark.parametrize("name", REAL_COVARIATES)
def test_chaid_matches_reference_on_real_data(shared, name, is_binary):
    training = make_training_data(*load_real_sample(shared, name, is_binary=is_binary, size=1000))
    assert assert_matches_reference(training, ChaidModel()) > 2


@pytest.mark.parametrize("group_count", [2, 3, 5])
def test_bonferroni_multiplier_matches_enumeration(group_count):
    """Enumerate the groupings of five categories, numbering groups in order of first appearance."""
    groupings = [
        grouping
        for grouping in product(range(group_count), repeat=5)
        if list(dict.fromkeys(grouping)) == list(range(group_count))
    ]
    for covariate_type, ordered_count in [(NOMINAL, 0), (ORDINAL, 5), (FLOATING, 4)]:
        prefixes = [list(grouping[:ordered_count]) for grouping in groupings]
        expected = sum(prefix == sorted(prefix) for prefix in prefixes)
        log_multiplier = compute_log_bonferroni_multiplier(covariate_type, 5, group_count)
        assert math.exp(log_multiplier) == pytest.approx(expected)


@pytest.mark.parametrize("is_binary", [True, False])
def test_chaid_p_value_with_equal_weights_matches_scipy(is_binary):
    rng = np.random.default_rng(1)
    group = rng.integers(0, 2, 300)
    if is_binary:
        target = rng.random(300) < 0.4 + group / 10
        p_value = stats.chi2_contingency(pd.crosstab(group, target), correction=False).pvalue
    else:
        target = rng.normal(group / 5)
        p_value = stats.f_oneway(target[group == 0], target[group == 1]).pvalue
    training = make_training_data(pd.DataFrame({"x": group}), target, 17)
    assert count_splits(ChaidModel(alpha=float(p_value) * 0.9999), training) == 0
    assert count_splits(ChaidModel(alpha=float(p_value) * 1.0001), training) == 1


@pytest.mark.parametrize(
    ("values", "rules"),
    [
        (list("abcd"), ["x in {a, d}", "x in {b}", "x in {c}"]),
        ([1, 2, 3, 4], ["x <= 1", "x > 3", "1 < x <= 2", "2 < x <= 3"]),
        ([1, 2, 3, np.nan], ["(x <= 1 or x is missing)", "1 < x <= 2", "x > 2"]),
        ([1, 2, np.nan, 1], ["x <= 1", "x > 1", "x is missing"]),
    ],
)
def test_chaid_merges_only_categories_allowed_by_covariate_type(values, rules):
    responded = np.arange(100) < np.array([[20], [50], [80], [20]])
    training = make_training_data(pd.DataFrame({"x": np.repeat(values, 100)}), responded.ravel())
    assert predict_in_sample(ChaidModel(depth=1), training).classes.describe_classes() == rules


@pytest.mark.parametrize(("values", "unseen_value"), [(list("abc"), 3), ([1, 2, 3], np.nan)])
def test_chaid_assigns_unseen_value_to_heaviest_group(values, unseen_value):
    responded = (np.arange(100) < np.array([[20], [50], [80]])).ravel()
    frame = pd.DataFrame({"x": np.repeat(values, 100)})
    for heaviest_group, response_rate in enumerate([0.2, 0.5, 0.8]):
        weights = np.repeat(1 + (np.arange(3) == heaviest_group), 100)
        training = make_training_data(frame, responded, weights)
        new_case = replace(training.covariates.take([0]), values=np.array([[unseen_value]], float))
        prediction = ChaidModel().predict(training, new_case, STREAM)
        assert prediction.values == pytest.approx([response_rate])


def test_chaid_replicate_factor_equals_repeated_rows():
    frame, target, weights = make_synthetic_sample(3)
    replicate_factors = np.random.default_rng(0).integers(1, 4, len(frame))
    rows = np.repeat(np.arange(len(frame)), replicate_factors)
    repeated = make_training_data(frame.take(rows), target[rows], weights[rows])
    replicate = make_training_data(frame, target, weights, replicate_factors)
    np.testing.assert_allclose(
        predict_in_sample(ChaidModel(), replicate).values[rows],
        predict_in_sample(ChaidModel(), repeated).values,
    )


def test_chaid_type_1_error_is_alpha_when_weights_depend_on_covariate():
    rng = np.random.default_rng(0)
    in_stratum = np.arange(600) < 100
    weights = np.where(in_stratum, 20, 1) * rng.lognormal(0, 0.6, 600)
    training = make_training_data(pd.DataFrame({"x": in_stratum.astype(int)}), in_stratum, weights)
    null_samples = (
        replace(training, target=(rng.random(600) < 0.6).astype(float)) for _ in range(1500)
    )
    assert 0.035 < np.mean([count_splits(ChaidModel(), sample) for sample in null_samples]) < 0.065
