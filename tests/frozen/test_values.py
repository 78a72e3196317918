"""Regression tests: every result matches its frozen value to rounding."""

import numpy as np
import pandas as pd
import pytest

from nrsim.study.study import find_bundled_studies
from tests.frozen.cases import BUNDLED_STUDIES, CASES, VALUES_PATH


@pytest.mark.parametrize("case", CASES)
def test_results_match_frozen_values(case):
    expected = pd.read_csv(VALUES_PATH, index_col="case").loc[case]
    actual = CASES[case]()
    assert len(actual) == len(expected)
    assert expected["estimate"].notna().mean() > 0.9
    for name in expected.dropna(axis=1, how="all"):
        if not pd.api.types.is_numeric_dtype(expected[name]):
            assert actual[name].fillna("").tolist() == expected[name].fillna("").tolist()
            continue
        absolute_tolerance = 0.0
        if name.endswith("_error"):
            # The standard error of a total that calibration fixes is that total's rounding error.
            absolute_tolerance = 1e-15 * expected["estimate"].abs().fillna(0).to_numpy()
        is_close = np.isclose(
            actual[name].to_numpy(float),
            expected[name].to_numpy(float),
            rtol=1e-12,
            atol=absolute_tolerance,
            equal_nan=True,
        )
        assert is_close.all(), name


def test_every_bundled_study_is_frozen():
    assert set(BUNDLED_STUDIES) == set(find_bundled_studies())
