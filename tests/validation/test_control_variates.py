"""Control variates over 500 repeated studies, of 50 and of 1,000 replications.

Replications are independent, so a long run is split into studies. To save time it has estimates and
control variates only.
"""

from functools import cache
from itertools import product

import numpy as np
import pyarrow as pa
import pytest

from nrsim.base.errors import MethodError
from nrsim.base.random_streams import RandomStream
from nrsim.results.accuracy import MethodComparison
from nrsim.results.blocks import ReplicationBlock
from nrsim.results.control_variates import ControlVariateRegression
from nrsim.simulation.estimate_schema import CONTROL_VARIATE_COLUMNS, EXACT_CONTROLS_COLUMN
from nrsim.survey.estimation.estimators import EstimandEvaluator
from nrsim.survey.estimation.weighted_data import WeightedData
from nrsim.survey.weighting.fit_cache import ModelFitCache
from nrsim.survey.weighting.pipeline import compute_weights
from tests import studies

pytestmark = pytest.mark.validate

STUDY_COUNT, MAX_REPLICATIONS = 500, 1000
ADJUSTED = {"adjusted": {"response_model": "by-cell", "trim": 2}}
COMMON = {
    "models": {"by-cell": {"kind": "cells", "columns": ["region", "female"]}},
    "outcomes": {"spend": {}},
}
CASES = {
    # The smaller domain is sometimes empty, so that estimates fail.
    "poisson": {
        "design": {"kind": "poisson", "size": "size", "expected_sample": 200},
        "derive": {"oldest": "age >= 88"},
        "domains": ["oldest"],
    },
    "pps, two phases": {
        "design": [{"kind": "pps", "unit": "county", "take": 20}, {"kind": "srs", "take": 12}],
        "derive": {"county": "household // 20"},
        "phases": {"screener": {"reveals": ["age"]}, "interview": {}},
        "response": [{"phase": "screener", "expression": "1 + female"}, studies.MAR_RESPONSE],
        "estimands": ["total", "median"],
    },
}


@cache
def simulate_long_run(case):
    """Simulate the estimates and control variates of every study, without standard errors."""
    study = studies.make_study({"unadjusted": {}} | ADJUSTED, **COMMON | CASES[case])
    builder = studies.make_builder(study)
    scenario = builder.simulation.scenarios["s"]
    rng = np.random.default_rng(2027)
    shape = STUDY_COUNT * MAX_REPLICATIONS, len(scenario.methods), len(builder.targets)
    estimates = np.full(shape, np.nan)
    controls = np.empty((*shape, len(CONTROL_VARIATE_COLUMNS)), np.float32)
    set_indices = list(scenario.control_variates.inputs.set_index_by_method.values())
    stage_indices = [response.stage_index for response in scenario.responses]
    for index in range(len(estimates)):
        sample = scenario.design.draw_sample(rng)
        indicators = [response.draw_responses(sample, rng) for response in scenario.responses]
        controls[index] = scenario.control_variates.compute_values(sample, indicators)[set_indices]
        data = scenario.population.observe_sample(sample, indicators, stage_indices)
        fits = ModelFitCache(data, scenario.models, RandomStream((0, index)))
        for method_index, method in enumerate(scenario.methods.values()):
            try:
                weighted_data = WeightedData(fits, compute_weights(method.steps, fits))
            except MethodError:
                continue
            evaluator = EstimandEvaluator(method.estimator, weighted_data, scenario.blocks)
            estimates[index, method_index] = evaluator.compute_estimates()
    truths = np.array(builder.compute_truths(scenario.design))
    return builder.targets, truths, estimates, controls, scenario.control_variates.exact_count


def compute_measures(truths, estimates, controls, exact_count, use_control_variates=True):
    """Compute one study's performance measures as the summary does."""
    columns = dict(zip(CONTROL_VARIATE_COLUMNS, np.moveaxis(controls, -1, 0), strict=True))
    columns |= {"estimate": estimates, EXACT_CONTROLS_COLUMN: exact_count}
    columns["replicate"] = np.arange(len(estimates))[:, None, None]
    table = pa.table(
        {name: np.broadcast_to(values, estimates.shape).ravel() for name, values in columns.items()}
    )
    block = ReplicationBlock(table, estimates.shape[1:])
    regression = (
        ControlVariateRegression([block], estimates.shape[1], truths, 0)
        if use_control_variates
        else None
    )
    while True:
        comparison = MethodComparison(estimates.shape[1], truths, 0)
        comparison.add_block(block, regression and regression.compute_corrections(block))
        if not (regression and regression.disable_cells(comparison.overcorrected_cells)):
            break
    measures = comparison.compute_measures(None) | {
        "mse_difference": comparison.baseline_pairs.estimate_mse()
    }
    return np.array(
        [measures[name] for name in MEASURE_NAMES]
    )  # (measure, value or error, method, target)


MEASURE_NAMES = ["bias", "mse", "rmse", "bias_difference", "mse_difference", "rmse_difference"]


@pytest.mark.parametrize("replications", [50, MAX_REPLICATIONS])
@pytest.mark.parametrize("case", CASES)
def test_corrected_measures_are_unbiased_with_accurate_mcse(case, replications):
    targets, truths, estimates, controls, exact_count = simulate_long_run(case)
    count = min(len(estimates) // replications, 4 * STUDY_COUNT)
    study_ranges = [slice(n * replications, (n + 1) * replications) for n in range(count)]
    corrected, plain = (
        np.array(
            [
                compute_measures(truths, estimates[rows], controls[rows], exact_count, flag)
                for rows in study_ranges
            ]
        )
        for flag in (True, False)
    )
    pooled = compute_measures(truths, estimates, controls, exact_count, use_control_variates=False)
    failures = []
    for (measure_index, name), (method, target) in product(
        enumerate(MEASURE_NAMES), np.ndindex(estimates.shape[1:])
    ):
        if name.endswith("difference") and not method:
            continue
        (values, mcses), (plain_values, _) = (
            x[:, measure_index, :, method, target].T for x in (corrected, plain)
        )
        empirical_mcse, (truth, error) = (
            values.std(ddof=1),
            pooled[measure_index, :, method, target],
        )
        z = (values.mean() - truth) / np.hypot(empirical_mcse / np.sqrt(count), error)
        mcse_ratio = np.sqrt((mcses**2).mean()) / empirical_mcse
        gain = plain_values.var() / values.var()
        label = f"{name}, method {method}, {' '.join(targets[target])}"
        print(f"{label}: z {z:.1f}, MCSE ratio {mcse_ratio:.3f}, variance ratio {gain:.1f}")
        # The root of an unbiased MSE is biased low, and more so without control variates.
        if not abs(mcse_ratio - 1) < 0.1 or (not name.startswith("rmse") and not abs(z) < 3.5):
            failures.append(label)
    assert not failures
