"""The part of the benchmark that runs a LoRA adapter beside its base."""

import json
import tempfile
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import numpy
from engines import BINARY, Server, one_client_each, serve
from measure import TOKENS, speed, table, take_turns, target
from models import SMOLLM2_360M
from real_size import chat
from safetensors.numpy import save_file

RANK = 16
LAYERS = 32
# Each layer's inputs and outputs.
SHAPES = {
    "self_attn.q_proj": (960, 960),
    "self_attn.k_proj": (960, 320),
    "self_attn.v_proj": (960, 320),
    "self_attn.o_proj": (960, 960),
    "mlp.gate_proj": (960, 2560),
    "mlp.up_proj": (960, 2560),
    "mlp.down_proj": (2560, 960),
}


def write_adapter(folder: Path) -> None:
    """Seeded weights that change the text and leave it English."""
    draw, tensors = numpy.random.default_rng(1), {}
    for layer in range(LAYERS):
        for name, (inputs, outputs) in SHAPES.items():
            stem = f"base_model.model.model.layers.{layer}.{name}"
            tensors[f"{stem}.lora_A.weight"] = draw.normal(0, 0.02, (RANK, inputs)).astype("f4")
            tensors[f"{stem}.lora_B.weight"] = draw.normal(0, 0.02, (outputs, RANK)).astype("f4")
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "lora_alpha": RANK, "base_model_name_or_path": SMOLLM2_360M}
    (folder / "adapter_config.json").write_text(json.dumps(config))


def ask(server: Server, model: str, prompt: str, tokens: int) -> list[int]:
    body = {"model": model, "prompt": prompt, "max_tokens": tokens, "temperature": 0}
    answer = server.post("/v1/completions", body | {"ignore_eos": True, "return_token_ids": True})
    return list(answer["choices"][0]["token_ids"])


def adapters() -> None:
    """SmolLM2-360M-Instruct with and without a rank-16 adapter on every linear layer, on the
    Prompts of real-size, with speculation."""
    lines = (Path(__file__).parent / "chat_prompts.txt").read_text().splitlines()
    prompts, speeds = list(map(chat, lines)), {}
    with tempfile.TemporaryDirectory() as folder:
        write_adapter(Path(folder))
        flags = ["--device", "cpu", "--no-prefix-cache", "--model", SMOLLM2_360M]
        with serve(BINARY, *flags, "--lora", f"tuned={folder}") as server:
            for work, batches in [
                ("One stream", [[p] for p in prompts]),
                ("16 streams", [prompts] * 2),
            ]:
                pair = {
                    name: nullcontext(one_client_each(partial(ask, server, name)))
                    for name in ("tuned", SMOLLM2_360M)
                }
                tuned, base = take_turns(pair, batches, TOKENS).values()
                if [turn.ids for turn in tuned] == [turn.ids for turn in base]:
                    raise RuntimeError("the adapter changed nothing")
                speeds[work] = speed(tuned), speed(base)
    rows = [[work, f"{tuned:.1f}", f"{base:.1f}"] for work, (tuned, base) in speeds.items()]
    table(["Work", "With the adapter", "The base"], rows)
    for work, (with_it, without) in speeds.items():
        target(f"{work}, times the base", with_it / without, least=0.85)
