"""The generating model keeps real structure of any form, and drops chance structure."""

import numpy as np
import pytest
from scipy.special import expit

from nrsim.base.random_streams import RandomStream
from nrsim.survey.covariates import CovariateColumn, Covariates
from nrsim.survey.models.cells import CellModel
from nrsim.survey.models.generating_model import fit_generating_model
from nrsim.survey.models.regression import LogisticModel, RidgeModel
from nrsim.survey.models.training import TrainingData

CASE_COUNT = 1500


def draw_covariates(rng, column_count=12, cluster_size=1):
    """Return normal covariates, of which the first half are constant within clusters."""
    clusters = np.arange(CASE_COUNT) // cluster_size
    values = rng.normal(size=(CASE_COUNT, column_count))
    values[:, : column_count // 2] = values[clusters, : column_count // 2]
    columns = tuple(CovariateColumn(f"x{index}") for index in range(column_count))
    return Covariates(values, columns, clusters, np.arange(CASE_COUNT))


def fit_target(model, covariates, target, **options):
    ones = np.ones(CASE_COUNT)
    is_binary = bool(np.isin(target, (0, 1)).all())
    training = TrainingData(covariates, target * 1.0, ones, is_binary, ones)
    return fit_generating_model(model, training, covariates, RandomStream((0,)), **options)


def test_fit_generating_model_drops_chance_structure():
    spreads, term_counts = [], []
    for seed in range(20):
        rng = np.random.default_rng(seed)
        fit = fit_target(LogisticModel(), draw_covariates(rng), rng.random(CASE_COUNT) < 0.4)
        spreads.append(fit.values.std())
        term_counts.append(len(fit.terms))
    unshrunk_spread = (0.4 * 0.6 * 12 / CASE_COUNT) ** 0.5
    assert np.mean(spreads) < unshrunk_spread / 4
    assert sum(term_counts) <= 1


@pytest.mark.parametrize("is_binary", [True, False])
def test_fit_generating_model_adds_interaction_that_base_model_lacks(is_binary):
    rng = np.random.default_rng(0)
    covariates = draw_covariates(rng)
    signs = np.sign(covariates.values[:, 2] * covariates.values[:, 7])
    means = 0.5 + 0.2 * signs
    target = rng.random(CASE_COUNT) < means if is_binary else rng.normal(means, 0.45)
    fit = fit_target(LogisticModel(), covariates, target)
    assert fit.terms == [(2, 7)]
    assert np.sqrt(np.mean((fit.values - means) ** 2)) < 0.2 / 2.5


def test_fit_generating_model_adds_main_effect_that_cells_lack():
    rng = np.random.default_rng(0)
    covariates = draw_covariates(rng)
    covariates.values[:, 0] = covariates.values[:, 0] > 0
    means = expit(covariates.values[:, 0] + 0.8 * covariates.values[:, 5])
    fit = fit_target(CellModel(columns=["x0"]), covariates, rng.random(CASE_COUNT) < means)
    assert np.corrcoef(fit.values, means)[0, 1] > 0.93


def test_fit_generating_model_attributes_cluster_effects_to_clusters():
    rng = np.random.default_rng(0)
    covariates = draw_covariates(rng, cluster_size=30)
    means = expit(rng.normal(0, 1, 50))[covariates.cluster_ids]
    target = rng.random(CASE_COUNT) < means
    assert fit_target(RidgeModel(), covariates, target).terms == []
    fit = fit_target(RidgeModel(), covariates, target, cluster_effects=True)
    assert np.corrcoef(fit.values, means)[0, 1] > 0.88
