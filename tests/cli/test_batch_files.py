"""What `llmclient batch` reads and writes: tables, arrays, workbooks, templates and schemas."""

import csv
import datetime
import io
import json
import random
import zipfile
from pathlib import Path

import openpyxl
import pytest

from tests.cli.helpers import ROOT, said
from tests.support.formats import CHAT

RATE = ("--template", "Rate: {review}")
CLEAN = 'id,review\n007,"Late, but fine"\n008,"Said ""no"";\ntwice"\n'
RATED = [("007", "re: Rate: Late, but fine"), ("008", 're: Rate: Said "no";\ntwice')]
SCHEMA = {"type": "object", "properties": {"stars": {"type": "integer"}}, "required": ["stars"]}


@pytest.fixture
def run(cli):
    def call(name, data, *options):
        if data is not None:
            Path(name).write_bytes(data if isinstance(data, bytes) else data.encode())
        result = cli("batch", name, "--concurrency", "1", *options)
        if result.out.startswith("{"):
            result.rows = sorted(map(json.loads, result.out.splitlines()), key=lambda row: row["line"])
            result.pairs = [(row["id"], row["content"]) for row in result.rows]
        return result

    return call


def table(name="out.csv", **dialect):
    with open(name, encoding="utf-8-sig", newline="") as file:
        return sorted(csv.DictReader(file, **dialect), key=lambda row: int(row["line"]))


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for line, row in enumerate(rows, 1):
            for at, value in enumerate(row, 1):
                value, style = value if isinstance(value, tuple) else (value, None)
                cell = sheet.cell(line, at, value)
                cell.number_format = style or cell.number_format
    book.save(data := io.BytesIO())
    return data.getvalue()


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.csv", CLEAN),
        ("a.CSV", "\ufeff" + CLEAN.replace("\n", "\r\n")),
        ("a.csv", 'sep=;\nReview\n;\n ID ;Review;\n007;Late, but fine;\n\n008;"Said ""no"";\ntwice";\n;;\n'),
        ("a.csv", CLEAN.replace(',"', ', "').replace(",r", ", r")),
        ("a.csv", CLEAN.replace("008", "\ufeffid,review\n008")),
        ("a.tsv", 'id\treview\n007\tLate, but fine\n008\t"Said ""no"";\ntwice"'),
        ("a.json", '\ufeff[\n{"id": "007", "Review": "Late, but fine"},\n{"id": "008",\n"review": '
         + json.dumps('Said "no";\ntwice') + "}]"),
        ("a.xlsx", workbook(
            Notes=[["Read me"]],
            Data=[["Title"], [], [None, "Id", "REVIEW"], [None, (7, "000"), "Late, but fine"], [],
                  [None, "008", 'Said "no";\ntwice']],
        )),
    ],
    ids=lambda value: value if len(value) < 8 else "",
)  # fmt: skip
def test_files_as_people_save_them(run, name, data):
    result = run(name, data, *RATE)
    assert (result.status, result.pairs) == (0, RATED)


def test_any_table_reads_back_as_it_was_written(run):
    chance = random.Random(17)
    for separator in ",;\t|":
        cells = ["x" + "".join(chance.choices('a ,;\t|"\né', k=8)) for _ in range(12)]
        csv.writer(text := io.StringIO(), delimiter=separator).writerows(
            [("id", "prompt"), *enumerate(cells)]
        )
        assert run("a.csv", text.getvalue()).pairs == [
            (str(at), f"re: {cell}") for at, cell in enumerate(cells)
        ]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.csv", "id;text\n1;a\n", "columns seem to be 'id', 'text'"),
        ("a.csv", "review,Review\na,b\n", "two columns named 'Review'"),
        ("a.csv", 'id,review\n1,a\n2,"b\n3,c\n', "row 3 of a.csv cannot be read"),
        ("a.csv", "review\na\ncafé\n".encode("cp1252"), "line 3 of a.csv is not UTF-8"),
        ("a.tsv", "review\né\n".encode("utf-16-le"), "--encoding"),
        ("a.json", '[{"review": "a"},\n{"review": "b"', "at item 2"),
        ("a.json", '[\n{"review": "a"}]\n[{"review": "b"}]', "trailing"),
        ("a.json", '```json\n[\n{"review": "a"}\n]\n```', "nothing round it"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.xls", b"\xd0\xcf\x11\xe0", "old Excel file"),
        ("a.xlsx", workbook(A=[["review"]])[:-40], "cannot be read as an Excel workbook"),
        ("a.xlsx", workbook(A=[["review"], ["a"]], B=[["review"], ["b"]]), "choose one with --sheet"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 40 else "",
)
def test_a_file_that_cannot_be_trusted_is_refused(run, server, name, data, message):
    result = run(name, data, *RATE, "-o", "out.jsonl")
    assert (result.status, server.requests) == (1, []) and message in result.err
    assert not Path("out.jsonl").exists()


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.csv", "id,review\n1,Late, but fine\n2,a\n", "has 3 cells and the header has 2"),
        ("a.csv", "review,id\nTotal: 1\na,2\n", "has 1 cells"),
        ("a.csv", "id,review\n1, \n2,a\n", "nothing in 'review'"),
        ("a.json", '[{"review": "x", "review": "y"}, {"review": "a"}]', "there twice"),
        ("a.jsonl", '{"review": "x", "review": "y"}\n{"review": "a"}', "there twice"),
        ("a.jsonl", '{"text": "x"}\n{"review": "a"}', "the row has 'text'"),
        ("a.xlsx", workbook(A=[["review"], ["#N/A"], ["a"]]), "#N/A"),
        ("a.xlsx", workbook(A=[["review"], ["=B1"], ["a"]]), "never worked out"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_a_doubtful_row_fails_alone(run, name, data, message):
    result = run(name, data, *RATE)
    assert [content for _, content in result.pairs] == [None, "re: Rate: a"] and message in result.err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("name", ["a.txt", "a.tsv"])
def test_the_text_files_that_excel_saves(run, name, encoding):
    data = "id\tprompt\r\n007\tcafé, please\r\n".encode(encoding)
    assert run(name, data).pairs == [("007", "re: café, please")]


def test_options_say_how_to_read(run, cli):
    assert (
        run("a.txt", CLEAN.encode("utf-16"), *RATE, "--input-format=csv", "--encoding=utf-16").pairs == RATED
    )
    both = workbook(A=[["prompt"], ["a"]], B=[["prompt"], ["b"]])
    assert run("a.xlsx", both, "--sheet", "b").pairs == [(None, "re: b")]
    assert "it has 'A', 'B'" in run("a.xlsx", both, "--sheet", "c").err
    assert "--input-format csv" in cli("batch", "-", stdin=b"prompt\na\n").err
    piped = cli("batch", "-", "--input-format=csv", "--output-format=tsv", stdin=b"prompt\na\n").out
    assert [row["content"] for row in csv.DictReader(io.StringIO(piped), delimiter="\t")] == ["re: a"]


def test_an_array_and_a_conversation_are_told_apart(run):
    turns = [{"role": "system", "content": "s"}, {"role": "user", "content": "a"}]
    assert run("a.json", json.dumps(turns)).pairs == [(None, "re: a")]
    assert run("a.json", json.dumps([turns, "b"])).pairs == [(None, "re: a"), (None, "re: b")]
    assert run("a.csv", '{"prompt": "a"}').pairs == [(None, "re: a")]
    assert run("a.csv", 'Messages\n"{}"'.format(json.dumps(turns).replace('"', '""'))).pairs == [
        (None, "re: a")
    ]


def test_a_workbooks_cells(run):
    cells = {
        "12": 12.0,
        "0.3": 0.1 + 0.2,
        "4.567": (4.567, "0.0"),
        "15%": (0.15, "0%"),
        "01234-0005": (12340005, "00000\\-0000"),
        "A-1234": (1234, '"A-"000'),
        "2024-01-31": datetime.date(2024, 1, 31),
        "2024-01-31 09:30:00": datetime.datetime(2024, 1, 31, 9, 30),
        "TRUE": True,
    }
    result = run("a.xlsx", workbook(A=[["prompt"], *[[cell] for cell in cells.values()]]))
    assert [content for _, content in result.pairs] == [f"re: {text}" for text in cells]


def test_a_workbook_past_the_limit(run, monkeypatch):
    monkeypatch.setattr("llmclient.cli.batch_tables._MOST_HELD", 100_000)
    Path("a.xlsx").write_bytes(workbook(A=[["prompt"], ["a"]]))
    with zipfile.ZipFile("a.xlsx", "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/more.xml", " " * 100_000)
    assert "save it as CSV" in run("a.xlsx", None).err


def test_a_template_takes_values_as_they_are(run, server):
    row = {"a.b": "{model}", "model": ["é", 1], "system": "Own"}
    result = run("a.jsonl", json.dumps(row), "--template", "{{{a.b}}} {model}")
    assert [turn["content"] for turn in server.requests[0].json["messages"]] == ["Own", '{{model}} ["é", 1]']
    assert result.rows[0]["extra"] == row


@pytest.mark.parametrize("template", ["Rate", "{review", "{}", '{review} as {"stars": 1}'])
def test_a_wrong_template(run, server, template):
    assert "{{ or }}" in run("a.csv", CLEAN, "--template", template).err and not server.requests


def test_a_schema_gives_output(run, server):
    Path("s.json").write_text("\ufeff" + json.dumps(SCHEMA))
    server.script(lambda request: CHAT.answer('{"stars": 4}' if "Late" in said(request) else "No.")(request))
    rows = run("a.csv", CLEAN, *RATE, "--schema", "s.json").rows
    assert [row["output"] for row in rows] == [{"stars": 4}, None]
    assert rows[1]["error"]["type"] == "OutputValidationError"
    run("a.csv", CLEAN, *RATE, "--schema", "s.json", "-o", "out.csv")
    assert [(row["id"], row["output.stars"]) for row in table()] == [("007", "4"), ("008", "")]
    for other in (RATE, ("--template", "Judge: {review}", "--schema", "s.json")):
        assert "has changed since" in run("a.csv", CLEAN, *other, "-o", "out.csv").err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"stars": 4}', "any answer would pass"),
        ('{"name": "a", "schema": {"type": "object"}}', "under 'schema'"),
        ('{"items": {"maxlength": 3}}', "did you mean 'maxLength'"),
        ('{"type": "string", "type": "object"}', "there twice"),
        ('{"type": "text"}', "s.json is not a valid JSON schema"),
        ('{"type": "object",}', "line 1, column"),
        ("[]", "must be an object"),
    ],
)
def test_a_wrong_schema(run, server, text, message):
    Path("s.json").write_text(text)
    assert message in run("a.csv", CLEAN, *RATE, "--schema", "s.json").err and not server.requests


def test_no_cell_is_a_formula(run, server):
    risky = ["=1+1", "+1", "-1+1", "@SUM(A1)", " =1", "\t=1", "\n=1", "\uff1d1"]
    server.script(lambda request: CHAT.answer(said(request))(request))
    rows = [{"id": text, "prompt": text, "=key": text, "cost": -5} for text in risky]
    run("a.json", json.dumps(rows), "-o", "out.csv")
    for _ in range(2):  # A resumed table is not escaped twice.
        assert [(r["id"], r["content"], r["'=key"], r["input.cost"]) for r in table()[:8]] == [
            (*["'" + text] * 3, "-5") for text in risky
        ]
        run("a.json", json.dumps([*rows, {"prompt": "a", "new": 1}]), "-o", "out.csv")
    assert table()[8]["new"] == "1" and len(server.requests) == 9


def test_a_table_resumes_wherever_a_kill_cut_it(run, server):
    data, out = 'prompt\na\n"雪\n""b"""\n', Path("out.csv")
    run("a.csv", data, "-o", "out.csv")
    whole = out.read_bytes()
    start = whole.index(b'\r\n"3"') + 2
    for end in [*range(start, start + 24, 2), *range(len(whole) - 6, len(whole))]:
        out.write_bytes(whole[:end])
        assert run("a.csv", data, "-o", "out.csv").status == 0
        assert out.read_bytes() == whole
    assert [said(request) for request in server.requests].count("a") == 1


def test_a_table_resumes_after_a_spreadsheet_saved_it(run, server):
    run("a.csv", "prompt\na\nfail\nc\n", "-o", "out.csv")
    rows = [{**row, "checked": "yes"} for row in reversed(table())]
    with open("out.csv", "w", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), delimiter=";")
        writer.writeheader()
        writer.writerows(rows)
    assert (run("a.csv", "prompt\na\nb\nc\n", "-o", "out.csv").status, len(server.requests)) == (0, 4)
    kept = [(row["content"], row["checked"]) for row in table(delimiter=";")]
    assert kept == [("re: a", "yes"), ("re: b", ""), ("re: c", "yes")]


@pytest.mark.parametrize("text", ["id,review\n1,a\n", 'line,error,fingerprint\n"1,,\n2,,f0123456789abcdef\n'])
def test_another_table_is_left_alone(run, text):
    Path("out.csv").write_text(text)
    assert "is not a batch's result" in run("a.csv", "prompt\na\n", "-o", "out.csv").err
    assert Path("out.csv").read_text() == text


@pytest.mark.parametrize("name", ["out.jsonl", "out.csv"])
def test_a_result_file_of_the_release_resumes(run, server, name):
    old = (ROOT / "tests/data/released-batch-results.jsonl").read_text("utf-8")
    Path(name).write_text(old, "utf-8")
    rest = '\n\n{"id": "007", "prompt": "é", "size": 1.50, "gap": NaN}\n[{"role": "user", "content": "c"}]\n'
    result = run("in.jsonl", f'"a"\n"mended"{rest}', "-s", "Be brief.", "-o", name)
    assert result.err == "4 of 4 answered (3 by an earlier run)\n"
    assert list(map(said, server.requests)) == ["mended"]
    kept = [line for line in old.splitlines() if json.loads(line)["error"] is None]
    assert Path(name).read_text("utf-8").splitlines()[:-1] == kept


def test_a_dry_run(run, server, monkeypatch):
    monkeypatch.setenv("LLMCLIENT_PRICES", '{"openai": {"input": 1000, "output": 2000}}')
    monkeypatch.setenv("OPENAI_BASE_URL", server.url)
    run("a.jsonl", '"a"', "-o", "out.jsonl")
    before, data = Path("out.jsonl").read_bytes(), "\n".join(['"a"', "7", *[json.dumps("x" * 368)] * 2])
    options = ("--dry-run", "-p", "openai:m", "--max-tokens", "50")
    result = run("a.jsonl", data, *options, "-o", "out.jsonl")
    assert dict(line.split("\t") for line in result.out.splitlines()) == {
        "Rows": "4",
        "Already answered": "1",
        "Not valid": "1",
        "To send": "2",
        "Provider": "openai:m",
        "Input tokens": "about 200",
        "Output tokens": "100 assumed",
        "Cost of the input": "about $0.2000",
        "Cost in all": "about $0.4000",
    }
    assert result.status == 1 and "line 2" in result.err
    assert "all\tabout $0.2000" in run("a.jsonl", data, *options, "-o", "out.jsonl", "--vendor-batch").out
    assert "all\tunknown" in run("a.jsonl", data, "--dry-run", "-o", "new.csv").out
    assert (Path("out.jsonl").read_bytes(), len(server.requests)) == (before, 1)
    assert sorted(path.name for path in Path().iterdir()) == ["a.jsonl", "out.jsonl"]
