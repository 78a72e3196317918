"""Coverage for a nonprobability sample under correct models, whichever sample dominates."""

import numpy as np
import pytest
from scipy.stats import t

from tests.nonprobability_survey import (
    PPS,
    SRS,
    TWO_STAGES,
    make_nonprobability_study,
    make_pseudo_weight_step,
    make_reference_calibration_step,
)
from tests.studies import simulate_estimates

pytestmark = pytest.mark.validate
METHODS = {
    "pseudo-weights": [make_pseudo_weight_step()],
    "calibration": [make_reference_calibration_step()],
    "prediction": {"estimator": {"kind": "prediction", "model": "linear"}},
    "doubly robust": {
        "steps": [make_pseudo_weight_step()],
        "estimator": {"kind": "doubly_robust", "model": "linear"},
    },
}
CASES = {
    "similar sizes": {"size": 800, "reference": PPS | {"expected_sample": 1000}},
    "a small reference sample": {"size": 1500, "reference": SRS | {"expected_sample": 200}},
    "a quarter opt in": {
        "size": 1000,
        "household_count": 1600,
        "reference": [TWO_STAGES[0] | {"take": 1200}, TWO_STAGES[1]],
    },
}


@pytest.mark.parametrize("case", CASES)
def test_coverage_is_nominal(case):
    options = {"household_count": 20_000, "estimands": ["mean", "total"]} | CASES[case]
    rows = simulate_estimates(make_nonprobability_study(METHODS, **options), 2000)
    assert rows["error"].isna().all()
    margins_of_error = t.ppf(0.975, rows["degrees_of_freedom"]) * rows["standard_error"]
    groups = rows.assign(covers=abs(rows["estimate"] - rows["truth"]) <= margins_of_error).groupby(
        ["method", "estimand"]
    )
    table = (100 * groups["covers"].mean()).to_frame()
    table["ratio"] = groups["standard_error"].agg(lambda errors: np.sqrt(np.mean(errors**2)))
    table["ratio"] /= groups["estimate"].std()
    print(case, table, sep="\n")
    assert table["covers"].between(93, 96).all()
    assert table["ratio"].between(0.94, 1.06).all()
