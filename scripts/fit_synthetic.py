"""Fit the tables that the synthetic population is drawn from.

    nrsim nhis data/2017 --year 2017 --download --out data/nhis-2017.parquet
    python scripts/fit_synthetic.py data/nhis-2017.parquet

Each table is one column's distribution within cells of earlier columns. To limit disclosure, the
tables contain no counts, no cell of fewer than MIN_CELL_SIZE adults, and no proportion that is
based on fewer than MIN_VALUE_COUNT adults.
"""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from nrsim.base.arrays import IntArray
from nrsim.datasets import synthetic
from nrsim.datasets.nhis_variables import POPULATION_COLUMNS, SAMPLE_ADULT_COLUMNS
from nrsim.datasets.synthetic import FIRST_ADULT_PREFIX, assign_bins

MIN_CELL_SIZE = 50
MIN_VALUE_COUNT = 5
PROPORTION_SCALE = 1000  # proportions are stored per thousand

# Cut points: the lowest value of each bin after the first. They include the paper's thresholds.
BINARY_CUTS = [1]
AGE_CUTS = [25, 31, 38, 46, 56, 65, 75]
COARSE_AGE_CUTS = [31, 46, 65]
OLDER_AGE_CUTS = [46, 65, 75]
EDUCATION_CUTS = [1, 9, 13, 15, 18, 19]
DEGREE_CUTS = [13, 15, 18]
INCOME_CUTS = [1, 2, 3, 4]
LOW_INCOME_CUTS = [1, 2]  # unknown, under $35,000, the rest
RACE_CUTS = [2, 3, 4, 5]
COARSE_RACE_CUTS = [2, 3]
REGION_CUTS = [2, 3, 4]
ADULT_COUNT_CUTS = [2, 3]
CHILD_COUNT_CUTS = [1, 2, 3]

# For each column, its conditioning columns and their cut points. A cell that is too small drops
# conditions from the right, so a condition that makes some values impossible is listed first.
TableSpecs = dict[str, dict[str, list[int]]]
CellKey = tuple[int, ...]  # the bin indices of the first few conditions
HOUSEHOLD_TABLES: TableSpecs = {
    "adults": {},
    "kids": {"adults": [2, 3, 4, 5]},
    "region": {"adults": ADULT_COUNT_CUTS, "kids": BINARY_CUTS},
    "income": {"adults": [2, 3, 4], "kids": CHILD_COUNT_CUTS, "region": REGION_CUTS},
    "family_work_limitation": {
        "income": INCOME_CUTS,
        "kids": BINARY_CUTS,
        "adults": ADULT_COUNT_CUTS,
    },
}
LIMITATION_TABLES: TableSpecs = {
    "unable_to_work": {
        "family_work_limitation": BINARY_CUTS,
        "adults": ADULT_COUNT_CUTS,
        "age": COARSE_AGE_CUTS,
        "income": LOW_INCOME_CUTS,
    },
    "any_limitation": {
        "unable_to_work": BINARY_CUTS,
        "family_work_limitation": BINARY_CUTS,
        "age": OLDER_AGE_CUTS,
    },
}
ILLNESS_CONDITIONS = {
    "sample_adult": BINARY_CUTS,
    "age": OLDER_AGE_CUTS,
    "any_limitation": BINARY_CUTS,
}
CANCER_SITES = ("esophagus", "mouth", "lung", "throat", "liver", "kidney")
FIRST_ADULT_TABLES: TableSpecs = {
    "sample_adult": {"income": INCOME_CUTS, "adults": ADULT_COUNT_CUTS, "kids": BINARY_CUTS},
    "age_band": {
        "kids": [1, 2],
        "adults": ADULT_COUNT_CUTS,
        "income": LOW_INCOME_CUTS,
        "family_work_limitation": BINARY_CUTS,
    },
    "age": {"age_band": AGE_CUTS},
    "female": {
        "adults": [2],
        "kids": BINARY_CUTS,
        "income": LOW_INCOME_CUTS,
        "age": COARSE_AGE_CUTS,
    },
    "race": {"income": LOW_INCOME_CUTS, "kids": BINARY_CUTS, "region": REGION_CUTS, "adults": [2]},
    "education_band": {
        "income": INCOME_CUTS,
        "kids": [1, 3],
        "adults": [2],
        "age": [25, 65],
        "family_work_limitation": BINARY_CUTS,
    },
    "education": {"education_band": EDUCATION_CUTS, "income": LOW_INCOME_CUTS},
    "food_worry": {
        "income": INCOME_CUTS,
        "kids": BINARY_CUTS,
        "age": [65],
        "family_work_limitation": BINARY_CUTS,
    },
    **LIMITATION_TABLES,
    "has_occupation": {
        "sample_adult": BINARY_CUTS,
        "income": LOW_INCOME_CUTS,
        "education": DEGREE_CUTS,
        "female": BINARY_CUTS,
        "age": [25],
    },
    "occupation": {"has_occupation": BINARY_CUTS, "education": DEGREE_CUTS, "female": BINARY_CUTS},
    "alcohol": {
        "sample_adult": BINARY_CUTS,
        "income": LOW_INCOME_CUTS,
        "female": BINARY_CUTS,
        "education": [13, 18],
    },
    "cancer": {"sample_adult": BINARY_CUTS, "age": OLDER_AGE_CUTS, "race": [2]},
    **{f"{site}_cancer": {"cancer": BINARY_CUTS} for site in CANCER_SITES},
    "coronary_disease": {**ILLNESS_CONDITIONS, "female": BINARY_CUTS},
    "heart_attack": {
        "sample_adult": BINARY_CUTS,
        "coronary_disease": BINARY_CUTS,
        "age": OLDER_AGE_CUTS,
    },
    "heart_condition": {
        "sample_adult": BINARY_CUTS,
        "coronary_disease": BINARY_CUTS,
        **ILLNESS_CONDITIONS,
    },
    "stroke": {"sample_adult": BINARY_CUTS, "heart_attack": BINARY_CUTS, **ILLNESS_CONDITIONS},
    "copd": {
        "sample_adult": BINARY_CUTS,
        "coronary_disease": BINARY_CUTS,
        **ILLNESS_CONDITIONS,
        "income": LOW_INCOME_CUTS,
    },
    "asthma": {
        "sample_adult": BINARY_CUTS,
        "copd": BINARY_CUTS,
        "female": BINARY_CUTS,
        "any_limitation": BINARY_CUTS,
    },
    "respiratory_allergy": {"sample_adult": BINARY_CUTS, "asthma": BINARY_CUTS},
    "overweight": {
        "sample_adult": BINARY_CUTS,
        "age": COARSE_AGE_CUTS,
        "education": [18],
        "race": COARSE_RACE_CUTS,
    },
}
OTHER_ADULT_TABLES: TableSpecs = {
    "age_band": {"first_age": AGE_CUTS, "adults": [3], "kids": BINARY_CUTS, "position": [3]},
    "age": {"age_band": AGE_CUTS},
    "female": {
        "first_female": BINARY_CUTS,
        "adults": [3],
        "income": LOW_INCOME_CUTS,
        "kids": BINARY_CUTS,
    },
    "race": {"first_race": RACE_CUTS},
    "education_band": {
        "income": INCOME_CUTS,
        "first_education": [1, 13, 18],
        "kids": [1, 3],
        "age": [25],
    },
    "education": {"education_band": EDUCATION_CUTS},
    **LIMITATION_TABLES,
}


def fit_tables(population: pd.DataFrame) -> dict[str, Any]:
    """Fit every table to the real `population`, and return the content of `synthetic.json`."""
    adults = population[list(POPULATION_COLUMNS)].astype(np.int64)
    adults["adults"] = adults.groupby("household")["age"].transform("size")
    adults["kids"] = adults["household_size"] - adults["adults"]  # over all families
    adults["sample_adult"] = adults[list(SAMPLE_ADULT_COLUMNS)].any(axis=1).astype(int)
    adults["has_occupation"] = (adults["occupation"] > 0).astype(int)
    for name, cut_points in (("age", AGE_CUTS), ("education", EDUCATION_CUTS)):
        bins = assign_bins(adults[name].to_numpy(), cut_points)
        adults[f"{name}_band"] = np.array([0, *cut_points])[bins]
    adults = adults.sort_values("sample_adult", ascending=False, kind="stable")
    adults["position"] = adults.groupby("household").cumcount() + 1
    first_adults = adults[adults["position"] == 1].set_index("household")
    other_adults = adults[adults["position"] > 1].join(
        first_adults.add_prefix(FIRST_ADULT_PREFIX), on="household"
    )
    return {
        "source": "National Center for Health Statistics, National Health Interview Survey, 2017",
        "columns": POPULATION_COLUMNS,
        "households": len(first_adults),
        "household": [fit_table(first_adults, *spec) for spec in HOUSEHOLD_TABLES.items()],
        "first_adult": [fit_table(first_adults, *spec) for spec in FIRST_ADULT_TABLES.items()],
        "other_adults": [fit_table(other_adults, *spec) for spec in OTHER_ADULT_TABLES.items()],
    }


def fit_table(frame: pd.DataFrame, column: str, conditions: dict[str, list[int]]) -> dict[str, Any]:
    """Tabulate `column` within cells. `conditions` maps other columns to their cut points."""
    values, codes = np.unique(frame[column], return_inverse=True)
    bins = [assign_bins(frame[name].to_numpy(), cuts) for name, cuts in conditions.items()]
    cells = dict(_split_into_cells((), np.arange(len(frame)), bins))
    counts = np.array(
        [np.bincount(codes[rows], minlength=len(values)) for rows in cells.values()], float
    )
    # A value's small counts are replaced using their pooled rate, which preserves its total.
    # Pooling stays within a bin of the first condition, which may make the value impossible.
    cell_sizes = counts.sum(axis=1, keepdims=True)
    is_small = counts < MIN_VALUE_COUNT
    for first_bin in {key[:1] for key in cells}:
        is_pooled = is_small & np.array([[key[:1] == first_bin] for key in cells])
        pooled_counts = (counts * is_pooled).sum(axis=0)
        pooled_sizes = np.maximum((cell_sizes * is_pooled).sum(axis=0), 1)
        pooled_rates = np.where(pooled_counts < MIN_VALUE_COUNT, 0, pooled_counts) / pooled_sizes
        counts = np.where(is_pooled, cell_sizes * pooled_rates, counts)
    proportions = np.rint(PROPORTION_SCALE * counts / counts.sum(axis=1, keepdims=True)).astype(int)
    occurs = proportions.any(axis=0)
    labels = [" ".join(map(str, key)) for key in cells]
    return {
        "column": column,
        "given": conditions,
        "values": values[occurs].tolist(),
        "shares": dict(zip(labels, proportions[:, occurs].tolist(), strict=True)),
    }


def _split_into_cells(
    key: CellKey, rows: IntArray, bins: list[IntArray]
) -> Iterator[tuple[CellKey, IntArray]]:
    """Split `rows` recursively by each array of `bins`, and yield each cell's key and rows.

    A bin with fewer than `MIN_CELL_SIZE` rows stays in the parent cell, whose key is `key`.
    """
    if not bins:
        yield key, rows
        return
    row_bins = bins[0][rows]
    bin_sizes = np.bincount(row_bins, minlength=bins[0].max() + 1)
    largest_first = np.argsort(-bin_sizes, stable=True)
    split_bins = [int(index) for index in largest_first if bin_sizes[index] >= MIN_CELL_SIZE]
    if 0 < len(rows) - bin_sizes[split_bins].sum() < MIN_CELL_SIZE:
        split_bins = split_bins[:-1]
    remaining_rows = rows[~np.isin(row_bins, split_bins)]
    if len(split_bins) < len(bin_sizes):
        yield key, remaining_rows if len(remaining_rows) else rows
    for index in sorted(split_bins):
        yield from _split_into_cells((*key, index), rows[row_bins == index], bins[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description="Fit the synthetic population's tables.")
    parser.add_argument("population", type=Path, help="the 2017 population, as a parquet file")
    bundled_path = Path(synthetic.__file__).with_name(synthetic.TABLES_FILE_NAME)
    parser.add_argument("--out", type=Path, default=bundled_path)
    arguments = parser.parse_args()
    text = json.dumps(fit_tables(pd.read_parquet(arguments.population)), separators=(",", ":"))
    arguments.out.write_text(text.replace('{"column":', '\n{"column":') + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
