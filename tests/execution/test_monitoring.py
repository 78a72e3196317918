"""Crashed, stalled and unresponsive workers, on real processes."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from distributed import Client, LocalCluster

import nrsim
from nrsim.base.errors import RunError
from nrsim.base.threads import notify_method_started
from nrsim.execution import monitoring
from nrsim.execution.options import ExecutionOptions
from nrsim.execution.session import open_session
from nrsim.store.status import read_run_status
from tests import studies
from tests.execution.helpers import (
    make_hang_once_hook,
    read_driver_log,
    run_toy_workload,
    wait_until,
)
from tests.store.toy import ToyWorkload, assert_toy_estimates, initialize_toy_run

pytestmark = pytest.mark.slow

PLUGIN_TEMPLATE = """
import ctypes, os, time
from sklearn.linear_model import Ridge

class Faulty(Ridge):
    def fit(self, X, y, sample_weight=None):
        {statement}
        return super().fit(X, y)

faulty = Faulty()
"""


def run_faulty_plugin(tmp_path, statement, **options):
    """Run a study in which the method "custom" executes `statement` at the start of each fit."""
    plugin_path = tmp_path / "plugin.py"
    plugin_path.write_text(PLUGIN_TEMPLATE.format(statement=statement))
    study = studies.make_study({"plain": {}, "custom": {"response_model": "faulty"}})
    options = {"reps": 100, "workers": 2, "batch_size": 1} | options
    return nrsim.run(study, tmp_path / "run", plugins=plugin_path, **options)


@pytest.fixture
def short_timeouts(monkeypatch):
    monkeypatch.setattr(monitoring, "STALL_TIMEOUT_SECONDS", 1)
    monkeypatch.setattr(monitoring, "HEARTBEAT_TIMEOUT_SECONDS", 2)
    monkeypatch.setattr(monitoring, "HEARTBEAT_POLL_SECONDS", 1)


@pytest.fixture
def client():
    options = {"dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", **options) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


def test_segfaulting_model_ends_run_within_few_restarts(tmp_path):
    message = r"died, one in method 'custom' \(it was killed by signal 11"
    with pytest.raises(RunError, match=message):
        run_faulty_plugin(tmp_path, "ctypes.string_at(0)")
    log = read_driver_log(tmp_path / "run")
    assert 2 <= log.count("restarting it") <= 6
    assert "in fit" in log


@pytest.mark.usefixtures("short_timeouts")
def test_hanging_model_is_reported_then_times_out(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(monitoring, "STALL_ABORT_FACTOR", 12)
    report = "replications 0 to 0 of s, stalled in method 'custom' for 0:00:"
    with ThreadPoolExecutor() as executor:
        future = executor.submit(run_faulty_plugin, tmp_path, "time.sleep(1e6)", reps=1, workers=1)
        wait_until(lambda: (tmp_path / "run/logs").exists())
        wait_until(lambda: f"Overdue: {report}" in str(nrsim.status(tmp_path / "run")))
        with pytest.raises(RunError, match=f"timed out on {report}.*`keep_going`"):
            future.result()
    assert f"overdue: {report}" in capsys.readouterr().err


@pytest.mark.usefixtures("short_timeouts")
@pytest.mark.parametrize("first_slow_offset", [0, 4], ids=["within a batch", "across batches"])
def test_stall_timeout_adapts_to_slow_method(tmp_path, monkeypatch, first_slow_offset):
    monkeypatch.setattr(monitoring, "STALL_ABORT_FACTOR", 4)
    delays = [3, 7]  # the second would end the run if the first had not raised the timeout

    def delay_method(_, replication, method):
        notify_method_started(method)
        if method == "fancy" and replication % 5 >= first_slow_offset and delays:
            time.sleep(delays.pop(0))

    run_toy_workload(tmp_path, ToyWorkload(fails=delay_method), {"A": 10}, workers=1)
    assert_toy_estimates(tmp_path, {"A": 10})


def test_model_that_reads_stdin_fails_without_blocking(tmp_path):
    with pytest.raises(RunError, match=r"method 'custom' failed .*: EOFError"):
        run_faulty_plugin(tmp_path, "input()", batch_size=25)


@pytest.mark.usefixtures("short_timeouts")
@pytest.mark.parametrize("worker_count", [1, 2])
def test_suspended_worker_is_replaced_and_its_batch_retried(tmp_path, capsys, worker_count):
    def suspend_once(_, replication, __):
        if replication == 7 and not (tmp_path / ".suspended").exists():
            (tmp_path / ".suspended").touch()
            os.kill(os.getpid(), signal.SIGSTOP)

    run_toy_workload(tmp_path, ToyWorkload(fails=suspend_once), {"A": 30}, workers=worker_count)
    assert "computing replications 5 to 9 of A is unresponsive" in capsys.readouterr().err
    assert_toy_estimates(tmp_path, {"A": 30})


def test_workers_that_die_together_cost_batch_one_attempt(tmp_path):
    """When a job is cancelled, its idle workers briefly appear to be available."""
    started_marker = tmp_path / "started"
    workload = ToyWorkload(fails=make_hang_once_hook(started_marker))
    with ThreadPoolExecutor() as executor, open_session(ExecutionOptions(workers=3)) as session:
        client = session.backend.client
        client.wait_for_workers(3)
        processes = {address: psutil.Process(pid) for address, pid in client.run(os.getpid).items()}
        run_directory = initialize_toy_run(tmp_path / "run", batch_size=5)
        future = executor.submit(session.run_replications, run_directory, workload, {"A": 5})
        wait_until(started_marker.exists)
        for process in processes.values():
            process.suspend()
        deadline = time.monotonic() + 0.5
        while processes and time.monotonic() < deadline:
            for address, keys in client.processing().items():
                if keys and address in processes:
                    processes.pop(address).kill()
        for process in processes.values():
            process.kill()
        future.result()
    assert_toy_estimates(tmp_path / "run", {"A": 5})


@pytest.mark.usefixtures("short_timeouts")
@pytest.mark.parametrize(
    "signal_number", [signal.SIGSTOP, signal.SIGKILL], ids=["suspended", "killed"]
)
def test_stalled_batch_survives_loss_of_worker_on_external_cluster(client, tmp_path, signal_number):
    run_path = tmp_path / "run"
    release_marker = tmp_path / "release"
    hang_once = make_hang_once_hook(tmp_path / "started")

    def block_scenarios(scenario, *_):
        if scenario == "A":
            hang_once()
        while scenario == "B" and not release_marker.exists():
            notify_method_started("waiting")  # resets the timer, so B never stalls
            time.sleep(0.05)

    def has_retried_stalled_batch():
        status = read_run_status(run_path)
        completed_counts = sorted(scenario.done for scenario in status.scenarios)
        return completed_counts == [0, 5] and not status.overdue

    client.run(exec, "import tests.store.toy, nrsim.execution.task", {})
    pids = client.run(os.getpid)
    with ThreadPoolExecutor() as executor, open_session(ExecutionOptions(client=client)) as session:
        run_directory = initialize_toy_run(run_path, batch_size=5)
        workload = ToyWorkload(fails=block_scenarios)
        future = executor.submit(
            session.run_replications, run_directory, workload, {"A": 5, "B": 5}
        )
        wait_until(lambda: read_run_status(run_path).overdue)
        [pid] = [
            pids[address] for address, keys in client.processing().items() if "'A-" in str(keys)
        ]
        os.kill(pid, signal_number)
        try:
            if signal_number == signal.SIGKILL:  # dask itself retries the task
                wait_until(has_retried_stalled_batch, timeout_seconds=60)
        finally:
            release_marker.touch()
        future.result()
        if signal_number == signal.SIGSTOP:
            os.kill(pid, signal.SIGKILL)
    assert_toy_estimates(run_path, {"A": 5, "B": 5})


@pytest.mark.usefixtures("short_timeouts")
def test_heartbeat_timeout_grows_for_fit_that_holds_gil(tmp_path):
    def hold_gil(_, replication, method):
        import ctypes

        if replication % 5 == 0 and method == "plain":
            ctypes.PyDLL(None).sleep(5)

    run_toy_workload(tmp_path, ToyWorkload(fails=hold_gil), {"A": 10}, workers=1)
    assert_toy_estimates(tmp_path, {"A": 10})
