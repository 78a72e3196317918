"""A frame unlike the paper's: text categories, continuous and missing values, uneven clusters."""

from typing import Any

import numpy as np
import pandas as pd

import nrsim

COVARIATES = ["district", "sector", "tenure", "age", "income", "rooms", "distance", "owner"]
RAKING_MARGINS = ["sector", ["owner", "age_group"]]
RESPONSE = {"expression": "0.02*age - 0.03*distance + 0.4*(tenure == 'own')", "rate": 0.6}


def make_register(row_count: int, seed: int = 5) -> pd.DataFrame:
    """Generate a population register of `row_count` people, clustered by address."""
    rng = np.random.default_rng(seed)
    address = np.sort(rng.integers(row_count * 2 // 5, size=row_count))

    def draw_by_address(values: np.ndarray) -> np.ndarray:
        return rng.choice(values, address[-1] + 1)[address]

    income = rng.lognormal(10, 0.7, row_count).round()
    frame = pd.DataFrame(
        {
            "address": address,
            "district": draw_by_address(np.array([f"district {n}" for n in range(40)])),
            "sector": rng.choice(["farming", "industry", "services", "none"], row_count),
            "tenure": draw_by_address(np.array(["own", "rent", "social"])),
            "age": rng.integers(18, 95, row_count),
            "income": np.where(rng.random(row_count) < 0.08, np.nan, income),
            "rooms": draw_by_address(np.arange(1, 9)),
            "distance": rng.gamma(2, 5, row_count).round(3),
            "owner": rng.integers(2, size=row_count),
        }
    )
    return frame.assign(spending=(income**0.8 * rng.lognormal(0, 0.4, row_count)).round(2))


def make_study(
    population: Any, size: int, methods: dict, design: dict | None = None, **study_keys: Any
) -> nrsim.Study:
    """Return a study with a Bernoulli sample of `size`, whose keys `design` overrides."""
    source = {"frame" if isinstance(population, pd.DataFrame) else "file": population}
    design = {"kind": "bernoulli", "expected_sample": size} | (design or {})
    scenario = {
        "design": {key: value for key, value in design.items() if value},
        "response": RESPONSE,
    }
    defaults = {
        "population": source | {"cluster": "address", "covariates": COVARIATES},
        "derive": {"age_group": "band(age, 30, 45, 65)"},
        "outcomes": {"spending": {}},
        "scenarios": {"MAR": scenario},
    }
    return nrsim.Study(methods=methods, **defaults | study_keys)
