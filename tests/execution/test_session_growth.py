"""A run that gains and loses methods and scenarios has the same estimates as a new run."""

import random
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pytest

from nrsim.base.errors import RunError
from nrsim.execution.options import ExecutionOptions
from nrsim.execution.session import open_session
from nrsim.simulation.estimate_schema import KEY_COLUMNS
from nrsim.store.run_directory import RunDirectory
from nrsim.store.status import read_run_status
from tests.store.toy import (
    ToyWorkload,
    assert_toy_estimates,
    describe_toy_study,
    initialize_toy_run,
    read_stored_estimates,
    snapshot_files,
)


@pytest.fixture(
    scope="module",
    params=[pytest.param(0, id="in-process"), pytest.param(2, id="dask", marks=pytest.mark.slow)],
)
def session(request):
    with open_session(ExecutionOptions(workers=request.param, progress=False)) as session:
        yield session


@dataclass
class LoggingWorkload(ToyWorkload):
    """Log the key of each computed estimate, and raise in the batch of `failing_replication`."""

    log_path: Path | None = None
    failing_replication: int | None = None

    def run_batch(self, scenario, replications, methods):
        if self.failing_replication in replications:
            raise RunError("interrupted")
        with self.log_path.open("a") as file:
            file.writelines(f"{key}\n" for key in format_keys([scenario], replications, methods))
        return super().run_batch(scenario, replications, methods)


def format_keys(scenarios, replications, methods):
    return {
        f"{scenario} {replication} {method}"
        for scenario in scenarios
        for replication in replications
        for method in methods
    }


def get_keys(estimates):
    return {" ".join(map(str, key)) for key in estimates[list(KEY_COLUMNS[:3])].to_numpy()}


@pytest.mark.slow
@pytest.mark.parametrize(
    "seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(2, 8))]
)
def test_random_sequence_of_study_changes_and_interruptions_matches_new_run(
    session, tmp_path, seed
):
    generator = random.Random(seed)
    run_path = tmp_path / "run"
    for step in range(8):
        scenarios = generator.sample("ABC", generator.randint(1, 3))
        methods = generator.sample("pqrs", generator.randint(1, 4))
        requested_count = generator.randint(1, 10 + 5 * step)
        is_interrupted = generator.random() < 0.3
        failing_replication = generator.randrange(requested_count) if is_interrupted else None
        run_directory = initialize_toy_run(
            run_path, describe_toy_study(scenarios, methods), batch_size=generator.randint(2, 9)
        )
        previous_keys = get_keys(read_stored_estimates(run_path))
        log_path = tmp_path / f"log-{step}"
        log_path.touch()
        workload = LoggingWorkload(log_path=log_path, failing_replication=failing_replication)
        with suppress(RunError) if is_interrupted else nullcontext():
            session.run_replications(
                run_directory, workload, dict.fromkeys(scenarios, requested_count)
            )

        estimates = read_stored_estimates(run_path)
        assert not estimates.duplicated(list(KEY_COLUMNS)).any()
        assert previous_keys <= get_keys(estimates)
        requested_keys = format_keys(scenarios, range(requested_count), methods)
        assert set(log_path.read_text().splitlines()) <= requested_keys - previous_keys
        if is_interrupted:
            continue
        for status in read_run_status(run_path).scenarios:
            table = pa.concat_tables(RunDirectory.open(run_path).read_estimates(status.name))
            replications = sorted(set(table["replicate"].to_pylist()))
            assert replications[:requested_count] == list(range(requested_count))
            assert table.equals(ToyWorkload().run_batch(status.name, replications, methods))
            assert status.done == len(replications)


def test_adding_rewrites_no_partition_and_hiding_or_reordering_writes_none(session, tmp_path):
    counts = {"A": 10, "B": 10}
    session.run_replications(initialize_toy_run(tmp_path, batch_size=4), ToyWorkload(), counts)
    snapshot = snapshot_files(tmp_path / "estimates")

    reduced_study = describe_toy_study("BA", ["fancy"])
    session.run_replications(initialize_toy_run(tmp_path, reduced_study), ToyWorkload(), counts)
    assert snapshot_files(tmp_path / "estimates") == snapshot

    extended_study = describe_toy_study("CAB", ["new", "fancy", "plain"])
    run_directory = initialize_toy_run(tmp_path, extended_study)
    session.run_replications(run_directory, ToyWorkload(), counts | {"C": 10})
    assert snapshot_files(tmp_path / "estimates").items() > snapshot.items()
    assert_toy_estimates(tmp_path, counts | {"C": 10}, methods=extended_study.methods)
    new_run = initialize_toy_run(tmp_path / ".new", extended_study)
    assert run_directory.manifest.fingerprint == new_run.manifest.fingerprint


def test_partly_extended_run_is_unfinished_and_names_lagging_method(session, tmp_path):
    workload = ToyWorkload(fails=lambda _, index, method: method == "fancy" and index == 3)
    session.run_replications(initialize_toy_run(tmp_path, batch_size=4), workload, {"A": 20})
    changed_study = describe_toy_study(methods=["plain", "new"])
    session.run_replications(initialize_toy_run(tmp_path, changed_study), ToyWorkload(), {"A": 6})

    run_directory = RunDirectory.open(tmp_path)
    assert sum(table.num_rows for table in run_directory.read_estimates("A", ["estimate"])) == 12
    assert run_directory.get_lagging_methods() == ["new"]
    status = read_run_status(tmp_path).scenarios[0]
    assert (status.done, status.missing, status.failed) == (6, 14, 0)
    assert run_directory.read_replication("A", 10)["method"].to_pylist() == ["plain"]
