"""OpenAI's own Python client."""

import openai
import pytest
from conftest import GPT2, cases

# The client marks /v1/completions so.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


@pytest.fixture(scope="module")
def client(gpt2):
    return openai.OpenAI(base_url=f"{gpt2}/v1", api_key="unused", max_retries=0)


def test_a_greedy_completion_is_that_of_transformers(client):
    case = cases("gpt2_greedy.jsonl")[0]
    answer = client.completions.create(
        model="gpt2",
        prompt=case["prompt"],
        max_tokens=case["max_tokens"],
        temperature=0,
        logprobs=1,
    )
    (choice,) = answer.choices
    assert (choice.text, choice.finish_reason) == (case["completion"], case["finish_reason"])
    assert choice.logprobs.token_logprobs == pytest.approx(case["logprobs"], abs=1e-3)
    assert answer.usage.total_tokens == len(case["prompt_ids"]) + len(case["token_ids"])
    assert answer.model == GPT2


def test_a_stream_adds_up_to_the_whole_answer(client):
    ask = {"model": GPT2, "prompt": ["Dear", "In 1969,"], "n": 2, "seed": 7, "stop": ["e t"]}
    whole = client.completions.create(**ask)
    *chunks, last = client.completions.create(
        **ask, stream=True, stream_options={"include_usage": True}
    )
    texts = [""] * 4
    for chunk in chunks:
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [choice.text for choice in whole.choices]
    assert len(set(texts)) == 4
    assert (last.choices, last.usage) == ([], whole.usage)


def test_models_are_listed_and_retrieved(client):
    (model,) = client.models.list()
    assert (model.id, model.root) == (GPT2, GPT2)
    assert client.models.retrieve(GPT2) == client.models.retrieve("gpt2") == model


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("change", "kind", "param"),
    [
        ({"model": "davinci-002"}, openai.NotFoundError, "model"),
        ({"prompt": [50257]}, openai.BadRequestError, "prompt"),
        ({"max_tokens": -1}, openai.BadRequestError, "max_tokens"),
        ({"suffix": "the end"}, openai.BadRequestError, "suffix"),
        ({"temperature": 3}, openai.BadRequestError, "temperature"),
    ],
)
def test_errors_become_the_clients_exceptions(client, change, kind, param, stream):
    with pytest.raises(kind) as caught:
        client.completions.create(**{"model": GPT2, "prompt": "a", "stream": stream} | change)
    assert caught.value.param == param
