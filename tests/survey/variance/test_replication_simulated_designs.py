"""Replicates of simulated designs that a survey file's variables cannot fully describe."""

import numpy as np
import pytest

import nrsim
from tests.multistage_survey import make_multistage_population, make_multistage_study
from tests.studies import make_builder, simulate_replication


def make_two_stage_study(county_count, household_stage, frame_county_count=100):
    design = [
        {"kind": "srs", "unit": "county", "take": county_count},
        {"unit": "household"} | household_stage,
    ]
    return make_multistage_study(
        {"m": {"replicates": {"kind": "jackknife"}}},
        frame=make_multistage_population(frame_county_count).dropna(),
        design=design,
        phases={},
        response={"rate": 0.9},
        estimands=["total"],
    )


@pytest.mark.parametrize("county_count", [40, 100], ids=["empty PSUs", "certainty PSUs"])
def test_jackknife_matches_linearization_with_a_sparse_poisson_second_stage(county_count):
    study = make_two_stage_study(county_count, {"kind": "bernoulli", "expected_fraction": 0.03})
    simulation = make_builder(study).simulation
    replications = [simulation.run_replication("s", index) for index in range(10)]
    assert all(
        len(set(replication.sample.psu_indices)) < county_count for replication in replications
    )
    results = [replication.results["m"] for replication in replications]
    ratios = [result.replicate_standard_errors / result.standard_errors for result in results]
    assert np.mean(ratios) == pytest.approx(1, abs=0.05)


def test_projected_replicate_count_includes_the_subunits_of_certainty_psus():
    study = make_two_stage_study(100, {"kind": "srs", "take": 3})
    design = make_builder(study).simulation.scenarios["s"].design
    variance = simulate_replication(study).results["m"].replicate_variance
    assert study.settings.methods["m"].count_replicates(design) == variance.replicate_count == 300


def test_too_many_subunits_of_certainty_psus_are_rejected_before_the_run():
    study = make_two_stage_study(800, {"kind": "srs", "take": 15}, frame_county_count=800)
    with pytest.raises(nrsim.InputError, match=r"replicates.*10,000.*count"):
        make_builder(study).simulation  # noqa: B018
