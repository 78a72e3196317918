"""The paper's formulas, and the large-sample figures that they imply for a population."""

import numpy as np
from scipy.special import expit

HIDDEN_UNDER_NMAR = ["education", "income", "kids", "family_type"]


def compute_outcome_probability(frame):
    male, young = 1 - frame.female, frame.age <= 30
    return (
        (2.2 - 0.1 * frame.education) * (frame.income == 1) * (frame.occupation > 0)
        - 0.04 * frame.kids
        + 0.0045 * (frame.age >= 46) * frame.age / 10
        + 0.06 * young
        + 0.3 * (frame.race == 2) * male * young
        + 0.065 * male
        - 0.12 * frame.female
        + 0.03 * (frame.race == 1)
        + 0.045 * (frame.race == 3) * frame.female
        + 0.0065 * (frame.alcohol - 2.5)
        + 0.005 * frame.cancer
        + 0.03
        * (
            frame.coronary_disease
            + frame.heart_attack
            + frame.heart_condition
            + frame.stroke
            + frame.copd
        )
        + 0.08 * frame.lung_cancer
        + 0.07 * frame.esophagus_cancer
        + 0.06 * frame.mouth_cancer
        + 0.045 * frame.asthma
        + 0.015 * frame.respiratory_allergy
        + 0.01 * frame.overweight
    ).clip(0, 1)


def compute_response_propensity(frame, education_effect, child_effect):
    young_man = (1 - frame.female) * (frame.age <= 30)
    return expit(
        0.432
        - education_effect * (frame.education < 13) * (frame.income == 1)
        - child_effect * frame.kids * frame.female
        + (0.3 / 50 - 0.0005) * frame.age
        - (0.15 * (frame.race == 2) + 0.1) * young_man
        + 0.1 * frame.female
        + 0.08 * (frame.family_type - 3)
        + 0.05 * frame.cancer
        + 1.5 * frame.lung_cancer
        + 1.45 * frame.esophagus_cancer
        + 1.4 * frame.mouth_cancer
        + 1.35 * frame.throat_cancer
        + 1.3 * frame.liver_cancer
        + 1.25 * frame.kidney_cancer
        - 0.1 * frame.family_work_limitation
        + 0.01 * frame.food_worry
        + 0.065 * frame.unable_to_work
        - 0.02 * frame.any_limitation
        - 0.05 * (frame.region == 2)
        - 0.045 * (frame.region == 3)
    )


def compute_expected_figures(population):
    """Return rates, relative biases and relative standard errors, all in percent."""
    frame = population.astype(float)
    probabilities = compute_outcome_probability(frame)
    mean = probabilities.mean()
    mar_propensities = compute_response_propensity(frame, 0.42, 0.1)
    nmar_propensities = compute_response_propensity(frame, 0.84, 0.6)

    def compute_relative_bias(weight):
        return np.average(probabilities, weights=weight) / mean - 1

    def compute_relative_standard_error(size_measure, expected_sample_size):
        """Return that of the Hájek mean under Poisson sampling of households, for a binary y."""
        inclusion = (
            (size_measure * expected_sample_size / size_measure.sum())
            .groupby(frame.household)
            .first()
        )
        squares = (probabilities - mean).groupby(frame.household).sum() ** 2
        squares += (probabilities * (1 - probabilities)).groupby(frame.household).sum()
        return np.sqrt(((1 / inclusion - 1) * squares).sum()) / probabilities.sum()

    cells = [
        frame.female,
        np.digitize(frame.age, [31, 46, 65]),
        frame.occupation > 0,
        frame.food_worry,
    ]
    visible = frame.drop(columns=["household", "household_size", *HIDDEN_UNDER_NMAR])
    visible = np.c_[
        np.ones(len(frame)), visible, frame.occupation > 0, frame.female * (frame.age < 46)
    ]
    linear_fit = visible @ np.linalg.solve(visible.T @ visible, visible.T @ nmar_propensities)
    figures = {
        "mean of p_y": mean,
        "spread of p_y": probabilities.std(),
        "MAR response rate": mar_propensities.mean(),
        "NMAR response rate": nmar_propensities.mean(),
        "MAR bias": compute_relative_bias(mar_propensities),
        "NMAR bias": compute_relative_bias(nmar_propensities),
        "NMAR bias within visible cells": compute_relative_bias(
            nmar_propensities / nmar_propensities.groupby(cells).transform("mean")
        ),
        "NMAR bias given all visible covariates": compute_relative_bias(
            nmar_propensities / linear_fit
        ),
        "standard error, equal probabilities": compute_relative_standard_error(
            0 * probabilities + 1, 630
        ),
        "standard error, by household size": compute_relative_standard_error(
            frame.household_size, 1100
        ),
    }
    return {name: 100 * value for name, value in figures.items()}
