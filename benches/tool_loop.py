"""The part of the benchmark that judges whether a tool loop ends in an answer."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import engines
from engines import BINARY, Server
from measure import table, target
from models import SMOLLM2_1_7B

Task = dict[str, Any]
SMALL_TALK = ["hi", "Thanks, that is all.", "Tell me a joke.", "What is the capital of Spain?"]


def tool(task: Task) -> dict[str, Any]:
    kinds = {str: "string", int: "integer"}
    properties = {name: {"type": kinds[type(value)]} for name, value in task["arguments"].items()}
    parameters = {"type": "object", "properties": properties, "required": [*properties]}
    function = {"name": task["tool"], "description": task["description"], "parameters": parameters}
    return {"type": "function", "function": function}


def run(server: Server, task: Task) -> tuple[bool, bool, str]:
    """Whether the Model called the tool unasked, whether the reply uses the result, the reply."""
    messages = [{"role": "user", "content": task["question"]}]

    def ask(**more: Any) -> Any:
        body = {"messages": messages, "tools": [tool(task)], "temperature": 0, "max_tokens": 100}
        return server.post("/v1/chat/completions", body | more)["choices"][0]

    first = ask()
    has_called = first["finish_reason"] == "tool_calls"
    called = (first if has_called else ask(tool_choice="required"))["message"]
    messages.append(called)
    for call in called["tool_calls"]:
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": task["result"]})
    last = ask()
    reply = last["message"]["content"] or ""
    # A copy of the result, in its tags or as JSON, is no answer.
    is_sentence = last["finish_reason"] == "stop" and not re.search(r"[<{]", reply)
    has_facts = all(re.search(fact, reply, re.IGNORECASE) for fact in task["facts"])
    return has_called, is_sentence and has_facts, reply


def answers_in_words(server: Server, task: Task, message: str) -> bool:
    """Whether the Model leaves the task's tool alone for a `message` that needs none."""
    body = {"messages": [{"role": "user", "content": message}], "tools": [tool(task)]}
    reply = server.post("/v1/chat/completions", body | {"temperature": 0, "max_tokens": 20})
    return not reply["choices"][0]["message"].get("tool_calls")


def tool_loop() -> None:
    """SmolLM2-1.7B-Instruct, greedily, on 20 model-written tasks: a question, a call, its result
    and a reply. A reply counts if it ends by itself, is plain text, and has the facts that only the
    result gave."""
    lines = (Path(__file__).parent / "tool_tasks.jsonl").read_text().splitlines()
    tasks = [json.loads(line) for line in lines]
    with (
        engines.serve(BINARY, "--device", "cpu", "--model", SMOLLM2_1_7B) as server,
        ThreadPoolExecutor(4) as pool,
    ):
        outcomes = list(pool.map(partial(run, server), tasks))
        in_words = sum(pool.map(partial(answers_in_words, server), tasks, SMALL_TALK))
    words = {True: "yes", False: "no"}
    rows = [
        [task["tool"], words[has_called], words[is_used], json.dumps(reply)]
        for task, (has_called, is_used, reply) in zip(tasks, outcomes, strict=True)
    ]
    table(["Tool", "Called unasked", "Result used", "Reply"], rows)
    target("replies that use the result", sum(is_used for _, is_used, _ in outcomes), least=16)
    target("messages that need no tool and get words", in_words, least=len(SMALL_TALK) - 1)
