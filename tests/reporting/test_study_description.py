"""The report's descriptions of methods and scenarios."""

from nrsim.commands.description import describe_simulation
from nrsim.reporting.study_description import describe_methods, describe_scenarios
from tests.studies import make_builder, make_study


def test_descriptions_of_stored_study_match_expected_sentences():
    study = make_study(
        {
            "unadjusted": {},
            "three steps": {
                "response_model": "logistic",
                "classes": 5,
                "trim": 3,
                "rake": ["region", ["female", "degree"]],
            },
        },
        design={"kind": "srs", "strata": "region", "expected_sample": [200, 400]},
        response={"expression": "0.02*age", "rate": 0.6},
        scenario={"hidden": ["age"]},
    )
    settings = describe_simulation(make_builder(study), 1).study
    assert describe_methods(settings) == {
        "unadjusted": "Base weights with a uniform nonresponse adjustment.",
        "three steps": (
            "Adjusts for nonresponse by logistic regression, in 5 classes, "
            "then trims weights at 3 times the median, "
            "then rakes to the population's region, female by degree."
        ),
    }
    assert describe_scenarios(settings) == {
        "s": (
            "A simple random sample of about 200 or 400 people, clustered by household, "
            "stratified by region. "
            "Response has a log odds that depends on 0.02*age, at a rate of 0.6. "
            "No method can use age."
        )
    }


def test_describe_scenarios_names_cluster_and_expands_derived_column():
    scenario = {"design": {"kind": "srs", "expected_sample": 90}, "response": {"expression": "eta"}}
    settings = {
        "population": {"cluster": "hh"},
        "derive": {"eta": "1 -\n age"},
        "scenarios": {"s": scenario},
    }
    assert describe_scenarios(settings)["s"] == (
        "A simple random sample of about 90 people, clustered by hh. "
        "Response has a log odds that depends on eta. Here eta is 1 - age."
    )
