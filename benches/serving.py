"""The parts of the benchmark with many requests."""

import asyncio
import itertools
import json
import re
import resource
import subprocess
import time
from pathlib import Path
from statistics import median, quantiles
from typing import Any

import engines
from clients import Reply, call
from engines import BINARY, Server
from measure import PROMPTS, long_prompt, table, target
from models import SMOLLM2_360M

# Our server, with no help from an earlier request's Tokens.
COLD = (BINARY, "--device", "cpu", "--no-prefix-cache")


def prefix_cache() -> None:
    """Time to the first Token of a 512-Token prefix and a short question, new and then repeated
    with another question. The median of 7."""
    times: dict[str, list[float]] = {"new": [], "repeated": []}
    with engines.serve(BINARY, "--device", "cpu") as server:
        for variant in range(7):
            for offset, kind in enumerate(times):
                prompt = f"{long_prompt(variant, 512)} {PROMPTS[variant + offset]}"
                body = {"prompt": prompt, "max_tokens": 1, "stream": True}
                times[kind].append(asyncio.run(call(server, "/generate", body)).first_ms)
    table(
        ["Prefix", "First Token, ms"], [[kind, f"{median(ms):.0f}"] for kind, ms in times.items()]
    )
    target("gain", median(times["new"]) / median(times["repeated"]), least=8)


def endings() -> None:
    """Scoring a 512-Token context with one short ending, and then with another. The median of 5."""
    times: list[list[float]] = [[], []]
    with engines.serve(BINARY, "--device", "cpu") as server:
        for variant in range(5):
            for ending, taken in enumerate(times):
                prompt = f"{long_prompt(variant, 512)} {PROMPTS[variant + ending]}"
                body = {"prompt": prompt, "max_tokens": 0, "echo": True, "logprobs": 1}
                taken.append(asyncio.run(call(server, "/v1/completions", body)).whole_ms)
    first, second = map(median, times)
    table(["First ending, ms", "Second ending, ms"], [[f"{first:.0f}", f"{second:.0f}"]])
    target("second ÷ first", second / first, most=0.2)


async def first_tokens(server: Server, streams: int) -> list[float]:
    """The times to the first Token of 40 short requests, beside so many long streams."""

    async def stream(number: int) -> None:
        for turn in itertools.count(number):
            await call(
                server, "/generate", {"prompt": f"1. {PROMPTS[turn % 16]}", "max_tokens": 400}
            )

    others = [asyncio.create_task(stream(8 * number)) for number in range(streams)]
    times = []
    for turn in range(40):
        await asyncio.sleep(0.2 + turn % 7 * 0.03)
        body = {"prompt": PROMPTS[turn % len(PROMPTS)], "max_tokens": 1}
        times.append((await call(server, "/generate", body)).whole_ms)
    for other in others:
        other.cancel()
    return times


def bursts() -> None:
    """SmolLM2-360M-Instruct: a short request's first Token on an idle server, and beside streams
    that speculate."""
    with engines.serve(*COLD, "--model", SMOLLM2_360M) as server:
        asyncio.run(closed_loop(server, 1, 1))
        times = [asyncio.run(first_tokens(server, streams)) for streams in range(3)]
    p95 = [quantiles(each, n=20, method="inclusive")[-1] for each in times]
    rows = [[str(at), f"{median(times[at]):.0f}", f"{p95[at]:.0f}"] for at in range(3)]
    table(["Streams", "Median, ms", "p95, ms"], rows)
    target("p95 beside streams, ms", max(p95[1:]), most=round(2 * median(times[0]) + 150))


async def closed_loop(server: Server, clients: int, each: int) -> list[Reply]:
    async def client(number: int) -> list[Reply]:
        prompts = (PROMPTS[(number * each + turn) % len(PROMPTS)] for turn in range(each))
        bodies = ({"prompt": prompt, "max_tokens": 32, "stream": True} for prompt in prompts)
        return [await call(server, "/generate", body) for body in bodies]

    groups = await asyncio.gather(*map(client, range(clients)))
    return [reply for group in groups for reply in group]


def latency() -> None:
    """Clients that each stream 32 Tokens for a short Prompt, and ask again at once."""
    rows, p95 = [], {}
    with engines.serve(*COLD) as server:
        asyncio.run(closed_loop(server, 1, 2))
        for clients, each in ((1, 100), (4, 25), (16, 10), (100, 3)):
            start = time.perf_counter()
            replies = asyncio.run(closed_loop(server, clients, each))
            rate = sum(reply.body["tokens_generated"] for reply in replies) / (
                time.perf_counter() - start
            )
            row = [str(clients), str(len(replies)), f"{rate:.0f}"]
            for kind in ("first_ms", "whole_ms"):
                cuts = quantiles(
                    (getattr(reply, kind) for reply in replies), n=100, method="inclusive"
                )
                row.append(" / ".join(f"{cuts[p - 1]:.0f}" for p in (50, 95, 99)))
                p95[clients, kind] = cuts[94]
            rows.append(row)
    spread = "p50 / p95 / p99 ms"
    table(["Clients", "Requests", "Tokens/s", f"First Token, {spread}", f"Whole, {spread}"], rows)
    target("4 clients, p95 ms to the first Token", p95[4, "first_ms"], most=150)
    target("4 clients, p95 ms in all", p95[4, "whole_ms"], most=1000)


def resident_mib(server: Server) -> float:
    found = re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{server.pid}/status").read_text())
    assert found
    return int(found[1]) / 1024


def watch_health(server: Server, done: asyncio.Event) -> float:
    """The slowest /health, in ms. On a thread, so that it does not queue behind the crowd here."""
    slowest = 0.0
    while not done.is_set():
        start = time.perf_counter()
        assert server.is_ready()
        slowest = max(slowest, time.perf_counter() - start)
        time.sleep(0.01)
    return slowest * 1e3


def answers_elsewhere(bodies: list[dict[str, Any]]) -> list[list[int]]:
    """The same requests in another process, batched another way."""
    lines = "\n".join(map(json.dumps, bodies))
    command = [*COLD, "--no-speculation", "--max-batch", "24", "--input", "-"]
    output = subprocess.run(command, input=lines, capture_output=True, text=True, check=True).stdout
    return [json.loads(line)["token_ids"] for line in output.split("\n")[:-1]]


async def wave(server: Server, number: int) -> list[float]:
    prompts = (f"{number}.{n} {PROMPTS[n % len(PROMPTS)]}" for n in range(1000))
    bodies = [{"prompt": prompt, "max_tokens": 8} for prompt in prompts]
    done = asyncio.Event()
    health = asyncio.create_task(asyncio.to_thread(watch_health, server, done))
    replies = await asyncio.gather(*(call(server, "/generate", body) for body in bodies))
    done.set()
    slowest_health = await health

    refusals = [reply.whole_ms for reply in replies if reply.status == 503]
    served = [at for at, reply in enumerate(replies) if reply.status == 200]
    expected = answers_elsewhere([bodies[at] for at in served])
    right = sum(replies[at].body["token_ids"] == ids for at, ids in zip(served, expected))
    other = len(replies) - right - len(refusals)
    return [
        right,
        len(refusals),
        other,
        max(refusals, default=0),
        slowest_health,
        resident_mib(server),
    ]


def crowd() -> None:
    """Five waves of 1,000 clients at once, on the default settings, each with a Prompt of its own
    and 8 Tokens. The prefix cache has filled the KV pool by the third."""
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with engines.serve(BINARY, "--device", "cpu") as server:
        waves = [asyncio.run(wave(server, number)) for number in range(5)]
    header = ["Right", "503", "Other", "Slowest 503, ms", "Slowest /health, ms", "MiB afterwards"]
    table(header, [[f"{value:.0f}" for value in row] for row in waves])
    right, _, other, refusal, health, memory = zip(*waves)
    target("right answers in a wave", min(right), least=64 + 256)
    target("other answers", sum(other), most=0)
    target("slowest 503, ms", max(refusal), most=1000)
    target("slowest /health, ms", max(health), most=50)
    target("MiB gained after the third wave", memory[-1] - memory[2], most=16)
