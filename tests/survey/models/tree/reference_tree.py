"""A numpy reference implementation of the survey tree with no shortcuts, and data generators."""

import math

import numpy as np

from nrsim.survey.models.survey_tree import SurveyTreeModel
from nrsim.survey.models.tree.growth import grow_survey_tree

TEST_NAMES = ["permutation", "sign-flip"]


def grow_tree(*arrays, seed, **settings):
    """Call nrsim's own `grow_survey_tree`, with its settings as keywords."""
    return grow_survey_tree(*arrays, SurveyTreeModel(**settings), seed)


def compute_statistics(column, is_categorical, scores):
    """Return the test statistic of `column` for each row of `scores`."""
    # Missing values sort last.
    order = np.argsort(column, kind="stable")
    values, starts = np.unique(column[order], return_index=True)
    totals = np.add.reduceat(np.atleast_2d(scores)[:, order], starts, axis=1)
    if is_categorical:
        return np.abs(totals).sum(axis=1) / 2
    orderings = [totals, np.roll(totals, 1, axis=1)] if np.isnan(values[-1]) else [totals]
    return np.max([np.abs(ordering.cumsum(axis=1)).max(axis=1) for ordering in orderings], axis=0)


def compute_scores(target, weights):
    return weights * (target - np.average(target, weights=weights))


def resample_scores(scores, weights, cluster_ids, test, draw_count, rng):
    """Return `draw_count` resamples of `scores` under the null hypothesis of `test`."""
    if test == "permutation":
        return rng.permuted(np.tile(scores, (draw_count, 1)), axis=1)
    signs = rng.choice([-1.0, 1.0], (draw_count, cluster_ids.max() + 1))
    flipped = signs[:, cluster_ids] * scores
    return flipped - weights * flipped.sum(axis=1, keepdims=True) / weights.sum()


def compute_p_value(column, is_categorical, scores, resampled_scores):
    observed = compute_statistics(column, is_categorical, scores)[0]
    resampled = compute_statistics(column, is_categorical, resampled_scores)
    return np.mean(resampled >= observed - 1e-9 * np.abs(scores).sum())


def find_best_split(column, is_categorical, target, weights, min_leaf):
    """Try every cut, and return the mask of one side of the best; or None if none is valid."""
    values = np.unique(column[~np.isnan(column)])
    if is_categorical:
        values = sorted(values, key=lambda value: target[column == value].mean())
        masks = [np.isin(column, values[:size]) for size in range(1, len(values))]
    else:
        masks = [column <= value for value in values]
        masks += [mask | np.isnan(column) for mask in masks]

    def compute_error(mask):
        mean = np.average(target[mask], weights=weights[mask])
        return np.sum(weights[mask] * (target[mask] - mean) ** 2)

    masks = [mask for mask in masks if min(mask.sum(), (~mask).sum()) >= min_leaf]
    return min(masks, key=lambda mask: compute_error(mask) + compute_error(~mask), default=None)


def fit_reference_tree(values, is_categorical, target, weights, cluster_ids, test, rng, draw_count):
    """Return each row's leaf mean at alpha = 0.05, and every p-value that determined the tree."""
    min_leaf = math.ceil(len(target) ** 0.55)
    fitted = np.empty(len(target))
    p_values = []

    def split_node(rows):
        fitted[rows] = np.average(target[rows], weights=weights[rows])
        if len(rows) <= 2 * min_leaf:
            return
        scores = compute_scores(target[rows], weights[rows])
        resampled = resample_scores(scores, weights[rows], cluster_ids[rows], test, draw_count, rng)
        covariates = list(zip(values[rows].T, is_categorical, strict=True))
        covariates.sort(key=lambda covariate: -compute_statistics(*covariate, scores)[0])
        for covariate in covariates:
            p_values.append(compute_p_value(*covariate, scores, resampled))
            if p_values[-1] <= 0.05:
                mask = find_best_split(*covariate, target[rows], weights[rows], min_leaf)
                if mask is not None:
                    split_node(rows[mask])
                    split_node(rows[~mask])
                return

    split_node(np.arange(len(target)))
    return fitted, np.array(p_values)


# For each kind of covariate: whether it is categorical, and a function that draws n values.
COVARIATE_GENERATORS = {
    "binary": (False, lambda rng, n: rng.random(n) < rng.uniform(0.1, 0.9)),
    "rare binary": (False, lambda rng, n: rng.permutation(n) < rng.integers(1, 20)),
    "tied": (False, lambda rng, n: rng.poisson(rng.uniform(0.2, 4), n)),
    "continuous": (False, lambda rng, n: rng.normal(size=n)),
    "with missing": (
        False,
        lambda rng, n: np.where(rng.random(n) < 0.3, np.nan, rng.normal(size=n).round(1)),
    ),
    "few categories": (True, lambda rng, n: rng.choice(4, n, p=[0.1, 0.6, 0.28, 0.02])),
    "rare categories": (True, lambda rng, n: np.minimum(rng.zipf(rng.uniform(1.3, 4), n), 999)),
    "many categories": (True, lambda rng, n: rng.integers(0, rng.integers(10, 1000), n)),
}
WEIGHT_GENERATORS = {
    "equal": lambda rng, n: np.ones(n),
    "two strata": lambda rng, n: np.where(rng.random(n) < 0.1, 10.0, 1.0),
    "skewed": lambda rng, n: rng.lognormal(0, 1.5, n),
}
TARGET_TRANSFORMS = {
    "binary": lambda latent: (latent > -0.4).astype(float),
    "rare": lambda latent: (latent > 1.7).astype(float),
    "normal": lambda latent: latent,
    "skewed": lambda latent: np.exp(1.5 * latent),
}


def draw_covariate(name, rng, row_count):
    """Return a random column of the kind `name`, and whether it is categorical."""
    is_categorical, generator = COVARIATE_GENERATORS[name]
    return generator(rng, row_count).astype(float), is_categorical


def draw_clustered_noise(rng, row_count):
    """Return cluster ids, and normal noise with an intracluster correlation of 0.5.

    The clusters have unequal sizes, and their ids are unsorted and not consecutive.
    """
    cluster_ids = 3 * (row_count / 2 * rng.random(row_count) ** 1.5).astype(np.int64)
    cluster_effects = rng.normal(size=cluster_ids.max() + 1)[cluster_ids]
    return cluster_ids, (cluster_effects + rng.normal(size=row_count)) / math.sqrt(2)
