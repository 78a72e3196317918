"""The `from_sample` design, which draws samples like the real one from its pseudo-population.

That population holds several copies of each of the real sample's PSUs. The four columns below
describe the copies. Run directories store their names, which therefore must not change.
"""

from typing import Literal, Self

import numpy as np
from pydantic import model_validator

from nrsim.base.arrays import FloatArray
from nrsim.base.errors import SettingError
from nrsim.survey.sampling.schemes import FixedSizeScheme, SystematicPpsScheme
from nrsim.survey.sampling.stage import Allocation, SamplingScheme, SamplingStage, StageFrame

STRATUM_COLUMN = "real sample's stratum"
"""The variance stratum of the PSU that the row's PSU is a copy of, numbered from 0."""
PSU_COLUMN = "real sample's PSU copy"
"""Identifies each copy of each PSU."""
COPY_COUNT_COLUMN = "real sample's copy count"
"""The number of copies of the row's PSU."""
FREQUENCY_COLUMN = "real sample's frequency"
"""The number of people that the row represents: its base weight divided by the copy count."""


class FromSampleStage(SamplingStage):
    """Draw samples with the real sample's strata, PSUs, cluster sizes and base weights."""

    kind: Literal["from_sample"] = "from_sample"

    copies_real_design = True
    generated_columns = (STRATUM_COLUMN, PSU_COLUMN, COPY_COUNT_COLUMN, FREQUENCY_COLUMN)

    @model_validator(mode="after")
    def _reject_unit(self) -> Self:
        if self.unit:
            fix = "name their column in sample.cluster"
            raise SettingError("from_sample selects the real sample's PSUs", fix, key=("unit",))
        return self

    @property
    def unit_column(self) -> str:
        return PSU_COLUMN

    @property
    def has_frequency_weights(self) -> bool:
        return True

    def build_scheme(self, frame: StageFrame) -> SamplingScheme:
        """Select as many PSUs from each stratum as the real sample has, each with 1 / copies."""
        strata = frame.read_unit_values(STRATUM_COLUMN).astype(np.int64)
        probabilities = 1 / frame.read_unit_values(COPY_COUNT_COLUMN)
        stratum_probabilities = np.zeros(strata.max() + 1)
        stratum_probabilities[strata] = probabilities
        is_simple_random = (probabilities == stratum_probabilities[strata]).all()
        parent_indices = np.zeros(len(stratum_probabilities), dtype=np.int64)
        allocation = Allocation(probabilities, strata, parent_indices, probabilities, min_size=1)
        scheme_type = FixedSizeScheme if is_simple_random else SystematicPpsScheme
        return scheme_type.from_allocation(allocation)

    def evaluate_frequency_weights(self, frame: StageFrame) -> FloatArray:
        return frame.read_row_values(FREQUENCY_COLUMN)

    def validate_multistage_use(self) -> None:
        raise SettingError(
            "from_sample is a whole design", "remove the other stages", key=("kind",)
        )
