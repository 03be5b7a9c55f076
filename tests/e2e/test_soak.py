"""A long mixed load on a fleet: SOAK_MINUTES=15 make e2e ARGS='-s -k soak'"""

import json
import os
import re
import socket
import time
from collections import Counter
from pathlib import Path

import jsonschema
import pytest
import requests
from conftest import cases
from fleet import Fleet, answer_of, key_of, load, until

MINUTES = int(os.environ.get("SOAK_MINUTES", "0"))
CASES = cases("gpt2_greedy.jsonl")
LIMITS = "requests_per_minute = 100_000\nconcurrent_requests = 64\ntoken_budget = 1_000_000_000"
TENANTS = {
    "a": f'{LIMITS}\npriority = "high"\nuser_requests_per_minute = 100_000',
    "b": f'{LIMITS}\npriority = "low"',
    "poor": "token_budget = 1\n[global]\nrequests_per_minute = 1_000_000",
}
# So small that sequences are preempted, for blocks and for another tenant.
CRAMPED = ["--kv-cache-mb", "40", "--max-batch", "4", "--response-cache-ttl", "30"]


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


def structured(fleet, chance):
    """Under more schemas than are kept compiled. Each replica must give the same bits."""
    fields = {"n": {"enum": [chance.randrange(200), "none"]}, "ok": {"type": "boolean"}}
    schema = {"type": "object", "properties": fields, "required": [*fields]}
    body = {"prompt": "JSON:", "temperature": 1, "seed": 1, "user": chance.getrandbits(32)}
    body["structured_outputs"] = {"json": schema | {"additionalProperties": False}}
    one, other = (answer_of(fleet.post(tenant, body))["completion"] for tenant in "ab")
    assert one == other
    jsonschema.validate(json.loads(one), schema)


def wide(fleet, chance):
    """The low tenant asks for far more than the other."""
    case = chance.choice(CASES)
    body = {"prompt": [case["prompt"]] * 4, "max_tokens": 24, "temperature": 0}
    body |= {"return_token_ids": True, "seed": chance.getrandbits(32)}
    choices = fleet.post("b", body, "/v1/completions").json()["choices"]
    assert [choice["token_ids"] for choice in choices] == [case["token_ids"][:24]] * 4


def long(fleet, chance):
    """Two of these do not fit the pool together."""
    body = {"prompt": [chance.randrange(999) for _ in range(270)], "max_tokens": 20}
    answer = fleet.post(chance.choice("ab"), body | {"ignore_eos": True}, "/v1/completions").json()
    assert answer["usage"]["completion_tokens"] == 20


def disconnected(fleet, chance):
    body = {"prompt": "Once", "max_tokens": 500, "stream": True, "temperature": 1, "seed": 1}
    with fleet.post("b", body | {"seed": chance.getrandbits(32)}, stream=True) as response:
        assert response.status_code == 200
        time.sleep(chance.random() / 4)


def abandoned(fleet, chance):
    with socket.create_connection(("127.0.0.1", fleet.ports[0])) as half:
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
    url = f"{fleet.url}/generate"
    assert requests.post(url, body, headers=key_of(tenant)).status_code == status


def resident_mib(process):
    return (
        int(re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) >> 10
    )


@pytest.mark.skipif(MINUTES < 5, reason="SKIPPED: the soak, which needs SOAK_MINUTES of 5 or more")
def test_soak(tmp_path):
    with Fleet(tmp_path, TENANTS, *CRAMPED) as fleet:

        def ask(chance):
            kinds = [right, streamed, structured, wide, long, disconnected, abandoned, refused]
            [kind] = chance.choices(kinds, [6, 4, 2, 2, 1, 4, 2, 8])
            kind(fleet, chance)
            return kind.__name__

        memory = []
        with load(12, ask) as results:
            for minute in range(MINUTES):
                time.sleep(60)
                if minute == 0:
                    fleet.replicas[1].terminate()
                    assert fleet.replicas[1].wait() == 0
                    fleet.start_replica(1)
                memory.append([resident_mib(replica) for replica in fleet.replicas])
                print(f"minute {minute + 1}: {len(results)} requests, {memory[-1]} MiB", flush=True)
        print(Counter(results))
        preemptions = [fleet.metric(index, "preemptions_total") for index in (0, 1)]
        print(f"{preemptions} preemptions")
        assert all(preemptions)
        # The first third, and the restart, fill the caches.
        for sizes in zip(*memory[1 + MINUTES // 3 :]):
            assert max(sizes) <= 1.03 * min(sizes)
        for index in (0, 1):
            until(lambda at=index: fleet.metric(at, "vllm:num_requests") == 0)
            until(lambda at=index: fleet.metric(at, "vllm:kv_cache_usage_perc") == 0)
            until(lambda at=index: fleet.metric(at, "client_memory_bytes") < 1 << 20)
            assert not [line for line in fleet.log(index) if line["level"] == "ERROR"]
        until(lambda: not fleet.ask_valkey("KEYS", "*:leases"))
