import bz2
import gzip
import lzma
from compression import zstd

import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from lowdim._core.memory import limit_memory
from lowdim.io import ColumnSelection, CsvOptions, MatrixSelection, read_table

X = np.random.default_rng(0).normal(size=(12, 3)).round(4)
NAMES = ["Zoë", "Café €", "Müller"] * 4
HEADER = "name,a,b,c"
ROWS = [",".join([name, *map(str, row)]) for name, row in zip(NAMES, X.tolist(), strict=True)]
STANDARD_CSV = "\n".join([HEADER, *ROWS]) + "\n"
GERMAN_CSV = STANDARD_CSV.replace(",", ";").replace(".", ",")


@pytest.fixture
def read_csv(tmp_path):
    def read_csv(
        content,
        name="data.csv",
        selection=None,
        matrix_selection=None,
        allow_missing=False,
        **options,
    ):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(
            path, selection, CsvOptions(**options), matrix_selection, allow_missing=allow_missing
        )

    return read_csv


def join_lines(*rows):
    return "\n".join(rows) + "\n"


def insert_row(row, index=5):
    return join_lines(HEADER, *ROWS[:index], row, *ROWS[index:])


def format_row(label, values):
    return ",".join([label, *(f"{value:.4f}" for value in values)])


EQUIVALENT_FILES = {
    "standard": STANDARD_CSV,
    "decimal commas": GERMAN_CSV,
    "german excel": GERMAN_CSV.replace("\n", "\r\n").encode("cp1252"),
    "tabs": STANDARD_CSV.replace(",", "\t"),
    "bom": STANDARD_CSV.encode("utf-8-sig"),
    "utf-16": STANDARD_CSV.encode("utf-16"),
    "cr": STANDARD_CSV.replace("\n", "\r"),
    "no last newline": STANDARD_CSV[:-1],
    "blank rows": join_lines(
        "", HEADER, ",,,", *ROWS[:4], "", ",,", " ", ",,,", *ROWS[4:], ",,,", ""
    ),
    "title": "Results, final\n\n" + STANDARD_CSV,
    "padded title": "Results;;;\n;;;\n" + GERMAN_CSV,
    "comment": "# run 5, 2, 3, 4, 5\n" + STANDARD_CSV,
    "separator line": "sep=;\n" + GERMAN_CSV,
    "footer": STANDARD_CSV + "\nSource: the lab\n(12 rows),,,\n",
    "total": STANDARD_CSV + "Total,1.5,2.5,3.5\n",
    "statistics": join_lines(
        HEADER,
        *ROWS,
        "",
        format_row("Average", X.mean(axis=0)),
        format_row("Std. dev.", X.std(axis=0, ddof=1)),
        format_row("Max", X.max(axis=0)),
        "n,12,12,12",
    ),
    "total first": join_lines(HEADER, format_row("All", X.sum(axis=0)), *ROWS),
    "subtotals": join_lines(
        HEADER,
        *ROWS[:7],
        format_row("North total", X[:7].sum(axis=0)),
        *ROWS[7:],
        format_row("South total", X[7:].sum(axis=0)),
    ),
    "repeated tabs": STANDARD_CSV.replace(",", "\t").replace("Zoë\t", "Zoë\t\t"),
    "trailing separators": STANDARD_CSV.replace("\n", ",\n"),
    "trailing separators in rows": join_lines(HEADER, *(row + "," for row in ROWS)),
    "trailing separator in header": join_lines(HEADER + ",", *ROWS),
    "spaces": STANDARD_CSV.replace(",", ", "),
    "only spaces": join_lines(
        "name a b c", *('"' + row.replace(",", '" ', 1) for row in ROWS)
    ).replace(",", " "),
    "aligned": join_lines(
        "name   a  b  c", *(' "' + row.replace(",", '" ', 1) + " " for row in ROWS)
    ).replace(",", "   "),
    "minus signs": STANDARD_CSV.replace("-", "\u2212"),
    "quoted decimal commas": '"' + GERMAN_CSV.replace(";", '","').replace("\n", '"\n"')[:-1],
}


@pytest.mark.parametrize("variant", EQUIVALENT_FILES)
def test_dialect_variants_parse_to_the_same_table(read_csv, variant):
    table = read_csv(EQUIVALENT_FILES[variant])
    assert_array_equal(table.features, X)
    assert table.feature_names == ["a", "b", "c"]
    assert table.passthrough_columns.to_pydict() == {"name": NAMES}
    assert not table.features.flags.writeable


@pytest.mark.parametrize("number_format", ["%.18e", "%10.4f"])
def test_savetxt_output_needs_no_options(tmp_path, number_format):
    np.savetxt(tmp_path / "X.txt", X, number_format)
    assert_array_equal(read_table(tmp_path / "X.txt").features, X)


@pytest.mark.parametrize(
    ("name", "compress"),
    [
        ("DATA.CSV", bytes),
        ("DATA", bytes),
        ("data.csv.GZ", gzip.compress),
        ("data.tsv.bz2", bz2.compress),
        ("data.csv.xz", lzma.compress),
        ("data.csv.zst", lambda raw: pa.compress(raw, "zstd", asbytes=True)),
    ],
)
def test_suffixes_and_compression_formats(read_csv, name, compress):
    assert_array_equal(read_csv(compress(STANDARD_CSV.encode()), name).features, X)


@pytest.mark.parametrize("name", ["a.csv.gz", "a.csv.bz2", "a.csv.xz", "a.csv.zst"])
def test_corrupt_archive_error_names_the_file(read_csv, name):
    with pytest.raises(ValueError, match=f"Cannot read .*{name} as text"):
        read_csv(STANDARD_CSV, name)


def test_text_that_starts_with_the_bzip2_magic_number_is_not_decompressed(read_csv):
    assert_array_equal(read_csv("BZh" + STANDARD_CSV).features, X)


@pytest.mark.parametrize("name", ["a.csv.gz", "a.csv.bz2", "a.csv.xz", "a.csv.zst"])
def test_truncated_archive_is_an_error(read_csv, name):
    module = {"gz": gzip, "bz2": bz2, "xz": lzma, "zst": zstd}[name.rpartition(".")[2]]
    with pytest.raises(ValueError, match=f"Cannot read .*{name} as text"):
        read_csv(module.compress(STANDARD_CSV.encode())[:-9], name)


def test_notes_describe_the_inferred_dialect(read_csv):
    notes = " ".join(read_csv(("Results\n" + GERMAN_CSV + "The end\n").encode("utf-16")).notes)
    for expected in ["UTF-16", "semicolons", "header on line 2", "decimal comma", "15 ('The end')"]:
        assert expected in notes


def test_title_and_footer_are_skipped_in_a_short_table(read_csv):
    table = read_csv(
        join_lines("My data, 2024", "a,b,c,d", "1,2,3,1", "4,5,6,1", "3,2,1,0", "Rows: 3")
    )
    assert table.features[:, 0].tolist() == [1, 4, 3]
    assert "ASCII" in table.notes[0]


def test_options_override_inference(read_csv):
    text = join_lines("Run 7", "1 2 3 4", *(f"Я {row.split(',', 1)[1]}" for row in ROWS), "n 12")
    options = {"separator": " ", "header": True, "skip_rows": 1, "skip_footer": 1}
    table = read_csv(text.replace(",", " ").encode("cp1251"), encoding="cp1251", **options)
    assert_array_equal(table.features, X)
    assert table.passthrough_columns.to_pydict() == {"1": ["Я"] * 12}


@pytest.mark.parametrize(
    ("header", "names"),
    [
        (None, ["column2", "column3", "column4"]),
        (",0,1,2", ["0", "1", "2"]),
        ("name,2019,2020,2021", ["2019", "2020", "2021"]),
    ],
)
def test_numeric_and_missing_headers(read_csv, header, names):
    table = read_csv(join_lines(header, *ROWS) if header else join_lines(*ROWS))
    assert_array_equal(table.features, X)
    assert table.feature_names == names


def test_ambiguous_first_row_requires_the_header_option(read_csv):
    text = join_lines("400,100,420", *(row.split(",", 1)[1] for row in ROWS))
    with pytest.raises(ValueError, match=r"line 1.*--header or --no-header"):
        read_csv(text)
    assert_array_equal(read_csv(text, header=True).features, X)
    assert_array_equal(read_csv(text, header=False).features, [[400, 100, 420], *X])


def test_r_header_without_a_field_for_the_row_names(read_csv):
    table = read_csv(join_lines("a,b,c", *(f"{i}{row}" for i, row in enumerate(ROWS))))
    assert_array_equal(table.features, X)
    assert table.feature_names == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (insert_row("x,1,2"), "line 7: .* 3 fields where most rows have 4"),
        (insert_row("x,1,2,3,4"), "line 7: .* 5 fields"),
        (insert_row("x,1,2", index=0), "line 2: .* 3 fields"),
        (insert_row("x,1", index=12), "line 14: .* 2 fields"),
        (join_lines("a,b,c", "1,2,3", "4,5", "6,7,8"), "line 3: .* 2 fields"),
        (join_lines("x,1,2", *ROWS), "line 1: .* 3 fields"),
        (insert_row("x,1,invalid,3"), "line 7: row 6 of column 'b' contains 'invalid'"),
        (insert_row("x,1,inf,3"), "line 7: row 6 of column 'b' contains 'inf'"),
        (insert_row("x,1,,3"), "line 7: row 6 of column 'b' is missing"),
        (
            "Title\n" + insert_row('\n"x\ny",1,2,3\n,,,\nx,1,2,NA'),
            "line 12: row 7 of column 'c' is m",
        ),
        (join_lines("x,1,invalid,3", *ROWS), "line 1: .*--no-header"),
        (join_lines("a,b", "$1.5,1", "$2.5,3"), r"column 'a' contains '\$1.5'"),
        (
            join_lines("a,b,t", *["1,2,x"] * 200, '1,2,"x', *["1,2,x"] * 9),
            "line 202: a quotation mark",
        ),
        (join_lines("a,b", '"1,234",1', '"5,678",2'), "'1,234' could mark decimals or thousands"),
        (join_lines("a;b", "949;2", "4.154;1"), "'4.154' could mark decimals or thousands"),
        (join_lines("a\tb", "949\t2", "4.154\t1"), "'4.154' could mark decimals or thousands"),
        (join_lines("a;b", "949;2", "4,154;1"), "'4,154' could mark decimals or thousands"),
        (insert_row('"x,1,2,3\ny,4,5,6\nz",7,8,9'), "line 7: a quotation mark merges"),
        (insert_row("Mean,7,8,9", index=12), "line 14: row 13 may be a total.*--skip-footer 0"),
        (insert_row("Total,0.1,0.2,0.3", index=12), "line 14: row 13 may be a total"),
        (join_lines("a,b", "1.5,2", "2.5,1", ","), "ends with 1 empty row. Pass --skip-footer 1"),
        (insert_row(format_row("", X.sum(axis=0)), index=12), "line 14: row 13 may be a total"),
        (
            insert_row(format_row("Mean", X.mean(axis=0)) + "\nCV,1,2,3", index=12),
            "row 14 may be a",
        ),
        (join_lines("a,b", "1.5,2", ",", "2.5,1"), "line 3: row 2 of column 'a' is missing"),
        (GERMAN_CSV + "x;1.5;2;3\n", "contains '1.5', but --decimal is ','"),
        (join_lines("a,b", "x,y", "z,w"), "no column of numbers"),
        (HEADER, "no rows"),
        ("", "no rows"),
        (bytes(range(256)) * 4, "not a text file"),
    ],
    ids=lambda value: ascii(value[-24:]),
)
def test_error_names_the_cause_and_location(read_csv, text, message):
    with pytest.raises(ValueError, match=message):
        read_csv(text)


@pytest.mark.parametrize(
    ("text", "decimal", "expected_row"),
    [
        ('a,b\n"1,234",1\n"5,678",2\n', ".", [1234, 1]),
        ('a,b\n"1,234",1\n"5,678",2\n', ",", [1.234, 1]),
        ('a,b\n"1,234",0.5\n"5,678",2\n', None, [1234, 0.5]),
        ("a;b\n1.234,5;1.000\n2,5;2\n", None, [1234.5, 1000]),
    ],
)
def test_thousands_separators(read_csv, text, decimal, expected_row):
    assert read_csv(text, decimal=decimal).features[0].tolist() == expected_row


@pytest.mark.parametrize("last_line", ["0.25,1,München", "0,25;1;München"])
@pytest.mark.parametrize("encoding", ["cp1252", "utf-8"])
def test_decimal_mark_and_encoding_are_inferred_from_all_rows(read_csv, last_line, encoding):
    text = join_lines("a,b,t", *["1,2,x", "2,1,x"] * 20_000).replace(",", last_line[-8]) + last_line
    table = read_csv(text.encode(encoding))
    assert table.features[-1].tolist() == [0.25, 1]
    assert table.passthrough_columns["t"][-1].as_py() == "München"


def test_semicolon_in_every_row_is_not_the_separator(read_csv):
    table = read_csv(join_lines(HEADER + ",taxon", *(f"{row},Bacteria;Firmicutes" for row in ROWS)))
    assert_array_equal(table.features, X)


def test_quoted_fields_preserve_separators_and_newlines(read_csv):
    note = 'one; "two"\nthree, four\nfive'
    quoted = '"' + note.replace('"', '""') + '"'
    table = read_csv(join_lines(HEADER + ",note", *(f"{row},{quoted}" for row in ROWS)))
    assert_array_equal(table.features, X)
    assert table.passthrough_columns["note"].to_pylist() == [note] * 12


def encode_labeled_table(encoding, words):
    names = words.split() * 4
    rows = [format_row(name, values) for name, values in zip(names, X, strict=True)]
    return join_lines(HEADER, *rows).encode(encoding), names


@pytest.mark.parametrize(
    ("encoding", "words"),
    [
        ("cp1251", "Москва Казань Самара"),
        ("cp1252", "Größe µm °C"),
        ("cp1252", "München Köln Düsseldorf"),
        ("cp1252", "ÉTATS-UNIS ÉGYPTE ALGÉRIE"),
        ("utf-16-be", "カー サー キャンプ"),
        ("shift_jis", "さんぽ たんぽぽ テンポ"),  # The last byte of ポ is a pipe.
        ("shift_jis", "東京 大阪 さっぽろ"),
        ("gbk", "北京 上海 广州"),
        ("cp949", "서울 부산 대구"),
        ("utf-16-le", "Zoë Café Müller"),
    ],
)
def test_code_pages_are_detected(read_csv, encoding, words):
    content, names = encode_labeled_table(encoding, words)
    assert read_csv(content).passthrough_columns.to_pydict() == {"name": names}


@pytest.mark.parametrize(
    ("encoding", "words"),
    [
        ("cp1250", "Łódź Kraków Gdańsk"),
        ("cp1252", "Málaga España Logroño"),
        ("cp1252", "naïve memory effector"),
        ("cp1252", "Tromsø Oslo Bodø"),
    ],
)
def test_ambiguous_code_page_requires_the_encoding_option(read_csv, encoding, words):
    content, names = encode_labeled_table(encoding, words)
    with pytest.raises(ValueError, match=f"--encoding {encoding}"):
        read_csv(content)
    assert read_csv(content, encoding=encoding).passthrough_columns.to_pydict() == {"name": names}


@pytest.mark.parametrize("name", ["a\x0bb\x1b", "é\x1b"])
def test_control_character_does_not_make_a_file_binary(read_csv, name):
    rows = [format_row(name if i == 3 else "x", X[i % 12]) for i in range(300)]
    assert read_csv(join_lines(HEADER, *rows)).passthrough_columns["name"][3].as_py() == name


@pytest.mark.parametrize("separator", "\t;|")
@pytest.mark.parametrize("names", [['"Unfinished', "x", 'pipe 6"'], ["x", '"Yes" she said', "y"]])
def test_literal_quotation_marks_are_text(read_csv, separator, names):
    rows = [format_row(name, values) for name, values in zip(names * 4, X, strict=True)]
    table = read_csv(join_lines(HEADER, *rows).replace(",", separator))
    assert_array_equal(table.features, X)
    assert table.passthrough_columns["name"].to_pylist() == names * 4


@pytest.mark.parametrize("row", [0, 5, 11])
@pytest.mark.parametrize("has_id", [False, True])
def test_row_without_values_is_retained(read_csv, row, has_id):
    expected = X.copy()
    expected[row] = np.nan
    rows = [format_row(f"r{i}", values).replace("nan", "") for i, values in enumerate(expected)]
    text = join_lines(*(line if has_id else line.partition(",")[2] for line in [HEADER, *rows]))
    assert_array_equal(read_csv(text, allow_missing=True).features, expected)


def test_blank_lines_and_padding_are_not_imputed(read_csv):
    rows = [format_row(f"r{i}", values) for i, values in enumerate(X)]
    text = join_lines(HEADER, *rows[:4], ",,,", *rows[4:], "Source: the lab,,,")
    assert_array_equal(read_csv(text, allow_missing=True).features, X)
    text = join_lines("a,b", "1.5,2", "", "2.5,1", ",", ",")
    assert read_csv(text).features.tolist() == [[1.5, 2], [2.5, 1]]
    with pytest.raises(ValueError, match="ends with 2 empty rows"):
        read_csv(text, allow_missing=True)
    assert len(read_csv(text, allow_missing=True, skip_footer=0).features) == 4
    assert len(read_csv(join_lines("r99,,,", *rows), allow_missing=True).features) == 13


def test_average_row_of_a_short_table_is_skipped(read_csv):
    text = join_lines(HEADER, *ROWS[:4], format_row("Average", X[:4].mean(axis=0)))
    assert_array_equal(read_csv(text).features, X[:4])


def test_total_of_unrounded_values_is_skipped(read_csv):
    values = np.random.default_rng(0).uniform(0, 9, (200, 3))
    rows = [format_row(f"r{i}", row) for i, row in enumerate(values)]
    table = read_csv(join_lines(HEADER, format_row("Total", values.sum(axis=0)), *rows))
    assert_array_equal(table.features, values.round(4))


def test_last_row_named_total_is_data_if_it_has_a_label(read_csv):
    text = join_lines(
        HEADER + ",sector", *(f"{row},oil" for row in [*ROWS, "Total,0.5,-0.25,0.75"])
    )
    assert read_csv(text).passthrough_columns["name"].to_pylist() == [*NAMES, "Total"]


@pytest.mark.parametrize(("name", "skip_footer"), [("Max", None), ("SD", None), ("Mean", 0)])
def test_row_is_not_dropped_for_its_name_alone(read_csv, name, skip_footer):
    table = read_csv(insert_row(f"{name},0.5,-0.25,0.75", index=12), skip_footer=skip_footer)
    assert table.passthrough_columns["name"].to_pylist() == [*NAMES, name]


@pytest.mark.parametrize(("row", "word_count"), [(0, 30_000), (11, 30_000), (5, 2_000_000)])
def test_long_field_is_read_in_any_row(read_csv, row, word_count):
    notes = ["'tis " * word_count if i == row else "short" for i in range(12)]
    table = read_csv(join_lines(HEADER + ",note", *map(",".join, zip(ROWS, notes, strict=True))))
    assert_array_equal(table.features, X)
    assert table.passthrough_columns["note"].to_pylist() == notes


def test_max_memory_bounds_decompression(read_csv):
    content = gzip.compress(b"1,2,3\n" * 2_000_000, 1)
    with limit_memory("10MB"), pytest.raises(MemoryError, match="needs about 13 MB"):
        read_csv(content, "a.csv.gz")


def test_transpose_swaps_the_header_and_the_row_names(read_csv):
    rows = [format_row(name, values) for name, values in zip("abc", X.T, strict=True)]
    table = read_csv(
        join_lines(",".join(["gene", *NAMES]), *rows),
        matrix_selection=MatrixSelection(transpose=True),
    )
    assert_array_equal(table.features, X)
    assert (table.feature_names, table.passthrough_columns.to_pydict()) == (
        list("abc"),
        {"id": NAMES},
    )
    table = read_csv(
        join_lines(*(row.partition(",")[2] for row in rows)),
        matrix_selection=MatrixSelection(transpose=True),
    )
    assert_array_equal(table.features, X)


def test_wide_file_is_parsed_without_arrow(read_csv, monkeypatch):
    monkeypatch.delattr("pyarrow.csv.read_csv")  # It needs 12 kB for each column.
    expected = np.random.default_rng(0).integers(9, size=(4, 3000))
    text = join_lines(
        ",".join(f"g{j}" for j in range(3000)), *(",".join(map(str, r)) for r in expected)
    )
    assert_array_equal(read_csv(text).features, expected)


def make_csv_with_column(name, fields):
    X = np.random.default_rng(1).normal(size=(len(fields), 2)).tolist()
    return join_lines(f"{name},a,b", *(f"{c},{a},{b}" for c, (a, b) in zip(fields, X, strict=True)))


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("n", range(30)),
        ("", [91, 4, 530, 17]),
        ("n", [i * 7 % 30 for i in range(30)]),
        ("who", [500_000 + i * 7919 % 1000 for i in range(30)]),
        ("agent", ["007", "012", "100"] * 10),
        ("patient_id", ["5", "3", "A9"] * 10),
        ("SampleID", [5, 3, 9] * 10),
        ("label", [0, 1, 1] * 10),
        ("student", [10_000 + i * 7919 % 80_000 for i in range(30)]),
        ("time", range(0, 1800, 60)),
        ("y", [0, 1, 1] * 10),
        ("day", ["01.02.2024", "2024-02-03", "10:30"] * 10),
    ],
)
def test_ids_and_labels_are_passthrough_columns(read_csv, name, fields):
    table = read_csv(make_csv_with_column(name, fields))
    assert table.feature_names == ["a", "b"]
    assert table.passthrough_columns.column(0).to_pylist() == list(map(str, fields))


@pytest.mark.parametrize("name", ["acid", "refractive_index", "ID1", "rooms"])
def test_measurement_is_not_classified_as_an_id(read_csv, name):
    assert read_csv(make_csv_with_column(name, [2, 1, 3] * 10)).feature_names == [name, "a", "b"]


SALARIES = np.random.default_rng(0).choice(np.arange(30_000, 99_000), 30, replace=False)


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("salary", SALARIES),
        ("weight_class", SALARIES / 8),
        ("index", SALARIES / 8),
        ("hours_on_phone", SALARIES % 7),
        ("lines_of_code", SALARIES),
        ("n_labels", SALARIES % 7),
        ("id_count", SALARIES % 7),
        ("time", SALARIES // 10),
    ],
)
def test_values_take_precedence_over_names(read_csv, name, fields):
    assert_array_equal(read_csv(make_csv_with_column(name, fields)).features[:, 0], fields)


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("target", SALARIES / 8),
        ("sales_target", SALARIES),
        ("index", SALARIES % 7),
        ("salary", np.sort(SALARIES)),
        ("balance", SALARIES * 1001),
        ("NO", SALARIES % 7),
        ("species", SALARIES % 400),
    ],
)
def test_ambiguous_column_role_is_an_error(read_csv, name, fields):
    text = make_csv_with_column(name, fields)
    with pytest.raises(ValueError, match=f"cannot infer whether '{name}'.*--include.*--exclude"):
        read_csv(text)
    assert read_csv(text, selection=ColumnSelection(include=[name])).feature_names == [
        name,
        "a",
        "b",
    ]
    assert read_csv(text, selection=ColumnSelection(exclude=[name])).feature_names == ["a", "b"]


@pytest.mark.parametrize(
    ("selection", "expected_names"),
    [
        (ColumnSelection(exclude=["a"]), ["b"]),
        (ColumnSelection(columns=["label,b"]), ["label", "b"]),
        (ColumnSelection(columns=["?"], exclude=["b"]), ["a"]),
        (ColumnSelection(color="a"), ["b"]),
        (ColumnSelection(columns=["*"], color="a"), ["label", "b"]),
        (ColumnSelection(columns=["a", "b"], color="a"), ["a", "b"]),
    ],
)
def test_column_selection_determines_the_features(read_csv, selection, expected_names):
    table = read_csv(make_csv_with_column("label", [0, 1, 1] * 4), selection=selection)
    assert table.feature_names == expected_names
    assert sorted(table.passthrough_columns.column_names + expected_names) == ["a", "b", "label"]


def test_color_is_numeric_only_if_all_its_fields_are(read_csv):
    def read_color(fields):
        return read_csv(
            make_csv_with_column("c", fields * 4), selection=ColumnSelection(color="c")
        ).color[:3]

    assert_array_equal(read_color(["1.5", "", "2"]), [1.5, np.nan, 2])
    assert read_color(["007", "012", "100"]).tolist() == ["007", "012", "100"]
    assert read_color(["1", "2", "X"]).tolist() == ["1", "2", "X"]


def test_unknown_column_error_suggests_a_match(read_csv):
    with pytest.raises(ValueError, match="Did you mean 'name'"):
        read_csv(STANDARD_CSV, selection=ColumnSelection(color="Name"))
