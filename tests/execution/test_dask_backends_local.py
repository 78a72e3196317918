"""Runs on real local workers, with a toy workload whose estimates are known."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import dask
import numpy as np
import psutil
import pytest
from distributed import Client, Security

from nrsim.base.errors import RunError
from nrsim.execution import dask_backends
from nrsim.execution.dask_backends import count_available_cores, format_tunnel_command
from nrsim.execution.options import ExecutionOptions
from nrsim.execution.session import open_session
from tests.execution.helpers import find_worker_processes, read_driver_log, run_toy_workload
from tests.store.toy import ToyWorkload, assert_toy_estimates, initialize_toy_run

SCRIPT_WITHOUT_MAIN_GUARD = """
import os, signal, sys
from pathlib import Path
from nrsim.execution.options import ExecutionOptions
from nrsim.execution.session import open_session
from tests.store.toy import ToyWorkload, initialize_toy_run

print("the script began")
run_path = Path(sys.argv[1])

class DieOnceWorkload(ToyWorkload):
    def run_batch(self, scenario, replications, methods):
        if not (run_path / ".died").exists():
            (run_path / ".died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return super().run_batch(scenario, replications, methods)

with open_session(ExecutionOptions(workers=1)) as session:
    session.run_replications(initialize_toy_run(run_path), DieOnceWorkload(), {"A": 5})
"""


@pytest.fixture(scope="module")
def occupied_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server.getsockname()[1]


@pytest.fixture(scope="module")
def session(occupied_port):
    """A session with two workers, whose preferred dashboard port is in use."""
    with ExitStack() as stack:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(dask_backends, "DASHBOARD_PORT", occupied_port)
            session = stack.enter_context(open_session(ExecutionOptions(workers=2)))
        yield session


@pytest.mark.slow
def test_workers_are_single_threaded_and_share_mapped_arrays(session, tmp_path):
    class InspectingWorkload(ToyWorkload):
        def run_batch(self, scenario, replications, methods):
            assert type(self.values) is np.ndarray
            assert not self.values.flags.writeable
            assert self.values.ctypes.data % 64 == 0
            assert os.environ["OMP_NUM_THREADS"] == os.environ["OPENBLAS_NUM_THREADS"] == "1"
            return super().run_batch(scenario, replications, methods)

    values = np.arange(2_000_000.0)
    session.backend.client.wait_for_workers(2)
    run_directory = initialize_toy_run(tmp_path, batch_size=1)
    session.run_replications(run_directory, InspectingWorkload(values, seconds=0.02), {"A": 30})
    assert_toy_estimates(tmp_path, {"A": 30}, ToyWorkload(values))
    if sys.platform == "linux":
        workload_path = str(session.backend.workload_file.path)
        for worker in find_worker_processes():
            [mapping] = [entry for entry in worker.memory_maps() if entry.path == workload_path]
            assert mapping.size >= values.nbytes
            assert mapping.anonymous == 0


@pytest.mark.slow
def test_cluster_listens_on_loopback_and_requires_its_tls_key(session):
    client = session.backend.client
    client.wait_for_workers(2)
    listening_addresses = {
        connection.laddr.ip
        for process in (psutil.Process(), *find_worker_processes())
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    }
    assert listening_addresses == {"127.0.0.1"}
    scheduler_address = session.backend.dask_cluster.scheduler_address
    assert all(address.startswith("tls://") for address in (scheduler_address, *client.nthreads()))
    for scheme, security in (("tcp", None), ("tls", Security.temporary())):
        address = scheme + scheduler_address.removeprefix("tls")
        with pytest.raises(OSError):
            Client(address, security=security, timeout=0.5, set_as_default=False)


@pytest.mark.slow
def test_dashboard_avoids_occupied_port_and_serves_no_logs(session, occupied_port):
    open_url = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
    assert session.backend.dashboard_port != occupied_port
    assert b"Dask" in open_url(session.backend.dashboard_url).read()
    for page in ("info/main/logs.html", "exceptions", "hardware", "json/identity.json"):
        with pytest.raises(urllib.error.HTTPError, match="404"):
            open_url(session.backend.dashboard_url.replace("status", page))


@pytest.mark.slow
def test_worker_killed_during_batch_is_replaced(session, tmp_path):
    def die_once(_, replication, __):
        if replication == 7 and not (tmp_path / ".died").exists():
            (tmp_path / ".died").touch()
            os.kill(os.getpid(), signal.SIGKILL)

    run_directory = initialize_toy_run(tmp_path, batch_size=5)
    session.run_replications(run_directory, ToyWorkload(fails=die_once, seconds=0.03), {"A": 40})
    assert (tmp_path / ".died").exists()
    assert_toy_estimates(tmp_path, {"A": 40})
    assert len(find_worker_processes()) == 2


@pytest.mark.slow
def test_batch_that_kills_every_worker_ends_run(session, tmp_path):
    def die_at_7(_, replication, __):
        if replication == 7:
            os.kill(os.getpid(), signal.SIGKILL)

    run_directory = initialize_toy_run(tmp_path, batch_size=5)
    with pytest.raises(RunError, match="every worker that ran replications 5 to 9 of A died"):
        session.run_replications(run_directory, ToyWorkload(fails=die_at_7), {"A": 20})


@pytest.mark.slow
def test_worker_startup_failure_ends_run_with_its_output(tmp_path):
    with (
        pytest.raises(RunError, match="No module named 'no_such_library'"),
        open_session(ExecutionOptions(workers=1), ["no_such_library"]) as session,
    ):
        session.run_replications(initialize_toy_run(tmp_path), ToyWorkload(), {"A": 5})
    assert not list(tmp_path.glob(".driver-*"))


# This is the one run on a LocalCluster among the quick tests.
def test_run_works_in_thread_with_event_loop_and_restores_dask_config(tmp_path):
    async def run_notebook_cell():
        run_toy_workload(tmp_path, ToyWorkload(), {"A": 5}, workers=1, progress=False)

    initial_config = dask.config.serialize(dask.config.config)
    initial_workers = find_worker_processes()
    with ThreadPoolExecutor() as executor:
        executor.submit(asyncio.run, run_notebook_cell()).result()
    assert_toy_estimates(tmp_path, {"A": 5})
    assert dask.config.serialize(dask.config.config) == initial_config
    assert find_worker_processes() == initial_workers


@pytest.mark.slow
def test_script_without_main_guard_runs_once_when_worker_restarts(tmp_path):
    script_path = tmp_path / "script.py"
    script_path.write_text(SCRIPT_WITHOUT_MAIN_GUARD)
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}
    command = [sys.executable, script_path, tmp_path / "run"]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stdout) == (0, "the script began\n"), result.stderr
    assert "distributed" not in result.stderr
    log = read_driver_log(tmp_path / "run")
    assert "killed by signal 9" in log
    assert "the script began" not in log
    assert_toy_estimates(tmp_path / "run", {"A": 5})


@pytest.mark.slow
def test_worker_output_in_log_is_bounded(tmp_path):
    def print_excessively(*_):
        print("line\n" * 20_000, "x" * 1_000_000, file=sys.stderr)

    run_toy_workload(tmp_path, ToyWorkload(fails=print_excessively), {"A": 10}, workers=1)
    log = read_driver_log(tmp_path)
    assert len(log.encode()) < 1_500_000
    assert log.count("the rest is omitted") == 1
    assert_toy_estimates(tmp_path, {"A": 10})


def test_count_available_cores_respects_slurm_allocation(monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "1")
    assert count_available_cores() == 1
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "100000")
    assert count_available_cores() <= os.cpu_count()


def test_format_tunnel_command_uses_jump_host_only_from_compute_node(monkeypatch):
    monkeypatch.setattr("socket.getfqdn", lambda name: f"{name}.example.org")
    monkeypatch.setattr("socket.gethostname", lambda: "login1")
    monkeypatch.setenv("LOGNAME", "me")
    monkeypatch.delenv("SLURMD_NODENAME", raising=False)
    prefix = "ssh -N -L 9000:127.0.0.1:9000"
    assert format_tunnel_command(9000) == f"{prefix} me@login1.example.org"
    monkeypatch.setenv("SLURMD_NODENAME", "node7")
    monkeypatch.setenv("SLURM_SUBMIT_HOST", "login2")
    assert format_tunnel_command(9000) == f"{prefix} -J me@login2.example.org me@node7"
