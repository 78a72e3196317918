"""Partitions of a sample into ordered classes, such as weighting classes or tree leaves."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from nrsim.base.arrays import BoolArray, FloatArray, IntArray


@dataclass(frozen=True, eq=False)
class ClassPartition:
    """A partition of cases into classes, numbered so that adjacent classes are similar.

    Attributes:
        codes: Shape (cases,). Each case's class.
        neighbor_distances: Shape (classes - 1,). The dissimilarity between each class and the
            next. Only the order of the distances matters: the closest classes are merged first.
        describe_classes: Returns a description of each class. It is a function because
            simulations rarely need the descriptions.
    """

    codes: IntArray
    neighbor_distances: FloatArray
    describe_classes: Callable[[], list[str]]


def merge_empty_classes(is_occupied: BoolArray, neighbor_distances: FloatArray) -> IntArray:
    """Merge each empty class into its nearest occupied class, by single linkage.

    A run of empty classes between two occupied classes is divided at its largest distance.

    Args:
        is_occupied: Shape (classes,). At least one class is occupied.
        neighbor_distances: Shape (classes - 1,). See `ClassPartition`.

    Returns:
        Shape (classes,). Each class's new code; the occupied classes are numbered from 0.
    """
    occupied_indices = is_occupied.nonzero()[0]
    if len(occupied_indices) == len(is_occupied):
        return occupied_indices
    # Boundary i lies between classes i and i + 1.
    boundaries = np.arange(occupied_indices[0], occupied_indices[-1])
    run_ids = np.cumsum(is_occupied)[boundaries]
    sorted_boundaries = boundaries[np.lexsort((-neighbor_distances[boundaries], run_ids))]
    run_starts = occupied_indices[:-1] - occupied_indices[0]
    starts_new_class = np.zeros(len(is_occupied), dtype=np.int64)
    starts_new_class[sorted_boundaries[run_starts] + 1] = 1
    return np.cumsum(starts_new_class)


def compute_class_means(codes: IntArray, values: FloatArray, weights: FloatArray) -> FloatArray:
    """Return the weighted mean of `values` in each class, given each case's class in `codes`."""
    means: FloatArray = np.bincount(codes, weights * values) / np.bincount(codes, weights)
    return means
