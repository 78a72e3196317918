"""Gradient boosting against plain xgboost, and the error on a Mac without the OpenMP runtime."""

import sys
from dataclasses import replace

import numpy as np
import pytest
import xgboost

import nrsim
from nrsim.survey.models import boosting
from nrsim.survey.models.boosting import BoostingModel
from nrsim.survey.models.contract import build_contract_dataset
from tests.studies import make_builder, make_study
from tests.survey.models.samples import STREAM, encode_contract_covariates

METHODS = {"boosted": {"response_model": "boosting"}}
LIBOMP_ERROR_PATTERN = r"Library not loaded: @rpath/libomp\.dylib.*brew install libomp$"
XGBOOST_IMPORT_ERROR = """
XGBoost Library (libxgboost.dylib) could not be loaded.
Likely causes:
  * OpenMP runtime is not installed

Error message(s): ['dlopen(libxgboost.dylib, 0x0006): Library not loaded: @rpath/libomp.dylib']
"""


@pytest.mark.parametrize("is_binary", [True, False])
@pytest.mark.parametrize("min_child_weight", [1, 10, 70])
@pytest.mark.parametrize("size", [1500, 7500])
def test_boosting_matches_xgboost_on_dense_matrix(is_binary, min_child_weight, size):
    """Sorting rows, and omitting zeros and indicators too rare to split on, changes nothing."""
    covariates, training, _ = build_contract_dataset(is_binary=is_binary, size=size)
    reference = xgboost.XGBRegressor(
        objective="binary:logistic" if is_binary else "reg:squarederror",
        base_score=training.target_mean,
        n_estimators=50,
        max_depth=3,
        learning_rate=0.1,
        min_child_weight=min_child_weight,
        n_jobs=1,
    )
    training_matrix = encode_contract_covariates(training.covariates)
    reference.fit(training_matrix, training.target, sample_weight=training.normalized_weights)
    expected = reference.predict(encode_contract_covariates(covariates))
    model = BoostingModel(folds=0, min_child_weight=min_child_weight)
    actual = model.predict(training, covariates, STREAM).values
    np.testing.assert_allclose(actual[:-1], expected[:-1], atol=1e-4)


def test_boosting_is_equivariant_to_target_scale():
    covariates, training, _ = build_contract_dataset(is_binary=False)
    model = BoostingModel(folds=0)
    rescaled = replace(training, target=1e3 + training.target * 1e-6)
    actual = (model.predict(rescaled, covariates, STREAM).values - 1e3) * 1e6
    np.testing.assert_allclose(
        actual, model.predict(training, covariates, STREAM).values, atol=1e-3
    )


@pytest.fixture
def broken_xgboost(tmp_path, monkeypatch):
    """Shadow xgboost with a module that fails to import as xgboost does on a Mac without libomp."""
    (tmp_path / "xgboost.py").write_text(f"raise ValueError({XGBOOST_IMPORT_ERROR!r})")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "xgboost", raising=False)


@pytest.mark.usefixtures("broken_xgboost")
def test_check_and_run_without_libomp_report_cause_and_fix(tmp_path, monkeypatch):
    monkeypatch.setattr(boosting, "IS_MACOS", True)
    with pytest.raises(nrsim.RunError, match=LIBOMP_ERROR_PATTERN):
        nrsim.check(make_study(METHODS))
    with pytest.raises(nrsim.RunError, match=LIBOMP_ERROR_PATTERN):
        nrsim.run(make_study(METHODS), tmp_path / "run")
    assert not (tmp_path / "run").exists()
    nrsim.check(make_study())


@pytest.mark.usefixtures("broken_xgboost")
def test_run_batch_without_libomp_raises_instead_of_storing_method_error(monkeypatch):
    monkeypatch.setattr(boosting, "IS_MACOS", False)
    simulation = make_builder(make_study(METHODS)).simulation
    monkeypatch.setattr(boosting, "IS_MACOS", True)
    with pytest.raises(nrsim.RunError, match=LIBOMP_ERROR_PATTERN):
        simulation.run_batch("s", range(1))
