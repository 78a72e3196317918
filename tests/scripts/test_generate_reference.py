"""The generated reference pages, and the JSON Schema of study files."""

import tomllib

import pytest
from jsonschema import Draft7Validator

import nrsim
from nrsim.base.settings import read_toml
from nrsim.study.shorthand import SHORTHAND_KEYS
from nrsim.study.study import find_bundled_studies
from scripts.generate_reference import (
    OUTPUT_DIRECTORY,
    build_study_schema,
    build_table_schemas,
    render_reference_files,
)
from tests.studies import merge_tables

MINIMAL_STUDY = """
population.size = 100
derive.x = "bernoulli(0.5)"
outcomes.y.expression = "normal(0, 1)"
scenarios.s = { design = { kind = "srs", take = 10 }, response.rate = 0.5 }
methods.m = {}
"""


@pytest.fixture(scope="module")
def reference_files():
    return render_reference_files()


@pytest.fixture(scope="module")
def validator():
    schema = build_study_schema()
    Draft7Validator.check_schema(schema)
    return Draft7Validator(schema)


def make_table(change):
    return merge_tables(tomllib.loads(MINIMAL_STUDY), tomllib.loads(change))


@pytest.mark.parametrize("filename", ["study.schema.json", "study-file.md", "python.md"])
def test_reference_file_is_current(reference_files, filename):
    is_current = (OUTPUT_DIRECTORY / filename).read_text("utf-8") == reference_files[filename]
    assert is_current, "run: python -m scripts.generate_reference"


def test_every_settings_field_and_kind_has_a_docstring():
    undocumented = [
        f"{class_name}.{key}"
        for class_name, schema in build_table_schemas().items()
        for key, key_schema in schema.get("properties", {}).items()
        if not key_schema["description"]
    ]
    assert undocumented == []


def test_schema_and_page_include_every_shorthand_key(validator, reference_files):
    for key in SHORTHAND_KEYS:
        assert key in validator.schema["definitions"]["Method"]["properties"]
        assert f"`{key}" in reference_files["study-file.md"]


def test_python_reference_includes_every_export(reference_files):
    for name in nrsim.__all__:
        assert any(text in reference_files["python.md"] for text in (f"## {name}\n", f"`{name}`:"))


@pytest.mark.parametrize("name", find_bundled_studies())
def test_schema_accepts_bundled_study(validator, name):
    validator.validate(read_toml(find_bundled_studies()[name]))


def test_schema_accepts_own_frame_example(validator, shared):
    validator.validate(read_toml(shared / "examples" / "own-frame.toml"))


@pytest.mark.parametrize(
    "change",
    [
        "",
        "derive.constant = 2",
        "domains = ['x', ['x', 'row']]",
        "scenarios.s.design.take = [10, 20]",
        "methods.m = { trim = [2, 3], bootstrap = 0, rake = [], doubly_robust = false }",
        "methods.m.steps = [{ kind = 'trim', quantiles = [[0, 0.9], [0.1, 0.9]] }]",
        "methods.m.replicates = { kind = 'brr', fay = 0.5 }",
        "models.b = { kind = 'boosting', depth = [1, 2] }",
        "published = { source = 'x', figures.s.m = [{ outcome = 'y', rrmse = 1 }] }",
    ],
)
def test_schema_and_study_accept_valid_setting(validator, change):
    validator.validate(make_table(change))
    nrsim.Study(**make_table(change))


@pytest.mark.parametrize(
    "change",
    [
        "replicatons = 5",
        "replications = 0",
        "estimands = ['means']",
        "population.covariats = ['x']",
        "scenarios.s.design.kind = 'bernouli'",
        "scenarios.s.design.size = 'x'",
        "scenarios.s.response.rate = 60",
        "scenarios.t.response.rate = 0.5",
        "models.b.depth = 3",
        "models.b = { kind = 'boosting', dept = 3 }",
        "models.b = { kind = 'boosting', depth = [0, 1] }",
        "methods.m.trm = 3",
        "methods.m.bootstrap = 1",
        "methods.m.steps = [{ kind = 'rake' }]",
        "methods.m.steps = [{ kind = 'trim', caps = 3 }]",
        "methods.m.estimator = { kind = 'doubly_robust' }",
        "published = { source = 'x', figures.s.m.rmes = 1 }",
    ],
)
def test_schema_and_study_reject_invalid_setting(validator, change):
    assert not validator.is_valid(make_table(change))
    with pytest.raises(nrsim.InputError):
        nrsim.Study(**make_table(change))
