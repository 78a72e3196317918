"""A small study, and helpers that run and observe real drivers, workers and SLURM jobs."""

import os
import subprocess
import sys
import time

import numpy as np
import pandas as pd
import psutil

from nrsim.execution.options import ExecutionOptions
from nrsim.execution.session import open_session
from tests.store.toy import initialize_toy_run

STUDY = """
seed = 3
replications = 200

[population]
file = "frame.csv"
cluster = "household"
covariates = ["age", "poor"]

[outcomes.y]
expression = "y"

[scenarios.MCAR]
design = { kind = "bernoulli", expected_sample = 200 }
response = { expression = "0.6", link = "identity" }

[scenarios.MAR-200]
design = { kind = "bernoulli", expected_sample = 200 }
response = { expression = "1 - 1.5*poor", link = "logit" }

[models.xgb]
kind = "boosting"
rounds = 8
folds = 2

[methods.unadjusted]

[methods.two-step]
outcome_model = "xgb"
response_model = "tree"
"""


def write_study(directory):
    """Write `STUDY` and its population to `directory`, and return the study file's path."""
    generator = np.random.default_rng(0)
    poor = generator.integers(0, 2, 3000)
    columns = {
        "household": np.arange(3000) // 2,
        "age": generator.integers(18, 90, 3000),
        "poor": poor,
        "y": generator.binomial(1, 0.2 + 0.3 * poor),
    }
    pd.DataFrame(columns).to_csv(directory / "frame.csv", index=False)
    (directory / "study.toml").write_text(STUDY)
    return directory / "study.toml"


def run_toy_workload(run_path, workload, requested_counts, batch_size=5, **options):
    """Run `workload` into `run_path` in a new session. `options` are `ExecutionOptions` fields."""
    with open_session(ExecutionOptions(**options)) as session:
        run_directory = initialize_toy_run(run_path, batch_size=batch_size)
        session.run_replications(run_directory, workload, requested_counts)


def run_cli(*arguments):
    """Run the nrsim command in a subprocess, and return the completed process."""
    command = [sys.executable, "-m", "nrsim", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


class DriverProcess:
    """`nrsim run` in the background, in its own process group as at a terminal."""

    def __init__(self, study_path, run_path, stderr_path, *options, **popen_options):
        self.run_path = run_path
        self.stderr_path = stderr_path
        arguments = map(str, (study_path, "--out", run_path, *options))
        with stderr_path.open("w") as stderr_file:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "nrsim", "run", *arguments],
                stdout=subprocess.DEVNULL,
                stderr=stderr_file,
                process_group=0,
                # Descendants inherit this variable, even through SLURM, which identifies them.
                env=os.environ | {"RUN_LOG": str(stderr_path)},
                **popen_options,
            )
        self.pid = self.process.pid

    def read_stderr(self):
        return self.stderr_path.read_text()

    def wait_until(self, condition):
        """Return the first true result of `condition`, and fail if the driver exits first."""

        def check_condition():
            assert self.process.poll() is None, f"the run ended early:\n{self.read_stderr()}"
            return condition()

        return wait_until(check_condition, self.read_stderr)

    def wait_for_partitions(self, partition_count):
        self.wait_until(lambda: len(list_partitions(self.run_path)) >= partition_count)

    def wait_for_exit(self, expected_status=0):
        """Check that the driver exits cleanly with `expected_status`, and return its stderr."""
        status = self.process.wait(timeout=300)
        stderr = self.read_stderr()
        assert status == expected_status, (status, stderr)
        assert "Traceback" not in stderr or "job-" in stderr
        assert not self.find_descendants()
        return stderr

    def find_descendants(self):
        """Return the live worker and job processes that this driver started."""
        descendants = []
        for process in psutil.process_iter(["cmdline"]):
            command = process.info["cmdline"] or ()
            if "nrsim.execution.worker" not in command and "nrsim.execution.job" not in command:
                continue
            try:
                if is_alive(process) and process.environ().get("RUN_LOG") == str(self.stderr_path):
                    descendants.append(process)
            except psutil.Error:
                continue
        return descendants


def wait_until(condition, describe_state=str, timeout_seconds=120):
    """Poll `condition` and return its first true result. On timeout, show `describe_state()`."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out\n{describe_state()}"
        time.sleep(0.05)
    return result


def make_hang_once_hook(marker_path):
    """Return a `ToyWorkload.fails` hook whose first call creates `marker_path` and blocks."""

    def hang_once(*_):
        if not marker_path.exists():
            marker_path.touch()
            time.sleep(1e6)

    return hang_once


def list_queued_jobs(state=None):
    """Return the IDs of the jobs in squeue, optionally only those in `state`."""
    options = [f"--states={state}"] if state else []
    return subprocess.check_output(["squeue", "-h", "-o%i", *options], text=True).split()


def list_partitions(run_path):
    return sorted(run_path.glob("estimates/*/[0-9]*.parquet"))


def read_driver_log(run_path):
    return next(run_path.glob("logs/driver-*")).read_text()


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def find_worker_processes(parent_pid=None):
    """Return the live workers among the descendants of `parent_pid`, by default this process."""
    return [
        child
        for child in psutil.Process(parent_pid).children(recursive=True)
        if is_alive(child) and "nrsim.execution.worker" in child.cmdline()
    ]
