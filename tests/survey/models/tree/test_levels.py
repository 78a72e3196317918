"""The level index, against numpy."""

import numpy as np
import pytest

from nrsim.survey.models.tree.levels import build_level_index
from tests.survey.models.tree.reference_tree import COVARIATE_GENERATORS, draw_covariate


@pytest.mark.parametrize("scale", [1, 1e3, -1, 0.5])
def test_build_level_index_matches_numpy_unique(scale):
    rng = np.random.default_rng(4)
    values = np.column_stack([draw_covariate(name, rng, 300)[0] for name in COVARIATE_GENERATORS])
    values = np.column_stack([values * scale, rng.choice([0, 1023, 1024, np.nan], 300)])
    index = build_level_index(values)
    for covariate, column in enumerate(values.T):
        levels = slice(index.level_offsets[covariate], index.level_offsets[covariate + 1])
        distinct_values, counts = np.unique(column, return_counts=True)
        np.testing.assert_array_equal(index.values[levels][::-1], distinct_values)
        np.testing.assert_array_equal(index.row_counts[levels][::-1], counts)
