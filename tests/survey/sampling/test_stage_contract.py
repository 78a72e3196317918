"""The contract that every kind of sampling stage must meet."""

import cloudpickle
import numpy as np
import pytest

from nrsim.preprocessing.population import build_population
from nrsim.simulation.builder import SimulationBuilder
from nrsim.survey.sampling import from_sample
from nrsim.survey.sampling.stage import SamplingStage
from nrsim.survey.variance.taylor import compute_between_psu_variance
from tests.studies import make_households, make_study

EXAMPLES = {
    "bernoulli": {"expected_fraction": 0.3},
    "poisson": {"expected_fraction": 0.3, "size": "size", "strata": "region"},
    "srs": {"expected_fraction": 0.3, "strata": "region"},
    "pps": {"expected_fraction": 0.3, "size": "size**2"},
    "census": {"weight": "age"},
    "from_sample": {},
}
# An opt-in stage has no base weights.
PROBABILITY_KINDS = [kind for kind in SamplingStage.get_kinds() if kind != "opt-in"]


def make_frame():
    """Return households that can also be read as 2 or 4 copies each of 75 PSUs in 2 strata."""
    frame = make_households(200)
    household = frame["household"].factorize()[0]
    return frame.assign(
        **{
            from_sample.STRATUM_COLUMN: household % 2,
            from_sample.PSU_COLUMN: household,
            from_sample.COPY_COUNT_COLUMN: np.where(household < 100, 2, 4),
            from_sample.FREQUENCY_COLUMN: frame["age"],
        }
    )


def build_example_design(kind):
    frame = make_frame()
    study = make_study(design={"kind": kind} | EXAMPLES[kind], frame=frame)
    table = build_population(study)
    columns = list(from_sample.FromSampleStage.generated_columns)
    table.frame[columns] = frame[columns]
    return SimulationBuilder(table).simulation.scenarios["s"].design


@pytest.mark.slow
@pytest.mark.parametrize("kind", PROBABILITY_KINDS)
def test_draw_sample_gives_unbiased_total_and_variance(kind):
    rng = np.random.default_rng(0)
    design, y = build_example_design(kind), make_frame()["spend"].to_numpy()
    stage = SamplingStage.from_table({"kind": kind} | EXAMPLES[kind])
    samples = [design.draw_sample(rng) for _ in range(4000)]
    weighted_values = [sample.weights * y[sample.rows] for sample in samples]
    totals = np.array([values.sum() for values in weighted_values])
    mean_variance_estimate = np.mean(
        [
            compute_between_psu_variance(sample, values[None])
            for sample, values in zip(samples, weighted_values, strict=True)
        ]
    )
    truth = y.sum() if design.frequency_weights is None else y @ design.frequency_weights
    assert totals.mean() == pytest.approx(truth, abs=4 * totals.std() / 4000**0.5 + 1e-9 * truth)
    assert mean_variance_estimate == pytest.approx(totals.var(), rel=0.08, abs=1e-6)
    assert np.mean(list(map(len, samples))) == pytest.approx(design.expected_sample_size, rel=0.01)
    assert (design.frequency_weights is not None) == stage.has_frequency_weights
    assert stage.is_probability_sample
    assert (totals.var() > 1) == stage.is_random


@pytest.mark.parametrize("kind", PROBABILITY_KINDS)
def test_draw_sample_depends_only_on_generator(kind):
    design = build_example_design(kind)
    unpickled = cloudpickle.loads(cloudpickle.dumps(design))
    original_sample, unpickled_sample = (
        copy.draw_sample(np.random.default_rng(5)) for copy in (design, unpickled)
    )
    assert np.array_equal(original_sample.rows, unpickled_sample.rows)
    assert np.array_equal(original_sample.weights, unpickled_sample.weights)
