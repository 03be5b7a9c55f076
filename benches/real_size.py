"""The part of the benchmark with a chat Model of the size that people run."""

import time
from contextlib import ExitStack
from pathlib import Path

import chat_engines
from chat_engines import Answer, Ask
from engines import OURS, tokenizer
from measure import SETTLE_SECONDS, TOKENS, ceilings, table
from models import SMOLLM2_360M

FOLDER = Path(__file__).parent
LONG = 4096
RETELL = "Retell the story of the lighthouse keeper in your own words, at length."
PLAIN = f"{OURS} --no-speculation"
COLUMNS = ["Greedy", "Sampled", "16 streams", "Prefill of 4,096", "Decoding after it"]

# The Model's BF16 weights, and what each position adds to a Token's work.
LAYER_WEIGHTS, HEAD_WEIGHTS = 314_572_800, 47_185_920
KV_BYTES, ATTENTION_FLOP = 32 * 2 * 320 * 4, 32 * 4 * 960


def chat(message: str) -> str:
    return f"<|im_start|>user\n{message}<|im_end|>\n<|im_start|>assistant\n"


def long_chat(length: int = LONG, request: str = RETELL) -> str:
    """A request of so many Tokens, about model-written stories and the project's own manual."""
    files = ["../tests/fixtures/stories.txt", "../docs/architecture.md", "../docs/http.md"]
    text = "\n\n".join((FOLDER / name).read_text() for name in files)
    question = f"\n\n{request}"
    encoder = tokenizer(SMOLLM2_360M)
    room = length - len(encoder.encode(chat(question)).ids)
    return chat(encoder.decode(encoder.encode(text).ids[:room]) + question)


def race(running: dict[str, Ask]) -> dict[str, list[float]]:
    def turns(batches: list[list[str]], tokens: int, sampled: bool) -> dict[str, float]:
        counts, seconds = dict.fromkeys(running, 0), dict.fromkeys(running, 0.0)
        for batch in batches:
            for name, ask in running.items():
                time.sleep(SETTLE_SECONDS)
                start = time.perf_counter()
                last[name] = ask(batch, tokens, sampled)
                seconds[name] += time.perf_counter() - start
                counts[name] += sum(len(answer.ids) for answer in last[name])
            if [one.ids for one in last[OURS]] != [one.ids for one in last[PLAIN]]:
                raise RuntimeError("speculation changed the Tokens")
        return {name: counts[name] / seconds[name] for name in running}

    last: dict[str, list[Answer]] = {}
    prompts = [chat(line) for line in (FOLDER / "chat_prompts.txt").read_text().splitlines()]
    turns([[chat("Write about a walk.")]], 32, False)
    columns = [
        turns([[prompt] for prompt in prompts[0::2]], TOKENS, False),
        turns([[prompt] for prompt in prompts[1::2]], TOKENS, True),
        turns([prompts] * 2, 32, False),
    ]
    turns([[long_chat()]], TOKENS + 1, False)
    columns.append({name: LONG / answer.prefill for name, [answer] in last.items()})
    columns.append({name: (len(one.ids) - 1) / one.decoding for name, [one] in last.items()})
    return {name: [column[name] for column in columns] for name in running}


def limits(bandwidth: float, flops: float) -> list[float]:
    """Each column's ceiling for exact passes without drafts, in Tokens a second."""
    weights = LAYER_WEIGHTS + HEAD_WEIGHTS
    alone = bandwidth / (2 * weights)
    # A Prompt of about 32 Tokens comes with each 32 that are generated.
    together = flops / (2 * weights + 2 * LAYER_WEIGHTS)
    prefill = flops / (2 * LAYER_WEIGHTS + ATTENTION_FLOP * LONG / 2)
    return [alone, alone, together, prefill, bandwidth / (2 * weights + KV_BYTES * LONG)]


def real_size() -> None:
    """SmolLM2-360M-Instruct on chat Prompts, which may end early: 8 greedy and 8 sampled answers of
    64 Tokens, all 16 at once with 32 Tokens, twice, and one long Prompt."""
    every = {
        OURS: chat_engines.ours(),
        PLAIN: chat_engines.ours("--no-speculation"),
        "llama.cpp F16": chat_engines.llama_cpp("f16"),
        "OpenVINO GenAI": chat_engines.openvino(),
        "llama.cpp Q8_0": chat_engines.llama_cpp("q8_0"),
        "llama.cpp Q4_0": chat_engines.llama_cpp("q4_0"),
    }
    bandwidth, flops, _ = ceilings()
    with ExitStack() as stack:
        speeds = race({name: stack.enter_context(engine) for name, engine in every.items()})
    most = limits(bandwidth * 1e9, flops * 1e9)
    rows = [[name, *(f"{x:.1f}" for x in row)] for name, row in speeds.items()]
    rows.append(["Ceiling without drafts", *(f"{x:.0f}" for x in most)])
    for name in (OURS, PLAIN):
        rows.append([f"{name} ÷ ceiling", *(f"{x / y:.0%}" for x, y in zip(speeds[name], most))])
    table(["Tokens/s", *COLUMNS], rows)
    print(f"Measured: {bandwidth} GB/s and {flops} GFLOP/s.\n")
