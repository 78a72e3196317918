"""A toy study and workload with no survey statistics, for testing the store and the backends."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.testing import assert_frame_equal

from nrsim.base.labels import Estimand
from nrsim.simulation.estimate_schema import ESTIMATE_SCHEMA, KEY_COLUMNS
from nrsim.store.initialization import initialize_run
from nrsim.store.manifest import ScenarioRecord, StudyDescription
from nrsim.store.partition import EstimateRows

METHODS = ["plain", "fancy"]


def describe_toy_study(scenarios=("A", "B"), methods=METHODS, seed=1, **overrides):
    """Return a `StudyDescription` with one estimand. `overrides` replace its fields."""
    fields = {
        "title": "Toy",
        "study": {},
        "identity": {
            "study": {"seed": seed},
            "scenarios": {name: {"n": 5} for name in scenarios},
            "methods": {name: {} for name in methods},
        },
        "population": "toy.csv",
        "population_size": 3,
        "replications": 10,
        "scenarios": [
            ScenarioRecord(name=name, family=name, sweep={}, truths=[0.5]) for name in scenarios
        ],
        "methods": list(methods),
        "benchmarks": [],
        "reference": methods[0],
        "targets": [Estimand("y", "mean", "all")],
    }
    return StudyDescription(**fields | overrides)


def initialize_toy_run(path, description=None, seconds=0.1, frame=None, **options):
    """Call `initialize_run` for a toy study whose replications are estimated to take `seconds`."""
    frame = pd.DataFrame({"y": [0, 1, 1]}) if frame is None else frame
    description = description or describe_toy_study()
    return initialize_run(path, description, frame, lambda *_: seconds, **options)


@dataclass
class ToyWorkload:
    """A workload whose estimates are means of seeded random draws from `values`.

    Attributes:
        seconds: The time to sleep for each replication.
        fails: Called with the scenario, replication index and method of each row. The row is an
            error if the result is true. Tests also use it as a hook for side effects.
    """

    values: np.ndarray = field(default_factory=lambda: np.linspace(0, 1, 5000))
    seconds: float = 0.0
    fails: Callable[[str, int, str], object] | None = None

    def run_batch(self, scenario, replications, methods=METHODS):
        time.sleep(self.seconds * len(replications))
        rows = [
            self.make_row(scenario, replication, method)
            for replication in replications
            for method in methods
        ]
        return pa.Table.from_pylist(rows, ESTIMATE_SCHEMA)

    def make_row(self, scenario, replication, method):
        key = (scenario, replication, method, "y", "mean", "all")
        row = dict(zip(KEY_COLUMNS, key, strict=True))
        if self.fails and self.fails(scenario, replication, method):
            return row | {"error": "no respondents"}
        generator = np.random.default_rng([replication, *os.fsencode(scenario + method)])
        return row | {"estimate": generator.choice(self.values, 5).mean()}


def write_estimates(run_directory, scenario, replication_count, workload=None):
    """Store the first `replication_count` replications of `scenario`, without a backend."""
    workload = workload or ToyWorkload()
    for group, methods in run_directory.manifest.get_active_groups(scenario):
        for batch in group.batching.iter_batches(replication_count):
            table = workload.run_batch(scenario, batch, methods)
            rows = EstimateRows(table, batch.start, dict.fromkeys(methods, len(batch)))
            group.get_partition(run_directory.leased_path, batch.start).add_rows(rows)


def get_partition_path(run_directory, scenario, start):
    """Return the path of the batch at `start`, in a scenario that has one partition group."""
    [(group, _)] = run_directory.manifest.get_active_groups(scenario)
    return group.get_partition(run_directory.path, start).path


def snapshot_files(directory):
    """Return each file's inode and contents, so that even an identical rewrite is detected."""
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {path: (path.stat().st_ino, path.read_bytes()) for path in paths}


def read_stored_estimates(run_path):
    """Read the estimates with pandas, as a user would, sorted by key."""
    return pd.read_parquet(run_path / "estimates").sort_values(list(KEY_COLUMNS), ignore_index=True)


def assert_toy_estimates(run_path, replication_counts, workload=None, methods=METHODS):
    """Assert that the run holds exactly the rows of `workload` for these counts, by scenario."""
    workload = workload or ToyWorkload()
    tables = [
        workload.run_batch(scenario, range(count), methods)
        for scenario, count in replication_counts.items()
    ]
    expected = pa.concat_tables(tables).to_pandas()
    expected = expected.sort_values(list(KEY_COLUMNS), ignore_index=True)
    assert_frame_equal(read_stored_estimates(run_path), expected, check_exact=True)
