"""Decisions through TypeSafe's and OpenAI's clients, at their defaults."""

import base64
import re

import openai
import pytest
from conftest import ROOT, SMOLLM2, cases
from typesafe_sdk import Choice, Image, Noul, Score, TypeSafeAPIError, TypeSafeClient

CASE = cases("decisions.jsonl")[0]
STATE, EXPECTED = CASE["request"]["state"], CASE["answers"]
KINDS = {"noul": Noul, "choice": Choice, "score": Score}
QUESTIONS = {name: KINDS[one["type"]](**one) for name, one in CASE["request"]["questions"].items()}
PIXEL = "R0lGODlhAQABAAAAACH5BAEKAAEALAAAAAABAAEAAAICTAEAOw=="


def near(expected):
    return pytest.approx(expected, abs=1e-3)


@pytest.fixture
def typesafe(smollm2):
    with TypeSafeClient(base_url=smollm2, api_key="none") as client:
        yield client


@pytest.fixture
def decisions(smollm2):
    return openai.OpenAI(base_url=f"{smollm2}/v1", api_key="none").decisions


def test_both_clients_get_transformers_answers_with_the_same_bits(typesafe, decisions):
    result = typesafe.system_one(state=STATE, questions=QUESTIONS)
    refund, team, urgency = result.nouls["refund"], result.choices["team"], result.scores["urgency"]
    assert result.model == SMOLLM2 and refund.noul == near(EXPECTED["refund"]["noul"])
    assert team.probabilities == near(EXPECTED["team"]["probabilities"])
    assert urgency.score == near(EXPECTED["urgency"]["score"]) and urgency.legend[2] == "Today"

    choices = [{"value": "shipping"}, {"value": "billing", "description": "Charges and refunds"}]
    levels = [{"label": label} for label in urgency.legend.values()]
    questions = [
        {"type": "predicate", "name": "refund", "instructions": "Is a refund requested?"},
        {"type": "choice", "instructions": "Which team should answer?", "choices": choices},
        {"type": "score", "instructions": "How urgent is it?", "levels": levels},
    ]
    decision = decisions.create(model=SMOLLM2, input=STATE, questions=questions)
    type(decision).model_validate(decision.to_dict())
    first, second, third = decision.answers
    assert (first.name, first.probability) == ("refund", refund.noul)
    assert (second.choice, second.confidence) == (team.choice, team.confidence)
    assert third.score == urgency.score
    assert decision.usage.input_tokens == result.usage.input_tokens


def test_typesafes_client_compresses_lists_models_and_gets_a_request_id(typesafe):
    result = typesafe.system_one(state=STATE, questions={"q" * 2000: QUESTIONS["refund"]})
    assert result.raw_http_response.request.headers["content-encoding"] == "zstd"
    assert result.nouls["q" * 2000].noul == near(EXPECTED["refund"]["noul"])
    assert result.request_id == result.raw_http_response.headers["x-request-id"]
    assert [model.name for model in typesafe.models.list().models] == [SMOLLM2]


def test_a_choice_keeps_the_types_of_its_values_and_reads_a_conversation(decisions):
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    choices = [{"value": value} for value in [True, "true", False]]
    question = {"type": "choice", "instructions": "Is it polite?", "choices": choices}
    answer = decisions.create(model=SMOLLM2, input=turns, questions=[question]).answers[0]
    assert [one.value for one in answer.probabilities] == [True, "true", False]


def test_images_are_refused_by_name(typesafe, decisions):
    with pytest.raises(TypeSafeAPIError, match="images"):
        typesafe.system_one(state=Image(base64.b64decode(PIXEL)), questions=QUESTIONS)
    part = {"type": "input_image", "image_url": f"data:image/gif;base64,{PIXEL}"}
    with pytest.raises(openai.BadRequestError, match="images"):
        decisions.create(
            model=SMOLLM2,
            input=[{"role": "user", "content": [part]}],
            questions=[{"type": "predicate", "instructions": "Is it a cat?"}],
        )


def test_the_manuals_examples_run(smollm2):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/decisions.md").read_text(), re.S)
    assert len(examples) == 2
    for code in examples:
        exec(code.replace("http://localhost:3000", smollm2), {})
