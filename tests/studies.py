"""A small synthetic population, studies of it, and helpers that simulate them in this process."""

from functools import cache

import numpy as np
import pandas as pd
from typer.testing import CliRunner

import nrsim
from nrsim.cli import app
from nrsim.preprocessing.population import build_population
from nrsim.simulation.builder import SimulationBuilder
from nrsim.survey.models.model import Model

MODEL_KINDS = {kind: model for kind, model in Model.get_kinds().items() if kind != "plugin"}
COVARIATES = ["region", "age", "female", "income"]
BERNOULLI_DESIGN = {"kind": "bernoulli", "expected_sample": 400}
MAR_RESPONSE = {"expression": "0.03*(age - 45) + 0.8*female - 0.9*(region == 'south')"}


@cache
def _generate_households(count, seed):
    generator = np.random.default_rng(seed)
    sizes = generator.integers(1, 5, count)
    household = np.repeat(np.arange(count), sizes)
    person_count = len(household)
    age = generator.integers(18, 90, person_count)
    female = generator.integers(0, 2, person_count)
    region = generator.choice(["north", "south", "west"], count, p=[0.5, 0.3, 0.2])[household]
    income = generator.lognormal(3, 0.5, person_count).round(1)
    spend = (
        0.3 * age + 0.4 * income + 5 * (region == "south") + generator.normal(0, 4, person_count)
    )
    return pd.DataFrame(
        {
            "household": household,
            "size": sizes[household],
            "region": region,
            "age": age,
            "female": female,
            "income": np.where(generator.random(person_count) < 0.05, np.nan, income),
            "degree": generator.integers(0, 2, person_count),
            "smokes": (generator.random(person_count) < 0.55 - age / 250 - 0.1 * female).astype(
                int
            ),
            "spend": (spend + generator.normal(0, 2, count)[household]).round(2),
        }
    )


def make_households(count=2000, seed=0):
    """Return one row for each person in `count` households of 1 to 4. 5% lack `income`."""
    return _generate_households(count, seed).copy()


def make_study_table(
    methods=None,
    *,
    frame=None,
    design=BERNOULLI_DESIGN,
    response=MAR_RESPONSE,
    scenario=(),
    population=(),
    **top_level_keys,
):
    """Return the table of a study of `frame`, with the outcome "smokes" and the scenario "s".

    `scenario` and `population` add keys to those tables, and `top_level_keys` to the study's.
    """
    frame = make_households() if frame is None else frame
    population = {"frame": frame, "cluster": "household", "covariates": COVARIATES} | dict(
        population
    )
    return {
        "population": population,
        "outcomes": {"smokes": {}},
        "scenarios": {"s": {"design": design, "response": response} | dict(scenario)},
        "methods": methods or {"unadjusted": {}},
    } | top_level_keys


def make_study(methods=None, **options):
    """Return the study that `make_study_table` describes."""
    return nrsim.Study(**make_study_table(methods, **options))


def make_builder(study):
    """Build the population of `study`, and return its `SimulationBuilder`."""
    return SimulationBuilder(build_population(study))


def simulate_estimates(study, replication_count, scenario="s"):
    """Return the rows that a run would store for `scenario`, with an added `truth` column."""
    builder = make_builder(study)
    simulation = builder.simulation
    rows = simulation.run_batch(scenario, range(replication_count)).to_pandas()
    truths = builder.compute_truths(simulation.scenarios[scenario].design)
    return rows.assign(truth=np.resize(truths, len(rows)))


def simulate_replication(study, index=0, scenario="s"):
    """Return replication `index` of `scenario`, with its sample and each method's result."""
    return make_builder(study).simulation.run_replication(scenario, index)


def invoke_cli(*arguments):
    """Run the command line in this process, and return typer's result."""
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def merge_tables(base, changes):
    """Return `base` updated recursively by `changes`. Neither is modified."""
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    return base | {key: merge_tables(base.get(key), value) for key, value in changes.items()}
