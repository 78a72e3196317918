"""Source columns survive being written back, as read by pandas, ReadStat and Python's csv."""

import csv
import json
import tracemalloc
import uuid
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyreadstat
import pytest
from pandas.testing import assert_frame_equal
from pyarrow import csv as arrow_csv
from pyarrow import parquet

from nrsim.base.errors import InputError
from nrsim.io.file_format import FileFormat
from nrsim.io.permissions import OWNER_ONLY
from nrsim.io.reading import read_frame
from nrsim.io.source_table import read_source_table
from nrsim.io.writers import common
from nrsim.io.writing import OUTPUT_SUFFIXES, check_format_limits, write_source_table

SEEDS = range(8)
RAW_READ_OPTIONS = {"user_missing": True, "disable_datetime_conversion": True}
TEXT_FRAGMENTS = [
    "2,10",
    "250.10",
    "12E3",
    "007",
    "NA",
    " ",
    '"',
    "\n",
    ";",
    "é",
    "漢",
    "=1",
    "-",
    "a",
]


def make_weights(row_count):
    return np.arange(1, row_count + 1)[None] / 3


@pytest.fixture
def rewrite_source(tmp_path):
    """Return a function that writes a source with a weight column `w`, and returns the path.

    The function's `losses` attribute holds the loss messages of its last call.
    """

    def rewrite_source(source, suffix, **options):
        table = read_source_table(source, FileFormat(**options))
        path = tmp_path / f"out{len(list(tmp_path.iterdir()))}{suffix}"
        rewrite_source.losses = write_source_table(
            table, ["w"], make_weights(len(table)), path, OWNER_ONLY
        )
        return path

    return rewrite_source


@pytest.fixture
def write_text_file(tmp_path):
    def write_text_file(text, name="in.csv", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return write_text_file


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(common, "CHUNK_BYTES", 400)


def draw_texts(generator, row_count, max_fragments=4):
    """Draw strings that each join fewer than `max_fragments` of `TEXT_FRAGMENTS`."""
    return [
        "".join(generator.choice(TEXT_FRAGMENTS, generator.integers(max_fragments)))
        for _ in range(row_count)
    ]


def insert_missing(generator, values):
    """Replace about 30% of `values` with None."""
    return [None if generator.random() < 0.3 else value for value in values]


def read_csv_rows(path, separator=","):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file, delimiter=separator))


@pytest.mark.parametrize("seed", SEEDS)
def test_write_csv_preserves_random_csv_text(tmp_path, rewrite_source, small_chunks, seed):
    generator = np.random.default_rng(seed)
    separator = ",;\t|"[seed % 4]
    rows = [
        ["id", "a b ", "=c", "é"],
        *([str(number), *draw_texts(generator, 3)] for number in range(40)),
    ]
    with (source := tmp_path / "in.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=separator).writerows(rows)
    actual = read_csv_rows(
        rewrite_source(source, ".csv", separator=separator, footer_rows=0), separator
    )
    assert [row[:-1] for row in actual] == rows
    assert [float(row[-1].replace(",", ".")) for row in actual[1:]] == make_weights(40)[0].tolist()
    assert rewrite_source.losses == []


@pytest.mark.parametrize("seed", SEEDS)
def test_write_parquet_preserves_schema(tmp_path, rewrite_source, seed):
    generator = np.random.default_rng(seed)
    numbers = generator.integers(0, 80_000, row_count := int(generator.integers(1, 30))).tolist()
    column_types = {
        "decimal": (lambda number: Decimal(number) / 100, pa.decimal128(30, 2)),
        "uuid": (lambda number: uuid.UUID(int=number).bytes, pa.uuid()),
        "list": (lambda number: [number, None], pa.list_(pa.int32())),
        "record": (lambda number: {"a": number}, pa.struct({"a": pa.int64()})),
        "map": (lambda number: [("k", number)], pa.map_(pa.string(), pa.int64())),
        "category": (
            lambda number: "ab"[number % 2],
            pa.dictionary(pa.int8(), pa.string(), ordered=True),
        ),
        "zoned": (lambda number: number * 10**9 + 1, pa.timestamp("ns", "Asia/Tokyo")),
        "day": (lambda number: number * 30, pa.date32()),
        "clock": (lambda number: number * 10**6, pa.time64("us")),
        "span": (lambda number: number * 10**4, pa.duration("ms")),
        "huge": (lambda number: 2**64 - 1 - number, pa.uint64()),
        "small": (lambda number: number % 256, pa.uint8()),
        "half": (lambda number: np.float16(number % 9), pa.float16()),
        "flag": (lambda number: number % 2 == 0, pa.bool_()),
        "bytes": (lambda number: bytes([number % 256]), pa.binary()),
        "nothing": (lambda number: None, pa.null()),
    }
    fields = [
        pa.field(name, data_type, metadata={"about": name})
        for name, (_, data_type) in column_types.items()
    ]
    columns = {
        name: insert_missing(generator, map(make_value, numbers))
        for name, (make_value, _) in column_types.items()
    }
    table = pa.table(columns, pa.schema(fields, {"made by": "me"}))
    parquet.write_table(table, source := tmp_path / "in.parquet")
    actual = parquet.read_table(rewrite_source(source, ".parquet")).drop_columns("w")
    assert actual.equals(parquet.read_table(source), check_metadata=True)
    # Every type can also be converted to the other formats.
    assert read_source_table(source, FileFormat()).join_columns(
        ["w"], make_weights(row_count)
    ).shape == (
        row_count,
        17,
    )
    assert pd.read_csv(rewrite_source(source, ".csv")).shape == (row_count, 17)
    assert pd.read_stata(rewrite_source(source, ".dta"), convert_dates=False).shape == (
        row_count,
        17,
    )
    assert pyreadstat.read_sav(rewrite_source(source, ".sav"))[0].shape == (row_count, 17)


def assert_readstat_equal(read_file, source, output_path, attributes):
    """Assert that the output has the source's data and metadata, including `attributes`."""
    (source_frame, source_metadata), (output_frame, output_metadata) = (
        read_file(source, **RAW_READ_OPTIONS),
        read_file(output_path, **RAW_READ_OPTIONS),
    )
    assert output_frame.pop("w").tolist() == make_weights(len(source_frame))[0].tolist()
    assert_frame_equal(output_frame, source_frame, check_exact=True)
    assert (output_metadata.file_label, output_metadata.notes) == (
        source_metadata.file_label,
        source_metadata.notes,
    )
    common_attributes = [
        "column_names_to_labels",
        "variable_value_labels",
        "original_variable_types",
    ]
    for attribute in [
        *common_attributes,
        "readstat_variable_types",
        "variable_storage_width",
        *attributes,
    ]:
        actual = {
            name: value
            for name, value in getattr(output_metadata, attribute).items()
            if name != "w"
        }
        assert actual == getattr(source_metadata, attribute), attribute


@pytest.mark.parametrize("seed", SEEDS)
def test_write_stata_preserves_storage_types(tmp_path, rewrite_source, small_chunks, seed):
    generator = np.random.default_rng(seed)
    row_count = 25
    frame = pd.DataFrame(
        {
            "b": pd.array(
                insert_missing(generator, generator.integers(-127, 101, row_count)), "Int8"
            ),
            "i": pd.array(
                insert_missing(generator, generator.integers(-32767, 32741, row_count)), "Int16"
            ),
            "l": pd.array(insert_missing(generator, generator.integers(0, 2, row_count)), "Int32"),
            "f": np.array(insert_missing(generator, generator.normal(size=row_count)), "float32"),
            "größe": np.array(
                insert_missing(generator, generator.normal(size=row_count) * 1e200), float
            ),
            "s": draw_texts(generator, row_count),
            "essay": [*draw_texts(generator, row_count - 1, 900), "é" * 2100],
            "short_strl": draw_texts(generator, row_count),
            "c": pd.Categorical(
                insert_missing(generator, generator.choice(["yes", "nö"], row_count))
            ),
            **dict.fromkeys(
                ["day", "month"], pd.date_range("1950-01-01", periods=row_count, freq="MS")
            ),
        }
    )
    frame.to_stata(
        source := tmp_path / "in.dta",
        version=[118, 119][seed % 2],
        write_index=False,
        convert_dates={"day": "td", "month": "tm"},
        convert_strl=["short_strl"],
        data_label="Wellé 2",
        variable_labels={"b": "é" * 80},
    )
    output_path = rewrite_source(source, ".dta")
    assert b"<release>118<" in output_path.read_bytes()[:50]
    assert_frame_equal(
        pd.read_stata(output_path).drop(columns="w"), pd.read_stata(source), check_exact=True
    )
    if seed % 2 == 0:
        assert_readstat_equal(pyreadstat.read_dta, source, output_path, ["variable_to_label"])
    assert rewrite_source.losses == []


@pytest.fixture
def stata_file(tmp_path):
    frame = pd.DataFrame(
        {
            "y": pd.Series([1, 0, None, "a", "z"], dtype=object),
            "x": pd.Series([0.5, "b", None, 2.0, 3.0], dtype=object),
            "day": pd.Series([0.0, 21915.0, None, "a", -1.0], dtype=object),
            "at": [0.0, 1_893_456_000_001.0, None, 1.0, 2.0],
        }
    )
    pyreadstat.write_dta(
        frame,
        path := tmp_path / "in.dta",
        version=13,
        column_labels={"y": "Smokes"},
        variable_value_labels={"y": {0: "no", 1: "yes", "a": "refused"}},
        missing_user_values={"y": ["a", "z"], "x": ["b"], "day": ["a"]},
        variable_format={"x": "%9.2fc", "day": "%tdDD/NN/CCYY", "at": "%tc"},
    )
    return path


def test_write_stata_preserves_formats_and_extended_missing_values(stata_file, rewrite_source):
    output_path = rewrite_source(stata_file, ".dta")
    assert_readstat_equal(pyreadstat.read_dta, stata_file, output_path, ["missing_user_values"])
    actual = pd.read_stata(
        output_path, convert_missing=True, convert_categoricals=False, convert_dates=False
    )
    assert list(map(str, actual.y)) == ["1", "0", ".", ".a", ".z"]
    assert list(map(str, actual.x)) == ["0.5", ".b", ".", "2.0", "3.0"]


def test_write_keeps_stata_integers_with_missing_values_numeric(stata_file, rewrite_source):
    source_table = read_source_table(stata_file, FileFormat())
    assert source_table.value_labels == {"y": {0: "no", 1: "yes"}}
    frame = source_table.join_columns([], np.empty((0, 5)))
    assert frame.y.equals(pd.Series([1, 0, None, None, None], dtype="Int64"))

    table = parquet.read_table(rewrite_source(stata_file, ".parquet"))
    assert table["y"].to_pylist() == [1, 0, None, None, None]
    assert table["day"].to_pylist()[:3] == [date(1960, 1, 1), date(2020, 1, 1), None]
    assert table["at"][1].as_py() == datetime(2020, 1, 1, 0, 0, 0, 1000)
    assert [1, "yes"] in json.loads(table.field("y").metadata[b"value_labels"])
    assert rewrite_source.losses == [
        "Special missing values, such as .a, were written as nulls in: 'y', 'x', 'day'."
    ]

    rows = read_csv_rows(rewrite_source(stata_file, ".csv"))
    assert [row[0] for row in rows] == ["y", "1", "0", "", ".a", ".z"]
    assert rows[2][:4] == ["0", ".b", "2020-01-01", "2020-01-01 00:00:00.001000"]

    actual, metadata = pyreadstat.read_sav(output_path := rewrite_source(stata_file, ".sav"))
    assert actual.y.fillna(-1).tolist() == [1, 0, -1, -1, -1]
    assert actual.day[1] == date(2020, 1, 1)
    assert pyreadstat.read_sav(output_path, **RAW_READ_OPTIONS)[0].y[3:].tolist() == [101, 126]
    assert metadata.variable_value_labels["y"] == {0: "no", 1: "yes", 101: ".a refused", 126: ".z"}
    assert metadata.column_names_to_labels["y"] == "Smokes"


@pytest.mark.parametrize("seed", SEEDS)
def test_write_spss_preserves_dictionary(tmp_path, rewrite_source, seed):
    generator = np.random.default_rng(seed)
    row_count = 20
    frame = pd.DataFrame(
        {
            "q": np.array(
                insert_missing(generator, generator.choice([1, 2, 8, 9], row_count)), float
            ),
            "Q1.1": generator.normal(size=row_count) * 100,
            "born": generator.integers(0, 200_000, row_count) * 86_400.0,
            "spent": generator.uniform(0, 200_000, row_count),
            "code": ["x" + " " * 19, *generator.choice(["a", "dk", ""], row_count - 1)],
            "größe": draw_texts(generator, row_count, 300),
        }
    )
    pyreadstat.write_sav(
        frame,
        source := tmp_path / ["in.sav", "in.zsav"][seed % 2],
        compress=bool(seed % 2),
        file_label="Wellé 2",
        note=["one", "two"],
        column_labels={"q": "é" * 100},
        variable_value_labels={"q": {1: "y", 2: "n", 8: "dk", 9: "ref"}, "code": {"dk": "unsure"}},
        missing_ranges={"q": [8, 9], "Q1.1": [{"lo": -99, "hi": -1}, 999], "code": ["dk"]},
        variable_format={"q": "F1.0", "Q1.1": "DOLLAR9.2", "born": "EDATE10", "spent": "TIME11.2"},
        variable_measure={"q": "ordinal"},
        variable_display_width={"q": 3},
    )
    attributes = ["missing_ranges", "variable_measure", "variable_display_width"]
    assert_readstat_equal(pyreadstat.read_sav, source, rewrite_source(source, ".sav"), attributes)
    assert rewrite_source.losses == []


def test_write_keeps_user_missing_codes_missing_in_stata_and_pandas(tmp_path, rewrite_source):
    pyreadstat.write_sav(
        pd.DataFrame(
            {"q": [1.0, 2, 8, 9], "born": [date(1950, 2, 3)] * 4, "at": [time(9, 30)] * 4}
        ),
        source := tmp_path / "in.sav",
        column_labels={"q": "Q" * 81},
        variable_value_labels={"q": {1: "yes", 1.5: "half", 8: "unsure"}},
        missing_ranges={"q": [8, 9]},
    )
    actual, metadata = pyreadstat.read_dta(rewrite_source(source, ".dta"), user_missing=True)
    assert actual.q.tolist() == [1, 2, "a", "b"]
    assert metadata.variable_value_labels == {"q": {1: "yes", "a": "8 unsure", "b": "9"}}
    assert (actual.born[0], actual["at"][0]) == (date(1950, 2, 3), time(9, 30))
    assert [loss.split()[0] for loss in rewrite_source.losses] == [
        "User-missing",
        "Stata",
        "Variable",
    ]
    frame = read_source_table(source, FileFormat()).join_columns(["w"], make_weights(4))
    assert frame.q.isna().tolist() == [False, False, True, True]


def test_write_preserves_sas_labels_and_dates(tmp_path, rewrite_source):
    frame = pd.DataFrame({"day": [date(2020, 2, 29), None], "s": ["007", ""]})
    pyreadstat.write_xport(frame, source := tmp_path / "in.xpt", column_labels={"s": "Code"})
    for suffix, read_file in {".dta": pyreadstat.read_dta, ".sav": pyreadstat.read_sav}.items():
        actual, metadata = read_file(rewrite_source(source, suffix))
        assert (actual.day[0], actual.s[0], metadata.column_labels[1]) == (
            frame.day[0],
            "007",
            "Code",
        )


def test_write_stata_preserves_notes(tmp_path, rewrite_source):
    pyreadstat.write_sav(pd.DataFrame({"x": [1]}), source := tmp_path / "in.sav", note=["a", "é"])
    second_output_path = tmp_path / "twice.dta"
    write_source_table(
        read_source_table(rewrite_source(source, ".dta"), FileFormat()),
        ["v"],
        make_weights(1),
        second_output_path,
        OWNER_ONLY,
    )
    assert pyreadstat.read_dta(second_output_path)[1].notes == ["a", "é"]


def test_write_csv_preserves_number_like_codes(write_text_file, rewrite_source):
    source = write_text_file('picks,dx,code\n"1,2",250.10,12E3\n3,250.1,007\n"2,10", 1 ,NA\n')
    lines = rewrite_source(source, ".csv").read_text().splitlines()
    assert [line.rpartition(",")[0] for line in lines] == source.read_text().splitlines()


def test_write_csv_preserves_unnamed_and_duplicate_columns(write_text_file, rewrite_source):
    source = write_text_file('"","x","x","s"\n"1",1,NA,"NA"\n"2",2,3,NA\n')
    lines = rewrite_source(source, ".csv").read_text().splitlines()
    assert [line.rpartition(",")[0] for line in lines] == [
        '"","x","x","s"',
        '1,1,NA,"NA"',
        "2,2,3,NA",
    ]
    with pytest.raises(InputError, match="both a column 'x' and a column 'x'"):
        rewrite_source(source, ".parquet")


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1", "", "-3"], [1, None, -3]),
        (["1.0", "NA", "2.0"], [1, None, 2]),
        (["0.1", "1e-05", "0.30000000000000004"], [0.1, 1e-5, 0.1 + 0.2]),
        (["12.50", "3.10", "7.00"], [12.5, 3.1, 7]),
        *[
            ([first, "401.9", "3"], None)
            for first in ["250.10", "12E3", "007", "+1", "2,10", "3.0", "TRUE", ".a", "1e+999"]
        ],
        (["9007199254740993", "1", "2"], None),
        (["0.12345678901234567891", "1", "2"], None),
        (["NA", ".", "2"], None),
    ],
)
def test_write_parquet_converts_text_to_numbers_only_if_lossless(
    write_text_file, rewrite_source, cells, expected
):
    source = write_text_file("id,x\n" + "".join(f'1,"{cell}"\n' for cell in cells))
    actual = parquet.read_table(rewrite_source(source, ".parquet"))["x"].to_pylist()
    assert actual == (expected or cells)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "cp1252", "utf-16"])
def test_write_csv_preserves_decimal_comma_and_encoding(write_text_file, rewrite_source, encoding):
    source = write_text_file("größe;d\né;1,5\nb;2,25\n", encoding=encoding)
    options = {} if encoding == "utf-8-sig" else {"encoding": encoding}
    output_path = rewrite_source(source, ".csv", **options)
    expected = "größe;d;w\né;1,5;0,3333333333333333\nb;2,25;0,6666666666666666\n"
    assert output_path.read_bytes() == expected.encode(encoding)
    assert read_frame(output_path, FileFormat(**options)).w.tolist() == [1 / 3, 2 / 3]
    assert pd.read_parquet(rewrite_source(source, ".parquet", **options)).d.tolist() == [1.5, 2.25]


def test_write_preserves_excel_dates_and_text(tmp_path, rewrite_source):
    workbook = openpyxl.Workbook()
    for row in [["day", "zip", "said", "n"], [date(2020, 1, 2), "007", "-no", -1.5]]:
        workbook.active.append(row)
    workbook.save(source := tmp_path / "in.xlsx")
    actual = parquet.read_table(rewrite_source(source, ".parquet")).to_pylist()[0]
    assert list(actual.values()) == [date(2020, 1, 2), "007", "-no", -1.5, 1 / 3]
    assert read_csv_rows(rewrite_source(source, ".csv"))[1][:4] == [
        "2020-01-02",
        "007",
        "'-no",
        "-1.5",
    ]
    assert rewrite_source.losses == ["Formula-like text was escaped with an apostrophe in: 'said'."]


def make_mixed_type_frame():
    columns = {
        "n": pd.array([1, None], "Int8"),
        "c": pd.Categorical(["b", "a"], ["b", "a"], ordered=True),
        "at": pd.to_datetime(["2020-06-01 02:00", None]).tz_localize("Europe/Paris"),
        "span": [timedelta(hours=25, seconds=1.5), timedelta(minutes=-1)],
        "id64": [2**62 + 1, 1],
        "mixed": [date(2020, 1, 1), datetime(2020, 1, 1, 9, tzinfo=UTC)],
        "month": pd.period_range("2020-01", periods=2, freq="M"),
        "band": pd.cut([1, 2], [0, 1, 2]),
        "rare": pd.arrays.SparseArray([0.0, np.inf]),
        "z": [1j, 2j],
        "empty": [{}, {}],
    }
    return pd.DataFrame(columns, pd.Index([7, 7], name="key"))


def test_write_preserves_dataframe_types_and_index(rewrite_source):
    frame = make_mixed_type_frame()
    assert_frame_equal(
        read_source_table(frame, FileFormat()).join_columns(["w"], make_weights(2)).iloc[:, :-1],
        frame,
    )
    preserved_columns = ["key", "n", "c", "at", "span", "id64", "month"]
    assert_frame_equal(
        pd.read_parquet(rewrite_source(frame, ".parquet"))[preserved_columns],
        frame.reset_index()[preserved_columns],
    )
    assert read_csv_rows(rewrite_source(frame, ".csv"))[1][:10] == [
        *["7", "1", "b", "2020-06-01 02:00:00+0200", "25:00:01.5", str(2**62 + 1)],
        *["2020-01-01", "2020-01", "(0, 1]", "0"],
    ]
    for suffix, read_file in {".dta": pyreadstat.read_dta, ".sav": pyreadstat.read_sav}.items():
        actual = read_file(rewrite_source(frame.drop(columns="span"), suffix))[0]
        assert (actual["at"][0], actual.id64[0]) == (datetime(2020, 6, 1), str(2**62 + 1))
        assert actual.mixed[1] == "2020-01-01 09:00:00+00:00"
        assert (
            "Timestamps were converted to UTC, without a time zone, in: 'at'."
            in rewrite_source.losses
        )


def test_write_stata_stores_long_text_as_strl(write_text_file, rewrite_source):
    source = write_text_file(f"id,said\n1,{'x' * 2100}\n2,\n3,short\n")
    assert pd.read_stata(rewrite_source(source, ".dta")).said.tolist() == ["x" * 2100, "", "short"]


def test_write_stata_widens_integers_at_type_limits(rewrite_source):
    limits = {"int8": [-128, 101], "int16": [-32768, 32741], "int32": [-(2**31), 2**31 - 27]}
    frame = pd.DataFrame(
        {
            f"{dtype}_{index}": np.array([bounds[index]], dtype)
            for dtype, bounds in limits.items()
            for index in (0, 1)
        }
    )
    assert (
        pd.read_stata(rewrite_source(frame, ".dta")).iloc[0, :-1].tolist() == frame.iloc[0].tolist()
    )


@pytest.mark.parametrize(
    ("suffix", "columns", "message"),
    [
        (".dta", {"Q1.1": 1, "ok": 1, "2nd": 1}, r"'Q1\.1' \(Stata allows.*'2nd'"),
        (".dta", {"x" * 33: 1}, "over 32 characters"),
        (".dta", {"using": 1, "str12": 1}, "'using' .*reserved word.*'str12'"),
        (".dta", {"s": "a\0b"}, "zero byte, as in row 1 of column 's'"),
        (".sav", {"age": 1, "AGE": 1}, "'age' and a column 'AGE'"),
        (".sav", {"W": 1}, "'W' and a column 'w'"),
        (".sav", {"by": 1, "_merge": 1, "a b": 1}, "'by' .*'_merge' .*'a b'"),
        (".sav", {"é" * 33: 1}, "over 64 bytes"),
        (".sav", {"s": "é" * 16_384}, "32,767 bytes, as in row 1 of column 's'"),
    ],
)
def test_check_format_limits_names_unsupported_column(tmp_path, suffix, columns, message):
    table = read_source_table(pd.DataFrame(columns, [0]), FileFormat())
    with pytest.raises(InputError, match=f"out{suffix}: .*{message}"):
        check_format_limits(table, ["w"], tmp_path / f"out{suffix}")
    check_format_limits(table, ["w"], tmp_path / "out.parquet")
    assert not list(tmp_path.iterdir())


def test_check_format_limits_rejects_too_many_stata_variables(tmp_path):
    table = read_source_table(pd.DataFrame({"x": [1]}), FileFormat())
    with pytest.raises(InputError, match="32,768 variables"):
        check_format_limits(table, [f"w{number}" for number in range(32_767)], tmp_path / "out.dta")


@pytest.mark.parametrize("suffix", OUTPUT_SUFFIXES)
def test_write_source_table_writes_exact_weights_without_copying(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(common, "CHUNK_BYTES", 2**17)
    values = np.random.default_rng(1).lognormal(0, 20, (30, 10_000))
    names = [f"w{number}" for number in range(30)]
    table = read_source_table(pd.DataFrame({"id": range(10_000)}), FileFormat())
    write_source_table(table, ["w"], values[:1], tmp_path / f"imports{suffix}", OWNER_ONLY)
    tracemalloc.start()
    frame = table.join_columns(names, values)
    write_source_table(table, names, values, path := tmp_path / f"out{suffix}", OWNER_ONLY)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < values.nbytes / 2
    assert np.shares_memory(frame.w0.to_numpy(), values)
    read_file = {".dta": pd.read_stata, ".sav": pd.read_spss, ".parquet": pd.read_parquet}.get(
        suffix
    )
    actual = read_file(path) if read_file else arrow_csv.read_csv(path).to_pandas()
    assert (values == actual[names].to_numpy().T).all()
