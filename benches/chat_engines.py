"""The engines that run a chat Model, behind one interface that also times the first Token."""

import asyncio
import multiprocessing
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import engines
import models
from clients import call
from engines import BINARY, THREADS
from models import SMOLLM2_360M

SAMPLED = {"temperature": 0.7, "top_p": 0.9}


@dataclass(frozen=True)
class Answer:
    ids: list[int]
    # Seconds until the first Token, and from then until the last.
    prefill: float
    decoding: float


# Answers all the Prompts at once with up to so many Tokens, sampled or else greedily.
Ask = Callable[[list[str], int, bool], list[Answer]]


def clients(ask: Callable[[str, int, bool], Answer]) -> Ask:
    def ask_all(prompts: list[str], tokens: int, sampled: bool) -> list[Answer]:
        with ThreadPoolExecutor(len(prompts)) as pool:
            return list(pool.map(lambda prompt: ask(prompt, tokens, sampled), prompts))

    return ask_all


@contextmanager
def ours(*flags: str, model: str = SMOLLM2_360M, binary: str = BINARY) -> Iterator[Ask]:
    command = [binary, "--device", "cpu", "--no-prefix-cache", "--model", model, *flags]
    with engines.serve(*command) as server:

        def ask(prompt: str, tokens: int, sampled: bool) -> Answer:
            body = {"prompt": prompt, "max_tokens": tokens, "stream": True, "seed": 1}
            reply = asyncio.run(call(server, "/generate", body | (SAMPLED if sampled else {})))
            first, whole = reply.first_ms / 1e3, reply.whole_ms / 1e3
            return Answer(reply.body["token_ids"], first, whole - first)

        yield clients(ask)


@contextmanager
def llama_cpp(precision: str, model: str = SMOLLM2_360M) -> Iterator[Ask]:
    flags = ["--parallel", "16", "--kv-unified", "--ctx-size", "8192"]
    with engines.llama_server(model, precision, *flags) as server:

        def ask(prompt: str, tokens: int, sampled: bool) -> Answer:
            body = {"prompt": prompt, "n_predict": tokens, "cache_prompt": False, "seed": 1}
            body |= {**SAMPLED, "top_k": 0, "min_p": 0} if sampled else {"top_k": 1}
            reply = server.post("/completion", {**body, "return_tokens": True})
            times = reply["timings"]
            return Answer(reply["tokens"], times["prompt_ms"] / 1e3, times["predicted_ms"] / 1e3)

        yield clients(ask)


@cache
def openvino_pipeline() -> Any:
    import openvino_genai

    # Its defaults are BF16 arithmetic where the CPU has that, and an 8-bit KV Cache.
    exact = {"INFERENCE_PRECISION_HINT": "f32", "KV_CACHE_PRECISION": "f32"}
    scheduler = openvino_genai.SchedulerConfig()
    scheduler.enable_prefix_caching = False
    return openvino_genai.LLMPipeline(
        models.OPENVINO_FOLDER,
        "CPU",
        INFERENCE_NUM_THREADS=THREADS,
        DYNAMIC_QUANTIZATION_GROUP_SIZE=0,
        scheduler_config=scheduler,
        **exact,
    )


def openvino_ask(prompts: list[str], tokens: int, sampled: bool) -> list[Answer]:
    pipeline = openvino_pipeline()
    settings = {"do_sample": True, "rng_seed": 1, **SAMPLED} if sampled else {}
    inputs = pipeline.get_tokenizer().encode(prompts, add_special_tokens=False)
    results = pipeline.generate(inputs, max_new_tokens=tokens, **settings)
    times = results.perf_metrics
    first, whole = times.get_ttft().mean / 1e3, times.get_generate_duration().mean / 1e3
    return [Answer(list(ids), first, whole - first) for ids in results.tokens]


@contextmanager
def openvino() -> Iterator[Ask]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
        yield lambda *request: worker.submit(openvino_ask, *request).result()


@cache
def mistral_rs_runner(path: Path) -> Any:
    from mistralrs import Runner, Which

    which = Which.GGUF(quantized_model_id=str(path.parent), quantized_filename=path.name)
    return Runner(which, max_seqs=16, prefix_cache_n=0)


def mistral_rs_ask(path: Path, prompts: list[str], tokens: int, _sampled: bool) -> list[Answer]:
    from mistralrs import CompletionRequest

    runner = mistral_rs_runner(path)

    def ask(prompt: str) -> Answer:
        start = time.perf_counter()
        request = CompletionRequest(prompt=prompt, model="default", max_tokens=tokens, top_k=1)
        usage = runner.send_completion_request(request).usage
        prefill = usage.total_prompt_time_sec
        # It gives only the count of the Tokens.
        return Answer([0] * usage.completion_tokens, prefill, time.perf_counter() - start - prefill)

    return list(map(ask, prompts))


@contextmanager
def mistral_rs(path: Path) -> Iterator[Ask]:
    """Always greedy, and one Prompt after another."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
        yield lambda *request: worker.submit(mistral_rs_ask, path, *request).result()
