"""Start-up time, the time to read frames, and each command against its Python function."""

import itertools
import os
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyreadstat

import nrsim
from benchmarks.frames import RAKING_MARGINS, make_register, make_study
from benchmarks.harness import (
    format_duration,
    print_heading,
    print_row,
    time_command,
    time_function,
    write_study,
)
from nrsim.io.reading import read_frame

NHIS_DIRECTORY = Path(__file__).resolve().parents[2] / "shared" / "nhis" / "2017"
METHODS = {
    "unadjusted": {},
    "raked": {"rake": RAKING_MARGINS},
    "two-step": {"outcome_model": "boosting", "response_model": "tree"},
}


def time_startup(scratch_directory: Path) -> None:
    output_directories = (scratch_directory / f"start-{index}" for index in itertools.count())

    def run_ten_replications() -> None:
        time_command("run", "paper", "--reps", 10, "--out", next(output_directories))

    print_heading("Start-up", "Command", "Time")
    print_row("`nrsim --help`", format_duration(time_function(lambda: time_command("--help"), 9)))
    print_row(
        "`nrsim run paper --reps 10`", format_duration(time_function(run_ten_replications, 5))
    )

    # A file where __pycache__ would go stops numba from caching there, even for root.
    package = scratch_directory / "read-only" / "nrsim"
    shutil.copytree(
        Path(nrsim.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__")
    )
    for directory in {path.parent for path in package.rglob("*.py")}:
        (directory / "__pycache__").touch()
    environment = {
        "PYTHONPATH": str(package.parent),
        "PYTHONSAFEPATH": "1",
        "XDG_CACHE_HOME": str(scratch_directory / "cache"),
    }
    with patch.dict(os.environ, environment):
        first_seconds = time_command(
            "run", "paper", "--reps", 10, "--out", next(output_directories)
        )
        print_row(
            "the same from a read-only install",
            format_duration(time_function(run_ten_replications, 5)),
        )
        print_row("the same the first time, when numba compiles", format_duration(first_seconds))


def time_reading(scratch_directory: Path) -> None:
    writers = {
        ".parquet": lambda frame, path: frame.to_parquet(path),
        ".csv": lambda frame, path: frame.to_csv(path, index=False),
        ".dta": pyreadstat.write_dta,
        ".sav": pyreadstat.write_sav,
        ".xpt": pyreadstat.write_xport,
        ".xlsx": lambda frame, path: frame.to_excel(path, index=False),
    }
    print_heading("Reading a frame of 10 columns", "Format", "5,000 rows", "Large")
    for suffix, write in writers.items():
        times = []
        large_row_count = {".parquet": 3_000_000, ".csv": 3_000_000, ".xlsx": 100_000}.get(
            suffix, 500_000
        )
        for rows in (5000, large_row_count):
            write(make_register(rows), path := scratch_directory / f"frame-{rows}{suffix}")
            times.append(format_duration(time_function(lambda path=path: read_frame(path), 1)))
        print_row(f"`{suffix}`", times[0], f"{times[1]} for {large_row_count:,} rows")


def time_commands(scratch_directory: Path) -> None:
    print_heading("Commands", "Work", "Command", "Python function")
    out = scratch_directory / "written"

    def compare_interfaces(label: str, arguments: list, function: Callable[[], object]) -> None:
        def time_from_scratch(step: Callable[[], object]) -> str:
            def clean_and_run() -> None:
                shutil.rmtree(out, ignore_errors=True)
                step()

            return format_duration(time_function(clean_and_run, 1))

        print_row(
            label, time_from_scratch(lambda: time_command(*arguments)), time_from_scratch(function)
        )

    if NHIS_DIRECTORY.is_dir():
        compare_interfaces(
            "`nhis`, 2017",
            ["nhis", NHIS_DIRECTORY, "--year", 2017, "--out", out / "nhis.csv"],
            lambda: nrsim.nhis(NHIS_DIRECTORY, 2017, out / "nhis.csv"),
        )
    for rows, size in ((20_000, 1000), (1_000_000, 5000)):
        _time_commands_at_size(scratch_directory / str(rows), rows, size, out, compare_interfaces)


def _time_commands_at_size(
    directory: Path, rows: int, size: int, out: Path, compare_interfaces: Callable[..., None]
) -> None:
    directory.mkdir()
    frame = make_register(rows)
    population_file = directory / "frame.parquet"
    sample = directory / "sample.csv"
    frame.to_parquet(population_file)
    sample_frame = frame.head(rows // 10)
    responded = np.random.default_rng(0).random(len(sample_frame)) < 0.3 + sample_frame["age"] / 200
    sample_frame = sample_frame.assign(base_weight=10, responded=responded * 1)
    sample_frame.assign(spending=sample_frame["spending"].where(responded)).to_csv(
        sample, index=False
    )
    for kind, path, count in (
        ("population", population_file, rows),
        ("sample", sample, len(sample_frame)),
    ):
        compare_interfaces(
            f"`init --{kind}`, {count:,} rows",
            ["init", f"--{kind}", path, "--outcome", "spending", "--out", out / "study.toml"],
            partial(nrsim.init, outcome="spending", out=out / "study.toml", **{kind: path}),
        )

    file = write_study(
        directory / "study.toml", make_study(str(population_file), size, METHODS, reference="raked")
    )
    label, reps = f"{size:,} of {rows:,}", 50  # the minimum that gives a verdict
    compare_interfaces(f"`check`, {label}", ["check", file], lambda: nrsim.check(file))
    compare_interfaces(
        f"`run --reps {reps}`, {label}",
        ["run", file, "--reps", reps, "--out", out],
        lambda: nrsim.run(file, out, reps=reps, progress=False).verdict(),
    )
    run = out.rename(directory / "run")
    if nrsim.open_run(run).verdict().choice == "untested":
        raise RuntimeError("these timings should include a verdict")
    compare_interfaces(f"`summary`, {label}", ["summary", run], lambda: nrsim.summary(run))
    compare_interfaces(f"`report`, {label}", ["report", run], lambda: nrsim.report(run))
    compare_interfaces(f"`replay`, {label}", ["replay", run], lambda: nrsim.replay(run))
