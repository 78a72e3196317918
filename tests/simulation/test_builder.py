"""Sweeps whose scenarios are rebuilt on demand, against the same scenarios built alone."""

import gc
import tracemalloc

import numpy as np
import pytest
from pandas.testing import assert_frame_equal

import nrsim
from nrsim.base.errors import InputError
from nrsim.execution.task import WorkloadFile
from nrsim.io.permissions import OWNER_ONLY
from nrsim.simulation.batches import Simulation
from nrsim.store.run_directory import RunDirectory
from nrsim.survey.sampling.response import ResponseMechanism
from tests.store.toy import read_stored_estimates
from tests.studies import BERNOULLI_DESIGN, MAR_RESPONSE, make_builder, make_households, make_study

METHODS = {"oracle": {"response_model": "oracle"}, "raked": {"rake": ["region"]}}
SWEEP_KINDS = ["rate", "parameter", "design", "census", "opt-in"]


def make_sweep_study(kind, scenario_count=4, **options):
    """Return a study that sweeps the setting named by `kind`, one of `SWEEP_KINDS`."""
    values = np.linspace(0.3, 0.8, scenario_count).round(4)
    slope_sweep = {"parameters": {"slope": values}}
    sample_sizes = (1000 * values).round()
    settings_by_kind = {
        "rate": {"response": MAR_RESPONSE | {"rate": values, "level": "household"}},
        "parameter": {
            "derive": {"centered_age": "age - 45", "age_effect": "slope*centered_age/20"},
            "response": {"expression": "age_effect + (region == 'west')", "rate": 0.6},
            "scenario": slope_sweep,
        },
        "design": {"design": {"kind": "srs", "strata": "region", "expected_sample": sample_sizes}},
        "census": {
            "design": {"kind": "census", "weight": "1 + slope*age"},
            "scenario": slope_sweep,
        },
        "opt-in": {
            "methods": {"ipw": {"steps": [{"kind": "pseudo_weights", "model": "oracle"}]}},
            "design": {"kind": "opt-in", "expression": "0.02*age", "expected_sample": sample_sizes},
            "response": None,
            "scenario": {"reference_sample": BERNOULLI_DESIGN},
        },
    }
    return make_study(**{"methods": METHODS} | settings_by_kind[kind] | options)


def make_warmed_up_builder(study):
    """Return a builder that has triggered its lazy imports, so that they are not measured."""
    builder = make_builder(study)
    builder.build_scenario(study.scenario_specs[0])
    return builder


@pytest.fixture(autouse=True)
def _limit_retained_components(monkeypatch):
    monkeypatch.setattr("nrsim.simulation.builder.MAX_RETAINED_COMPONENTS", 3)
    monkeypatch.setattr("nrsim.simulation.builder.MAX_RETAINED_ROWS", 0)


@pytest.mark.slow
@pytest.mark.parametrize("kind", SWEEP_KINDS)
def test_rebuilt_scenario_matches_original_without_solving_intercept(kind, tmp_path, monkeypatch):
    study = make_sweep_study(kind)
    builder = make_builder(study)
    assert builder.rebuild_seconds
    workload_file = WorkloadFile.write_workload(
        builder.simulation, tmp_path / "workload", OWNER_ONLY
    )
    expected = {}
    for spec in study.scenario_specs:
        fresh_builder = make_builder(study)
        scenario = fresh_builder.build_scenario(spec)
        simulation = Simulation(study.settings.seed, {spec.name: scenario}, fresh_builder.targets)
        expected[spec.name] = simulation.run_batch(spec.name, range(2))
        assert builder.scenario_truths[spec.name] == fresh_builder.compute_truths(scenario.design)
        assert builder.estimate_seconds(spec.name) == scenario.estimate_seconds()
    assert len({table["estimate"][0].as_py() for table in expected.values()}) == 4

    monkeypatch.delattr(ResponseMechanism, "_solve_intercept")
    workload = workload_file.read_workload()
    for name in [*reversed(expected), *expected]:
        assert workload.run_batch(name, range(2)).equals(expected[name])


@pytest.mark.slow
@pytest.mark.parametrize("kind", SWEEP_KINDS)
def test_peak_memory_and_workload_size_do_not_grow_with_scenario_count(kind, tmp_path):
    def measure_bytes(scenario_count):
        study = make_sweep_study(kind, scenario_count, frame=make_households(20_000))
        builder = make_warmed_up_builder(study)
        path = tmp_path / str(scenario_count)
        tracemalloc.start()
        WorkloadFile.write_workload(builder.simulation, path, OWNER_ONLY)
        for name in builder.simulation.scenarios:
            builder.simulation.scenarios[name]
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return np.array([peak_bytes, path.stat().st_size])

    assert (measure_bytes(16) < 1.25 * measure_bytes(5)).all()


def test_build_all_scenarios_frees_arrays_without_garbage_collector():
    def measure_remaining_bytes(scenario_count):
        frame = make_households(20_000)
        frame["age"] = np.linspace(18, 90, len(frame))
        builder = make_warmed_up_builder(make_sweep_study("parameter", scenario_count, frame=frame))
        gc.disable()
        tracemalloc.start()
        try:
            builder.build_all_scenarios()
            return tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()
            gc.enable()

    assert measure_remaining_bytes(16) < 1.25 * measure_remaining_bytes(5)


def test_response_sweep_shares_one_design():
    scenarios = make_builder(make_sweep_study("rate")).simulation.scenarios
    first, *others = scenarios.values()
    assert all(other.design is first.design for other in others)
    last_name = list(scenarios)[-1]
    assert scenarios[last_name] is scenarios[last_name]


def test_workload_omits_unused_columns(tmp_path):
    study = make_sweep_study("rate", frame=make_households().assign(name="Ada Private"))
    WorkloadFile.write_workload(make_builder(study).simulation, tmp_path / "workload", OWNER_ONLY)
    assert b"Ada Private" not in (tmp_path / "workload").read_bytes()


def test_invalid_last_scenario_raises_before_run_directory_is_created(tmp_path):
    study = make_study(design=BERNOULLI_DESIGN | {"expected_sample": [100, 200, 300, 400, 10**6]})
    with pytest.raises(InputError, match="1,000,000 is more than"):
        nrsim.run(study, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_build_all_scenarios_prints_progress_only_on_request(monkeypatch, capsys):
    monkeypatch.setattr("nrsim.base.progress.FIRST_LINE_DELAY_SECONDS", 0)
    make_builder(make_sweep_study("rate")).build_all_scenarios()
    assert not capsys.readouterr().err
    make_builder(make_sweep_study("rate")).build_all_scenarios(progress=True)
    assert capsys.readouterr().err.startswith("1 of 4 scenarios prepared\n")


@pytest.mark.slow
@pytest.mark.usefixtures("skip_reports")
def test_run_stores_same_estimates_for_rebuilt_and_retained_scenarios(tmp_path, monkeypatch):
    plugin_path = tmp_path / "plugin.py"
    plugin_path.write_text(
        "from sklearn.tree import DecisionTreeRegressor\n"
        "stump = DecisionTreeRegressor(max_depth=1, random_state=0)\n"
    )
    study = make_sweep_study("parameter", methods=METHODS | {"plugin": {"response_model": "stump"}})
    options = {"reps": 6, "workers": 1, "plugins": plugin_path, "progress": False}
    monkeypatch.setattr("nrsim.simulation.builder.REBUILD_SECONDS_PER_ROW", 1e-3)
    rebuilt_path = nrsim.run(study, tmp_path / "rebuilt", **options).path
    monkeypatch.setattr("nrsim.simulation.builder.MAX_RETAINED_COMPONENTS", 100)
    retained_path = nrsim.run(study, tmp_path / "retained", **options).path

    expected = read_stored_estimates(retained_path)
    assert expected["estimate"].count() == 4 * 6 * 3
    assert_frame_equal(read_stored_estimates(rebuilt_path), expected, check_exact=True)
    rebuilt_batch_size, retained_batch_size = (
        RunDirectory.open(path).manifest.series[0].batching.initial_size
        for path in (rebuilt_path, retained_path)
    )
    assert rebuilt_batch_size > 10 * retained_batch_size
