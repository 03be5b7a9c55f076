"""The engines under test behind one interface. Each lives in a process of its own."""

import http.client
import json
import multiprocessing
import os
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import models
from models import GPT2

BINARY = os.environ.get(
    "BINARY", str(Path(__file__).parent.parent / "target/release/vllm_inferencer")
)
THREADS = len(os.sched_getaffinity(0))

# Continues all the Prompts at once, greedily, for so many Tokens, and returns the generated ids.
Generate = Callable[[list[str], int], list[list[int]]]
Engines = Mapping[str, AbstractContextManager[Generate]]

OURS = "vllm_inferencer"
CT2 = "CTranslate2 FP32"
LLAMA = "llama.cpp F32"


@dataclass(frozen=True)
class Server:
    port: int
    pid: int

    def connect(self) -> http.client.HTTPConnection:
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=600)

    def post(self, path: str, body: dict[str, Any]) -> Any:
        connection = self.connect()
        connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
        response = connection.getresponse()
        text = response.read()
        connection.close()
        if response.status != 200:
            raise RuntimeError(f"{path} answered {response.status}: {text!r}")
        return json.loads(text)

    def is_ready(self) -> bool:
        connection = self.connect()
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        except OSError:
            return False
        finally:
            connection.close()


@contextmanager
def serve(*command: str) -> Iterator[Server]:
    """Runs `command` as a server on a free loopback port."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    full = [*command, "--host", "127.0.0.1", "--port", str(port)]
    with subprocess.Popen(full, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            server = Server(port, process.pid)
            deadline = time.monotonic() + 600
            while not server.is_ready():
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError(f"did not start: {' '.join(full)}")
                time.sleep(0.05)
            yield server
        finally:
            process.kill()


def one_client_each(ask: Callable[[str, int], list[int]]) -> Generate:
    def generate(prompts: list[str], tokens: int) -> list[list[int]]:
        with ThreadPoolExecutor(len(prompts)) as clients:
            return list(clients.map(lambda prompt: ask(prompt, tokens), prompts))

    return generate


@contextmanager
def ours(*flags: str, binary: str = BINARY, logprobs: bool = False) -> Iterator[Generate]:
    with serve(binary, "--device", "cpu", *flags) as server:

        def ask(prompt: str, tokens: int) -> list[int]:
            body = {"prompt": prompt, "max_tokens": tokens, "logprobs": logprobs}
            response = server.post("/generate", body)
            assert not response.get("cached_tokens"), "a cache hit would flatter us"
            return list(response["token_ids"])

        yield one_client_each(ask)


def llama_server(model: str, precision: str, *flags: str) -> AbstractContextManager[Server]:
    command = [str(models.TOOLS / "llama-server"), "--threads", str(THREADS)]
    command += ["--model", str(models.gguf_file(model, precision)), "--cache-ram", "0"]
    return serve(*command, *flags)


@contextmanager
def llama_cpp(model: str, precision: str, slots: int, *flags: str) -> Iterator[Generate]:
    sizes = ["--parallel", str(slots), "--ctx-size", str(1024 * slots)]
    settings = {
        "temperature": 0,
        "top_k": 1,
        "cache_prompt": False,
        "ignore_eos": True,
        "return_tokens": True,
    }
    with llama_server(model, precision, *sizes, *flags) as server:
        yield one_client_each(
            lambda prompt, tokens: server.post(
                "/completion", {"prompt": prompt, "n_predict": tokens, **settings}
            )["tokens"]
        )


@cache
def tokenizer(model: str = GPT2) -> Any:
    from tokenizers import Tokenizer

    return Tokenizer.from_pretrained(model)


@cache
def ctranslate2_model(model: str, compute_type: str) -> Any:
    import ctranslate2

    folder = str(models.ctranslate2_folder(model))
    return ctranslate2.Generator(folder, compute_type=compute_type, intra_threads=THREADS)


def ctranslate2_generate(
    model: str, compute_type: str, prompts: list[str], tokens: int
) -> list[list[int]]:
    results = ctranslate2_model(model, compute_type).generate_batch(
        [tokenizer(model).encode(prompt).tokens for prompt in prompts],
        min_length=tokens,
        max_length=tokens,
        include_prompt_in_result=False,
    )
    return [result.sequences_ids[0] for result in results]


@cache
def transformers_model(name: str, dtype: str) -> tuple[Any, Any]:
    import torch
    import transformers

    torch.set_num_threads(THREADS)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    encoder = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    encoder.pad_token = encoder.eos_token
    return encoder, transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).eval()


def transformers_generate(
    name: str, dtype: str, prompts: list[str], tokens: int
) -> list[list[int]]:
    encoder, model = transformers_model(name, dtype)
    inputs = encoder(prompts, return_tensors="pt", padding=True)
    ids = model.generate(**inputs, min_new_tokens=tokens, max_new_tokens=tokens, do_sample=False)
    generated: list[list[int]] = ids[:, -tokens:].tolist()
    return generated


@contextmanager
def library(
    generate: Callable[[str, str, list[str], int], list[list[int]]], model: str, precision: str
) -> Iterator[Generate]:
    """A peer that is a Python library, called directly: it pays for no HTTP."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as worker:
        yield lambda prompts, tokens: worker.submit(
            generate, model, precision, prompts, tokens
        ).result()


def llama_cpp_forms(model: str, precision: str, slots: int, ngram_drafts: int) -> Engines:
    """llama.cpp as it comes, and with its n-gram speculation at the best length that we found."""
    name = f"llama.cpp {precision.upper()}"
    forms = {name: llama_cpp(model, precision, slots)}
    if ngram_drafts:
        flags = ["--spec-type", "ngram-simple", "--spec-ngram-simple-size-n", "3"]
        flags += ["--spec-ngram-simple-size-m", str(ngram_drafts)]
        forms[f"{name}, n-gram drafts"] = llama_cpp(model, precision, slots, *flags)
    return forms


def fp32_peers(slots: int, ngrams: bool = False, model: str = GPT2) -> Engines:
    return {
        CT2: library(ctranslate2_generate, model, "float32"),
        **llama_cpp_forms(model, "f32", slots, 8 if ngrams else 0),
        "transformers FP32": library(transformers_generate, model, "float32"),
    }


def int8_peers(slots: int, ngrams: bool = False) -> Engines:
    return {
        "CTranslate2 int8": library(ctranslate2_generate, GPT2, "int8"),
        **llama_cpp_forms(GPT2, "q8_0", slots, 3 if ngrams else 0),
    }
