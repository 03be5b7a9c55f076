"""The part of the benchmark that embeds texts."""

import base64
import json
import multiprocessing
import random
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache, partial
from http.client import HTTPConnection
from pathlib import Path
from statistics import median
from typing import Any

import numpy
from engines import BINARY, OURS, THREADS, serve, tokenizer
from measure import PROMPTS, SETTLE_SECONDS, peak_mib, table, target

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
STORIES = Path(__file__).parent.parent / "tests/fixtures/stories.txt"
ONNX, TORCH = "ONNX Runtime FP32", "sentence-transformers"
ROUNDS = 5

# The seconds that each call took, and the last call's vectors.
Timed = tuple[list[float], Any]


def mixed_texts(count: int) -> list[str]:
    """Passages of 3 to 180 words, short ones the likelier."""
    words, draw = STORIES.read_text().split(), random.Random(1)
    spans = [(draw.randrange(len(words) - 180), int(3 * 60 ** draw.random())) for _ in range(count)]
    return [" ".join(words[start : start + length]) for start, length in spans]


def ours(connection: HTTPConnection, texts: list[str]) -> Any:
    body = json.dumps({"input": texts, "encoding_format": "base64"}).encode()
    connection.request("POST", "/v1/embeddings", body)
    data = json.loads(connection.getresponse().read())["data"]
    packed = b"".join(base64.b64decode(entry["embedding"]) for entry in data)
    return numpy.frombuffer(packed, "<f4").reshape(len(texts), -1)


@cache
def onnx_session() -> Any:
    import onnxruntime
    from huggingface_hub import hf_hub_download

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    tokenizer(MODEL).no_padding()
    tokenizer(MODEL).no_truncation()
    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    return onnxruntime.InferenceSession(path, options)


def onnx(batch: int, texts: list[str]) -> Any:
    session = onnx_session()
    lists = [tokenizer(MODEL).encode(text).ids for text in texts]
    order = sorted(range(len(texts)), key=lambda at: len(lists[at]))
    vectors = numpy.zeros((len(texts), 384), "f4")
    for first in range(0, len(texts), batch):
        rows = order[first : first + batch]
        ids = numpy.array(
            [lists[at] + [0] * (len(lists[rows[-1]]) - len(lists[at])) for at in rows]
        )
        mask = (ids != 0).astype(ids.dtype)
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
        sums = (mask[:, None].astype("f4") @ session.run(None, inputs)[0])[:, 0]
        vectors[rows] = sums / numpy.linalg.norm(sums, axis=1, keepdims=True)
    return vectors


@cache
def sentence_transformer() -> Any:
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(THREADS)
    return SentenceTransformer(MODEL)


def torch_encode(batch: int, texts: list[str]) -> Any:
    return sentence_transformer().encode(texts, batch_size=batch)


def timed(embed: Callable[[list[str]], Any], calls: list[list[str]]) -> Timed:
    seconds = []
    for texts in calls:
        start = time.perf_counter()
        vectors = embed(texts)
        seconds.append(time.perf_counter() - start)
    return seconds, vectors


def job_mib(lines: int) -> float:
    with tempfile.NamedTemporaryFile("w") as file:
        file.writelines(f"Note {number}\n" for number in range(lines))
        file.flush()
        command = [BINARY, "--embed", "--device", "cpu", "--model", MODEL, "--input", file.name]
        return peak_mib(command)


def embedding() -> None:
    """all-MiniLM-L6-v2 on 256 texts of mixed lengths, and on single short queries: medians of 5
    rounds. We are called over HTTP. The peers are called as libraries, with batches sorted by
    length, and each gets the better of two batch sizes."""
    texts, queries = mixed_texts(256), [[prompt] for prompt in PROMPTS * 4]
    with ExitStack() as stack:
        server = stack.enter_context(serve(BINARY, "--device", "cpu", "--model", MODEL))
        runs: dict[tuple[str, int], Callable[[list[list[str]]], Timed]] = {}
        runs[OURS, 0] = lambda calls: timed(partial(ours, server.connect()), calls)
        for name, embed, sizes in [(ONNX, onnx, (4, 16)), (TORCH, torch_encode, (16, 32))]:
            worker = stack.enter_context(
                ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            )
            for size in sizes:
                runs[name, size] = partial(in_process, worker, partial(embed, size))
        speeds: dict[tuple[str, int], list[float]] = {key: [] for key in runs}
        waits: dict[str, list[float]] = {name: [] for name, _ in runs}
        expected = runs[OURS, 0]([texts])[1]
        for _ in range(ROUNDS):
            for key, run in runs.items():
                time.sleep(SETTLE_SECONDS)
                waits[key[0]] += run(queries)[0]
                [seconds], vectors = run([texts])
                if abs(vectors - expected).max() > 1e-4:
                    raise RuntimeError(f"{key[0]} gives other vectors")
                speeds[key].append(len(texts) / seconds)
    best = {name: max(median(s) for key, s in speeds.items() if key[0] == name) for name in waits}
    wait = {name: median(each) * 1e3 for name, each in waits.items()}
    rows = [
        [name, f"{best[name]:.1f}", f"{best[OURS] / best[name]:.2f}", f"{wait[name]:.2f}"]
        for name in best
    ]
    table(["Engine", "Texts/s", "Ours ÷ this", "One query, ms"], rows)
    target(f"times {ONNX}", best[OURS] / best[ONNX], least=1.2)
    target(f"times {TORCH}", best[OURS] / best[TORCH], least=1.5)
    target(f"a query's time over that of {ONNX}", wait[OURS] / wait[ONNX], most=1)
    few, many = job_mib(2_000), job_mib(40_000)
    target(f"peak memory for 40,000 lines over the {few:.0f} MiB for 2,000", many / few, most=1.05)


def in_process(
    worker: ProcessPoolExecutor, embed: Callable[[list[str]], Any], calls: list[list[str]]
) -> Timed:
    return worker.submit(timed, embed, calls).result()
