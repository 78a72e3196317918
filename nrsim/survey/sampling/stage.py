"""The interface of a sampling stage, and the allocation of its sample to strata.

A stage selects units from within each unit that the previous stage selected, called their parent.
The first stage has a single parent: the whole population.
"""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Protocol, Self

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from pydantic import AfterValidator, Field, model_validator

from nrsim.base.arrays import FloatArray, IntArray
from nrsim.base.errors import SettingError, error_location, format_list, format_unknown_name
from nrsim.base.settings import (
    ColumnName,
    Grouping,
    NonEmptyList,
    PositiveFloat,
    Proportion,
    TaggedSettings,
)
from nrsim.survey.sampling.sample import INDEPENDENT_STRATUM
from nrsim.survey.sampling.selection import argsort_groups, cast_to_int32

if TYPE_CHECKING:
    from nrsim.survey.sampling.response import ResponsePropensities

SAMPLE_SIZE_KEYS = ("expected_sample", "expected_fraction", "take")


def _validate_expected_sample_size(size: float) -> float:
    if size < 1:
        raise ValueError(
            f"{size:g} is below 1 person; for a sampling fraction, use expected_fraction"
        )
    return size


ExpectedSampleSize = Annotated[PositiveFloat, AfterValidator(_validate_expected_sample_size)]
UnitCount = Annotated[int, Field(ge=1, le=10**9)]


class SamplingStage(TaggedSettings):
    """The settings of one sampling stage. A subclass implements `build_scheme`."""

    unit: ColumnName | None = None
    """The column that identifies the sampling units. By default, `population.cluster` at the first
    stage and individual rows at later stages."""

    is_random: ClassVar[bool] = True  # whether the sample varies between replications
    # Whether the pseudo-population must consist of whole copies of the real sample's PSUs.
    copies_real_design: ClassVar[bool] = False
    # The population columns that it reads although no setting names them.
    generated_columns: ClassVar[tuple[str, ...]] = ()

    @property
    def unit_column(self) -> str | None:
        """The column that identifies the sampling units, or None for the default units."""
        return self.unit

    def build_scheme(self, frame: StageFrame) -> SamplingScheme:
        """Compute the inclusion probabilities on `frame`, and return the scheme that draws units.

        Raises:
            ValueError: If the settings do not suit `frame`.
        """
        raise NotImplementedError

    @property
    def max_subsample_size(self) -> int | None:
        """The maximum number of rows subsampled from a selected unit, or None to take all."""
        return None

    @property
    def is_probability_sample(self) -> bool:
        """Whether the inclusion probabilities are known to the methods.

        If not, the stage implements `build_participation` in place of `build_scheme`.
        """
        return True

    def build_participation(
        self, frame: StageFrame, intercept: float | None = None
    ) -> ResponsePropensities:
        """Compute each row's participation propensity, reusing `intercept` if it is known."""
        raise NotImplementedError

    @property
    def has_frequency_weights(self) -> bool:
        """Whether its settings make a row represent several population members."""
        return False

    def evaluate_frequency_weights(self, frame: StageFrame) -> FloatArray | None:
        """Return the number of population members that each row represents, or None if 1."""
        return None

    def validate_multistage_use(self) -> None:
        """Raise SettingError if this stage cannot be part of a multistage design."""


class StageFrame(Protocol):
    """The sampling frame of one stage: the population's rows, grouped into that stage's units.

    A method raises ValueError if its argument is invalid for the population.

    Attributes:
        unit_column: The column that identifies the units, or None if each row is a unit.
        rows: The population rows sorted by unit, or None if they are already in that order.
        unit_offsets: Each unit's first index in the sorted rows, followed by the row count.
        parent_indices: Each unit's parent, in ascending order. All are 0 at the first stage.
        is_first_stage: Whether the units are PSUs.
    """

    unit_column: str | None
    rows: IntArray | None
    unit_offsets: IntArray
    parent_indices: IntArray
    is_first_stage: bool

    def evaluate_numeric(self, expression: str, /) -> FloatArray:
        """Evaluate `expression` for each population row."""

    def evaluate_positive(self, expression: str, /) -> FloatArray:
        """Evaluate `expression`, which must be positive, for each population row."""

    def evaluate_size_measures(self, expression: str, /) -> FloatArray:
        """Evaluate `expression`, which must be positive and constant within units, per unit."""

    def read_row_values(self, column: str, /) -> FloatArray:
        """Return the stored numeric `column`, for each population row."""

    def read_unit_values(self, column: str, /) -> FloatArray:
        """Return the stored numeric `column`, which must be constant within units, per unit."""

    def assign_strata(self, grouping: Grouping | None, /) -> tuple[IntArray, list[str]]:
        """Return each unit's stratum under `grouping`, and each stratum's label."""

    def group_by_unit(self, unit_column: str, /) -> Self:
        """Return the first-stage frame whose PSUs are identified by `unit_column`."""

    def subdivide_by_unit(self, unit_column: str | None, /) -> Self:
        """Return the next stage's frame, whose units are `unit_column` or, if None, rows."""


@dataclass(frozen=True, eq=False)
class SamplingScheme:
    """The selection procedure of one stage on one frame. A subclass implements `select_units`.

    Attributes:
        probabilities: Each unit's inclusion probability, given that its parent is selected.
        is_fixed_size: Whether the number of selected units is fixed.
    """

    probabilities: FloatArray

    is_fixed_size: ClassVar[bool] = True

    def select_units(self, parents: IntArray, rng: Generator) -> IntArray:
        """Draw units from within each of the selected `parents`, and return them in any order."""
        raise NotImplementedError

    def get_variance_strata(self, units: IntArray) -> IntArray:
        """Return the variance stratum of each of `units`.

        A variance stratum has a fixed sample size. Other units get `INDEPENDENT_STRATUM`.
        """
        return np.full(len(units), INDEPENDENT_STRATUM)

    def get_design_strata(self, units: IntArray) -> IntArray | None:
        """Return the strata that `units` were drawn from, or None if their variance strata."""
        return None

    @property
    def noncertainty_strata(self) -> tuple[IntArray, IntArray] | None:
        """The noncertainty units sorted by stratum, and each stratum's offsets among them.

        None if there is no stratum from which a fixed number of units is drawn at random.
        """
        return None

    @property
    def has_exact_joint_probabilities(self) -> bool:
        """Whether `iterate_nesting_levels` gives exact joint inclusion probabilities.

        It does if each of `noncertainty_strata` is a simple random sample and all other units are
        selected independently.
        """
        return not self.is_fixed_size or bool((self.probabilities == 1).all())


@dataclass(frozen=True, eq=False)
class Allocation:
    """A stage's expected sample, allocated to strata. Each stratum lies within one parent.

    Attributes:
        size_measures: Each unit's measure of size.
        strata: Each unit's stratum.
        parent_indices: Each stratum's parent, in ascending order.
        probabilities: Each unit's inclusion probability, which gives every stratum its expected
            sample size.
        min_size: The fewest units that a fixed-size scheme selects from a stratum.
    """

    size_measures: FloatArray
    strata: IntArray
    parent_indices: IntArray
    probabilities: FloatArray
    min_size: int


class StratifiedStage(SamplingStage):
    """The base class of stages that have a sample size and optional strata.

    Exactly one of `SAMPLE_SIZE_KEYS` is set. A list of values is a sweep, and a table gives each
    stratum's value.
    """

    expected_sample: (
        ExpectedSampleSize | NonEmptyList[ExpectedSampleSize] | dict[str, ExpectedSampleSize] | None
    ) = None
    """The expected number of people sampled, in a one-stage design. A list is a sweep, and a table
    gives each stratum's size."""
    expected_fraction: Proportion | NonEmptyList[Proportion] | dict[str, Proportion] | None = None
    """The expected sampling fraction of each stratum; a list or table as for `expected_sample`."""
    take: UnitCount | NonEmptyList[UnitCount] | dict[str, UnitCount] | None = None
    """The number of units to select, within each unit of the previous stage; a list or table as
    for `expected_sample`."""
    strata: Grouping | None = None
    """The column or columns that define strata. By default there is one stratum."""
    per_cluster: UnitCount | None = None
    """The maximum number of people subsampled from each cluster of a one-stage design. By default
    all are taken."""

    @model_validator(mode="after")
    def _validate_sample_size(self) -> Self:
        if sum(getattr(self, key) is not None for key in SAMPLE_SIZE_KEYS) != 1:
            raise ValueError("give one of expected_sample, expected_fraction and take")
        key = self._sample_size_key
        if isinstance(getattr(self, key), dict) and self.strata is None:
            raise SettingError("a size for each stratum needs `strata`", key=(key,))
        return self

    @property
    def _sample_size_key(self) -> str:
        return next(key for key in SAMPLE_SIZE_KEYS if getattr(self, key) is not None)

    @property
    def max_subsample_size(self) -> int | None:
        return self.per_cluster

    def validate_multistage_use(self) -> None:
        problem = "this key is only for a one-stage design"
        if self.expected_sample:
            hint = "set `take` to the number of units, or set `expected_fraction`"
            raise SettingError(problem, hint, key=("expected_sample",))
        if self.per_cluster:
            hint = f'end the list with {{ kind = "srs", take = {self.per_cluster} }}'
            raise SettingError(problem, hint, key=("per_cluster",))

    def allocate_sample(self, frame: StageFrame, size: str | None = "1") -> Allocation:
        """Allocate the sample to strata, with probabilities proportional to `size` within each.

        Args:
            frame: This stage's sampling frame.
            size: The expression for the measure of size. None means each unit's number of rows.
        """
        if self.per_cluster and not frame.unit_column:
            raise SettingError("subsampling needs population.cluster", key=("per_cluster",))
        with error_location("size"):
            if size:
                size_measures = frame.evaluate_size_measures(size)
            elif frame.unit_column:
                size_measures = np.diff(frame.unit_offsets).astype(np.float64)
            else:
                raise ValueError("this key is required where the units are people")
        with error_location("strata"):
            strata, labels = frame.assign_strata(self.strata)
        # A later stage has a stratum for each combination of parent and label that occurs.
        stratum_keys = np.arange(len(labels))
        if not frame.is_first_stage:
            stratum_keys, strata = np.unique(
                frame.parent_indices * len(labels) + strata, return_inverse=True
            )
        parent_indices, label_indices = np.divmod(stratum_keys, len(labels))
        # A selected unit adds 1 to the sample size under `take`, and otherwise its sampled rows.
        max_contribution = 1 if self.take else self.per_cluster or 10**9
        contributions = cast_to_int32(np.diff(frame.unit_offsets)).clip(max=max_contribution)
        capacities = np.bincount(strata, contributions).astype(np.float64)

        requested = getattr(self, self._sample_size_key)
        with error_location(self._sample_size_key):
            if isinstance(requested, dict):
                requested = _order_by_stratum(requested, labels)[label_indices]
                if frame.is_first_stage and not self.expected_fraction:
                    for label, sample_size, capacity in zip(
                        labels, requested, capacities, strict=True
                    ):
                        with error_location(label):
                            self._validate_capacity(sample_size, capacity)
            elif not self.expected_fraction:
                if frame.is_first_stage:
                    self._validate_capacity(requested, capacities.sum())
                # Allocate each parent's sample to its strata in proportion to their sizes.
                stratum_sizes = np.bincount(strata, size_measures) if self.take else capacities
                parent_sizes = np.bincount(parent_indices, stratum_sizes)
                requested = requested * stratum_sizes / parent_sizes[parent_indices]
                if self.take:  # reallocate what exceeds a stratum's capacity to the other strata
                    parent_totals = np.bincount(parent_indices, requested)
                    requested = capacities * compute_inclusion_probabilities(
                        stratum_sizes / capacities, capacities, parent_indices, parent_totals
                    )
        sample_sizes = requested * capacities if self.expected_fraction else requested
        probabilities = compute_inclusion_probabilities(
            size_measures, contributions, strata, sample_sizes
        )
        # Estimating a variance takes two units, and most of the variance is between PSUs.
        min_size = 2 if frame.is_first_stage else 1
        return Allocation(size_measures, strata, parent_indices, probabilities, min_size)

    def _validate_capacity(self, sample_size: float, capacity: float) -> None:
        if sample_size > capacity * (1 + 1e-12):
            noun = "units that" if self.take else "people who"
            problem = f"{sample_size:,.0f} is more than the {capacity:,.0f} {noun} can be sampled"
            raise SettingError(problem, "reduce the sample size")


def compute_inclusion_probabilities(
    size_measures: FloatArray,
    contributions: NDArray[Any],
    strata: IntArray,
    sample_sizes: FloatArray | IntArray,
) -> FloatArray:
    """Compute inclusion probabilities proportional to size, capped at 1.

    Unit i of stratum h gets pi_i = min(1, k_h x_i), with k_h such that sum(pi_i c_i) = n_h. Units
    that reach 1 become certainty units and k_h is recomputed, until no more do.

    Args:
        size_measures: x_i, for each unit.
        contributions: c_i, what each unit adds to the sample size when it is selected.
        strata: Each unit's stratum.
        sample_sizes: n_h, the expected sample size of each stratum.
    """
    is_certainty = np.zeros(len(size_measures), dtype=bool)
    noncertainty_units = cast_to_int32(argsort_groups(strata))
    noncertainty_counts = np.bincount(strata)
    stratum_count = len(noncertainty_counts)
    remaining_sizes = sample_sizes
    while True:
        # A 0 before each stratum makes reduceat round exactly as np.sum does. That matters because
        # the last bit of a probability can change the order of Poisson draws.
        starts = np.cumsum(noncertainty_counts) - noncertainty_counts
        size_totals = np.add.reduceat(
            np.insert((size_measures * contributions)[noncertainty_units], starts, 0),
            starts + np.arange(stratum_count),
        )
        scales = remaining_sizes / np.where(size_totals > 0, size_totals, 1)
        probabilities: FloatArray = scales[strata]
        probabilities *= size_measures
        probabilities[is_certainty] = 1
        reaches_one = probabilities > 1 - 1e-12
        if (reaches_one == is_certainty).all():
            return probabilities
        del probabilities  # reduces peak memory in the next iteration
        is_certainty = reaches_one
        noncertainty_units = noncertainty_units[~is_certainty[noncertainty_units]]
        remaining_sizes = sample_sizes - np.bincount(
            strata[is_certainty], contributions[is_certainty], stratum_count
        )
        noncertainty_counts = np.bincount(strata[~is_certainty], minlength=stratum_count)


def _order_by_stratum(table: dict[str, float], labels: list[str]) -> FloatArray:
    """Return the values of `table` in the order of `labels`, which must be exactly its keys."""
    for label in table:
        if label not in labels:
            raise SettingError(format_unknown_name("stratum", label, labels), key=(label,))
    if missing_labels := [repr(label) for label in labels if label not in table]:
        raise ValueError(f"no size for {format_list(missing_labels)}; give one for every stratum")
    return np.array([table[label] for label in labels], dtype=np.float64)
