"""`nrsim.Tree`: the survey regression tree as a scikit-learn estimator."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils import check_array, check_random_state
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

from nrsim.base.arrays import FloatArray, IntArray
from nrsim.base.errors import InputError, format_list
from nrsim.base.labels import MISSING_LABEL
from nrsim.survey.models.survey_tree import SurveyTreeModel
from nrsim.survey.models.tree.growth import grow_survey_tree

DEFAULT_SETTINGS = SurveyTreeModel()
MAX_CATEGORIES = 1000
# Results of `pandas.api.types.infer_dtype`.
_NUMERIC_TYPES = {"integer", "floating", "mixed-integer-float", "decimal", "empty"}
_CATEGORICAL_TYPES = {"string", "categorical", "boolean"}


class Tree(RegressorMixin, BaseEstimator):  # type: ignore[misc]
    """A regression tree for survey data, which splits only where a resampling test is significant.

    Text, category and boolean columns are categorical. Any covariate may have missing values.

    Args:
        alpha: A covariate may split a node if its p-value is at most this.
        permutations: The number of resamples in each test.
        min_leaf: The minimum number of rows in a leaf; by default ceil(n ** 0.55) for n rows.
        test: "sign-flip" accounts for clusters and unequal weights. "permutation" is the test of
            R's rpms without clusters; it ignores them, and splits too often if the weights are
            correlated with a covariate.
        random_state: The seed of the tests. It matters only where a p-value is near `alpha`.

    Attributes:
        leaf_means_: Each leaf's weighted mean, in the order of `rules()`.
        leaf_sizes_: Each leaf's number of rows, in the same order.
    """

    def __init__(
        self,
        *,
        alpha: float = DEFAULT_SETTINGS.alpha,
        permutations: int = DEFAULT_SETTINGS.permutations,
        min_leaf: int | None = DEFAULT_SETTINGS.min_leaf,
        test: str = DEFAULT_SETTINGS.test,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.alpha = alpha
        self.permutations = permutations
        self.min_leaf = min_leaf
        self.test = test
        self.random_state = random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None, clusters: Any = None) -> Self:
        """Grow the tree.

        Args:
            X: The covariates: a DataFrame, an array or a list of rows.
            y: The target of each row.
            sample_weight: The weight of each row; by default 1. Rows of weight 0 are omitted.
            clusters: The cluster label of each row; by default each row is a cluster.
        """
        settings = self._build_settings()
        with _reraise_as_input_error():
            frame = _convert_to_frame(X)
            validate_data(self, X, y, skip_check_array=True)
            seed = check_random_state(self.random_state).randint(2**63 - 1, dtype=np.int64)
        row_count = len(frame)
        if row_count == 0:
            raise InputError("X has no rows")
        target = _convert_to_floats(_convert_to_series(y, "y", row_count), "y")
        weights = np.ones(row_count)
        if sample_weight is not None:
            weight_series = _convert_to_series(sample_weight, "sample_weight", row_count)
            weights = _convert_to_floats(weight_series, "sample_weight")
            _reject_rows(weights < 0, "sample_weight is negative", "give weights of 0 or more")
            if not weights.any():
                raise InputError("every sample_weight is zero; give some row a positive weight")
        cluster_ids = np.arange(row_count)
        if clusters is not None:
            cluster_ids = _convert_to_series(clusters, "clusters", row_count).factorize()[0]

        has_weight = weights > 0
        self.encoders_ = [_ColumnEncoder.fit(column) for _, column in frame.items()]
        is_categorical = [encoder.categories is not None for encoder in self.encoders_]
        self.tree_ = grow_survey_tree(
            self._encode_frame(frame)[has_weight],
            np.array(is_categorical, dtype=np.bool_),
            target[has_weight],
            weights[has_weight],
            cluster_ids[has_weight],
            settings,
            int(seed),
        )
        self.leaf_means_ = self.tree_.leaf_means
        self.leaf_sizes_ = self.tree_.leaf_sizes
        return self

    def apply(self, X: Any) -> IntArray:
        """Return the leaf index of each row of `X`.

        A category or missing value that a node's training rows lacked goes to its heavier child.
        """
        check_is_fitted(self, "tree_")
        with _reraise_as_input_error():
            frame = _convert_to_frame(X)
            validate_data(self, X, reset=False, skip_check_array=True)
        return self.tree_.find_leaves(self._encode_frame(frame))

    def predict(self, X: Any) -> FloatArray:
        """Return the weighted mean of the leaf of each row of `X`."""
        leaves = self.apply(X)
        return self.leaf_means_[leaves]

    def rules(self) -> list[str]:
        """Return each leaf's rule, such as "age > 30 and region in {east, north}"."""
        check_is_fitted(self, "tree_")
        names = [encoder.name for encoder in self.encoders_]
        return self.tree_.format_rules(names, [encoder.labels for encoder in self.encoders_])

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def _encode_frame(self, frame: pd.DataFrame) -> FloatArray:
        values = np.empty(frame.shape)
        for index, encoder in enumerate(self.encoders_):
            values[:, index] = encoder.transform(frame.iloc[:, index])
        return values

    def _build_settings(self) -> SurveyTreeModel:
        """Validate the parameters, converting numpy scalars to the types that settings require."""
        table = {
            name: value.item() if isinstance(value, np.generic) else value
            for name, value in self.get_params().items()
            if name in SurveyTreeModel.model_fields
        }
        return SurveyTreeModel.from_table(table)


@dataclass(frozen=True)
class _ColumnEncoder:
    """A fitted encoding of one DataFrame column as floats.

    Attributes:
        name: The column's name.
        categories: The training categories in code order, or None for a numeric column. The next
            code is for missing values, and the one after it is for categories not seen in `fit`.
    """

    name: str
    categories: tuple[Hashable, ...] | None

    @classmethod
    def fit(cls, column: pd.Series[Any]) -> _ColumnEncoder:
        """Infer whether `column` is numeric or categorical, and collect its categories."""
        name = str(column.name)
        inferred_type = pd.api.types.infer_dtype(column.dropna())
        if inferred_type in _NUMERIC_TYPES:
            return cls(name, None)
        if inferred_type not in _CATEGORICAL_TYPES:
            examples = format_list(map(repr, column.dropna().head(100).drop_duplicates()), 4)
            raise InputError(
                f"column {name!r} holds {inferred_type} values, such as {examples}; "
                "convert it to numbers, text or a category"
            )
        categories = tuple(column.factorize(sort=True)[1])
        if len(categories) > MAX_CATEGORIES:
            raise InputError(
                f"column {name!r} has {len(categories):,} categories, and the limit is "
                f"{MAX_CATEGORIES:,}; group them, convert them to numbers or leave the column out"
            )
        return cls(name, categories)

    @property
    def labels(self) -> list[str] | None:
        """The label of each category code, including missing; None for a numeric column."""
        return None if self.categories is None else [*map(str, self.categories), MISSING_LABEL]

    def transform(self, column: pd.Series[Any]) -> FloatArray:
        """Return the numbers or category codes of `column`."""
        if self.categories is None:
            return _convert_to_floats(column, f"column {self.name!r}")
        value_indices, distinct_values = column.factorize()
        # Without this check, 1 would be an unseen category in a column that was fitted on "1".
        text_flags = {isinstance(category, str) for category in self.categories}
        mistyped = [value for value in distinct_values if isinstance(value, str) not in text_flags]
        if self.categories and mistyped:
            raise InputError(
                f"column {self.name!r} holds {mistyped[0]!r}, but was fitted on values such as "
                f"{self.categories[0]!r}; give it the type that it had in fit"
            )
        category_codes = {category: code for code, category in enumerate(self.categories)}
        missing_code = len(category_codes)
        unseen_code = missing_code + 1
        # `factorize` gives missing values the index -1, so their code goes last.
        codes = [
            *(category_codes.get(value, unseen_code) for value in distinct_values),
            missing_code,
        ]
        return np.array(codes, np.float64)[np.asarray(value_indices, np.int64)]


def _convert_to_frame(table: Any) -> pd.DataFrame:
    """Return `table` as a DataFrame. Unnamed columns are named x0, x1 and so on."""
    if isinstance(table, pd.DataFrame):
        return table
    # numpy would convert a list of rows that mix numbers and text entirely to text.
    dtype = object if isinstance(table, list | tuple) else None
    return pd.DataFrame(check_array(table, dtype=dtype, ensure_all_finite=False)).add_prefix("x")


def _convert_to_series(values: Any, name: str, row_count: int) -> pd.Series[Any]:
    """Return the argument `name` as a Series, checking that it has `row_count` observed values."""
    if not isinstance(values, pd.Series):
        values = np.asarray(values)
        if values.ndim == 0 or values.size != len(values):
            raise InputError(f"{name} has the shape {values.shape}; give one value for each row")
        values = pd.Series(column_or_1d(values, warn=True) if values.ndim == 2 else values.ravel())
    if len(values) != row_count:
        raise InputError(f"{name} has {len(values):,} values, but X has {row_count:,} rows")
    _reject_rows(values.isna(), f"{name} is missing", "fill it in, or leave out those rows")
    series: pd.Series[Any] = values
    return series


def _convert_to_floats(values: pd.Series[Any], name: str) -> FloatArray:
    """Return `values` as finite floats, with NaN where missing. Errors refer to them as `name`."""
    try:
        floats: FloatArray = values.to_numpy(dtype=np.float64, na_value=np.nan)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} should hold numbers: {error}") from None
    _reject_rows(np.isinf(floats), f"{name} is infinite", "give a finite number")
    return floats


def _reject_rows(is_invalid: Any, problem: str, fix: str) -> None:
    """Raise an `InputError` that lists the rows where the mask `is_invalid` is true, if any."""
    if is_invalid.any():
        raise InputError(f"{problem} at position {format_list(np.flatnonzero(is_invalid))}; {fix}")


@contextmanager
def _reraise_as_input_error() -> Iterator[None]:
    """Convert the `ValueError` of scikit-learn's validation to an `InputError`."""
    try:
        yield
    except ValueError as error:
        raise InputError(str(error)) from None
