"""Seeded checkpoints in the shapes of published Models, and their logprobs beside transformers'.

Run it through `make shapes-check`, with any of the names in SHAPES as arguments.
"""

import re
import sys
import tempfile
from pathlib import Path
from typing import Any

import engines
from engines import BINARY
from measure import table

# Any Tokenizer will do, since the Prompt is given as ids.
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-4.0-350m"
TOLERANCE = 1e-3

# Past every window below.
PROMPT_TOKENS = 560
NEW_TOKENS = 8

# The per-layer embeddings, which are never widened or loaded whole.
LOOKED_UP = "embed_tokens_per_layer"


def sizes(width: int, inner: int, layers: int, heads: int, kv_heads: int) -> dict[str, Any]:
    return {
        "hidden_size": width,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "tie_word_embeddings": True,
    }


# Each name's `model_type`, and the settings that differ from that type's defaults.
SHAPES: dict[str, tuple[str, dict[str, Any]]] = {
    "Qwen3-0.6B": ("qwen3", sizes(1024, 3072, 28, 16, 8)),
    "Qwen3.5-0.8B": (
        "qwen3_5_text",
        sizes(1024, 3584, 24, 8, 2)
        | {"linear_num_value_heads": 16, "max_position_embeddings": 262_144, "eos_token_id": 2}
        | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e7}},
    ),
    "LFM2-350M": ("lfm2", sizes(1024, 6656, 16, 16, 8) | {"full_attn_idxs": [2, 5, 8, 10, 12, 14]}),
    "LFM3-1.7B": ("lfm3", {}),
    "gemma-4-E2B": (
        "gemma4_text",
        sizes(1536, 6144, 35, 8, 1)
        | {"layer_types": (["sliding_attention"] * 4 + ["full_attention"]) * 7}
        | {"num_kv_shared_layers": 20, "use_double_wide_mlp": True}
        | {"final_logit_softcapping": 30.0},
    ),
}


def save(name: str, folder: str) -> Any:
    """Saves a seeded checkpoint in BF16, and returns the Model."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
    from transformers.initialization import no_init_weights

    family, settings = SHAPES[name]
    with no_init_weights():
        model: Any = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **settings))
    model.tie_weights()
    torch.manual_seed(1)
    for key, parameter in model.named_parameters():
        values = torch.empty(parameter.shape, dtype=torch.bfloat16)
        if parameter.dim() > 1:
            bound = (3 / parameter[0].numel()) ** 0.5
            values.uniform_(-bound, bound)
        elif key.endswith("A_log"):
            values.uniform_(-5, 1)
        elif family == "gemma4_text" and "k_norm" in key:
            values.fill_(len(values) ** -0.5)  # Its attention has no scale of its own.
        else:
            is_zero_centred = family == "qwen3_5_text" and "linear_attn.norm" not in key
            values.normal_(0.0 if is_zero_centred else 1.0, 0.1)
        parameter.data = values
    model.save_pretrained(folder, max_shard_size="2GB")
    AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(folder)
    return model


def compare(name: str) -> list[str]:
    """The largest difference of a logprob, and our peak memory beside the size of the weights."""
    import torch
    from transformers import AutoModelForCausalLM

    stories = (Path(__file__).parent / "../tests/fixtures/stories.txt").read_text()
    with tempfile.TemporaryDirectory() as folder:
        if name in SHAPES:
            model, source = save(name, folder), folder
        else:
            model, source = AutoModelForCausalLM.from_pretrained(name, dtype="float32"), name
        size = sum(2 * parameter.numel() for parameter in model.parameters()) / 2**20
        ids = engines.tokenizer(TOKENIZER if name in SHAPES else name).encode(stories).ids
        ids = ids[:PROMPT_TOKENS]
        flags = ["--device", "cpu", "--no-speculation", "--model", source]
        with engines.serve(BINARY, *flags) as server:
            body = {"prompt": ids, "max_tokens": 0, "echo": True, "logprobs": 0}
            scored = server.post("/v1/completions", body)["choices"][0]["logprobs"]
            body = {"prompt": ids, "max_tokens": NEW_TOKENS, "temperature": 0, "logprobs": 0}
            body |= {"return_token_ids": True, "cache_salt": "new"}
            choice = server.post("/v1/completions", body)["choices"][0]
            status = Path(f"/proc/{server.pid}/status").read_text()
    ours = torch.tensor(scored["token_logprobs"][1:] + choice["logprobs"]["token_logprobs"])
    for key, parameter in model.named_parameters():
        parameter.data = parameter.data if LOOKED_UP in key else parameter.data.float()
    every = torch.tensor(ids + choice["token_ids"])
    with torch.no_grad():
        logits = model.eval()(every[None]).logits[0, :-1]
    theirs = logits.log_softmax(-1).gather(1, every[1:, None])[: len(ours), 0]
    peak = int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) / 1024
    return [name, f"{(ours - theirs).abs().max():.1e}", f"{size:,.0f}", f"{peak:,.0f}"]


def main() -> None:
    rows = [compare(name) for name in sys.argv[1:] or [*SHAPES, GRANITE]]
    table(["Model", "Largest difference", "Weights, MiB", "Our peak, MiB"], rows)
    if not all(float(row[1]) <= TOLERANCE for row in rows):
        sys.exit(f"a logprob is further than {TOLERANCE} from that of transformers")


if __name__ == "__main__":
    main()
