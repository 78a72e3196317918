"""Unusual paths, terminals and numbers give the usual result or a message, never a traceback."""

import os
import subprocess
import sys

import pandas as pd
import pyreadstat
import pytest
import tomlkit

import nrsim
from tests.studies import invoke_cli, make_households, make_study, make_study_table

LATIN_1_NAME = os.fsdecode("enquête".encode("latin-1"))
CONTROL_SEQUENCE = "\x1b[2J\x9b\u202e"


def run_subprocess(*arguments, shell_setup="", **options):
    """Run `python -m nrsim` with `arguments`, after the bash commands `shell_setup`."""
    command = ["bash", "-c", f'{shell_setup} exec "$@"', "-", sys.executable, "-m", "nrsim"]
    return subprocess.run([*command, *map(str, arguments)], capture_output=True, **options)


def write_study_file(directory, frame=None, **options):
    """Write people.csv and study.toml to `directory`, and return the study's path."""
    (make_households(300) if frame is None else frame).to_csv(directory / "people.csv", index=False)
    table = make_study_table(population={"file": "people.csv"}, **options)
    del table["population"]["frame"]
    path = directory / "study.toml"
    path.write_text(tomlkit.dumps(table), encoding="utf-8")
    return path


def write_sample_file(path, frame):
    """Write `frame` as a real sample, with base weights and a response indicator."""
    frame.assign(base=3.0, answered=(frame["age"] % 3 > 0).astype(int)).to_csv(path, index=False)


@pytest.mark.parametrize("suffix", [".csv", ".csv.gz", ".parquet", ".xlsx", ".dta", ".sav"])
def test_check_reads_population_at_latin_1_path(tmp_path, suffix):
    frame = make_households(300)
    ascii_path = tmp_path / f"ascii{suffix}"
    if suffix == ".sav":
        pyreadstat.write_sav(frame, ascii_path)
    else:
        writer = {".parquet": "parquet", ".xlsx": "excel", ".dta": "stata"}.get(suffix, "csv")
        getattr(frame, f"to_{writer}")(ascii_path)
    (tmp_path / LATIN_1_NAME).mkdir()
    path = ascii_path.rename(tmp_path / LATIN_1_NAME / f"{LATIN_1_NAME}{suffix}")
    result = nrsim.check(make_study(), population=path)
    assert result.truths["truth"].item() == pytest.approx(frame["smokes"].mean())
    assert f"enqu\\udceate{suffix}" in str(result)


def test_init_rejects_non_utf_8_path_and_writes_no_file(tmp_path):
    path = tmp_path / f"{LATIN_1_NAME}.csv"
    make_households(300).to_csv(path, index=False)
    with pytest.raises(nrsim.InputError, match="requires a UTF-8 path"):
        nrsim.init(population=path, out=tmp_path / "study.toml")
    assert not (tmp_path / "study.toml").exists()


@pytest.mark.slow
def test_commands_succeed_in_latin_1_directory(tmp_path):
    name = LATIN_1_NAME
    directory = tmp_path / name
    directory.mkdir()
    study_path = write_study_file(directory).rename(directory / f"{name}.toml")
    write_sample_file(directory / f"{name}.csv", make_households(300))
    weight_options = ["--method", "unadjusted", "--weight", "base", "--responded", "answered"]
    for arguments in [
        ["init", "--population", "people.csv"],
        ["run", study_path, "--reps", 3, "--workers", 1, "--out", name],
        ["status", name],
        ["report", name, "--out", f"{name}.html"],
        ["replay", name, "--save", f"{name}.parquet"],
        ["weight", study_path, "--sample", f"{name}.csv", *weight_options, "--out", f"{name}.dta"],
    ]:
        process = run_subprocess(*arguments, cwd=directory)
        assert process.returncode == 0, process.stderr
    assert len(nrsim.open_run(directory / name).estimates()) == 3


def test_api_expands_tilde_in_every_path(tmp_path, monkeypatch):
    home = tmp_path / "home"
    home.mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(tmp_path)
    write_study_file(home, methods={"m": {"rake": ["female"], "response_model": "ridge"}})
    (home / "plugin.py").write_text("from sklearn.linear_model import Ridge\nridge = Ridge()")
    (home / "totals.csv").write_text("female,total\n0,900\n1,1000\n")
    write_sample_file(home / "sample.csv", make_households(300))

    nrsim.init(population="~/people.csv", out="~/proposed.toml")
    nrsim.run("~/study.toml", "~/run", reps=2, workers=0, plugins="~/plugin.py", progress=False)
    assert nrsim.status("~/run").finished
    nrsim.report("~/run", "~/page.html")
    nrsim.replay("~/run", plugins="~/plugin.py", save="~/replayed.csv")
    options = {"weight": "base", "responded": "answered", "plugins": "~/plugin.py"}
    nrsim.weight(
        "~/study.toml", "m", "~/sample.csv", totals="~/totals.csv", out="~/w.csv", **options
    )

    expected_names = {"proposed.toml", "run", "page.html", "replayed.csv", "w.csv"}
    assert expected_names <= {path.name for path in home.iterdir()}
    assert list(tmp_path.iterdir()) == [home]
    with pytest.raises(nrsim.InputError, match=str(home / "nhis")):
        nrsim.nhis("~/nhis", 2017)
    with pytest.raises(nrsim.InputError, match="No such file"):
        nrsim.check("~nobody-of-this-name/study.toml")


@pytest.mark.usefixtures("skip_reports")
def test_commands_escape_terminal_control_sequences(tmp_path):
    frame = make_households(300).replace({"north": f"north{CONTROL_SEQUENCE}"})
    methods = {"cells\x9b": {"response_model": "cells", "covariates": ["region"]}}
    study_path = write_study_file(
        tmp_path, frame, methods=methods, title=CONTROL_SEQUENCE, domains=["region"]
    )
    write_sample_file(tmp_path / "sample.csv", frame)
    run_path = nrsim.run(study_path, tmp_path / "run", reps=2, workers=0, progress=False).path
    weight_options = ["--sample", tmp_path / "sample.csv", "--out", tmp_path / "w.csv"]
    weight_options += ["--method", "cells\x9b", "--responded", "answered", "--weight", "base"]
    for arguments in [
        ["check", study_path],
        ["status", run_path],
        ["summary", run_path],
        ["replay", run_path],
        ["check", tmp_path / f"{CONTROL_SEQUENCE}.toml"],
        ["weight", study_path, *weight_options],
    ]:
        output = invoke_cli(*arguments).output
        assert "\\x1b[2J" in output
        assert set(output).isdisjoint("\x1b\x9b\u202e")


@pytest.mark.slow
@pytest.mark.parametrize("shell_setup", ["exec 2>&-;", "export PYTHONIOENCODING=ascii;"])
def test_closed_stderr_or_ascii_encoding_changes_no_result(tmp_path, shell_setup):
    study_path = write_study_file(tmp_path, methods={"Québec 調整": {}})
    arguments = ["run", study_path, "--reps", 3, "--workers", 1, "--out", tmp_path / "run"]
    process = run_subprocess(*arguments, shell_setup=shell_setup)
    assert process.returncode == 0
    assert b"3 replications" in process.stdout
    assert b"Dashboard" not in process.stdout
    assert pd.read_csv(tmp_path / "run" / "summary.csv")["method"].item() == "Québec 調整"
    process = run_subprocess("check", tmp_path / "調整.toml", shell_setup=shell_setup)
    assert (process.returncode, process.stdout) == (2, b"")


@pytest.mark.parametrize("number", ["9" * 5000, "0x" + "f" * 5000], ids=["decimal", "hex"])
@pytest.mark.parametrize("key", ["seed", "title", "parameters.k", "derive.x", "models.m.kind"])
def test_huge_integer_in_study_file_gives_short_error(tmp_path, key, number):
    study_path = write_study_file(tmp_path)
    study_path.write_text(f"{key} = {number}\n{study_path.read_text()}")
    result = invoke_cli("check", study_path)
    assert result.exit_code == 2
    assert "digits" in result.stderr
    assert len(result.stderr) < 400


@pytest.mark.parametrize("option", ["reps", "workers", "batch_size", "until_mcse"])
@pytest.mark.parametrize("sign", [1, -1])
def test_huge_integer_argument_raises_input_error(tmp_path, option, sign):
    with pytest.raises(nrsim.InputError, match="seed"):
        make_study(seed=sign * 10**5000)
    with pytest.raises(nrsim.InputError, match=option):
        nrsim.run(make_study(), tmp_path / "run", **{option: sign * 10**5000})
