//! Model folders: the kinds that load, and the kinds that are refused.

use std::fs;
use std::path::Path;

use crate::common::server::Server;
use crate::common::{
    Run, assert_mentions, binary, cases, edit_weights, engine, records, run, set, tiny, tiny_copy,
};
use serde_json::{Value, json};
use vllm_inferencer::{FinishReason, Kernels, Request};

fn gives_output_of(folder: &Path, variant: &str) {
    for kernels in [Kernels::Tuned, Kernels::Reference] {
        let engine = engine(folder.to_str().unwrap(), kernels, |_| {});
        cases(&format!("tiny/{variant}.jsonl")).iter().for_each(|case| case.check(&engine, true));
    }
}

fn generate(folder: &Path) -> Run {
    run(binary(&["--prompt", "Once upon a time", "--model"]).arg(folder))
}

#[test]
fn folders_saved_by_transformers_match_it() {
    let gpt2 = ["plain", "f16", "bf16_sharded", "options"];
    let rotary = "llama llama_biases qwen2 qwen3 gemma3_text gpt_neox granite mistral smollm3";
    let mixed = ["qwen3_5", "gemma3", "gemma4", "lfm2", "lfm3", "granite4"];
    for variant in gpt2.into_iter().chain(rotary.split(' ')).chain(mixed) {
        gives_output_of(tiny(variant).as_ref(), variant);
    }
}

#[test]
fn pythia_matches_transformers() {
    let engine = engine("EleutherAI/pythia-160m", Kernels::Tuned, |_| {});
    for case in cases("pythia.jsonl") {
        let response = engine.generate(case.request().logprobs(true)).unwrap();
        assert_eq!((response.token_ids, response.completion), (case.token_ids, case.completion));
        // Its logits are in the hundreds, where FP32's own rounding comes near the usual 1e-3.
        let mut pairs = response.logprobs.iter().flatten().zip(&case.logprobs);
        assert!(pairs.all(|(ours, theirs)| (ours - theirs).abs() < 2e-3));
    }
}

#[test]
fn tokenizers_are_rebuilt_where_their_class_in_transformers_does_that() {
    for record in records("tiny/tokenizer_classes.jsonl") {
        let folder = tiny_copy(record["variant"].as_str().unwrap());
        for (key, value) in record["settings"].as_object().unwrap() {
            set(&folder.path().join("tokenizer_config.json"), key, value.clone());
        }
        let server = Server::spawn(binary(&["--model"]).arg(folder.path())).ready();
        let encode =
            |text| server.post("/tokenize", &json!({ "prompt": text })).ok()["tokens"].take();
        assert_eq!(
            Value::from_iter(record["texts"].as_array().unwrap().iter().map(encode)),
            record["ids"],
            "{record}"
        );
    }
}

#[test]
fn keys_of_the_other_families_are_honoured_or_refused() {
    for (variant, key, value, words) in [
        ("gemma3_text", "final_logit_softcapping", json!(30.0), "final_logit_softcapping"),
        ("gemma3_text", "attn_logit_softcapping", json!(50.0), "attn_logit_softcapping"),
        ("gemma3_text", "use_bidirectional_attention", json!(true), "use_bidirectional_attention"),
        ("gemma3_text", "layer_types", json!(["full_attention"]), "1 entries for 2 layers"),
        ("gpt_neox", "hidden_act", json!("relu"), "hidden_act \"relu\""),
        ("gpt_neox", "rope_parameters", json!({"partial_rotary_factor": 0.4}), "no whole pairs"),
        ("granite", "is_causal", json!(false), "is_causal"),
        ("granite", "logits_scaling", json!(0), "logits_scaling is 0"),
        ("granite4", "layer_types", json!(["mamba", "attention"]), "Mamba layers"),
        ("granite4", "num_local_experts", json!(8), "experts"),
        ("qwen3_5", "model_type", json!("qwen3_5_moe"), "has experts"),
        ("gemma4", "text_config", json!({"enable_moe_block": true}), "experts"),
        ("gemma4", "text_config", json!({"num_kv_shared_layers": 28}), "no full_attention layer"),
        ("lfm2", "conv_L_cache", json!(0), "conv_L_cache is 0"),
        ("mistral", "sliding_window", json!(0), "sliding_window is 0"),
        ("smollm3", "use_sliding_window", json!(true), "use_sliding_window"),
        ("smollm3", "auto_map", json!({"AutoModelForCausalLM": "own.Model"}), "auto_map"),
    ] {
        let folder = tiny_copy(variant);
        set(&folder.path().join("config.json"), key, value);
        generate(folder.path()).fails(1, &[words]);
    }

    // As Gemma 3's checkpoints were first published.
    let folder = tiny_copy("gemma3_text");
    let old = json!({"layer_types": null, "rope_parameters": null, "sliding_window_pattern": 2, "rope_theta": 5000,
                     "rope_local_base_freq": 100, "rope_scaling": {"rope_type": "linear", "factor": 4}});
    for (key, value) in old.as_object().unwrap() {
        set(&folder.path().join("config.json"), key, value.clone());
    }
    gives_output_of(folder.path(), "gemma3_text");
}

#[test]
fn tensor_names_may_lack_the_prefix_or_name_the_tied_head() {
    let renames = [("transformer.", ""), ("transformer.wte", "lm_head")];
    for (from, to) in renames {
        let folder = tiny_copy("plain");
        edit_weights(folder.path(), |tensors| {
            *tensors =
                tensors.drain().map(|(name, tensor)| (name.replace(from, to), tensor)).collect();
        });
        gives_output_of(folder.path(), "plain");
    }
}

#[test]
fn json_files_may_have_been_through_a_windows_editor() {
    let folder = tiny_copy("plain");
    for name in ["config.json", "tokenizer.json", "generation_config.json"] {
        let path = folder.path().join(name);
        let text = format!("\u{feff}{}", fs::read_to_string(&path).unwrap().replace('\n', "\r\n"));
        fs::write(path, text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>())
            .unwrap();
    }
    gives_output_of(folder.path(), "plain");
}

#[test]
fn truncation_and_padding_in_the_tokenizer_are_off() {
    let folder = tiny_copy("plain");
    let path = folder.path().join("tokenizer.json");
    set(&path, "truncation", json!({"max_length": 2, "strategy": "LongestFirst", "stride": 0}));
    let padding = json!({"strategy": {"Fixed": 40}, "direction": "Right", "pad_id": 0,
                         "pad_type_id": 0, "pad_token": "<|endoftext|>"});
    set(&path, "padding", padding);
    gives_output_of(folder.path(), "plain");
}

#[test]
fn an_index_whose_shards_are_gone_is_stale() {
    let folder = tiny_copy("bf16_sharded");
    let single = folder.path().join("model.safetensors");
    fs::copy(Path::new(&tiny("plain")).join("model.safetensors"), &single).unwrap();
    let is_shard = |path: &Path| path.to_str().unwrap().contains("model-0");
    let files = fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().path());
    files.filter(|path| is_shard(path)).for_each(|shard| fs::remove_file(shard).unwrap());
    gives_output_of(folder.path(), "plain");
    fs::remove_file(&single).unwrap();
    generate(folder.path()).fails(1, &["model-00001", "all the shards"]);
}

#[test]
fn end_tokens_come_from_the_generation_config_then_the_config() {
    let case = &cases("tiny/plain.jsonl")[0];
    let end = case.token_ids[5];
    let kept = case.token_ids.iter().position(|&id| id == end).unwrap();
    let folder = tiny_copy("plain");
    let stops = || {
        let engine = engine(folder.path().to_str().unwrap(), Kernels::Tuned, |_| {});
        let response = engine.generate(case.request()).unwrap();
        assert_eq!(response.token_ids, case.token_ids[..kept]);
        assert_eq!(response.finish_reason, FinishReason::Stop);
    };
    let generation = folder.path().join("generation_config.json");
    set(&generation, "eos_token_id", json!([319, end]));
    set(&generation, "num_beams", json!(4));
    stops();
    assert_mentions(&generate(folder.path()).stderr, &["not applied", "num_beams"]);

    fs::remove_file(generation).unwrap();
    set(&folder.path().join("config.json"), "eos_token_id", json!(end));
    stops();
}

#[test]
fn a_token_beyond_the_embedding_is_refused() {
    let folder = tiny_copy("plain");
    set(&folder.path().join("config.json"), "vocab_size", json!(100));
    edit_weights(folder.path(), |tensors| {
        let embedding = tensors.get_mut("transformer.wte.weight").unwrap();
        *embedding = embedding.narrow(0, 0, 100).unwrap();
    });
    let engine = engine(folder.path().to_str().unwrap(), Kernels::Tuned, |_| {});
    assert!(engine.generate(Request::new("A")).is_ok());
    let error = engine.generate(Request::new("A 😀")).unwrap_err();
    assert_mentions(&error.to_string(), &["only 100 embeddings"]);
}

#[test]
fn unsupported_or_mismatched_configurations_are_refused_by_name() {
    let table: &[(&str, Value, &[&str])] = &[
        ("model_type", json!("t5"), &["model_type \"t5\"", "gpt2"]),
        ("model_type", json!(null), &["model_type is missing"]),
        ("architectures", json!(["GPT2ForTokenClassification"]), &["GPT2ForTokenClassification"]),
        ("activation_function", json!("relu"), &["activation_function \"relu\""]),
        ("add_cross_attention", json!(true), &["add_cross_attention"]),
        ("pruned_heads", json!({"0": [1]}), &["pruned_heads"]),
        ("quantization_config", json!({"bits": 4}), &["quantization_config"]),
        ("layer_norm_epsilon", json!(-1), &["layer_norm_epsilon is -1"]),
        ("n_head", json!(0), &["n_head is 0"]),
        ("n_head", json!(5), &["not a multiple"]),
        ("n_embd", json!("24"), &["n_embd", "invalid type"]),
        ("n_positions", json!(u64::MAX), &["n_positions"]),
        ("n_embd", json!(48), &["wte.weight has shape [320, 24], not [320, 48]", "config.json"]),
        ("n_layer", json!(3), &["no tensor transformer.h.2"]),
        ("tie_word_embeddings", json!(false), &["no tensor lm_head.weight"]),
    ];
    for (key, value, words) in table {
        let folder = tiny_copy("plain");
        set(&folder.path().join("config.json"), key, value.clone());
        generate(folder.path()).fails(1, words);
    }
}

#[test]
fn llama_options_that_are_not_supported_are_refused_by_name() {
    let table: &[(&str, Value, &[&str])] = &[
        ("model_type", json!("mixtral"), &["\"mixtral\"", "qwen3"]),
        ("architectures", json!(["Qwen3ForTokenClassification"]), &["Qwen3ForTokenClassification"]),
        ("hidden_act", json!("gelu"), &["hidden_act \"gelu\""]),
        ("use_sliding_window", json!(true), &["use_sliding_window"]),
        ("layer_types", json!(["sliding_attention"]), &["sliding_attention"]),
        ("rope_scaling", json!({"type": "yarn", "factor": 4}), &["\"yarn\""]),
        ("rope_parameters", json!({"rope_type": "linear"}), &["factor is missing"]),
        ("rope_parameters", json!({"rope_type": "llama3"}), &["factor is missing"]),
        ("rope_parameters", json!({"rope_theta": 0}), &["rope_theta is 0"]),
        ("partial_rotary_factor", json!(0.5), &["partial_rotary_factor"]),
        ("num_key_value_heads", json!(3), &["not a multiple"]),
        ("head_dim", json!(7), &["head_dim is 7"]),
        ("head_dim", json!(8), &["q_proj.weight has shape"]),
    ];
    for (key, value, words) in table {
        let folder = tiny_copy("qwen3");
        set(&folder.path().join("config.json"), key, value.clone());
        generate(folder.path()).fails(1, words);
    }
}

#[test]
fn the_old_spelling_of_rope_scaling_means_the_same() {
    let folder = tiny_copy("llama");
    let path = folder.path().join("config.json");
    let mut rope =
        serde_json::from_slice::<Value>(&fs::read(&path).unwrap()).unwrap()["rope_parameters"]
            .take();
    set(&path, "rope_parameters", Value::Null);
    set(&path, "rope_theta", rope["rope_theta"].take());
    rope["type"] = rope["rope_type"].take();
    set(&path, "rope_scaling", rope);
    gives_output_of(folder.path(), "llama");
}

#[test]
fn a_model_too_large_for_the_memory_is_refused_before_its_weights_are_looked_for() {
    let folder = tiny_copy("qwen3");
    fs::remove_file(folder.path().join("model.safetensors")).unwrap();
    for key in ["hidden_size", "intermediate_size"] {
        set(&folder.path().join("config.json"), key, json!(1 << 24));
    }
    let refused = run(binary(&["--prompt", "a", "--device", "cpu", "--model"]).arg(folder.path()));
    refused.fails(1, &["take at least 3221", "may use"]);
}

#[test]
fn damaged_files_are_named() {
    type Damage = fn(&mut Vec<u8>);
    let table: &[(&str, Damage, &str)] = &[
        ("model.safetensors", |bytes| bytes.truncate(bytes.len() - 1), "truncated"),
        ("model.safetensors", |bytes| bytes.truncate(100), "truncated"),
        ("model.safetensors", |bytes| bytes.clear(), "not a safetensors file"),
        ("model.safetensors", |bytes| bytes.push(0), "corrupt"),
        ("model.safetensors", |bytes| bytes[8..60].fill(7), "corrupt header"),
        (
            "model.safetensors",
            |bytes| *bytes = b"<html>Bad gateway</html>".into(),
            "not a safetensors",
        ),
        ("model.safetensors", |bytes| *bytes = b"version https://git-lfs".into(), "git lfs pull"),
        ("config.json", |bytes| bytes.truncate(50), "not a JSON object"),
        ("tokenizer.json", |bytes| bytes.truncate(500), "not a valid Tokenizer"),
        ("generation_config.json", |bytes| bytes.clear(), "not a JSON object"),
    ];
    for (name, damage, words) in table {
        let folder = tiny_copy("plain");
        let path = folder.path().join(name);
        let mut bytes = fs::read(&path).unwrap();
        damage(&mut bytes);
        fs::write(path, bytes).unwrap();
        generate(folder.path()).fails(1, &[name, words]);
        if *name != "generation_config.json" {
            run(binary(&["--download-only", "--model"]).arg(folder.path()))
                .fails(1, &[name, words]);
        }
    }
}

#[test]
fn integer_weights_are_refused() {
    let folder = tiny_copy("plain");
    edit_weights(folder.path(), |tensors| {
        let bias = tensors.get_mut("transformer.ln_f.bias").unwrap();
        *bias = bias.to_dtype(candle_core::DType::U8).unwrap();
    });
    generate(folder.path()).fails(1, &["ln_f.bias is U8", "F32, F16 or BF16"]);
}

#[test]
fn incomplete_folders_name_the_remedy() {
    let table = [
        ("tokenizer.json", "vocab.json", "AutoTokenizer"),
        ("model.safetensors", "pytorch_model.bin", "only .bin"),
        ("model.safetensors", "other", "no model.safetensors"),
        ("config.json", "other", "no config.json"),
    ];
    for (from, to, words) in table {
        let folder = tiny_copy("plain");
        fs::rename(folder.path().join(from), folder.path().join(to)).unwrap();
        generate(folder.path()).fails(1, &[words]);
    }
}

#[test]
fn a_mistyped_path_is_not_a_hub_request() {
    for path in ["./nope", "../nope", "/no/such", "~/model", "nope", "tests/nope", "a/b/c", "a/b/"]
    {
        generate(path.as_ref()).fails(2, &["no folder", path]);
    }
    generate(&Path::new(&tiny("plain")).join("config.json")).fails(2, &["is a file"]);
}

#[test]
fn a_tokenizer_that_makes_its_library_panic_is_an_error() {
    let folder = tiny_copy("plain");
    let template = json!({"type": "TemplateProcessing", "pair": [], "special_tokens": {},
                          "single": [{"SpecialToken": {"id": "<missing>", "type_id": 0}}]});
    set(&folder.path().join("tokenizer.json"), "post_processor", template);
    generate(folder.path()).fails(1, &["not a valid Tokenizer"]);
}
