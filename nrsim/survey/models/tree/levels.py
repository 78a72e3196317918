"""An inverted index from each covariate's distinct values (levels) to a tree node's rows.

The root's index is built by sorting. Each child's index is filtered from its parent's. The kernels
cast indices to unsigned types so that numba omits its check for negative indices.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from nrsim.base.arrays import INT64_ZERO, BoolArray, FloatArray, IntArray
from nrsim.base.jit import jit_compile

# Nonnegative integers below this are their own sort keys. It is also the key of a missing value.
MAX_DIRECT_KEY = 1024
# Rows are transposed in blocks of this many, which stay in the CPU cache.
_TRANSPOSE_BLOCK_ROWS = 128


class LevelIndex(NamedTuple):
    """The levels of every covariate in decreasing order, with NaN first, and the rows of each.

    A covariate's last level need not list its rows, because they are all the remaining ones. That
    omits the zeros, which are the majority of a typical survey's values.

    Attributes:
        level_offsets: Covariate `j` has the levels `level_offsets[j]:level_offsets[j + 1]`.
        values: Each level's value.
        row_counts: Each level's number of rows.
        member_offsets: Level `k` has the entries `member_offsets[k]:member_offsets[k + 1]` of
            `member_rows`.
        member_rows: The row indices, grouped by level.
    """

    level_offsets: IntArray
    values: FloatArray
    row_counts: IntArray
    member_offsets: IntArray
    member_rows: NDArray[np.uint32]


def build_level_index(values: FloatArray) -> LevelIndex:
    """Index the columns of `values`, which has shape (rows, covariates)."""
    values = np.ascontiguousarray(values, dtype=np.float64).view()
    # numba would compile separate versions for writable and read-only arrays.
    values.flags.writeable = False
    keys, has_direct_keys = _compute_direct_keys(values)
    for covariate in np.flatnonzero(~has_direct_keys):
        keys[covariate] = np.unique(values[:, covariate], return_inverse=True)[1]
    return _index_by_counting_sort(keys, values)


@jit_compile
def subset_level_index(parent: LevelIndex, rows: IntArray, parent_row_count: int) -> LevelIndex:
    """Return the index of the subset `rows` of `parent`, with the rows renumbered from 0."""
    new_row_numbers = np.full(parent_row_count, -1, np.int32)
    for index in range(len(rows)):
        new_row_numbers[rows[index]] = index
    covariate_count = len(parent.level_offsets) - 1
    parent_level_count = parent.level_offsets[covariate_count]
    max_members = min(parent.member_offsets[parent_level_count], covariate_count * len(rows))
    child = _allocate_level_index(covariate_count, parent_level_count, max_members + 1)
    level = member_count = 0
    for covariate in range(covariate_count):
        remaining_count = len(rows)
        end_level = parent.level_offsets[covariate + 1]
        for parent_level in range(parent.level_offsets[covariate], end_level):
            row_count = remaining_count
            if parent_level + 1 < end_level:
                first_member = parent.member_offsets[parent_level]
                for member in range(first_member, parent.member_offsets[parent_level + 1]):
                    # Write unconditionally and count afterward, to avoid a branch.
                    row = new_row_numbers[parent.member_rows[np.uint64(member)]]
                    child.member_rows[np.uint64(member_count)] = row
                    member_count += row >= 0
                row_count = member_count - child.member_offsets[level]
            if row_count:
                child.values[level] = parent.values[parent_level]
                child.row_counts[level] = row_count
                child.member_offsets[level + 1] = member_count
                level += 1
                remaining_count -= row_count
        child.level_offsets[covariate + 1] = level
    return child


@jit_compile
def get_row_levels(levels: LevelIndex, covariate: int, row_count: int) -> IntArray:
    """Return each row's level of `covariate`, numbered from 0 in increasing order of value."""
    last_level = levels.level_offsets[covariate + 1] - 1
    row_levels = np.zeros(row_count, np.int64)
    for level in range(levels.level_offsets[covariate], last_level):
        for member in range(levels.member_offsets[level], levels.member_offsets[level + 1]):
            row_levels[levels.member_rows[np.uint64(member)]] = last_level - level
    return row_levels


@jit_compile
def _compute_direct_keys(values: FloatArray) -> tuple[NDArray[np.int32], BoolArray]:
    """Cast `values` to integer sort keys, of shape (covariates, rows).

    Also returns whether each covariate's keys are valid: that is, whether all of its values are
    missing or are integers in [0, `MAX_DIRECT_KEY`).
    """
    row_count, covariate_count = values.shape
    keys = np.empty((covariate_count, row_count), np.int32)
    has_direct_keys = np.ones(covariate_count, np.bool_)
    block_keys = np.empty(_TRANSPOSE_BLOCK_ROWS * covariate_count, np.int32)
    for start in range(0, row_count, _TRANSPOSE_BLOCK_ROWS):
        stop = start + _TRANSPOSE_BLOCK_ROWS
        block_values = values[start:stop].ravel()
        for index in range(len(block_values)):
            value = block_values[index]
            key = np.int32(value if (value >= 0) & (value < MAX_DIRECT_KEY) else MAX_DIRECT_KEY)
            is_valid = ((key < MAX_DIRECT_KEY) & (key == value)) | (value != value)
            block_keys[index] = key if is_valid else -1
        for covariate in range(covariate_count):
            column = keys[covariate, start:stop]
            combined_bits = 0
            for row in range(len(column)):
                column[row] = block_keys[np.uint64(row * covariate_count + covariate)]
                combined_bits |= column[row]
            has_direct_keys[covariate] &= combined_bits >= 0
    return keys, has_direct_keys


@jit_compile
def _index_by_counting_sort(keys: NDArray[np.int32], values: FloatArray) -> LevelIndex:
    """Build the index of `values` from order-preserving `keys` of shape (covariates, rows)."""
    covariate_count, row_count = keys.shape
    min_keys = np.empty(covariate_count, np.int32)
    max_keys = np.empty(covariate_count, np.int32)
    max_levels = max_members = INT64_ZERO
    for covariate in range(covariate_count):
        min_key = max_key = keys[covariate, 0]
        for row in range(row_count):
            min_key = min(min_key, keys[covariate, row])
            max_key = max(max_key, keys[covariate, row])
        for row in range(row_count):
            max_members += keys[covariate, row] != min_key
        min_keys[covariate], max_keys[covariate] = min_key, max_key
        max_levels += max_key - min_key + 1

    levels = _allocate_level_index(covariate_count, max_levels, max_members)
    level_offsets, level_values, row_counts, member_offsets, member_rows = levels
    listed_rows = np.empty(row_count, np.uint32)
    level = 0
    for covariate in range(covariate_count):
        column = keys[covariate]
        min_key, max_key = min_keys[covariate], max_keys[covariate]
        listed_count = 0
        for row in range(row_count):
            listed_rows[np.uint64(listed_count)] = row
            listed_count += column[row] != min_key
        # A bucket first counts its key's rows, and then holds their next index in `member_rows`.
        buckets = np.zeros(max_key - min_key + 1, np.int64)
        for listed_row in listed_rows[:listed_count]:
            buckets[np.uint32(max_key - column[listed_row])] += 1
        for rank in range(max_key - min_key):
            if buckets[rank]:
                row_counts[level] = buckets[rank]
                member_offsets[level + 1] = member_offsets[level] + buckets[rank]
                buckets[rank] = member_offsets[level]
                level += 1
        for listed_row in listed_rows[:listed_count]:
            bucket = np.uint32(max_key - column[listed_row])
            member_rows[np.uint64(buckets[bucket])] = listed_row
            buckets[bucket] += 1
        for listed_level in range(level_offsets[covariate], level):
            level_values[listed_level] = values[
                member_rows[member_offsets[listed_level]], covariate
            ]
        # The last level has the minimum key, and lists no rows.
        minimum_row = 0
        while column[minimum_row] != min_key:
            minimum_row += 1
        level_values[level] = values[minimum_row, covariate]
        row_counts[level] = row_count - listed_count
        member_offsets[level + 1] = member_offsets[level]
        level += 1
        level_offsets[covariate + 1] = level
    return levels


@jit_compile
def _allocate_level_index(covariate_count: int, level_count: int, member_count: int) -> LevelIndex:
    """Return an index with this capacity, in which only the first offsets are initialized."""
    level_offsets = np.empty(covariate_count + 1, np.int64)
    member_offsets = np.empty(level_count + 1, np.int64)
    level_offsets[0] = member_offsets[0] = 0
    return LevelIndex(
        level_offsets,
        np.empty(level_count, np.float64),
        np.empty(level_count, np.int64),
        member_offsets,
        np.empty(member_count, np.uint32),
    )
