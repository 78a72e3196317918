"""The choice of method and its error rates, on studies whose correct choice is known."""

from collections import Counter

import numpy as np
import pytest

from nrsim.commands.description import describe_simulation
from nrsim.reporting.run import Run
from nrsim.results.verdict import choose_method
from nrsim.store.initialization import initialize_run
from nrsim.store.partition import EstimateRows
from tests.results.synthetic_runs import make_scenario, read_summary
from tests.results.verdict_runs import (
    draw_errors,
    make_run_from_errors,
    make_single_scenario_run,
    make_sweep_run,
)
from tests.studies import make_builder, make_study


def simulate_verdict(path, cell_covariates, seed, replication_count):
    """Simulate a study in which spending and response both rise with age.

    The baseline adjusts within cells of `cell_covariates`, which may omit age.
    """
    methods = {
        "current": {"response_model": "cells", "covariates": cell_covariates},
        "logistic": {"response_model": "logistic", "covariates": ["old"]},
        "by sex too": {"response_model": "cells", "covariates": [*cell_covariates, "female"]},
    }
    study = make_study(
        methods,
        seed=seed,
        outcomes={"spend": {}},
        derive={"old": "age >= 55"},
        population={"covariates": ["region", "old", "female"]},
        response={"expression": "old - 0.3"},
    )
    builder = make_builder(study)
    description = describe_simulation(builder, replication_count)
    directory = initialize_run(
        path, description, builder.population.frame, None, batch_size=replication_count
    )
    [(group, method_names)] = directory.manifest.get_active_groups("s")
    table = builder.simulation.run_batch("s", range(replication_count))
    rows = EstimateRows(table, 0, dict.fromkeys(method_names, replication_count))
    group.get_partition(directory.path, 0).add_rows(rows)
    return Run(directory).verdict()


@pytest.mark.parametrize(
    ("error_options", "expected"),
    [
        ({"sds": (1, 1.1, 1.3)}, "stay"),
        ({"sds": (1, 0.99, 1), "replication_count": 100_000}, "stay"),  # significant, but small
        ({"sds": (1, 0.97, 1.3), "replication_count": 60}, "too close"),
        ({"sds": (1, 0.3, 1), "replication_count": 49}, "untested"),
    ],
)
def test_choose_method_without_better_rival_does_not_switch(tmp_path, error_options, expected):
    assert make_single_scenario_run(tmp_path, **error_options).verdict().choice == expected


def test_choose_method_with_conflicting_scenarios_returns_depends(tmp_path):
    rng = np.random.default_rng(0)
    rival_sds = {"A": 0.8, "B": 0.8, "C": 0.8, "D": 1.2}
    scenario_errors = [
        (make_scenario(name), draw_errors(rng, sds=(1, sd, 2))) for name, sd in rival_sds.items()
    ]
    assert make_run_from_errors(tmp_path, scenario_errors).verdict().choice == "depends"


def test_choose_method_with_mostly_failed_replications_returns_untested(tmp_path):
    errors = draw_errors(np.random.default_rng(0), 200, sds=(1, 0.3, 1))
    errors[20:] = np.nan
    run = make_run_from_errors(tmp_path, [(make_scenario("S"), errors)])
    assert run.verdict().choice == "untested"


@pytest.mark.slow
def test_gain_and_tipping_point_mcse_match_repeated_studies(tmp_path):
    gaps = [-1, -0.75, -0.5, 0]
    tipping_points, gains = [], []
    for seed in range(150):
        run = make_sweep_run(tmp_path / str(seed), gaps, seed, 500)
        decision = choose_method(read_summary(run))
        tipping_points.append((decision.tipping_points[0].value, decision.tipping_points[0].mcse))
        gains.append((decision.gains[0].rmse_reduction, decision.gains[0].mcse))
    for estimates, true_value in ((tipping_points, -0.6), (gains, 0.2)):
        values, mcse = np.array(estimates).T
        assert values.mean() == pytest.approx(true_value, abs=0.01)
        assert np.sqrt(np.mean(mcse**2)) == pytest.approx(values.std(), rel=0.15)


@pytest.mark.slow
def test_choose_method_with_equal_methods_rarely_switches(tmp_path):
    def simulate_choice(seed):
        rng = np.random.default_rng(seed)
        scenario_errors = [(make_scenario(name), draw_errors(rng, 50)) for name in "AB"]
        return make_run_from_errors(tmp_path / str(seed), scenario_errors).verdict().choice

    assert np.mean([simulate_choice(seed) == "switch" for seed in range(300)]) <= 0.05


def test_choose_method_switches_when_cells_omit_strong_predictor(tmp_path):
    verdict = simulate_verdict(tmp_path, ["region"], 0, 60)
    assert (verdict.choice, verdict.rival) == ("switch", "logistic")


@pytest.mark.validate
def test_choose_method_with_correct_cells_rarely_switches(tmp_path):
    choice_counts = Counter(
        simulate_verdict(tmp_path / str(seed), ["old"], seed, 100).choice for seed in range(100)
    )
    print(dict(choice_counts))
    assert choice_counts["switch"] <= 5
