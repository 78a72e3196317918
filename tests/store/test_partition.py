"""Damaged partitions, and concurrent writes to one partition."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pytest

from tests.store.toy import (
    assert_toy_estimates,
    get_partition_path,
    initialize_toy_run,
    read_stored_estimates,
    write_estimates,
)


def flip_estimate_bit(path):
    content = bytearray(path.read_bytes())
    estimate_bytes = pd.read_parquet(path)["estimate"].to_numpy()[3].tobytes()
    content[content.index(estimate_bytes[:4]) + 1] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    "damage_file",
    [
        lambda path: os.truncate(path, 0),
        lambda path: os.truncate(path, path.stat().st_size // 2),
        lambda path: shutil.copy(path.with_name("0000000000.parquet"), path),
        lambda path: pd.DataFrame({"x": [1]}).to_parquet(path),
        flip_estimate_bit,
    ],
    ids=["empty", "truncated", "another batch", "another table", "flipped bit"],
)
def test_damaged_partition_is_skipped_listed_and_rewritable(tmp_path, damage_file):
    run_directory = initialize_toy_run(tmp_path, batch_size=4)
    write_estimates(run_directory, "A", 12)
    path = get_partition_path(run_directory, "A", 4)
    damage_file(path)
    assert [table["replicate"][0].as_py() for table in run_directory.read_estimates("A")] == [0, 8]
    assert run_directory.get_damaged_paths() == [path]
    write_estimates(run_directory, "A", 12)
    assert_toy_estimates(tmp_path, {"A": 12})


@pytest.mark.parametrize(("delayed_count", "other_count"), [(4, 7), (4, 10), (7, 4), (10, 4)])
def test_add_rows_never_replaces_longer_batch_with_shorter(
    tmp_path, monkeypatch, delayed_count, other_count
):
    """One writer is delayed just before its rename, while the other writes in full."""
    run_directory = initialize_toy_run(tmp_path, batch_size=10)
    original_replace = Path.replace

    def replace_after_other_writer(source, target):
        monkeypatch.setattr(Path, "replace", original_replace)
        write_estimates(run_directory, "A", other_count)
        return original_replace(source, target)

    monkeypatch.setattr(Path, "replace", replace_after_other_writer)
    write_estimates(run_directory, "A", delayed_count)
    write_estimates(run_directory, "A", 4)
    assert_toy_estimates(tmp_path, {"A": max(delayed_count, other_count)})
    assert not list(tmp_path.rglob("*.tmp"))


def test_pandas_reads_no_duplicates_during_concurrent_writes(tmp_path):
    run_directory = initialize_toy_run(tmp_path, batch_size=8)
    with ThreadPoolExecutor(3) as executor:
        futures = [
            executor.submit(write_estimates, run_directory, "A", replication_count)
            for replication_count in range(60, 0, -3)
        ]
        while not all(future.done() for future in futures):
            assert not read_stored_estimates(tmp_path).duplicated(["replicate", "method"]).any()
    assert [future.result() for future in futures] == [None] * 20
    assert_toy_estimates(tmp_path, {"A": 60})
