"""The part of the benchmark that embeds texts."""

import base64
import json
import multiprocessing
import random
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from functools import cache, partial
from http.client import HTTPConnection
from pathlib import Path
from statistics import median
from typing import Any

import numpy
from engines import BINARY, OURS, THREADS, serve, tokenizer
from measure import PROMPTS, SETTLE_SECONDS, peak_mib, table, target
from models import MODERNBERT, MPNET, onnx_file

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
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
def onnx_session(model: str) -> Any:
    import onnxruntime
    from huggingface_hub import hf_hub_download

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    tokenizer(model).no_padding()
    tokenizer(model).no_truncation()
    if model == MINILM:
        path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    else:
        path = str(onnx_file(model))
    return onnxruntime.InferenceSession(path, options)


def onnx(model: str, batch: int, texts: list[str]) -> Any:
    session = onnx_session(model)
    lists = [tokenizer(model).encode(text).ids for text in texts]
    order, vectors = sorted(range(len(texts)), key=lambda at: len(lists[at])), []
    for first in range(0, len(texts), batch):
        rows = [lists[at] for at in order[first : first + batch]]
        # MPNet's positions depend on its padding id, which the others ignore.
        ids = numpy.array([row + [1] * (len(rows[-1]) - len(row)) for row in rows])
        mask = numpy.array([[1] * len(row) + [0] * (len(rows[-1]) - len(row)) for row in rows])
        known = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
        inputs = {wanted.name: known[wanted.name] for wanted in session.get_inputs()}
        sums = (mask[:, None].astype("f4") @ session.run(None, inputs)[0])[:, 0]
        sizes = mask.sum(axis=1) if model == MODERNBERT else numpy.linalg.norm(sums, axis=1)
        vectors.append(sums / sizes[:, None])
    return numpy.concatenate(vectors)[numpy.argsort(order)]


@cache
def sentence_transformer(model: str) -> Any:
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(THREADS)
    return SentenceTransformer(model)


def torch_encode(model: str, batch: int, texts: list[str]) -> Any:
    return sentence_transformer(model).encode(texts, batch_size=batch)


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
        command = [BINARY, "--embed", "--device", "cpu", "--model", MINILM, "--input", file.name]
        return peak_mib(command)


def race(model: str, count: int, least: dict[str, float]) -> dict[str, float]:
    """Prints the speeds on `count` texts, with the `least` ratio that is wanted over each peer.
    Returns each engine's milliseconds for one query."""
    texts, queries = mixed_texts(count), [[prompt] for prompt in PROMPTS * (count // 64)]
    with ExitStack() as stack:
        server = stack.enter_context(serve(BINARY, "--device", "cpu", "--model", model))
        runs: dict[tuple[str, int], Callable[[list[list[str]]], Timed]] = {}
        runs[OURS, 0] = lambda calls: timed(partial(ours, server.connect()), calls)
        for name, embed in [(ONNX, onnx), (TORCH, torch_encode)]:
            worker = stack.enter_context(
                ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            )
            for size in (16, 32) if (model, name) == (MINILM, TORCH) else (4, 16):
                runs[name, size] = partial(in_process, worker, partial(embed, model, size))
        speeds: dict[tuple[str, int], list[float]] = {key: [] for key in runs}
        waits: dict[str, list[float]] = {name: [] for name, _ in runs}
        expected = runs[TORCH, 16]([texts])[1]
        difference = abs(runs[OURS, 0]([texts])[1] - expected).max()
        for _ in range(ROUNDS):
            for key, run in runs.items():
                time.sleep(SETTLE_SECONDS)
                waits[key[0]] += run(queries)[0]
                [seconds], vectors = run([texts])
                if abs(vectors - expected).max() > 1e-3:
                    raise RuntimeError(f"{key[0]} gives other vectors")
                speeds[key].append(len(texts) / seconds)
    best = {name: max(median(s) for key, s in speeds.items() if key[0] == name) for name in waits}
    wait = {name: median(each) * 1e3 for name, each in waits.items()}
    rows = [
        [name, f"{best[name]:.1f}", f"{best[OURS] / best[name]:.2f}", f"{wait[name]:.2f}"]
        for name in best
    ]
    table([Path(model).name, "Texts/s", "Ours ÷ this", "One query, ms"], rows)
    for name, ratio in least.items():
        target(f"times {name}", best[OURS] / best[name], least=ratio)
    target(f"largest difference from {TORCH}, in millionths", 1e6 * difference, most=100)
    return wait


def embedding() -> None:
    """all-MiniLM-L6-v2 on 256 texts of mixed lengths, and on single short queries: medians of 5
    rounds. We are called over HTTP. The peers are called as libraries, with batches sorted by
    length, and each gets the better of two batch sizes."""
    wait = race(MINILM, 256, {ONNX: 1.2, TORCH: 1.5})
    target(f"a query's time over that of {ONNX}", wait[OURS] / wait[ONNX], most=1)
    few, many = job_mib(2_000), job_mib(40_000)
    target(f"peak memory for 40,000 lines over the {few:.0f} MiB for 2,000", many / few, most=1.05)


def larger_encoders() -> None:
    """As `embedding`, for all-mpnet-base-v2 and ModernBERT-base on 128 texts."""
    for model in (MPNET, MODERNBERT):
        race(model, 128, {ONNX: 1.0, TORCH: 1.2})


def long_text() -> None:
    """One text for ModernBERT-base at several lengths: its time, and the process's peak memory.
    Then the longest beside sentence-transformers, and short queries while that text runs."""
    codec, rows, peaks = tokenizer(MODERNBERT), [], []
    ids = codec.encode(STORIES.read_text() * 4, add_special_tokens=False).ids
    texts = {length: codec.decode(ids[: length - 2]) for length in (16, 2048, 4096, 8192)}
    with serve(BINARY, "--device", "cpu", "--model", MODERNBERT) as server:
        for length, text in texts.items():
            [seconds], vector = timed(partial(ours, server.connect()), [[text]])
            peaks.append(peak_mib([BINARY, "--embed", "--model", MODERNBERT, "--prompt", text]))
            rows.append([str(length), f"{seconds:.2f}", f"{peaks[-1]:.0f}"])
        with ThreadPoolExecutor() as threads:
            running, waits = threads.submit(ours, server.connect(), [text]), []
            while not running.done():
                waits += timed(partial(ours, server.connect()), [PROMPTS[:1]])[0]
                time.sleep(0.2)
    table(["Tokens", "Seconds", "Peak MiB"], rows)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
        embed = partial(torch_encode, MODERNBERT, 1)
        [_, theirs], expected = in_process(worker, embed, [PROMPTS[:1], [text]])
    target(f"times {TORCH}", theirs / seconds, least=1.2)
    target("largest difference, in millionths", 1e6 * abs(vector - expected).max(), most=100)
    growth = (peaks[3] - peaks[0]) / (peaks[2] - peaks[0])
    target("added memory for 8,192 Tokens over that for 4,096", growth, most=2.1)
    target("a query's longest time beside the long text, in ms", max(waits) * 1e3, most=250)


def in_process(
    worker: ProcessPoolExecutor, embed: Callable[[list[str]], Any], calls: list[list[str]]
) -> Timed:
    return worker.submit(timed, embed, calls).result()
