"""A sample design: stages that select units within units, down to the population's rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
from numpy.random import Generator

from nrsim.base.arrays import FloatArray, IntArray
from nrsim.base.errors import KeyPath, error_location
from nrsim.survey.sampling import selection
from nrsim.survey.sampling.sample import INDEPENDENT_STRATUM, Sample, SampledUnits
from nrsim.survey.sampling.stage import SamplingScheme, SamplingStage, StageFrame


class DesignStage(NamedTuple):
    """One stage of a `SampleDesign`.

    Attributes:
        scheme: How the stage selects its units.
        parent_indices: For each of its units, the unit of the previous stage that contains it.
    """

    scheme: SamplingScheme
    parent_indices: IntArray


@dataclass(frozen=True, eq=False)
class SampleDesign:
    """A probability sample design on one population.

    Attributes:
        stages: The sampling stages, from the PSUs down.
        rows: The population rows sorted by last-stage unit, or None if already in that order.
        unit_offsets: Each last-stage unit's range in the sorted rows.
        max_subsample_size: The maximum number of rows subsampled from a last-stage unit.
        frequency_weights: The number of population members that each row represents, or None if 1.
    """

    stages: Sequence[DesignStage]
    rows: IntArray | None
    unit_offsets: IntArray
    max_subsample_size: int
    frequency_weights: FloatArray | None

    @classmethod
    def from_stages(
        cls, stages: Sequence[tuple[KeyPath, SamplingStage]], frames: Sequence[StageFrame]
    ) -> Self:
        """Build the design from `stages`, each with its study-file key, and their `frames`."""
        design_stages = []
        for (key, stage), frame in zip(stages, frames, strict=True):
            with error_location(*key):
                design_stages.append(DesignStage(stage.build_scheme(frame), frame.parent_indices))
                frequency_weights = stage.evaluate_frequency_weights(frame)
        max_members = stage.max_subsample_size or int(frame.unit_offsets[-1])
        return cls(design_stages, frame.rows, frame.unit_offsets, max_members, frequency_weights)

    @property
    def inclusion_probabilities(self) -> FloatArray:
        """The unconditional inclusion probability of each last-stage unit."""
        probabilities = self.stages[0].scheme.probabilities
        for stage in self.stages[1:]:
            probabilities = probabilities[stage.parent_indices] * stage.scheme.probabilities
        return probabilities

    @property
    def base_weights(self) -> FloatArray:
        """For each last-stage unit, the inverse inclusion probability of any of its rows."""
        subsampling_weights: FloatArray = np.diff(self.unit_offsets) / self.max_subsample_size
        subsampling_weights = subsampling_weights.clip(min=1)
        return subsampling_weights / self.inclusion_probabilities

    @cached_property
    def expected_sample_size(self) -> float:
        """The expected number of rows in the probability sample."""
        row_counts = np.subtract(self.unit_offsets[1:], self.unit_offsets[:-1], dtype=np.float64)
        row_counts.clip(max=self.max_subsample_size, out=row_counts)
        return float(self.inclusion_probabilities @ row_counts)

    @property
    def expected_certainty_subunit_count(self) -> float:
        """The expected number of second-stage units, or else of cases, in the certainty PSUs."""
        is_certain = self.stages[0].scheme.probabilities == 1
        if len(self.stages) > 1:
            second_stage = self.stages[1]
            in_certainty_psu = is_certain[second_stage.parent_indices]
            return float(second_stage.scheme.probabilities[in_certainty_psu].sum())
        row_counts = np.diff(self.unit_offsets)[is_certain]
        return float(row_counts.clip(max=self.max_subsample_size).sum())

    @property
    def expected_nonprobability_size(self) -> float:
        """The expected size of the nonprobability sample, which is 0 if there is none."""
        return 0.0

    def draw_sample(self, rng: Generator) -> Sample:
        """Draw one sample, with its base weights and every stage's units."""
        selected_by_stage = [np.zeros(1, dtype=np.int64)]  # the population is the PSUs' parent
        for stage in self.stages:
            selected_by_stage.append(np.sort(stage.scheme.select_units(selected_by_stage[-1], rng)))
        rows, unit_indices, sampling_fractions = selection.subsample_members(
            self.unit_offsets, selected_by_stage[-1], self.max_subsample_size, rng
        )
        if self.rows is not None:
            rows = self.rows[rows]

        # Walk from the rows up to the PSUs, multiplying the conditional probabilities.
        sampled_stages = []
        row_probabilities = sampling_fractions[unit_indices]
        if sampling_fractions.min(initial=1) < 1:  # subsampling within units is one more stage
            is_stratified = (row_probabilities < 1) & (self.max_subsample_size > 1)
            strata = np.where(is_stratified, unit_indices, INDEPENDENT_STRATUM)
            sampled_stages.append(SampledUnits(np.arange(len(rows)), row_probabilities, strata))
        for scheme, parent_indices in reversed(self.stages):
            units = selected_by_stage.pop()
            probabilities = scheme.probabilities[units]
            strata = scheme.get_variance_strata(units)
            sampled_units = SampledUnits(unit_indices, probabilities, strata, scheme.is_fixed_size)
            row_probabilities = row_probabilities * probabilities[unit_indices]
            if len(selected_by_stage) > 1:
                parents = np.searchsorted(selected_by_stage[-1], parent_indices[units])
                unit_indices = parents[unit_indices]
            else:
                design_strata = scheme.get_design_strata(units)
                sampled_units = sampled_units._replace(design_strata=design_strata)
            sampled_stages.append(sampled_units)

        weights = 1 / row_probabilities
        if self.frequency_weights is not None:
            weights *= self.frequency_weights[rows]
        return Sample(rows, weights, tuple(reversed(sampled_stages)))


def build_stage_frames[FrameT: StageFrame](
    stages: Sequence[tuple[KeyPath, SamplingStage]], frame: FrameT
) -> list[FrameT]:
    """Return the frame of each of `stages`, given the `frame` of `population.cluster` units."""
    frames: list[FrameT] = []
    for key, stage in stages:
        with error_location(*key, "unit"):
            if frames:
                frame = frame.subdivide_by_unit(stage.unit_column)
            elif stage.unit_column:
                frame = frame.group_by_unit(stage.unit_column)
        frames.append(frame)
    return frames
