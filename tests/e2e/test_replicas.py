"""What holds for a fleet while its parts restart, stall and die."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
from conftest import FIXTURES, cases
from fleet import Fleet, answer_of, await_more, load, until

CASES = cases("gpt2_greedy.jsonl")
TINY = ["--model", FIXTURES / "tiny/plain"]
ROOMY = "requests_per_minute = 1_000_000\nconcurrent_requests = 100\ntoken_budget = 1_000_000_000"
FOR_YEARS = "budget_seconds = 4_000_000_000"
TEN_TOKENS = {"prompt": [1, 2], "max_tokens": 8, "ignore_eos": True}


def right_answers(fleet):
    def ask(chance):
        case, count = chance.choice(CASES), chance.randint(1, 12)
        body = {"prompt": case["prompt"], "max_tokens": count, "stream": chance.random() < 0.5}
        assert answer_of(fleet.post("a", body))["token_ids"] == case["token_ids"][:count]

    return ask


def statuses(fleet, tenant, replicas, body=TEN_TOKENS):
    return [fleet.post(tenant, body, "/v1/completions", at).status_code for at in replicas]


def test_a_rolling_restart_loses_no_request(tmp_path):
    with Fleet(tmp_path, {"a": ROOMY}) as fleet, load(6, right_answers(fleet)):
        assert requests.get(f"{fleet.url}/metrics").status_code == 404
        for index in (0, 1):
            until(lambda at=index: fleet.metric(at, "vllm:num_requests_running") > 0)
            fleet.replicas[index].terminate()
            assert fleet.replicas[index].wait() == 0
            fleet.start_replica(index)
            until(lambda at=index: fleet.served(at) >= 3)


def test_quotas_hold_across_both_replicas(tmp_path):
    tenants = {
        "budget": f"token_budget = 205\n{FOR_YEARS}",
        "rate": "requests_per_minute = 15",
        "single": "concurrent_requests = 1",
    }
    with Fleet(tmp_path, tenants, *TINY) as fleet, ThreadPoolExecutor(8) as clients:

        def served(tenant):
            found = list(clients.map(lambda _: statuses(fleet, tenant, [None])[0], range(60)))
            assert set(found) == {200, 429}
            assert all(line["level"] == "INFO" for at in (0, 1) for line in fleet.log(at))
            return found.count(200)

        assert served("budget") == 20 and fleet.served(0) > 0 and fleet.served(1) > 0
        # It ends at once, so 2 of the 5 Tokens set aside come back.
        ending = TEN_TOKENS | {"max_tokens": 3, "ignore_eos": False, "logit_bias": {"0": 100}}
        assert statuses(fleet, "budget", [0, 1], ending) == [200, 429]
        assert statuses(fleet, "budget", [1, 0], TEN_TOKENS | {"max_tokens": 0}) == [200, 429]

        assert served("rate") == 15

        for stream in (False, True):
            found = statuses(fleet, "single", [0, 1] * 25, TEN_TOKENS | {"stream": stream})
            assert found == [200] * 50, "one at a time is never too many"


def test_the_limits_of_users_and_of_everybody_hold_across_both_replicas(tmp_path):
    everybody = f"[global]\nrequests_per_minute = 6\ntoken_budget = 50\n{FOR_YEARS}"
    with Fleet(tmp_path, {"a": "user_requests_per_minute = 2", "b": everybody}, *TINY) as fleet:
        ada = TEN_TOKENS | {"user": "ada@example.com"}
        assert statuses(fleet, "a", [0, 1, 0, 1], ada) == [200, 200, 429, 429]
        assert statuses(fleet, "a", [1], TEN_TOKENS | {"user": "bob"}) == [200]
        assert statuses(fleet, "b", [0, 0, 1], ada) == [200, 200, 429]
        free = [fleet.post("b", {"prompt": "a"}, "/tokenize", at) for at in (1, 0)]
        assert free[0].ok and "the whole service may make 6" in free[1].text
        assert "example" not in fleet.ask_valkey("KEYS", "*")


def test_a_minute_slides_across_both_replicas(tmp_path):
    with Fleet(tmp_path, {"acme": "requests_per_minute = 4"}, *TINY) as fleet:
        assert statuses(fleet, "acme", [0] * 4) == [200] * 4
        assert int(fleet.post("acme", TEN_TOKENS, replica=1).headers["retry-after"]) > 45
        # As if 60 s had passed since the first request.
        log = "vllm_inferencer:{tenant:acme}:requests:log"
        fleet.ask_valkey("ZINCRBY", log, "-60000", fleet.ask_valkey("ZRANGE", log, "0", "0"))
        assert statuses(fleet, "acme", [1, 1]) == [200, 429]


def test_a_refused_request_does_not_count_on_either_replica(tmp_path):
    limits = f"requests_per_minute = 3\ntoken_budget = 25\n{FOR_YEARS}"
    with Fleet(tmp_path, {"acme": limits}, *TINY) as fleet:
        assert statuses(fleet, "acme", [0, 1, 0, 1]) == [200, 200, 429, 429]
        assert statuses(fleet, "acme", [0], TEN_TOKENS | {"max_tokens": 1}) == [200]


def test_what_a_request_holds_is_shared_and_comes_back_from_a_killed_replica(tmp_path):
    limits = f"concurrent_requests = 1\ntoken_budget = 600\n{FOR_YEARS}"
    with Fleet(tmp_path, {"a": limits}, "--no-kv-cache") as fleet:
        endless = {"prompt": "Once upon a time", "max_tokens": 512, "stream": True}
        with fleet.post("a", endless, replica=0, stream=True):
            assert statuses(fleet, "a", [1]) == [429]
        until(lambda: statuses(fleet, "a", [1]) == [200])
        with fleet.post("a", endless, replica=0, stream=True):
            time.sleep(11)  # longer than a lease
            assert statuses(fleet, "a", [1]) == [429]
            fleet.replicas[0].kill()
            until(lambda: fleet.post("a", endless, replica=1, stream=True).status_code == 200)


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "stalled"])
def test_no_request_fails_without_valkey_and_sharing_resumes(tmp_path, blow):
    budget = f"token_budget = 20\n{FOR_YEARS}"
    tenants = {"a": ROOMY, "during": budget, "after": budget}
    with Fleet(tmp_path, tenants, "--response-cache-ttl", "1") as fleet:
        with load(6, right_answers(fleet)) as results:
            await_more(results, 10)
            fleet.valkey.send_signal(blow)
            fleet.await_circuits(is_open=True)
            await_more(results, 10)
            assert statuses(fleet, "during", [0, 0, 0]) == [200, 200, 429]
            if blow == signal.SIGKILL:
                fleet.start_valkey()
            else:
                fleet.valkey.send_signal(signal.SIGCONT)
            fleet.await_circuits(is_open=False)
            await_more(results, 10)
        assert statuses(fleet, "after", [0, 1, 0, 1]) == [200, 200, 429, 429]
        assert "password" not in fleet.log_path(0).read_text()


def test_a_command_that_runs_after_its_time_out_leaves_nothing_held(tmp_path):
    tenants = {"a": "concurrent_requests = 1", "b": f"token_budget = 100\n{FOR_YEARS}"}
    short = TEN_TOKENS | {"max_tokens": 90, "ignore_eos": False, "logit_bias": {"0": 100}}
    with Fleet(tmp_path, tenants, *TINY) as fleet:
        fleet.valkey.send_signal(signal.SIGSTOP)
        assert statuses(fleet, "a", [0]) + statuses(fleet, "b", [1], short) == [200, 200]
        fleet.valkey.send_signal(signal.SIGCONT)
        fleet.await_circuits(is_open=False)
        time.sleep(0.5)  # far less than a lease
        assert statuses(fleet, "a", [1]) + statuses(fleet, "b", [0, 0, 0], short) == [200] * 3 + [
            429
        ]


def test_a_valkey_that_is_only_slow_is_left_out(tmp_path):
    with Fleet(tmp_path, {"a": ROOMY}, *TINY) as fleet:

        def dawdle(_):
            fleet.valkey.send_signal(signal.SIGSTOP)
            time.sleep(0.15)
            fleet.valkey.send_signal(signal.SIGCONT)
            time.sleep(0.001)

        with load(1, dawdle):
            until(lambda: "keeps taking over 50 ms" in fleet.log_path(0).read_text())
        fleet.await_circuits(is_open=False)


def test_a_full_valkey_shrinks_the_cache_and_keeps_the_quotas(tmp_path):
    tenants = {"a": "", "b": f"token_budget = 20\n{FOR_YEARS}"}
    with Fleet(tmp_path, tenants, *TINY, "--response-cache-ttl", "600") as fleet:

        def cached_bytes(seeds):
            for seed in seeds:
                assert statuses(fleet, "a", [0], TEN_TOKENS | {"seed": seed}) == [200]
            return int(fleet.ask_valkey("HGET", "vllm_inferencer:{cache}", "bytes"))

        before = cached_bytes(range(20))
        fleet.ask_valkey("CONFIG", "SET", "maxmemory", "1")
        assert cached_bytes(range(20, 25)) < before
        time.sleep(1.5)  # for a probe
        assert statuses(fleet, "b", [0, 1, 0, 1]) == [200, 200, 429, 429]
        assert all(line["level"] == "INFO" for line in fleet.log(0))


def test_retries_after_a_kill_get_the_same_bits_from_the_other_replica(tmp_path):
    bodies = [
        {"prompt": case["prompt"], "max_tokens": 24, "logprobs": True, "stream": True}
        | ({"temperature": 0.9, "seed": index} if index % 2 else {})
        for index, case in enumerate(CASES[:6])
    ]

    def bits(response):
        answer = answer_of(response)
        return answer["token_ids"], answer["logprobs"]

    with Fleet(tmp_path, {"a": ROOMY}) as fleet:
        from_the_victim = [bits(fleet.post("a", body, replica=0)) for body in bodies]
        streams = [fleet.post("a", body, stream=True) for body in bodies]
        fleet.replicas[0].kill()
        retries = 0
        for stream, body, expected in zip(streams, bodies, from_the_victim):
            try:
                answer = bits(stream)
            except requests.exceptions.ChunkedEncodingError:
                answer, retries = bits(fleet.post("a", body)), retries + 1
            assert answer == expected
        assert retries > 0


def test_the_response_cache_is_shared_bounded_and_only_for_the_same_model(tmp_path):
    flags = [*TINY, "--response-cache-ttl", "600", "--response-cache-mb", "1"]
    with Fleet(tmp_path, {"a": "", "b": ""}, *flags) as fleet:

        def lookup(replica, seed=0, tenant="a"):
            body = {"prompt": [1], "max_tokens": 100, "ignore_eos": True, "logprobs": 20}
            response = fleet.post(tenant, body | {"seed": seed}, "/v1/completions", replica)
            return response.headers["x-cache"], response.json()["choices"]

        result, choices = lookup(0)
        assert result == "miss" and lookup(1) == ("hit", choices)
        assert lookup(1, tenant="b") == ("miss", choices)

        assert all(lookup(seed % 2, seed)[0] == "miss" for seed in range(1, 40))
        size = fleet.ask_valkey("HGET", "vllm_inferencer:{cache}", "bytes")
        assert 900_000 < int(size) <= 1 << 20
        assert [lookup(0, 39)[0], lookup(0, 1)[0]] == ["hit", "miss"]

        fleet.replicas[1].kill()
        fleet.replicas[1].wait()
        fleet.start_replica(1, "--threads", "2")
        assert lookup(1, 39)[0] == "hit"
        fleet.replicas[1].kill()
        fleet.replicas[1].wait()
        fleet.flags[fleet.flags.index(TINY[1])] = FIXTURES / "tiny/options"
        fleet.start_replica(1, "--response-cache-ttl", "0.2")
        assert lookup(1, 39)[0] == "miss"
        time.sleep(0.3)
        assert [lookup(1, 39)[0], lookup(0, 39)[0]] == ["miss", "hit"]
