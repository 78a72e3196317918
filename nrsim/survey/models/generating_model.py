"""The model from which a pseudo-population's response or outcomes are generated.

Whatever this model contains becomes true in the simulation. If it kept the sample's chance
associations, they would reward the richest method, and if it had one method's form, it would reward
that method. So it starts from a base model that is shrunk by cross-validation, and then adds the
groupings of cases in which the residuals clearly differ from 0. It does not depend on the methods
that are compared, so adding a method to a study changes no other method's results.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy.special import logit, ndtri

from nrsim.base.arrays import FloatArray, IntArray, expit
from nrsim.base.random_streams import RandomStream
from nrsim.survey.covariates import Covariates
from nrsim.survey.models.model import Model
from nrsim.survey.models.training import TrainingData

CROSS_VALIDATION_FOLDS = 5
# The probability of adding any grouping when the base model is right.
FALSE_SELECTION_RATE = 0.01
MAX_SELECTION_STEPS = 12
# The bins of a numeric covariate on its own, and when it is crossed with others.
SINGLE_BIN_COUNT = 10
CROSSED_BIN_COUNT = 4
# Only this many covariates are crossed: those with the strongest association with the target.
MAX_CROSSED_COVARIATES = 25
# A crossing, or a set of cluster effects, needs this many training cases per cell on average.
MIN_MEAN_CELL_SIZE = 10
# Base predictions of a 0/1 target are kept this far from 0 and 1.
MIN_PROBABILITY = 1e-4
# The limit on one step's change in the log odds.
MAX_LOGIT_STEP = 3.0

type Term = tuple[int, ...]
"""A grouping of cases, as the ascending indices of the covariates that it crosses."""


class GeneratingFit(NamedTuple):
    """The result of `fit_generating_model`.

    Attributes:
        values: The prediction for each case, shape (cases,).
        terms: The groupings that were added to the base model.
    """

    values: FloatArray
    terms: list[Term]


class TermEncoder:
    """Assign cases to the cells of a `Term`, with numeric covariates binned at their quantiles.

    Args:
        training: The cases that determine the bins.
        covariates: The cases to encode, with the same columns.
    """

    def __init__(self, training: Covariates, covariates: Covariates) -> None:
        self._training = training
        self._covariates = covariates
        self._bins: dict[tuple[int, int], tuple[IntArray, int]] = {}

    def encode_term(self, term: Term) -> tuple[IntArray, int]:
        """Return each case's cell, and the number of possible cells."""
        bin_count = SINGLE_BIN_COUNT if len(term) == 1 else CROSSED_BIN_COUNT
        codes, cell_count = np.zeros(len(self._covariates), dtype=np.int64), 1
        for index in term:
            if (index, bin_count) not in self._bins:
                self._bins[index, bin_count] = self._bin_column(index, bin_count)
            column_codes, level_count = self._bins[index, bin_count]
            codes, cell_count = codes * level_count + column_codes, cell_count * level_count
        return codes, cell_count

    def _bin_column(self, index: int, bin_count: int) -> tuple[IntArray, int]:
        values = self._covariates.values[:, index]
        if categories := self._covariates.columns[index].categories:
            return values.astype(np.int64), len(categories)
        observed = self._training.values[:, index]
        has_missing = bool(np.isnan(observed).any())
        observed = observed[~np.isnan(observed)]
        edges = np.unique(observed)
        if len(edges) > 1.5 * bin_count:
            fractions = np.arange(1, bin_count + 1) / bin_count
            edges = np.unique(np.quantile(observed, fractions, method="inverted_cdf"))
        codes = np.searchsorted(edges[:-1], values)
        if has_missing:
            codes[np.isnan(values)] = len(edges)
        return codes, len(edges) + has_missing


def fit_generating_model(
    model: Model,
    training: TrainingData,
    covariates: Covariates,
    stream: RandomStream,
    *,
    grouping_only: Collection[str] = (),
    cluster_effects: bool = False,
) -> GeneratingFit:
    """Fit a shrunk `model` and any clear departures from it, and predict for `covariates`.

    Each step of a forward selection tests the residuals in the cells of every covariate, every pair
    of covariates, and every selected term crossed with one more. The most significant grouping is
    added, with shrunk cell effects, if it passes a Bonferroni test that allows for clustering.

    Args:
        model: The base model.
        training: The real sample's cases. Effects on a binary target are on the logit scale.
        covariates: The cases to predict for, with the same columns.
        stream: Seeds the base model and the folds.
        grouping_only: Covariates that the base model does not receive.
        cluster_effects: Whether to test for an effect of each cluster last. The `cluster_ids` of
            `covariates` must then be coded like those of `training`.
    """
    if np.ptp(training.target) == 0:
        return GeneratingFit(np.full(len(covariates), training.target_mean), [])
    base_names = [name for name in covariates.names if name not in grouping_only]
    fit = _AdditiveFit(training, *_fit_shrunk_base(model, training, covariates, base_names, stream))
    fit.add_effects(np.zeros(len(training.target), np.int64), np.zeros(len(covariates), np.int64))

    encoder = TermEncoder(training.covariates, training.covariates)
    prediction_encoder = TermEncoder(training.covariates, covariates)
    crossed_indices = _select_crossed_covariates(training, encoder)
    terms: list[Term] = []
    for _ in range(MAX_SELECTION_STEPS):
        candidates = _iter_candidates(len(covariates.columns), crossed_indices, terms)
        term = _select_term(fit, encoder, list(dict.fromkeys(candidates)))
        if term is None:
            break
        fit.add_effects(encoder.encode_term(term)[0], prediction_encoder.encode_term(term)[0])
        terms.append(term)

    clusters = training.covariates.cluster_ids
    if (
        cluster_effects
        and len(clusters) >= MIN_MEAN_CELL_SIZE * len(np.unique(clusters))
        and fit.compute_z_score(clusters) > -ndtri(FALSE_SELECTION_RATE)
    ):
        fit.add_effects(clusters, covariates.cluster_ids)
    return GeneratingFit(fit.predictions, list(dict.fromkeys(terms)))


class _AdditiveFit:
    """A predictor on the link scale, for the training cases and for the cases to predict for."""

    def __init__(self, training: TrainingData, fitted: FloatArray, predicted: FloatArray) -> None:
        self.training = training
        self._fitted = fitted
        self._predicted = predicted
        self._update_scores()

    @property
    def predictions(self) -> FloatArray:
        """The predictions on the target's scale."""
        return expit(self._predicted) if self.training.is_binary else self._predicted

    def compute_z_score(self, codes: IntArray, *, is_clustered: bool = False) -> float:
        """Return the score test of the cells `codes`, as a normal deviate (Wilson-Hilferty)."""
        totals, variances = self._sum_scores(codes, is_clustered=is_clustered)
        is_occupied = variances > 0
        cell_count = int(is_occupied.sum())
        if cell_count < 2:
            return -np.inf
        mean_square = float(np.mean(totals[is_occupied] ** 2 / variances[is_occupied]))
        spread = 2 / (9 * cell_count)
        return float((np.cbrt(mean_square) - 1 + spread) / np.sqrt(spread))

    def add_effects(self, codes: IntArray, prediction_codes: IntArray) -> None:
        """Add one Newton step for each cell, shrunk by empirical Bayes unless there is one cell."""
        totals, variances = self._sum_scores(codes)
        cells = np.flatnonzero(variances)
        information = np.bincount(codes, self._information)[cells]
        steps = totals[cells] / information
        if len(cells) > 1:
            precisions = information**2 / variances[cells]
            prior_variance = max((precisions @ steps**2 - len(cells)) / precisions.sum(), 0)
            steps *= prior_variance / (prior_variance + 1 / precisions)
        if self.training.is_binary:
            steps = steps.clip(-MAX_LOGIT_STEP, MAX_LOGIT_STEP)
        effects = np.zeros(max(codes.max(), prediction_codes.max()) + 1)
        effects[cells] = steps
        self._fitted = self._fitted + effects[codes]
        self._predicted = self._predicted + effects[prediction_codes]
        self._update_scores()

    def _update_scores(self) -> None:
        training = self.training
        weights = training.normalized_weights
        means = expit(self._fitted) if training.is_binary else self._fitted
        residuals = training.target - means
        self._scores = weights * residuals
        if training.is_binary:
            self._information = weights * (means * (1 - means)).clip(min=1e-12)
            self._model_variances = weights * self._information
        else:
            self._information = weights
            self._model_variances = weights**2 * np.average(residuals**2, weights=weights)

    def _sum_scores(
        self, codes: IntArray, *, is_clustered: bool = False
    ) -> tuple[FloatArray, FloatArray]:
        """Return each cell's total score, and the largest of its variance estimates.

        The model-based variance is too small for rare events and heavy tails, and the empirical
        ones are for small cells.
        """
        variances = np.maximum(
            np.bincount(codes, self._model_variances), np.bincount(codes, self._scores**2)
        )
        if is_clustered:
            clusters = self.training.covariates.cluster_ids
            keys, key_codes = np.unique_inverse(clusters * len(variances) + codes)
            cluster_totals = np.bincount(key_codes, self._scores)
            variances = np.maximum(variances, np.bincount(keys % len(variances), cluster_totals**2))
        return np.bincount(codes, self._scores).astype(np.float64), variances


def _fit_shrunk_base(
    model: Model,
    training: TrainingData,
    covariates: Covariates,
    names: list[str],
    stream: RandomStream,
) -> tuple[FloatArray, FloatArray]:
    """Return the link-scale predictions of `model` for `training` and for `covariates`.

    Their deviations from the mean are multiplied by the slope of the target on its cross-validated
    predictions (van Houwelingen and le Cessie 1990), limited to [0, 1].
    """
    inputs = training.covariates.select_columns(names)
    case_count = len(inputs)
    if len(np.unique(inputs.cluster_ids)) < 2 * CROSS_VALIDATION_FOLDS:
        inputs = replace(inputs, cluster_ids=np.arange(case_count))
    training = replace(training, covariates=inputs)
    cross_fitted = model.model_copy(update={"folds": CROSS_VALIDATION_FOLDS})
    deviations = cross_fitted.predict(training, inputs, stream).values
    deviations = deviations - np.average(deviations, weights=training.weights)
    weighted = training.weights * deviations
    slope = np.clip(weighted @ training.target / max(float(weighted @ deviations), 1e-300), 0, 1)

    # One fit predicts for both sets of cases.
    stacked = np.vstack([inputs.values, covariates.select_columns(names).values])
    indices = np.arange(len(stacked))
    all_cases = Covariates(stacked, inputs.columns, indices, indices)
    values = model.model_copy(update={"folds": 0}).predict(training, all_cases, stream).values
    center = training.target_mean
    if training.is_binary:
        values, center = logit(values.clip(MIN_PROBABILITY, 1 - MIN_PROBABILITY)), logit(center)
    values = center + slope * (values - center)
    return values[:case_count], values[case_count:]


def _select_crossed_covariates(training: TrainingData, encoder: TermEncoder) -> list[int]:
    """Return the ascending indices of up to `MAX_CROSSED_COVARIATES` covariates."""
    center = logit(training.target_mean) if training.is_binary else training.target_mean
    constant = np.full(len(training.target), center)
    fit = _AdditiveFit(training, constant, constant)
    indices = range(len(training.covariates.columns))
    z_scores = [fit.compute_z_score(encoder.encode_term((index,))[0]) for index in indices]
    return sorted(np.argsort(z_scores, kind="stable")[-MAX_CROSSED_COVARIATES:].tolist())


def _iter_candidates(
    covariate_count: int, crossed_indices: list[int], selected: list[Term]
) -> Iterator[Term]:
    yield from ((index,) for index in range(covariate_count))
    yield from combinations(crossed_indices, 2)
    for term in selected:
        yield from (tuple(sorted({*term, index})) for index in crossed_indices)


def _select_term(fit: _AdditiveFit, encoder: TermEncoder, candidates: list[Term]) -> Term | None:
    """Return the most significant of `candidates`, or None if none is significant."""
    max_cell_count = len(fit.training.target) / MIN_MEAN_CELL_SIZE
    critical_value = -ndtri(FALSE_SELECTION_RATE / max(len(candidates), 1))
    z_scores = {}
    for term in candidates:
        codes, cell_count = encoder.encode_term(term)
        is_testable = len(term) == 1 or cell_count <= max_cell_count
        # The test that ignores clustering is faster, and never less significant.
        if is_testable and fit.compute_z_score(codes) > critical_value:
            z_scores[term] = fit.compute_z_score(codes, is_clustered=True)
    best = max(z_scores, key=z_scores.__getitem__, default=None)
    return best if best and z_scores[best] > critical_value else None
