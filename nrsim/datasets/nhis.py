"""Build a population from the National Health Interview Survey's public-use files.

The National Center for Health Statistics (NCHS) publishes a person file, a sample adult file and a
family file for each year: as fixed-width text for 2012, and as CSV for 2017. This module finds or
downloads them, validates them against each other, joins them and recodes the variables.
"""

import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
lazy import pooch

from nrsim.base.errors import ApiOption, InputError, RunError, format_list
from nrsim.datasets.nhis_variables import (
    COLUMN_SOURCES,
    FAMILY_FILE,
    FIELD_POSITIONS_2012,
    KEY_VARIABLES,
    PERSON_FILE,
    RECORD_LENGTHS_2012,
    SAMPLE_ADULT_FILE,
)
from nrsim.io.file_format import FileFormat
lazy from nrsim.io.reading import read_frame

BASE_URL = "https://ftp.cdc.gov/pub/Health_Statistics/NCHS/Datasets/NHIS"
MIN_ADULT_AGE = 18
MIN_LARGE_HOUSEHOLD_SIZE = 5
MAX_HOUSEHOLD_SIZE = 12
MAX_REPEAT_COUNT = 1000

# For each year, the file name suffix of an extracted file and of the archive that NCHS publishes.
_FILE_SUFFIXES = {2012: (".dat", ".zip"), 2017: (".csv", "csv.zip")}
# Variables that are read only to detect a truncated file.
_VALIDATION_VARIABLES = {PERSON_FILE: ["ASTATFLG"], SAMPLE_ADULT_FILE: [], FAMILY_FILE: ["FM_SIZE"]}
_HOUSEHOLD_ID_STRIDE = 1_000_000  # HHX has six digits
_YEAR_FIELD = slice(2, 6)  # SRVY_YR follows the two-digit record type in every fixed-width file
_READ_ERRORS = (OSError, EOFError, zipfile.BadZipFile, zlib.error)
_REDOWNLOAD_HINT = "it may be truncated or from another year; delete it and download it again"


def build_nhis_population(
    directory: Path, year: int, *, download: bool = False, repeat_large: int = 1
) -> pd.DataFrame:
    """Return the adults in households of at most 12 members, one row each.

    Args:
        directory: The directory that contains the three public-use files, zipped or extracted.
        year: The survey year, 2012 or 2017.
        download: Whether to download the files that `directory` lacks.
        repeat_large: How many times each household of 5 or more members appears. Each copy gets
            its own household ID.

    Returns:
        A frame with the columns `household`, `household_size` and 29 covariates.

    Raises:
        InputError: An argument is out of range, or a file is missing or invalid.
        RunError: A download failed.
    """
    if year not in COLUMN_SOURCES:
        supported_years = format_list(COLUMN_SOURCES)
        raise InputError(f"year: {year!r} is not supported; choose from {supported_years}")
    if not 1 <= repeat_large <= MAX_REPEAT_COUNT:
        raise InputError(f"repeat_large: {repeat_large} should be from 1 to {MAX_REPEAT_COUNT:,}")
    paths = {stem: _resolve_file(directory, stem, year, download) for stem in KEY_VARIABLES}
    records = {stem: _read_records(path, stem, year) for stem, path in paths.items()}
    persons = _join_records(records, paths)

    population = pd.DataFrame({"household": persons["HHX"].astype(np.int32)})
    population["household_size"] = persons.groupby("HHX")["HHX"].transform("size")
    for name, source in COLUMN_SOURCES[year].items():
        codes = persons[source.variable]
        is_listed = codes.isin(source.codes)
        recoded = codes.where(is_listed, 0) if source.keep_codes else is_listed
        population[name] = recoded.astype(np.int8)
    is_adult = population["age"] >= MIN_ADULT_AGE
    in_scope = is_adult & (population["household_size"] <= MAX_HOUSEHOLD_SIZE)
    population = population[in_scope].astype({"household_size": np.int8})

    large_households = population[population["household_size"] >= MIN_LARGE_HOUSEHOLD_SIZE]
    repeated_households = [
        large_households.assign(
            household=large_households["household"] + copy_index * _HOUSEHOLD_ID_STRIDE
        )
        for copy_index in range(1, repeat_large)
    ]
    return pd.concat([population, *repeated_households], ignore_index=True)


def _resolve_file(directory: Path, stem: str, year: int, download: bool) -> Path:
    """Return the path of the file named `stem`, downloading it if it is absent and `download`."""
    if directory.is_file():
        raise InputError(f"{directory}: is a file; name the directory that contains the NHIS files")
    if path := _find_file(directory, stem, year):
        return path
    if download:
        return _download_file(directory, stem, year)
    file_names = " or ".join(stem + suffix for suffix in _FILE_SUFFIXES[year])
    problem = f"has no {file_names}" if directory.is_dir() else "no such directory"
    for other_year in COLUMN_SOURCES:
        if path := _find_file(directory, stem, other_year):
            raise InputError(
                f"{directory}: {problem}, but has {path.name}; is the year {other_year}?"
            )
    alternative = f", or get it from {BASE_URL}/{year}/"
    raise InputError(problem, "use ", ApiOption("download"), alternative, source=directory)


def _find_file(directory: Path, stem: str, year: int) -> Path | None:
    """Search `directory` for the file named `stem`, ignoring case.

    Immediate subdirectories are searched too, because extracting an archive often creates one.
    """
    file_names = [stem + suffix for suffix in _FILE_SUFFIXES[year]]
    for pattern in ("*", f"{stem[0]}*/*", f"{stem[0].upper()}*/*"):
        paths = {path.name.lower(): path for path in directory.glob(pattern) if path.is_file()}
        for file_name in file_names:
            if file_name in paths:
                return paths[file_name]
    return None


def _download_file(directory: Path, stem: str, year: int) -> Path:
    """Download one archive into `directory`. It gets its final name only after it is verified."""

    def download_and_verify(url: str, temporary_path: str, registry: Any) -> None:
        pooch.HTTPDownloader(timeout=60, chunk_size=1 << 16)(url, temporary_path, registry)
        with zipfile.ZipFile(temporary_path) as archive:
            if archive.testzip():
                raise zipfile.BadZipFile("the archive is damaged")

    file_name = stem + _FILE_SUFFIXES[year][1]
    url = f"{BASE_URL}/{year}/{file_name}"
    pooch.get_logger().setLevel("WARNING")  # at INFO, pooch advises the user to record a checksum
    try:
        return Path(pooch.retrieve(url, None, file_name, directory, downloader=download_and_verify))
    except _READ_ERRORS as error:
        hint = f"try again, or save that file in {directory} yourself"
        raise RunError(f"could not download {url}: {error}; {hint}") from None


def _read_records(path: Path, stem: str, year: int) -> pd.DataFrame:
    """Read the required variables of one file as floats, with NaN for blanks, and check its key."""
    key_variables = list(KEY_VARIABLES[stem])
    sources = COLUMN_SOURCES[year].values()
    variables = [
        *key_variables,
        *(source.variable for source in sources if source.file_stem == stem),
        *_VALIDATION_VARIABLES[stem],
    ]
    try:
        if year == 2012:
            records = _read_fixed_width(path, stem, variables)
        else:
            records = _read_csv(path, year, variables)
    except _READ_ERRORS as error:
        raise InputError(f"{path}: cannot be read ({error}); {_REDOWNLOAD_HINT}") from None

    has_invalid_key = records[key_variables].isna().any(axis=1) | records.duplicated(key_variables)
    if has_invalid_key.any():
        record_number = has_invalid_key.argmax() + 1
        problem = f"its {'/'.join(key_variables)} is blank or occurs twice"
        raise InputError(f"{path}, record {record_number:,}: {problem}; {_REDOWNLOAD_HINT}")
    # BMI has two implied decimals. Undo the scaling of a file that was saved with them explicit.
    if "BMI" in records and records["BMI"].max() < 100:
        records["BMI"] = (100 * records["BMI"]).round()
    return records


def _read_csv(path: Path, year: int, variables: list[str]) -> pd.DataFrame:
    """Read `variables` from a CSV file whose header may be in upper or lower case."""
    usecols = [spelling for name in [*variables, "SRVY_YR"] for spelling in (name, name.lower())]
    try:
        records = read_frame(path, FileFormat(separator=",", footer_rows=0), usecols)
    except InputError as error:
        # The rest of the message is about a study file's options, which do not apply here.
        raise InputError(f"{str(error).partition('; ')[0]}; {_REDOWNLOAD_HINT}") from None
    records = records.rename(columns=str.upper)
    if "SRVY_YR" in records and (other_years := set(records["SRVY_YR"].dropna()) - {year}):
        raise InputError(f"{path}: contains records of {str(min(other_years))[:4]}, not of {year}")
    if missing_variables := [name for name in variables if name not in records]:
        raise InputError(f"{path}: has no {format_list(missing_variables)}; {_REDOWNLOAD_HINT}")
    try:
        return records[variables].astype(float)
    except ValueError as error:
        raise InputError(f"{path}: {error}; {_REDOWNLOAD_HINT}") from None


def _read_fixed_width(path: Path, stem: str, variables: list[str]) -> pd.DataFrame:
    """Read `variables` from a fixed-width file of 2012, after validating its year and layout."""
    record_length = RECORD_LENGTHS_2012[stem]
    content = _read_uncompressed_bytes(path).removesuffix(b"\x1a")  # DOS end-of-file marker
    lines = [line for line in content.splitlines() if line.strip()]
    file_year = lines[0][_YEAR_FIELD] if lines else b""
    if file_year.isdigit() and file_year != b"2012":
        raise InputError(f"{path}: contains records of {file_year.decode()}, not of 2012")
    # Short records are accepted as stripped of trailing blanks only if the year field matches.
    max_length = max(map(len, lines), default=0)
    if max_length > record_length or (max_length < record_length and file_year != b"2012"):
        problem = f"has records of {max_length} characters, not {record_length}"
        raise InputError(f"{path}: {problem}; {_REDOWNLOAD_HINT}")
    if len(lines[-1]) < record_length and not content.endswith((b"\n", b"\r")):
        raise InputError(f"{path}: its last record is incomplete; {_REDOWNLOAD_HINT}")

    characters = np.array(lines, f"S{record_length}").view(np.uint8).reshape(-1, record_length)
    columns = {}
    for name in variables:
        first, last = FIELD_POSITIONS_2012[stem][name]
        fields = characters[:, first - 1 : last].copy().view(f"S{last - first + 1}")
        labels, codes = np.unique(np.strings.strip(fields).ravel(), return_inverse=True)
        is_blank = np.isin(labels, [b"", b"."])
        is_invalid = (~is_blank & ~np.strings.isdigit(labels))[codes]
        if is_invalid.any():
            row = int(is_invalid.argmax())
            value = labels[codes[row]].decode("latin-1")
            raise InputError(f"{path}, record {row + 1:,}: {name} is {value!r}; {_REDOWNLOAD_HINT}")
        columns[name] = np.where(is_blank, b"nan", labels).astype(float)[codes]
    return pd.DataFrame(columns)


def _read_uncompressed_bytes(path: Path) -> bytes:
    """Return the content of `path`, or of its `.dat` member if it is a zip archive."""
    if path.suffix.lower() != ".zip":
        return path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        expected_name = f"{path.stem.lower()}.dat"
        for member in archive.namelist():
            if Path(member).name.lower() == expected_name:
                return archive.read(member)
        members = format_list(archive.namelist())
        raise InputError(f"{path}: contains {members}, not {expected_name}; {_REDOWNLOAD_HINT}")


def _join_records(records: dict[str, pd.DataFrame], paths: dict[str, Path]) -> pd.DataFrame:
    """Join the three files into one row per person. Both arguments are keyed by file stem.

    Raises:
        InputError: One file lacks a record that another refers to, as happens after truncation.
    """
    family_key = list(KEY_VARIABLES[FAMILY_FILE])
    person_key = list(KEY_VARIABLES[PERSON_FILE])
    persons = (
        records[PERSON_FILE]
        .merge(records[SAMPLE_ADULT_FILE], "outer", on=person_key, indicator="interview")
        .merge(records[FAMILY_FILE], "outer", on=family_key, indicator="family")
    )
    member_counts = persons.groupby(family_key)["FPX"].transform("count")
    is_missing_by_file = {
        PERSON_FILE: (persons["interview"] == "right_only")
        | (persons["family"] == "right_only")
        | (member_counts < persons["FM_SIZE"]),
        SAMPLE_ADULT_FILE: (persons["ASTATFLG"] == 1) & (persons["interview"] == "left_only"),
        FAMILY_FILE: persons["family"] == "left_only",
    }
    for stem, is_missing in is_missing_by_file.items():
        if is_missing.any():
            households = format_list(map(int, persons["HHX"][is_missing].unique()), 3)
            problem = f"lacks records that the other files refer to (households {households})"
            raise InputError(f"{paths[stem]}: {problem}; {_REDOWNLOAD_HINT}")
    return persons.sort_values(person_key, ignore_index=True)
