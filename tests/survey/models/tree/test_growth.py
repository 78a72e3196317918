"""The survey tree's splits and rules, against a reference implementation and in edge cases."""

import subprocess
import sys

import numpy as np
import pytest

from tests.survey.models.tree.reference_tree import (
    COVARIATE_GENERATORS,
    TEST_NAMES,
    draw_clustered_noise,
    draw_covariate,
    fit_reference_tree,
    grow_tree,
)


def make_survey_arrays(seed, row_count=500):
    """Return a clustered, unequally weighted sample with every kind of covariate."""
    rng = np.random.default_rng(seed)
    covariates = {name: draw_covariate(name, rng, row_count) for name in COVARIATE_GENERATORS}
    columns = {name: column for name, (column, _) in covariates.items()}
    is_categorical = np.array([flag for _, flag in covariates.values()])
    cluster_ids, noise = draw_clustered_noise(rng, row_count)
    target = noise + 1.5 * np.nan_to_num(columns["with missing"], nan=rng.choice([-2, 2]))
    target += 2 * (columns["few categories"] == 1) + 2 * (np.abs(columns["continuous"] - 0.5) < 1)
    weights = rng.uniform(1, 4, row_count)
    return np.column_stack(list(columns.values())), is_categorical, target, weights, cluster_ids


def grow_unclustered_tree(columns, target, weights=None, is_categorical=False, **settings):
    row_count = len(target)
    values = np.array(columns, dtype=float).reshape(row_count, -1)
    return grow_tree(
        values,
        np.full(values.shape[1], is_categorical),
        np.array(target, float),
        np.ones(row_count) if weights is None else weights,
        np.arange(row_count),
        seed=0,
        **settings,
    )


def evaluate_condition(condition, columns):
    """Parse one condition of a leaf's rule, and return whether each row satisfies it."""
    if condition.startswith("("):
        alternatives = condition[1:-1].split(" or ")
        return np.logical_or(*(evaluate_condition(text, columns) for text in alternatives))
    match condition.split(" "):
        case [name, "in", *labels]:
            return np.isin(columns[name], [int(label.strip("{c,}")) for label in labels])
        case [name, "is", *words]:
            return np.isnan(columns[name]) == (words == ["missing"])
        case [name, "<=", upper]:
            return columns[name] <= float(upper)
        case [name, ">", lower]:
            return columns[name] > float(lower)
        case [lower, "<", name, "<=", upper]:
            return (columns[name] > float(lower)) & (columns[name] <= float(upper))
    raise AssertionError(condition)


@pytest.mark.slow
@pytest.mark.parametrize("test", TEST_NAMES)
def test_tree_matches_reference(test):
    compared_count = 0
    for seed in range(25):
        arrays = make_survey_arrays(seed, row_count=200)
        expected, p_values = fit_reference_tree(*arrays, test, np.random.default_rng(seed), 2000)
        if np.abs(p_values - 0.05).min() > 0.025:
            tree = grow_tree(*arrays, seed=seed, test=test)
            np.testing.assert_allclose(tree.leaf_means[tree.find_leaves(arrays[0])], expected)
            compared_count += len(tree.leaf_means) > 2
    assert compared_count >= 3


@pytest.mark.parametrize("seed", range(20))
def test_format_rules_selects_exactly_the_rows_of_each_leaf(seed):
    arrays = make_survey_arrays(seed, row_count=1500)
    values, is_categorical, target, weights, _ = arrays
    values[:, 3] = 1e9 * (seed % 2) + values[:, 3] / 3
    tree = grow_tree(*arrays, seed=seed, min_leaf=10, alpha=0.3)
    leaves = tree.find_leaves(values)
    assert len(tree.leaf_means) > 20
    assert tree.leaf_sizes.min() >= 10
    np.testing.assert_array_equal(np.bincount(leaves), tree.leaf_sizes)
    expected_means = np.bincount(leaves, weights * target) / np.bincount(leaves, weights)
    np.testing.assert_allclose(expected_means, tree.leaf_means)
    columns = {f"x{index}": column for index, column in enumerate(values.T)}
    labels = [[f"c{code}" for code in range(1000)] if flag else None for flag in is_categorical]
    for leaf, rule in enumerate(tree.format_rules(list(columns), labels)):
        masks = [evaluate_condition(condition, columns) for condition in rule.split(" and ")]
        np.testing.assert_array_equal(np.all(masks, axis=0), leaves == leaf, rule)


def test_format_rules_merges_bounds_and_uses_short_thresholds():
    age = np.repeat([18, 30, 31, 64.25, 65.75], 40)
    tree = grow_unclustered_tree(age, (age > 30) & (age < 65))
    assert tree.format_rules(["age"], [None]) == ["age <= 30", "30 < age <= 65", "age > 65"]
    assert tree.leaf_means.tolist() == [0.0, 1.0, 0.0]


def test_split_separates_adjacent_floats():
    column = np.repeat([0.1, np.nextafter(0.1, 1)], 50)
    assert grow_unclustered_tree(column, column > 0.1).leaf_sizes.tolist() == [50, 50]


@pytest.mark.parametrize(
    ("means", "rules"),
    [
        ([0, 1, 0], ["(x <= 1 or x is missing)", "x > 1"]),
        ([0, 1, 1], ["x <= 1", "(x > 1 or x is missing)"]),
        ([0, 0, 1], ["x is not missing", "x is missing"]),
    ],
)
@pytest.mark.parametrize("test", TEST_NAMES)
def test_split_groups_missing_values_with_similar_rows(test, means, rules):
    tree = grow_unclustered_tree(np.repeat([1, 2, np.nan], 50), np.repeat(means, 50), test=test)
    assert tree.format_rules(["x"], [None]) == rules
    assert tree.leaf_means[tree.find_leaves(np.array([[1], [2], [np.nan]]))].tolist() == means


@pytest.mark.parametrize("heavier_leaf", [0, 1])
def test_find_leaves_sends_unseen_values_to_heavier_child(heavier_leaf):
    target = np.repeat([0, 1], 50)
    weights = np.where(target == heavier_leaf, 2.0, 1.0)
    numeric_tree = grow_unclustered_tree(target, target, weights)
    assert numeric_tree.find_leaves(np.array([[np.nan]])).tolist() == [heavier_leaf]
    categorical_tree = grow_unclustered_tree(2 + 3 * target, target, weights, is_categorical=True)
    unseen_codes = np.array([[0.0], [3.0], [999.0]])
    assert categorical_tree.find_leaves(unseen_codes).tolist() == [heavier_leaf] * 3


def test_split_skips_constant_covariates_and_breaks_ties_by_column_order():
    column = np.linspace(0, 1, 200)
    columns = np.column_stack([np.ones(200), np.full(200, np.nan), -column, column])
    tree = grow_unclustered_tree(columns, column > 0.5)
    assert tree.format_rules("abcd", [None] * 4) == ["c <= -0.5", "c > -0.5"]


def test_node_of_twice_min_leaf_rows_is_leaf():
    column = np.repeat([0, 1], [20, 21])
    assert grow_unclustered_tree(column, column, min_leaf=20).leaf_sizes.tolist() == [20, 21]
    assert grow_unclustered_tree(column[:40], column[:40], min_leaf=20).leaf_sizes.tolist() == [40]


def test_node_is_leaf_if_selected_covariate_has_no_valid_cut():
    rare, weaker = np.arange(200) < 19, np.arange(200) < 60
    assert len(grow_unclustered_tree(weaker, rare, min_leaf=20).leaf_sizes) == 2
    both = np.column_stack([weaker, rare])
    assert len(grow_unclustered_tree(both, rare, min_leaf=20).leaf_sizes) == 1


@pytest.mark.parametrize("test", TEST_NAMES)
@pytest.mark.parametrize("row_count", [1, 2, 3, 500])
@pytest.mark.parametrize("constant", [0.0, 0.1, 1.0])
def test_constant_target_gives_one_leaf_with_exact_mean(test, row_count, constant):
    weights = np.random.default_rng(0).lognormal(size=row_count)
    target = np.full(row_count, constant)
    tree = grow_unclustered_tree(np.arange(row_count), target, weights, test=test, min_leaf=1)
    assert tree.leaf_means.tolist() == [constant]
    assert tree.format_rules(["x"], [None]) == ["all rows"]


def test_no_covariates_gives_weighted_mean():
    _, _, target, weights, cluster_ids = make_survey_arrays(0)
    values = np.empty((len(target), 0))
    tree = grow_tree(values, np.empty(0, bool), target, weights, cluster_ids, seed=2**63 - 1)
    assert tree.leaf_means == pytest.approx([np.average(target, weights=weights)])
    assert tree.find_leaves(np.empty((3, 0))).tolist() == [0, 0, 0]


def test_single_cluster_gives_no_split():
    column = np.arange(200.0)
    tree = grow_tree(column[:, None], [False], column, np.ones(200), np.zeros(200, int), seed=0)
    assert len(tree.leaf_means) == 1


@pytest.mark.parametrize("test", TEST_NAMES)
@pytest.mark.parametrize(
    ("weight_scale", "target_scale", "offset"),
    [(1e300, 1, 0), (1e-300, 1e200, 0), (1, 1e-200, 0), (1, 1, 1e9)],
)
def test_tree_is_invariant_to_units(test, weight_scale, target_scale, offset):
    values, is_categorical, target, weights, cluster_ids = make_survey_arrays(1)
    original = grow_tree(values, is_categorical, target, weights, cluster_ids, seed=0, test=test)
    target, weights = target * target_scale + offset, weights * weight_scale
    rescaled = grow_tree(values, is_categorical, target, weights, cluster_ids, seed=0, test=test)
    np.testing.assert_array_equal(rescaled.find_leaves(values), original.find_leaves(values))
    np.testing.assert_allclose(rescaled.leaf_means, original.leaf_means * target_scale + offset)


def test_tree_is_determined_by_seed_and_accepts_read_only_input():
    arrays = make_survey_arrays(2)
    for array in arrays:
        array.flags.writeable = False
    first, repeated, reseeded = (
        grow_tree(*arrays, seed=seed, alpha=0.3, permutations=10, min_leaf=5).leaf_means.tolist()
        for seed in (7, 7, 8)
    )
    assert first == repeated != reseeded


@pytest.mark.slow
def test_growth_module_imports_neither_pandas_nor_scikit_learn():
    code = "import sys, nrsim.survey.models.tree.growth; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"pandas", "sklearn"}.isdisjoint(modules)
