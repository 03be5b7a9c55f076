"""HTTPS, against OpenSSL's client."""

import json
import socket
import ssl
import subprocess
from contextlib import ExitStack, suppress
from urllib.parse import urlsplit

import openai
import pytest
import requests
import trustme
from conftest import BINARY, FIXTURES, environment, serve, start
from cryptography.hazmat.primitives import serialization
from fleet import until

TINY = ["--model", FIXTURES / "tiny/llama", "--served-model-name", "m"]


class Files:
    """A certificate for loopback under an intermediate, and a client that trusts only the root."""

    def __init__(self, folder, key_type=trustme.KeyType.ECDSA):
        self.cert, self.key, self.root = (folder / name for name in ("cert", "key", "root"))
        self.flags = ["--tls-cert", self.cert, "--tls-key", self.key]
        self.authority, self.key_type = trustme.CA(key_type=key_type), key_type
        self.authority.cert_pem.write_to_path(self.root)
        self.context = ssl.create_default_context(cafile=self.root)
        self.renew()

    def issue(self):
        issuer = self.authority.create_child_ca(key_type=self.key_type)
        leaf = issuer.issue_cert("127.0.0.1", key_type=self.key_type)
        return b"".join(pem.bytes() for pem in leaf.cert_chain_pems), leaf.private_key_pem.bytes()

    def renew(self):
        chain, key = self.issue()
        self.cert.write_bytes(chain)
        self.key.write_bytes(key)

    def connect(self, url):
        return self.context.wrap_socket(plain(url), server_hostname="127.0.0.1")

    def served(self, url):
        with self.connect(url) as client:
            return client.getpeercert()["serialNumber"]

    def metric(self, url, name):
        lines = requests.get(f"{url}/metrics", verify=self.root).text.splitlines()
        return next(float(line.split()[-1]) for line in lines if line.startswith(name))


def plain(url):
    return socket.create_connection(("127.0.0.1", urlsplit(url).port), timeout=60)


def read_all(client):
    return b"".join(iter(lambda: client.recv(1 << 16), b""))


def post(client, path, body):
    body = json.dumps(body)
    head = f"POST {path} HTTP/1.1\r\nConnection: close\r\nContent-Length: {len(body)}"
    client.sendall(f"{head}\r\n\r\n{body}".encode())


@pytest.fixture
def files(tmp_path):
    return Files(tmp_path)


@pytest.mark.parametrize("key_type", trustme.KeyType)
def test_a_client_streams_over_https_and_plain_http_is_told_why_it_fails(tmp_path, key_type):
    files = Files(tmp_path, key_type)
    with serve(tmp_path, *TINY, *files.flags) as url:
        http = openai.DefaultHttpxClient(verify=files.context)
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", http_client=http)
        ask = {"model": "m", "input": "Hi", "temperature": 0, "max_output_tokens": 30}
        events = client.responses.create(**ask, stream=True)
        text = "".join(event.delta for event in events if event.type.endswith("text.delta"))
        assert text and text == client.responses.create(**ask).output_text

        own = requests.post(f"{url}/tokenize", headers={"Origin": url}, verify=files.root)
        assert own.json()["error"]["code"] == "invalid_json"
        refusal = requests.post(url.replace("https", "http") + "/generate", json={"prompt": "a"})
        assert (refusal.status_code, refusal.json()["error"]["code"]) == (400, "https_required")

        files.context.maximum_version = ssl.TLSVersion.TLSv1_2
        files.context.set_alpn_protocols(["h2", "http/1.1"])
        with files.connect(url) as old:
            assert (old.version(), old.selected_alpn_protocol()) == ("TLSv1.2", "http/1.1")


def test_renewed_files_apply_and_a_half_renewed_pair_keeps_the_old_one(tmp_path, files):
    with serve(tmp_path, *TINY, *files.flags) as url, files.connect(url) as earlier:
        first, (chain, key) = files.served(url), files.issue()
        files.cert.write_bytes(chain)
        until(lambda: files.metric(url, "tls_files_rejected") == 1)
        assert files.served(url) == first
        files.key.write_bytes(key)
        until(lambda: files.served(url) != first)
        assert files.metric(url, "tls_files_rejected") == 0
        post(earlier, "/generate", {"prompt": "a"})
        assert read_all(earlier).startswith(b"HTTP/1.1 200")
    assert "keeping the old certificate" in (tmp_path / "server.log").read_text()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_one_untidy_file_may_hold_the_key_and_the_chain(tmp_path, files, encoding):
    text = f"{files.key.read_text()}\nBag Attributes\n{files.cert.read_text()}"
    files.cert.write_text(text.rstrip(), encoding, newline="\r\n")
    with serve(tmp_path, *TINY, "--tls-cert", files.cert, "--tls-key", files.cert) as url:
        assert files.served(url)


def test_bad_files_are_named_and_never_quoted(files):
    chain, key = files.cert.read_bytes(), files.key.read_bytes()
    locked = serialization.load_pem_private_key(key, None).private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.PKCS8,
        serialization.BestAvailableEncryption(b"passphrase"),
    )
    for contents, words in [
        ((key, chain), ["--tls-cert", "BEGIN CERTIFICATE"]),
        ((chain[:-100], key), ["--tls-cert", "no whole PEM block"]),
        ((chain, files.issue()[1]), ["--tls-key", "not the key"]),
        ((chain, locked), ["--tls-key", "passphrase"]),
    ]:
        files.cert.write_bytes(contents[0])
        files.key.write_bytes(contents[1])
        command = [BINARY, *TINY, "--port", "0", *files.flags]
        outcome = subprocess.run(command, capture_output=True, env=environment({}), timeout=60)
        assert outcome.returncode == 2 and key.splitlines()[1] not in outcome.stderr
        assert all(word in outcome.stderr.decode() for word in words), outcome.stderr


def test_the_time_limit_holds_before_in_and_after_the_handshake(tmp_path, files):
    with serve(tmp_path, *TINY, *files.flags, "--client-timeout", "1") as url:
        silent, stalled, idle, bodiless = plain(url), plain(url), *map(files.connect, [url] * 2)
        stalled.sendall(b"\x16\x03\x01")
        bodiless.sendall(b"POST /generate HTTP/1.1\r\nContent-Length: 9\r\n\r\n")
        assert [read_all(client) for client in (silent, stalled, idle)] == [b""] * 3
        assert bodiless.recv(12) == b"HTTP/1.1 408"


def test_connections_count_against_the_memory_bound(tmp_path, files):
    flags = [*TINY, *files.flags, "--client-memory-mb", "8"]
    with serve(tmp_path, *flags) as url:
        with ExitStack() as stack, suppress(OSError):
            crowd = []
            while len(crowd) < 200:
                crowd.append(stack.enter_context(files.connect(url)))
        # Each takes 96 KiB. Without TLS all 200 would fit.
        assert 50 < len(crowd) < (8 << 10) / 96
        until(lambda: is_free(files, url))


def is_free(files, url):
    with suppress(OSError):
        return files.metric(url, "client_memory_bytes") < 200_000


@pytest.mark.parametrize("reads", [True, False])
def test_draining_waits_for_a_late_reader_but_not_past_the_time_limit(tmp_path, files, reads):
    flags = [*files.flags, "--client-timeout", "30" if reads else "1"]
    with start(tmp_path / "log", *flags) as (server, url), files.connect(url) as client, plain(url):
        # The answer has 13 MB, which is more than the kernel's buffers take.
        post(client, "/detokenize", {"tokens": [10097] * 200_000})
        assert client.recv(12) == b"HTTP/1.1 200"
        server.terminate()
        if reads:
            assert len(json.loads(read_all(client).split(b"\r\n\r\n")[1])["prompt"]) == 12_800_000
        assert server.wait(20) == (0 if reads else 1)
