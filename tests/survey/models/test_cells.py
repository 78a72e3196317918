"""Weighting cells, against pandas' groups."""

import numpy as np
import pandas as pd
import pytest

from nrsim.survey.models.cells import CellModel
from nrsim.survey.models.contract import build_contract_dataset
from tests.survey.models.samples import STREAM, make_training_data, predict_in_sample


def test_cell_means_match_pandas():
    covariates, training, _ = build_contract_dataset(is_binary=False)
    frame = pd.DataFrame(training.covariates.values[:, :2])
    frame = frame.assign(weight=training.weights, total=training.weights * training.target)
    sums = frame.groupby([0, 1], dropna=False).transform("sum")
    values = CellModel(columns=covariates.names[:2]).predict(training, covariates, STREAM).values
    np.testing.assert_allclose(values[: len(frame)], sums["total"] / sums["weight"])


@pytest.mark.parametrize("values", [[-3, 0, 7], [-40_000, 32_767, 32_768], [0, 0.5, np.nan]])
def test_cell_codes_are_sorted_inside_and_outside_int16_range(values):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"a": rng.choice(values, 200), "b": rng.integers(3, size=200)})
    codes = predict_in_sample(CellModel(), make_training_data(frame, rng.random(200))).classes.codes
    assert np.array_equal(codes, frame.groupby(["a", "b"], dropna=False).ngroup())
