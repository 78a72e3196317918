"""A population with known response propensities, a sample from it, and studies fitted to that."""

from functools import cache

import numpy as np
import pandas as pd

import nrsim
from nrsim.base.arrays import expit

LOGISTIC_FIT = {"fit": "logistic"}
PHASES = {"screener": {"reveals": ["age"], "eligible": "home == 'occupied'"}, "interview": {}}


def compute_screener_propensities(frame):
    return expit(1.2 - 0.9 * (frame.region == "south").to_numpy())


def compute_interview_propensities(frame):
    return expit(0.04 * (frame.age.to_numpy() - 45) + 0.7 * (frame.region == "west").to_numpy())


@cache
def get_true_population():
    generator = np.random.default_rng(1)
    size = 60_000
    region = generator.choice(["north", "south", "west"], size)
    age = generator.integers(18, 80, size)
    home = np.where(generator.random(size) < 0.1 + 0.2 * (region == "south"), "vacant", "occupied")
    y = 20 + 0.5 * age + 8 * (region == "south") + generator.normal(0, 5, size)
    return pd.DataFrame({"region": region, "age": age, "home": home, "y": y})


@cache
def get_real_sample(has_screener=False):
    """Return a Poisson sample, with each variable missing where it would not be observed."""
    generator = np.random.default_rng(2)
    population = get_true_population()
    probabilities = np.where(population.region == "north", 0.15, 0.4)
    is_selected = generator.random(len(population)) < probabilities
    sample = population.assign(w=1 / probabilities)[is_selected]
    is_screened = generator.random(len(sample)) < compute_screener_propensities(sample)
    is_screened |= not has_screener
    is_fielded = is_screened & ((sample.home == "occupied") | (not has_screener))
    would_respond = generator.random(len(sample)) < compute_interview_propensities(sample)
    is_respondent = is_fielded & would_respond
    return sample.assign(
        screened=is_screened.astype(int),
        done=is_respondent.astype(int),
        home=sample.home.where(is_screened),
        age=sample.age.where(is_fielded),
        y=sample.y.where(is_respondent),
        psu=generator.integers(0, 20, len(sample)),
    ).reset_index(drop=True)


def make_fitted_study(
    directory, response=LOGISTIC_FIT, *, sample=None, population=(), scenario=(), **options
):
    """Write `sample` to `directory`, and return a study whose response is fitted to it.

    The study uses a pseudo-population unless `population` has a "frame".
    """
    has_screener = "phases" in options
    path = directory / "secret-name.parquet"
    if sample is not None:
        sample.to_parquet(path)
    elif not path.exists():
        get_real_sample(has_screener).to_parquet(path)
    population = {"covariates": ["region"] if has_screener else ["region", "age"]} | dict(
        population
    )
    if "frame" not in population:
        population = {"from_sample": "logistic", "size": 40_000} | population
    design = {"kind": "srs", "expected_sample": 300}
    responded = {"screener": "screened", "interview": "done"} if has_screener else "done"
    table = {
        "population": population,
        "sample": {"file": path, "weight": "w", "responded": responded, "strata": "region"},
        "outcomes": {"y": {}},
        "scenarios": {"s": {"design": design, "response": response} | dict(scenario)},
        "methods": {"unadjusted": {}},
    }
    return nrsim.Study(**table | options)
