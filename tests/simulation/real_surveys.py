"""A small stratified cluster sample with unequal weights, and studies that learn from it."""

import numpy as np
import pandas as pd
from scipy.special import expit

import nrsim
from nrsim.simulation.builder import SimulationBuilder
from nrsim.simulation.population import build_study_population

CELLS = {"kind": "nonresponse", "model": "cells", "covariates": ["region"]}
METHODS = {
    "current": {"steps": [CELLS]},
    "logistic": {"steps": [{"kind": "nonresponse", "model": "logistic"}]},
}


def make_survey(seed=0, *, renter_effect=1.2, psu_sd=0.0, psu_count=60):
    """Return a sample in which renters respond less, by `renter_effect`, and have a higher `y`."""
    rng = np.random.default_rng(seed)
    psu = np.repeat(np.arange(psu_count), rng.integers(10, 30, psu_count))
    size = len(psu)
    renter = rng.integers(0, 2, size)
    done = rng.random(size) < expit(0.8 - renter_effect * renter)
    y = 20 + 6 * renter + rng.normal(0, psu_sd, psu_count)[psu] + rng.normal(0, 4, size)
    answers = pd.DataFrame({"y": y, "smoker": (rng.random(size) < 0.2 + 0.3 * renter) * 1.0})
    return pd.DataFrame(
        {
            "stratum": psu // 3,
            "psu": psu,
            "w": (100 * np.exp(rng.normal(0, 0.6, size))).round(1),
            "region": rng.choice(["north", "south"], size),
            "renter": renter,
            "age": rng.integers(10, 80, size),
            "done": done * 1,
        }
    ).join(answers[done])


def make_survey_study(directory, survey=None, *, population=(), scenario=(), sample=(), **options):
    """Write `survey` to `directory`, and return a study with the design `from_sample`."""
    path = directory / "survey.parquet"
    (make_survey() if survey is None else survey).to_parquet(path)
    design = {"strata": "stratum", "cluster": "psu"}
    table = {
        "sample": {"file": path, "weight": "w", "responded": "done"} | design | dict(sample),
        "population": {
            "from_sample": "logistic",
            "size": 24_000,
            "covariates": ["region", "renter", "age"],
        }
        | dict(population),
        "outcomes": {"y": {}},
        "scenarios": {
            "s": {"design": {"kind": "from_sample"}, "response": {"fit": "ridge"}} | dict(scenario)
        },
        "methods": METHODS,
        "reference": "current",
    }
    return nrsim.Study(**table | options)


def build_survey_simulation(*arguments, **options):
    """Return the `SimulationBuilder` of a `make_survey_study`."""
    return SimulationBuilder(build_study_population(make_survey_study(*arguments, **options)).table)
