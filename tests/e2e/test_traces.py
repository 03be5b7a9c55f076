"""OTLP traces, read with OpenTelemetry's own protobuf definitions."""

import gzip
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import requests
from conftest import FIXTURES, serve, start
from fleet import until
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

TINY = ["--model", FIXTURES / "tiny/llama", "--served-model-name", "m", "--log-format", "json"]
TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
CHAT = {"messages": [{"role": "user", "content": "secret words"}], "user": "secret name"}
CHAT |= {"max_tokens": 5, "temperature": 0.5, "ignore_eos": True, "stop": "secret stop"}


@pytest.fixture
def collector():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            body = gzip.decompress(body) if self.headers["Content-Encoding"] else body
            server.posts.append((self.path, self.headers, body))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.posts = []
        server.variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{server.server_port}"}
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


def attributes(owner):
    def plain(value):
        held = getattr(value, value.WhichOneof("value"))
        return [plain(one) for one in held.values] if value.HasField("array_value") else held

    return {one.key: plain(one.value) for one in owner.attributes}


def traced(collector, tmp_path, calls, path="/v1/chat/completions", **variables):
    """The resources, spans and log of a server that gets these calls and is then stopped."""
    log = tmp_path / "log"
    with start(log, *TINY, variables=collector.variables | variables) as (server, url):
        requests.get(f"{url}/health")
        for body, headers in calls:
            requests.post(url + path, json=body, headers=headers)
        server.terminate()
        assert server.wait() == 0
    sent = [ExportTraceServiceRequest.FromString(body) for *_, body in collector.posts]
    groups = [group for one in sent for group in one.resource_spans]
    spans = [span for group in groups for scope in group.scope_spans for span in scope.spans]
    lines = [json.loads(line) for line in log.read_text().splitlines()]
    return [attributes(group.resource) for group in groups], spans, lines


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/responses", "/v1/messages"])
def test_a_request_joins_its_callers_trace_with_its_phases(collector, tmp_path, route, stream):
    body = CHAT | {"stream": stream}
    if route == "/v1/responses":
        body["input"], body["max_output_tokens"] = body.pop("messages"), body.pop("max_tokens")
    call = (body, {"traceparent": f"00-{TRACE}-{PARENT}-01"})
    [resource], spans, log = traced(collector, tmp_path, [call], route)
    *phases, root = spans
    assert [span.name for span in spans] == ["queue", "prefill", "decode", "chat m"]
    assert {span.trace_id.hex() for span in spans} == {TRACE}
    assert root.parent_span_id.hex() == PARENT and root.kind == root.SPAN_KIND_SERVER
    assert {span.parent_span_id for span in phases} == {root.span_id}
    times = [at for span in phases for at in (span.start_time_unix_nano, span.end_time_unix_nano)]
    times = [root.start_time_unix_nano, *times, root.end_time_unix_nano]
    assert times == sorted(times) and len(set(times)) == 5
    [line] = [line for line in log if line.get("trace_id") == TRACE]
    assert (
        attributes(root).items()
        >= {
            "gen_ai.operation.name": "chat",
            "gen_ai.request.model": "m",
            "gen_ai.request.max_tokens": 5,
            "gen_ai.request.temperature": 0.5,
            "gen_ai.usage.input_tokens": line["tokens_in"],
            "gen_ai.usage.output_tokens": 5,
            "gen_ai.response.finish_reasons": ["length"],
            "http.response.status_code": 200,
        }.items()
    )
    [(path, _, body)] = collector.posts
    assert path == "/v1/traces" and b"secret" not in body
    assert resource["service.name"] == "vllm_inferencer"


def test_the_standard_variables_hold_and_an_error_quotes_nothing(collector, tmp_path):
    unsampled = {"traceparent": f"00-{TRACE}-{PARENT}-00"}
    calls = [(CHAT, unsampled), (CHAT | {"seed": "secret"}, {"traceparent": "nonsense"})]
    variables = {"OTEL_SERVICE_NAME": "llm", "OTEL_EXPORTER_OTLP_HEADERS": "x-key=a%20b"}
    variables["OTEL_EXPORTER_OTLP_COMPRESSION"] = "gzip"
    [resource], [span], log = traced(collector, tmp_path, calls, **variables)
    [(_, headers, body)] = collector.posts
    assert (resource["service.name"], headers["x-key"]) == ("llm", "a b") and b"secret" not in body
    assert attributes(span)["error.type"] == "invalid_value" and not span.parent_span_id
    assert [line["trace_id"] for line in log if "trace_id" in line] == [TRACE, span.trace_id.hex()]


@pytest.mark.parametrize(
    "name, value, warns",
    [
        ("OTEL_EXPORTER_OTLP_ENDPOINT", "", False),
        ("OTEL_SDK_DISABLED", "TRUE", False),
        ("OTEL_TRACES_EXPORTER", "none", False),
        ("OTEL_TRACES_SAMPLER", "always_off", False),
        ("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc", True),
    ],
)
def test_traces_can_be_off(collector, tmp_path, name, value, warns):
    _, spans, log = traced(collector, tmp_path, [(CHAT, {})], **{name: value})
    assert not spans and warns == any("no traces are sent" in line["message"] for line in log)


def test_a_collector_that_never_answers_holds_up_no_request_and_is_named_once(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        variables = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{silent.getsockname()[1]}"}
        variables |= {"OTEL_BSP_MAX_QUEUE_SIZE": "8", "OTEL_BSP_SCHEDULE_DELAY": "10"}
        variables |= {"OTEL_EXPORTER_OTLP_TIMEOUT": "600000"}
        with serve(tmp_path, *TINY, variables=variables) as url:
            for _ in range(100):
                assert requests.post(f"{url}/v1/chat/completions", json=CHAT, timeout=60).ok
            silent.close()
            log = tmp_path / "server.log"
            until(lambda: "the collector does not take" in log.read_text())
            assert requests.post(f"{url}/v1/chat/completions", json=CHAT).ok
    assert log.read_text().count("the collector does not take") == 1
