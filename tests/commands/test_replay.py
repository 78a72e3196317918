"""`replay` of old run directories, and its reproducibility. test_run.py covers its output."""

import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from threadpoolctl import threadpool_limits

import nrsim
from nrsim.store.manifest import Manifest
from tests.studies import make_households, make_study

FORMAT_1_DIRECTORY = Path(__file__).parents[1] / "store" / "format-1"

pytestmark = pytest.mark.usefixtures("skip_reports")


def test_replay_of_format_1_directory_raises_input_error(tmp_path):
    directory = shutil.copytree(FORMAT_1_DIRECTORY, tmp_path / "run")
    with pytest.raises(nrsim.InputError, match=r"written by nrsim 0\.1\.0, and cannot be replayed"):
        nrsim.replay(directory, "s (expected_sample=40)", 0)


def test_replay_of_format_1_rows_in_extended_run_raises_input_error(tmp_path, monkeypatch):
    run = nrsim.run(make_study(), tmp_path, reps=1, workers=0, progress=False)
    [path] = (run.path / "estimates").glob("*/*.parquet")
    table = pq.read_table(path)
    index = table.column_names.index("merged_share")
    pq.write_table(table.set_column(index, "merged_share", pa.nulls(1, pa.float64())), path)
    monkeypatch.setattr(Manifest, "begun_in_format_1", True)
    with pytest.raises(nrsim.InputError, match=r"replication 0 of 's' .* nrsim 0\.1\.0"):
        nrsim.replay(run)


def test_replay_of_large_sample_matches_under_any_blas_thread_count(tmp_path):
    study = make_study(frame=make_households(8000), design={"kind": "census", "weight": "age/7"})
    with threadpool_limits(1):
        run = nrsim.run(study, tmp_path, reps=3, workers=0, progress=False)
    with threadpool_limits(2):
        assert all(nrsim.replay(run, replicate=index).matches for index in range(3))
