"""Joint inclusion probabilities of a design, from which the true variance of any total follows.

Let w_i be the base weight of row i if it is sampled, and 0 otherwise. Then
E[w_i w_j] = pi_ij / (pi_i pi_j). Strata and units nest down to single rows, and this expectation
depends only on the smallest group that contains both i and j. So it is stored by group, in memory
proportional to the population size instead of its square.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from nrsim.base.arrays import FloatArray, IntArray
from nrsim.survey.sampling.design import SampleDesign
from nrsim.survey.sampling.selection import compute_group_offsets, expand_group_ranges


class PairMoments(NamedTuple):
    """The second moment of the weights for one class of pairs (i, j).

    Attributes:
        expected_weight_product: E[w_i w_j], for each group.
        shared_stage_count: The number of stages at which i and j are in the same unit. If i is j,
            it is the number of stages plus 1.
    """

    expected_weight_product: FloatArray
    shared_stage_count: int


class NestingLevel(NamedTuple):
    """Disjoint groups of rows, each of which lies within one group of the previous level.

    Attributes:
        rows: The population rows, sorted by group.
        group_offsets: Each group's range in `rows`.
        between_group_pairs: The moments of pairs that share only the previous level's group.
        within_group_pairs: The moments of pairs that share this level's group and no smaller one.
    """

    rows: IntArray
    group_offsets: IntArray
    between_group_pairs: PairMoments
    within_group_pairs: PairMoments


def iterate_nesting_levels(design: SampleDesign) -> Iterator[NestingLevel]:
    """Yield the levels of `design`: each stage's strata and units, and finally single rows.

    The moments are approximate at a stage whose `has_exact_joint_probabilities` is false.
    """
    rows = np.arange(design.unit_offsets[-1]) if design.rows is None else design.rows
    # For each unit, E[w_i w_j] over the stages so far, for two rows of that same unit.
    same_unit = np.ones(1)
    stage_offsets = _compute_stage_offsets(design)
    for depth, (stage, offsets) in enumerate(zip(design.stages, stage_offsets, strict=True)):
        probabilities = stage.scheme.probabilities
        same_unit = same_unit[stage.parent_indices]
        same_stratum = same_unit.copy()  # for rows of different units in one stratum
        if strata := stage.scheme.noncertainty_strata:
            units = strata[0]
            stratum_offsets = np.unique(strata[1])  # drops the empty strata
            starts = stratum_offsets[:-1]
            sample_sizes = np.add.reduceat(probabilities[units], starts).round()
            squared_sums = np.add.reduceat(probabilities[units] ** 2, starts)
            ratios = compute_joint_inclusion_ratio(sample_sizes, squared_sums)
            same_stratum[units] *= np.repeat(ratios, np.diff(stratum_offsets))
            first_units = units[starts]
            yield NestingLevel(
                rows[expand_group_ranges(offsets, units)],
                np.append(0, np.diff(offsets)[units].cumsum())[stratum_offsets],
                PairMoments(same_unit[first_units], depth),
                PairMoments(same_stratum[first_units], depth),
            )
        same_unit = same_unit / probabilities
        yield NestingLevel(
            rows, offsets, PairMoments(same_stratum, depth), PairMoments(same_unit, depth + 1)
        )

    depth = len(design.stages)
    unit_sizes = np.diff(design.unit_offsets)
    different_rows = same_row = same_unit
    if unit_sizes.max() > design.max_subsample_size:  # rows are subsampled within units
        sample_sizes = np.minimum(unit_sizes, design.max_subsample_size)
        different_rows = same_unit * np.where(
            sample_sizes < unit_sizes,
            compute_joint_inclusion_ratio(sample_sizes, sample_sizes**2 / unit_sizes),
            1,
        )
        yield NestingLevel(
            rows,
            design.unit_offsets,
            PairMoments(same_unit, depth),
            PairMoments(different_rows, depth),
        )
        same_row = same_unit * unit_sizes / sample_sizes
    yield NestingLevel(
        rows,
        np.arange(len(rows) + 1),
        PairMoments(different_rows.repeat(unit_sizes), depth),
        PairMoments(same_row.repeat(unit_sizes), depth + 1),
    )


def compute_joint_inclusion_ratio(sample_sizes: FloatArray, squared_sums: FloatArray) -> FloatArray:
    """Return pi_ij / (pi_i pi_j) for each stratum, assuming that it is equal for all pairs.

    The ratio is n (n - 1) / (n^2 - sum(pi_i^2)), where n is `sample_sizes` and the sum is
    `squared_sums`. It is exact for simple random sampling.
    """
    denominators = (sample_sizes**2 - squared_sums).clip(min=1e-300)
    return np.asarray(sample_sizes * (sample_sizes - 1) / denominators)


def _compute_stage_offsets(design: SampleDesign) -> list[IntArray]:
    """Return, for each stage, its units' ranges in the design's sorted rows."""
    offsets = [design.unit_offsets]
    for stage, previous_stage in zip(design.stages[:0:-1], design.stages[-2::-1], strict=True):
        parent_count = len(previous_stage.parent_indices)
        offsets.insert(0, offsets[0][compute_group_offsets(stage.parent_indices, parent_count)])
    return offsets
