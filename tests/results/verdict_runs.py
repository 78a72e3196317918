"""Synthetic runs of a baseline and two rivals, for which the correct verdict is known."""

import numpy as np

from nrsim.reporting.run import Run
from tests.results.synthetic_runs import (
    MEAN_ESTIMAND,
    create_directory,
    make_scenario,
    store_estimates,
)

METHODS = ["current", "rival", "other"]


def draw_errors(rng, replication_count=2000, sds=(1, 1, 1), biases=(0, 0, 0), estimand_count=1):
    """Return normal errors, correlated between methods and between estimands.

    The shape is (replication, method, estimand). `sds` and `biases` are by method, or by method and
    estimand.
    """
    method_count = len(sds)
    components = [
        (0.5, (replication_count, 1, 1)),
        (0.3, (replication_count, 1, estimand_count)),
        (0.2, (replication_count, method_count, estimand_count)),
    ]
    noise = sum(variance**0.5 * rng.normal(size=shape) for variance, shape in components)
    return np.reshape(biases, (method_count, -1)) + np.reshape(sds, (method_count, -1)) * noise


def make_run_from_errors(path, scenario_errors, estimands=(MEAN_ESTIMAND,)):
    """Return a finished run from (scenario, errors) pairs. Every true value is 10."""
    scenarios = [scenario for scenario, _ in scenario_errors]
    directory = create_directory(path, scenarios, METHODS, estimands, batch_size=10**4)
    for scenario, errors in scenario_errors:
        store_estimates(directory, scenario.name, 10 + errors)
    return Run(directory)


def make_single_scenario_run(path, **error_options):
    errors = draw_errors(np.random.default_rng(0), **error_options)
    return make_run_from_errors(path, [(make_scenario("S"), errors)])


def make_sweep_run(path, gaps, seed, replication_count=1000):
    """Return a sweep whose rival has SD 0.8 and bias `gap`, so that the MSEs cross at ±0.6."""
    errors = draw_errors(np.random.default_rng(seed), replication_count, sds=(1, 0.8, 2))
    scenario_errors = [
        (make_scenario(f"S (gap={gap})", family="S", gap=gap), errors + np.array([[0], [gap], [0]]))
        for gap in gaps
    ]
    return make_run_from_errors(path, scenario_errors)
