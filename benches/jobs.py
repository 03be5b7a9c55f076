"""The parts of the benchmark that run a file of rows."""

import csv
import signal
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import engines
from engines import BINARY, OURS, tokenizer
from measure import PROMPTS, compare, peak_mib, table, target
from models import SMOLLM2
from single import run_process

FIXTURES = Path(__file__).parent.parent / "tests/fixtures"
ROWS, TOKENS, SLOTS = 1000, 8, 16
WITHOUT, PEER = f"{OURS}, no system message", "llama.cpp F16"


def ours(rows: list[str], *flags: str) -> float:
    """The seconds that the whole process takes."""
    with tempfile.TemporaryDirectory() as folder:
        with open(f"{folder}/in.csv", "w", newline="") as file:
            csv.writer(file).writerows([["prompt"], *([row] for row in rows)])
        command = [BINARY, "--device", "cpu", "--model", SMOLLM2, "--chat", *flags]
        command += ["--input", f"{folder}/in.csv", "--output", f"{folder}/out.csv"]
        return run_process([*command, "--max-tokens", str(TOKENS)])[0]


def theirs(rows: list[str], system: str) -> float:
    """The seconds that a loaded server takes."""
    flags = ["--parallel", str(SLOTS), "--ctx-size", str(512 * SLOTS)]
    with engines.llama_server(SMOLLM2, "f16", *flags) as server, ThreadPoolExecutor(SLOTS) as pool:

        def ask(row: str) -> None:
            turns = [("system", system), ("user", row)]
            prompt = "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in turns)
            body = {"prompt": f"{prompt}<|im_start|>assistant\n", "n_predict": TOKENS, "top_k": 1}
            server.post("/completion", body | {"cache_prompt": True})

        start = time.perf_counter()
        list(pool.map(ask, rows))
        return time.perf_counter() - start


def jobs() -> None:
    """SmolLM2-135M-Instruct answers 1,000 short rows with 8 Tokens each, under one system message
    of 300 Tokens. Our time includes loading. llama.cpp has 16 slots and its prompt cache."""
    rows = [f"{number}. {PROMPTS[number % len(PROMPTS)]}" for number in range(ROWS)]
    ids = tokenizer(SMOLLM2).encode((FIXTURES / "stories.txt").read_text()).ids
    system = tokenizer(SMOLLM2).decode(ids[:300])
    seconds = {OURS: ours(rows, "--system", system), WITHOUT: ours(rows)}
    seconds[PEER] = theirs(rows, system)
    compare("Rows/s", {name: ROWS / taken for name, taken in seconds.items()})
    target("time with the message over without", seconds[OURS] / seconds[WITHOUT], most=1.5)
    target(f"times {PEER}", seconds[PEER] / seconds[OURS], least=2)


def job_memory() -> None:
    """Peak memory of a job from a table to a table, on a tiny Model with a KV pool of 16 MiB. The
    million rows are killed halfway, and resumed."""
    peaks = {}
    for rows in (20_000, 1_000_000):
        with tempfile.TemporaryDirectory() as folder:
            source, output = Path(folder, "in.csv"), Path(folder, "out.csv")
            source.write_text("prompt\n" + "".join(f"{n} the cat sat\n" for n in range(rows)))
            command = [BINARY, "--model", str(FIXTURES / "tiny/plain"), "--kv-cache-mb", "16"]
            command += ["--max-tokens", "1", "--input", str(source), "--output", str(output)]
            with subprocess.Popen(command) as first:
                half = source.stat().st_size // 2
                while first.poll() is None and (
                    not output.exists() or output.stat().st_size < half
                ):
                    time.sleep(0.01)
                first.send_signal(signal.SIGKILL)
            peaks[rows] = peak_mib(command)
            with output.open(newline="", encoding="utf-8") as file:
                numbers = [int(row["prompt"].split()[0]) for row in csv.DictReader(file)]
            if numbers != list(range(rows)):
                raise RuntimeError("the rows are not each there once, in order")
    table(["Rows", "Peak MiB"], [[f"{rows:,}", f"{peak:.0f}"] for rows, peak in peaks.items()])
    target("MiB more for a million rows", peaks[1_000_000] - peaks[20_000], most=16)


def typed_memory() -> None:
    """Peak memory of a job from .xlsx to .xlsx and from Parquet to Parquet, on a tiny Model with a
    KV pool of 16 MiB. Each row has an id, a short Prompt and 200 bytes of its own text."""
    import pyarrow.parquet
    import xlsxwriter

    peaks = {}
    for rows in (10_000, 100_000):
        columns: dict[str, list[int] | list[str]] = {
            "id": list(range(rows)),
            "prompt": ["the cat sat"] * rows,
            "note": [f"{n:09} " * 20 for n in range(rows)],
        }
        with tempfile.TemporaryDirectory() as folder:
            pyarrow.parquet.write_table(pyarrow.table(columns), Path(folder, "in.parquet"))
            with xlsxwriter.Workbook(Path(folder, "in.xlsx")) as workbook:
                sheet = workbook.add_worksheet()
                for at, (name, cells) in enumerate(columns.items()):
                    sheet.write_column(0, at, [name, *cells])
            for kind in ("xlsx", "parquet"):
                command = [BINARY, "--model", str(FIXTURES / "tiny/plain"), "--kv-cache-mb", "16"]
                command += ["--max-tokens", "1", "--input", f"{folder}/in.{kind}"]
                peaks[kind, rows] = peak_mib([*command, "--output", f"{folder}/out.{kind}"])
    table(
        ["Format", "Rows", "Peak MiB"],
        [[kind, f"{rows:,}", f"{peak:.0f}"] for (kind, rows), peak in peaks.items()],
    )
    target("MiB at most", max(peaks.values()), most=128)
