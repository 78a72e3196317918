"""A synthetic population of counties and households, for a survey with a screener."""

from functools import cache

import numpy as np
import pandas as pd

import nrsim

STAGES = [
    {"kind": "pps", "unit": "county", "strata": "region", "size": "homes", "take": 30},
    {"kind": "srs", "unit": "household", "take": 12},
    {"kind": "srs", "take": 2},
]
PHASES = {"screener": {"reveals": ["age", "female"], "eligible": "occupied"}, "interview": {}}
RESPONSE_MECHANISMS = [
    {
        "phase": "screener",
        "level": "household",
        "expression": "-0.8*urban + 0.2*rooms",
        "rate": 0.7,
    },
    {"phase": "interview", "expression": "0.02*age + 0.5*female", "rate": 0.7},
]
SCREENER_STEP = {"kind": "nonresponse", "phase": "screener", "model": "logistic"}
INTERVIEW_STEP = {"kind": "nonresponse", "model": "logistic"}


@cache
def _generate_population(counties, seed):
    rng = np.random.default_rng(seed)
    household_counts = rng.integers(20, 60, counties)
    county = np.repeat(np.arange(counties), household_counts)
    frame = pd.DataFrame(
        {
            "county": county,
            "region": rng.choice(["east", "north", "west"], counties)[county],
            "homes": household_counts[county],
            "household": np.arange(len(county)),
            "urban": (rng.random(len(county)) < rng.beta(5, 5, counties)[county]).astype(int),
            "rooms": rng.integers(1, 8, len(county)),
            "occupied": (rng.random(len(county)) < 0.85).astype(int),
            "spend": rng.normal(0, 0.7, counties)[county] + rng.normal(0, 2, len(county)),
        }
    )
    frame = frame.loc[frame.index.repeat(rng.integers(1, 5, len(frame)) ** frame["occupied"])]
    age, female = rng.integers(18, 90, len(frame)), rng.integers(0, 2, len(frame))
    spend = frame["spend"] + 0.3 * age + 4 * female + 2 * frame["rooms"] + 6 * frame["urban"]
    frame = frame.assign(age=age, female=female, spend=spend + rng.normal(0, 3, len(frame)))
    frame = frame.astype({"age": float, "female": float}).reset_index(drop=True)
    frame.loc[frame["occupied"] == 0, ["age", "female", "spend"]] = np.nan  # vacant households
    return frame


def make_multistage_population(counties=100, seed=0):
    """Return a frame with a row for each person, and one for each vacant household."""
    return _generate_population(counties, seed).copy()


def make_multistage_study(
    methods, *, frame=None, design=STAGES, response=RESPONSE_MECHANISMS, population=(), **study_keys
):
    """Return a study with two response phases and one scenario, named "s"."""
    frame = make_multistage_population() if frame is None else frame
    table = {
        "population": {"frame": frame, "cluster": "household", "covariates": ["urban", "rooms"]}
        | dict(population),
        "outcomes": {"spend": {}},
        "phases": PHASES,
        "scenarios": {"s": {"design": design, "response": response}},
        "methods": methods,
    }
    return nrsim.Study(**table | study_keys)
