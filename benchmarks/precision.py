"""The CPU time to a given Monte Carlo error, with control variates and without."""

import time
from pathlib import Path

import pandas as pd

import nrsim
from benchmarks.harness import create_builder, print_heading, print_row

# A scenario, its replications, and the targets: the speedups for bias and for RRMSE.
STUDIES = {
    "paper": ("MAR", 4000, 8, 4),
    "agency": ("usual", 1000, 5, None),
    "panel": ("attrition (now=0)", 2000, 5, None),
    "chen-li-wu": ("opt-in", 2000, 5, None),
    "state-health": ("smokers refuse (aversion=0.25)", 500, None, None),  # with domains
}


def main(scratch_directory: Path) -> None:
    columns = "Study", "Control variates' share of the time", "Bias", "RRMSE", "RRMSE difference"
    print_heading(
        "Speedup to the same Monte Carlo error: the worst method and target, and the median",
        *columns,
    )
    for name, (scenario, reps, *targets) in STUDIES.items():
        study = nrsim.load_study(name).replace(control_variates=True)
        time_fraction = _measure_time_fraction(study, scenario)
        run = nrsim.run(
            study, scratch_directory / name, reps=reps, scenarios=scenario, progress=False
        )
        measures = zip(("bias", "rmse", "rmse_difference"), (*targets, None), strict=True)
        print_row(
            f"`{name}`",
            f"{time_fraction:.1%}",
            *(_format_speedups(run.summary(), time_fraction, *measure) for measure in measures),
        )


def _measure_time_fraction(study: nrsim.Study, name: str, count: int = 30) -> float:
    simulation = create_builder(study).simulation
    simulation.run_batch(name, range(1))
    replications = [simulation.run_replication(name, index) for index in range(count)]
    start = time.process_time()
    for replication in replications:
        simulation.scenarios[name].control_variates.compute_values(
            replication.sample, replication.response_indicators
        )
    control_variate_seconds = time.process_time() - start
    simulation.run_batch(name, range(count))
    return control_variate_seconds / (time.process_time() - start - control_variate_seconds)


def _format_speedups(
    summary: pd.DataFrame, time_fraction: float, measure: str, target: int | None
) -> str:
    """Format the minimum and median speedup: the variance ratio, net of the extra time."""
    plain, corrected = summary[f"plain_{measure}_mcse"], summary[f"{measure}_mcse"]
    speedups = ((plain / corrected) ** 2 * (1 - time_fraction))[plain > 0]
    return f"{speedups.min():.1f}, {speedups.median():.1f}" + (
        f" (target {target})" if target else ""
    )
