"""The part of the benchmark that measures what speculation gains for exact weights."""

import os
from contextlib import ExitStack

import chat_engines
from engines import OURS
from gguf_race import turns
from measure import TOKENS, table, target
from models import SMOLLM2_1_7B, SMOLLM2_360M
from real_size import FOLDER, PLAIN, chat

BASELINE = "$BASELINE"
Q4 = "llama.cpp Q4_K_M"


def speculation() -> None:
    """The BF16 safetensors of SmolLM2-360M-Instruct and 1.7B-Instruct: greedy chats of 64 Tokens
    one at a time (16 and 8 of them), and all 16 at once with 32 Tokens, twice. Prefill counts."""
    prompts = [chat(line) for line in (FOLDER / "chat_prompts.txt").read_text().splitlines()]
    for model, alone in ((SMOLLM2_360M, prompts), (SMOLLM2_1_7B, prompts[0::2])):
        every = {OURS: chat_engines.ours(model=model), Q4: chat_engines.llama_cpp("q4_k_m", model)}
        if binary := os.environ.get("BASELINE"):
            every[BASELINE] = chat_engines.ours(model=model, binary=binary)
        with ExitStack() as stack:
            running = {name: stack.enter_context(engine) for name, engine in every.items()}
            turns(running, [[chat("Write about a walk.")]], 32)
            one = turns(running, [[prompt] for prompt in alone], TOKENS)
            plain = stack.enter_context(chat_engines.ours("--no-speculation", model=model))
            pair = {OURS: running[OURS], PLAIN: plain}
            turns(pair, [[chat("Write about a walk.")]], 32)
            many = turns(pair, [prompts] * 2, 32)
        rows = [
            [name, *(f"{column[name]:.1f}" if name in column else "" for column in (one, many))]
            for name in [*every, PLAIN]
        ]
        table([model, "One stream", "16 streams"], rows)
        if BASELINE in one:
            target("one stream, times release 2a253fc", one[OURS] / one[BASELINE], least=1.1)
        target(f"one stream, times {Q4}", one[OURS] / one[Q4], least=1)
        ratio = many[OURS] / many[PLAIN]
        target("16 streams, times --no-speculation, with 3% for noise", ratio, least=0.97)
