"""Build run directories from synthetic estimates, whose true performance measures are known."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from nrsim.base.labels import Estimand
from nrsim.reporting.run import Run
from nrsim.results.summary import summarize_run
from nrsim.simulation.estimate_schema import ESTIMATE_SCHEMA
from nrsim.store.initialization import initialize_run
from nrsim.store.manifest import ScenarioRecord, StudyDescription
from nrsim.store.partition import EstimateRows
from nrsim.store.run_directory import RunDirectory

# The exceptions are for an earlier test's dask cluster, which may be garbage-collected at any time.
WARNINGS_AS_ERRORS = pytest.mark.filterwarnings(
    "error", "default::ResourceWarning", "default::pytest.PytestUnraisableExceptionWarning"
)
MEAN_ESTIMAND = Estimand("y", "mean", "all")
PAPER_METHODS = ["HT", "baseweighted", "rpms", "xgb+rpms", "xgb+xgb"]
# Names that some output format must escape or abbreviate.
UNSAFE_NAMES = [
    "<script>document.title=1</script>",
    r"$x$ & $\frac$",
    "_a_ *b* 5% | #{~^}",
    "=1+1",
    "[red]--`c`[/red] &amp;",
    "方法 метод",
    "long " * 200 + "1" + " name" * 200,
    "long " * 200 + "2" + " name" * 200,
    "two\nlines\x1b[31m\x00",
]
_DEFAULT_COLUMNS = {
    "error": "no respondents",
    "standard_error": 1.0,
    "degrees_of_freedom": 50,
    "sample_size": 100,
    "respondents": 60,
    "design_effect": 1.2,
    "largest_factor": 2.0,
}


def make_scenario(name, true_values=(10.0,), family=None, **sweep):
    return ScenarioRecord(name=name, family=family or name, sweep=sweep, truths=list(true_values))


def create_directory(
    path, scenarios, methods, estimands=(MEAN_ESTIMAND,), batch_size=1000, **overrides
):
    """Create an empty run directory. `overrides` replace fields of its `StudyDescription`."""
    fields = {
        "title": "A synthetic study",
        "study": {"seed": 1, "methods": {name: {} for name in methods}},
        "identity": {
            "study": {"seed": 1},
            "scenarios": {scenario.name: {} for scenario in scenarios},
            "methods": {name: {} for name in methods},
        },
        "population": "frame.csv",
        "population_size": 5000,
        "replications": 1,
        "scenarios": list(scenarios),
        "methods": list(methods),
        "benchmarks": [],
        "reference": methods[0],
        "targets": list(estimands),
    }
    description = StudyDescription(**fields | overrides)
    population = pd.DataFrame({"y": [0.0, 1.0]})
    return initialize_run(path, description, population, None, batch_size=batch_size)


def build_estimate_table(manifest, scenario_name, estimates, **columns):
    """Return a scenario's rows from arrays of shape (replication, method[, estimand]).

    A NaN in `estimates` is a failure. `columns` are broadcast to the same shape.
    """
    shape = len(estimates), len(manifest.methods), len(manifest.targets)
    replication_indices, method_indices, estimand_indices = np.indices(shape).reshape(3, -1)

    def flatten_column(values):
        values = np.asarray(values)
        return np.broadcast_to(values[..., None] if values.ndim == 2 else values, shape).ravel()

    has_failed = np.isnan(flatten_column(estimates))
    arrays = {
        name: pa.array(
            flatten_column(values),
            mask=~has_failed if name == "error" else has_failed,
            from_pandas=True,
        )
        for name, values in (_DEFAULT_COLUMNS | columns | {"estimate": estimates}).items()
    }
    arrays["scenario"] = pa.repeat(scenario_name, len(has_failed))
    arrays["replicate"] = pa.array(replication_indices)
    arrays["method"] = pa.array(manifest.methods).take(method_indices)
    for field in Estimand._fields:
        labels = [getattr(estimand, field) for estimand in manifest.targets]
        arrays[field] = pa.array(labels).take(estimand_indices)
    nulls = pa.nulls(len(has_failed))
    return pa.table(
        [arrays.get(field.name, nulls).cast(field.type) for field in ESTIMATE_SCHEMA],
        schema=ESTIMATE_SCHEMA,
    )


def store_estimates(directory, scenario_name, estimates, **columns):
    """Write `build_estimate_table`'s rows as partitions, and record them as requested."""
    table = build_estimate_table(directory.manifest, scenario_name, estimates, **columns)
    cell_count = table.num_rows // len(estimates)
    [(group, methods)] = directory.manifest.get_active_groups(scenario_name)
    for batch in group.batching.iter_batches(len(estimates)):
        batch_table = table.slice(batch.start * cell_count, len(batch) * cell_count)
        rows = EstimateRows(batch_table, batch.start, dict.fromkeys(methods, len(batch)))
        group.get_partition(directory.path, batch.start).add_rows(rows)
    directory.record_replication_counts({scenario_name: len(estimates)})


def make_run(path, estimates, true_values=(10.0,), methods=None, columns=None, **overrides):
    """Return a finished run of one scenario, "S", whose methods default to "a", "b" and so on."""
    methods = methods or list("abcdefghijkl"[: np.shape(estimates)[1]])
    estimands = [MEAN_ESTIMAND._replace(outcome=f"y{i or ''}") for i in range(len(true_values))]
    scenarios = [make_scenario("S", true_values)]
    directory = create_directory(path, scenarios, methods, estimands, **overrides)
    store_estimates(directory, "S", np.asarray(estimates, dtype=float), **columns or {})
    return Run(directory)


def make_random_run(
    path,
    scenarios,
    methods,
    estimands=(MEAN_ESTIMAND,),
    replication_count=200,
    failure_rate=0.0,
    **overrides,
):
    """Return a finished run whose methods have different biases and highly correlated errors."""
    rng = np.random.default_rng(0)
    directory = create_directory(path, scenarios, methods, estimands, **overrides)
    shape = replication_count, len(methods), len(estimands)
    biases, sd_offsets = rng.normal(0, 0.03, (2, len(methods), 1))
    for index, scenario in enumerate(scenarios):
        scale = np.where(scenario.truths, np.abs(scenario.truths), 1)
        relative_sd = 0.1 * (500 / scenario.sweep.get("expected_sample", 500)) ** 0.5
        noise = rng.normal(size=(replication_count, 1, len(estimands)))
        noise = noise + 0.3 * rng.normal(size=shape)
        errors = biases * (index % 3) + relative_sd * (1 + 3 * sd_offsets) * noise
        errors[rng.random(shape[:2]) < failure_rate] = np.nan
        store_estimates(
            directory,
            scenario.name,
            scenario.truths + scale * errors,
            standard_error=scale * relative_sd * rng.uniform(0.9, 1.2, shape),
            design_effect=1 + 9 * np.abs(sd_offsets) * rng.uniform(0.5, 1.5, shape),
            classes=rng.integers(1, 9, shape),
        )
    return Run(directory)


def read_summary(run):
    """Return the `RunSummary` of a `Run` or a `RunDirectory`."""
    return summarize_run(RunDirectory.open(run.path))


def draw_skewed_results(rng, replication_count=300, true_values=(10.0, -4.0)):
    """Return `make_run` keywords: three methods' skewed estimates, with some values missing."""
    shape = replication_count, 3, len(true_values)
    estimates = true_values + rng.gamma(4, 0.5, shape) - 1.5
    estimates += rng.normal(size=(replication_count, 1, 1))
    estimates[rng.random(shape) < 0.1] = np.nan
    count_columns = ("classes", "merged_classes", "floored", "trimmed")
    columns = {
        "standard_error": np.where(rng.random(shape) < 0.05, np.nan, rng.uniform(1, 2, shape)),
        "degrees_of_freedom": rng.integers(2, 30, shape),
        "replicate_standard_error": rng.uniform(0.5, 2, shape),
        "replicate_degrees_of_freedom": rng.integers(2, 6, shape),
        **{f"{name}_share": rng.random(shape) for name in ("merged", "floored", "trimmed")},
        "design_effect": rng.uniform(1, 2, shape),
        "largest_factor": rng.uniform(1, 9, shape),
        "respondents": rng.integers(40, 80, shape),
        "sample_size": rng.integers(80, 120, shape),
        **{name: rng.poisson(2, shape) for name in count_columns},
    }
    return {"estimates": estimates, "true_values": true_values, "columns": columns}


def normalize_whitespace(text):
    """Undo line wrapping."""
    return " ".join(text.split())
