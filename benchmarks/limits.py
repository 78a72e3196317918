"""Memory and time at the documented limits: 500 scenarios, 50M rows and 10M replications."""

import os
import re
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import psutil

import nrsim
from benchmarks.frames import make_register
from benchmarks.harness import format_duration, print_heading, print_row, write_study
from nrsim.study.schema import MAX_POPULATION_SIZE, MAX_SCENARIOS

METHODS = {"unadjusted": {}, "raked": {"rake": ["sector"]}}
DESIGN = {"kind": "srs", "expected_sample": 1000}
RESPONSE = {"expression": "0.02*age - 0.4*(sector == 'none')", "rate": 0.6}
PROGRESS_PATTERN = re.compile(r"^[\d,]+ of [\d,]+ ", re.MULTILINE)


@dataclass
class ResourceUsage:
    """One command's time and peak sizes in bytes. A worker's size includes its shared pages."""

    seconds: float = 0.0
    driver: int = 0
    worker: int = 0
    scratch_file: int = 0
    progress: list[float] = field(default_factory=list)  # the time of each progress line


def monitor_command(
    scratch_directory: Path, *arguments: object, until: str | None = None
) -> ResourceUsage:
    """Run a command to its end, or stop it once its stderr matches `until`."""
    (temporary := scratch_directory / "temporary").mkdir(exist_ok=True)
    usage, log, start = ResourceUsage(), scratch_directory / "log.txt", time.perf_counter()
    with log.open("w") as errors:
        process = psutil.Popen(
            [sys.executable, "-m", "nrsim", *map(str, arguments)],
            stdout=subprocess.DEVNULL,
            stderr=errors,
            env=os.environ | {"TMPDIR": str(temporary)},
        )
    while process.poll() is None:
        usage.seconds, stderr_text = time.perf_counter() - start, log.read_text()
        usage.progress += [usage.seconds] * (
            len(PROGRESS_PATTERN.findall(stderr_text)) - len(usage.progress)
        )
        if until and re.search(until, stderr_text):
            process.terminate()
            process.wait()
            return usage
        with suppress(psutil.NoSuchProcess, FileNotFoundError):  # it is exiting
            usage.driver = max(usage.driver, process.memory_info().rss)
            usage.worker = max(
                [usage.worker, *(child.memory_info().rss for child in process.children())]
            )
            files = temporary.glob("*/workload")
            usage.scratch_file = max([usage.scratch_file, *(file.stat().st_size for file in files)])
        time.sleep(0.02)
    if process.returncode:
        raise RuntimeError(log.read_text())
    return usage


def _write_study_file(
    path: Path, population: dict, scenario: dict, methods: dict = METHODS
) -> Path:
    study = nrsim.Study(
        population={"covariates": ["age", "sector"]} | population,
        outcomes={"spending": {}},
        scenarios={"s": {"design": DESIGN, "response": RESPONSE} | scenario},
        methods=methods,
    )
    return write_study(path, study)


def _make_sweep(kind: str, count: int) -> dict:
    steps = np.linspace(0, 1, count)
    if kind == "rate":
        return {"response": RESPONSE | {"rate": (0.3 + 0.5 * steps).round(4).tolist()}}
    if kind == "parameter":
        response = RESPONSE | {"expression": "0.02*age - slope*distance"}
        return {"response": response, "parameters": {"slope": (0.1 * steps).round(5).tolist()}}
    sizes = (500 + 1000 * steps).round().tolist()
    return {"design": DESIGN | {"strata": "district", "expected_sample": sizes}}


def _measure_sweep(scratch_directory: Path, kind: str) -> None:
    make_register(1_000_000).to_parquet(frame := scratch_directory / "frame.parquet")
    checks, runs = [], []
    for count in (5, MAX_SCENARIOS):
        file = _write_study_file(
            scratch_directory / f"{count}.toml", {"file": frame}, _make_sweep(kind, count)
        )
        checks.append(monitor_command(scratch_directory, "check", file))
        runs.append(
            monitor_command(
                scratch_directory,
                "run",
                file,
                "--reps",
                20,
                "--out",
                scratch_directory / f"run-{count}",
            )
        )
    title = f"A sweep of the {kind} on 1,000,000 rows"
    print_heading(title, "Peak", "5 scenarios", f"{MAX_SCENARIOS} scenarios", "Ratio", "Target")
    for label, pair, size in [
        ("`check`", checks, "driver"),
        ("`run`, the driver", runs, "driver"),
        ("`run`, a worker", runs, "worker"),
        ("`run`, the scratch file", runs, "scratch_file"),
    ]:
        few, many = (getattr(usage, size) / 1e6 for usage in pair)
        print_row(label, f"{few:,.0f} MB", f"{many:,.0f} MB", f"{many / few:.2f}", "2 or less")
    for label, pair in [("Time of `check`", checks), ("Time of `run --reps 20`", runs)]:
        print_row(label, *(format_duration(usage.seconds) for usage in pair), "", "")


def measure_rate_sweep(scratch_directory: Path) -> None:
    _measure_sweep(scratch_directory, "rate")


def measure_parameter_sweep(scratch_directory: Path) -> None:
    _measure_sweep(scratch_directory, "parameter")


def measure_design_sweep(scratch_directory: Path) -> None:
    _measure_sweep(scratch_directory, "design")


def measure_frequency_expansion(scratch_directory: Path, rows: int = MAX_POPULATION_SIZE) -> None:
    """A narrow frame: two covariates, an outcome and the frequency."""
    frame = make_register(20_000)
    frame.assign(people=frame["distance"] + 1).to_parquet(
        path := scratch_directory / "frame.parquet"
    )
    population = {"file": path, "frequency": "people", "size": rows}
    title = f"`frequency`, to {rows:,} rows: peak bytes a row"
    print_heading(title, "Design", "`check`", "`run`, the driver", "Target", "Time of `run`")
    for index, (label, population_keys, design) in enumerate(
        [
            ("Bernoulli", {}, {"kind": "bernoulli"}),
            ("stratified", {}, {"strata": "sector"}),
            ("clustered", {"cluster": "address"}, {}),
        ]
    ):
        file = _write_study_file(
            scratch_directory / "study.toml",
            population | population_keys,
            {"design": DESIGN | design},
        )
        checked = monitor_command(scratch_directory, "check", file)
        run = monitor_command(
            scratch_directory,
            "run",
            file,
            "--reps",
            20,
            "--out",
            scratch_directory / f"run-{index}",
        )
        sizes = (f"{usage.driver / rows:.0f}" for usage in (checked, run))
        print_row(label, *sizes, "under 100", format_duration(run.seconds))


def time_planning(scratch_directory: Path) -> None:
    make_register(30_000).to_parquet(frame := scratch_directory / "frame.parquet")
    forest = {"response_model": "forest", "replicates": {"kind": "bootstrap", "count": 200}}
    title = "Planning 10 million replications: time to the first line of progress"
    print_heading(title, "Scenarios", "Replications", "New run", "On resuming", "Target")
    for count in (1, MAX_SCENARIOS):
        for cost, methods in {"cheap": METHODS, "costly": {"forest": forest}}.items():
            sweep = _make_sweep("rate", count) if count > 1 else {}
            file = _write_study_file(
                scratch_directory / "study.toml", {"file": frame}, sweep, methods
            )
            arguments = (
                "run",
                file,
                "--reps",
                10**7 // count,
                "--out",
                scratch_directory / f"{count}-{cost}",
            )
            # A cheap run continues until it has stored something to resume from.
            until = r"\n[1-9][\d,]* of [\d,]+ repl" if cost == "cheap" else "replications"
            first_progress_times = (
                monitor_command(scratch_directory, *arguments, until=until).progress[0]
                for _ in range(2)
            )
            print_row(count, cost, *map(format_duration, first_progress_times), "5 s")

    file = _write_study_file(scratch_directory / "study.toml", {"file": frame}, {})
    arguments = "run", file, "--batch-size", 1, "--out", scratch_directory / "many-files"
    monitor_command(scratch_directory, *arguments, "--reps", 5000)
    first = monitor_command(scratch_directory, *arguments, "--reps", 10**7, until="%").progress[0]
    print_row(1, "one to a file, with 5,000 stored", "", format_duration(first), "5 s")
