"""Two replicas behind deploy/nginx.conf, with Valkey, all on loopback."""

import hashlib
import json
import os
import random
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import requests
from conftest import ROOT, start, tool


def free_port():
    """Below those that the kernel hands to clients, so that it is still free after a restart."""
    while True:
        port = random.randrange(20_000, 30_000)
        try:
            with socket.create_server(("127.0.0.1", port)):
                return port
        except OSError:
            pass


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.02)


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def key_of(tenant):
    return {"Authorization": f"Bearer {tenant}-key"}


class Fleet(ExitStack):
    def __init__(self, folder, tenants, *flags):
        """`tenants` gives each one's limits, as TOML."""
        super().__init__()
        self.folder, self.ports, self.replicas = folder, [free_port(), free_port()], [None, None]
        self.valkey_port, self.port = free_port(), free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.urls = [f"http://127.0.0.1:{port}" for port in self.ports]
        with (folder / "tenants.toml").open("w") as file:
            for name, limits in tenants.items():
                digest = hashlib.sha256(f"{name}-key".encode()).hexdigest()
                print(f'[tenants.{name}]\nkey_sha256 = "{digest}"\n{limits}', file=file)
        self.flags = ["--tenants", folder / "tenants.toml", "--log-format", "json"]
        self.flags += ["--redis-url", f"redis://:password@127.0.0.1:{self.valkey_port}/1"]
        self.flags += ["--threads", "1", "--kv-cache-mb", "128", *flags]

    def __enter__(self):
        try:
            self.start_valkey()
            self.start_replica(0)
            self.start_replica(1)
            self.start_nginx()
        except BaseException:
            self.close()
            raise
        return self

    def spawn(self, port, *command):
        process = self.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL))
        self.callback(process.kill)
        until(lambda: listens(port) or process.poll() is not None)
        assert process.poll() is None, command
        return process

    def start_valkey(self):
        flags = ["--bind", "127.0.0.1", "--port", str(self.valkey_port), "--save", ""]
        flags += ["--requirepass", "password"]
        self.valkey = self.spawn(self.valkey_port, tool("valkey-server"), *flags)

    def ask_valkey(self, *command):
        flags = ["-p", str(self.valkey_port), "-a", "password", "--no-auth-warning", "-n", "1"]
        return subprocess.check_output([tool("valkey-cli"), *flags, *command], text=True).strip()

    def start_replica(self, index, *flags):
        flags = [*self.flags, "--port", str(self.ports[index]), *flags]
        self.replicas[index], _ = self.enter_context(start(self.log_path(index), *flags))

    def start_nginx(self):
        site = (ROOT / "deploy/nginx.conf").read_text()
        for written, port in zip((3000, 3001, 3002), (self.port, *self.ports)):
            site = site.replace(f"127.0.0.1:{written}", f"127.0.0.1:{port}")
        kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        paths = "".join(f"{kind}_temp_path {kind};" for kind in kinds)
        head = "daemon off; master_process off; pid nginx.pid; error_log nginx.log; events {}"
        # As root it would look for a group that not every system has.
        head += " user root;" if os.getuid() == 0 else ""
        (self.folder / "nginx.conf").write_text(f"{head} http {{ access_log off; {paths} {site} }}")
        flags = ["-p", self.folder, "-c", "nginx.conf", "-e", "nginx.log"]
        self.spawn(self.port, tool("nginx"), *flags)

    def log_path(self, index):
        return self.folder / f"replica{index}.log"

    def log(self, index):
        """Of its present life."""
        return [json.loads(line) for line in self.log_path(index).read_text().split("\n")[:-1]]

    def served(self, index):
        return sum(line.get("status") == 200 and "tokens_out" in line for line in self.log(index))

    def metric(self, index, name):
        lines = requests.get(f"{self.urls[index]}/metrics").text.splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(name))

    def await_circuits(self, is_open):
        until(lambda: all(self.metric(at, "redis_circuit_open") == is_open for at in (0, 1)))

    def post(self, tenant, body, path="/generate", replica=None, **options):
        url = self.url if replica is None else self.urls[replica]
        return requests.post(url + path, json=body, headers=key_of(tenant), timeout=120, **options)


@contextmanager
def load(clients, ask):
    """Keeps so many clients calling `ask`. Gives the growing list of its results, and raises what
    any call raised."""
    results, stop = [], threading.Event()

    def client(seed):
        chance = random.Random(seed)
        while not stop.is_set():
            results.append(ask(chance))

    with ThreadPoolExecutor(clients) as pool:
        running = [pool.submit(client, seed) for seed in range(clients)]
        try:
            yield results
        finally:
            stop.set()
            for one in running:
                one.result()


def await_more(results, count):
    goal = len(results) + count
    until(lambda: len(results) >= goal)


def answer_of(response):
    """The `/generate` response, streamed or not."""
    response.raise_for_status()
    return json.loads(response.content.rsplit(b"\n\ndata: ", 1)[-1].removeprefix(b"data: "))
