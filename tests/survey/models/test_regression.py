"""Logistic, linear and ridge regression, against R and scikit-learn and in degenerate samples."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from nrsim.base.arrays import expit
from nrsim.survey.models import regression
from nrsim.survey.models.contract import build_contract_dataset
from nrsim.survey.models.plugin import PluginModel
from nrsim.survey.models.regression import (
    LinearModel,
    LogisticModel,
    RidgeModel,
    find_covariate_patterns,
)
from tests.studies import make_study, simulate_estimates
from tests.survey.models.samples import (
    REAL_COVARIATES,
    STREAM,
    impute_contract_covariates,
    load_real_sample,
    make_synthetic_sample,
    make_training_data,
    predict_in_sample,
    run_r_script,
)

GLM_SCRIPT = """
for (name in intersect(c('CUTENURE', 'EDUCA'), names(d))) d[[name]] <- factor(d[[name]])
model <- reformulate(setdiff(names(d), c('y', 'w')), 'y')
design <- survey::svydesign(~1, weights = ~w, data = d)
exact <- list(epsilon = 1e-13, maxit = 100)
cat(
  fitted(survey::svyglm(model, design, family = quasibinomial, control = exact)),
  fitted(glm(model, binomial, d, control = exact)),
  fitted(survey::svyglm(model, design)),
  fitted(lm(model, d))
)
"""


@pytest.mark.validate
@pytest.mark.parametrize("name", REAL_COVARIATES)
def test_logistic_and_linear_match_svyglm_and_glm(shared, tmp_path, name):
    frame, target, weights = load_real_sample(shared, name, is_binary=True, size=6000)
    frame = frame.dropna(axis=1)
    training = make_training_data(frame, target, weights)
    models = [
        model_class(weighted=is_weighted)
        for model_class in (LogisticModel, LinearModel)
        for is_weighted in (True, False)
    ]
    actual = np.concatenate([predict_in_sample(model, training).values for model in models])
    expected = run_r_script(GLM_SCRIPT, frame.assign(y=target, w=weights), tmp_path)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-6)


def test_penalized_logistic_matches_scikit_learn():
    covariates, training, _ = build_contract_dataset(is_binary=True)
    training_matrix = impute_contract_covariates(training.covariates, training)
    prediction_matrix = impute_contract_covariates(covariates, training)
    scales = np.where(np.arange(7) == 4, training_matrix[:, 4].std(), 1)
    reference = LogisticRegression(alpha=1, solver="newton-cholesky", tol=1e-12)
    reference.fit(training_matrix / scales, training.target, training.normalized_weights)
    expected = reference.predict_proba(prediction_matrix / scales)[:, 1]
    actual = LogisticModel(l2=1).predict(training, covariates, STREAM).values
    np.testing.assert_allclose(actual, expected, atol=1e-7)


@pytest.mark.parametrize(
    "model",
    [
        LogisticModel(),
        LinearModel(),
        PluginModel(estimator=LinearRegression(), folds=0),
        PluginModel(estimator=make_pipeline(FunctionTransformer(), LinearRegression()), folds=0),
        PluginModel(estimator=GridSearchCV(LinearRegression(), {}, cv=2), folds=0),
    ],
)
def test_linear_fit_matches_weighted_least_squares(model):
    covariates, training, _ = build_contract_dataset(is_binary=False)
    root_weights = np.sqrt(training.weights)
    matrix = impute_contract_covariates(training.covariates, training)
    coefficients = np.linalg.lstsq(matrix * root_weights[:, None], training.target * root_weights)[
        0
    ]
    expected = impute_contract_covariates(covariates, training) @ coefficients
    actual = model.predict(training, covariates, STREAM).values
    np.testing.assert_allclose(actual[:-1], expected[:-1], atol=1e-5)


def test_ridge_default_penalty_keeps_signal_and_shrinks_noise():
    covariates, training, _ = build_contract_dataset(is_binary=True)
    rng = np.random.default_rng(0)
    null_samples = [replace(training, target=rng.permutation(training.target)) for _ in range(20)]

    def compute_shrinkage_ratio(sample):
        penalized = RidgeModel().predict(sample, covariates, STREAM).values
        unpenalized = LogisticModel().predict(sample, covariates, STREAM).values
        return penalized.std() / unpenalized.std()

    assert compute_shrinkage_ratio(training) > 0.95
    assert np.mean([compute_shrinkage_ratio(sample) for sample in null_samples]) < 0.5


def test_ridge_high_cardinality_noise_does_not_shrink_real_effect():
    rng = np.random.default_rng(0)
    degree = np.arange(3000) % 2
    frame = pd.DataFrame({"degree": degree, "county": rng.integers(150, size=3000).astype(str)})
    target = rng.random(3000) < 0.6 - degree / 7
    values = predict_in_sample(RidgeModel(), make_training_data(frame, target)).values
    observed_effect = target[::2].mean() - target[1::2].mean()
    assert values[::2].mean() - values[1::2].mean() == pytest.approx(observed_effect, rel=0.03)


def test_ridge_with_fixed_penalty_equals_penalized_logistic():
    training = make_training_data(*make_synthetic_sample(0))
    assert np.array_equal(
        predict_in_sample(RidgeModel(l2=3, folds=2), training).values,
        predict_in_sample(LogisticModel(l2=3, folds=2), training).values,
    )


@pytest.mark.parametrize("model", [RidgeModel(), LogisticModel()])
def test_logistic_with_complete_separation_classifies_correctly(model):
    training = make_training_data(pd.DataFrame({"x": range(100)}), np.arange(100) >= 50)
    assert np.array_equal(predict_in_sample(model, training).values > 0.5, training.target)


@pytest.mark.parametrize("responded", [0, 1])
def test_logistic_separated_category_reaches_limit_without_affecting_others(responded):
    frame, target, weights = make_synthetic_sample(0, missing_rate=0)
    is_separated = (frame["group"] == "a").to_numpy()
    training = make_training_data(frame, np.where(is_separated, responded, target), weights)
    values = predict_in_sample(LogisticModel(), training).values
    matrix = pd.get_dummies(frame[~is_separated], drop_first=True)
    reference = LogisticRegression(alpha=0, solver="newton-cholesky", tol=1e-12)
    reference.fit(matrix, target[~is_separated], weights[~is_separated])
    expected = reference.predict_proba(matrix)[:, 1]
    np.testing.assert_allclose(values[~is_separated], expected, atol=1e-6)
    np.testing.assert_allclose(values[is_separated], responded, atol=1e-5)


def test_logistic_converges_on_small_separated_collinear_and_extremely_weighted_samples():
    for seed in range(150):
        rng = np.random.default_rng(seed)
        size = rng.choice([3, 10, 30, 300])
        column_count = rng.integers(1, 8)
        values = rng.standard_cauchy((size, column_count)) * 10.0 ** rng.integers(
            -6, 8, column_count
        )
        frame = pd.DataFrame(values).assign(
            collinear=3 * values[:, 0], group=rng.choice(list("abcdef"), size)
        )
        signal = values / values.std(axis=0) @ rng.normal(size=column_count)
        target = signal + rng.choice([0, 0.01, 1]) * rng.logistic(size=size) > np.median(signal)
        weights = rng.lognormal(0, rng.choice([0, 1, 6]), size)
        fitted = predict_in_sample(
            LogisticModel(), make_training_data(frame, target, weights)
        ).values
        assert np.average(fitted - target, weights=weights) == pytest.approx(0, abs=1e-6)


@pytest.mark.parametrize("seed", range(30))
def test_find_covariate_patterns_matches_pandas_groups(seed):
    rng = np.random.default_rng(seed)
    values = rng.choice([0, 1, 2, 0.1, -1e300, np.nan], (rng.integers(1, 900), rng.integers(1, 5)))
    frame = pd.DataFrame(values)
    group_codes = frame.groupby(list(frame), dropna=False, sort=False).ngroup()
    first_rows = np.flatnonzero(~frame.duplicated())
    patterns = find_covariate_patterns(np.asfortranarray(values))
    if 2 * len(first_rows) > len(values):
        assert patterns is None
    else:
        assert [array.tolist() for array in patterns] == [group_codes.tolist(), first_rows.tolist()]


@pytest.mark.parametrize(
    "model", [LogisticModel(), LogisticModel(l2=5), LogisticModel(folds=3), RidgeModel()]
)
def test_logistic_fit_to_pooled_patterns_equals_fit_to_all_rows(model, monkeypatch):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"group": rng.choice(list("abc"), 600), "rooms": rng.choice([1, 2, 7, np.nan], 600)}
    )
    target = rng.random(600) < 0.3 + 0.05 * frame["rooms"].fillna(3).to_numpy()
    training = make_training_data(frame, target, rng.uniform(1, 9, 600))
    assert len(find_covariate_patterns(training.covariates.values)[1]) == 12
    pooled = predict_in_sample(model, training).values
    monkeypatch.setattr(regression, "find_covariate_patterns", lambda values: None)
    np.testing.assert_allclose(pooled, predict_in_sample(model, training).values, rtol=1e-11)


@pytest.mark.validate
@pytest.mark.parametrize(("size", "expected_bias"), [(1000, -0.01), (200, -0.21)])
def test_bias_on_kang_and_schafer_design_matches_reference(size, expected_bias):
    """The reference is Biometrika 99(2), 439-456, Table 1; for n = 200, a separate program."""
    rng = np.random.default_rng(0)
    names = ["z1", "z2", "z3", "z4"]
    covariates = rng.normal(size=(1_000_000, 4))
    outcome = 210 + covariates @ [27.4, 13.7, 13.7, 13.7] + rng.normal(size=len(covariates))
    propensities = expit(covariates @ [-1, 0.5, -0.25, -0.1])
    assert np.average(outcome, weights=propensities) == pytest.approx(200, abs=0.1)
    study = make_study(
        {
            "full": {"full_sample": True},
            "no floor": {"response_model": "logistic", "floor": 1e-9},
            "default": {"response_model": "logistic"},
            "ridge": {"response_model": "ridge"},
        },
        frame=pd.DataFrame(covariates, columns=names).assign(y=outcome),
        population={"cluster": None, "covariates": names},
        outcomes={"y": {}},
        design={"kind": "srs", "expected_sample": size},
        response={"expression": "-z1 + 0.5*z2 - 0.25*z3 - 0.1*z4"},
    )
    rows = simulate_estimates(study, 10_000)
    estimates = rows.pivot(index="replicate", columns="method", values="estimate")
    # The full-sample estimate is unbiased, so subtracting it only reduces Monte Carlo error.
    errors = estimates.sub(estimates["full"], axis=0)
    bias = errors.mean()
    print(pd.DataFrame({"bias": bias, "mcse": errors.sem()}).round(3))
    # The tolerance allows for the reference's own Monte Carlo error.
    assert bias["no floor"] == pytest.approx(expected_bias, abs=0.1)
    assert bias["ridge"] < bias["default"] < bias["no floor"] < 0


def test_cross_fitted_linear_propensities_above_1_have_standard_error():
    study = make_study(
        {"adjusted": {"response_model": "cross_fitted"}},
        models={"cross_fitted": {"kind": "linear", "folds": 3}},
        response={"expression": "0.15*(age - 40)"},
    )
    assert simulate_estimates(study, 1)["standard_error"].gt(0).all()
