"""The part of the benchmark that looks for settings which make a step slow."""

import asyncio
import time
from statistics import median
from typing import Any

import engines
from clients import call
from engines import BINARY, Server
from measure import PROMPTS, TOKENS, table, target

SETTINGS: dict[str, dict[str, Any]] = {
    "plain": {},
    "top-p 0.9": {"top_p": 0.9},
    "top-k 40,000 and top-p 0.9": {"top_k": 40_000, "top_p": 0.9},
    "repetition penalty 1.3": {"repetition_penalty": 1.3},
    "16,384 one-byte stop strings": {"stop": ["\x01"] * 16_384},
    "2,000 different stop strings": {"stop": [f" t\x01{n}" for n in range(2000)]},
}


async def tokens_a_second(server: Server, settings: dict[str, Any]) -> float:
    body = {"max_tokens": TOKENS, "temperature": 2, "seed": 1, **settings}
    start = time.perf_counter()
    replies = await asyncio.gather(
        *(call(server, "/generate", {"prompt": p, **body}) for p in PROMPTS)
    )
    tokens: int = sum(reply.body["tokens_generated"] for reply in replies)
    return tokens / (time.perf_counter() - start)


def costly_settings() -> None:
    """16 streams of DistilGPT-2 at temperature 2, with one more setting. The median of 5."""
    with engines.serve(BINARY, "--device", "cpu", "--model", "distilbert/distilgpt2") as server:
        rounds = [
            [asyncio.run(tokens_a_second(server, one)) for one in SETTINGS.values()]
            for _ in range(5)
        ]
    speeds = [median(runs) for runs in zip(*rounds)]
    table(["Setting", "Tokens/s"], [[name, f"{x:.0f}"] for name, x in zip(SETTINGS, speeds)])
    target("the slowest ÷ plain", min(speeds) / speeds[0], least=0.85)
