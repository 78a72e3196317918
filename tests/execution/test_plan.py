"""The work plan's counts and order, checked against an enumeration of its batches."""

from itertools import groupby, islice

import pytest

from nrsim.execution.plan import WorkPlan
from tests.store.toy import get_partition_path, initialize_toy_run, write_estimates


@pytest.mark.parametrize("requested_count", [1, 9, 25, 26, 200])
def test_plan_counts_match_its_batches(tmp_path, requested_count):
    run_directory = initialize_toy_run(tmp_path)
    write_estimates(run_directory, "A", 25)
    run_directory.record_replication_counts({"A": 25}, completed=True)
    deleted_path = get_partition_path(run_directory, "A", 2)
    deleted_path.unlink()

    plan = WorkPlan(run_directory, {"A": requested_count, "B": requested_count}, set())
    batches = list(plan.iter_batches())
    assert plan.remaining_batch_count == len(batches)
    remaining_count = 2 * requested_count - sum(plan.completed_counts.values())
    assert sum(map(plan.compute_progress, batches)) == remaining_count
    lost_count = 2 if requested_count > 2 else 0
    assert plan.completed_counts == {"A": min(requested_count, 25) - lost_count, "B": 0}
    assert plan.missing_paths == ([deleted_path] if lost_count else [])


def test_plan_does_not_enumerate_future_batches(tmp_path):
    plan = WorkPlan(initialize_toy_run(tmp_path, seconds=100), {"A": 10**12, "B": 10**12}, set())
    assert plan.remaining_batch_count == 2 * 10**12
    assert [batch.scenario for batch in islice(plan.iter_batches(), 4)] == list("ABAB")


def test_group_by_scenario_starts_every_scenario_early_and_switches_rarely(tmp_path):
    run_directory = initialize_toy_run(tmp_path, batch_size=1)
    plan = WorkPlan(run_directory, {"A": 500, "B": 500}, set(), group_by_scenario=True)
    scenarios = (batch.scenario for batch in plan.iter_batches())
    run_lengths = [(name, len(list(group))) for name, group in groupby(scenarios)]
    assert run_lengths == [(name, count) for count in (1, 7, 56, 436) for name in "AB"]


def test_slow_scan_of_partitions_prints_progress(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("nrsim.base.progress.FIRST_LINE_DELAY_SECONDS", 0)
    run_directory = initialize_toy_run(tmp_path, batch_size=1)
    write_estimates(run_directory, "A", 3)
    WorkPlan(run_directory, {"A": 10}, set(), progress=True)
    assert capsys.readouterr().err.startswith("1 of 3 stored batches checked\n")
