"""Agent clients with only their base URL set: a streamed reply, a typed answer and a tool loop.

The Model was not trained on tools, so each loop's first turn must call one. To read the replies of
another Model: make e2e AGENT_MODEL=HuggingFaceTB/SmolLM2-1.7B-Instruct ARGS='-s -k test_clients'
"""

import asyncio
import json
import os
import shutil
import subprocess
from pathlib import Path

import agents
import anthropic
import openai
import pydantic_ai
import pytest
from conftest import SMOLLM2, TOOLS, serve, tool
from huggingface_hub import snapshot_download
from pydantic import BaseModel
from pydantic_ai.capabilities import AbstractCapability

MODEL = os.environ.get("AGENT_MODEL", SMOLLM2)
CAPITAL = "What is the capital of France?"
EXTRACT = "Give as JSON: the name is Alice, and the age is 36."
WEATHER = "What is the weather in Rome?"


class Person(BaseModel):
    name: str
    age: int


class Weather(BaseModel):
    """The weather in a city."""

    city: str


@pytest.fixture(scope="module", autouse=True)
def server(tmp_path_factory):
    """The checkpoint recommends greedy sampling, so that clients need no seed or temperature."""
    folder = tmp_path_factory.mktemp("clients")
    files = Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"]))
    for file in files.glob("*.*"):
        if file.name != "generation_config.json":
            (folder / file.name).symlink_to(file)
    (folder / "generation_config.json").write_text('{"do_sample": true, "top_k": 1}')
    flags = ["--model", folder, "--served-model-name", "local", "--api-key", "the-key"]
    with serve(folder, *flags) as url, pytest.MonkeyPatch.context() as patch:
        for name, value in {
            "OPENAI_BASE_URL": f"{url}/v1",
            "OPENAI_API_KEY": "the-key",
            "ANTHROPIC_BASE_URL": url,
            "ANTHROPIC_API_KEY": "the-key",
            "OPENAI_AGENTS_DISABLE_TRACING": "1",
        }.items():
            patch.setenv(name, value)
        yield


@pytest.fixture
def cities():
    return []


@pytest.fixture
def weather(cities):
    def weather(city: str) -> str:
        """The weather in a city."""
        cities.append(city)
        return f"It is sunny in {city}, and 23 degrees."

    return weather


def check(pieces, person, cities, report):
    print("", "".join(pieces), person, cities, report, sep="\n")
    assert len(pieces) > 1 and "Paris" in "".join(pieces)
    assert person == Person(name="Alice", age=36)
    assert set(cities) == {"Rome"} and "23" in report and "<" not in report


def test_openai(weather, cities):
    responses = openai.OpenAI().responses
    with responses.stream(model="local", input=CAPITAL) as stream:
        pieces = [event.delta for event in stream if event.type == "response.output_text.delta"]
        whole = stream.get_final_response()
    assert whole.output_text == "".join(pieces) == responses.retrieve(whole.id).output_text
    responses.delete(whole.id)
    with pytest.raises(openai.NotFoundError, match="not stored"):
        responses.create(model="local", input="And?", previous_response_id=whole.id)

    person = responses.parse(model="local", input=EXTRACT, text_format=Person).output_parsed

    ask = {"model": "local", "tools": [openai.pydantic_function_tool(Weather, name="weather")]}
    first = responses.parse(**ask, input=WEATHER, tool_choice="required")
    results = [
        {
            "type": "function_call_output",
            "call_id": call.call_id,
            "output": weather(call.parsed_arguments.city),
        }
        for call in first.output
    ]
    second = responses.parse(**ask, input=results, previous_response_id=first.id)
    check(pieces, person, cities, second.output_text)


def test_openai_agents(weather, cities):
    def run(text, **settings):
        return agents.Runner.run_streamed(agents.Agent("helper", model="local", **settings), text)

    async def finish(result):
        raw = [one.data async for one in result.stream_events() if one.type == "raw_response_event"]
        return [event.delta for event in raw if event.type == "response.output_text.delta"]

    async def main():
        pieces = await finish(run(CAPITAL))
        typed = agents.Agent("helper", model="local", output_type=Person)
        person = (await agents.Runner.run(typed, EXTRACT)).final_output
        settings = agents.ModelSettings(tool_choice="required")
        loop = run(WEATHER, tools=[agents.function_tool(weather)], model_settings=settings)
        await finish(loop)
        check(pieces, person, cities, loop.final_output)

    asyncio.run(main())


class CallFirst(AbstractCapability):
    def get_model_settings(self):
        return lambda context: {"tool_choice": "required"} if context.run_step == 1 else {}


def test_pydantic_ai(weather, cities):
    async def main():
        async with pydantic_ai.Agent("openai:local").run_stream(CAPITAL) as stream:
            pieces = [piece async for piece in stream.stream_text(delta=True, debounce_by=None)]
            assert stream.response.provider_response_id.startswith("resp_")
        person = (await pydantic_ai.Agent("openai:local", output_type=Person).run(EXTRACT)).output
        agent = pydantic_ai.Agent("openai:local", tools=[weather], capabilities=[CallFirst()])
        check(pieces, person, cities, (await agent.run(WEATHER)).output)

    asyncio.run(main())


def test_anthropic(weather, cities):
    def asking(text):
        messages = [{"role": "user", "content": text}]
        return {"model": "local", "max_tokens": 1024, "messages": messages}

    messages = anthropic.Anthropic().messages
    with messages.stream(**asking(CAPITAL)) as stream:
        pieces = list(stream.text_stream)
        usage = stream.get_final_message().usage
    counted = messages.count_tokens(model="local", messages=asking(CAPITAL)["messages"])
    assert counted.input_tokens == usage.input_tokens + usage.cache_read_input_tokens
    with pytest.raises(anthropic.AuthenticationError):
        anthropic.Anthropic(api_key="wrong").messages.create(**asking(CAPITAL))

    person = messages.parse(**asking(EXTRACT), output_format=Person).parsed_output

    ask = asking(WEATHER) | {"tools": [anthropic.beta_tool(weather).to_dict()]}
    with messages.stream(**ask, tool_choice={"type": "any"}) as stream:
        first = stream.get_final_message()
    results = [
        {"type": "tool_result", "tool_use_id": call.id, "content": weather(**call.input)}
        for call in first.content
    ]
    ask["messages"].append({"role": "assistant", "content": first.content})
    ask["messages"].append({"role": "user", "content": results})
    second = messages.create(**ask)
    assert (first.stop_reason, second.stop_reason) == ("tool_use", "end_turn")
    check(pieces, person, cities, second.content[0].text)


def test_anthropics_tool_runner_and_list_of_models(weather):
    """The runner first asks for a thread, and goes on without one if the refusal says so."""
    client, question = anthropic.Anthropic(), [{"role": "user", "content": WEATHER}]
    runner = client.beta.messages.tool_runner(
        model="local",
        max_tokens=1024,
        messages=question,
        tools=[anthropic.beta_tool(weather)],
        tool_choice={"type": "any"},
    )
    assert next(iter(runner)).stop_reason == "tool_use"
    [model] = client.models.list()
    assert anthropic.types.ModelInfo.model_validate(model.to_dict()).display_name == "local"


def test_ai_sdk(tmp_path):
    script = shutil.copy(Path(__file__).parent / "node/ai_sdk.mjs", tmp_path)
    (tmp_path / "node_modules").symlink_to(TOOLS / "node/node_modules")
    output = subprocess.check_output([tool("node"), script, CAPITAL, EXTRACT, WEATHER])
    result = json.loads(output)
    check(result["pieces"], Person(**result["person"]), result["cities"], result["report"])
