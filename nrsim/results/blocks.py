"""Read a scenario's stored estimates as a stream of arrays of bounded size."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from nrsim.base.arrays import FloatArray, IntArray
from nrsim.store.run_directory import RunDirectory

MAX_BLOCK_ROWS = 100_000
# Relative differences below this are floating-point error, not sampling error.
ROUNDING_TOLERANCE = 1e-12


@dataclass(frozen=True)
class ReplicationBlock:
    """The stored rows of a whole number of replications of one scenario.

    Attributes:
        table: Rows ordered by replication, then method, then estimand.
        cell_shape: The number of methods and the number of estimands.
    """

    table: pa.Table
    cell_shape: tuple[int, int]

    @property
    def cell_count(self) -> int:
        return self.cell_shape[0] * self.cell_shape[1]

    @property
    def replication_count(self) -> int:
        return int(self.table.num_rows) // self.cell_count

    @property
    def replication_indices(self) -> IntArray:
        """The index of each replication within its scenario, shape (replication,)."""
        return np.asarray(self.table["replicate"].to_numpy()[:: self.cell_count])

    def has_values(self, column: str) -> bool:
        """Return whether `column` has at least one non-null value."""
        return bool(self.table[column].null_count < self.table.num_rows)

    def __getitem__(self, column: str) -> FloatArray:
        """Return `column` with shape (method, estimand, replication), and NaN where not finite."""
        rows = self.table[column].to_numpy().reshape(-1, *self.cell_shape)
        values = np.array(np.moveaxis(rows, 0, -1), dtype=np.float64, order="C")
        values[np.isinf(values)] = np.nan
        return values


def read_blocks(
    directory: RunDirectory,
    scenario_name: str,
    columns: Sequence[str],
    max_replications: int | None = None,
) -> Iterator[ReplicationBlock]:
    """Yield `columns` of a scenario's first `max_replications` replications (all, if None).

    Blocks have a fixed size that is independent of partition boundaries. Sums are therefore taken
    in the same order, and are identical to the bit, for any batch size.
    """
    cell_shape = len(directory.manifest.methods), len(directory.manifest.targets)
    cell_count = cell_shape[0] * cell_shape[1]
    block_row_count = max(MAX_BLOCK_ROWS // cell_count, 1) * cell_count
    buffer = []
    buffered_row_count = total_row_count = 0
    for table in directory.read_estimates(scenario_name, list(columns)):
        if max_replications is not None:
            table = table.slice(0, max_replications * cell_count - total_row_count)
        buffer.append(table)
        buffered_row_count += table.num_rows
        total_row_count += table.num_rows
        while buffered_row_count >= block_row_count:
            buffered_table = pa.concat_tables(buffer)
            yield ReplicationBlock(buffered_table.slice(0, block_row_count), cell_shape)
            buffer = [buffered_table.slice(block_row_count)]
            buffered_row_count -= block_row_count
        if max_replications is not None and total_row_count == max_replications * cell_count:
            break
    if buffered_row_count:
        yield ReplicationBlock(pa.concat_tables(buffer), cell_shape)


def compute_errors(estimates: FloatArray, true_values: FloatArray) -> FloatArray:
    """Return `estimates` minus `true_values`, with errors within rounding tolerance set to 0.

    Args:
        estimates: Shape (method, estimand, replication).
        true_values: Shape (estimand,).
    """
    errors = estimates - true_values[:, None]
    errors[np.abs(errors) <= ROUNDING_TOLERANCE * np.abs(true_values[:, None])] = 0
    return errors


def get_first_finite(values: FloatArray) -> FloatArray:
    """Return the first finite element along the last axis, or the first element if none is."""
    return np.take_along_axis(values, np.isfinite(values).argmax(-1, keepdims=True), -1)[..., 0]
