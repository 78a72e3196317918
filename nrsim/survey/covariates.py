"""The covariate matrix that models read, with each case's cluster and population index."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
lazy import pandas as pd

from nrsim.base.arrays import BoolArray, FloatArray, IntArray


class CovariateColumn(NamedTuple):
    """A covariate's name, and its category labels in code order (None if it is numeric)."""

    name: str
    categories: tuple[str, ...] | None = None


@dataclass(frozen=True, eq=False)
class Covariates:
    """The covariate values of a set of cases.

    Attributes:
        values: Shape (cases, columns). A categorical column holds codes from 0. A numeric column
            holds NaN where its value is missing.
        columns: The name and categories of each column.
        cluster_ids: Shape (cases,). Each case's cluster, numbered from 0 within the sample.
            Cross-fitting and resampling keep a cluster's cases together.
        population_indices: Shape (cases,). Each case's row in the population.
        origin: If `take` created this object, its source and the row indices that were taken.
    """

    values: FloatArray
    columns: tuple[CovariateColumn, ...]
    cluster_ids: IntArray
    population_indices: IntArray
    origin: tuple[Covariates, IntArray] | None = None

    def __len__(self) -> int:
        return len(self.values)

    @property
    def names(self) -> list[str]:
        """The column names."""
        return [column.name for column in self.columns]

    @property
    def category_counts(self) -> IntArray:
        """Each column's number of categories, or 0 if it is numeric."""
        return np.array([len(column.categories or ()) for column in self.columns], dtype=np.int64)

    def take(self, indices: IntArray | BoolArray) -> Covariates:
        """Return the cases that `indices` selects, as integer indices or a boolean mask."""
        row_indices = np.arange(len(self))[indices]
        return Covariates(
            self.values.take(row_indices, axis=0),
            self.columns,
            self.cluster_ids[row_indices],
            self.population_indices[row_indices],
            origin=(self, row_indices),
        )

    def find_indices_in(self, superset: Covariates) -> IntArray | None:
        """Return these cases' row indices in `superset`.

        The result is None unless this object is `superset` or was created by `superset.take`.
        """
        if self is superset:
            return np.arange(len(self))
        return self.origin[1] if self.origin and self.origin[0] is superset else None

    def select_columns(self, names: Collection[str]) -> Covariates:
        """Return the columns in `names`, in that order, skipping names that are absent."""
        available_names = self.names
        indices = [available_names.index(name) for name in names if name in available_names]
        columns = tuple(self.columns[index] for index in indices)
        values = self.values.take(indices, axis=1)
        return Covariates(values, columns, self.cluster_ids, self.population_indices)

    def append_columns(self, names: Sequence[str], values: FloatArray) -> Covariates:
        """Return a copy with more numeric columns. `values` has shape (len(`names`), cases)."""
        columns = self.columns + tuple(CovariateColumn(name) for name in names)
        all_values = np.column_stack([self.values, *values])
        return Covariates(all_values, columns, self.cluster_ids, self.population_indices)

    def append_categories(self, name: str, codes: IntArray) -> Covariates:
        """Return a copy with one more categorical column, whose labels are its `codes` from 0."""
        column = CovariateColumn(name, tuple(map(str, range(codes.max() + 1))))
        all_values = np.column_stack([self.values, codes])
        columns = (*self.columns, column)
        return Covariates(all_values, columns, self.cluster_ids, self.population_indices)

    def to_frame(self) -> pd.DataFrame:
        """Return a copy as a DataFrame, with a categorical dtype for each categorical column."""
        columns = {
            str(name): values
            if labels is None
            else pd.Categorical.from_codes(values.astype(int), pd.Index(labels))
            for (name, labels), values in zip(self.columns, self.values.T, strict=True)
        }
        return pd.DataFrame(columns, index=pd.RangeIndex(len(self)))
