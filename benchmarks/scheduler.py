"""How many workers one scheduler keeps busy.

    python -m benchmarks.scheduler --workers 100 300 1000 --seconds 600

The scheduler, driver, batches, TLS connections and files are a real run's. Only the replications
are not: they sleep, so that many dask workers fit in a few processes on one machine. Those
processes share its cores with the scheduler, which makes the figures a lower bound.
"""

import argparse
import asyncio
import logging
import multiprocessing
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pyarrow as pa

from nrsim.base.labels import Estimand
from nrsim.execution.dask_backends import LocalClusterBackend
from nrsim.execution.options import ExecutionOptions
from nrsim.execution.session import open_session
from nrsim.execution.worker import connect_worker
from nrsim.simulation.estimate_schema import ESTIMATE_SCHEMA
from nrsim.store.initialization import initialize_run
from nrsim.store.manifest import ScenarioRecord, StudyDescription
from nrsim.store.run_directory import RunDirectory

SCENARIOS = ("MCAR", "MAR", "NMAR")
WORKERS_PER_PROCESS = 125

logging.disable(logging.WARNING)


@dataclass
class SleepWorkload:
    seconds: float  # per replication

    def run_batch(self, scenario: str, replicates: range, methods: Sequence[str]) -> pa.Table:
        time.sleep(self.seconds * len(replicates))
        columns = {field.name: pa.nulls(len(replicates), field.type) for field in ESTIMATE_SCHEMA}
        columns["replicate"] = pa.array(np.arange(replicates.start, replicates.stop))
        return pa.table(columns, schema=ESTIMATE_SCHEMA)


def host_workers(address: str, keys: dict, worker_indices: range, scratch_directory: Path) -> None:
    async def run_workers() -> None:
        workers = []
        for name in map(str, worker_indices):
            workers.append(
                await connect_worker(address, name, keys, scratch=str(scratch_directory / name))
            )
            # A thousand workers' local periodic tasks would saturate the machine.
            for callback_name, timer in workers[-1].periodic_callbacks.items():
                if callback_name not in ("heartbeat", "keep-alive"):
                    timer.stop()
        await asyncio.gather(*(worker.finished() for worker in workers))

    asyncio.run(run_workers())


def create_run_directory(path: Path, cost: float) -> RunDirectory:
    description = StudyDescription(
        title="Sleep",
        study={},
        identity={"study": {}, "scenarios": dict.fromkeys(SCENARIOS), "methods": {"sleep": None}},
        population="none",
        population_size=1,
        replications=1,
        scenarios=[ScenarioRecord(name=n, family=n, sweep={}, truths=[0]) for n in SCENARIOS],
        methods=["sleep"],
        benchmarks=[],
        reference="sleep",
        targets=[Estimand("y", "mean", "all")],
    )
    population = pd.DataFrame({"y": [0]})
    return initialize_run(path, description, population, lambda *_: cost)


def measure_throughput(workers: int, seconds: float, cost: float) -> None:
    """Run a study that would take `seconds` if every worker were always busy."""
    replication_counts = dict.fromkeys(SCENARIOS, round(workers * seconds / cost / len(SCENARIOS)))
    with ExitStack() as stack:
        scratch_directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        backend = stack.enter_context(closing(LocalClusterBackend(0)))
        address = backend.dask_cluster.scheduler_address
        keys = backend.dask_cluster.security.get_tls_config_for_role("worker")
        for first in range(0, workers, WORKERS_PER_PROCESS):
            worker_indices = range(first, min(first + WORKERS_PER_PROCESS, workers))
            process = multiprocessing.get_context("spawn").Process(
                target=host_workers,
                args=(address, keys, worker_indices, scratch_directory),
                daemon=True,
            )
            process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
        backend.client.wait_for_workers(workers, timeout=600)
        run_directory = create_run_directory(scratch_directory / "run", cost)
        with open_session(ExecutionOptions(client=backend.client, progress=False)) as cluster:
            started, cpu = time.perf_counter(), time.process_time()
            cluster.run_replications(run_directory, SleepWorkload(cost), replication_counts)
            elapsed, cpu = time.perf_counter() - started, time.process_time() - cpu
        batches = sum(
            1
            for series in run_directory.manifest.series
            for _ in series.iter_partitions(run_directory.path)
        )
        results = {
            "workers": workers,
            "replications": sum(replication_counts.values()),
            "batches": batches,
            "seconds": elapsed,
            "busy %": 100 * sum(replication_counts.values()) * cost / (workers * elapsed),
            "driver CPU, % of a core": 100 * cpu / elapsed,
            "driver ms a batch": 1000 * cpu / batches,
            "driver MB": psutil.Process().memory_info().rss / 1e6,
        }
        print(
            "; ".join(f"{name}: {round(value, 1):,}" for name, value in results.items()), flush=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--workers", type=int, nargs="+", default=[100, 1000])
    parser.add_argument("--seconds", type=float, default=600, help="of work for each worker")
    parser.add_argument("--cost", type=float, default=0.025, help="seconds for one replication")
    options = parser.parse_args()
    for count in options.workers:
        measure_throughput(count, options.seconds, options.cost)


if __name__ == "__main__":
    main()
