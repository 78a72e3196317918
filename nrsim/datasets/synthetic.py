"""A seeded synthetic copy of the NHIS population, generated from conditional distributions.

Columns are generated sequentially, each from a table of its distribution given earlier columns.
A household is generated together with its first adult, who is the sample adult if it has one. Its
other adults are then generated conditionally on those values. `scripts/fit_synthetic.py` fits the
tables.
"""

import json
from importlib.resources import files
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from nrsim.base.arrays import FloatArray, IntArray

TABLES_FILE_NAME = "synthetic.json"
FIRST_ADULT_PREFIX = "first_"  # marks the first adult's columns in the other adults' tables


def generate_synthetic_nhis(seed: int) -> pd.DataFrame:
    """Generate about 60,000 adults in households, with the columns of `build_nhis_population`."""
    model = json.loads((files(__package__) / TABLES_FILE_NAME).read_text(encoding="utf-8"))
    rng = np.random.default_rng(seed)
    household_count = model["households"]
    first_adults = {"household": np.arange(1, household_count + 1)}
    _generate_columns(first_adults, model["household"], rng)
    adult_counts = first_adults["adults"]
    first_adults["household_size"] = adult_counts + first_adults["kids"]
    first_adults["family_type"] = 1 + (adult_counts > 1) + 2 * (first_adults["kids"] > 0)
    # `food_worry` is a household variable, although its table conditions on the first adult's age.
    household_columns = {*first_adults, "food_worry"}
    _generate_columns(first_adults, model["first_adult"], rng)

    household_indices = np.repeat(np.arange(household_count), adult_counts - 1)
    other_adults = {
        name if name in household_columns else FIRST_ADULT_PREFIX + name: values[household_indices]
        for name, values in first_adults.items()
    }
    household_starts = np.searchsorted(household_indices, household_indices)
    other_adults["position"] = 2 + np.arange(len(household_indices)) - household_starts
    _generate_columns(other_adults, model["other_adults"], rng)

    not_interviewed = np.zeros(len(household_indices), dtype=np.int64)
    columns = {
        name: np.concatenate([first_adults[name], other_adults.get(name, not_interviewed)])
        for name in model["columns"]
    }
    order = np.lexsort((-columns["age"], columns["household"]))
    return pd.DataFrame(
        {
            name: values[order].astype(np.int32 if name == "household" else np.int8)
            for name, values in columns.items()
        }
    )


def assign_bins(values: IntArray, cut_points: list[int]) -> IntArray:
    """Return each value's bin index. Each of `cut_points` is the lowest value of the next bin."""
    return np.searchsorted(cut_points, values, side="right")


def _generate_columns(
    columns: dict[str, IntArray], tables: list[dict[str, Any]], rng: np.random.Generator
) -> None:
    """Add one column to `columns` for each of `tables`, by inverse transform sampling.

    A table has a distribution for each cell, keyed by the bins of its first few conditioning
    columns. Each row uses the most specific cell that contains it.
    """
    for table in tables:
        conditions = table["given"]
        shape = [len(cut_points) + 1 for cut_points in conditions.values()]
        cell_lookup = np.zeros(shape, dtype=np.int16)
        # Coarser cells are listed first, so finer ones overwrite them.
        for cell_index, cell_key in enumerate(table["shares"]):
            cell_lookup[tuple(map(int, cell_key.split()))] = cell_index
        bins = tuple(assign_bins(columns[name], cuts) for name, cuts in conditions.items())
        cells = np.broadcast_to(cell_lookup[bins], len(columns["household"]))
        cdf = np.cumsum(list(table["shares"].values()), axis=1)
        cdf = cdf / cdf[:, -1:]
        uniforms = _draw_systematic_uniforms(cells, rng)
        value_indices = (uniforms[:, None] >= cdf[cells, :-1]).sum(axis=1)
        columns[table["column"]] = np.array(table["values"])[value_indices]


def _draw_systematic_uniforms(cells: NDArray[Any], rng: np.random.Generator) -> FloatArray:
    """Draw one uniform for each row: evenly spaced within each of `cells`, in random order.

    Each cell then reproduces its distribution almost exactly, whatever the seed.
    """
    permutation = rng.permutation(len(cells))
    order = permutation[np.argsort(cells[permutation], kind="stable")]
    cell_sizes = np.bincount(cells)
    cell_starts = np.cumsum(cell_sizes) - cell_sizes
    ranks = np.empty(len(cells))
    ranks[order] = np.arange(len(cells))
    random_starts = rng.random(len(cell_sizes))
    uniforms: FloatArray = (ranks - cell_starts[cells] + random_starts[cells]) / cell_sizes[cells]
    return uniforms
