"""Gradient-boosted trees, fitted by xgboost."""

import sys
from collections.abc import Sequence
from functools import cache
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from nrsim.base.errors import RunError
from nrsim.base.random_streams import RandomStream
from nrsim.base.text import sanitize_label
from nrsim.survey.covariates import Covariates
from nrsim.survey.models.encoding import OneHotEncoder
from nrsim.survey.models.model import FoldCount, Model, Prediction
from nrsim.survey.models.training import TrainingData

IS_MACOS = sys.platform == "darwin"


class LibraryLoadError(RunError, ImportError):
    """xgboost cannot be loaded. As an `ImportError`, it stops the run rather than fail a method."""


class BoostingModel(Model):
    """Gradient boosting, with logistic loss for a 0/1 target and squared error for any other.

    It starts from the weighted mean. It is cross-fitted by default, because in-sample propensities
    overfit the response indicator and bias estimates even under MCAR.
    """

    kind: Literal["boosting"] = "boosting"
    rounds: Annotated[int, Field(ge=1, le=10_000)] = 50
    """The number of trees."""
    depth: Annotated[int, Field(ge=1, le=16)] = 3
    """The maximum depth of each tree."""
    learning_rate: Annotated[float, Field(gt=0, le=1)] = 0.1
    """The factor by which each tree's contribution is shrunk."""
    min_child_weight: Annotated[float, Field(ge=0)] = 10.0
    """The minimum sum of the loss's Hessian in a leaf, with the weights scaled to mean 1."""
    l2: Annotated[float, Field(ge=0)] = 1.0
    """The ridge penalty on leaf values."""
    subsample: Annotated[float, Field(gt=0, le=1)] = 1.0
    """The fraction of cases that is sampled for each tree."""
    folds: FoldCount = 5
    """The number of cross-fitting folds; 0 for no cross-fitting."""

    seed_fields = ("rounds", "depth", "learning_rate", "min_child_weight", "l2", "subsample")
    preload_modules = ("xgboost",)

    def validate_inputs(self, covariates: Sequence[str], *, binary: bool) -> None:
        # The import is slow, so it is tried early only where it is likely to fail in every worker.
        if IS_MACOS:
            _import_xgboost()

    def estimate_fit_seconds(self, sample_size: float) -> float:
        return self.rounds * self.depth * (3e-5 + 1e-8 * sample_size)

    def fit_predict(
        self, training: TrainingData, covariates: Covariates, stream: RandomStream
    ) -> Prediction:
        xgboost = _import_xgboost()
        # A row's logistic Hessian is at most a quarter of its weight, so xgboost can never split on
        # an indicator with less than this on one side. The 0.999 allows for float32 rounding.
        min_indicator_weight = 0.999 * self.min_child_weight * (4 if training.is_binary else 1)
        encoder = OneHotEncoder(training, covariates, min_indicator_weight)
        if not encoder.column_count:
            return self.predict_mean(training, covariates)
        # xgboost uses float32 and a fixed minimum gain, so a continuous target is standardized.
        center = 0.0 if training.is_binary else training.target_mean
        scale = 1.0 if training.is_binary else training.target.std()
        matrix, row_order = encoder.to_sparse(training.covariates, np.arange(len(training.target)))
        training_matrix = xgboost.DMatrix(
            matrix,
            label=(training.target[row_order] - center) / scale,
            weight=training.normalized_weights[row_order],
            nthread=1,
        )
        parameters = {
            "objective": "binary:logistic" if training.is_binary else "reg:squarederror",
            "base_score": training.target_mean - center,
            "tree_method": "hist",
            "max_depth": self.depth,
            "eta": self.learning_rate,
            "min_child_weight": self.min_child_weight,
            "lambda": self.l2,
            "subsample": self.subsample,
            "seed": stream.compute_seed(),
            "nthread": 1,
        }
        booster = _get_booster_class()(parameters, [training_matrix])
        for iteration in range(self.rounds):
            booster.update(training_matrix, iteration)
        values = np.full(len(covariates), np.nan)
        training_indices = training.covariates.find_indices_in(covariates)
        if training_indices is not None:
            # xgboost has cached its predictions for the training rows.
            cached_values = booster.predict(training_matrix, validate_features=False)
            values[training_indices[row_order]] = cached_values
        remaining_rows = np.flatnonzero(np.isnan(values))
        if len(remaining_rows):
            matrix, row_order = encoder.to_sparse(covariates, remaining_rows)
            values[row_order] = booster.inplace_predict(matrix, validate_features=False)
        return Prediction(center + scale * values)


def _import_xgboost() -> Any:
    """Return the xgboost module, or raise `LibraryLoadError` with the cause and any known fix."""
    try:
        import xgboost
    except Exception as error:  # xgboost raises a ValueError if its shared library does not load.
        cause = sanitize_label(str(error).strip().rpartition("\n")[2], 300)
        needs_openmp = IS_MACOS and "libomp" in str(error)
        fix = "on macOS it needs the OpenMP runtime: brew install libomp" if needs_openmp else ""
        raise LibraryLoadError(f"xgboost cannot be loaded: {cause}", fix) from error
    return xgboost


@cache
def _get_booster_class() -> Any:
    """Return a subclass of `xgboost.Booster` that does not look up feature names in every round."""
    import xgboost

    class UnnamedFeatureBooster(xgboost.Booster):
        """A booster that does not read feature names and types from its training matrix."""

        def _assign_dmatrix_features(self, data: xgboost.DMatrix) -> None:
            """Skip the lookup, which slows a fit of 1,000 rows by 7%.

            If xgboost renames this private method, only that speedup is lost.
            """

    return UnnamedFeatureBooster
