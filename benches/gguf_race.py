"""The parts of the benchmark in which every engine runs the same GGUF file."""

import asyncio
import math
import os
import re
import subprocess
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from statistics import mean, median
from typing import Any

import chat_engines
import engines
import models
from chat_engines import Answer, Ask
from clients import call
from engines import BINARY, OURS, THREADS, tokenizer
from measure import SETTLE_SECONDS, TOKENS, Ceilings, ceilings, table, target
from models import SMOLLM2_1_7B, SMOLLM2_360M, gguf_file
from real_size import FOLDER, LONG, chat, long_chat

FORMS = os.environ.get("FORMS", "q4_k_m q4_0 q8_0").split()
PROMPT = 512
# An answer that copies its Prompt would flatter n-gram drafts.
OTHER_TOPIC = "Never mind that text. Explain at length how vaccines train the immune system."

# Each column, with its targets over the better peer for 4 and for 8 bits.
COLUMNS = {
    "One stream": (1.5, 1.7),
    "16 streams": (2.0, 2.0),
    "Prefill of 512": (1.7, 1.8),
    "Decoding after it": (1.7, 1.7),
}

# The weights in each Model's layers and in its head.
WEIGHTS = {SMOLLM2_1_7B: (1_610_612_736, 100_663_296), SMOLLM2_360M: (314_572_800, 47_185_920)}


def turns(running: dict[str, Ask], batches: list[list[str]], tokens: int) -> dict[str, float]:
    """Tokens a second, prefill included."""
    counts, seconds = dict.fromkeys(running, 0), dict.fromkeys(running, 0.0)
    for batch in batches:
        for name, ask in running.items():
            time.sleep(SETTLE_SECONDS)
            start = time.perf_counter()
            counts[name] += sum(len(answer.ids) for answer in ask(batch, tokens, False))
            seconds[name] += time.perf_counter() - start
    return {name: counts[name] / seconds[name] for name in running}


def long_prompt(running: dict[str, Ask], length: int, rounds: int) -> list[dict[str, float]]:
    """The speeds of prefill, and of decoding after it."""
    answers: dict[str, list[Answer]] = {name: [] for name in running}
    for _ in range(rounds):
        for name, ask in running.items():
            time.sleep(SETTLE_SECONDS)
            answers[name] += ask([long_chat(length, OTHER_TOPIC)], TOKENS + 1, False)

    def each(speed: Callable[[Answer], float]) -> dict[str, float]:
        return {name: max(map(speed, found)) for name, found in answers.items()}

    return [each(lambda a: length / a.prefill), each(lambda a: (len(a.ids) - 1) / a.decoding)]


def race(model: str, form: str, has_targets: bool) -> None:
    path = gguf_file(model, form)
    every = {OURS: chat_engines.ours(model=str(path))}
    every["llama.cpp"] = chat_engines.llama_cpp(form, model)
    if has_targets and os.environ.get("MISTRAL_RS") != "0":
        every["mistral.rs"] = chat_engines.mistral_rs(path)
    prompts = [chat(line) for line in (FOLDER / "chat_prompts.txt").read_text().splitlines()]
    with ExitStack() as stack:
        running = {name: stack.enter_context(engine) for name, engine in every.items()}
        turns(running, [[chat("Write about a walk.")]], 8)
        # Other users of a machine change its bandwidth, so that is measured around these turns too.
        measured = [ceilings()]
        columns = [turns(running, [[prompt] for prompt in prompts[0::2]], TOKENS)]
        measured.append(ceilings())
        # mistral.rs's Python package takes one request at a time.
        servers = {name: ask for name, ask in running.items() if name != "mistral.rs"}
        columns += [turns(servers, [prompts], 32), *long_prompt(running, PROMPT, 2)]
        headings = list(COLUMNS)
        if not has_targets:
            columns += long_prompt(running, LONG, 1)
            headings += ["Prefill of 4,096", "Decoding after it"]

    limits = Ceilings(*map(max, *measured, ceilings()))
    layers, head = WEIGHTS[model]
    alone, rate = limits.bandwidth * 1e9 / path.stat().st_size, limits.integer_ops * 1e9
    # A Prompt of about 32 Tokens comes with each answer.
    first = 1 / (1 / alone + 32 / TOKENS * 2 * layers / rate)
    most = [first, rate / (4 * layers + 2 * head), rate / (2 * layers), alone]
    rows = [[name, *(f"{c[name]:.1f}" if name in c else "" for c in columns)] for name in every]
    ratios = [c[OURS] / max(speed for name, speed in c.items() if name != OURS) for c in columns]
    shares = [column[OURS] / ceiling for column, ceiling in zip(columns, most)]
    rows.append(["Ours ÷ the better peer", *(f"{ratio:.2f}" for ratio in ratios)])
    rows.append(["Ours ÷ the ceiling without drafts", *(f"{share:.0%}" for share in shares)])
    table([path.name, *headings], rows)
    print(f"Measured: {limits.bandwidth} GB/s and {limits.integer_ops} G integer operations/s.\n")
    for (column, targets), ratio, share in zip(COLUMNS.items(), ratios, shares):
        if has_targets:
            least = min(targets[form == "q8_0"], ratio * 0.9 / share)
            target(f"{column}, times the better peer", ratio, least=round(least, 2))


def gguf() -> None:
    """SmolLM2-1.7B-Instruct: 8 greedy chats of 64 Tokens, all 16 at once with 32 Tokens, and a
    Prompt of 512 Tokens twice. No target asks for over 90% of the ceiling. $FORMS names the
    files, and MISTRAL_RS=0 leaves out that peer."""
    for form in FORMS:
        race(SMOLLM2_1_7B, form, has_targets=True)


def gguf_long() -> None:
    """The same for SmolLM2-360M-Instruct as Q4_K_M, and then a Prompt of 4,096 Tokens."""
    race(SMOLLM2_360M, "q4_k_m", has_targets=False)


def gguf_start() -> None:
    """From start to exit for one Token of SmolLM2-1.7B-Instruct, the median of 3. Then a server's
    peak memory after a Prompt of 512 Tokens."""

    def seconds(*command: object) -> float:
        start = time.perf_counter()
        subprocess.run(list(map(str, command)), check=True, capture_output=True, input=b"")
        return time.perf_counter() - start

    for form in FORMS:
        path = gguf_file(SMOLLM2_1_7B, form)
        ours = [BINARY, "--device", "cpu", "--model", path, "--prompt", "Hi", "--max-tokens", 1]
        theirs = [models.TOOLS / "llama-completion", "-m", path, "-p", "Hi", "-n", 1, "-c", 2048]
        theirs += ["-t", THREADS, "-no-cnv", "--no-warmup"]
        pairs = [(seconds(*ours), seconds(*theirs)) for _ in range(3)]
        our_time, their_time = map(median, zip(*pairs))
        print(f"\n{form}: {our_time:.2f} s, and llama.cpp {their_time:.2f} s")
        target("start to first Token, times llama.cpp", our_time / their_time, most=1.5)

        with engines.serve(BINARY, "--device", "cpu", "--model", str(path)) as server:
            asyncio.run(call(server, "/generate", {"prompt": long_chat(PROMPT), "max_tokens": 16}))
            status = Path(f"/proc/{server.pid}/status").read_text()
        peak = int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) / 1024
        kv_mib = (PROMPT + 16) * 24 * 2 * 2048 * 2 / 2**20
        most = 1.15 * path.stat().st_size / 2**20 + kv_mib + 100
        target("peak MiB", peak, most=round(most))


def widened_logprobs(path: Path, ids: list[int]) -> Any:
    """Each position's logprobs from transformers, with the file's weights in FP32."""
    import torch
    from transformers import AutoModelForCausalLM

    model: Any = AutoModelForCausalLM.from_pretrained(
        path.parent, gguf_file=path.name, dtype="float32"
    )
    with torch.no_grad():
        return model(torch.tensor([ids])).logits[0].double().log_softmax(-1).numpy()


def divergence(exact: Any, top: dict[int, float]) -> float:
    """KL from `exact` to an engine's `top` logprobs, with all other Tokens as one outcome."""
    pairs = [(math.exp(exact[token]), math.exp(logprob)) for token, logprob in top.items()]
    rest = [max(1 - sum(side), 1e-7) for side in zip(*pairs)]
    return sum(p * math.log(p / q) for p, q in [*pairs, (rest[0], rest[1])])


def gguf_quality() -> None:
    """Mean KL from each file's own weights in FP32, over 256 positions of model-written stories,
    for SmolLM2-360M-Instruct. Each engine gives its 20 likeliest Tokens."""
    stories = (FOLDER / "../tests/fixtures/stories.txt").read_text()
    codec = tokenizer(SMOLLM2_360M)
    ids = codec.encode(stories).ids[:256]
    id_of = {codec.decode([token], False): token for token in range(codec.get_vocab_size())}
    starts = [ids[:length] for length in range(1, len(ids) + 1)]
    for form in FORMS:
        path = gguf_file(SMOLLM2_360M, form)
        exact = widened_logprobs(path, ids)
        with engines.serve(BINARY, "--device", "cpu", "--model", str(path)) as server:
            body = {"prompt": starts, "max_tokens": 1, "temperature": 0, "logprobs": 20}
            choices = server.post("/v1/completions", body)
            tops = [choice["logprobs"]["top_logprobs"][0] for choice in choices["choices"]]
            ours = [{id_of[text]: x for text, x in top.items() if text in id_of} for top in tops]
        with engines.llama_server(SMOLLM2_360M, form, "--parallel", "1") as server:
            body = {"n_predict": 1, "n_probs": 20, "temperature": 0}
            replies = [server.post("/completion", body | {"prompt": start}) for start in starts]
            tops = [reply["completion_probabilities"][0]["top_logprobs"] for reply in replies]
            theirs = [{one["id"]: one["logprob"] for one in top} for top in tops]
        our_kl, their_kl = (mean(map(divergence, exact, found)) for found in (ours, theirs))
        print(f"\n{form}: {our_kl:.5f}, and llama.cpp {their_kl:.5f}")
        target("mean KL, times llama.cpp's", our_kl / their_kl, most=1.1)
