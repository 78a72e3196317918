"""Find the covariates that account for a method's bias, or that could lower its variance."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import chdtrc

from nrsim.base.arrays import FloatArray
from nrsim.survey.covariates import Covariates
from nrsim.survey.models.generating_model import Term, TermEncoder
from nrsim.survey.partition import compute_class_means

# A term explains none of an outcome's variance unless its cell means differ at this level.
SIGNIFICANCE_LEVEL = 0.001


class TermEffect(NamedTuple):
    """What one covariate, or one crossing of covariates, explains of an outcome.

    Attributes:
        names: The covariates.
        bias_share: The fraction of the bias of the outcome's mean that is due to the imbalance of
            the term's cells.
        variance_share: The adjusted R-squared of the outcome on those cells.
    """

    names: tuple[str, ...]
    bias_share: float
    variance_share: float


def compute_term_effects(
    covariates: Covariates,
    interactions: Sequence[Term],
    outcome: FloatArray,
    weights: FloatArray,
    reference_weights: FloatArray,
) -> list[TermEffect]:
    """Return the effect of each covariate and of each of `interactions`.

    With each cell's share a of `weights`, its share b of `reference_weights` and its mean outcome
    m, a term accounts for sum((a - b) m) of the difference between the two weighted means.

    Args:
        covariates: The respondents' covariates.
        interactions: Crossings of those covariates.
        outcome: The respondents' values.
        weights: The final weights of the method.
        reference_weights: Final weights that are taken to be unbiased.
    """
    positive_weights = abs(reference_weights).clip(min=1e-300)
    deviations = outcome - np.average(outcome, weights=positive_weights)
    variance = np.average(deviations**2, weights=positive_weights)
    imbalances = weights / weights.sum() - reference_weights / reference_weights.sum()
    bias = imbalances @ deviations
    effective_size = positive_weights.sum() ** 2 / (positive_weights @ positive_weights)
    encoder = TermEncoder(covariates, covariates)
    effects = []
    for term in dict.fromkeys(
        [*((index,) for index in range(len(covariates.columns))), *interactions]
    ):
        cells, codes = np.unique_inverse(encoder.encode_term(term)[0])
        means = compute_class_means(codes, deviations, positive_weights)[codes]
        r_squared = np.average(means**2, weights=positive_weights) / variance if variance else 0
        is_significant = chdtrc(len(cells) - 1, effective_size * r_squared) < SIGNIFICANCE_LEVEL
        effects.append(
            TermEffect(
                tuple(covariates.columns[index].name for index in term),
                float(imbalances @ means / bias) if bias else 0.0,
                float(r_squared - (len(cells) - 1) / effective_size) if is_significant else 0.0,
            )
        )
    return effects
