"""A drawn sample, with the design variables that variance estimation needs."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nrsim.base.arrays import BoolArray, FloatArray, IntArray

# The variance stratum of a unit that is treated as selected independently of all others: it was
# drawn by Poisson sampling or with certainty, or it is the only sampled unit in its stratum.
INDEPENDENT_STRATUM = -1


class SampledUnits(NamedTuple):
    """The units that one sampling stage selected. At the first stage these are the PSUs.

    Attributes:
        unit_indices: Each case's unit, from 0.
        probabilities: Each unit's inclusion probability, conditional on the earlier stages. A value
            of 0 means sampling with replacement, which has no finite population correction.
        strata: Each unit's variance stratum, from 0, or `INDEPENDENT_STRATUM`. A stratum lies
            within one unit of the previous stage.
        is_fixed_size: Whether the stage selects a fixed number of units.
        center_singleton_psus: Whether a singleton PSU's total is centered at the mean of the
            stratified PSUs instead of at 0, like `survey.lonely.psu = "adjust"` in R.
        design_strata: At the first stage, the stratum that each unit was drawn from, even if its
            variance stratum is `INDEPENDENT_STRATUM`. None means the same as `strata`.
    """

    unit_indices: IntArray
    probabilities: FloatArray
    strata: IntArray
    is_fixed_size: bool = True
    center_singleton_psus: bool = False
    design_strata: IntArray | None = None

    @property
    def is_singleton(self) -> BoolArray:
        """Whether each unit is the only noncertainty unit sampled from its stratum."""
        is_independent = np.equal(self.strata, INDEPENDENT_STRATUM)
        return is_independent & (self.probabilities < 1) & self.is_fixed_size


@dataclass(frozen=True, eq=False)
class Sample:
    """The sampled cases, before any nonresponse.

    Attributes:
        rows: Each case's row in the population.
        weights: Each case's base weight.
        stages: The units selected at each stage, from the PSUs down.
        in_reference_sample: For a nonprobability sample stacked on its reference sample, whether
            each case belongs to the reference sample. None for a probability sample.
        stacked_samples: The nonprobability sample and the reference sample before stacking.
    """

    rows: IntArray
    weights: FloatArray
    stages: tuple[SampledUnits, ...]
    in_reference_sample: BoolArray | None = None
    stacked_samples: tuple[Sample, Sample] | None = None

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def psu_indices(self) -> IntArray:
        """Each case's primary sampling unit (PSU), from 0."""
        return self.stages[0].unit_indices

    @property
    def degrees_of_freedom(self) -> int:
        """The design degrees of freedom: the number of PSUs minus the number of strata.

        Two stacked samples get the smaller of their values, as either may dominate the variance.
        """
        strata = self.stages[0].strata
        if self.in_reference_sample is None:
            return _count_degrees_of_freedom(strata)
        return min(
            _count_degrees_of_freedom(strata[np.unique(self.psu_indices[mask])])
            for mask in (self.in_reference_sample, ~self.in_reference_sample)
        )

    @property
    def probability_sample_weights(self) -> FloatArray:
        """The base weights, with 0 for the cases of a nonprobability sample."""
        if self.in_reference_sample is None:
            return self.weights
        return self.weights * self.in_reference_sample

    def apply_replicate_factors(self, factors: FloatArray, retained_indices: IntArray) -> Sample:
        """Multiply each case's weight by `factors`, and keep the cases at `retained_indices`."""
        stages = tuple(
            units._replace(unit_indices=units.unit_indices[retained_indices])
            for units in self.stages
        )
        in_reference_sample = self.in_reference_sample
        if in_reference_sample is not None:
            in_reference_sample = in_reference_sample[retained_indices]
        weights = (self.weights * factors)[retained_indices]
        return Sample(self.rows[retained_indices], weights, stages, in_reference_sample)


def _count_degrees_of_freedom(psu_strata: IntArray) -> int:
    """Return PSUs minus strata, and at least 1. The independent PSUs count as one stratum."""
    stratum_count = int(np.count_nonzero(np.bincount(psu_strata - INDEPENDENT_STRATUM)))
    return max(len(psu_strata) - stratum_count, 1)
