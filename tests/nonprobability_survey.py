"""Studies of an opt-in sample with a reference sample."""

import nrsim
from tests.studies import make_households

SELECTION = "0.025*age + 0.6*female - 0.6*(region == 'south')"
SRS = {"kind": "srs", "expected_sample": 600}
PPS = {"kind": "pps", "size": "size", "strata": "region", "expected_sample": 600}
TWO_STAGES = [{"kind": "srs", "strata": "region", "take": 400}, {"kind": "srs", "take": 2}]
COVARIATES = ["region", "age", "female"]


def make_pseudo_weight_step(model="logistic", **settings):
    return {"kind": "pseudo_weights", "model": model} | settings


def make_reference_calibration_step(**settings):
    step = {"kind": "calibrate", "margins": ["region", "female"], "totals": ["age"]}
    return step | {"to": "reference_sample"} | settings


def make_nonprobability_study(
    methods, *, reference=PPS, size=500, household_count=4000, scenario=(), **options
):
    design = {"kind": "opt-in", "expression": SELECTION, "expected_sample": size}
    table = {
        "population": {
            "frame": make_households(household_count),
            "cluster": "household",
            "covariates": COVARIATES,
        },
        "outcomes": {"spend": {}},
        "scenarios": {"s": {"design": design, "reference_sample": reference} | dict(scenario)},
        "methods": {
            name: {"steps": method} if isinstance(method, list) else method
            for name, method in methods.items()
        },
    }
    return nrsim.Study(**table | options)
