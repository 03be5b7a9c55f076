"""A long mixed load on a fleet: SOAK_MINUTES=15 make e2e ARGS='-s -k soak'"""

import os
import re
import socket
import time
from collections import Counter
from pathlib import Path

import pytest
import requests
from conftest import cases
from fleet import Fleet, answer_of, key_of, load, until

MINUTES = int(os.environ.get("SOAK_MINUTES", "0"))
CASES = cases("gpt2_greedy.jsonl")
LIMITS = "requests_per_minute = 100_000\nconcurrent_requests = 64\ntoken_budget = 1_000_000_000"
TENANTS = {"a": LIMITS, "b": LIMITS, "poor": "token_budget = 1"}


def right(fleet, chance):
    """Any stretch of a known Generation, so that few requests repeat."""
    case, start = chance.choice(CASES), chance.randrange(48)
    ids, count = case["prompt_ids"] + case["token_ids"][:start], chance.randint(1, 16)
    body = {"prompt": ids, "max_tokens": count, "temperature": 0, "echo": True}
    response = fleet.post(chance.choice("ab"), body, "/v1/completions")
    whole = {"tokens": case["prompt_ids"] + case["token_ids"][: start + count]}
    expected = fleet.post("a", whole, "/detokenize").json()["prompt"]
    assert response.json()["choices"][0]["text"].rstrip("\ufffd") == expected.rstrip("\ufffd")


def streamed(fleet, chance):
    case, count = chance.choice(CASES), chance.randint(1, 32)
    body = {"prompt": case["prompt"], "max_tokens": count, "stream": True}
    answer = answer_of(fleet.post("a", body | {"logprobs": chance.random() < 0.5}))
    assert answer["token_ids"] == case["token_ids"][:count]


def disconnected(fleet, chance):
    body = {"prompt": "Once", "max_tokens": 500, "stream": True, "temperature": 1, "seed": 1}
    with fleet.post("b", body | {"seed": chance.getrandbits(32)}, stream=True) as response:
        assert response.status_code == 200
        time.sleep(chance.random() / 4)


def abandoned(fleet, chance):
    with socket.create_connection(("127.0.0.1", chance.choice(fleet.ports))) as half:
        head = "POST /generate HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer b-key\r\n"
        half.sendall(f"{head}Content-Length: 99999\r\n\r\n{'x' * 50_000}".encode())


def refused(fleet, chance):
    tenant, body, status = chance.choice(
        [
            ("a", b"{", 400),
            ("a", chance.randbytes(5000), 400),
            ("a", b'{"prompt": "a", "max_tokens": 9999}', 400),
            ("a", b'{"prompt": "%b"}' % (b"a " * 2000), 400),
            ("a", b" " * (3 << 20), 413),
            (f"stranger{chance.random()}", b"{}", 401),
            ("poor", b'{"prompt": "a"}', 429),
        ]
    )
    url = f"{chance.choice(fleet.urls)}/generate"
    assert requests.post(url, body, headers=key_of(tenant)).status_code == status


def resident_mib(process):
    return (
        int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) >> 10
    )


@pytest.mark.skipif(MINUTES < 3, reason="SKIPPED: the soak, which needs SOAK_MINUTES of 3 or more")
def test_soak(tmp_path):
    with Fleet(tmp_path, TENANTS, "--response-cache-ttl", "30") as fleet:

        def ask(chance):
            [kind] = chance.choices(
                [right, streamed, disconnected, abandoned, refused], [3, 2, 2, 1, 4]
            )
            kind(fleet, chance)
            return kind.__name__

        memory = []
        with load(12, ask) as results:
            for minute in range(MINUTES):
                time.sleep(60)
                memory.append([resident_mib(replica) for replica in fleet.replicas])
                print(f"minute {minute + 1}: {len(results)} requests, {memory[-1]} MiB", flush=True)
        print(Counter(results))
        # The first third fills the KV pool.
        for sizes in zip(*memory[MINUTES // 3 :]):
            assert max(sizes) <= 1.03 * min(sizes)
        for index in (0, 1):
            until(lambda at=index: fleet.metric(at, "vllm:num_requests") == 0)
            until(lambda at=index: fleet.metric(at, "vllm:kv_cache_usage_perc") == 0)
            assert not [line for line in fleet.log(index) if line["level"] == "ERROR"]
        until(lambda: not fleet.ask_valkey("KEYS", "*:leases"))
