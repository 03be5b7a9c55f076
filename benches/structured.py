"""The part of the benchmark that extracts records under a JSON Schema."""

import json
import time
from pathlib import Path

import engines
from engines import BINARY, OURS, Server
from measure import SETTLE_SECONDS, compare, target
from models import SMOLLM2_360M
from real_size import chat

FIELDS = {
    "name": {"type": "string"},
    "age": {"type": "integer"},
    "city": {"type": "string"},
    "occupation": {"type": "string"},
    "email": {"type": "string"},
    "is_available": {"type": "boolean"},
}
SCHEMA = {
    "type": "object",
    "properties": FIELDS,
    "required": [*FIELDS],
    "additionalProperties": False,
}
FREE = f"{OURS}, no schema"
PEER = "llama.cpp F16"
MOST_TOKENS = 96


def ours(server: Server, prompt: str, constrained: bool) -> int:
    form = {"structured_outputs": {"json": SCHEMA}} if constrained else {}
    answer = server.post("/generate", {"prompt": prompt, "max_tokens": MOST_TOKENS, **form})
    if constrained and list(json.loads(answer["completion"])) != list(FIELDS):
        raise RuntimeError(f"not the schema's record: {answer['completion']}")
    return len(answer["token_ids"])


def theirs(server: Server, prompt: str) -> int:
    body = {"prompt": prompt, "n_predict": MOST_TOKENS, "top_k": 1, "cache_prompt": False}
    return int(server.post("/completion", {**body, "json_schema": SCHEMA})["tokens_predicted"])


def extraction() -> None:
    """SmolLM2-360M-Instruct turns 8 model-written notes into records of 6 fields, greedily, one at
    a time. The time includes the prefill."""
    notes = (Path(__file__).parent / "extraction_prompts.txt").read_text().splitlines()
    prompts = [chat(f"Give as JSON: {', '.join(FIELDS)}.\n\n{note}") for note in notes]
    with (
        engines.serve(
            BINARY, "--device", "cpu", "--no-prefix-cache", "--model", SMOLLM2_360M
        ) as own,
        engines.llama_server(SMOLLM2_360M, "f16") as peer,
    ):
        tokens, seconds = (
            dict.fromkeys([OURS, FREE, PEER], 0),
            dict.fromkeys([OURS, FREE, PEER], 0.0),
        )
        for turn, prompt in enumerate([prompts[0], *prompts]):
            for name in tokens:
                time.sleep(SETTLE_SECONDS)
                start = time.perf_counter()
                count = theirs(peer, prompt) if name == PEER else ours(own, prompt, name == OURS)
                # The first turn only warms up.
                if turn > 0:
                    tokens[name] += count
                    seconds[name] += time.perf_counter() - start
    speeds = {name: tokens[name] / seconds[name] for name in tokens}
    compare("Tokens/s", speeds)
    print(
        "Seconds a record:",
        {name: round(each / len(prompts), 2) for name, each in seconds.items()},
        "\n",
    )
    target("times our speed without a schema", speeds[OURS] / speeds[FREE], least=1)
    target(f"times {PEER} with the schema", speeds[OURS] / speeds[PEER], least=2)
