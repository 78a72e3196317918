"""The stored population keeps its columns, and is no more readable than its source."""

import errno
import os
import stat
import tempfile
from pathlib import Path

import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from nrsim.io.permissions import OWNER_ONLY, WORLD_READABLE, ReadPermissions
from nrsim.io.writing import OUTPUT_SUFFIXES, write_frame
from nrsim.store.population import read_stored_population
from nrsim.store.run_directory import RunDirectory
from tests.store.toy import describe_toy_study, initialize_toy_run, snapshot_files, write_estimates

LATIN_1_NAME = os.fsdecode("enquête".encode("latin-1"))


def get_mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.fixture(autouse=True)
def default_umask():
    previous_umask = os.umask(0o022)
    yield
    os.umask(previous_umask)


def test_stored_population_gains_columns_and_loses_none(tmp_path):
    frame = pd.DataFrame({"y": [0, 1], "a": pd.Categorical(["u", "v"]), "b": [2.5, 3]}, [7, 3])
    initialize_toy_run(tmp_path, describe_toy_study(methods="p"), frame=frame[["y", "a"]])
    initialize_toy_run(tmp_path, describe_toy_study(methods="q"), frame=frame[["y", "b"]])
    assert_frame_equal(
        read_stored_population(tmp_path), frame.reset_index(drop=True), check_like=True
    )
    snapshot = snapshot_files(tmp_path)[tmp_path / "population.parquet"]
    initialize_toy_run(tmp_path, describe_toy_study(methods="pq"), frame=frame)
    assert snapshot_files(tmp_path)[tmp_path / "population.parquet"] == snapshot


@pytest.mark.parametrize(
    ("directory_mode", "file_mode", "expected_mode"),
    [
        (0o755, 0o644, 0o644),
        (0o711, 0o666, 0o644),
        (0o755, 0o600, 0o600),
        (0o700, 0o644, 0o600),
        (0o755, 0o640, 0o640),
        (0o750, 0o644, 0o640),
        (0o755, 0o604, 0o600),
    ],
)
def test_copy_mode_follows_source_file_and_its_directories(
    tmp_path, directory_mode, file_mode, expected_mode
):
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:  # pytest's directories are private
        source_path = Path(directory, "frame.csv")
        source_path.touch()
        source_path.chmod(file_mode)
        source_path.parent.chmod(directory_mode)
        (tmp_path / "link").symlink_to(source_path)
        permissions = ReadPermissions.from_source(tmp_path / "link")
    initialize_toy_run(tmp_path / "run", access=permissions)
    assert get_mode(tmp_path / "run/population.parquet") == expected_mode
    assert get_mode(tmp_path / "run/logs") & 0o044 == expected_mode & 0o044


@pytest.mark.parametrize("suffix", OUTPUT_SUFFIXES)
def test_output_from_another_groups_source_is_owner_only(tmp_path, monkeypatch, suffix):
    monkeypatch.setenv("HOME", str(tmp_path))
    permissions = ReadPermissions(group_id=os.getgid() + 1)
    write_frame(pd.DataFrame({"y": [1]}), f"~/{LATIN_1_NAME}{suffix}", permissions)
    assert get_mode(tmp_path / f"{LATIN_1_NAME}{suffix}") == 0o600


def test_copy_permissions_tighten_but_never_loosen(tmp_path):
    initialize_toy_run(tmp_path, access=WORLD_READABLE)
    initialize_toy_run(tmp_path, access=ReadPermissions.from_source(pd.DataFrame()))
    assert get_mode(tmp_path / "population.parquet") == 0o600
    frame = pd.DataFrame({"x": [1, 2, 3]})
    initialize_toy_run(
        tmp_path, describe_toy_study(methods="p"), frame=frame, access=WORLD_READABLE
    )
    assert get_mode(tmp_path / "population.parquet") == 0o600


def test_population_is_stored_when_scratch_is_on_another_file_system(tmp_path, monkeypatch):
    original_replace = Path.replace

    def replace_across_devices(source, target):
        if target.name == "population.parquet":
            assert tmp_path not in source.parents
            raise OSError(errno.EXDEV, "")
        return original_replace(source, target)

    monkeypatch.setattr(Path, "replace", replace_across_devices)
    initialize_toy_run(tmp_path, access=OWNER_ONLY)
    assert len(read_stored_population(tmp_path)) == 3
    assert get_mode(tmp_path / "population.parquet") == 0o600


def test_run_path_may_have_tilde_and_latin_1_name(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    write_estimates(initialize_toy_run(f"~/{LATIN_1_NAME}"), "A", 3)
    tables = RunDirectory.open(tmp_path / LATIN_1_NAME).read_estimates("A")
    assert sum(table.num_rows for table in tables) == 6
    assert len(read_stored_population(tmp_path / LATIN_1_NAME)) == 3
