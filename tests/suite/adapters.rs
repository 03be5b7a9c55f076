//! LoRA adapters, from the folder to the answer.

use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use futures::executor::block_on;
use serde_json::{Value, json};
use vllm_inferencer::{
    Device, Drafts, Engine, EngineOptions, Event, Kernels, ModelLoader, Progress, Request,
};

use crate::common::hub::Hub;
use crate::common::server::Server;
use crate::common::{Run, binary, edit_weights, engine, run, run_with_stdin, set, tiny, tiny_copy};

const PROMPT: &str = "Once upon a time there was a long road that led to the sea, and on it";

fn lora(name: &str) -> String {
    format!("{name}={}", tiny(&format!("lora/{name}")))
}

fn on(base: &str, adapter: &Path) -> Run {
    run(&mut binary(&[
        "--prompt",
        "a",
        "--model",
        &tiny(base),
        "--lora",
        &format!("x={}", adapter.display()),
    ]))
}

#[test]
fn mixed_requests_get_what_each_adapter_gives_alone_with_speculation_and_cached_prefixes() {
    let request = Request::new(PROMPT).max_tokens(60).ignore_eos(true).logprobs(true);
    let alone = ["llama", "lora/llama", "lora/patterns"].map(|name| {
        let engine = engine(&tiny(name), Kernels::Tuned, |options| options.drafts = Drafts::None);
        engine.generate(request.clone()).unwrap().logprobs
    });
    assert!(alone[0] != alone[1] && alone[1] != alone[2]);

    let loader = ModelLoader::new(tiny("llama")).device(Device::Cpu);
    let model =
        loader.adapter("a", tiny("lora/llama")).adapter("b", tiny("lora/patterns")).load().unwrap();
    let base = Engine::start(model, EngineOptions::default()).unwrap();
    let engines = [base.clone(), base.with_adapter("a").unwrap(), base.with_adapter("b").unwrap()];
    for (engine, expected) in engines.iter().zip(&alone) {
        let answer = engine.generate(request.clone()).unwrap();
        assert_eq!((answer.cached_tokens, &answer.logprobs), (0, expected));
    }
    let together = engines
        .each_ref()
        .map(|engine| engine.prepare(request.clone(), 1).unwrap().start().unwrap());
    for (generation, expected) in together.into_iter().zip(&alone) {
        let answer = block_on(generation.response()).unwrap();
        assert!(answer.cached_tokens > 0 && answer.logprobs == *expected);
    }
    assert!(base.with_adapter("c").is_err());

    // Drafts made without the adapter would seldom be right.
    let counts = Arc::new([AtomicUsize::new(0), AtomicUsize::new(0)]);
    let seen = Arc::clone(&counts);
    let prepared = engines[1].prepare(request, 1).unwrap().on_progress(move |progress| {
        if let Progress::Drafts { proposed, accepted, .. } = progress {
            seen[0].fetch_add(proposed, Relaxed);
            seen[1].fetch_add(accepted, Relaxed);
        }
    });
    let mut batch = prepared.start().unwrap();
    while !matches!(block_on(batch.next_event()).unwrap().unwrap().1, Event::Done(_)) {}
    let [proposed, accepted] = counts.each_ref().map(|count| count.load(Relaxed));
    assert!(accepted > 30 && 2 * accepted > proposed, "{accepted} of {proposed}");
}

#[test]
fn model_picks_an_adapter_on_the_server_and_in_a_file() {
    let flags = [
        "--device",
        "cpu",
        "--model",
        &tiny("llama"),
        "--lora",
        &lora("llama"),
        "--lora",
        &lora("patterns"),
    ];
    let server = Server::spawn(
        binary(&flags).args(["--served-model-name=base", "--response-cache-ttl=600"]),
    )
    .ready();
    let printed = |flags: &[&str]| run(binary(flags).args(["--prompt", PROMPT])).ok();
    let texts = ["llama", "lora/llama", "lora/patterns"]
        .map(|name| printed(&["--device", "cpu", "--model", &tiny(name)]));
    for (name, text) in [Value::Null, "llama".into(), "patterns".into()].iter().zip(&texts) {
        assert_eq!(
            server.generate(&json!({"prompt": PROMPT, "model": name})).ok()["text"],
            text[..text.len() - 1]
        );
    }
    assert_eq!(printed(&flags), texts[2]);
    let file = [json!(tiny("llama")), "llama".into(), Value::Null, "other".into()]
        .map(|name| json!({"prompt": PROMPT, "model": name}).to_string());
    let ran = run_with_stdin(binary(&flags).args(["--input", "-"]), file.join("\n").as_bytes());
    ran.fails(2, &["line 4", r#""llama", "patterns""#]);
    for (line, text) in ran.stdout.lines().zip(&texts) {
        assert_eq!(serde_json::from_str::<Value>(line).unwrap()["text"], text[..text.len() - 1]);
    }

    let cards = server.get("/v1/models").ok()["data"].take();
    assert_eq!(
        (&cards[0]["parent"], &cards[2]["id"], &cards[2]["parent"]),
        (&Value::Null, &json!("patterns"), &json!("base"))
    );
    let fingerprint = |name| {
        ModelLoader::new(tiny(name))
            .device(Device::Cpu)
            .load()
            .unwrap()
            .system_fingerprint()
            .unwrap()
    };
    let fingerprints = ["llama", "lora/llama", "lora/patterns"].map(fingerprint);
    assert!((0..3).all(|at| cards[at]["system_fingerprint"] == fingerprints[at]
        && fingerprints[at] != fingerprints[(at + 1) % 3]));
    assert_eq!(server.metric(r#"inference_requests_total{model="patterns",status="200"}"#), 1.0);
    assert_eq!(server.metric("vllm:num_requests_waiting"), 0.0);
}

#[test]
fn an_adapter_as_the_model_may_bring_its_tokenizer_and_a_stray_config() {
    let folder = tiny_copy("lora/gpt2");
    let chat = || {
        run(binary(&["--chat", "--prompt", "Hi", "--max-tokens", "3", "--model"])
            .arg(folder.path()))
    };
    chat().fails(2, &["no chat template"]);
    for name in ["tokenizer.json", "chat_template.jinja", "config.json"] {
        fs::copy(Path::new(&tiny("qwen3")).join(name), folder.path().join(name)).unwrap();
    }
    chat().ok();
    set(
        &folder.path().join("adapter_config.json"),
        "base_model_name_or_path",
        json!("/no/such/base"),
    );
    chat().fails(2, &["is an adapter", "/no/such/base", "--lora"]);
}

#[test]
fn a_wrong_base_or_an_unsupported_kind_is_named_at_the_start() {
    for (key, value, words) in [
        ("use_dora", json!(true), "DoRA"),
        ("peft_type", json!("IA3"), "IA3"),
        ("task_type", json!("SEQ_CLS"), "SEQ_CLS"),
        ("bias", json!("all"), "bias"),
        ("modules_to_save", json!(["lm_head"]), "modules_to_save"),
        ("init_lora_weights", json!("pissa"), "pissa"),
        ("use_something_new", json!(true), "use_something_new"),
        ("alpha_pattern", json!({"(": 1}), "alpha_pattern"),
    ] {
        let folder = tiny_copy("lora/llama");
        set(&folder.path().join("adapter_config.json"), key, value);
        on("llama", folder.path()).fails(1, &["adapter_config.json", words]);
    }
    let adapter = tiny("lora/llama");
    on("qwen3", adapter.as_ref()).fails(1, &["q_proj", "base that the adapter was made for"]);
    on("plain", adapter.as_ref()).fails(1, &["belongs to no attention or MLP layer"]);
    on("bert", adapter.as_ref()).fails(2, &["takes no adapters"]);
    on("llama", tiny("llama").as_ref()).fails(1, &["no adapter_config.json"]);
    run(&mut binary(&["--lora", "./no-name"])).fails(2, &["NAME=ID_OR_FOLDER"]);

    let folder = tiny_copy("lora/gpt2");
    set(
        &folder.path().join("adapter_config.json"),
        "base_model_name_or_path",
        json!("distilbert/distilgpt2"),
    );
    let wrong =
        run(&mut binary(&["--prompt", "a", "--lora", &format!("x={}", folder.path().display())]));
    wrong.fails(1, &["made for distilbert/distilgpt2, not for openai-community/gpt2"]);
}

/// A copy of the tiny GPT-2 adapter that names this `base`.
fn adapter_of(base: &str) -> tempfile::TempDir {
    let folder = tiny_copy("lora/gpt2");
    set(&folder.path().join("adapter_config.json"), "base_model_name_or_path", json!(base));
    folder
}

#[test]
fn an_adapter_of_a_quantised_copy_loads_on_the_full_weights() {
    let hub = Hub::start("plain", &[]);
    let expected = run(&mut binary(&["--prompt", "a", "--model", &tiny("lora/gpt2")])).ok();
    let with_adapter_of = |base| {
        let folder = adapter_of(base);
        run(hub.client(&["--prompt", "a", "--lora"]).arg(format!("x={}", folder.path().display())))
    };
    for base in ["someone/tiny-bnb-4bit", "a/Tiny-unsloth-bnb-4bit", "a/Meta-tiny-GPTQ-Int4"] {
        assert_eq!(with_adapter_of(base).ok(), expected, "{base}");
    }
    for base in ["someone/tiny-Instruct-bnb-4bit", "someone/other-bnb-4bit", "someone/4bit"] {
        with_adapter_of(base).fails(1, &["made for", base]);
    }

    let quantised = tiny_copy("plain");
    let settings = json!({"quant_method": "bitsandbytes"});
    set(&quantised.path().join("config.json"), "quantization_config", settings);
    let adapter = adapter_of(quantised.path().to_str().unwrap());
    run(binary(&["--prompt", "a", "--model"]).arg(adapter.path()))
        .fails(2, &["is quantised", "full weights", "--lora"]);
}

#[test]
fn a_base_under_another_name_is_judged_by_its_weights() {
    let (rounded, tuned) = (tiny_copy("plain"), tiny_copy("plain"));
    edit_weights(rounded.path(), |tensors| {
        tensors.values_mut().for_each(|one| *one = one.to_dtype(candle_core::DType::BF16).unwrap());
    });
    edit_weights(tuned.path(), |tensors| {
        let weight = tensors.get_mut("transformer.h.1.mlp.c_fc.weight").unwrap();
        *weight = (&*weight * 1.02).unwrap();
    });
    let hub = Hub::start("plain", &[]);
    let run_on = |model: &Path, base: &str| {
        let folder = adapter_of(base);
        let lora = format!("x={}", folder.path().display());
        run(hub.client(&["--prompt", "a", "--lora", &lora, "--model"]).arg(model))
    };
    run_on(tuned.path(), "test/tiny").fails(0, &["made for test/tiny", "not here to compare"]);
    run(&mut hub.client(&["--download-only"])).ok();
    for base in ["test/tiny", &tiny("plain")] {
        let same = run_on(rounded.path(), base);
        assert!(same.code == Some(0) && !same.stderr.contains("made for"), "{same:?}");
        run_on(tuned.path(), base).fails(1, &["made for", base, "whose weights differ"]);
    }
}
