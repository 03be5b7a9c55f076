//! GGUF files: the ways to name one, what loads, and what is refused.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::common::hub::Hub;
use crate::common::server::Server;
use crate::common::{binary, copy_folder, run, run_with_stdin, tiny};

const FAMILIES: [&str; 9] =
    ["gpt2", "llama", "mistral", "qwen2", "qwen3", "smollm3", "granite", "gpt_neox", "gemma3_text"];

const PROMPT: &str = "The keeper of the lighthouse, José, counted 1,024 ships.\n  Then he slept";

fn file(name: &str) -> String {
    tiny(&format!("gguf/{name}.gguf"))
}

/// The Tokens and logprobs of a Prompt's continuation, and the Tokens of a chat's reply.
fn answers(model: &str, flags: &[&str]) -> Vec<Value> {
    let settings = json!({"max_tokens": 12, "logprobs": true});
    let line = |key: &str, value| {
        let mut body = settings.clone();
        body[key] = value;
        format!("{body}\n")
    };
    let input = line("prompt", json!(PROMPT))
        + &line("messages", json!([{"role": "user", "content": "Hello"}]));
    let mut command = binary(&["--model", model, "--device", "cpu", "--input", "-"]);
    let output = run_with_stdin(command.args(flags), input.as_bytes()).ok();
    let kept = |line: &str| {
        let answer: Value = line.parse().unwrap();
        assert!(answer["token_ids"][0].is_u64(), "{answer}");
        json!([
            answer["prompt_tokens"],
            answer["token_ids"],
            answer["logprobs"],
            answer["completion"]
        ])
    };
    let answers = Vec::from_iter(output.lines().map(kept));
    assert!(answers[0][2][0].is_f64(), "{output}");
    answers
}

fn refusal(model: &Path, words: &[&str]) {
    run(binary(&["--prompt", "a", "--model"]).arg(model)).fails(1, words);
}

fn replace(bytes: &mut [u8], old: &[u8], new: &[u8]) {
    let at = bytes.windows(old.len()).position(|window| window == old).unwrap();
    bytes[at..at + old.len()].copy_from_slice(new);
}

/// A copy of a file in which the first `old` is `new`, which has the same length.
fn edited(name: &str, old: &[u8], new: &[u8]) -> tempfile::NamedTempFile {
    let mut bytes = fs::read(file(name)).unwrap();
    replace(&mut bytes, old, new);
    let copy = tempfile::NamedTempFile::with_suffix(".gguf").unwrap();
    fs::write(&copy, bytes).unwrap();
    copy
}

/// A repository as people publish them, with several files and no `config.json`.
fn repository() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    fs::copy(file("quantized"), folder.path().join("tiny-Q4_K_M.gguf")).unwrap();
    fs::copy(
        edited("llama", b"\x05\0\0\0\0\0\0\0llama", b"\x05\0\0\0\0\0\0\0mamba"),
        folder.path().join("other-F16.gguf"),
    )
    .unwrap();
    copy_folder(tiny("gguf/split").as_ref(), &folder.path().join("BF16"));
    folder
}

#[test]
fn a_bf16_file_of_each_family_gives_the_bits_of_its_safetensors() {
    for family in FAMILIES {
        assert_eq!(
            answers(&file(family), &[]),
            answers(&tiny(&format!("gguf/{family}")), &[]),
            "{family}"
        );
    }
}

#[test]
fn a_file_of_each_hybrid_gives_the_answers_of_its_safetensors_also_with_an_adapter() {
    for family in ["qwen3_5", "gemma4", "lfm2", "lfm3", "granite4"] {
        let adapter = format!("tuned={}", tiny(&format!("lora/{family}")));
        // The file has Granite's gate and widening as two tensors, which the adapter updates as one.
        for flags in [&[][..], &["--lora", &adapter]].into_iter().take(if family == "granite4" {
            1
        } else {
            2
        }) {
            let [mut ours, mut expected] =
                [file(family), tiny(family)].map(|model| answers(&model, flags));
            // The converter reorders Qwen's value heads, and so one sum.
            for (ours, expected) in
                ours.iter_mut().zip(&mut expected).take(usize::from(family == "qwen3_5"))
            {
                let [a, b] = [ours, expected]
                    .map(|answer| serde_json::from_value::<Vec<f64>>(answer[2].take()).unwrap());
                assert!(a.iter().zip(b).all(|(a, b)| (a - b).abs() < 1e-4));
            }
            assert_eq!(ours, expected, "{family}");
        }
    }
}

#[test]
fn a_file_is_named_by_its_path_its_folder_or_any_of_its_parts() {
    let (expected, folder) = (answers(&file("qwen2"), &[]), tempfile::tempdir().unwrap());
    let blob = folder.path().join("sha256-0123");
    fs::copy(file("qwen2"), &blob).unwrap();
    let names = [
        tiny("gguf/split"),
        tiny("gguf/split/tiny-BF16-00002-of-00004.gguf"),
        tiny("gguf:QWEN2"),
        blob.display().to_string(),
    ];
    for name in names {
        assert_eq!(answers(&name, &[]), expected, "{name}");
    }
    run(&mut binary(&["--model", &tiny("gguf"), "--prompt", "a"]))
        .fails(2, &["several GGUF files", "qwen3"]);
    run(&mut binary(&["--model", "models/absent.gguf", "--prompt", "a"]))
        .fails(2, &["there is no file"]);

    run(&mut binary(&["--model", &(file("qwen2") + ":BF16"), "--prompt", "a"]))
        .fails(2, &["drop the tag"]);

    copy_folder(tiny("gguf/split").as_ref(), folder.path());
    let third = folder.path().join("tiny-BF16-00003-of-00004.gguf");
    fs::remove_file(third).unwrap();
    refusal(folder.path(), &["tiny-BF16-00003-of-00004.gguf", "all its parts"]);
    fs::rename(folder.path().join("tiny-BF16-00001-of-00004.gguf"), &blob).unwrap();
    refusal(&blob, &["has 4 parts"]);
}

#[test]
fn a_tag_downloads_one_model_which_then_loads_offline_and_is_listed() {
    let (hub, folder) = (Hub::start("plain", &[]), repository());
    hub.push(folder.path());
    let generate = |model: &str, more: &[&str]| {
        run(hub.client(&["--model", model, "--prompt", "a"]).args(more))
    };
    generate("test/tiny", &[]).fails(2, &["as in test/tiny:Q4_K_M", "BF16"]);
    generate("test/tiny:Q2_K", &[]).fails(2, &["no GGUF file with the tag \"Q2_K\""]);
    generate("test/tiny:F16", &[]).fails(1, &["general.architecture \"mamba\" is not supported"]);
    assert!(!hub.repository().join("blobs").exists(), "a refused file is not downloaded");

    for (tag, local) in [("q4_k_m", file("quantized")), ("BF16", file("qwen2"))] {
        let (model, expected) = (format!("test/tiny:{tag}"), generate(&local, &[]).ok());
        assert_eq!(generate(&model, &[]).ok(), expected);
        assert_eq!(generate(&model, &["--offline"]).ok(), expected);
    }
    let listed = run(&mut hub.client(&["--list-models"])).ok();
    let rows: Vec<Vec<&str>> = listed.lines().map(|line| line.split('\t').collect()).collect();
    let size = format!("{:.2} kB", fs::metadata(file("quantized")).unwrap().len() as f64 / 1e3);
    assert_eq!((rows.len(), rows[0][0]), (2, "test/tiny:BF16"));
    assert_eq!(
        rows[1],
        ["test/tiny:Q4_K_M", "generator", &size, "fedcba9876543210fedcba9876543210fedcba98"]
    );

    // Another tool's cache has no listing of ours.
    fs::remove_dir_all(hub.repository().join(".vllm_inferencer")).unwrap();
    generate("test/tiny:BF16", &["--offline"]).ok();
    generate("test/tiny:F16", &["--offline"]).fails(1, &["not in the cache"]);
}

#[test]
fn a_repository_with_one_file_needs_no_tag_and_then_loads_offline() {
    let hub = Hub::start("gguf/split", &[]);
    let path = run(&mut hub.client(&["--download-only"])).ok();
    let expected = run(&mut hub.client(&["--model", path.trim(), "--prompt", "a"])).ok();
    assert_eq!(run(&mut hub.client(&["--offline", "--prompt", "a"])).ok(), expected);
}

#[test]
fn what_cannot_run_is_refused_by_name() {
    let embeddings = |kind: u8| {
        let shape = [&[2, 0, 0, 0][..], &256_u64.to_le_bytes(), &320_u64.to_le_bytes()].concat();
        [&b"token_embd.weight"[..], &shape, &[kind]].concat()
    };
    for (copy, words) in [
        (edited("quantized", &embeddings(14), &embeddings(23)), "token_embd.weight is IQ4_XS"),
        (edited("qwen2", b"gpt-2", b"poro!"), "tokenizer.ggml.pre \"poro!\" is not supported"),
        (
            edited("qwen2", b"blk.1.attn_k.bias", b"blk.1.attn_x.bias"),
            "no tensor blk.1.attn_k.bias",
        ),
        (edited("llama", b"rope_freqs", b"rope_extra"), "rope_extra.weight is not supported"),
        (edited("gemma3_text", b"linear", b"yarn!!"), "rope.scaling.type \"yarn!!\" is not"),
        (edited("qwen2", b"GGUF\x03", b"GGUF\x09"), "version 9"),
        (edited("qwen2", b"GGUF", b"<htm"), "not a GGUF file"),
    ] {
        refusal(copy.path(), &[words]);
    }
    let (whole, cut) = (
        fs::read(file("quantized")).unwrap(),
        tempfile::NamedTempFile::with_suffix(".gguf").unwrap(),
    );
    for length in [0, 3000, whole.len() - 1] {
        fs::write(&cut, &whole[..length]).unwrap();
        refusal(cut.path(), &["truncated"]);
    }
    let mut int8 = binary(&["--model", &file("quantized"), "--prompt", "a", "--precision", "int8"]);
    run(&mut int8).fails(2, &["quantised already"]);
}

#[test]
fn a_quantized_file_is_close_to_its_widened_weights_and_has_another_fingerprint() {
    let body = json!({"prompt": PROMPT, "max_tokens": 0, "echo": true, "logprobs": 0});
    let [(blocks, health), (widened, _)] = ["tuned", "reference"].map(|kernels| {
        let mut command =
            binary(&["--model", &file("quantized"), "--device", "cpu", "--kernels", kernels]);
        let server = Server::spawn(&mut command).ready();
        let scores =
            server.post("/v1/completions", &body).ok()["choices"][0]["logprobs"]["token_logprobs"]
                .take();
        let scores = Vec::from_iter(scores.as_array().unwrap().iter().filter_map(Value::as_f64));
        (scores, server.get("/health").ok())
    });
    let error =
        blocks.iter().zip(&widened).map(|(a, b)| (a - b).abs()).sum::<f64>() / blocks.len() as f64;
    assert!(blocks.len() > 30 && error > 0.0 && error < 0.05, "{error}");
    assert_eq!(health["precision"], "quantized");
}

#[test]
fn an_adapter_gives_the_same_bits_on_a_file_as_on_its_safetensors() {
    let (folder, device) = (tempfile::tempdir().unwrap(), &candle_core::Device::Cpu);
    let matrix = |name: &str, shape: [usize; 2]| {
        let values = (0..shape[0] * shape[1]).map(|at| (at * 37 % 101) as f32 / 200.0 - 0.25);
        let name = format!("base_model.model.model.layers.0.self_attn.q_proj.lora_{name}.weight");
        (name, candle_core::Tensor::from_vec(values.collect(), &shape, device).unwrap())
    };
    let tensors = std::collections::HashMap::from([matrix("A", [2, 32]), matrix("B", [64, 2])]);
    candle_core::safetensors::save(&tensors, folder.path().join("adapter_model.safetensors"))
        .unwrap();
    let flags = ["--lora", &format!("tuned={}", folder.path().display())];
    let name_base = |base: &str| {
        let config = json!({"peft_type": "LORA", "base_model_name_or_path": tiny(base)});
        fs::write(folder.path().join("adapter_config.json"), config.to_string()).unwrap();
    };
    name_base("gguf/llama");
    let adapted = answers(&file("llama"), &flags);
    assert_eq!(adapted, answers(&tiny("gguf/llama"), &flags));
    assert_ne!(adapted, answers(&file("llama"), &[]));

    name_base("gguf/qwen2");
    run(binary(&["--model", &file("llama"), "--prompt", "a"]).args(flags))
        .fails(1, &["whose weights differ"]);
}

#[test]
fn lying_sizes_are_refused_under_a_memory_cap() {
    let whole = fs::read(file("quantized")).unwrap();
    let copy = tempfile::NamedTempFile::with_suffix(".gguf").unwrap();
    // What could be a count, a length or a dimension: a small number of 4 or 8 bytes.
    let is_size = |&at: &usize| whole[at] != 0 && whole[at + 2..at + 4] == [0, 0];
    let tensors = whole.windows(10).position(|window| window == b"token_embd").unwrap();
    let sizes = (8..1500).chain(tensors - 300..tensors + 300).filter(is_size);
    let mut refused = 0;
    for (at, byte) in sizes.step_by(2).zip([3, 2, 4].into_iter().cycle()) {
        let mut bytes = whole.clone();
        bytes[at + byte] = 0x7f;
        fs::write(&copy, bytes).unwrap();
        let mut capped = std::process::Command::new("sh");
        capped.args([
            "-c",
            r#"ulimit -d 400000 && exec "$@""#,
            "sh",
            env!("CARGO_BIN_EXE_vllm_inferencer"),
        ]);
        capped.args(["--prompt", "a", "--max-tokens", "1", "--kv-cache-mb", "1", "--threads", "2"]);
        let output = capped.args(["--device", "cpu", "--model"]).arg(copy.path()).output().unwrap();
        let (code, said) = (output.status.code(), String::from_utf8_lossy(&output.stderr));
        assert!(matches!(code, Some(0..=2)) && !said.contains("memory allocation"), "{at}: {said}");
        refused += usize::from(code != Some(0));
    }
    assert!(refused > 40, "{refused}");
}

#[test]
fn schemas_and_tools_shape_a_quantized_files_answers() {
    // A template that takes tools and does not reason, and a context with room for the tools.
    let (mut bytes, copy) = (
        fs::read(file("quantized")).unwrap(),
        tempfile::NamedTempFile::with_suffix(".gguf").unwrap(),
    );
    replace(&mut bytes, b"tools is not none", b"false            ");
    replace(&mut bytes, b"</think>", b"</other>");
    replace(&mut bytes, b"context_length\x04\0\0\0\x80\0", b"context_length\x04\0\0\0\0\x04");
    fs::write(&copy, bytes).unwrap();
    let server = Server::spawn(binary(&["--model"]).arg(copy.path())).ready();
    let schema =
        json!({"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]});
    let reply = |key: &str, value: Value, tools: Value| {
        let body =
            json!({"messages": [{"role": "user", "content": "Hi"}], key: value, "tools": tools});
        server.post("/v1/chat/completions", &body).ok()["choices"][0]["message"].take()
    };
    let is_valid =
        |text: &Value| text.as_str().unwrap().parse::<Value>().unwrap()["ok"].is_boolean();
    let format = json!({"type": "json_schema", "json_schema": {"name": "a", "schema": schema}});
    assert!(is_valid(&reply("response_format", format, Value::Null)["content"]));
    let tools = json!([{"type": "function", "function": {"name": "f", "parameters": schema}}]);
    let call = reply("tool_choice", json!({"type": "function", "function": {"name": "f"}}), tools);
    assert!(is_valid(&call["tool_calls"][0]["function"]["arguments"]), "{call}");
}
