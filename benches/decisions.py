"""The part of the benchmark that answers questions about texts."""

import csv
import multiprocessing
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from pathlib import Path
from statistics import median
from typing import Any

import yaml
from engines import BINARY, OURS, THREADS, Server, serve, tokenizer
from measure import SETTLE_SECONDS, table, target
from models import SMOLLM2_360M

FOLDER = Path(__file__).parent
PIPELINE = "transformers' decision pipeline"
ROUNDS, ROWS, STATE_TOKENS = 3, 12, 100
URGENCY = {
    "type": "score",
    "instructions": "How urgent is the ticket?",
    "criteria": ["Can wait", "Needs an answer soon", "Needs an answer now"],
}

Request = dict[str, Any]
# The rows a second, and each row's answers.
Timed = tuple[float, list[Any]]


def requests(count: int) -> list[Request]:
    """Each state starts with another ticket, so that no state is in the prefix cache."""
    questions = yaml.safe_load((FOLDER / "questions.yaml").read_text()) | {"urgency": URGENCY}
    with (FOLDER / "tickets.csv").open(newline="") as file:
        tickets = [row["text"] for row in csv.DictReader(file)]
    codec, firsts = tokenizer(SMOLLM2_360M), range(0, 3 * count, 3)
    states = [codec.encode(" ".join(tickets[first:])).ids[:STATE_TOKENS] for first in firsts]
    return [{"state": codec.decode(ids), "questions": questions} for ids in states]


def ours(server: Server, request: Request) -> Any:
    return server.post("/v1/systemone", request)["answers"]


@cache
def pipeline() -> Any:
    import torch
    import transformers

    torch.set_num_threads(THREADS)
    transformers.logging.set_verbosity_error()
    return transformers.pipeline("decision", SMOLLM2_360M, dtype=torch.float32, device="cpu")


def theirs(request: Request) -> Any:
    return pipeline()(request)


def timed(decide: Callable[[Request], Any], rows: list[Request]) -> Timed:
    start = time.perf_counter()
    answers = [decide(request) for request in rows]
    return len(rows) / (time.perf_counter() - start), answers


def probabilities(rows: list[Any]) -> dict[tuple[int, str, str], float]:
    """Every probability, by its row, question and option."""
    return {
        (at, name, str(option)): value
        for at, answers in enumerate(rows)
        for name, answer in answers.items()
        for option, value in (answer.get("probabilities") or {"yes": answer["noul"]}).items()
    }


def decisions() -> None:
    """SmolLM2-360M-Instruct answers 4 questions about each of 12 states of 100 Tokens, cut from
    model-written tickets, one row at a time: medians of 3 rounds, each with fresh states, after one
    warm-up call. We are called over HTTP. The pipeline is called as a library, in FP32."""
    warm_up, *rows = requests(1 + ROUNDS * ROWS)
    with (
        serve(BINARY, "--device", "cpu", "--model", SMOLLM2_360M) as server,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker,
    ):
        runs: dict[str, Callable[[list[Request]], Timed]] = {
            OURS: partial(timed, partial(ours, server)),
            PIPELINE: lambda some: worker.submit(timed, theirs, some).result(),
        }
        speeds: dict[str, list[float]] = {name: [] for name in runs}
        answers: dict[str, list[Any]] = {name: [] for name in runs}
        for run in runs.values():
            run([warm_up])
        for first in range(0, len(rows), ROWS):
            for name, run in runs.items():
                time.sleep(SETTLE_SECONDS)
                speed, answered = run(rows[first : first + ROWS])
                speeds[name].append(speed)
                answers[name] += answered
    rate = {name: median(each) for name, each in speeds.items()}
    ratios = {name: rate[OURS] / rate[name] for name in rate}
    table(
        ["Engine", "Rows/s", "Ours ÷ this"],
        [[name, f"{rate[name]:.2f}", f"{ratios[name]:.2f}"] for name in rate],
    )
    target(f"times {PIPELINE}", ratios[PIPELINE], least=3)
    found, expected = probabilities(answers[OURS]), probabilities(answers[PIPELINE])
    difference = max(abs(found[key] - expected[key]) for key in expected)
    target("largest difference of a probability, in millionths", 1e6 * difference, most=1000)
