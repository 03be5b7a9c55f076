"""Compare a prebuilt binary with transformers on one GPU: python tests/gpu_check.py BINARY

Needs only PyTorch and transformers. For each set of kernels it checks logprobs, batches against
solo runs and graphs against plain launches, runs compute-sanitizer, and reports speed, GPU memory
and utilisation. The exact kernels must also give the bits that the same binary gives on the CPU.
Where GPT-2 cannot be had, it makes a seeded random checkpoint of the same shape.
`--device cpu --streams 1 4` runs the comparisons without a GPU. Exits 1 if a check fails.
"""

import argparse
import json
import random
import re
import shutil
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any

import tokenizers
import torch
import transformers

GPT2 = "openai-community/gpt2"
TOLERANCE = 1e-3
# The tuned ones are the default.
KERNELS = {"reference": ["--kernels", "reference"], "tuned": [], "exact": ["--kernels", "exact"]}
PARTS = ["exact", "tuned", "reference", "large", "sanitizer", "transformers"]
OUR_KERNELS = (
    "gather|normalise|few_rows|finish|rotate|attend|argmax|embed|product_.*|exact_.*|score|mix"
)
WORDS = ["river", "stone", "market", "seven", "quietly", "the", "of", "opened", "light", "and"]

# (Prompt Tokens, Max Tokens): one Token, block edges, a long Prompt, and the last position.
SHAPES = [(1, 24), (4, 64), (15, 20), (16, 20), (17, 20), (200, 16), (1016, 8)]


# Prompt Tokens of requests sent at once. They end at different steps, and so pass through buckets.
BATCH = [1, 2, 3, 5, 8, 13, 15, 16, 17, 21, 31, 32, 33, 34, 40, 55, 64, 70, 89, 150]

# Built once: that takes as long as a whole Generation.
DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))

NEW_TOKENS = 64
SECONDS_A_MEASUREMENT = 3.0

# A small Model with all that GPT-2 lacks: RMS and head norms, rotary positions, grouped heads.
QWEN3 = {"hidden_size": 200, "intermediate_size": 333, "num_hidden_layers": 2, "head_dim": 80}
QWEN3 |= {
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "vocab_size": 300,
    "eos_token_id": 299,
}

# One that is wide enough for the kernels' other branches.
LLAMA = QWEN3 | {"hidden_size": 1104, "intermediate_size": 4100, "head_dim": 160}


# The shape of Qwen3-0.6B, which is saved in BF16.
LARGE = {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28, "head_dim": 128}
LARGE |= {"num_attention_heads": 16, "num_key_value_heads": 8, "vocab_size": 151_936}
LARGE |= {"max_position_embeddings": 8192, "eos_token_id": 151_645, "tie_word_embeddings": True}
LONG_PROMPT = 4096


def random_checkpoint(folder: str, config: Any, dtype: Any = torch.float32) -> None:
    """At the usual initial scale the output is one Token repeated, which would hide a broken mask,
    so the blocks are made strong enough to outweigh the embedding."""
    torch.manual_seed(0)
    model: Any = transformers.AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        is_gain = ("ln_" in name or "norm" in name) and name.endswith("weight")
        parameter.normal_(1.0 if is_gain else 0.0, 0.1 if "wte" in name or "wpe" in name else 0.05)
    model.to(dtype).save_pretrained(folder)

    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: index for index, token in enumerate(alphabet)}
    encoder = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    encoder.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    encoder.decoder = tokenizers.decoders.ByteLevel()
    encoder.save(f"{folder}/tokenizer.json")


def find_checkpoint(binary: str, choice: str, scratch: str) -> str:
    if choice != "random":
        found = subprocess.run(
            [binary, "--model", choice, "--download-only"],
            stdout=subprocess.PIPE,
            text=True,
            check=False,
        )
        if found.returncode == 0:
            return found.stdout.strip()
        if choice != GPT2:
            sys.exit(found.returncode)
    print("Using a seeded random checkpoint of GPT-2's shape.")
    random_checkpoint(scratch, transformers.GPT2Config())
    return scratch


def call(url: str, body: dict[str, Any] | None = None) -> Any:
    with DIRECT.open(url, json.dumps(body).encode() if body else None, timeout=300) as response:
        return json.load(response)


@contextmanager
def serve(command: list[str]) -> Iterator[str]:
    """Runs the binary as a server, and gives the URL of /generate."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    url = f"http://127.0.0.1:{port}"
    with subprocess.Popen([*command, "--host", "127.0.0.1", "--port", str(port)]) as process:
        try:
            for _ in range(1200):
                try:
                    call(f"{url}/health")
                    break
                except OSError:
                    if process.poll() is not None:
                        sys.exit("FAIL: the server did not start")
                    time.sleep(0.1)
            yield f"{url}/generate"
        finally:
            process.kill()


def run_lines(
    command: list[str], bodies: list[dict[str, Any]], seconds: int = 300
) -> subprocess.CompletedProcess[str]:
    lines = "\n".join(map(json.dumps, bodies))
    return subprocess.run(
        [*command, "--input", "-"], input=lines, text=True, capture_output=True, timeout=seconds
    )


def nvidia_smi(field: str, device: str) -> float:
    uuid = f"GPU-{torch.cuda.get_device_properties(device).uuid}"
    query = ["nvidia-smi", f"--id={uuid}", f"--query-gpu={field}", "--format=csv,noheader,nounits"]
    return float(subprocess.check_output(query))


class Check:
    def __init__(self, binary: str, folder: str, device: str) -> None:
        self.command = [binary, "--model", folder, "--device", device, "--max-batch", "128"]
        self.device = device
        self.encoder = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        self.model = model.to(device).eval()
        self.passed = True

    def report(self, what: str, passed: bool) -> None:
        print(f"{'ok  ' if passed else 'FAIL'} {self.model.config.model_type}, {what}", flush=True)
        self.passed &= passed

    def body(self, tokens: int, max_tokens: int) -> dict[str, Any]:
        text = " ".join(random.Random(tokens).choices(WORDS, k=tokens))
        prompt = self.encoder.decode(self.encoder.encode(text).ids[:tokens])
        return {"prompt": prompt, "max_tokens": max_tokens}

    def error(self, body: dict[str, Any], ours: Any) -> float:
        """How far a logprob is from transformers', or a Token behind its best. Scoring our own
        Tokens keeps a near tie from derailing the comparison."""
        ids = ours["token_ids"]
        sequence = self.encoder.encode(body["prompt"]).ids + ids
        inputs = torch.tensor([sequence], device=self.device)
        logits = self.model(inputs, logits_to_keep=len(ids) + 1).logits
        rows = logits[0].log_softmax(-1).cpu()
        picks = [*ids, self.model.config.eos_token_id] if ours["finish_reason"] == "stop" else ids
        theirs = rows[range(len(picks)), picks]
        behind: float = (rows[: len(picks)].max(-1).values - theirs).max().item()
        if not body["logprobs"]:
            return behind
        errors = (torch.tensor(ours["logprobs"]) - theirs[: len(ids)]).abs()
        return max([behind, *errors.tolist()])

    def solo(self, url: str, label: str, shapes: list[tuple[int, int]]) -> list[Any]:
        """Each shape with logprobs, and with the argmax alone."""
        bodies = [self.body(*shape) | {"logprobs": on} for shape in shapes for on in (True, False)]
        answers = [call(url, body) for body in bodies]
        error = max(map(self.error, bodies, answers))
        variety = len({token for answer in answers for token in answer["token_ids"]})
        what = f"{label}: error {error:.1e} against transformers, {variety} different Tokens"
        self.report(what, error <= TOLERANCE and variety >= 8)
        return [(answer["token_ids"], answer.get("logprobs")) for answer in answers]

    def repeated(self, url: str, label: str) -> None:
        """A race between kernels that overlap would show as a second answer."""
        body = self.body(30, 64) | {"logprobs": True}
        times = 3 if self.device == "cpu" else 100
        answers = {tuple(call(url, body)["logprobs"]) for _ in range(times)}
        self.report(f"{label}: {times} runs of one request give the same bits", len(answers) == 1)

    def scored(self, url: str, label: str) -> None:
        """A Prompt's own logprobs, which take logits for many rows of one sequence."""
        ids = self.encoder.encode(self.body(200, 0)["prompt"]).ids
        body = {"prompt": ids, "max_tokens": 0, "echo": True, "logprobs": 1}
        answer = call(url.replace("generate", "v1/completions"), body)
        ours = torch.tensor(answer["choices"][0]["logprobs"]["token_logprobs"][1:])
        rows = self.model(torch.tensor([ids], device=self.device)).logits[0].log_softmax(-1).cpu()
        error = (ours - rows[range(len(ids) - 1), ids[1:]]).abs().max().item()
        self.report(f"{label}, scoring: error {error:.1e} against transformers", error <= TOLERANCE)

    def batched(self, flags: list[str], logprobs: bool, label: str) -> list[Any]:
        """Through --input, which starts them all together."""
        bodies = [self.body(n, 20 + at) | {"logprobs": logprobs} for at, n in enumerate(BATCH)]
        ran = run_lines([*self.command, *flags], bodies)
        answers = [json.loads(line) for line in ran.stdout.splitlines()]
        if ran.returncode or len(answers) != len(bodies) or "without CUDA graphs" in ran.stderr:
            self.report(f"{label}: {ran.stderr}", False)
            return []
        error = max(map(self.error, bodies, answers))
        self.report(f"{label}: error {error:.1e} against transformers", error <= TOLERANCE)
        return [answer["token_ids"] for answer in answers]

    def correctness(self, kernels: str) -> None:
        flags = KERNELS[kernels]
        command = [*self.command, *flags, "--no-prefix-cache"]
        with serve([*command, "--no-kv-cache"]) as url:
            self.solo(url, f"{kernels}, no KV Cache", SHAPES[2:6])
        with serve([*self.command, *flags]) as url:
            self.solo(url, f"{kernels}, prefix cache", SHAPES[3:6])
            self.scored(url, kernels)
        with serve(command) as url:
            answers = self.solo(url, kernels, SHAPES)
            if kernels != "reference":
                self.repeated(url, kernels)
        alone = self.batched([*flags, "--max-batch", "1"], False, f"{kernels}, one at a time")
        runs = {"batched": (flags, False), "batched with logprobs": (flags, True)}
        if kernels != "reference":
            runs["batched without graphs"] = ([*flags, "--no-cuda-graphs"], False)
            with serve([*command, "--no-cuda-graphs"]) as url:
                same_bits = self.solo(url, f"{kernels}, no graphs", SHAPES) == answers
            self.report("overlapped graphs give the bits of plain launches", same_bits)
        for label, run in runs.items():
            same = sum(a == b for a, b in zip(alone, self.batched(*run, f"{kernels}, {label}")))
            # One may part ways at a near tie.
            self.report(
                f"{kernels}, {label}: {same} of {len(BATCH)} as alone", same >= len(BATCH) - 1
            )

    def equality(self, shapes: list[tuple[int, int]], streams: int) -> None:
        """The exact kernels alone and among so many streams, against this binary on the CPU."""
        crowd = [(1 + at % 40, 8 + at % 9) for at in range(streams)]
        bodies = [self.body(*shape) | {"logprobs": True} for shape in shapes + crowd]
        bodies += [body | {"logprobs": False} for body in bodies[-8:]]
        bodies += [body | {"temperature": 0.9, "seed": 1} for body in bodies[-12:]]

        def answers(*flags: str) -> list[Any]:
            ran = run_lines([*self.command, "--kernels", "exact", *flags], bodies)
            if ran.returncode:
                sys.exit(f"FAIL: {ran.stderr}")
            # The shortest digits of an FP32 name its bits.
            lines = [json.loads(line, parse_float=str) for line in ran.stdout.splitlines()]
            return [(line["token_ids"], line.get("logprobs")) for line in lines]

        expected = answers("--device", "cpu", "--no-speculation")
        for label, flags in {"alone": ["--max-batch", "1"], f"among {streams}": []}.items():
            same = sum(ours == theirs for ours, theirs in zip(answers(*flags), expected))
            self.report(
                f"exact, {label}: {same} of {len(bodies)} have the CPU's bits", same == len(bodies)
            )

    def large(self, kernels: str) -> None:
        with serve(
            [*self.command, *KERNELS[kernels], "--no-prefix-cache", "--no-speculation"]
        ) as url:
            self.solo(url, kernels, [(4, 16), (LONG_PROMPT, 4)])
            prefill = call(url, self.body(LONG_PROMPT, 1))["time_ms"]
            after = call(url, self.body(LONG_PROMPT, NEW_TOKENS + 1))["time_ms"] - prefill
            print(
                f"{kernels}, Qwen3-0.6B's shape: {self.our_speed(url, 1):.0f} Tokens/s in one "
                f"stream, {1e3 * LONG_PROMPT / prefill:.0f} in a prefill of {LONG_PROMPT}, and "
                f"{1e3 * NEW_TOKENS / max(after, 1):.0f} after it"
            )

    def sanitize(self, kernels: str, *tools: str) -> None:
        if self.device == "cpu":
            print("SKIPPED: compute-sanitizer, as the device is the CPU")
            return
        sanitizer = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"
        bodies = [self.body(n, 8 + at) for at, n in enumerate(BATCH[:12])]
        for tool in tools:
            command = [sanitizer, "--tool", tool, "--error-exitcode", "9"]
            # The other tools take minutes over cuBLAS's own kernels.
            ours = f"regex=^({OUR_KERNELS})$"
            command += ["--kernel-name", ours] if tool != "memcheck" else []
            try:
                ran = run_lines([*command, *self.command, "--kernels", kernels], bodies, 40)
                said = [line for line in ran.stdout.splitlines() if line.startswith("====")]
                problem = "\n".join(said[:30] or [ran.stderr]) if ran.returncode else None
            except (OSError, subprocess.TimeoutExpired) as error:
                problem = f"could not run: {error}"
            self.report(
                f"{kernels}, compute-sanitizer {tool}: {problem or 'clean'}", problem is None
            )

    def our_speed(self, url: str, streams: int) -> float:
        body, start = self.body(4, NEW_TOKENS), time.perf_counter()

        def client(_: int) -> int:
            tokens = 0
            while time.perf_counter() - start < SECONDS_A_MEASUREMENT:
                tokens += call(url, body)["tokens_generated"]
            return tokens

        with ThreadPoolExecutor(streams) as clients:
            return sum(clients.map(client, range(streams))) / (time.perf_counter() - start)

    def p95_at_100_a_second(self, url: str) -> float:
        body, start = self.body(4, 32), time.perf_counter()

        def client(index: int) -> float:
            due = start + index / 100
            time.sleep(max(0.0, due - time.perf_counter()))
            call(url, body)
            return time.perf_counter() - due

        with ThreadPoolExecutor(128) as clients:
            return statistics.quantiles(clients.map(client, range(300)), n=20)[-1]

    def watching_the_gpu(self, work: Callable[[], float]) -> tuple[float, float]:
        """What `work` gives, and the GPU's median utilisation meanwhile."""
        load = []
        with ThreadPoolExecutor(1) as thread:
            outcome = thread.submit(work)
            while self.device != "cpu" and not outcome.done():
                time.sleep(0.2)
                load.append(nvidia_smi("utilization.gpu", self.device))
        return outcome.result(), statistics.median(load or [float("nan")])

    def our_speeds(self, kernels: str, all_streams: list[int]) -> None:
        # Random weights repeat themselves, so n-gram drafts would flatter them.
        with serve([*self.command, *KERNELS[kernels], "--no-speculation"]) as url:
            for streams in all_streams:
                speed, load = self.watching_the_gpu(partial(self.our_speed, url, streams))
                print(f"{kernels}, {streams} streams: {speed:.0f} Tokens/s, GPU {load:.0f}% busy")
            if self.device == "cpu":
                print("SKIPPED: GPU memory and 100 requests a second, as the device is the CPU")
                return
            if kernels != "reference":
                p95 = self.p95_at_100_a_second(url)
                print(f"{kernels}, 100 requests a second: p95 {p95:.3f} s")
            memory = nvidia_smi("memory.used", self.device)
            with DIRECT.open(url.replace("generate", "metrics")) as response:
                gauge = re.search(r"^gpu_memory_used_bytes (.+)", response.read().decode(), re.M)
            shown = float(gauge[1]) / 2**20 if gauge else 0
            # nvidia-smi leaves out what the driver reserves.
            agrees = -64 < shown - memory < 1024
            self.report(f"{kernels}: /metrics has {shown:.0f} MiB, nvidia-smi {memory:.0f}", agrees)
        time.sleep(1)  # the driver frees a dead process's memory a moment later
        memory -= nvidia_smi("memory.used", self.device)
        self.report(f"{kernels}: {memory:.0f} MiB on the GPU (0.5 to 2 GB)", 477 <= memory <= 1907)

    def their_speed(self, streams: int, cache: str | None) -> str:
        """On a GPU, a static cache makes generate() compile the decoding step."""
        ids = self.encoder.encode(self.body(4, 1)["prompt"]).ids
        inputs = torch.tensor([ids] * streams, device=self.device)
        length = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
        times = []
        for _ in range(4):
            start = time.perf_counter()
            self.model.generate(inputs, **length, do_sample=False, cache_implementation=cache).cpu()
            times.append(time.perf_counter() - start)
        return f"{streams * NEW_TOKENS / min(times):.0f} Tokens/s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary")
    parser.add_argument("--device", default="cuda", help="cuda, cuda:N or cpu")
    parser.add_argument("--model", default=GPT2, help="a Hub id, a folder, or 'random'")
    parser.add_argument("--streams", type=int, nargs="*", default=[1, 16, 128], help="for speed")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    args = parser.parse_args()
    if args.device != "cpu" and not torch.cuda.is_available():
        sys.exit("PyTorch sees no GPU: check nvidia-smi, or use --device cpu")
    torch.set_grad_enabled(False)
    torch.set_float32_matmul_precision("highest")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    with tempfile.TemporaryDirectory() as scratch:
        gpt2 = Check(args.binary, find_checkpoint(args.binary, args.model, scratch), args.device)

        checks = [gpt2]

        def made(family: str, sizes: dict[str, int], dtype: Any = torch.float32) -> Check:
            folder = f"{scratch}/{len(checks)}"
            random_checkpoint(folder, transformers.AutoConfig.for_model(family, **sizes), dtype)
            checks.append(Check(args.binary, folder, args.device))
            return checks[-1]

        qwen3 = made("qwen3", QWEN3)
        made("llama", LLAMA, torch.float16)
        if "exact" in args.parts:
            for check in checks:
                check.equality(SHAPES, max(args.streams, default=128))
        for kernels in filter(KERNELS.__contains__, args.parts):
            for check in (qwen3, gpt2) if kernels == "reference" else checks:
                check.correctness(kernels)
            gpt2.our_speeds(kernels, args.streams)
        if "large" in args.parts:
            large = made("qwen3", LARGE, torch.bfloat16)
            large.equality([(LONG_PROMPT, 8)], min(16, max(args.streams, default=16)))
            for kernels in ("exact", "tuned"):
                large.large(kernels)
        for kernels in ("exact", "tuned") if "sanitizer" in args.parts else ():
            qwen3.sanitize(kernels, "memcheck", "racecheck", "synccheck")
            gpt2.sanitize(kernels, "memcheck")
    passed = all(check.passed for check in checks)
    print("PASSED" if passed else "FAILED", flush=True)
    for cache, label in ((None, "eager"), ("static", "compiled with a static cache")):
        for streams in args.streams if "transformers" in args.parts else ():
            print(f"transformers {label}, {streams} streams: {gpt2.their_speed(streams, cache)}")
    sys.exit(0 if passed else 1)


if __name__ == "__main__":
    main()
