"""Present a population's rows as the sampling frame of each stage of a design."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from nrsim.base.arrays import BoolArray, FloatArray, IntArray
from nrsim.base.settings import Grouping
from nrsim.preprocessing.columns import ColumnEvaluator
from nrsim.preprocessing.groups import group_rows
from nrsim.study.expressions import parse_expression

MAX_STRATA = 10_000


@dataclass(eq=False)
class PopulationFrame:
    """The population divided into one stage's sampling units; it implements `StageFrame`.

    Attributes:
        columns: The population's variables, with the scenario's parameters.
        unit_column: The column that identifies the units, or None if each row is a unit.
        rows: The row indices sorted by unit, or None if the rows are already in that order.
        unit_offsets: Each unit's start in `rows`, then the row count; shape (units + 1,).
        parent_indices: Each unit's parent at the previous stage, ascending; 0 at the first stage.
        is_first_stage: Whether the units are PSUs.
        required_rows: The rows in which an expression must have a value; None means all.
    """

    columns: ColumnEvaluator
    unit_column: str | None
    rows: IntArray | None
    unit_offsets: IntArray
    parent_indices: IntArray
    is_first_stage: bool = True
    required_rows: BoolArray | None = None

    @classmethod
    def from_clusters(cls, columns: ColumnEvaluator, offsets: IntArray) -> Self:
        """Return the first-stage frame of the population's clusters, which start at `offsets`."""
        cluster_column = columns.study.settings.population.cluster
        return cls(columns, cluster_column, None, offsets, np.broadcast_to(0, len(offsets) - 1))

    def group_by_unit(self, unit_column: str) -> Self:
        """Return the first-stage frame whose PSUs `unit_column` identifies."""
        if unit_column == self.unit_column:
            return self
        offsets = np.array([0, len(self.columns)])
        undivided = replace(self, rows=None, unit_offsets=offsets, unit_column=unit_column)
        return replace(undivided.subdivide_by_unit(unit_column), is_first_stage=True)

    def subdivide_by_unit(self, unit_column: str | None) -> Self:
        """Return the next stage's frame, whose units `unit_column` identifies; None means rows.

        Identifiers need only be unique within a parent, so household numbers may restart in each
        county.
        """
        if not self.unit_column:
            raise ValueError("the previous stage selects individuals; set its `unit`")
        parent_count = len(self.unit_offsets) - 1
        parents = np.repeat(np.arange(parent_count), np.diff(self.unit_offsets))
        if unit_column is None:
            offsets = np.arange(len(parents) + 1)
            return type(self)(self.columns, None, self.rows, offsets, parents, is_first_stage=False)
        self.columns.require_complete(unit_column)
        codes = pd.factorize(self.columns[unit_column])[0]
        code_count = codes.max() + 1
        rows = np.arange(len(codes)) if self.rows is None else self.rows
        keys = parents * code_count + codes[rows]
        order = np.argsort(keys, kind="stable")
        offsets = np.flatnonzero(np.diff(keys[order], prepend=-1, append=-1))
        if unit_column != self.unit_column and code_count < len(offsets) - 1 == parent_count:
            raise ValueError(
                f"{unit_column!r} does not divide {self.unit_column!r}; put the larger unit first"
            )
        unit_parents = parents[offsets[:-1]]
        return type(self)(
            self.columns, unit_column, rows[order], offsets, unit_parents, is_first_stage=False
        )

    @property
    def row_unit_indices(self) -> IntArray:
        """Each row's unit index, of shape (rows,)."""
        units = np.repeat(np.arange(len(self.parent_indices)), np.diff(self.unit_offsets))
        return units if self.rows is None else units[np.argsort(self.rows)]

    def evaluate_numeric(self, formula: str) -> FloatArray:
        """Return the value of `formula` in each row."""
        expression = parse_expression(formula)
        return self.columns.evaluate_numeric(expression, required_rows=self.required_rows)

    def evaluate_positive(self, formula: str) -> FloatArray:
        """Return the value of `formula` in each row, or raise ValueError unless all exceed 0."""
        values = self.evaluate_numeric(formula)
        if (is_invalid := values <= 0).any():
            rows = self.columns.describe_rows(is_invalid)
            raise ValueError(f"{formula} must be above 0, and is not in {rows}")
        return values

    def evaluate_size_measures(self, formula: str) -> FloatArray:
        """Return each unit's measure of size, the value of `formula` in its rows."""
        return self.get_unit_values(self.evaluate_positive(formula), "the size")

    def read_row_values(self, column: str) -> FloatArray:
        """Return the stored numeric `column` in each row."""
        return np.asarray(self.columns.get_stored_column(column))

    def read_unit_values(self, column: str) -> FloatArray:
        """Return each unit's value of the stored numeric `column`."""
        return self.get_unit_values(self.read_row_values(column), repr(column))

    def assign_strata(self, grouping: Grouping | None) -> tuple[IntArray, list[str]]:
        """Return each unit's stratum index under `grouping`, and each stratum's label."""
        for name in grouping or ():
            self.columns.require_complete(name)
        groups = group_rows(self.columns, grouping or (), MAX_STRATA)
        return self.get_unit_values(groups.codes, "the stratum"), groups.labels

    def get_unit_values[Array: (FloatArray, IntArray)](self, values: Array, subject: str) -> Array:
        """Reduce `values` by row to one value for each unit.

        Raises:
            ValueError: If they vary within a unit. The message calls them `subject`.
        """
        rows = slice(None) if self.rows is None else self.rows
        if not self.unit_column:
            return values[rows]
        unit_values = values[rows][self.unit_offsets[:-1]]
        differs = np.empty(len(values), dtype=bool)
        differs[rows] = np.repeat(unit_values, np.diff(self.unit_offsets)) != values[rows]
        if differs.any():
            raise ValueError(
                f"{subject} must be the same for all members of a cluster ({self.unit_column}),"
                f" and differs from the first member's in {self.columns.describe_rows(differs)}"
            )
        return unit_values


def compute_household_indices(
    cluster_frame: PopulationFrame, stage_frames: Sequence[PopulationFrame]
) -> IntArray:
    """Return each row's household index, of shape (rows,).

    A household is a unit of `cluster_frame` within any larger units of `stage_frames`, because
    its identifier may restart in each of those.
    """
    households = cluster_frame.row_unit_indices
    for frame in stage_frames:
        unit_count = len(frame.parent_indices)
        crossed = np.unique_inverse(households * unit_count + frame.row_unit_indices)[1]
        if crossed.max() >= unit_count:  # some unit contains several households
            households = crossed
    return households
