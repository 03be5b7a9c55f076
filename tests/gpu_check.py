"""Compare a prebuilt binary with transformers on one GPU: python tests/gpu_check.py BINARY

Needs only PyTorch and transformers. It checks logprobs, then reports the speed of both, our GPU
memory and the GPU's utilisation. Where GPT-2 cannot be had, it makes a seeded random checkpoint of
the same shape. `--device cpu` runs the same comparison without a GPU. Exits 1 if a check fails.
"""

import argparse
import json
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import tokenizers
import torch
import transformers

GPT2 = "openai-community/gpt2"
TOLERANCE = 1e-3
WORDS = ["river", "stone", "market", "seven", "quietly", "the", "of", "opened", "light", "and"]

# (Prompt Tokens, Max Tokens): one Token, block edges, a long Prompt, and the last position.
SHAPES = [(1, 24), (4, 64), (15, 20), (16, 20), (17, 20), (200, 16), (1016, 8)]


def random_checkpoint(folder: str) -> None:
    """GPT-2's shape. At the usual initial scale the output is one Token repeated, which would hide
    a broken mask, so the blocks are made strong enough to outweigh the embedding."""
    torch.manual_seed(0)
    model: Any = transformers.GPT2LMHeadModel(transformers.GPT2Config())
    for name, parameter in model.named_parameters():
        is_gain = "ln_" in name and name.endswith("weight")
        parameter.normal_(1.0 if is_gain else 0.0, 0.1 if "wte" in name or "wpe" in name else 0.05)
    model.save_pretrained(folder)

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
    random_checkpoint(scratch)
    return scratch


def call(url: str, body: dict[str, Any] | None = None) -> Any:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(url, json.dumps(body).encode() if body else None, timeout=300) as response:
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


def nvidia_smi(field: str, device: str) -> float:
    uuid = f"GPU-{torch.cuda.get_device_properties(device).uuid}"
    query = ["nvidia-smi", f"--id={uuid}", f"--query-gpu={field}", "--format=csv,noheader,nounits"]
    return float(subprocess.check_output(query))


class Check:
    def __init__(self, folder: str, device: str) -> None:
        self.device = device
        self.encoder = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        self.model = model.to(device).eval()
        self.passed = True

    def report(self, what: str, passed: bool) -> None:
        print(f"{'ok  ' if passed else 'FAIL'} {what}", flush=True)
        self.passed &= passed

    def prompt(self, tokens: int) -> str:
        text = " ".join(random.Random(tokens).choices(WORDS, k=tokens))
        return str(self.encoder.decode(self.encoder.encode(text).ids[:tokens]))

    def parity(self, url: str, label: str, shapes: list[tuple[int, int]]) -> None:
        """Scores our Tokens with transformers, so that a near tie cannot derail the comparison."""
        seen: list[int] = []
        for length, max_tokens in shapes:
            body = {"prompt": self.prompt(length), "max_tokens": max_tokens}
            ours = call(url, {**body, "logprobs": True})
            ids = ours["token_ids"]
            seen += ids
            sequence = self.encoder.encode(body["prompt"]).ids + ids
            logits = self.model(torch.tensor([sequence], device=self.device)).logits
            rows = logits[0, -len(ids) - 1 :].log_softmax(-1).cpu()
            stopped = ours["finish_reason"] == "stop"
            picks = [*ids, self.model.config.eos_token_id] if stopped else ids
            theirs = rows[range(len(picks)), picks]
            behind = (rows[: len(picks)].max(-1).values - theirs).max().item()
            error = max(
                (abs(a - b) for a, b in zip(ours["logprobs"], theirs.tolist())), default=0.0
            )
            self.report(
                f"{label}, {length} + {len(ids)} Tokens: logprob error {error:.1e}, "
                f"behind the best by {behind:.1e}",
                error <= TOLERANCE and behind <= TOLERANCE and call(url, body)["token_ids"] == ids,
            )
        self.report(
            f"{label}: {len(set(seen))} different Tokens in {len(seen)}", len(set(seen)) >= 8
        )

    def our_speed(self, url: str, seconds: float) -> float:
        tokens, start = 0, time.perf_counter()
        while time.perf_counter() - start < seconds:
            tokens += call(url, {"prompt": self.prompt(4), "max_tokens": 64})["tokens_generated"]
        return tokens / (time.perf_counter() - start)

    def their_speed(self) -> float:
        inputs = torch.tensor([self.encoder.encode(self.prompt(4)).ids], device=self.device)
        times = []
        for _ in range(3):
            start = time.perf_counter()
            self.model.generate(inputs, min_new_tokens=64, max_new_tokens=64, do_sample=False).cpu()
            times.append(time.perf_counter() - start)
        return 64 / min(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("binary")
    parser.add_argument("--device", default="cuda", help="cuda, cuda:N or cpu")
    parser.add_argument("--model", default=GPT2, help="a Hub id, a folder, or 'random'")
    args = parser.parse_args()
    on_gpu = args.device != "cpu"
    if on_gpu and not torch.cuda.is_available():
        sys.exit("PyTorch sees no GPU: check nvidia-smi, or use --device cpu")
    torch.set_grad_enabled(False)
    torch.set_float32_matmul_precision("highest")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    with tempfile.TemporaryDirectory() as scratch:
        folder = find_checkpoint(args.binary, args.model, scratch)
        check = Check(folder, args.device)
        command = [
            args.binary,
            "--model",
            folder,
            "--device",
            args.device,
            "--kernels",
            "reference",
        ]
        with serve([*command, "--no-kv-cache"]) as url:
            check.parity(url, "no KV Cache", SHAPES[2:5])
        with serve(command) as url:
            check.parity(url, "KV Cache", SHAPES)
            load = []
            with ThreadPoolExecutor(1) as client:
                speed = client.submit(check.our_speed, url, 5.0)
                while on_gpu and not speed.done():
                    time.sleep(0.2)
                    load.append(nvidia_smi("utilization.gpu", args.device))
            memory = nvidia_smi("memory.used", args.device) if on_gpu else 0.0
        if on_gpu:
            time.sleep(1)  # the driver frees a dead process's memory a moment later
            memory -= nvidia_smi("memory.used", args.device)
            check.report(f"GPU memory: {memory:.0f} MiB (0.5 to 2 GB)", 477 <= memory <= 1907)
            print(f"GPU utilisation: {statistics.median(load):.0f}% (the aim is above 60%)")
        else:
            print("SKIPPED: GPU memory and utilisation, because the device is the CPU")
        ours, theirs = speed.result(), check.their_speed()
        print(f"Tokens a second, one stream: ours {ours:.1f}, transformers {theirs:.1f}")
    print("PASSED" if check.passed else "FAILED")
    sys.exit(0 if check.passed else 1)


if __name__ == "__main__":
    main()
