"""The notes in which a calibration names the categories that it merged."""

import numpy as np

from nrsim.base.settings import Grouping
from nrsim.survey.data import Cases, CategoricalAuxiliary
from nrsim.survey.weighting.calibration.step import CalibrationStep
from nrsim.survey.weighting.step import StepContext


def get_calibration_notes(margins):
    cases, weights = Cases(np.arange(3), np.ones(3), None, margins, {}, None), np.ones(3)
    step = CalibrationStep(margins=[list(grouping) for grouping in margins])
    return step.apply(weights, StepContext(cases, None, None, weights)).get_notes()


def make_margin(codes, totals, labels, shared_groups=()):
    shared_groups = {grouping: np.array(groups) for grouping, groups in dict(shared_groups).items()}
    distances = np.zeros(len(totals) - 1)
    return CategoricalAuxiliary(
        np.array(codes), np.array(totals, float), distances, labels.split(), shared_groups
    )


def test_get_notes_names_merged_and_receiving_categories():
    age = Grouping(["age"])
    assert (
        get_calibration_notes({age: make_margin([0, 1, 2], [5, 2, 9], "age=1 age=2 age=3")}) == []
    )
    assert get_calibration_notes({age: make_margin([0, 2, 2], [5, 2, 9], "age=1 age=2 age=3")}) == [
        "No respondent has (age=2), so its total of 2 is merged with (age=3)."
    ]


def test_get_notes_names_dropped_margin():
    sex, age, crossed = Grouping(["sex"]), Grouping(["age"]), Grouping(["sex", "age"])
    (note,) = get_calibration_notes(
        {
            sex: make_margin([0, 0, 1], [10, 6], "m f", {crossed: [0, 1]}),
            age: make_margin([0, 1, 0], [10, 6], "young old", {crossed: [0, 1]}),
            crossed: make_margin(
                [0, 1, 2], [5, 5, 5, 1], "a b c d", {sex: [0, 0, 1, 1], age: [0, 1, 0, 1]}
            ),
        }
    )
    assert note.startswith(f"The margin {crossed} is not met: no respondent has (d)")
