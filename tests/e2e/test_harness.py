"""lm-evaluation-harness gets the same from this server as from transformers."""

import json

import lm_eval
import pytest
from conftest import GPT2
from lm_eval.tasks import TaskManager

# Model-written. The first choice is the right one.
QUESTIONS = [
    ("The opposite of hot is", ["cold", "Tuesday", "a small bicycle"]),
    ("One, two, three,", ["four", "nine", "purple"]),
    ("The Eiffel Tower is in", ["Paris", "São Paulo", "東京"]),
    ("She poured herself a cup of", ["coffee", "gravel", "crème brûlée 😀"]),
    ("Monday, Tuesday, Wednesday,", ["Thursday", "January"]),
    ("Seven times eight is", ["fifty-six", "a", "the same"]),
    # 1,023 Tokens with the first choice: the most that the harness sends.
    ("The dog barked. " * 203 + "It got dark. The dog", ["barked", "sang"]),
]
TASKS = {
    "choose": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    },
    "write": {
        "output_type": "generate_until",
        "doc_to_target": " {{choices[0]}}",
        "generation_kwargs": {"until": [",", "."], "max_gen_toks": 12, "do_sample": False},
        "process_docs": lambda docs: docs.select(range(len(QUESTIONS) - 1)),
        "metric_list": [{"metric": "exact_match"}],
    },
}


@pytest.fixture(scope="module")
def evaluate(tmp_path_factory):
    folder = tmp_path_factory.mktemp("task")
    data = folder / "questions.jsonl"
    data.write_text("\n".join(json.dumps({"text": t, "choices": c}) for t, c in QUESTIONS))
    source = {"data_files": {"test": str(data)}, "cache_dir": str(folder)}
    common = {"dataset_path": "json", "dataset_kwargs": source, "test_split": "test"}

    def run(back_end, **settings):
        tasks = [{"task": n, "doc_to_text": "text"} | common | t for n, t in TASKS.items()]
        manager = TaskManager(include_defaults=False)
        outcome = lm_eval.simple_evaluate(
            back_end, settings, tasks, device="cpu", task_manager=manager, bootstrap_iters=0
        )
        chosen, written = (outcome["samples"][name] for name in TASKS)
        return {
            "logprobs": [score for one in chosen for score, _ in one["filtered_resps"]],
            "greedy": [greedy for one in chosen for _, greedy in one["filtered_resps"]],
            "texts": [one["filtered_resps"] for one in written],
            "accuracy": outcome["results"]["choose"]["acc,none"],
        }

    return run


@pytest.fixture(scope="module")
def expected(evaluate):
    return evaluate("hf", pretrained=GPT2, dtype="float32")


@pytest.mark.parametrize("tokenizer", ["huggingface", "remote"])
def test_local_completions_agrees_with_hf(gpt2, evaluate, expected, tokenizer):
    ours = evaluate(
        "local-completions",
        model=GPT2,
        base_url=f"{gpt2}/v1/completions",
        tokenizer_backend=tokenizer,
        max_length=1024,
        batch_size=4,
    )
    assert ours == expected | {"logprobs": pytest.approx(expected["logprobs"], abs=2e-3)}
    assert set(ours["greedy"]) == {True, False}
