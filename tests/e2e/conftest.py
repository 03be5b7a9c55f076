"""Servers on free loopback ports, for real clients to call. Run these through `make e2e`."""

import json
import os
import re
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests/fixtures"
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target"))
BINARY = os.environ.get("BINARY", TARGET / "debug/vllm_inferencer")
TOOLS = Path(os.environ.get("TOOLS", Path.home() / ".cache/vllm_inferencer"))
GPT2 = "openai-community/gpt2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

os.environ["NO_PROXY"] = "127.0.0.1"


def cases(name):
    return [json.loads(line) for line in (FIXTURES / name).read_text("utf-8").splitlines()]


def tool(name):
    return TOOLS / "servers/bin" / name


def environment(variables):
    own = {k: v for k, v in os.environ.items() if not k.startswith(("INFERENCER_", "OTEL_"))}
    return own | (variables or {})


@contextmanager
def start(log, *flags, variables=None):
    """Gives the process and its URL once it is ready."""
    command, env = [BINARY, "--port", "0", "--device", "cpu", *flags], environment(variables)
    with log.open("w") as sink, subprocess.Popen(command, stderr=sink, env=env) as server:
        try:
            deadline = time.monotonic() + 600
            while "serving" not in log.read_text():
                assert server.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.05)
            yield server, re.search(r'listening on ([^\s"]+)', log.read_text())[1]
            assert "internal error" not in log.read_text(), log.read_text()
        finally:
            server.kill()


@contextmanager
def serve(folder, *flags, variables=None):
    with start(folder / "server.log", *flags, variables=variables) as (server, url):
        yield url
        assert server.poll() is None


@pytest.fixture(scope="session")
def gpt2(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("gpt2")) as url:
        yield url


@pytest.fixture(scope="session")
def smollm2(tmp_path_factory):
    with serve(tmp_path_factory.mktemp("smollm2"), "--model", SMOLLM2) as url:
        yield url
