"""Runs on a dask cluster that the user started."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import dask
import pytest
from distributed import Client, LocalCluster

from nrsim.base.errors import InputError, RunError
from nrsim.execution import dispatch, task
from nrsim.execution.dask_backends import LocalClusterBackend
from tests.execution import helpers
from tests.execution.helpers import list_partitions, wait_until
from tests.store.toy import ToyWorkload, assert_toy_estimates, read_stored_estimates

pytestmark = pytest.mark.slow

run_toy_workload = partial(helpers.run_toy_workload, batch_size=3)


@pytest.fixture(scope="module")
def client():
    options = {"dashboard_address": "127.0.0.1:0", "scheduler_kwargs": {"dashboard": False}}
    with (
        LocalCluster(n_workers=1, threads_per_worker=3, host="127.0.0.1", **options) as cluster,
        Client(cluster, set_as_default=False) as client,
    ):
        yield client


def test_two_runs_share_client_and_leave_it_running_and_clean(client, tmp_path):
    workloads = {
        tmp_path / "one": ToyWorkload(),
        tmp_path / "two": ToyWorkload(ToyWorkload().values + 1),
    }
    with ThreadPoolExecutor() as executor:
        futures = [
            executor.submit(run_toy_workload, path, workload, {"A": 50}, client=client)
            for path, workload in workloads.items()
        ]
    for future in futures:
        future.result()
    for path, workload in workloads.items():
        assert_toy_estimates(path, {"A": 50}, workload)
    assert list(client.run(lambda: len(task._workload_cache)).values()) == [0]
    assert not client.futures
    assert not list(tmp_path.glob("*/.driver-*"))
    assert not list(tmp_path.glob(".nrsim-*"))


def test_scheduler_given_by_address_is_used_and_left_running(client, tmp_path):
    run_toy_workload(tmp_path, ToyWorkload(), {"B": 10}, scheduler=client.scheduler.address)
    assert_toy_estimates(tmp_path, {"B": 10})
    assert client.submit(abs, -1).result() == 1


def test_keep_going_stores_every_failure(client, tmp_path):
    workload = ToyWorkload(fails=lambda *_: True)
    run_toy_workload(tmp_path, workload, {"A": 60}, client=client, keep_going=True)
    assert read_stored_estimates(tmp_path)["error"].tolist() == ["no respondents"] * 120


def test_worker_with_different_versions_computes_nothing(client, tmp_path, monkeypatch):
    versions = task.get_comparable_versions() | {"numpy": "1.0"}
    monkeypatch.setattr(dispatch, "get_comparable_versions", lambda: versions)
    with pytest.raises(RunError, match=r"a worker on .* has numpy .* where the driver has 1\.0"):
        run_toy_workload(tmp_path, ToyWorkload(), {"A": 10}, client=client)
    assert not list_partitions(tmp_path)


@pytest.mark.parametrize(
    ("modify_file", "message"),
    [
        (lambda path: path.unlink(), "cannot read the prepared study"),
        (lambda path: path.write_bytes(path.read_bytes()[::-1]), "has changed since the driver"),
    ],
)
def test_worker_rejects_modified_workload_file(client, tmp_path, monkeypatch, modify_file, message):
    class ModifyingDispatcher(dispatch.BatchDispatcher):
        def dispatch_batches(self):
            path = self.context.workload_file.path
            assert path.parents[1] == tmp_path.parent  # beside the run directory
            modify_file(path)
            super().dispatch_batches()

    monkeypatch.setattr(dispatch, "BatchDispatcher", ModifyingDispatcher)
    with pytest.raises(RunError, match=message):
        run_toy_workload(tmp_path, ToyWorkload(), {"A": 10}, client=client)
    assert not list_partitions(tmp_path)


def test_worker_without_nrsim_is_reported_and_left_running(client, tmp_path):
    client.run(exec, "import sys; sys.modules['nrsim.execution.task'] = None", {})
    thread_counts = client.nthreads()
    try:
        with pytest.raises(RunError, match=r"ModuleNotFoundError.*need the same nrsim"):
            run_toy_workload(tmp_path, ToyWorkload(), {"A": 3}, client=client)
    finally:
        client.run(exec, "import sys; del sys.modules['nrsim.execution.task']", {})
    assert client.nthreads() == thread_counts


def test_closed_scheduler_ends_run(tmp_path):
    with ThreadPoolExecutor() as executor, closing(LocalClusterBackend(0)) as backend:
        future = executor.submit(
            run_toy_workload, tmp_path, ToyWorkload(), {"A": 10}, client=backend.client
        )
        wait_until(lambda: backend.dask_cluster.scheduler.tasks)
    with pytest.raises(RunError, match="scheduler has disconnected"):
        future.result()


def test_tls_scheduler_is_reached_with_dask_settings(tmp_path):
    with closing(LocalClusterBackend(1)) as backend:
        address = backend.dask_cluster.scheduler_address
        keys = backend.dask_cluster.security.get_tls_config_for_role("client")
        with pytest.raises(InputError, match=r"distributed\.comm\.tls"):
            run_toy_workload(tmp_path, ToyWorkload(), {"A": 10}, scheduler=address)
        tls_settings = {
            "distributed.comm.tls.ca-file": keys["ca_file"],
            "distributed.comm.tls.client.cert": keys["cert"],
            "distributed.comm.tls.client.key": keys["key"],
        }
        with dask.config.set(tls_settings):
            run_toy_workload(tmp_path, ToyWorkload(), {"A": 10}, scheduler=address)
    assert_toy_estimates(tmp_path, {"A": 10})
