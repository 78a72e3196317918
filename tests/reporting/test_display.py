"""Text and notebook display of result objects, including a run's status."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from rich.cells import cell_len

import nrsim
from nrsim.reporting.display import Displayable, format_columns
from tests.results.synthetic_runs import create_directory, make_scenario, store_estimates

CONTROL_CHARACTER_NAME = "a\x1b[2J\x9b\r\nFinished\u202e<b>"
ESCAPED_NAME = r"a\x1b[2J\x9b\r\nFinished\u202e"


class StubResult(Displayable):
    def __init__(self, *items):
        self.items = items

    def iter_display_parts(self):
        return iter(self.items)


def assert_name_is_escaped(result):
    for text in (str(result), repr(result), result._repr_html_()):
        assert all(line.isprintable() for line in text.split("\n"))
        assert ESCAPED_NAME in text
        assert "\nFinished\\u202e" not in text
    assert "<b>" not in result._repr_html_()


def test_displayable_text_matches_worked_example():
    frame = pd.DataFrame({"rule": ["方法", "b-c"], "standard_error": [1234.5, np.nan]})
    table = format_columns(frame, {"rule": "", "standard_error": ",.1f"})
    assert str(StubResult("Heading", table)) == (
        "Heading\n\n      standard\nrule     error\n──────────────\n方法   1,234.5\nb-c"
    )


def test_displayable_wraps_long_text_and_truncates_long_tables():
    frame = pd.DataFrame({"rule": ["age > 40 and " * 20 + "方" * 90] * 70, "factor": 1.5})
    text = str(StubResult(format_columns(frame, {"rule": "", "factor": ".3f"})))
    assert max(map(cell_len, text.splitlines())) == 100
    assert (text.count("1.500"), text.count("方")) == (60, 60 * 90)
    assert text.splitlines()[-1] == "and 10 more"
    assert str(StubResult(format_columns(frame[:0], {"rule": ""}))) == "rule\n────"


def test_displayable_escapes_control_characters_in_cells_headings_and_paragraphs():
    name = CONTROL_CHARACTER_NAME
    table = format_columns(pd.DataFrame({name: [name]}), {name: ""})
    assert_name_is_escaped(StubResult("two\nlines \x1b]0;title\x07 \udce9", table))


def test_status_escapes_control_characters_in_names_and_errors(tmp_path):
    name = CONTROL_CHARACTER_NAME
    scenarios = [make_scenario(name)]
    directory = create_directory(tmp_path, scenarios, [name], title=name, population=name)
    store_estimates(directory, name, np.array([[1.0], [np.nan]]), error=name)
    status = nrsim.status(tmp_path)
    assert_name_is_escaped(status)
    assert (status.finished, status.scenarios[0].name) == (True, name)
    assert str(status).splitlines()[4].split()[1:] == ["2", "2", "1"]


@pytest.mark.slow
def test_status_module_imports_no_heavy_library():
    script = "import sys, nrsim.reporting.status; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {"pandas", "jinja2", "matplotlib"}.isdisjoint(modules)
