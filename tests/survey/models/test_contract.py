"""The conformance check on every kind of model, and the completeness of the `Model` interface."""

from functools import cached_property
from typing import Literal

import numpy as np
import pandas as pd
import pytest
from sklearn.base import BaseEstimator
from sklearn.dummy import DummyRegressor
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

import nrsim
from nrsim.survey.models.contract import check_model_contract
from nrsim.survey.models.model import Model
from nrsim.survey.models.plugin import PluginModel
from tests.nonprobability_survey import make_nonprobability_study
from tests.studies import MODEL_KINDS, make_study, simulate_estimates

# Nondefault settings that make the fits quick, and the trees split in small samples.
MODEL_SETTINGS = {
    "boosting": {"rounds": 10, "folds": 2},
    "cart": {"cp": 0.002, "min_leaf": 30},
    "cells": {"columns": ["region", "female"]},
    "forest": {"trees": 12},
}
JACKKNIFE = {"kind": "jackknife", "count": 5}


class DelegatingModel(Model):
    """Forwards the whole `Model` interface to `delegate`, without being of its class."""

    kind: Literal["delegating"] = "delegating"
    delegate: Model

    @classmethod
    def wrap_model(cls, model):
        return cls(delegate=model, folds=model.folds, weighted=model.weighted)

    @cached_property
    def cache_key(self):
        return f"delegating {self.delegate.cache_key}"

    def to_outcome_model(self):
        return self.wrap_model(self.delegate.to_outcome_model())

    def with_true_propensities(self, propensities):
        return self.wrap_model(self.delegate.with_true_propensities(propensities))

    def with_plugin_estimator(self, estimator):
        return self.wrap_model(self.delegate.with_plugin_estimator(estimator))


def make_forwarding_property(name):
    return property(lambda model: getattr(model.delegate, name))


# Every other public method and property is forwarded as it is, including any added later.
for member_name in vars(Model).keys() - vars(DelegatingModel).keys():
    if not member_name.startswith(("_", "model_")):
        setattr(DelegatingModel, member_name, make_forwarding_property(member_name))


class UnseededRegressor(BaseEstimator):
    def fit(self, X, y):
        return self

    def predict(self, X):
        return np.random.default_rng().random(len(X))


class WeightIgnoringRidge(Ridge):
    def fit(self, X, y, **keywords):
        return super().fit(X, y)


@pytest.mark.parametrize("is_binary", [True, False])
@pytest.mark.parametrize("folds", [0, 3])
@pytest.mark.parametrize("kind", MODEL_KINDS)
def test_built_in_model_passes_contract(kind, folds, is_binary):
    def build_model(dataset):
        if kind == "oracle":
            return MODEL_KINDS[kind]().with_true_propensities([dataset.expected_values])
        settings = {"trees": 12} if kind == "forest" else {}
        return MODEL_KINDS[kind](folds=folds, **settings)

    check_model_contract(build_model, is_binary=is_binary)


@pytest.mark.parametrize("kind", ["linear", "logistic", "tree"])
def test_delegating_model_passes_contract(kind):
    check_model_contract(lambda _: DelegatingModel.wrap_model(MODEL_KINDS[kind]()), is_binary=True)


@pytest.mark.parametrize("sample_type", ["probability", "nonprobability"])
@pytest.mark.parametrize("kind", Model.get_kinds())
def test_delegating_model_gives_same_estimates_and_standard_errors(kind, sample_type):
    """The results would differ if any code outside a model tested the model's class."""
    if kind == "plugin":
        model = PluginModel(estimator=Ridge(), folds=2)
    else:
        model = MODEL_KINDS[kind](**MODEL_SETTINGS.get(kind, {}))
    models = {"direct": model, "delegated": DelegatingModel.wrap_model(model)}
    step_kind = "nonresponse" if sample_type == "probability" else "pseudo_weights"
    methods = {}
    for name in models:
        method = {"steps": [{"kind": step_kind, "model": name}], "replicates": JACKKNIFE}
        methods[f"{name} ipw"] = method
        if not model.uses_true_propensities:
            estimator = {"kind": "doubly_robust", "model": name}
            methods[f"{name} aipw"] = method | {"estimator": estimator}
    build_study = make_study if sample_type == "probability" else make_nonprobability_study
    rows = simulate_estimates(build_study(methods, models=models), 1)
    assert rows["error"].isna().all()
    results = rows[["estimate", "standard_error", "replicate_standard_error"]]
    assert (results > 0).all(axis=None)
    is_direct = rows["method"].str.startswith("direct")
    pd.testing.assert_frame_equal(
        results[~is_direct].reset_index(drop=True),
        results[is_direct].reset_index(drop=True),
        check_exact=True,
    )


@pytest.mark.parametrize(
    "estimator",
    [
        RandomForestRegressor(5, min_samples_leaf=10, n_jobs=-1),
        make_pipeline(StandardScaler(), LogisticRegression()),
        pytest.param(
            GridSearchCV(
                KNeighborsRegressor(), {"n_neighbors": range(20, 40, 2)}, cv=KFold(2, shuffle=True)
            ),
            marks=pytest.mark.slow,
        ),
        nrsim.Tree(),
    ],
    ids=lambda estimator: type(estimator).__name__,
)
def test_check_model_accepts_scikit_learn_estimator(estimator):
    nrsim.check_model(estimator)


@pytest.mark.parametrize(
    ("estimator", "requirement"),
    [
        (UnseededRegressor(), "predict the same"),
        (DummyRegressor(), "better than the mean"),
        (SVC(), "give probabilities"),
        (LogisticRegression, "be an instance"),
        (WeightIgnoringRidge(), "use the weights"),
    ],
)
def test_check_model_names_failed_requirement(estimator, requirement):
    with pytest.raises(AssertionError, match=requirement):
        nrsim.check_model(estimator)
