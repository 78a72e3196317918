"""Encoders that turn covariates into numeric matrices.

`DesignEncoder` serves nrsim's regressions. `OneHotEncoder` serves xgboost and scikit-learn.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
lazy from scipy.sparse import csr_matrix

from nrsim.base.arrays import BoolArray, FloatArray, IntArray
from nrsim.base.jit import jit_compile
from nrsim.survey.covariates import Covariates
from nrsim.survey.design_matrix import DesignMatrix, SparseRows
from nrsim.survey.models.training import TrainingData

# `OneHotEncoder.to_sparse` sorts its rows only if there are at least this many.
MIN_ROWS_TO_SORT = 2000


class DesignEncoder(NamedTuple):
    """A fitted encoding of covariates as a main-effects `DesignMatrix`.

    The columns are the intercept, the standardized numeric covariates, their missing-value
    indicators, and an indicator for each category. A missing number is imputed with its center.
    Columns that are constant in the training data are omitted.

    Attributes:
        centers: The mean of each covariate.
        scales: The standard deviation of each covariate, or 1 if it is 0/1 or constant.
        numeric_indices: The covariates that get a numeric column.
        incomplete_indices: The covariates that also get a missing-value indicator.
        categorical_indices: The categorical covariates.
        category_offsets: For each covariate, the index of its first category in `category_columns`.
        category_columns: The matrix column of each category, or -1 if it is omitted.
        term_ids: For each column after the intercept, the model term that it belongs to. The
            categories of one covariate share a term.
    """

    centers: FloatArray
    scales: FloatArray
    numeric_indices: IntArray
    incomplete_indices: IntArray
    categorical_indices: IntArray
    category_offsets: IntArray
    category_columns: IntArray
    term_ids: IntArray

    @classmethod
    def fit(cls, covariates: Covariates) -> DesignEncoder:
        """Choose the columns, centers and scales from the training `covariates`."""
        category_counts = covariates.category_counts
        category_offsets = category_counts.cumsum() - category_counts
        observed_counts, centers, deviations, is_indicator, category_sizes = _summarize_covariates(
            covariates.values, category_counts, category_offsets
        )
        case_count = len(covariates)
        is_incomplete = (observed_counts > 0) & (observed_counts < case_count)
        numeric_indices = ((category_counts == 0) & (is_incomplete | (deviations > 0))).nonzero()[0]
        incomplete_indices = is_incomplete.nonzero()[0]
        is_category_used = (category_sizes > 0) & (category_sizes < case_count)
        last_dense_column = len(numeric_indices) + len(incomplete_indices)
        category_terms = np.arange(len(centers)).repeat(category_counts)[is_category_used]
        return cls(
            centers,
            np.where(is_indicator | (deviations == 0), 1.0, deviations),
            numeric_indices,
            incomplete_indices,
            category_counts.nonzero()[0],
            category_offsets,
            np.where(is_category_used, last_dense_column + is_category_used.cumsum(), -1),
            np.concatenate([numeric_indices, len(centers) + incomplete_indices, category_terms]),
        )

    def transform(self, covariates: Covariates) -> DesignMatrix:
        """Encode `covariates`, which have the same columns as those given to `fit`."""
        dense_values, column_indices, row_offsets = _encode_design(
            covariates.values,
            self.centers,
            self.scales,
            self.numeric_indices,
            self.incomplete_indices,
            self.categorical_indices,
            self.category_offsets,
            self.category_columns,
        )
        indicators = SparseRows(None, column_indices, row_offsets)
        return DesignMatrix(dense_values, indicators, 1 + len(self.term_ids))


class OneHotEncoder:
    """A fitted one-hot encoding that leaves numeric covariates, and their NaNs, unchanged.

    There is a candidate column for each category and each numeric covariate. Candidates that no
    model could use are omitted: constant columns, and indicators with too little weight at 0 or 1.

    Args:
        training: The data that decide which columns are omitted.
        covariates: The cases to predict for. A numeric covariate counts as an indicator only if it
            is 0 or 1 both here and in `training`.
        min_indicator_weight: An indicator needs more normalized weight than this at both values.

    Attributes:
        source_columns: For each column of the matrix, the index of its covariate.
        column_count: The number of columns of the matrix.
    """

    def __init__(
        self, training: TrainingData, covariates: Covariates, min_indicator_weight: float = 0.0
    ) -> None:
        self._category_counts = category_counts = covariates.category_counts
        candidate_counts = np.maximum(category_counts, 1)
        self._candidate_offsets = np.concatenate([[0], candidate_counts.cumsum()])
        values, weights = training.covariates.values, training.normalized_weights
        self._is_indicator = _sum_nonbinary_deviations(values) == 0
        if covariates is not training.covariates:
            self._is_indicator &= _sum_nonbinary_deviations(covariates.values) == 0
        differing_weights, category_weights = _sum_candidate_weights(
            values, weights, category_counts.nonzero()[0], self._candidate_offsets
        )
        differing_weights = differing_weights.repeat(candidate_counts)
        is_category = category_counts.repeat(candidate_counts) > 0
        is_binary = is_category | self._is_indicator.repeat(candidate_counts)
        side_weights = np.where(is_category, category_weights, differing_weights)
        minority_weights = np.minimum(side_weights, weights.sum() - side_weights)
        is_rare = is_binary & (minority_weights <= min_indicator_weight)
        self._is_used = (differing_weights > 0) & ~is_rare
        self.source_columns = np.arange(values.shape[1]).repeat(candidate_counts)[self._is_used]
        self.column_count = len(self.source_columns)

    def to_dense(self, covariates: Covariates) -> FloatArray:
        """Encode `covariates` as an array of shape (cases, `column_count`)."""
        values = covariates.values.take(self.source_columns, axis=1)
        category_codes = self._is_used.nonzero()[0] - self._candidate_offsets[self.source_columns]
        is_category = self._category_counts[self.source_columns] > 0
        matrix: FloatArray = np.where(is_category, values == category_codes, values)
        return matrix

    def to_sparse(
        self, covariates: Covariates, row_indices: IntArray
    ) -> tuple[csr_matrix, IntArray]:
        """Encode the rows `row_indices` of `covariates` as a float32 matrix for xgboost.

        xgboost reads an absent entry as a missing value. That is harmless for an indicator, which
        has no third value, so only indicators' zeros are omitted. Other columns store their zeros,
        and their missing values as NaN.

        Returns:
            The matrix, and `row_indices` in the order of its rows.
        """
        if len(row_indices) >= MIN_ROWS_TO_SORT:
            sort_keys = self._compute_sort_keys(covariates.values, row_indices)
            row_indices = row_indices[sort_keys.argsort()]
        csr_arrays = _encode_csr(
            covariates.values.take(row_indices, axis=0),
            np.bincount(self.source_columns).nonzero()[0].astype(np.uint32),
            self._category_counts > 0,
            self._candidate_offsets,
            self._is_indicator,
            np.where(self._is_used, self._is_used.cumsum() - 1, -1).astype(np.int32),
        )
        return csr_matrix(csr_arrays, shape=(len(row_indices), self.column_count)), row_indices

    def _compute_sort_keys(self, values: FloatArray, row_indices: IntArray) -> FloatArray:
        """Return keys for a roughly lexicographic row order, led by the lowest-cardinality column.

        Adjacent rows then take the same branches of a tree, which helps CPU branch prediction.
        Without the sort, a replication with 30,000 to 40,000 cases takes 10 to 20% longer.
        The order affects only rounding, and xgboost's approximate bins for a covariate with
        thousands of distinct values.
        """
        first_rows = np.nan_to_num(values[row_indices[:64]])
        numeric_ranges = np.ptp(first_rows, axis=0) + 2
        radixes = np.where(self._category_counts, self._category_counts, numeric_ranges)
        is_continuous = (first_rows % 1).any(axis=0)
        radixes[is_continuous] = 2**10
        radixes[self._is_indicator] = 2
        column_order = np.argsort(radixes, kind="stable")
        multipliers = np.empty(len(radixes))
        multipliers[column_order] = np.cumprod(1 / radixes[column_order])
        return (values @ multipliers)[row_indices]


def build_imputed_matrices(
    training: TrainingData, covariates: Covariates
) -> tuple[FloatArray, FloatArray, IntArray]:
    """One-hot encode the training and prediction cases as dense matrices with no missing values.

    A missing number is imputed with its training mean. Each covariate with missing training values
    also gets a missing-value indicator.

    Returns:
        The matrix of `training`, the matrix of `covariates`, and the model term of each column.
    """
    encoder = OneHotEncoder(training, covariates)
    is_in_sample = covariates is training.covariates
    training_matrix = encoder.to_dense(training.covariates)
    prediction_matrix = training_matrix if is_in_sample else encoder.to_dense(covariates)
    if not (np.isnan(training_matrix).any() or np.isnan(prediction_matrix).any()):
        return training_matrix, prediction_matrix, encoder.source_columns
    means = np.nanmean(training_matrix, axis=0)
    is_incomplete = np.isnan(training_matrix).any(axis=0)

    def impute_means(matrix: FloatArray) -> FloatArray:
        is_missing = np.isnan(matrix)
        return np.hstack([np.where(is_missing, means, matrix), is_missing[:, is_incomplete]])

    training_matrix = impute_means(training_matrix)
    prediction_matrix = training_matrix if is_in_sample else impute_means(prediction_matrix)
    indicator_terms = len(covariates.columns) + np.arange(is_incomplete.sum())
    return training_matrix, prediction_matrix, np.append(encoder.source_columns, indicator_terms)


@jit_compile
def _summarize_covariates(
    values: FloatArray, category_counts: IntArray, category_offsets: IntArray
) -> tuple[FloatArray, FloatArray, FloatArray, BoolArray, IntArray]:
    """Summarize the columns of `values`, of shape (cases, covariates).

    Returns:
        For each covariate, its number of observed values, their mean, the standard deviation after
        mean imputation, and whether every value is 0 or 1. Last, the size of every category.
    """
    row_count, column_count = values.shape
    # Subtracting an observed value makes the variance of a constant column exactly 0.
    origins = np.zeros(column_count)
    for column in range(column_count):
        for row in range(row_count):
            if not np.isnan(values[row, column]):
                origins[column] = values[row, column]
                break
    observed_counts = np.zeros(column_count)
    sums = np.zeros(column_count)
    squared_sums = np.zeros(column_count)
    nonbinary_deviations = np.zeros(column_count)
    for row in range(row_count):
        for column in range(column_count):
            value = values[row, column]
            shifted = 0.0 if np.isnan(value) else value - origins[column]
            observed_counts[column] += not np.isnan(value)
            sums[column] += shifted
            squared_sums[column] += shifted * shifted
            nonbinary_deviations[column] += abs(value * (value - 1))
    means = np.empty(column_count)
    standard_deviations = np.empty(column_count)
    is_indicator = np.zeros(column_count, np.bool_)
    category_sizes = np.zeros(category_counts.sum(), np.int64)
    for column in range(column_count):
        shifted_mean = sums[column] / max(observed_counts[column], 1.0)
        centered_squares = max(squared_sums[column] - shifted_mean * sums[column], 0.0)
        means[column] = origins[column] + shifted_mean
        standard_deviations[column] = np.sqrt(centered_squares / row_count)
        is_indicator[column] = nonbinary_deviations[column] == 0
        if category_counts[column]:
            for row in range(row_count):
                category_sizes[category_offsets[column] + int(values[row, column])] += 1
    return observed_counts, means, standard_deviations, is_indicator, category_sizes


@jit_compile
def _encode_design(
    values: FloatArray,
    centers: FloatArray,
    scales: FloatArray,
    numeric_indices: IntArray,
    incomplete_indices: IntArray,
    categorical_indices: IntArray,
    category_offsets: IntArray,
    category_columns: IntArray,
) -> tuple[FloatArray, NDArray[np.uint32], NDArray[np.uint64]]:
    """Return a `DesignEncoder`'s dense columns, and its indicators' CSR indices and offsets."""
    missing_offset = 1 + len(numeric_indices)
    dense_values = np.empty((len(values), missing_offset + len(incomplete_indices)))
    column_indices = np.empty(len(values) * len(categorical_indices), np.uint32)
    row_offsets = np.zeros(len(values) + 1, np.uint64)
    entry_count = 0
    for row in range(len(values)):
        dense_values[row, 0] = 1.0
        for index in range(len(numeric_indices)):
            covariate = np.uint64(numeric_indices[index])
            standardized = (values[row, covariate] - centers[covariate]) / scales[covariate]
            dense_values[row, 1 + index] = 0.0 if np.isnan(standardized) else standardized
        for index in range(len(incomplete_indices)):
            is_missing = np.isnan(values[row, incomplete_indices[index]])
            dense_values[row, missing_offset + index] = is_missing
        for index in range(len(categorical_indices)):
            covariate = np.uint64(categorical_indices[index])
            column = category_columns[category_offsets[covariate] + int(values[row, covariate])]
            if column >= 0:
                column_indices[np.uint64(entry_count)] = column
                entry_count += 1
        row_offsets[row + 1] = entry_count
    return dense_values, column_indices[:entry_count], row_offsets


@jit_compile
def _sum_nonbinary_deviations(values: FloatArray) -> FloatArray:
    """Return each column's sum of |x (x - 1)|, which is 0 only if every value x is 0 or 1.

    Unlike a comparison with an early exit, this form vectorizes.
    """
    deviations = np.zeros(values.shape[1])
    for row in range(len(values)):
        for column in range(values.shape[1]):
            deviations[column] += abs(values[row, column] * (values[row, column] - 1))
    return deviations


@jit_compile
def _sum_candidate_weights(
    values: FloatArray,
    weights: FloatArray,
    categorical_indices: IntArray,
    candidate_offsets: IntArray,
) -> tuple[FloatArray, FloatArray]:
    """Sum `weights` to find the constant and rare candidates of a `OneHotEncoder`.

    Returns:
        For each covariate, the weight of the rows whose value differs from the first row's; and for
        each candidate column that is a category, the weight of the rows in it.
    """
    differing_weights = np.zeros(values.shape[1])
    category_weights = np.zeros(candidate_offsets[-1])
    for row in range(len(values)):
        weight = weights[row]
        for column in range(values.shape[1]):
            value, first_value = values[row, column], values[0, column]
            is_equal = (value == first_value) | (np.isnan(value) & np.isnan(first_value))
            differing_weights[column] += 0.0 if is_equal else weight
        for index in range(len(categorical_indices)):
            covariate = categorical_indices[index]
            category_weights[candidate_offsets[covariate] + int(values[row, covariate])] += weight
    return differing_weights, category_weights


@jit_compile
def _encode_csr(
    values: FloatArray,
    used_covariates: NDArray[np.uint32],
    is_categorical: BoolArray,
    candidate_offsets: IntArray,
    is_indicator: BoolArray,
    candidate_columns: NDArray[np.int32],
) -> tuple[NDArray[np.float32], NDArray[np.int32], NDArray[np.int32]]:
    """Return the data, column indices and row offsets of a `OneHotEncoder`'s CSR matrix.

    `candidate_columns` has the matrix column of each candidate, or -1 if it is omitted.
    """
    data = np.empty(len(values) * len(used_covariates) + 1, np.float32)
    column_indices = np.empty(len(data), np.int32)
    row_offsets = np.zeros(len(values) + 1, np.int32)
    entry_count = 0
    for row in range(len(values)):
        for index in range(len(used_covariates)):
            covariate = used_covariates[index]
            raw_value = values[row, covariate]
            code, value = (raw_value, 1.0) if is_categorical[covariate] else (0.0, raw_value)
            # Unsigned indices spare numba its check for negative ones.
            column = candidate_columns[np.uint64(candidate_offsets[covariate] + int(code))]
            # Write unconditionally and count afterward: a branch here would be mispredicted.
            entry = np.uint64(entry_count)
            data[entry] = value
            column_indices[entry] = column
            entry_count += (column >= 0) & ((value != 0) | (not is_indicator[covariate]))
        row_offsets[row + 1] = entry_count
    return data[:entry_count], column_indices[:entry_count], row_offsets
