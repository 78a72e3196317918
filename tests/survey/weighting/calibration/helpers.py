"""Helpers that run one `calibrate` step, in a study or on plain arrays."""

import numpy as np

from nrsim.base.settings import Grouping
from nrsim.survey.data import Cases, CategoricalAuxiliary, ContinuousAuxiliary
from nrsim.survey.weighting.calibration.step import POPULATION_SIZE_MARGIN, CalibrationStep
from nrsim.survey.weighting.step import StepContext
from tests.studies import make_households, make_study, simulate_replication


def make_calibration_method(*earlier_steps, **step):
    """Return a method that applies `earlier_steps`, and then calibrates with `step`."""
    return {"steps": [*earlier_steps, {"kind": "calibrate", **step}]}


def run_weighting(method, **options):
    """Return the sampled rows with their `base` and `final` weights, and the weighting."""
    replication = simulate_replication(make_study({"m": method}, **options))
    if isinstance(result := replication.results["m"], Exception):
        raise result
    cases = options.get("frame", make_households()).iloc[replication.sample.rows]
    cases = cases.assign(base=replication.sample.weights, final=0.0)
    cases.loc[replication.is_respondent, "final"] = result.weighting.weights
    return cases, result.weighting


def calibrate_arrays(
    weights,
    target_weights,
    codes=(),
    continuous=(),
    replicate_factors=None,
    household_ids=None,
    **settings,
):
    """Calibrate `weights` to the totals of `codes` and `continuous` under `target_weights`."""
    names = [f"m{index}" for index in range(len(codes))]
    groupings = {
        Grouping([name]): margin_codes for name, margin_codes in zip(names, codes, strict=True)
    }
    margins = {
        grouping: CategoricalAuxiliary(
            margin_codes,
            np.bincount(margin_codes, target_weights),
            np.zeros(margin_codes.max()),
            [""] * (margin_codes.max() + 1),
        )
        for grouping, margin_codes in (
            groupings or {POPULATION_SIZE_MARGIN: np.zeros(len(weights), int)}
        ).items()
    }
    auxiliaries = {
        f"a{index}": ContinuousAuxiliary(values, values @ target_weights)
        for index, values in enumerate(continuous)
    }
    replicate_factors = np.ones(len(weights)) if replicate_factors is None else replicate_factors
    cases = Cases(
        np.arange(len(weights)), replicate_factors, None, margins, auxiliaries, household_ids
    )
    step = CalibrationStep(
        margins=names, totals=list(auxiliaries), by_cluster=household_ids is not None, **settings
    )
    return step.apply(weights, StepContext(cases, None, None, weights))


def build_dense_matrix(codes, continuous):
    """Return the dense design matrix, which the solver never forms."""
    return (
        np.column_stack(
            [
                *(margin_codes[:, None] == np.unique(margin_codes) for margin_codes in codes),
                *continuous,
            ]
        )
        * 1.0
    )
