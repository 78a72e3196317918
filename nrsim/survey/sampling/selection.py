"""Compiled algorithms that select units, and helpers for the grouped arrays that they read.

Grouped data is stored as in a compressed sparse row matrix: group g occupies the indices from
`offsets[g]` up to `offsets[g + 1]`.
"""

from typing import Any

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from nrsim.base.arrays import FloatArray, IntArray
from nrsim.base.jit import jit_compile


@jit_compile
def select_simple_random(
    offsets: IntArray, sample_sizes: IntArray, strata: IntArray, rng: Generator
) -> IntArray:
    """Draw a simple random sample without replacement from each of `strata`.

    Stratum h contributes `sample_sizes[h]` indices from its range in `offsets`. The running time
    is proportional to the sample size.
    """
    selected = np.empty(sample_sizes[strata].sum(), np.int64)
    selected_count = 0
    for stratum in strata:
        start, stop = offsets[stratum], offsets[stratum + 1]
        for index in _draw_distinct_integers(stop - start, sample_sizes[stratum], rng):
            selected[selected_count] = start + index
            selected_count += 1
    return selected


@jit_compile
def select_systematic_pps(
    probabilities: FloatArray,
    units: NDArray[np.int32],
    offsets: IntArray,
    sample_sizes: IntArray,
    strata: IntArray,
    rng: Generator,
) -> IntArray:
    """Draw a randomized systematic PPS sample from each of `strata` (Hartley and Rao, 1962).

    A Fisher-Yates shuffle puts each stratum in a new random order as it is scanned.

    Args:
        probabilities: Each unit's inclusion probability.
        units: The candidate units, sorted by stratum.
        offsets: Each stratum's range in `units`.
        sample_sizes: The number of units to select from each stratum.
        strata: The strata to sample from.
        rng: The source of randomness.

    Returns:
        The indices in `units` of the selected units.
    """
    selected = np.empty(sample_sizes[strata].sum(), np.int64)
    selected_count = 0
    for stratum in strata:
        order = np.arange(offsets[stratum], offsets[stratum + 1])
        target_count = selected_count + sample_sizes[stratum]
        distance_to_next = rng.random()
        for index in range(len(order)):
            if selected_count == target_count:
                break
            swap_index = index + int(rng.random() * (len(order) - index))
            order[index], order[swap_index] = order[swap_index], order[index]
            distance_to_next -= probabilities[units[order[index]]]
            # The second condition keeps the size exact if rounding error makes the sum too small.
            if distance_to_next < 0 or len(order) - index == target_count - selected_count:
                selected[selected_count] = order[index]
                selected_count += 1
                distance_to_next += 1
    return selected


@jit_compile
def select_poisson(
    sorted_probabilities: FloatArray, offsets: IntArray, groups: IntArray, rng: Generator
) -> IntArray:
    """Select each index in `groups` independently, with its probability.

    `sorted_probabilities` must be in descending order within each group. A geometric skip at the
    current probability finds the next candidate, which is accepted with the ratio of its own
    probability to that one (thinning). The running time is proportional to the sample size.
    """
    selected = []
    for group in groups:
        index, stop = offsets[group], offsets[group + 1]
        proposal_probability = sorted_probabilities[index]
        while index < stop:
            if proposal_probability < 1:
                skip = rng.standard_exponential() / -np.log1p(-proposal_probability)
                if skip >= stop - index:
                    break
                index += int(skip)
            if rng.random() * proposal_probability < sorted_probabilities[index]:
                selected.append(index)
            proposal_probability = sorted_probabilities[index]
            index += 1
    return np.array(selected, dtype=np.int64)


@jit_compile
def subsample_members(
    offsets: IntArray, units: IntArray, max_members: int, rng: Generator
) -> tuple[IntArray, IntArray, FloatArray]:
    """Draw a simple random sample of up to `max_members` rows from each of `units`.

    Returns:
        The selected rows, each row's index in `units`, and each unit's sampling fraction.
    """
    sampling_fractions = np.empty(len(units))
    row_count = 0
    for unit_index, unit in enumerate(units):
        size = offsets[unit + 1] - offsets[unit]
        sampling_fractions[unit_index] = min(size, max_members) / size
        row_count += min(size, max_members)
    rows = np.empty(row_count, np.int64)
    unit_indices = np.empty(row_count, np.int64)
    selected_count = 0
    for unit_index, unit in enumerate(units):
        size = offsets[unit + 1] - offsets[unit]
        if size <= max_members:
            for member in range(size):
                rows[selected_count] = offsets[unit] + member
                unit_indices[selected_count] = unit_index
                selected_count += 1
        else:
            for member in _draw_distinct_integers(size, max_members, rng):
                rows[selected_count] = offsets[unit] + member
                unit_indices[selected_count] = unit_index
                selected_count += 1
    return rows, unit_indices, sampling_fractions


@jit_compile
def _draw_distinct_integers(stop: int, count: int, rng: Generator) -> IntArray:
    """Draw a uniformly random subset of `count` integers below `stop`, by Floyd's algorithm."""
    selected = np.empty(count, np.int64)
    selected_set = {-1}  # a placeholder, from which numba infers the element type
    for index, maximum in enumerate(range(stop - count, stop)):
        candidate = int(rng.random() * (maximum + 1))
        selected[index] = maximum if candidate in selected_set else candidate
        selected_set.add(selected[index])
    return selected


def compute_group_offsets(groups: NDArray[Any], group_count: int) -> IntArray:
    """Return the `group_count` + 1 offsets of the groups in the ascending codes `groups`."""
    return np.append(0, np.cumsum(np.bincount(groups, minlength=group_count)))


@jit_compile
def expand_group_ranges(offsets: IntArray, groups: IntArray) -> IntArray:
    """Return every index that belongs to one of `groups`, group by group."""
    indices = [index for group in groups for index in range(offsets[group], offsets[group + 1])]
    return np.array(indices, dtype=np.int64)


def argsort_groups(groups: IntArray) -> IntArray:
    """Return a stable argsort of `groups`, in a dtype narrow enough for numpy's fast radix sort."""
    return np.argsort(groups.astype(np.min_scalar_type(groups.max())), kind="stable")


def cast_to_int32(values: IntArray) -> NDArray[np.int32]:
    """Halve the memory of an array with an entry per unit. No population has 2**31 rows."""
    return values.astype(np.int32)
