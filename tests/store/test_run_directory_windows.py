"""File access under simulated Windows semantics. These tests have not run on Windows itself."""

import errno
import ntpath
import os
import shutil
from pathlib import Path, PureWindowsPath
from types import SimpleNamespace

import pandas as pd
import pyarrow as pa
import pytest

from nrsim.base.errors import RunError
from nrsim.commands.init import rendering
from nrsim.io import atomic
from nrsim.io.permissions import ReadPermissions
from nrsim.io.reading import read_frame
from nrsim.store.population import read_stored_population, store_population
from tests.store.toy import (
    assert_toy_estimates,
    initialize_toy_run,
    snapshot_files,
    write_estimates,
)


@pytest.fixture(autouse=True)
def windows_retries(monkeypatch):
    monkeypatch.setattr(atomic, "IS_WINDOWS", True)
    monkeypatch.setattr(atomic, "_RETRY_DELAYS_SECONDS", (0, 0, 0))


@pytest.fixture
def lexical_paths(monkeypatch):
    """Resolve a/../b to b whether or not a exists, as Windows does."""

    def normalize_path(value):
        return os.path.normpath(value) if isinstance(value, Path) else value

    def wrap_function(function):
        return lambda *arguments, **options: function(*map(normalize_path, arguments), **options)

    for name in ("stat", "lstat", "open", "mkdir", "replace", "unlink", "scandir", "fsencode"):
        monkeypatch.setattr(os, name, wrap_function(getattr(os, name)))
    monkeypatch.setattr("io.open", wrap_function(open))


def inject_sharing_violation(monkeypatch, owner, name, condition):
    """Make `owner.name` raise PermissionError when `condition` is true of its arguments."""
    original = getattr(owner, name)

    def call_unless_in_use(*arguments, **options):
        if condition(*arguments):
            raise PermissionError(errno.EACCES, "in use")
        return original(*arguments, **options)

    monkeypatch.setattr(owner, name, call_unless_in_use)


@pytest.mark.parametrize(("owner", "name"), [(os, "replace"), (Path, "read_bytes"), (pa, "OSFile")])
def test_temporary_sharing_violation_is_retried(tmp_path, monkeypatch, owner, name):
    call_count = 0

    def fail_two_of_three(*arguments):
        nonlocal call_count
        if "wb" in arguments:  # a new temporary file, which no other process has open
            return False
        call_count += 1
        return call_count % 3 != 0

    inject_sharing_violation(monkeypatch, owner, name, fail_two_of_three)
    run_directory = initialize_toy_run(tmp_path, batch_size=4)
    write_estimates(run_directory, "A", 2)
    write_estimates(run_directory, "A", 6)
    assert len(read_stored_population(tmp_path)) == 3
    assert call_count
    monkeypatch.undo()
    assert_toy_estimates(tmp_path, {"A": 6})


def test_persistent_sharing_violation_names_file_and_keeps_it(tmp_path, monkeypatch):
    path = tmp_path / "summary.csv"
    path.write_bytes(b"old")
    inject_sharing_violation(monkeypatch, os, "replace", lambda *_: True)
    with (
        pytest.raises(RunError, match=r"summary\.csv: .*another program has it open"),
        atomic.write_atomically(path) as temporary_path,
    ):
        temporary_path.write_bytes(b"new")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


def test_concurrent_update_is_kept_although_open_files_cannot_be_deleted(tmp_path, monkeypatch):
    path = tmp_path / "list"
    path.write_bytes(b"")
    opened_files = []
    original_open = Path.open
    pending_updates = [b"concurrent "]

    def open_and_record(*arguments, **options):
        opened_files.append(original_open(*arguments, **options))
        return opened_files[-1]

    def is_open(target):
        return any(file.name == str(target) for file in opened_files if not file.closed)

    def build_delayed_content():
        content = path.read_bytes()
        if pending_updates:
            atomic.update_file_atomically(path, pending_updates.pop, tmp_path)
        return content + b"delayed"

    monkeypatch.setattr(Path, "open", open_and_record)
    inject_sharing_violation(monkeypatch, os, "unlink", is_open)
    atomic.update_file_atomically(path, build_delayed_content, tmp_path)
    assert path.read_bytes() == b"concurrent delayed"


def test_update_fails_if_other_writers_temporary_file_cannot_be_deleted(tmp_path, monkeypatch):
    other_path = tmp_path / f".list.{'0' * 12}.tmp"
    other_path.touch()
    inject_sharing_violation(monkeypatch, os, "unlink", lambda path: path == other_path)
    with pytest.raises(RunError, match="another program"):
        atomic.update_file_atomically(tmp_path / "list", lambda: b"content", tmp_path)
    assert list(tmp_path.iterdir()) == [other_path]


@pytest.mark.usefixtures("lexical_paths")
@pytest.mark.parametrize(
    "write_file",
    [
        lambda run_directory: write_estimates(run_directory, "A", 4),
        lambda run_directory: run_directory.record_replication_counts({"A": 99}),
        lambda run_directory: store_population(
            run_directory.leased_path,
            pd.DataFrame({"z": [1]}),
            ReadPermissions(),
            compare_values=True,
        ),
    ],
    ids=["partition", "manifest", "population"],
)
def test_driver_of_deleted_run_writes_nothing_in_its_replacement(tmp_path, write_file):
    run_path = tmp_path / "run"
    deleted_run = initialize_toy_run(run_path)
    with pytest.raises(RunError, match="deleted, moved or replaced"), deleted_run.hold_lease():
        shutil.rmtree(run_path)
        initialize_toy_run(run_path)
        snapshot = snapshot_files(run_path)
        write_file(deleted_run)
    assert snapshot_files(run_path) == snapshot


@pytest.mark.usefixtures("lexical_paths")
def test_write_atomically_checks_lease_again_before_replacing(tmp_path):
    lease_directory = tmp_path / f"{atomic.LEASE_DIRECTORY_PREFIX}0"
    lease_directory.mkdir()
    path = lease_directory / ".." / "report.html"
    with pytest.raises(RunError), atomic.write_atomically(path) as temporary_path:
        temporary_path.write_bytes(b"stale")
        lease_directory.rmdir()
    assert not list(tmp_path.iterdir())


def test_read_frame_closes_parquet_file(tmp_path, monkeypatch):
    path = tmp_path / "frame.parquet"
    pd.DataFrame({"y": [1, 2]}).to_parquet(path)
    opened_files = []
    original_open = pa.OSFile

    def open_and_record(name):
        opened_files.append(original_open(name))
        return opened_files[-1]

    monkeypatch.setattr(pa, "OSFile", open_and_record)
    read_frame(path)
    assert {file.closed for file in opened_files} == {True}


def test_read_permissions_do_not_need_extended_attributes(tmp_path, monkeypatch):
    expected = ReadPermissions.from_source(tmp_path)
    monkeypatch.delattr(os, "listxattr", raising=False)
    assert ReadPermissions.from_source(tmp_path) == expected


@pytest.mark.parametrize(
    ("data_path", "expected"),
    [
        (r"C:\data\frame.csv", "../data/frame.csv"),
        (r"D:\data\frame.csv", "D:/data/frame.csv"),
        (r"\\server\share\frame.csv", "//server/share/frame.csv"),
    ],
)
def test_format_relative_path_handles_any_drive(monkeypatch, data_path, expected):
    monkeypatch.setattr(rendering, "os", SimpleNamespace(path=ntpath))
    study_directory = PureWindowsPath(r"C:\studies")
    assert rendering.format_relative_path(PureWindowsPath(data_path), study_directory) == expected
