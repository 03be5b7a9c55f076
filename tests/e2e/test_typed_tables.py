"""Jobs over .xlsx and Parquet files, which openpyxl and pyarrow write and read back."""

import csv
import subprocess
import zipfile
from datetime import date, datetime, time, timedelta
from decimal import Decimal

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from conftest import BINARY, FIXTURES, environment
from openpyxl.utils.datetime import CALENDAR_MAC_1904, CALENDAR_WINDOWS_1900

HEADER = ["text", "code", "zip", "day", "at", "paid", "share", "note"]
ROWS = [
    ["Hello", "007", 501, date(2024, 2, 29), datetime(2024, 1, 2, 3, 4, 5), True, 0.125, "=1+1"],
    ["Goodbye", "98765432109876543210", 12345, date(1999, 12, 31), None, False, 2, 7],
]


def job(source, output, *flags):
    command = [BINARY, "--device", "cpu", "--model", FIXTURES / "tiny/qwen3", "--max-tokens", "3"]
    command += ["--input", source, "--prompt-column", "text", "--output", output, *flags]
    return subprocess.run(command, capture_output=True, text=True, env=environment({}), timeout=120)


def answered(source, name, *flags):
    output = source.with_name(name)
    result = job(source, output, *flags)
    assert result.returncode == 0, result.stderr
    return output


def refusal(source, *flags):
    output = source.with_name("refused.xlsx")
    result = job(source, output, *flags)
    assert result.returncode != 0 and "panicked" not in result.stderr, result.stderr
    assert not output.exists()
    return result.stderr


def workbook(folder, above=(), epoch=CALENDAR_WINDOWS_1900, other_sheet=()):
    book = openpyxl.Workbook()
    book.epoch = epoch
    sheet = book.active
    sheet.title = "Tickets"
    for row in [*above, HEADER, *ROWS]:
        sheet.append(row)
    first = len(above) + 2
    sheet[f"C{first}"].number_format = "00000"
    sheet[f"G{first}"].number_format = "0.0%"
    sheet[f"H{first}"].data_type = "s"
    # A cell with only a style is no part of the table.
    sheet["Z99"].number_format = "0.00"
    other = book.create_sheet("Other")
    for row in other_sheet:
        other.append(row)
    book.save(folder / "in.xlsx")
    return folder / "in.xlsx"


def parquet(folder, **options):
    moments = [datetime(2024, 1, 2, 3, 4, 5), None]
    columns = {
        "text": ["Hello", "Goodbye"],
        "code": ["007", "=1+1"],
        "id": [2**63 - 1, 42],
        "price": pa.array([Decimal("-12.50"), None], pa.decimal128(30, 2)),
        "day": [date(2024, 2, 29), None],
        "at": pa.array(moments, pa.timestamp("ns", "Europe/Paris")),
        "time": [time(13, 5), None],
        "wait": [timedelta(seconds=90), None],
        "kind": pa.array(["a", "b"]).dictionary_encode(),
        "tags": [[{"name": "x", "count": 1}], []],
    }
    pq.write_table(pa.table(columns), folder / "in.parquet", **options)
    return folder / "in.parquet"


def columns_of(path):
    sheet = openpyxl.load_workbook(path).active
    assert all(cell.data_type != "f" for row in sheet for cell in row)
    return {name: cells for name, *cells in sheet.iter_cols(values_only=True)}


@pytest.mark.parametrize("epoch", [CALENDAR_WINDOWS_1900, CALENDAR_MAC_1904])
def test_a_workbook_keeps_its_values_and_formats(tmp_path, epoch):
    source = workbook(tmp_path, epoch=epoch)
    output = answered(source, "out.xlsx")
    before, after = columns_of(source), columns_of(output)
    assert list(after) == [*HEADER, "answer", "error"]
    assert all(after[name] == before[name][:2] for name in HEADER)
    sheet = openpyxl.load_workbook(output)["Tickets"]
    assert [sheet[cell].number_format for cell in ("C2", "G2")] == ["00000", "0.0%"]


def test_a_title_above_the_header_is_skipped(tmp_path):
    after = columns_of(answered(workbook(tmp_path, above=[["Tickets of May"], []]), "out.xlsx"))
    assert after["text"] == ["Hello", "Goodbye"]
    assert after["zip"] == [501, 12345]


def test_a_workbook_becomes_csv(tmp_path):
    with answered(workbook(tmp_path), "out.csv").open(encoding="utf-8-sig", newline="") as file:
        first = next(csv.DictReader(file))
    texts = ["Hello", "007", "00501", "2024-02-29", "2024-01-02T03:04:05", "true", "0.125"]
    assert [first[name] for name in HEADER[:-1]] == texts


def test_a_workbook_becomes_parquet(tmp_path):
    after = pq.read_table(answered(workbook(tmp_path), "out.parquet")).to_pydict()
    for name in ("text", "code", "day", "at", "paid", "share"):
        assert after[name] == [row[HEADER.index(name)] for row in ROWS]
    assert after["zip"] == ["00501", "12345"]
    assert after["note"] == ["=1+1", "7"]


def test_parquet_keeps_every_type(tmp_path):
    source = parquet(tmp_path, row_group_size=1)
    before, after = pq.read_table(source), pq.read_table(answered(source, "out.parquet"))
    assert after.column_names == [*before.column_names, "answer", "error"]
    for name in before.column_names:
        assert after[name].type == before[name].type
        assert after[name].to_pylist() == before[name].to_pylist()


def test_parquet_becomes_a_workbook(tmp_path):
    after = columns_of(answered(parquet(tmp_path), "out.xlsx"))
    assert after["code"] == ["007", "=1+1"]
    assert after["id"] == [str(2**63 - 1), 42]
    assert after["price"] == [-12.5, None]
    assert after["day"] == [datetime(2024, 2, 29), None]
    assert after["at"] == [datetime(2024, 1, 2, 3, 4, 5), None]
    assert after["time"] == [time(13, 5), None]
    assert after["tags"] == ['[{"name":"x","count":1}]', "[]"]


def test_csv_cells_stay_text_in_a_workbook(tmp_path):
    source = tmp_path / "in.csv"
    source.write_text("text,code\nHello,007\nGoodbye,=SUM(A1)\n")
    assert columns_of(answered(source, "out.xlsx"))["code"] == ["007", "=SUM(A1)"]


def test_several_sheets_need_a_choice(tmp_path):
    source = workbook(tmp_path, other_sheet=[["text", "id"], ["Good morning", 1]])
    assert '"Tickets", "Other" with --sheet' in refusal(source)
    assert 'no sheet "Third"' in refusal(source, "--sheet", "Third")
    after = columns_of(answered(source, "out.xlsx", "--sheet", "other"))
    assert after["text"] == ["Good morning"]


def test_a_workbook_that_unpacks_past_the_limit_is_refused(tmp_path):
    source = workbook(tmp_path)
    with (
        zipfile.ZipFile(source, "a", zipfile.ZIP_DEFLATED, compresslevel=1) as package,
        package.open("xl/worksheets/sheet3.xml", "w") as part,
    ):
        for _ in range(1024):
            part.write(b"<c/>" * 2**18)
    assert "over the limit of 1024 MiB" in refusal(source)


def test_unreadable_files_are_refused_with_a_remedy(tmp_path):
    assert "snappy" in refusal(parquet(tmp_path, compression="brotli"))
    source = parquet(tmp_path)
    source.write_bytes(source.read_bytes()[:-100])
    assert "export it again" in refusal(source)
    with zipfile.ZipFile(tmp_path / "other.xlsx", "w") as package:
        package.writestr("in.csv", "text\nHello\n")
    assert "unpack it" in refusal(tmp_path / "other.xlsx")
