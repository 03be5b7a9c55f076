"""Model files for the peers, converted once from the same weights that we run."""

import json
import subprocess
import sys
from pathlib import Path

MODEL = "openai-community/gpt2"
TOOLS = Path(sys.executable).parent
FOLDER = Path(sys.prefix) / "models"

# llama.cpp's names for the tensors of GPT-2, without their ".weight" or ".bias".
GGUF_NAMES = {"wte": "token_embd", "wpe": "position_embd", "ln_f": "output_norm"}
GGUF_BLOCK_NAMES = {
    "ln_1": "attn_norm",
    "ln_2": "ffn_norm",
    "attn.c_attn": "attn_qkv",
    "attn.c_proj": "attn_output",
    "mlp.c_fc": "ffn_up",
    "mlp.c_proj": "ffn_down",
}


def gguf_file(precision: str) -> Path:
    return FOLDER / f"gpt2-{precision}.gguf"


def ctranslate2_folder() -> Path:
    return FOLDER / "gpt2-ct2"


def write_gguf(path: Path) -> None:
    # Imported here, so that the measuring process stays small and starts no thread pools.
    import gguf
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(MODEL)
    config = model.config
    bpe = json.loads(AutoTokenizer.from_pretrained(MODEL).backend_tokenizer.to_str())["model"]
    tokens = sorted(bpe["vocab"], key=bpe["vocab"].get)
    kinds = [gguf.TokenType.NORMAL] * len(tokens)
    kinds[config.eos_token_id] = gguf.TokenType.CONTROL

    writer = gguf.GGUFWriter(path, "gpt2")
    writer.add_file_type(gguf.LlamaFileType.ALL_F32)
    writer.add_context_length(config.n_positions)
    writer.add_block_count(config.n_layer)
    writer.add_head_count(config.n_head)
    writer.add_embedding_length(config.n_embd)
    writer.add_feed_forward_length(4 * config.n_embd)
    writer.add_layer_norm_eps(config.layer_norm_epsilon)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_types(kinds)
    writer.add_token_merges([" ".join(pair) for pair in bpe["merges"]])
    writer.add_bos_token_id(config.bos_token_id)
    writer.add_eos_token_id(config.eos_token_id)
    writer.add_add_bos_token(False)
    for name, parameter in model.transformer.named_parameters():
        module, part = name.rsplit(".", 1)
        values = parameter.detach()
        if module.startswith("h."):
            _, layer, module = module.split(".", 2)
            target = f"blk.{layer}.{GGUF_BLOCK_NAMES[module]}"
            values = values.t().contiguous()  # GGUF is [out, in]
        else:
            target = GGUF_NAMES[module]
        writer.add_tensor(f"{target}.{part}", values.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main() -> None:
    done = FOLDER / "done"
    if done.exists():
        return
    FOLDER.mkdir(exist_ok=True)
    write_gguf(gguf_file("f32"))
    quantize = [TOOLS / "llama-quantize", gguf_file("f32"), gguf_file("q8_0")]
    subprocess.run([*map(str, quantize), "Q8_0"], check=True, capture_output=True)
    convert = [str(TOOLS / "ct2-transformers-converter"), "--force", "--model", MODEL]
    subprocess.run([*convert, "--output_dir", str(ctranslate2_folder())], check=True)
    done.touch()


if __name__ == "__main__":
    main()
