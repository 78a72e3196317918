"""The probability sampling stages, and the schemes that they build.

Bernoulli and Poisson stages select units independently, so their sample size is random. Simple
random and PPS stages select a fixed number of units from each stratum. A census selects all.
"""

from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from nrsim.base.arrays import FloatArray, IntArray
from nrsim.base.errors import SettingError, error_location
from nrsim.base.settings import ExpressionText
from nrsim.survey.sampling.sample import INDEPENDENT_STRATUM
from nrsim.survey.sampling.selection import (
    argsort_groups,
    cast_to_int32,
    compute_group_offsets,
    expand_group_ranges,
    select_poisson,
    select_simple_random,
    select_systematic_pps,
)
from nrsim.survey.sampling.stage import (
    Allocation,
    SamplingScheme,
    SamplingStage,
    StageFrame,
    StratifiedStage,
    compute_inclusion_probabilities,
)


class CensusStage(SamplingStage):
    """Select every row, so that only response varies between replications."""

    kind: Literal["census"] = "census"
    weight: ExpressionText | None = None
    """The number of population members that each row represents. By default 1."""

    is_random = False

    def build_scheme(self, frame: StageFrame) -> SamplingScheme:
        return CensusScheme(np.ones(len(frame.parent_indices)))

    def evaluate_frequency_weights(self, frame: StageFrame) -> FloatArray:
        with error_location("weight"):
            return frame.evaluate_positive(self.weight or "1")

    @property
    def has_frequency_weights(self) -> bool:
        return bool(self.weight)

    def validate_multistage_use(self) -> None:
        hint = 'to take all of a stage\'s units, write kind = "srs", expected_fraction = 1'
        raise SettingError("a census cannot be part of a multistage design", hint, key=("kind",))


class BernoulliStage(StratifiedStage):
    """Select units independently, with equal probabilities within each stratum."""

    kind: Literal["bernoulli"] = "bernoulli"

    def build_scheme(self, frame: StageFrame) -> SamplingScheme:
        return PoissonScheme.from_allocation(self.allocate_sample(frame))


class PoissonStage(StratifiedStage):
    """Select units independently, with probabilities proportional to size."""

    kind: Literal["poisson"] = "poisson"
    size: ExpressionText | None = None
    """The measure of size. By default, the number of people in the unit."""

    def build_scheme(self, frame: StageFrame) -> SamplingScheme:
        return PoissonScheme.from_allocation(self.allocate_sample(frame, self.size))


class SimpleRandomStage(StratifiedStage):
    """Select a simple random sample without replacement from each stratum."""

    kind: Literal["srs"] = "srs"

    def build_scheme(self, frame: StageFrame) -> SamplingScheme:
        return FixedSizeScheme.from_allocation(self.allocate_sample(frame))


class PpsStage(StratifiedStage):
    """Select a fixed number of units from each stratum, by randomized systematic PPS sampling."""

    kind: Literal["pps"] = "pps"
    size: ExpressionText | None = None
    """The measure of size. By default, the number of people in the unit."""

    def build_scheme(self, frame: StageFrame) -> SamplingScheme:
        return SystematicPpsScheme.from_allocation(self.allocate_sample(frame, self.size))


@dataclass(frozen=True, eq=False)
class CensusScheme(SamplingScheme):
    """Selects every unit."""

    def select_units(self, parents: IntArray, rng: Generator) -> IntArray:
        return np.arange(len(self.probabilities))


@dataclass(frozen=True, eq=False)
class PoissonScheme(SamplingScheme):
    """Selects each unit independently, with its inclusion probability.

    Attributes:
        sorted_units: The units, sorted by parent and then by descending probability.
        sorted_probabilities: The inclusion probabilities of `sorted_units`.
        parent_offsets: Each parent's range in `sorted_units`.
    """

    sorted_units: NDArray[np.int32]
    sorted_probabilities: FloatArray
    parent_offsets: IntArray

    is_fixed_size = False

    @classmethod
    def from_allocation(cls, allocation: Allocation) -> Self:
        """Build the scheme that has exactly the probabilities of `allocation`."""
        probabilities = allocation.probabilities
        parents = cast_to_int32(allocation.parent_indices)[allocation.strata]
        parent_offsets = compute_group_offsets(parents, parents[-1] + 1)
        sorted_units = cast_to_int32(np.lexsort((-probabilities, parents)))
        return cls(probabilities, sorted_units, probabilities[sorted_units], parent_offsets)

    def select_units(self, parents: IntArray, rng: Generator) -> IntArray:
        indices = select_poisson(self.sorted_probabilities, self.parent_offsets, parents, rng)
        return self.sorted_units[indices].astype(np.int64)


@dataclass(frozen=True, eq=False)
class FixedSizeScheme(SamplingScheme):
    """Selects each stratum's certainty units, and a simple random sample of its other units.

    A subclass overrides `select_noncertainty_indices` to select those with unequal probabilities.

    Attributes:
        parent_offsets: Each parent's range of strata.
        certainty_units: The units with an inclusion probability of 1, sorted by stratum.
        certainty_offsets: Each stratum's range in `certainty_units`.
        noncertainty_units: The other units, sorted by stratum.
        noncertainty_offsets: Each stratum's range in `noncertainty_units`.
        noncertainty_sample_sizes: The number of noncertainty units to select from each stratum.
        signed_strata: Each unit's stratum h, or ~h for a certainty unit or a singleton unit.
    """

    parent_offsets: IntArray
    certainty_units: IntArray
    certainty_offsets: IntArray
    noncertainty_units: NDArray[np.int32]
    noncertainty_offsets: IntArray
    noncertainty_sample_sizes: IntArray
    signed_strata: NDArray[np.int32]

    @classmethod
    def from_allocation(cls, allocation: Allocation) -> Self:
        """Round each stratum's expected number of units, and recompute the probabilities."""
        strata = allocation.strata
        parents = allocation.parent_indices
        unit_counts = np.bincount(strata)
        expected_sizes = np.bincount(strata, allocation.probabilities).astype(np.float64)
        minimum_sizes = np.minimum(allocation.min_size, unit_counts)
        sample_sizes = np.maximum(_round_largest_remainder(expected_sizes, parents), minimum_sizes)
        probabilities = compute_inclusion_probabilities(
            allocation.size_measures, np.broadcast_to(1, len(strata)), strata, sample_sizes
        )

        sorted_units = cast_to_int32(argsort_groups(strata))
        is_certainty = probabilities == 1
        certainty_units = sorted_units[is_certainty[sorted_units]]
        certainty_counts = np.bincount(strata[certainty_units], minlength=len(sample_sizes))
        sample_sizes -= certainty_counts
        is_independent = is_certainty | (sample_sizes < 2)[strata]
        return cls(
            probabilities=probabilities,
            parent_offsets=compute_group_offsets(parents, parents[-1] + 1),
            certainty_units=certainty_units.astype(np.int64),
            certainty_offsets=np.append(0, np.cumsum(certainty_counts)),
            noncertainty_units=sorted_units[~is_certainty[sorted_units]],
            noncertainty_offsets=np.append(0, np.cumsum(unit_counts - certainty_counts)),
            noncertainty_sample_sizes=sample_sizes,
            signed_strata=cast_to_int32(np.where(is_independent, ~strata, strata)),
        )

    def select_noncertainty_indices(self, strata: IntArray, rng: Generator) -> IntArray:
        """Draw the sample of each of `strata`, and return indices in `noncertainty_units`."""
        return select_simple_random(
            self.noncertainty_offsets, self.noncertainty_sample_sizes, strata, rng
        )

    def select_units(self, parents: IntArray, rng: Generator) -> IntArray:
        strata = expand_group_ranges(self.parent_offsets, parents)
        certainty_units = self.certainty_units[expand_group_ranges(self.certainty_offsets, strata)]
        drawn_units = self.noncertainty_units[self.select_noncertainty_indices(strata, rng)]
        return np.concatenate([certainty_units, drawn_units])

    def get_variance_strata(self, units: IntArray) -> IntArray:
        return np.maximum(self.signed_strata[units], INDEPENDENT_STRATUM, dtype=np.int64)

    def get_design_strata(self, units: IntArray) -> IntArray:
        strata = self.signed_strata[units]
        return np.maximum(strata, ~strata, dtype=np.int64)

    @property
    def noncertainty_strata(self) -> tuple[IntArray, IntArray] | None:
        if not len(self.noncertainty_units):
            return None
        return self.noncertainty_units.astype(np.int64), self.noncertainty_offsets

    @property
    def has_exact_joint_probabilities(self) -> bool:
        # A subclass with its own selection must not inherit the claim of simple random sampling.
        select = type(self).select_noncertainty_indices
        is_simple_random = select is FixedSizeScheme.select_noncertainty_indices
        return is_simple_random or super().has_exact_joint_probabilities


class SystematicPpsScheme(FixedSizeScheme):
    """Selects the noncertainty units by systematic PPS sampling from a random order."""

    def select_noncertainty_indices(self, strata: IntArray, rng: Generator) -> IntArray:
        return select_systematic_pps(
            self.probabilities,
            self.noncertainty_units,
            self.noncertainty_offsets,
            self.noncertainty_sample_sizes,
            strata,
            rng,
        )


def _round_largest_remainder(values: FloatArray, groups: IntArray) -> IntArray:
    """Round `values` to integers, preserving the rounded sum of each of the ascending `groups`."""
    rounded = np.floor(values + 1e-6).astype(np.int64)
    deficits = np.bincount(groups, values).round() - np.bincount(groups, rounded)
    order = np.lexsort((rounded - values, groups))
    ranks = np.arange(len(order)) - np.searchsorted(groups, groups)
    rounded[order[ranks < deficits[groups]]] += 1
    return rounded
