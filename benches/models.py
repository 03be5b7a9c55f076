"""Model files for the peers, converted once from the same weights that we run."""

import json
import subprocess
import sys
from pathlib import Path
from typing import Any

GPT2 = "openai-community/gpt2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM2_360M = "HuggingFaceTB/SmolLM2-360M-Instruct"
SMOLLM2_1_7B = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
TOOLS = Path(sys.executable).parent
FOLDER = Path(sys.prefix) / "models"
OPENVINO_FOLDER = FOLDER / "SmolLM2-360M-Instruct-openvino"

# The forms that llama-quantize makes of each Model's F32 file.
GGUF_FORMS = {GPT2: ["q8_0"], SMOLLM2: ["f16", "bf16"], SMOLLM2_360M: ["f16", "q8_0", "q4_0"]}


def gguf_file(model: str, precision: str) -> Path:
    return FOLDER / f"{Path(model).name}-{precision}.gguf"


def ctranslate2_folder(model: str) -> Path:
    return FOLDER / f"{Path(model).name}-ct2"


def gguf_values(name: str, values: Any, config: Any) -> Any:
    """GGUF is [out, in], and rotates neighbouring dimensions where transformers rotates halves."""
    if ".c_" in name:
        return values.t().contiguous()
    if "q_proj" in name or "k_proj" in name:
        halves = values.reshape(-1, 2, config.head_dim // 2, values.shape[1])
        return halves.transpose(1, 2).reshape(values.shape)
    return values


def write_gguf(name: str) -> None:
    # Imported here, so that the measuring process stays small and starts no thread pools.
    import gguf
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype="float32")
    config = model.config
    saved = json.loads(AutoTokenizer.from_pretrained(name).backend_tokenizer.to_str())
    bpe = saved["model"]
    tokens = sorted(bpe["vocab"], key=bpe["vocab"].get)
    kinds = [gguf.TokenType.NORMAL] * len(tokens)
    for special in saved["added_tokens"]:
        kinds[special["id"]] = gguf.TokenType.CONTROL

    writer = gguf.GGUFWriter(gguf_file(name, "f32"), config.model_type)
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_embedding_length(config.hidden_size)
    if name == GPT2:
        writer.add_feed_forward_length(4 * config.n_embd)
        writer.add_layer_norm_eps(config.layer_norm_epsilon)
    else:
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2" if name == GPT2 else "smollm")
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_token_merges([" ".join(pair) for pair in bpe["merges"]])
    writer.add_bos_token_id(config.bos_token_id)
    writer.add_eos_token_id(config.eos_token_id)
    writer.add_add_bos_token(False)
    architecture = gguf.MODEL_ARCH[config.model_type.upper()]
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for key, parameter in model.named_parameters():
        target = names.get_name(key, try_suffixes=(".weight", ".bias"))
        writer.add_tensor(target, gguf_values(key, parameter.detach(), config).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main() -> None:
    FOLDER.mkdir(exist_ok=True)
    for model, forms in GGUF_FORMS.items():
        done = FOLDER / f"{Path(model).name}.done"
        if done.exists():
            continue
        write_gguf(model)
        for form in forms:
            quantize = [TOOLS / "llama-quantize", gguf_file(model, "f32"), gguf_file(model, form)]
            subprocess.run([*map(str, quantize), form], check=True, capture_output=True)
        if model == SMOLLM2_360M:
            export = [
                TOOLS.parent / "optimum/bin/optimum-cli",
                "export",
                "openvino",
                "--model",
                model,
            ]
            export += ["--task", "text-generation-with-past", OPENVINO_FOLDER]
        else:
            export = [TOOLS / "ct2-transformers-converter", "--force", "--model", model]
            export += ["--output_dir", ctranslate2_folder(model)]
        subprocess.run(list(map(str, export)), check=True)
        done.touch()


if __name__ == "__main__":
    main()
