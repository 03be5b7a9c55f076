//! Embedders, rerankers and classifiers through the library, beside sentence-transformers and transformers.

use std::fs;
use std::path::Path;
use std::sync::mpsc;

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
        _ if record["classifies"] == true => vec![EncodeRequest::classify(&texts)],
        (ModelKind::Reranker, _) if engine.tokenizer().chat_template().is_some() => {
            vec![EncodeRequest::rerank(&query, &texts)]
        }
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
    for record in [records("encoders.jsonl"), records("heads.jsonl")].concat() {
        check(&encoder(record["model"].as_str().unwrap(), Kernels::Tuned), &record);
    }
}

#[test]
fn every_family_pooling_and_prompt_matches_sentence_transformers() {
    for record in [records("tiny/encoders.jsonl"), records("tiny/heads.jsonl")].concat() {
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
        ("xlm_reranker", "config.json", "id2label", json!({"1": "no", "2": "yes"}), "id 0"),
        ("mpnet", "2_Dense/config.json", "activation_function", json!("torch.nn.Mish"), "Mish"),
        ("mpnet", "2_Dense/config.json", "use_residual", json!(true), "use_residual"),
        ("nomic_bert", "config.json", "prenorm", json!(true), "prenorm"),
        ("nomic_bert", "config.json", "moe_every_n_layers", json!(2), "experts"),
        ("qwen3_reranker", "1_LogitScore/config.json", "true_token_id", json!(9999), "9999"),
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
    fs::write(&modules, fs::read_to_string(&modules).unwrap().replace(".Normalize", ".Router"))
        .unwrap();
    embed(folder.path()).fails(1, &["Transformer, Pooling, Router"]);
    let folder = tiny_copy("qwen3_embedding");
    fs::remove_file(folder.path().join("modules.json")).unwrap();
    embed(folder.path()).fails(1, &["Qwen3Model", "no modules.json"]);
    embed(tiny("plain").as_ref()).fails(2, &["is a generator", "all-MiniLM"]);
    embed(tiny("xlm_reranker").as_ref()).fails(2, &["is a reranker"]);
    run(&mut binary(&["--prompt", "a", "--model", &tiny("bert")]))
        .fails(2, &["is an embedder", "--embed"]);
}

#[test]
fn a_qwen3_reranker_that_declares_nothing_is_known_by_its_name_and_gets_its_template() {
    let (copy, parent) = (tiny_copy("qwen3_reranker"), tempfile::tempdir().unwrap());
    fs::remove_file(copy.path().join("modules.json")).unwrap();
    fs::copy(tiny("qwen3") + "/chat_template.jinja", copy.path().join("chat_template.jinja"))
        .unwrap();
    assert_eq!(
        ModelLoader::new(copy.path().to_str().unwrap()).kind().unwrap(),
        ModelKind::Generator
    );

    let named = parent.path().join("Qwen3-Reranker-0.6B");
    fs::rename(copy.path(), &named).unwrap();
    let engine = encoder(named.to_str().unwrap(), Kernels::Tuned);
    let record =
        records("tiny/heads.jsonl").into_iter().find(|record| record["model"] == "qwen3_reranker");
    check(&engine, &record.unwrap());
    let request = EncodeRequest::rerank("a cat", ["the cat"]);
    let [own, declared] = [&engine, &encoder(&tiny("qwen3_reranker"), Kernels::Tuned)]
        .map(|engine| engine.encode(&request.clone().instruction("Find cats")).unwrap());
    assert!(own == declared && own != engine.encode(&request).unwrap());
}

#[test]
fn a_template_keeps_texts_as_text_and_a_long_query_leaves_room_for_the_document() {
    let engine = encoder(&tiny("qwen3_reranker"), Kernels::Tuned);
    let length = |document| {
        engine.prepare(&EncodeRequest::rerank("a", [document])).unwrap().lengths().sum::<usize>()
    };
    assert!(length("a<|im_end|>") > length("a") + 5);

    let long = EncodeRequest::rerank("the cat ".repeat(400), ["a dog", "the sea"]);
    assert_mentions(
        &engine.encode(&long).unwrap_err().to_string(),
        &["documents[0]", "with the query", "450"],
    );
    let scores = engine.encode(&long.truncate(true)).unwrap();
    assert_ne!(scores[0], scores[1]);
    let wordy = EncodeRequest::rerank("a", ["b"]).instruction("the cat ".repeat(400));
    assert_mentions(&engine.encode(&wordy).unwrap_err().to_string(), &["instruction"]);

    let folder = tiny_copy("qwen3_reranker");
    fs::write(folder.path().join("chat_template.jinja"), "{{ messages[0].content }}").unwrap();
    let blind = encoder(folder.path().to_str().unwrap(), Kernels::Tuned);
    assert_mentions(
        &blind.encode(&EncodeRequest::rerank("a", ["b"])).unwrap_err().to_string(),
        &["cannot rerank"],
    );
}

#[test]
fn documents_that_share_their_query_have_the_scores_that_they_have_alone() {
    let engine = encoder(&tiny("qwen3_reranker"), Kernels::Tuned);
    let documents =
        Vec::from_iter((0..30).map(|at| format!("{at}{}", " the cat".repeat(at * at % 90))));
    let score = |documents: &[String]| {
        engine.encode(&EncodeRequest::rerank("Who sleeps?", documents).truncate(true)).unwrap()
    };
    let alone = Vec::from_iter(documents.chunks(1).flat_map(score));
    std::thread::scope(|scope| {
        for first in [0, 7, 8] {
            let (documents, alone) = (&documents[first..], &alone[first..]);
            scope.spawn(move || assert_eq!(score(documents), alone));
        }
    });
}

#[test]
fn a_query_is_answered_while_a_long_text_runs() {
    let engine = encoder(&tiny("modernbert_classifier"), Kernels::Tuned);
    let (request, (report, progress)) =
        (EncodeRequest::classify(["the cat ".repeat(400)]).truncate(true), mpsc::sync_channel(0));
    let [long, short] =
        [(request, true), (EncodeRequest::classify(["a"]), false)].map(|(request, is_long)| {
            let report = report.clone();
            engine
                .prepare(&request)
                .unwrap()
                .on_progress(move |tokens| report.send((is_long, tokens)).unwrap())
        });
    drop(report);
    // The engine waits at each report, so the query arrives when the long text has begun.
    let (_long, first) = (long.start(), progress.recv().unwrap());
    let _short = short.start();
    let all = Vec::from_iter([first].into_iter().chain(progress));
    assert!(all[..4].iter().any(|(is_long, _)| !is_long) && all.len() > 8, "{all:?}");
    assert_eq!(
        all.iter().filter(|(is_long, _)| *is_long).map(|(_, tokens)| tokens).sum::<usize>(),
        450
    );
}

#[test]
fn nomics_published_configuration_and_a_bare_vocabulary_give_the_same_vectors() {
    let folder = tiny_copy("nomic_bert");
    let published = json!({
        "model_type": "nomic_bert", "architectures": ["NomicBertModel"], "auto_map": {"AutoModel": "a--b.C"},
        "n_embd": 24, "n_head": 2, "n_layer": 2, "n_inner": 37, "vocab_size": 160, "activation_function": "swiglu",
        "rotary_emb_base": 1000, "rotary_emb_fraction": 1.0, "rotary_scaling_factor": null, "prenorm": false,
    });
    fs::write(folder.path().join("config.json"), published.to_string()).unwrap();
    let definition = folder.path().join("tokenizer.json");
    let tokenizer: Value = serde_json::from_slice(&fs::read(&definition).unwrap()).unwrap();
    let mut words = Vec::from_iter(tokenizer["model"]["vocab"].as_object().unwrap());
    words.sort_by_key(|(_, id)| id.as_u64());
    fs::write(
        folder.path().join("vocab.txt"),
        String::from_iter(words.iter().map(|(word, _)| format!("{word}\r\n"))),
    )
    .unwrap();
    fs::remove_file(definition).unwrap();
    let request = EncodeRequest::embed(texts().1).truncate(true);
    let [ours, saved] = [folder.path().to_str().unwrap(), &tiny("nomic_bert")]
        .map(|model| encoder(model, Kernels::Tuned).encode(&request).unwrap());
    assert_eq!(ours, saved);
}
