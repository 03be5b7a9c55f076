"""Every kind of answer and event of /v1/responses and /v1/messages, against the SDKs' own types."""

import json
import shutil

import pytest
import requests
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent
from conftest import FIXTURES, serve
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

SCHEMA = {"type": "object", "properties": {"n": {"enum": [1, 2]}}, "required": ["n"]}
THINKING = {"chat_template_kwargs": {"opening": "<think>\n"}}
YES = {"structured_outputs": {"choice": ["yes"]}}
# The grammar cannot enforce `not`, so the finished answer fails.
FAILING = {"structured_outputs": {"json": SCHEMA | {"not": {"required": ["n"]}}}}


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    folder = shutil.copytree(FIXTURES / "tiny/qwen2", tmp_path_factory.mktemp("events") / "model")
    shutil.copy(FIXTURES / "templates/hermes.jinja", folder / "chat_template.jinja")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 4096}))
    with serve(folder, "--model", folder) as url:
        yield url


def validate(url, body, variants, whole_type, event_type):
    """Gives the names of the streams' events."""
    whole, event, names = TypeAdapter(whole_type), TypeAdapter(event_type), set()
    for fields in variants:
        asked = body | {"seed": 1, "chat_template_kwargs": {"opening": "</think>"}} | fields
        if fields is not FAILING:
            whole.validate_json(requests.post(url, json=asked).content, strict=True)
        stream = requests.post(url, json=asked | {"stream": True})
        for frame in stream.content.decode().removesuffix("\n\n").split("\n\n"):
            name, data = frame.removeprefix("event: ").split("\ndata: ")
            assert name == "ping" or event.validate_json(data, strict=True).type == name
            names.add(name)
    return names


def test_responses(url):
    tools = [{"type": "function", "name": "up", "parameters": SCHEMA}]
    calling = {"tools": tools, "tool_choice": {"type": "function", "name": "up"}}
    thinking = THINKING | YES | {"thinking_token_budget": 5}
    variants = [
        {"max_output_tokens": 5, "instructions": "Be brief.", "metadata": {"a": "b"}},
        {"text": {"format": {"type": "json_schema", "name": "n", "schema": SCHEMA}}},
        calling,
        calling | {"max_output_tokens": 22},
        thinking | {"include": ["reasoning.encrypted_content"]},
        thinking | {"reasoning": {"effort": "low", "summary": "auto"}},
        FAILING,
    ]
    names = validate(
        f"{url}/v1/responses", {"input": "Hi"}, variants, Response, ResponseStreamEvent
    )
    texts = ["output_text", "function_call_arguments", "reasoning_text", "reasoning_summary_text"]
    parts = ["output_item", "content_part", "reasoning_summary_part"]
    expected = ["created", "in_progress", "completed", "incomplete", "failed"]
    expected += [f"{text}.{stage}" for text in texts for stage in ("delta", "done")]
    expected += [f"{part}.{stage}" for part in parts for stage in ("added", "done")]
    assert names == {"error", *(f"response.{name}" for name in expected)}


def test_messages(url):
    tools = [{"name": "up", "input_schema": SCHEMA}]
    calling = {"tools": tools, "tool_choice": {"type": "tool", "name": "up"}}
    thinking = {"type": "enabled", "budget_tokens": 5}
    variants = [
        {"max_tokens": 5},
        {"stop_sequences": ["e"]},
        calling,
        calling | {"max_tokens": 22},
        THINKING | YES | {"thinking": thinking},
        THINKING | YES | {"thinking": thinking | {"display": "omitted"}},
        FAILING,
    ]
    body, url = {"messages": [{"role": "user", "content": "Hi"}]}, f"{url}/v1/messages"
    names = validate(url, body, variants, Message, RawMessageStreamEvent | ErrorResponse)
    stages = ("start", "delta", "stop")
    built = {f"{noun}_{stage}" for noun in ("message", "content_block") for stage in stages}
    assert names == built | {"ping", "error"}
    ErrorResponse.model_validate_json(requests.post(url, json={}).content, strict=True)
