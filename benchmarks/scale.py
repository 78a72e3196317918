"""More workers, a hundred times the population, and a million replications."""

import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import psutil

import nrsim
from benchmarks.harness import (
    ProcessSnapshot,
    create_builder,
    format_duration,
    print_heading,
    print_row,
    time_command,
    time_interleaved,
    write_study,
)
from nrsim.datasets.synthetic import generate_synthetic_nhis

NO_MODEL = {"HT": {"full_sample": True}, "baseweighted": {}}


def _make_mar_study(**changes: object) -> nrsim.Study:
    paper = nrsim.load_study("paper")
    return paper.replace(
        scenarios={"MAR": paper.table["scenarios"]["MAR"]}, published=None, **changes
    )


def time_worker_scaling(scratch_directory: Path) -> None:
    print_heading(
        "Workers",
        "`nrsim run paper`",
        "Time",
        "Driver and scheduler's CPU",
    )
    times = {}
    for count in (1, 2):
        snapshots: list[ProcessSnapshot] = []
        out = scratch_directory / f"workers-{count}"
        times[count] = time_command(
            "run", "paper", "--workers", count, "--out", out, snapshots=snapshots
        )
        worker_cpu = sum(
            {
                pid: cpu for snapshot in snapshots for pid, cpu in snapshot.worker_cpu.items()
            }.values()
        )
        driver_fraction = snapshots[-1].driver_cpu / (snapshots[-1].driver_cpu + worker_cpu)
        speed_up = f" ({times[1] / times[2]:.2f} times as fast)" if count == 2 else ""
        print_row(
            f"`--workers {count}`",
            format_duration(times[count]) + speed_up,
            f"{driver_fraction:.1%}",
        )


def time_large_population(scratch_directory: Path) -> None:
    small = generate_synthetic_nhis(0)
    large = pd.concat([small] * 100, ignore_index=True)
    large["household"] = pd.factorize(small["household"])[0][np.newaxis].repeat(100, 0).ravel()
    large["household"] += np.repeat(np.arange(100) * len(small), len(small))
    large.to_parquet(path := scratch_directory / "hundredfold.parquet")
    print_heading(
        "A larger population",
        "One MAR replication",
        f"{len(small):,} people",
        f"{len(large):,} people",
    )
    del large
    for label, study, count in (
        ("`paper`", _make_mar_study(), 100),
        ("its two methods with no model", _make_mar_study(methods=NO_MODEL), 2000),
    ):
        simulations = [
            create_builder(variant).simulation for variant in (study, study.with_population(path))
        ]
        functions = {
            str(index): partial(simulation.run_batch, "MAR", range(count))
            for index, simulation in enumerate(simulations)
        }
        first, second = (total / count for total in time_interleaved(functions).values())
        print_row(
            label,
            f"{format_duration(first)} ({1 / first:,.0f} a second)",
            f"{format_duration(second)} ({second / first:.2f} times)",
        )
        del simulations, functions
    print(f"\n{_measure_memory_sharing(path, scratch_directory / 'hundredfold')}")


def _measure_memory_sharing(path: Path, out: Path) -> str:
    """Report the workers' shared and private memory, late in a real run."""
    command_line = [
        sys.executable,
        "-m",
        "nrsim",
        "run",
        "paper",
        "--scenario",
        "MAR",
        "--reps",
        "3000",
    ]
    process = subprocess.Popen(
        [*command_line, "--population", path, "--out", out],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    while process.poll() is None and len(list(out.glob("estimates/*/*.parquet"))) < 20:
        time.sleep(0.2)
    private, mapped = [], set()
    for worker in psutil.Process(process.pid).children(recursive=True):
        if mappings := [
            mapping for mapping in worker.memory_maps() if Path(mapping.path).name == "workload"
        ]:
            private.append(sum(mapping.anonymous for mapping in worker.memory_maps()))
            mapped.update((mapping.path, mapping.size) for mapping in mappings)
    if process.wait() or not private:
        raise RuntimeError("the run failed, or ended before its workers were seen")
    megabytes = sum(size for _, size in mapped) / 1e6
    return (
        f"{len(private)} workers map {len(mapped)} file of {megabytes:,.0f} MB between them,"
        f" and each holds at most {max(private) / 1e6:,.0f} MB of private memory."
    )


def time_million_replications(scratch_directory: Path) -> None:
    cheap = {
        "trimmed": {"trim": 2},
        "oracle": {"response_model": "oracle"},
        "raked": {"rake": ["region"]},
    }
    study = _make_mar_study(methods=NO_MODEL | cheap)
    design = study.table["scenarios"]["MAR"]["design"] | {"expected_sample": 200}
    study = study.replace(scenarios={"MAR": study.table["scenarios"]["MAR"] | {"design": design}})
    out, snapshots = scratch_directory / "million", list[ProcessSnapshot]()
    elapsed = time_command(
        "run",
        write_study(scratch_directory / "million.toml", study),
        "--reps",
        10**6,
        "--out",
        out,
        snapshots=snapshots,
    )
    working = [snapshot for snapshot in snapshots if snapshot.worker_cpu]
    early, late = working[len(working) // 10], working[len(working) * 95 // 100]

    print_heading("A million replications of five methods with no fit", "Measure", "Value")
    print_row("The run", format_duration(elapsed))
    print_row("Files", f"{sum(path.is_file() for path in out.rglob('*')):,}")
    for process_label, field in (("Driver's", "driver_memory"), ("A worker's", "worker_memory")):
        values = (f"{getattr(snapshot, field) / 1e6:,.0f} MB" for snapshot in (early, late))
        print_row(f"{process_label} memory, 10% and 95% through", " and ".join(values))
    for name in ("summary", "report", "status"):
        time_command(name, out, snapshots=(snapshots := []))
        peak = max((snapshot.driver_memory for snapshot in snapshots), default=0)
        print_row(
            f"`nrsim {name}`", f"{format_duration(time_command(name, out))}, {peak / 1e6:,.0f} MB"
        )
