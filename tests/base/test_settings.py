"""Tagged unions of settings."""

from typing import Literal

from nrsim.survey.method import Method
from nrsim.survey.weighting.step import WeightingStep


def test_tagged_field_accepts_instance_of_unregistered_subclass():
    class UnregisteredStep(WeightingStep):
        kind: Literal["unregistered"] = "unregistered"

    step = UnregisteredStep()
    assert "unregistered" not in WeightingStep.get_kinds()
    assert Method.from_table({"steps": [step]}).steps == [step]
