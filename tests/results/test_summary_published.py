"""Published values of any estimand and measure, from the study file to the summary and report."""

import re

import numpy as np
import pytest

import nrsim
from nrsim.base.errors import InputError
from nrsim.commands.description import describe_simulation
from nrsim.reporting.run import Run
from nrsim.store.manifest import PublishedFigure
from nrsim.study.schema import PUBLISHED_MEASURES
from tests.results.synthetic_runs import create_directory, make_run, make_scenario, store_estimates
from tests.studies import make_builder, make_study

REPLICATE_COLUMNS = {"replicate_standard_error": 1.0, "replicate_degrees_of_freedom": 9}


def make_published_study(figures, **published_settings):
    return make_study(
        outcomes={"smokes": {}, "spend": {}},
        estimands=["mean", "total"],
        statistics={"ratio": "total(spend) / total(age)"},
        domains=["region"],
        published={
            "source": "Table 9",
            "figures": {"s": {"unadjusted": figures}},
            **published_settings,
        },
    )


def make_published_run(path, study):
    """Return a run of synthetic estimates, with the estimands and published values of `study`."""
    description = describe_simulation(make_builder(study), 1)
    estimand_count = len(description.targets)
    directory = create_directory(
        path,
        [make_scenario("s", [10.0] * estimand_count)],
        ["unadjusted"],
        description.targets,
        published=description.published,
        published_source=description.published_source,
        published_note=description.published_note,
    )
    store_estimates(directory, "s", np.random.default_rng(0).normal(10, 1, (20, 1, estimand_count)))
    return Run(directory)


@pytest.mark.slow
def test_published_values_of_any_estimand_appear_in_outputs(tmp_path):
    figures = [
        {"rrmse": 1.25},
        {"outcome": "spend", "estimand": "total", "domain": "region=west", "mse": 77.125},
        {"outcome": "ratio", "coverage": 94.375, "bias": -3},
    ]
    run = make_published_run(tmp_path, make_published_study(figures))
    columns = run.summary().set_index(["outcome", "estimand", "domain"]).filter(like="published_")
    assert columns.stack().dropna().to_dict() == {
        ("smokes", "mean", "all", "published_rrmse"): 1.25,
        ("spend", "total", "region=west", "published_mse"): 77.125,
        ("ratio", "statistic", "all", "published_coverage"): 94.375,
        ("ratio", "statistic", "all", "published_bias"): -3,
    }
    assert re.search(r"MSE +Published\n(.*\n)?unadjusted +[\d.]+ \([\d.]+\) +77.125\n", run.table())
    page = run.save_report().read_text("utf-8")
    assert all(text in page for text in ("77.125", "94.375", "Table 9"))


@pytest.mark.slow
def test_published_note_accompanies_published_values(tmp_path):
    study = make_published_study({"rrmse": 1.25}, note="Known not\nto match.")
    run = make_published_run(tmp_path, study)
    texts = [run.table(format, brief=True) for format in ("table", "markdown", "latex")]
    texts += [run.save_report().read_text("utf-8"), run.plot_rrmse().render_file("svg").decode()]
    assert all("Known not to match." in text for text in texts)
    assert b"Known not" not in run.plot_weights().render_file("svg")


@pytest.mark.parametrize("name", ["paper", "paper-large", "paper-literal", "kang-schafer", "larbi"])
def test_bundled_study_note_states_agreement_with_source(name):
    assert re.search("known (not )?to match", nrsim.load_study(name).settings.published.note)


def test_published_figure_in_format_1_refers_to_first_estimand():
    record = {"scenario": "s", "method": "m", "relative_bias": None, "rrmse": 2.0}
    figure = PublishedFigure.model_validate(record)
    assert (figure.target, figure.model_extra) == (0, {"relative_bias": None, "rrmse": 2.0})


def test_published_bootstrap_measure_appears_beside_replicate_measure(tmp_path):
    published = [PublishedFigure(scenario="S", method="a", bootstrap_coverage=93.25)]
    run = make_run(tmp_path, [[9.0], [12.0]], columns=REPLICATE_COLUMNS, published=published)
    assert run.summary()["published_replicate_coverage"].tolist() == [93.25]
    assert re.search(r"Coverage % +Published\na +100\.0 \(50\.0\) +93\.25\n", run.table())


def test_published_measures_match_summary_columns(tmp_path):
    study = {"methods": {"a": {}, "b": {"full_sample": True}}}
    estimates = [[9.0, 9.5], [12.0, 11.0]]
    summary = make_run(tmp_path, estimates, columns=REPLICATE_COLUMNS, study=study).summary()
    measures_with_mcse = {name.removesuffix("_mcse") for name in summary.filter(like="_mcse")}
    accepted_measures = {name.replace("bootstrap_", "replicate_") for name in PUBLISHED_MEASURES}
    assert measures_with_mcse <= accepted_measures <= set(summary)


@pytest.mark.parametrize(
    ("figures", "message"),
    [
        ({"rmes": 1}, "unadjusted.rmes: unknown key 'rmes'"),
        ({"bias": "1"}, "bias: this should be a number"),
        ({"outcome": 1}, "outcome: this should be text"),
        ([{"bias": 1}, {"outcome": "spent"}], "unadjusted[2].outcome: unknown outcome 'spent'"),
        ({"outcome": "ratio", "estimand": "mean"}, "unknown estimand 'mean'"),
        ({"domain": "west"}, "unknown domain 'west'"),
        ([{"bias": 1}, {"outcome": "smokes", "bias": 2}], "bias is given twice"),
        ({"efficiency": 120}, "full_sample = true"),
    ],
)
def test_check_rejects_invalid_published_values(figures, message):
    with pytest.raises(InputError, match=re.escape(message)):
        nrsim.check(make_published_study(figures))
