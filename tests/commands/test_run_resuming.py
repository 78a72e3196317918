"""Runs that gain methods or scenarios, or whose plugins change."""

import shutil
import sys

import pytest
from pandas.testing import assert_frame_equal
from sklearn.linear_model import Ridge
lazy from distributed import Client, LocalCluster

import nrsim
from nrsim.results.summary import summarize_run
from nrsim.study.plugins import load_plugin
from tests.store.toy import read_stored_estimates, snapshot_files
from tests.studies import BERNOULLI_DESIGN, make_study

INITIAL_METHODS = {"unadjusted": {}, "classes": {"response_model": "tree"}}
# This method uses a column that the initial methods do not.
ADDED_METHODS = {"raked": {"response_model": "tree", "rake": ["degree"]}}
PLUGIN_SOURCE = """
from sklearn.linear_model import Ridge

class ShiftedRidge(Ridge):
    def predict(self, x):
        import my_shift
        return super().predict(x) + my_shift.SHIFT

shifted = ShiftedRidge()
"""


@pytest.fixture(scope="module")
def client():
    """A client of one dask worker in this process, which receives the workload as a pickle."""
    with (
        LocalCluster(
            n_workers=1,
            threads_per_worker=1,
            processes=False,
            protocol="tcp://",
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
        ) as cluster,
        Client(cluster) as client,
    ):
        yield client


@pytest.fixture
def run_study(tmp_path):
    """A function that runs a study under `tmp_path`, without dask unless it is given a `client`."""

    def run_study(study, reps=4, out="run", **options):
        if "client" not in options:
            options["workers"] = 0
        return nrsim.run(study, tmp_path / out, reps=reps, progress=False, **options)

    return run_study


@pytest.mark.usefixtures("skip_reports")
def test_run_with_added_method_and_scenario_equals_fresh_run(run_study):
    def make_sweep_study(methods, sample_sizes):
        return make_study(methods, design=BERNOULLI_DESIGN | {"expected_sample": sample_sizes})

    run_study(make_sweep_study(INITIAL_METHODS, [300, 400]), batch_size=3)
    run_study(make_sweep_study(ADDED_METHODS | {"unadjusted": {}}, [400, 200]), reps=5)
    final_study = make_sweep_study(ADDED_METHODS | INITIAL_METHODS, [200, 300, 400])
    extended = run_study(final_study, reps=7).path
    fresh = run_study(final_study, reps=7, out="fresh").path
    assert_frame_equal(
        read_stored_estimates(extended), read_stored_estimates(fresh), check_exact=True
    )
    assert (extended / "summary.csv").read_bytes() == (fresh / "summary.csv").read_bytes()
    assert nrsim.replay(extended, "s (expected_sample=400)", 6).matches


@pytest.mark.usefixtures("skip_reports")
def test_partly_extended_run_is_marked_partial_without_failures(run_study):
    run_study(make_study(INITIAL_METHODS), reps=6)
    run = run_study(make_study(INITIAL_METHODS | ADDED_METHODS), reps=2)
    rows = run.summary()[["replications", "failed", "partial"]].drop_duplicates()
    assert rows.to_numpy().tolist() == [[2, 0, True]]
    assert "Methods with fewer replications: “raked”." in run.table()
    replay = nrsim.replay(run, "s", 5)
    assert replay.matches
    assert replay.estimates["stored"].isna().tolist() == [False, False, True]


def test_report_and_summary_are_not_saved_into_replaced_directory(run_study, monkeypatch):
    original_run = run_study(make_study(INITIAL_METHODS))
    replacement_files = {}

    def summarize_then_replace_directory(run_directory):
        summary = summarize_run(run_directory)
        monkeypatch.undo()
        shutil.rmtree(original_run.path)
        replacement = run_study(make_study(INITIAL_METHODS, seed=5))
        replacement_files.update(snapshot_files(replacement.path))
        return summary

    monkeypatch.setattr("nrsim.reporting.run.summarize_run", summarize_then_replace_directory)
    for save in (lambda: nrsim.report(original_run), original_run.save_summary):
        with pytest.raises(nrsim.RunError, match="moved or replaced"):
            save()
        assert snapshot_files(original_run.path) == replacement_files


@pytest.mark.usefixtures("skip_reports")
def test_resume_rejects_edited_module_but_accepts_added_estimator(run_study, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    plugin_path = tmp_path / "plugin.py"
    plugin_path.write_text(PLUGIN_SOURCE)
    module_path = tmp_path / "my_shift.py"
    module_path.write_text("SHIFT = 0.01")
    methods = {"first": {"response_model": "shifted"}}
    run_study(make_study(methods), plugins=plugin_path)

    plugin_path.write_text(PLUGIN_SOURCE + "second = Ridge()")
    methods["second"] = {"response_model": "second"}
    assert run_study(make_study(methods), plugins=plugin_path).estimates()["estimate"].count() == 8

    module_path.write_text("SHIFT = 0.02")
    with pytest.raises(nrsim.InputError, match=r"methods\.first.*code\.my_shift was"):
        run_study(make_study(methods), reps=6, plugins=plugin_path)

    # This version of the module edits itself while the first batch is computed.
    del sys.modules["my_shift"]
    module_path.write_text("SHIFT = 0\nwith open(__file__, 'a') as file: file.write('#')")
    with pytest.raises(nrsim.RunError, match=r"module my_shift.* has changed"):
        run_study(make_study(methods), out="other", plugins=plugin_path)
    assert not len(read_stored_estimates(tmp_path / "other"))
    del sys.modules["my_shift"]


@pytest.mark.slow
@pytest.mark.usefixtures("skip_reports")
def test_plugin_with_lazy_import_runs_on_worker(run_study, client, tmp_path):
    lazy_source = (
        "from sklearn.linear_model import Ridge\n"
        "lazy import numpy as np\n"
        "class HalvedRidge(Ridge):\n"
        "    def predict(self, x):\n"
        "        return np.divide(super().predict(x) + 0.5, 2)\n"
        "halved = HalvedRidge()"
    )
    estimates = {}
    for name, source in (("lazy", lazy_source), ("eager", lazy_source.replace("lazy ", ""))):
        plugin_path = tmp_path / f"{name}.py"
        plugin_path.write_text(source)
        study = make_study({"plugin": {"response_model": "halved"}})
        run = run_study(study, out=name, plugins=plugin_path, client=client)
        estimates[name] = run.estimates()["estimate"].tolist()
    assert estimates["lazy"] == estimates["eager"]


@pytest.mark.slow
@pytest.mark.usefixtures("skip_reports")
def test_worker_and_driver_seed_plugin_identically(run_study, client, tmp_path):
    # The class uses `alpha` as an attribute, not as a global, so the pickle omits that global.
    plugin_path = tmp_path / "plugin.py"
    plugin_path.write_text(
        "from sklearn.linear_model import Ridge\n"
        "class CustomRidge(Ridge):\n"
        "    def predict(self, x): return super().predict(x) + self.alpha / 100\n"
        "alpha = 2\n"
        "custom = CustomRidge(alpha)\n"
    )
    estimator = load_plugin(plugin_path).estimators["custom"]
    run = run_study(make_study({"plugin": {"response_model": estimator}}), reps=1, client=client)
    assert nrsim.replay(run, estimators=load_plugin(plugin_path).estimators.values()).matches


def test_stored_exception_message_is_omitted_from_report_and_replay_matches(run_study, monkeypatch):
    """nrsim 0.1.0 stored a plugin's whole exception message, which may quote microdata."""

    class FailingRidge(Ridge):
        def fit(self, x, y):
            raise ValueError(str(7 * 123456))

    estimator = FailingRidge()
    study = make_study(INITIAL_METHODS | {"failing": {"response_model": estimator}})
    with monkeypatch.context() as patch:
        patch.setattr(
            "nrsim.simulation.batches.format_failure_label", lambda error: f"ValueError: {error}"
        )
        run = run_study(study, reps=1, keep_going=True)
    assert "ValueError: 864192" in run.estimates()["error"].tolist()
    report = (run.path / "report.html").read_text()
    assert "ValueError" in report
    assert ": 864192" not in report
    assert nrsim.replay(run, estimators=[estimator]).matches
