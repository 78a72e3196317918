"""Creating a run directory, and the studies that an existing one accepts."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from nrsim.base.errors import InputError
from nrsim.simulation.estimate_schema import ESTIMATE_SCHEMA
from nrsim.store import versions
from nrsim.store.population import read_stored_population
from nrsim.store.run_directory import RunDirectory
from tests.store.toy import (
    assert_toy_estimates,
    describe_toy_study,
    initialize_toy_run,
    read_stored_estimates,
    snapshot_files,
    write_estimates,
)


def test_pandas_reads_estimates_before_first_batch(tmp_path):
    initialize_toy_run(tmp_path)
    assert list(read_stored_estimates(tmp_path).columns) == ESTIMATE_SCHEMA.names


def test_any_scenario_name_stays_text_and_inside_run_directory(tmp_path):
    names = ["2012", "../../up", "a/b", "A/B", "_x", ".y", "k=v", "日本語", "n" * 400, "$(id) *"]
    run_directory = initialize_toy_run(tmp_path / "run", describe_toy_study(names))
    for name in names:
        write_estimates(run_directory, name, 2)
    assert_toy_estimates(run_directory.path, dict.fromkeys(names, 2))
    assert len(list(tmp_path.rglob("0*.parquet"))) == len(list(tmp_path.glob("run/*/*/*.parquet")))


@pytest.mark.parametrize(
    ("changed_definitions", "message"),
    [
        ({"study": {"seed": 2}}, "seed was 1 and is now 2"),
        ({"methods": {"plain": {}, "fancy": {"trim": 3}}}, "methods.fancy.trim is new"),
        ({"scenarios": {"A": {"n": 6}, "B": {"n": 5}}}, "scenarios.A.n was 5 and is now 6"),
    ],
)
def test_changed_definition_is_rejected_by_key_and_nothing_changes(
    tmp_path, changed_definitions, message
):
    write_estimates(initialize_toy_run(tmp_path), "A", 5)
    snapshot = snapshot_files(tmp_path)
    description = describe_toy_study(identity=describe_toy_study().identity | changed_definitions)
    with pytest.raises(InputError, match=message):
        initialize_toy_run(tmp_path, description)
    assert snapshot_files(tmp_path) == snapshot


def test_hidden_method_and_scenario_keep_their_definitions(tmp_path):
    initialize_toy_run(tmp_path)
    initialize_toy_run(tmp_path, describe_toy_study("A", ["plain"]))
    snapshot = snapshot_files(tmp_path)
    description = describe_toy_study()
    description.identity["methods"]["fancy"] = {"trim": 2}
    description.identity["scenarios"]["B"] = {"n": 6}
    with pytest.raises(InputError, match=r"scenarios.B.n was 5 and is now 6, methods.fancy.trim"):
        initialize_toy_run(tmp_path, description)
    assert snapshot_files(tmp_path) == snapshot


def test_resume_updates_description_but_keeps_batch_schedule(tmp_path):
    initialize_toy_run(tmp_path, batch_size=7).record_replication_counts({"A": 20})
    description = describe_toy_study(title="Renamed", reference="fancy")
    run_directory = initialize_toy_run(tmp_path, description, batch_size=9)
    manifest = RunDirectory.open(tmp_path).manifest
    assert (manifest.title, manifest.reference) == ("Renamed", "fancy")
    assert manifest.requested == {"A": 20, "B": 0}
    assert manifest.series[0].batching.get_batch_size(0) == 7
    assert "batch size is ignored" in run_directory.notices[0]


def test_new_numerical_versions_are_rejected_unless_allowed_then_recorded(tmp_path, monkeypatch):
    original = initialize_toy_run(tmp_path).manifest.versions
    new_dask = original | {"dask": "1"}
    new_xgboost = original | {"xgboost": "0.1"}
    monkeypatch.setattr(versions, "get_installed_versions", lambda: new_dask)
    initialize_toy_run(tmp_path)
    monkeypatch.setattr(versions, "get_installed_versions", lambda: new_xgboost)
    with pytest.raises(InputError, match=r"xgboost was .* and is now .0.1..*allow_new_ver"):
        initialize_toy_run(tmp_path)
    initialize_toy_run(tmp_path, allow_new_versions=True)
    manifest = initialize_toy_run(tmp_path).manifest
    assert manifest.versions == original
    assert manifest.later_versions == [new_dask, new_xgboost]


@pytest.mark.parametrize("filename", ["thesis.tex", "run.json"])
def test_directory_with_unrelated_files_is_rejected_and_unchanged(tmp_path, filename):
    (tmp_path / filename).write_text('{"unrelated": 1}')
    snapshot = snapshot_files(tmp_path)
    with pytest.raises(InputError, match=filename):
        initialize_toy_run(tmp_path)
    with pytest.raises(InputError, match="cannot use"):
        initialize_toy_run(tmp_path / filename)
    assert snapshot_files(tmp_path) == snapshot


def test_concurrent_creators_agree_on_one_study_and_batch_schedule(tmp_path):
    barrier = threading.Barrier(6)

    def create_run(run_path, driver_index):
        barrier.wait()
        try:
            description = describe_toy_study(seed=driver_index % 2)
            return initialize_toy_run(run_path, description, batch_size=driver_index + 1).manifest
        except InputError as error:
            assert "different study" in str(error)

    with ThreadPoolExecutor(6) as executor:
        for trial in range(10):
            run_path = tmp_path / str(trial)
            manifests = executor.map(create_run, [run_path] * 6, range(6))
            accepted = [manifest for manifest in manifests if manifest]
            assert accepted == [RunDirectory.open(run_path).manifest] * 3


def test_concurrent_drivers_with_different_methods_store_each_row_once(tmp_path):
    def run_driver(run_path, methods):
        description = describe_toy_study("A", methods)
        run_directory = initialize_toy_run(run_path, description, batch_size=len(methods) + 3)
        write_estimates(run_directory, "A", 12)

    for trial in range(4):
        run_path = tmp_path / str(trial)
        initialize_toy_run(run_path, describe_toy_study("A", "pq"))
        with ThreadPoolExecutor(5) as executor:
            list(executor.map(run_driver, [run_path] * 5, ["pr", "qrs", "st", "p", "tqr"]))
        assert_toy_estimates(run_path, {"A": 12}, methods="pqrst")
        assert not list(run_path.rglob("*.tmp"))


def test_interrupted_creation_is_completed_by_next_driver(tmp_path):
    (tmp_path / "run.json").touch()
    initialize_toy_run(tmp_path)
    (tmp_path / "population.parquet").write_bytes(b"")
    assert len(read_stored_population(initialize_toy_run(tmp_path).path)) == 3
