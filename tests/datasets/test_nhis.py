"""Building the population from real and synthetic NHIS files, and downloading them."""

import io
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from nrsim.base.errors import InputError, RunError
from nrsim.datasets import nhis
from nrsim.datasets.nhis import build_nhis_population
from nrsim.datasets.nhis_variables import (
    FIELD_POSITIONS_2012,
    POPULATION_COLUMNS,
    RECORD_LENGTHS_2012,
)

# Synthetic households: 7 has five members, 8 has thirteen, and 9 has two families.
PERSONS = [
    # HHX, FMX, FPX, AGE_P, SEX, EDUC1, ASTATFLG
    (7, 1, 1, 40, 2, 18, 1),
    (7, 1, 2, 18, 1, 99, 2),
    *[(7, 1, child, 17, 1, 96, None) for child in (3, 4, 5)],
    *[(8, 1, person, 30, 1, 14, 0) for person in range(1, 14)],
    (9, 1, 1, 85, 1, 8, 2),
    (9, 2, 1, 25, 2, 15, 1),
]
EXPECTED_COLUMNS = {
    "household": [7, 7, 9, 9],
    "household_size": [5, 5, 2, 2],
    "age": [40, 18, 85, 25],
    "female": [1, 0, 0, 1],
    "education": [18, 0, 8, 15],
    "income": [1, 1, 0, 4],
    "kids": [3, 3, 0, 0],
    "family_type": [4, 4, 1, 0],
    "food_worry": [1, 1, 0, 0],
    "occupation": [23, 0, 0, 0],
    "alcohol": [0, 0, 0, 9],
    "lung_cancer": [1, 0, 0, 0],
    "overweight": [1, 0, 0, 0],
    "respiratory_allergy": [0, 0, 0, 1],
    "race": [2] * 4,
    "region": [3] * 4,
}


def make_records():
    names = ["HHX", "FMX", "FPX", "AGE_P", "SEX", "EDUC1", "ASTATFLG"]
    persons = pd.DataFrame(PERSONS, columns=names).assign(RACERPI2=2, REGION=3)
    adults = pd.DataFrame({"HHX": [7, 9], "FMX": [1, 2], "FPX": 1, "OCCUPN2": [23, 97]}).assign(
        ALCSTAT=[10, 9], CNKIND14=[1, None], BMI=[3000, 9999], AOVRWTYR=[1, 7], AHAYFYR=[2, 1]
    )
    families = pd.DataFrame({"HHX": [7, 8, 9, 9], "FMX": [1, 1, 1, 2]}).assign(
        FM_SIZE=[5, 13, 1, 1], FM_KIDS=[3, 0, 0, 0], FM_TYPE=[4, 2, 1, 9], FSRUNOUT=[2, 1, 3, 9]
    )
    records = {
        "personsx": persons,
        "samadult": adults.assign(RESPALYR=[2, 1]),
        "familyxx": families.assign(INCGRP3=[1, 2, 96, 4], INCGRP5=[1, 2, 96, 4]),
    }
    return {
        stem: frame.reindex(columns=sorted({*frame, *FIELD_POSITIONS_2012[stem]})).astype("Int64")
        for stem, frame in records.items()
    }


def format_fixed_width(frame, positions, length):
    characters = np.full((len(frame), length + 2), ord(" "), np.uint8)
    characters[:, -2:] = list(b"\r\n")
    for name, (first, last) in positions.items():
        values = frame[name].dropna().astype(int)
        powers = 10 ** np.arange(last - first, -1, -1)
        characters[values.index, first - 1 : last] = (
            ord("0") + values.to_numpy()[:, None] // powers % 10
        )
    return characters.tobytes()


def make_files(year, file_year=None):
    files = {}
    for stem, frame in make_records().items():
        frame = frame.assign(SRVY_YR=file_year or year)
        if year == 2012:
            positions = {**FIELD_POSITIONS_2012[stem], "SRVY_YR": (3, 6)}
            files[f"{stem}.dat"] = format_fixed_width(frame, positions, RECORD_LENGTHS_2012[stem])
        else:
            files[f"{stem}.csv"] = frame[::-1].to_csv(index=False).encode()
    return files


def zip_files(files):
    archives = {}
    for name, content in files.items():
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
            archive.writestr(name, content)
        archives[name.replace(".dat", ".zip").replace(".csv", "csv.zip")] = buffer.getvalue()
    return archives


def write_files(directory, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_bytes(content)
    return directory


def assert_expected_population(population):
    assert population.to_dict("list") == {
        name: EXPECTED_COLUMNS.get(name, [0] * 4) for name in POPULATION_COLUMNS
    }


@pytest.fixture(scope="module")
def reference_population(shared):
    return pd.read_parquet(shared / "reference" / "population-2017.parquet").iloc[:, :31]


@pytest.mark.slow
def test_build_nhis_population_matches_reference_for_2017(shared, reference_population):
    assert_frame_equal(build_nhis_population(shared / "nhis" / "2017", 2017), reference_population)


@pytest.mark.slow
def test_build_nhis_population_matches_reference_in_2012_layout(
    shared, reference_population, tmp_path
):
    layout = pd.read_csv(shared / "nhis" / "layout-2012.csv")
    for stem, length in {"familyxx": 219, "personsx": 805, "samadult": 1086}.items():
        positions = {
            field.name: (field.start, field.end)
            for field in layout[layout.file == stem].itertuples()
        }
        assert FIELD_POSITIONS_2012[stem].items() <= positions.items()
        names = {*positions, "INCGRP5"}
        frame = pd.read_csv(shared / "nhis" / "2017" / f"{stem}csv.zip", usecols=names.__contains__)
        frame = frame.rename(columns={"INCGRP5": "INCGRP3"}).reindex(columns=list(positions))
        if stem == "samadult":
            frame["RESPALYR"] = frame["AHAYFYR"]
            frame["AOVRWTYR"] = np.where(frame["BMI"].between(3000, 9998), 1, 2)
        (tmp_path / f"{stem}.dat").write_bytes(format_fixed_width(frame, positions, length))
    assert_frame_equal(build_nhis_population(tmp_path, 2012), reference_population)


FILE_LAYOUTS = {
    "unzipped": lambda files: files,
    "zipped": zip_files,
    "upper case": lambda files: {name.upper(): content for name, content in files.items()},
    "subdirectories": lambda files: {
        f"{name[:8]}/{name}": content for name, content in files.items()
    },
    "trimmed": lambda files: {
        name: b"".join(line.rstrip() + b"\n" for line in content.lower().splitlines())
        for name, content in files.items()
    },
}


@pytest.mark.parametrize("layout", FILE_LAYOUTS)
@pytest.mark.parametrize("year", [2012, 2017])
def test_build_nhis_population_recodes_synthetic_records(tmp_path, year, layout):
    assert_expected_population(
        build_nhis_population(write_files(tmp_path, FILE_LAYOUTS[layout](make_files(year))), year)
    )


def test_build_nhis_population_gives_repeated_households_new_ids(tmp_path):
    population = build_nhis_population(
        write_files(tmp_path, make_files(2012)), 2012, repeat_large=3
    )
    ages = population.groupby("household")["age"].agg(list).tolist()
    assert ages == [[40, 18], [85, 25], [40, 18], [40, 18]]


@pytest.mark.parametrize("stem", ["personsx", "samadult", "familyxx"])
@pytest.mark.parametrize("year", [2012, 2017])
@pytest.mark.parametrize("truncation", ["mid-record", "at a record's end", "to nothing", "zipped"])
def test_build_nhis_population_names_truncated_file(tmp_path, stem, year, truncation):
    files = zip_files(make_files(year)) if truncation == "zipped" else make_files(year)
    name = next(name for name in files if name.startswith(stem))
    last_record_length = len(files[name].splitlines(keepends=True)[-1])
    files[name] = files[name][
        : {"to nothing": 0, "at a record's end": -last_record_length}.get(truncation, -12)
    ]
    with pytest.raises(InputError, match=f"{name}.*download it again"):
        build_nhis_population(write_files(tmp_path, files), year)


@pytest.mark.parametrize(
    ("files", "year", "repeat_count", "message"),
    [
        ({}, 2017, 1, "has no personsx.csv or personsxcsv.zip; use `download`"),
        ({}, 2016, 1, "choose from 2012, 2017"),
        ({}, 2017, 0, "from 1 to 1,000"),
        (make_files(2017), 2012, 1, "is the year 2017"),
        (make_files(2017, 2018), 2017, 1, "records of 2018, not of 2017"),
        (make_files(2012, 2013), 2012, 1, "records of 2013, not of 2012"),
        (
            {name: b" " + content for name, content in make_files(2012).items()},
            2012,
            1,
            "806 characters",
        ),
        (
            {name: content + content for name, content in make_files(2012).items()},
            2012,
            1,
            "occurs twice",
        ),
    ],
    ids=lambda value: "files" if isinstance(value, dict) else None,
)
def test_build_nhis_population_rejects_invalid_input(tmp_path, files, year, repeat_count, message):
    with pytest.raises(InputError, match=message):
        build_nhis_population(write_files(tmp_path, files), year, repeat_large=repeat_count)


class ArchiveHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        _, year, name = self.path.split("/")
        content = zip_files(make_files(int(year)))[name]
        fault = self.server.fault if name.startswith("samadult") else None
        self.server.requested_names.append(name)
        self.send_response(404 if fault == "absent" else 200)
        if fault != "truncated without length":
            self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content[:-40] if fault else content)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(monkeypatch):
    with HTTPServer(("127.0.0.1", 0), ArchiveHandler) as http_server:
        http_server.fault, http_server.requested_names = None, []
        threading.Thread(target=http_server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setattr(nhis, "BASE_URL", f"http://127.0.0.1:{http_server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield http_server
        http_server.shutdown()


@pytest.mark.parametrize("year", [2012, 2017])
def test_build_nhis_population_downloads_each_file_once(tmp_path, server, year):
    for _ in range(2):
        assert_expected_population(
            build_nhis_population(tmp_path / "new" / "directory", year, download=True)
        )
    assert len(server.requested_names) == 3


@pytest.mark.parametrize("fault", ["absent", "truncated", "truncated without length"])
def test_build_nhis_population_recovers_from_failed_download(tmp_path, server, fault):
    server.fault = fault
    with pytest.raises(RunError, match=r"could not download .*/2017/samadultcsv\.zip"):
        build_nhis_population(tmp_path, 2017, download=True)
    assert [path.name for path in tmp_path.iterdir()] == ["personsxcsv.zip"]
    server.fault = None
    assert_expected_population(build_nhis_population(tmp_path, 2017, download=True))
