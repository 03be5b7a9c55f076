"""SmolLM2 with OpenAI's client and with guidellm."""

import json
import subprocess
import sys
from pathlib import Path

import openai
import pytest
from conftest import SMOLLM2, cases


@pytest.fixture(scope="module")
def client(smollm2):
    return openai.OpenAI(base_url=f"{smollm2}/v1", api_key="unused", max_retries=0)


def test_a_conversation_matches_transformers_and_hits_the_prefix_cache(client):
    case = next(case for case in cases("smollm2.jsonl") if "messages" in case)
    ask = {"model": SMOLLM2, "temperature": 0, "max_completion_tokens": case["max_tokens"]}
    first = client.chat.completions.create(**ask, messages=case["messages"], logprobs=True)
    (choice,) = first.choices
    assert (choice.message.content, choice.finish_reason) == (case["completion"], "stop")
    logprobs = [token.logprob for token in choice.logprobs.content]
    assert logprobs == pytest.approx(case["logprobs"], abs=1e-3)

    messages = [*case["messages"], choice.message, {"role": "user", "content": "And of Italy?"}]
    usage = {"include_usage": True}
    with client.chat.completions.stream(**ask, messages=messages, stream_options=usage) as stream:
        second = stream.get_final_completion()
    assert "Rome" in second.choices[0].message.content
    assert second.usage.prompt_tokens_details.cached_tokens > first.usage.total_tokens - 18


def test_guidellm_completes_without_errors(smollm2, tmp_path):
    report = tmp_path / "report.json"
    options = {
        "backend": f"openai_http,target={smollm2}",
        "profile": "concurrent,streams=4",
        "constraint": "max_requests,count=8",
        "data": "synthetic_text,prompt_tokens=32,output_tokens=16",
        "output": f"json,path={report}",
    }
    command = [Path(sys.executable).with_name("guidellm"), "run", "--disable-progress"]
    command += [f"--{name}=kind={value}" for name, value in options.items()]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=600)
    metrics = json.loads(report.read_text())["benchmarks"][0]["metrics"]
    assert metrics["request_totals"] == {"successful": 8, "errored": 0, "incomplete": 0, "total": 8}
    assert metrics["output_token_count"]["successful"]["mean"] == 16
