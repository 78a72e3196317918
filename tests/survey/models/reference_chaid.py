"""A slow reference implementation of CHAID, on individual cases and with scipy's distributions."""

import math
from itertools import combinations

import numpy as np
from scipy import special

TIE_TOLERANCE = 1e-9


def bin_column(column, is_nominal, replicate_factors, bin_count):
    """Return each case's category, which is infinite for a missing number."""
    is_observed = ~np.isnan(column)
    upper_bounds = np.unique(column[is_observed])
    if not is_nominal and len(upper_bounds) > bin_count:
        counts = np.array([replicate_factors[column <= value].sum() for value in upper_bounds])
        cdf = counts / replicate_factors[is_observed].sum()
        probabilities = np.arange(1, bin_count + 1) / bin_count
        upper_bounds = np.unique([upper_bounds[cdf >= p - 1e-12][0] for p in probabilities])
    return np.where(is_observed, np.searchsorted(upper_bounds, column), np.inf)


def compute_bonferroni_multiplier(covariate_type, category_count, group_count):
    if covariate_type == "nominal":
        return special.stirling2(category_count, group_count, exact=True)
    if covariate_type == "ordinal":
        return math.comb(category_count - 1, group_count - 1)
    missing_alone = math.comb(category_count - 2, group_count - 2)
    return missing_alone + group_count * math.comb(category_count - 2, group_count - 1)


def compute_log_p_value(groups, training):
    """Test whether the target has the same mean in all `groups`, which are arrays of rows."""
    target, weights, factors = training.target, training.weights, training.replicate_factors
    if np.ptp(target[np.concatenate(groups)]) == 0:
        return 0.0
    sizes = np.array(
        [weights[rows].sum() ** 2 / (weights[rows] ** 2 / factors[rows]).sum() for rows in groups]
    )
    means = np.array([np.average(target[rows], weights=weights[rows]) for rows in groups])
    between_df = len(groups) - 1
    if training.is_binary:
        table = np.column_stack([sizes * means, sizes * (1 - means)])
        expected = np.outer(table.sum(axis=1), table.sum(axis=0)) / table.sum()
        return math.log(special.chdtrc(between_df, ((table - expected) ** 2 / expected).sum()))
    variances = [
        np.average((target[rows] - mean) ** 2, weights=weights[rows])
        for rows, mean in zip(groups, means, strict=True)
    ]
    within_df = sizes.sum() - len(groups)
    if within_df < TIE_TOLERANCE:
        return 0.0
    between_squares = sizes @ (means - np.average(means, weights=sizes)) ** 2
    f_statistic = between_squares / between_df / max(sizes @ variances / within_df, 1e-300)
    return math.log(max(special.fdtrc(between_df, within_df, f_statistic), 1e-300))


def find_first_maximum(candidates, key):
    """Return the first of `candidates` whose `key` is tied with the largest."""
    scores = np.array([key(candidate) for candidate in candidates])
    return candidates[np.argmax(scores >= scores.max() - TIE_TOLERANCE)]


def merge_categories(rows, categories, is_nominal, training, settings):
    """Return the groups of a node's `rows`, and the log of their adjusted p-value."""
    present = np.unique(categories[rows])
    groups = [rows[categories[rows] == category] for category in present]
    covariate_type = "nominal" if is_nominal else "floating" if np.isinf(present[-1]) else "ordinal"

    def compute_pair_log_p(pair):
        return compute_log_p_value([groups[index] for index in pair], training)

    while len(groups) > 1:
        pairs = [
            (first, second)
            for first, second in combinations(range(len(groups)), 2)
            if is_nominal or second == first + 1 or np.isinf(categories[groups[second]]).all()
        ]
        pair = find_first_maximum(pairs, compute_pair_log_p)
        if len(groups) == 2 or compute_pair_log_p(pair) <= math.log(settings.alpha_merge):
            sizes = np.array([training.replicate_factors[group].sum() for group in groups])
            if sizes.min() >= settings.min_leaf - TIE_TOLERANCE:
                multiplier = compute_bonferroni_multiplier(
                    covariate_type, len(present), len(groups)
                )
                return groups, compute_log_p_value(groups, training) + math.log(multiplier)
            smallest = find_first_maximum(range(len(groups)), (-sizes).item)
            pairs = [pair for pair in pairs if smallest in pair]
            pair = find_first_maximum(pairs, compute_pair_log_p)
        groups[pair[0]] = np.concatenate([groups[pair[0]], groups.pop(pair[1])])
    return groups, math.inf


def find_leaf_members(training, settings):
    """Grow a tree with the `settings` of a `ChaidModel`, and return each leaf's rows."""
    covariates, factors = training.covariates, training.replicate_factors
    columns = [
        (bin_column(column, is_nominal, factors, settings.bins), is_nominal)
        for column, is_nominal in zip(
            covariates.values.T, covariates.category_counts > 0, strict=True
        )
    ]

    def split_node(rows, depth):
        if depth == settings.depth or factors[rows].sum() < (settings.min_split or 0):
            return [rows]
        splits = [merge_categories(rows, *column, training, settings) for column in columns]
        groups, log_p = find_first_maximum(splits, lambda split: -split[1])
        if log_p > math.log(settings.alpha):
            return [rows]
        return [leaf for group in groups for leaf in split_node(group, depth + 1)]

    return split_node(np.arange(len(covariates)), 0)
