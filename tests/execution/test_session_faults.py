"""After any fault in `nrsim run`, the final estimates equal those of an uninterrupted run."""

import os
import pty
import re
import resource
import shutil
import signal
import subprocess
import sys
from contextlib import suppress

import pytest

import nrsim
from nrsim.store.status import read_run_status
from tests.execution.helpers import find_worker_processes, list_partitions, run_cli, wait_until
from tests.store.toy import read_stored_estimates, snapshot_files

pytestmark = pytest.mark.slow

SMALL_BATCH_OPTIONS = ("--workers", 2, "--batch-size", 1)


def test_estimates_are_identical_across_workers_batch_sizes_and_sigkill(
    start_driver, assert_matches_reference, tmp_path, monkeypatch
):
    temporary_directory = tmp_path / "tmp"
    temporary_directory.mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary_directory))
    driver = start_driver(*SMALL_BATCH_OPTIONS)
    run_path = driver.run_path
    driver.wait_for_partitions(40)
    assert read_run_status(run_path).running
    os.killpg(driver.pid, signal.SIGKILL)
    driver.process.wait()
    assert 0 < len(read_stored_estimates(run_path)) < 800
    assert not read_run_status(run_path).running
    assert [path.name for path in run_path.glob(".*/*")] == ["driver.json"]
    [workload_path] = temporary_directory.glob(".nrsim-*/workload")
    # The source is private, because pytest's directories are.
    for path in (workload_path, run_path / "population.parquet"):
        assert path.stat().st_mode & 0o777 == 0o600

    assert "Resuming" in start_driver(*SMALL_BATCH_OPTIONS).wait_for_exit()
    assert_matches_reference(run_path)
    assert not list(run_path.glob(".driver-*"))
    assert not list(temporary_directory.glob(".nrsim-*"))


@pytest.mark.parametrize(
    ("keep_hidden_files", "resume_workers_first"), [(False, False), (True, True)]
)
def test_suspended_run_writes_nothing_after_another_study_replaces_it(
    start_driver, study_path, keep_hidden_files, resume_workers_first
):
    driver = start_driver("--workers", 2, "--batch-size", 10, "--reps", 5000)
    run_path = driver.run_path
    driver.wait_for_partitions(4)
    workers = find_worker_processes(driver.pid)
    os.killpg(driver.pid, signal.SIGSTOP)
    try:
        for path in run_path.glob("[!.]*") if keep_hidden_files else [run_path]:
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
        other_study = nrsim.load_study(study_path).replace(seed=4, methods={"unadjusted": {}})
        nrsim.run(other_study, run_path, workers=0, batch_size=10, progress=False)
        snapshot = snapshot_files(run_path)
        if resume_workers_first:  # they then finish their current batches
            for worker in workers:
                worker.resume()
            wait_until(lambda: all(worker.cpu_percent(0.5) < 5 for worker in workers))
    finally:
        os.killpg(driver.pid, signal.SIGCONT)
    assert "was deleted, moved or replaced" in driver.wait_for_exit(1)
    assert snapshot_files(run_path) == snapshot


@pytest.mark.parametrize("statement", ["sys.stderr = None", "sys.stderr.close()"])
def test_closed_stderr_does_not_stop_run(study_path, tmp_path, statement):
    code = (
        f"import sys, nrsim; {statement}; nrsim.run(*sys.argv[1:], reps=3, workers=1); print('ok')"
    )
    result = subprocess.run([sys.executable, "-c", code, study_path, tmp_path], capture_output=True)
    assert (result.returncode, result.stdout) == (0, b"ok\n")


def test_workers_exit_when_driver_is_killed(start_driver, assert_matches_reference):
    killed_driver = start_driver(*SMALL_BATCH_OPTIONS)
    killed_driver.wait_for_partitions(20)
    assert len(killed_driver.find_descendants()) == 2
    killed_driver.process.kill()
    new_driver = start_driver("--workers", 2)
    wait_until(lambda: not killed_driver.find_descendants(), timeout_seconds=20)
    new_driver.wait_for_exit()
    assert_matches_reference(new_driver.run_path)


def test_killed_worker_loses_no_estimates(start_driver, assert_matches_reference):
    driver = start_driver("--workers", 1, "--batch-size", 10)
    driver.wait_for_partitions(3)
    find_worker_processes(driver.pid)[0].kill()
    driver.wait_for_exit()
    assert_matches_reference(driver.run_path)


@pytest.mark.parametrize(
    ("signal_number", "worker_count"),
    [(signal.SIGINT, 2), (signal.SIGTERM, 2), (signal.SIGHUP, 2), (signal.SIGINT, 0)],
)
def test_signal_keeps_finished_work_and_explains_how_to_resume(
    start_driver, assert_matches_reference, signal_number, worker_count
):
    driver = start_driver(
        *("--workers", worker_count, "--batch-size", 1),
        preexec_fn=lambda: signal.signal(signal_number, signal.SIG_DFL),
    )
    driver.wait_for_partitions(20)
    os.killpg(driver.pid, signal_number)
    assert "run the same command again to resume" in driver.wait_for_exit(130)
    assert not list(driver.run_path.glob(".driver-*"))
    assert "Unfinished, and no driver is alive" in run_cli("status", driver.run_path).stdout
    summary = run_cli("summary", driver.run_path)
    assert "partial" in (summary.stdout + summary.stderr).lower()
    start_driver().wait_for_exit()
    assert_matches_reference(driver.run_path)


def test_two_drivers_with_different_counts_share_directory(start_driver, assert_matches_reference):
    first = start_driver("--workers", 1, "--batch-size", 7, "--reps", 150)
    second = start_driver("--workers", 1, "--batch-size", 9)
    assert "batch size is ignored" in first.wait_for_exit() + second.wait_for_exit()
    assert_matches_reference(first.run_path)


def test_damaged_and_deleted_partitions_are_recomputed(start_driver, assert_matches_reference):
    driver = start_driver("--batch-size", 20, "--reps", 110)
    driver.wait_for_exit()
    truncated, emptied, deleted = list_partitions(driver.run_path)[3:6]
    os.truncate(truncated, 1000)
    os.truncate(emptied, 0)
    deleted.unlink()
    stderr = start_driver().wait_for_exit()
    assert "2 damaged partitions" in stderr
    assert "1 missing partition" in stderr
    assert_matches_reference(driver.run_path)


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux's prlimit")
def test_worker_write_error_is_reported_and_run_resumes(start_driver, assert_matches_reference):
    driver = start_driver("--workers", 1, "--batch-size", 5)
    driver.wait_for_partitions(3)
    worker = find_worker_processes(driver.pid)[0]
    resource.prlimit(worker.pid, resource.RLIMIT_FSIZE, (1000, 1000))
    assert ".parquet: File too large. Finished work is kept" in driver.wait_for_exit(1)
    assert not list(driver.run_path.rglob("*.tmp"))
    start_driver().wait_for_exit()
    assert_matches_reference(driver.run_path)


def test_full_disk_is_reported_and_run_resumes(start_driver, assert_matches_reference, small_disk):
    run_path = small_disk / "run"
    driver = start_driver(*SMALL_BATCH_OPTIONS, run_path=run_path)
    driver.wait_for_partitions(20)
    with pytest.raises(OSError, match="No space"):
        (small_disk / "filler").write_bytes(bytes(50_000_000))
    assert "No space left on device. Finished work is kept" in driver.wait_for_exit(1)
    assert len(read_stored_estimates(run_path)) >= 40
    assert "No space left on device" in start_driver(run_path=run_path).wait_for_exit(1)
    (small_disk / "filler").unlink()
    start_driver(run_path=run_path).wait_for_exit()
    assert_matches_reference(run_path)


def test_terminal_shows_bar_for_each_scenario(study_path, tmp_path, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    reader_fd, terminal_fd = pty.openpty()
    command = [sys.executable, "-m", "nrsim", "run", study_path, "--out", tmp_path]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=terminal_fd) as process:
        os.close(terminal_fd)
        output = b""
        with suppress(OSError):
            while chunk := os.read(reader_fd, 4096):
                output += chunk
    os.close(reader_fd)
    assert process.returncode == 0
    assert re.search(r"MAR-200 .*━.* 200 / 200", output.decode())
