"""A nonprobability (opt-in) sample, stacked on a reference probability sample.

The population's members participate independently, with propensities that no method is given. In
the stacked sample the participants are the respondents, and the reference sample's cases are
nonrespondents whose base weights represent the population.
"""

from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
from numpy.random import Generator

from nrsim.base.arrays import BoolArray, FloatArray, IntArray
from nrsim.base.errors import SettingError
from nrsim.base.settings import ExpressionText, NonEmptyList
from nrsim.survey.sampling.design import SampleDesign
from nrsim.survey.sampling.response import ResponseMechanism, ResponsePropensities
from nrsim.survey.sampling.sample import INDEPENDENT_STRATUM, Sample, SampledUnits
from nrsim.survey.sampling.selection import select_poisson
from nrsim.survey.sampling.stage import ExpectedSampleSize, SamplingStage, StageFrame


class NonprobabilityStage(SamplingStage):
    """A nonprobability sample, in which each person participates independently."""

    kind: Literal["opt-in"] = "opt-in"
    expression: ExpressionText | None = None
    """The log odds of participation, up to an intercept. By default all are equal."""
    expected_sample: ExpectedSampleSize | NonEmptyList[ExpectedSampleSize]
    """The expected number of participants, which determines the intercept. A list is a sweep."""

    @property
    def is_probability_sample(self) -> bool:
        return False

    def build_participation(
        self, frame: StageFrame, intercept: float | None = None
    ) -> Participation:
        population_size = int(frame.unit_offsets[-1])
        sample_size = self.expected_sample
        assert not isinstance(sample_size, list)
        if self.unit:
            raise SettingError(
                "an opt-in sample has no sampling units", "remove `unit`", key=("unit",)
            )
        if sample_size >= population_size:
            problem = (
                f"{sample_size:,.0f} is not fewer than the population's {population_size:,} people"
            )
            raise SettingError(problem, "reduce the sample size", key=("expected_sample",))
        rate = sample_size / population_size
        mechanism = ResponseMechanism(expression=self.expression, rate=rate)
        propensities = mechanism.compute_propensities(frame, None, None, intercept=intercept)
        return Participation(**vars(propensities))

    def validate_multistage_use(self) -> None:
        raise SettingError(
            "an opt-in sample cannot be part of a multistage design",
            "remove the other stages",
            key=("kind",),
        )


class Participation(ResponsePropensities):
    """The true propensities to participate in a nonprobability sample."""

    def draw_responses(self, sample: Sample, rng: Generator) -> BoolArray:
        """Mark the participants as respondents. They were already drawn with the `sample`."""
        assert sample.in_reference_sample is not None
        return ~sample.in_reference_sample


@dataclass(frozen=True, eq=False)
class NonprobabilityDesign(SampleDesign):
    """Draws a nonprobability sample and a reference sample. The inherited fields are the latter's.

    Attributes:
        reference_design: The reference sample's design, which other scenarios may share.
        rows_by_descending_propensity: The population rows, by descending participation propensity.
        sorted_propensities: The participation propensities of `rows_by_descending_propensity`.
    """

    reference_design: SampleDesign
    rows_by_descending_propensity: IntArray
    sorted_propensities: FloatArray

    @classmethod
    def from_reference_design(
        cls, reference_design: SampleDesign, participation: ResponsePropensities
    ) -> Self:
        """Combine `reference_design` with the propensities in `participation`."""
        rows_by_descending_propensity = np.argsort(-participation.propensities, kind="stable")
        return cls(
            stages=reference_design.stages,
            rows=reference_design.rows,
            unit_offsets=reference_design.unit_offsets,
            max_subsample_size=reference_design.max_subsample_size,
            frequency_weights=None,
            reference_design=reference_design,
            rows_by_descending_propensity=rows_by_descending_propensity,
            sorted_propensities=participation.propensities[rows_by_descending_propensity].clip(
                min=1e-300
            ),
        )

    @property
    def expected_nonprobability_size(self) -> float:
        return float(self.sorted_propensities.sum())

    def draw_sample(self, rng: Generator) -> Sample:
        """Draw both samples, and stack them."""
        # With separate generators, a sweep over one sample's settings leaves the other unchanged.
        participation_rng, reference_rng = rng.spawn(2)
        offsets = np.array(
            [0, len(self.rows_by_descending_propensity)]
        )  # one group, which holds every row
        indices = select_poisson(self.sorted_propensities, offsets, offsets[:1], participation_rng)
        rows = np.sort(self.rows_by_descending_propensity[indices])
        # The probabilities are recorded as 0, so that no method can read the true propensities.
        units = SampledUnits(
            np.arange(len(rows)), np.zeros(len(rows)), np.full(len(rows), INDEPENDENT_STRATUM)
        )
        participants = Sample(rows, np.ones(len(rows)), (units,))
        return stack_samples(participants, self.reference_design.draw_sample(reference_rng))


def stack_samples(nonprobability_sample: Sample, reference_sample: Sample) -> Sample:
    """Concatenate two samples, renumbering units and strata so that they share none.

    `nonprobability_sample` has one stage. Someone who is in both samples appears twice.
    """
    [leading_units] = nonprobability_sample.stages
    unit_count = len(leading_units.strata)
    stages = []
    for units in reference_sample.stages:
        stratum_count = leading_units.strata.max(initial=INDEPENDENT_STRATUM) + 1
        strata = units.strata + np.where(units.strata == INDEPENDENT_STRATUM, 0, stratum_count)
        stages.append(
            units._replace(
                unit_indices=np.append(leading_units.unit_indices, units.unit_indices + unit_count),
                probabilities=np.append(leading_units.probabilities, units.probabilities),
                strata=np.append(leading_units.strata, strata),
                design_strata=None,
            )
        )
        # At later stages the nonprobability units are certainty units, which add no variance.
        leading_units = SampledUnits(
            leading_units.unit_indices,
            np.ones(unit_count),
            np.full(unit_count, INDEPENDENT_STRATUM),
        )
    return Sample(
        np.append(nonprobability_sample.rows, reference_sample.rows),
        np.append(nonprobability_sample.weights, reference_sample.weights),
        tuple(stages),
        np.repeat([False, True], [len(nonprobability_sample), len(reference_sample)]),
        (nonprobability_sample, reference_sample),
    )
