"""The conformance check that every model must pass, whether built in or supplied by a user."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from nrsim.base.arrays import FloatArray, expit
from nrsim.base.random_streams import RandomStream
from nrsim.survey.covariates import CovariateColumn, Covariates
from nrsim.survey.models.model import Model
from nrsim.survey.models.plugin import (
    PluginModel,
    find_incompatibility,
    find_unweighted_estimator,
    is_estimator,
)
from nrsim.survey.models.training import TrainingData

CONTRACT_COLUMNS = (
    CovariateColumn("region [a<b]", ("east", "north", "rare", "(missing)")),
    CovariateColumn("age band"),
    CovariateColumn("owner"),
    CovariateColumn("constant"),
)


class ContractDataset(NamedTuple):
    """Synthetic data for the conformance check.

    Attributes:
        covariates: The cases to predict for.
        training: The first two thirds of those cases, with their targets and weights.
        expected_values: Shape (cases,). The true conditional mean of each case's target.
    """

    covariates: Covariates
    training: TrainingData
    expected_values: FloatArray


def build_contract_dataset(*, is_binary: bool, size: int = 1500) -> ContractDataset:
    """Generate `size` cases, with a 0/1 target if `is_binary` and a normal one otherwise.

    The cases are clustered and unequally weighted. They have missing values, a constant covariate,
    and a category that is absent from the training data.
    """
    generator = np.random.default_rng(0)
    region = generator.choice([0, 1, 3], size)
    age = generator.integers(0, 4, size).astype(np.float64)
    owner = generator.integers(0, 2, size)
    signal = 2.0 * (region == 1) - 0.8 * age + 0.5
    age[generator.random(size) < 0.05] = np.nan
    region[-1] = 2
    values = np.column_stack([region, age, owner, np.ones(size)]).astype(np.float64)
    covariates = Covariates(values, CONTRACT_COLUMNS, np.arange(size) // 2, np.arange(size))
    if is_binary:
        expected_values = expit(signal)
        target = (generator.random(size) < expected_values).astype(np.float64)
    else:
        expected_values = 10 + signal
        target = generator.normal(expected_values)
    weights = generator.uniform(50, 150, size)
    all_cases = TrainingData(covariates, target, weights, is_binary, np.ones(size))
    return ContractDataset(covariates, all_cases.take(np.arange(size * 2 // 3)), expected_values)


def check_model_contract(
    build_model: Callable[[ContractDataset], Model], *, is_binary: bool
) -> None:
    """Check the model that `build_model` returns, on a 0/1 (`is_binary`) or continuous target.

    Raises:
        AssertionError: For the first requirement that the model fails.
    """
    dataset = build_contract_dataset(is_binary=is_binary)
    covariates, training, expected_values = dataset
    model = build_model(dataset)
    inputs = (covariates.values, training.covariates.values, training.target, training.weights)
    original_inputs = [array.copy() for array in inputs]

    def predict_values(training: TrainingData = training, model: Model = model) -> FloatArray:
        return model.predict(training, covariates, RandomStream((1,))).values

    values = predict_values()
    _assert_requirement(values.shape == expected_values.shape, "give one prediction for each row")
    if is_binary and model.predicts_probabilities:
        _assert_requirement(0 <= values.min() <= values.max() <= 1, "predict probabilities")
    _assert_requirement(
        all(
            np.array_equal(array, original, equal_nan=True)
            for array, original in zip(inputs, original_inputs, strict=True)
        ),
        "not modify its inputs",
    )
    _assert_requirement(
        np.array_equal(values, predict_values()),
        "predict the same from the same data; take randomness from a random_state parameter",
    )
    _assert_requirement(
        np.array_equal(values, predict_values(model=cloudpickle.loads(cloudpickle.dumps(model)))),
        "predict the same after it is pickled for a worker",
    )
    _assert_requirement(
        np.array_equal(values, predict_values(replace(training, weights=training.weights * 64))),
        "not depend on the scale of the weights",
    )
    _assert_requirement(
        np.mean((values - expected_values) ** 2) < 0.75 * np.var(expected_values),
        "predict a strong signal clearly better than the mean does",
    )
    if model.weighted and model.get_required_covariates(covariates.names):
        informative_weights = training.weights * np.where(
            training.target > training.target_mean, 4, 1
        )
        _assert_requirement(
            not np.allclose(values, predict_values(replace(training, weights=informative_weights))),
            "use the weights, if its fit takes sample_weight or any keyword",
        )


def check_estimator(estimator: Any, *, frame: bool = False) -> None:
    """Check a scikit-learn `estimator` as a `PluginModel`, on each kind of target that it supports.

    Args:
        estimator: The estimator instance.
        frame: Whether to pass it a DataFrame, rather than a numeric matrix.

    Raises:
        AssertionError: For the first requirement that the estimator fails.
    """
    _assert_requirement(is_estimator(estimator), "be an instance with fit, predict and get_params")
    reason = find_incompatibility(estimator, is_binary=True)
    _assert_requirement(reason is None, f"give probabilities, but this one {reason}")
    accepts_weights = find_unweighted_estimator(estimator) is None
    model = PluginModel(estimator=estimator, weighted=accepts_weights, frame=frame)
    for is_binary in (True, False):
        if not find_incompatibility(estimator, is_binary=is_binary):
            check_model_contract(lambda _: model, is_binary=is_binary)


def _assert_requirement(is_met: bool | np.bool_, requirement: str) -> None:
    if not is_met:
        raise AssertionError(f"a model must {requirement}")
