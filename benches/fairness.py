"""The part of the benchmark with a tenant that wants everything."""

import asyncio
import hashlib
import itertools
import random
import re
import tempfile
import time
from collections.abc import Callable
from statistics import median, quantiles
from typing import Any

import engines
from clients import call
from engines import BINARY, Server
from measure import PROMPTS, table, target
from models import SMOLLM2

Body = dict[str, Any]
CHAT = "/v1/chat/completions"
SECONDS = 45


def chat(number: int, max_tokens: int) -> Body:
    messages = [{"role": "user", "content": f"{number}. {PROMPTS[number % len(PROMPTS)]}"}]
    return {"messages": messages, "max_tokens": max_tokens, "temperature": 0, "ignore_eos": True}


def long_prompt(number: int) -> Body:
    return {"prompt": random.Random(number).choices(range(100, 40_000), k=7500), "max_tokens": 1}


def tokens_served(server: Server) -> float:
    """Computed Prompt Tokens, which count when their sequence starts, and generated ones."""
    connection = server.connect()
    connection.request("GET", "/metrics")
    series = r'^(?:cache_misses_total|inference_tokens_total.direction="out")\S* (\S+)'
    return sum(map(float, re.findall(series, connection.getresponse().read().decode(), re.M)))


async def newcomer(server: Server, key: str, times: list[float]) -> None:
    for number in itertools.count():
        await asyncio.sleep(1 + number % 7 * 0.1)
        reply = await call(server, CHAT, chat(number, 8), key)
        times.append(reply.whole_ms if reply.status == 200 else float("inf"))


async def flood(server: Server) -> float:
    """Tokens a second while 300 clients each ask for 64."""
    numbers = itertools.count(1000)

    async def client() -> None:
        while True:
            await call(server, CHAT, chat(next(numbers), 64), "a")

    clients = [asyncio.create_task(client()) for _ in range(300)]
    await asyncio.sleep(SECONDS)
    rate = tokens_served(server) / SECONDS
    for one in clients:
        one.cancel()
    return rate


async def long_prompts(server: Server) -> float:
    """Tokens a second until two of 7,500 Tokens, sent at once, are answered."""
    start = time.perf_counter()
    await asyncio.gather(*(call(server, "/v1/completions", long_prompt(n), "a") for n in (1, 2)))
    return tokens_served(server) / (time.perf_counter() - start)


def run(work: Callable[[Server], Any], key: str | None) -> tuple[float, list[float]]:
    """The rate of tenant a's `work`, and the times of short requests with this `key`."""

    async def both(server: Server) -> tuple[float, list[float]]:
        times: list[float] = []
        beside = asyncio.create_task(newcomer(server, key, times) if key else asyncio.sleep(0))
        rate = await work(server)
        beside.cancel()
        return rate, times

    with tempfile.NamedTemporaryFile("w") as file:
        for name in "ab":
            digest = hashlib.sha256(name.encode()).hexdigest()
            print(f'[tenants.{name}]\nkey_sha256 = "{digest}"', file=file, flush=True)
        flags = ["--device", "cpu", "--model", SMOLLM2, "--tenants", file.name]
        with engines.serve(BINARY, *flags, "--queue-timeout", "600") as server:
            return asyncio.run(both(server))


def fairness() -> None:
    """SmolLM2-135M-Instruct: short chats of 8 Tokens, a second or so apart, beside a tenant that
    keeps 300 requests going or sends Prompts of 7,500 Tokens. The last row's are its own."""
    alone = {work: run(work, None)[0] for work in (flood, long_prompts)}
    cases = [("300 requests", flood, "b"), ("Long Prompts", long_prompts, "b")]
    rows, results = [], []
    for name, work, key in [*cases, ("Its own long Prompts", long_prompts, "a")]:
        rate, times = run(work, key)
        p95 = quantiles(times, n=20, method="inclusive")[-1]
        figures = [len(times), median(times), p95, alone[work], rate]
        rows.append([name, *(f"{figure:.0f}" for figure in figures)])
        results.append((name, p95, rate / alone[work]))
    table(["Beside", "Requests", "Median, ms", "p95, ms", "Tokens/s alone", "With them"], rows)
    for name, p95, kept in results:
        target(f"{name}, p95 ms", p95, most=2000)
        target(f"{name}, throughput kept", kept, least=0.9)
