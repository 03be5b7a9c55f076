//! Embedders and rerankers through the library, beside sentence-transformers.

use std::fs;
use std::path::Path;

use base64::Engine as _;
use serde_json::{Value, json};
use vllm_inferencer::{
    Device, EncodeRequest, EncoderEngine, EncoderOptions, InferenceError, Kernels, ModelKind,
    ModelLoader,
};

use crate::common::{assert_mentions, binary, edit_weights, records, run, set, tiny, tiny_copy};

pub fn encoder(model: &str, kernels: Kernels) -> EncoderEngine {
    let encoder =
        ModelLoader::new(model).device(Device::Cpu).kernels(kernels).load_encoder().unwrap();
    EncoderEngine::start(encoder, EncoderOptions::default()).unwrap()
}

pub fn from_base64(text: &Value) -> Vec<f32> {
    let bytes = base64::engine::general_purpose::STANDARD.decode(text.as_str().unwrap()).unwrap();
    bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect()
}

fn texts() -> (String, Vec<String>) {
    let file = records("encoder_texts.json").remove(0);
    serde_json::from_value(json!([file["query"], file["texts"]])).unwrap()
}

fn check(engine: &EncoderEngine, record: &Value) {
    let (query, texts) = texts();
    let requests = match (engine.kind(), record["prompt_name"].as_str()) {
        (ModelKind::Reranker, _) => {
            vec![EncodeRequest::rerank(&query, &texts), EncodeRequest::rerank(&texts[4], [query])]
        }
        (_, Some(name)) => vec![EncodeRequest::embed(&texts).prompt_name(name)],
        (_, None) => vec![EncodeRequest::embed(&texts)],
    };
    let encode = |request: EncodeRequest| engine.encode(&request.truncate(true)).unwrap().concat();
    let (ours, theirs) =
        (Vec::from_iter(requests.into_iter().flat_map(encode)), from_base64(&record["outputs"]));
    let worst = ours.iter().zip(&theirs).map(|(a, b)| (a - b).abs()).fold(0.0, f32::max);
    println!("{} is within {worst:e}", record["model"]);
    assert!(ours.len() == theirs.len() && worst < 1e-4, "{} is off by {worst}", record["model"]);
}

#[test]
fn real_encoders_match_sentence_transformers() {
    for record in records("encoders.jsonl") {
        check(&encoder(record["model"].as_str().unwrap(), Kernels::Tuned), &record);
    }
}

#[test]
fn every_family_pooling_and_prompt_matches_sentence_transformers() {
    for record in records("tiny/encoders.jsonl") {
        for kernels in [Kernels::Tuned, Kernels::Reference] {
            check(&encoder(&tiny(record["model"].as_str().unwrap()), kernels), &record);
        }
    }
}

#[test]
fn a_text_has_the_same_vector_alone_and_among_other_callers() {
    let engine = encoder(&tiny("bert"), Kernels::Tuned);
    let texts: Vec<String> =
        (0..60).map(|at| format!("{} {at}", "the cat ".repeat(at % 7))).collect();
    let alone: Vec<_> = texts.iter().map(|text| engine.embed([text]).unwrap().remove(0)).collect();
    std::thread::scope(|scope| {
        for first in [0, 1, 13, 59] {
            let (engine, texts, alone) = (&engine, &texts, &alone);
            scope.spawn(move || assert_eq!(engine.embed(&texts[first..]).unwrap(), alone[first..]));
        }
    });
    assert_eq!((engine.occupancy().waiting, engine.occupancy().running), (0, 0));
}

#[test]
fn a_full_queue_refuses_and_a_dropped_request_frees_its_place() {
    let (mut options, request) = (EncoderOptions::default(), EncodeRequest::embed(["a"]));
    (options.max_batch, options.max_queue) = (1, 1);
    let engine =
        EncoderEngine::start(ModelLoader::new(tiny("bert")).load_encoder().unwrap(), options)
            .unwrap();
    let held = [engine.prepare(&request).unwrap(), engine.prepare(&request).unwrap()];
    assert!(matches!(engine.encode(&request), Err(InferenceError::Overloaded(_))));
    drop(held);
    assert!(engine.encode(&request).is_ok());
}

#[test]
fn a_text_whose_output_is_not_finite_fails_alone() {
    let folder = tiny_copy("roberta");
    edit_weights(folder.path(), |tensors| {
        let positions = tensors.get_mut("embeddings.position_embeddings.weight").unwrap();
        positions
            .slice_set(&(positions.narrow(0, 0, 1).unwrap() * f64::NAN).unwrap(), 0, 12)
            .unwrap();
    });
    let engine = encoder(folder.path().to_str().unwrap(), Kernels::Tuned);
    let before = engine.embed(["a"]).unwrap();
    assert_mentions(
        &engine.embed(["a", &"a ".repeat(20)]).unwrap_err().to_string(),
        &["text 1", "not finite"],
    );
    assert_eq!(engine.embed(["a"]).unwrap(), before);
}

#[test]
fn the_older_files_of_sentence_transformers_are_honoured() {
    let folder = tiny_copy("bert");
    let write =
        |name: &str, value: Value| fs::write(folder.path().join(name), value.to_string()).unwrap();
    let open = || encoder(folder.path().to_str().unwrap(), Kernels::Tuned);
    write("1_Pooling/config.json", json!({"pooling_mode": ["cls", "max"]}));
    let expected = open().embed(["the cat"]).unwrap().remove(0);

    write(
        "1_Pooling/config.json",
        json!({"pooling_mode_max_tokens": true, "pooling_mode_cls_token": true}),
    );
    write("sentence_bert_config.json", json!({"max_seq_length": 60, "do_lower_case": true}));
    set(&folder.path().join("tokenizer_config.json"), "do_lower_case", json!(false));
    set(&folder.path().join("config_sentence_transformers.json"), "truncate_dim", json!(30));
    let engine = open();
    assert_eq!((engine.max_sequence_length(), engine.dimensions()), (60, 30));
    assert_eq!(engine.embed(["THE Cat"]).unwrap(), [&expected[..30]]);
}

#[test]
fn what_an_encoder_declares_and_we_lack_is_refused_by_name() {
    let embed = |folder: &Path| run(binary(&["--embed", "--prompt", "a", "--model"]).arg(folder));
    let whole = "config_sentence_transformers.json";
    for (variant, file, key, value, words) in [
        ("bert", "config.json", "position_embedding_type", json!("relative_key"), "relative_key"),
        ("bert", "config.json", "is_decoder", json!(true), "is_decoder"),
        (
            "bert",
            "config.json",
            "architectures",
            json!(["BertForTokenClassification"]),
            "BertForToken",
        ),
        ("bert", "1_Pooling/config.json", "pooling_mode", json!("median"), "\"median\""),
        ("bert", "sentence_bert_config.json", "query_length", json!(32), "query_length"),
        ("bert", "sentence_bert_config.json", "tokenizer_args", json!({"a": 1}), "tokenizer_args"),
        ("bert", "tokenizer_config.json", "truncation_side", json!("left"), "truncation_side"),
        ("bert", whole, "default_prompt_name", json!("other"), "other"),
        ("bert", whole, "model_type", json!("SparseEncoder"), "SparseEncoder"),
        ("xlm_reranker", "config.json", "id2label", json!({"0": "no", "1": "yes"}), "2 labels"),
        (
            "xlm_reranker",
            "config.json",
            "sbert_ce_default_activation_function",
            json!("torch.nn.Tanh"),
            "Tanh",
        ),
    ] {
        let folder = tiny_copy(variant);
        set(&folder.path().join(file), key, value);
        embed(folder.path()).fails(1, &[file, words]);
    }
    let folder = tiny_copy("bert");
    let modules = folder.path().join("modules.json");
    fs::remove_file(folder.path().join("1_Pooling/config.json")).unwrap();
    embed(folder.path()).fails(1, &["no 1_Pooling/config.json"]);
    fs::write(&modules, fs::read_to_string(&modules).unwrap().replace(".Normalize", ".Dense"))
        .unwrap();
    embed(folder.path()).fails(1, &["Transformer, Pooling, Dense"]);
    embed(tiny("plain").as_ref()).fails(2, &["is a generator", "all-MiniLM"]);
    embed(tiny("xlm_reranker").as_ref()).fails(2, &["is a reranker"]);
    run(&mut binary(&["--prompt", "a", "--model", &tiny("bert")]))
        .fails(2, &["is an embedder", "--embed"]);
}
