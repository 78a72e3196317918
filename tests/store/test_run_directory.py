"""Opening and reading a run directory."""

import json
import shutil

import pytest

from nrsim.base.errors import InputError
from nrsim.store.population import read_stored_population
from nrsim.store.run_directory import RunDirectory
from tests.store.toy import ToyWorkload, initialize_toy_run, write_estimates


def test_moved_directory_yields_rows_in_order(tmp_path):
    write_estimates(initialize_toy_run(tmp_path / "old", batch_size=3), "B", 40)
    run_directory = RunDirectory.open(shutil.move(tmp_path / "old", tmp_path / "new"))
    replications = [
        index
        for table in run_directory.read_estimates("B", ["replicate"])
        for index in table["replicate"].to_pylist()
    ]
    assert replications == sorted([*range(40)] * 2)
    assert run_directory.read_replication("B", 17).equals(ToyWorkload().run_batch("B", [17]))
    assert run_directory.read_replication("B", 40) is None
    assert run_directory.read_replication("A", 0) is None
    assert read_stored_population(run_directory.path)["y"].tolist() == [0, 1, 1]


@pytest.mark.parametrize(
    ("manifest_text", "message"),
    [
        (None, "has no run.json"),
        ("{", "damaged.*restore it from a copy.*new directory"),
        ("[]", "damaged"),
        (json.dumps({"format_version": 1}), "damaged"),
        (json.dumps({"format_version": 99}), "upgrade nrsim"),
    ],
)
def test_open_explains_invalid_manifest(tmp_path, manifest_text, message):
    if manifest_text:
        (tmp_path / "run.json").write_text(manifest_text)
    with pytest.raises(InputError, match=message):
        RunDirectory.open(tmp_path)
