"""Stored responses, which two replicas share through Valkey."""

import pytest
import requests
from conftest import FIXTURES
from fleet import Fleet, key_of, until

USER = {"role": "user", "content": "Hi"}


class Storing(Fleet):
    def create(self, tenant, replica=0, padding=0, **fields):
        body = {"input": "Hi", "max_output_tokens": 3, "metadata": {"a": "a" * padding}} | fields
        return self.post(tenant, body, "/v1/responses", replica)

    def status(self, tenant, replica, response, method="GET"):
        url = f"{self.urls[replica]}/v1/responses/{response['id']}"
        return requests.request(method, url, headers=key_of(tenant)).status_code

    def refer(self, tenant, replica, response):
        reference = {"type": "item_reference", "id": response["output"][0]["id"]}
        return self.create(tenant, replica, input=[USER, reference], store=False).status_code


@pytest.fixture
def fleet(tmp_path):
    flags = ["--model", FIXTURES / "tiny/llama", "--response-store-mb", "1"]
    with Storing(tmp_path, {"a": "", "b": ""}, *flags) as fleet:
        yield fleet


def test_a_response_is_private_and_outlives_its_replica_until_it_is_deleted(fleet):
    fleet.create("a", store=False).raise_for_status()
    assert not fleet.ask_valkey("KEYS", "*responses*")
    first = fleet.create("a").json()
    fleet.replicas[0].kill()
    continued = [fleet.create(tenant, 1, previous_response_id=first["id"]) for tenant in "ab"]
    assert [answer.status_code for answer in continued] == [200, 404]
    assert [fleet.refer(tenant, 1, first) for tenant in "ab"] == [200, 404]
    assert [fleet.status(tenant, 1, first, "DELETE") for tenant in "baa"] == [404, 200, 404]
    assert (fleet.status("a", 1, first), fleet.refer("a", 1, first)) == (404, 404)


def test_a_tenant_that_fills_the_store_or_valkey_evicts_only_its_own(fleet):
    first = fleet.create("a", padding=100_000).json()
    fleet.create("b", padding=1_000_000).raise_for_status()
    large = [fleet.create("b", at % 2, padding=300_000).json() for at in range(4)]
    assert [fleet.status("b", 1, response) for response in large] == [404, 200, 200, 200]
    assert int(fleet.ask_valkey("HGET", "vllm_inferencer:{responses}", "bytes")) <= 1 << 20

    fleet.ask_valkey("CONFIG", "SET", "maxmemory", "1")
    kept_locally = fleet.create("b", padding=900_000).json()
    assert fleet.status("b", 0, kept_locally) == 200
    assert (fleet.status("a", 1, first), fleet.refer("a", 1, first)) == (200, 200)


def test_all_expires_but_an_item_in_use(fleet):
    fleet.replicas[0].kill()
    fleet.replicas[0].wait()
    fleet.start_replica(0, "--response-store-ttl", "3")
    used, unused = (fleet.create("a").json() for _ in range(2))
    until(lambda: fleet.refer("a", 0, used) == 200 and fleet.status("a", 1, unused) == 404)
    assert [fleet.refer("a", 0, response) for response in (used, unused)] == [200, 404]
    until(lambda: not fleet.ask_valkey("KEYS", "*responses*"))
