"""Model files for the peers, converted once from the same weights that we run."""

import subprocess
import sys
from pathlib import Path

GPT2 = "openai-community/gpt2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLLM2_360M = "HuggingFaceTB/SmolLM2-360M-Instruct"
SMOLLM2_1_7B = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
# Seeded weights in this Model's shape.
QWEN3_5 = "Qwen3.5-0.8B"
MPNET = "sentence-transformers/all-mpnet-base-v2"
MODERNBERT = "answerdotai/ModernBERT-base"
TOOLS = Path(sys.executable).parent
FOLDER = Path(sys.prefix) / "models"
OPENVINO_FOLDER = FOLDER / "SmolLM2-360M-Instruct-openvino"

HERE = Path(__file__).parent
SAVE_SEEDED = "import shapes, sys; shapes.save(*sys.argv[1:])"

LLAMA_CPP = (TOOLS / "llama-quantize").resolve().parents[2] / "vendor/llama.cpp"

# The form that llama.cpp's converter writes, and then those that llama-quantize makes of that file.
GGUF_FORMS = {
    GPT2: ["f32", "q8_0"],
    SMOLLM2: ["f32", "f16", "bf16"],
    SMOLLM2_360M: ["f32", "f16", "q8_0", "q4_0", "q4_k_m"],
    SMOLLM2_1_7B: ["bf16", "q8_0", "q4_0", "q4_k_m"],
    QWEN3_5: ["bf16", "f16", "q4_k_m"],
}


def gguf_file(model: str, precision: str) -> Path:
    return FOLDER / f"{Path(model).name}-{precision}.gguf"


def ctranslate2_folder(model: str) -> Path:
    return FOLDER / f"{Path(model).name}-ct2"


def onnx_file(model: str) -> Path:
    return FOLDER / f"{Path(model).name}.onnx"


def write_onnx(model: str) -> None:
    import torch
    from transformers import AutoModel

    ids = torch.full((2, 200), 5)
    mask = torch.ones_like(ids)
    mask[1, 150:] = 0
    inputs, sizes = {"input_ids": ids, "attention_mask": mask}, {0: "texts", 1: "tokens"}
    network = AutoModel.from_pretrained(model, attn_implementation="eager").eval()
    shapes = dict.fromkeys(inputs, sizes)
    torch.onnx.export(network, (), onnx_file(model), kwargs=inputs, dynamic_shapes=shapes)


def write_gguf(model: str, forms: list[str]) -> None:
    # Imported here, so that the measuring process stays small.
    from huggingface_hub import snapshot_download

    if model == QWEN3_5:
        folder = str(FOLDER / model)
        subprocess.run([sys.executable, "-c", SAVE_SEEDED, model, folder], check=True, cwd=HERE)
    else:
        folder = snapshot_download(model, allow_patterns=["*.json", "model.safetensors"])
    if model == GPT2:
        # The converter refuses the attention masks in GPT-2's file, which transformers drops.
        from transformers import AutoModelForCausalLM, AutoTokenizer

        original, folder = folder, str(FOLDER / "gpt2-without-masks")
        AutoModelForCausalLM.from_pretrained(original).save_pretrained(folder)
        AutoTokenizer.from_pretrained(original).save_pretrained(folder)
    whole = gguf_file(model, forms[0])
    convert = [sys.executable, LLAMA_CPP / "convert_hf_to_gguf.py", folder, "--outfile", whole]
    commands = [[*convert, "--outtype", forms[0], *["--no-mtp"] * (model == QWEN3_5)]]
    commands += [[TOOLS / "llama-quantize", whole, gguf_file(model, f), f] for f in forms[1:]]
    for command in commands:
        subprocess.run(list(map(str, command)), check=True, capture_output=True)


def export(model: str) -> None:
    """Writes the Model for CTranslate2 or OpenVINO, if either runs it."""
    if model == SMOLLM2_360M:
        command = [TOOLS.parent / "optimum/bin/optimum-cli", "export", "openvino", "--model", model]
        command += ["--task", "text-generation-with-past", OPENVINO_FOLDER]
    elif model in (GPT2, SMOLLM2):
        command = [TOOLS / "ct2-transformers-converter", "--force", "--model", model]
        command += ["--output_dir", ctranslate2_folder(model)]
    else:
        return
    subprocess.run(list(map(str, command)), check=True)


def main() -> None:
    FOLDER.mkdir(exist_ok=True)
    for model, forms in GGUF_FORMS.items():
        done = FOLDER / f"{Path(model).name}.done"
        if not done.exists():
            write_gguf(model, forms)
            export(model)
            done.touch()
    for model in (MPNET, MODERNBERT):
        if not onnx_file(model).exists():
            write_onnx(model)


if __name__ == "__main__":
    main()
