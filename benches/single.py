"""The parts of the benchmark that time one thing for one request."""

import os
import subprocess
import time
from statistics import median

import engines
import models
from engines import BINARY, LLAMA, OURS, THREADS, fp32_peers
from measure import compare, long_prompt, speed, table, take_turns, target

STORY = "Once upon a time"


def prefill() -> None:
    """A new Prompt of 512 Tokens and one generated Token. The median of 9."""
    batches = [[long_prompt(variant, 512)] for variant in range(9)]
    samples = take_turns({OURS: engines.ours(), **fp32_peers(1)}, batches, 1)
    speeds = {name: 512 / median(run.seconds for run in runs) for name, runs in samples.items()}
    compare("Prompt Tokens/s", speeds)


def run_process(command: list[str]) -> tuple[float, float]:
    """Seconds from start to exit, and peak resident MiB."""
    start = time.perf_counter()
    quiet = subprocess.DEVNULL
    process = subprocess.Popen(command, stdin=quiet, stdout=quiet, stderr=quiet)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode != 0:
        raise RuntimeError(f"failed: {' '.join(command)}")
    return time.perf_counter() - start, usage.ru_maxrss / 1024


def whole_process() -> None:
    """From start to exit with the files cached, for "Once upon a time". The median of 9."""
    llama = [
        str(models.TOOLS / "llama-completion"),
        "--model",
        str(models.gguf_file(models.GPT2, "f32")),
    ]
    llama += ["--threads", str(THREADS), "--temp", "0", "--no-warmup", "--no-conversation"]
    commands = {
        OURS: [BINARY, "--device", "cpu", "--prompt", STORY, "--max-tokens"],
        LLAMA: [*llama, "--prompt", STORY, "--n-predict"],
    }
    commands[f"{OURS} --precision int8"] = [BINARY, "--precision", "int8", *commands[OURS][1:]]
    seconds, peak = {}, {}
    for tokens in (1, 50):
        rounds = [[run_process([*c, str(tokens)]) for c in commands.values()] for _ in range(9)]
        for name, runs in zip(commands, zip(*rounds)):
            seconds[name, tokens] = median(run[0] for run in runs)
            peak[name, tokens] = max(run[1] for run in runs)
    table(
        ["Engine", "Tokens", "Seconds", "Peak MiB"],
        [[key[0], str(key[1]), f"{seconds[key]:.2f}", f"{peak[key]:.0f}"] for key in seconds],
    )
    target(f"1 Token, time ÷ {LLAMA}", seconds[OURS, 1] / seconds[LLAMA, 1], most=2)
    target("1 Token, peak MiB", peak[OURS, 1], most=800)
    target(f"50 Tokens, time ÷ {LLAMA}", seconds[OURS, 50] / seconds[LLAMA, 50], most=0.7)
    target("50 Tokens, peak MiB", peak[OURS, 50], most=1024)


def kv_cache() -> None:
    """With and without the KV Cache, for "Once upon a time": 20 runs of 50 Tokens, 3 of 200."""
    rows = []
    for tokens, runs in ((50, 20), (200, 3)):
        plain = ("--no-speculation", "--no-prefix-cache")
        pair = {"with": engines.ours(*plain), "without": engines.ours(*plain, "--no-kv-cache")}
        cached, uncached = map(speed, take_turns(pair, [[STORY]] * runs, tokens).values())
        rows.append([str(tokens), f"{cached:.1f}", f"{uncached:.1f}", f"{cached / uncached:.1f}"])
    table(["Tokens", "Tokens/s with", "Tokens/s without", "Gain"], rows)


def http_overhead() -> None:
    """The client's time less the response's time_ms, on a new connection each. 200 requests."""
    overheads = []
    with engines.serve(BINARY, "--device", "cpu") as server:
        for _ in range(200):
            start = time.perf_counter()
            inside = server.post("/generate", {"prompt": STORY, "max_tokens": 1})["time_ms"]
            overheads.append((time.perf_counter() - start) * 1e3 - inside)
    print()
    target("median ms", median(overheads), most=10)
