//! `/v1/completions` and the routes around it.

use std::collections::{BTreeMap, HashSet};

use crate::common::server::{Reply, Server};
use crate::common::{binary, cases};
use serde_json::{Value, json};

fn complete(server: &Server, body: Value) -> Reply {
    server.post("/v1/completions", &body)
}

fn first_choice(server: &Server, body: Value) -> Value {
    complete(server, body).ok()["choices"][0].take()
}

fn items(value: &Value) -> &[Value] {
    value.as_array().unwrap()
}

/// The choices that the chunks of a stream add up to.
fn assemble(chunks: &[Value]) -> Value {
    let mut choices = BTreeMap::<u64, Value>::new();
    for part in chunks.iter().flat_map(|chunk| items(&chunk["choices"])) {
        assert!(part["text"] != "" || !part["finish_reason"].is_null(), "an empty chunk");
        let index = part["index"].as_u64().unwrap();
        let Some(whole) = choices.get_mut(&index) else {
            choices.insert(index, part.clone());
            continue;
        };
        assert!(whole["finish_reason"].is_null());
        whole["finish_reason"] = part["finish_reason"].clone();
        whole["seed"] = part["seed"].clone();
        whole["text"] =
            [&whole["text"], &part["text"]].map(|text| text.as_str().unwrap()).concat().into();
        for (name, values) in part["logprobs"].as_object().into_iter().flatten() {
            whole["logprobs"][name].as_array_mut().unwrap().extend_from_slice(items(values));
        }
    }
    choices.into_values().collect()
}

#[test]
fn the_defaults_are_openais() {
    let server = Server::gpt2(&[]);
    let mut answer = complete(&server, json!({"prompt": "Once upon a time", "seed": 1})).ok();
    assert!(answer["id"].take().as_str().unwrap().starts_with("cmpl-"));
    assert!(answer["created"].take().is_u64());
    let same = json!({"prompt": "Once upon a time", "seed": 1, "temperature": 1, "max_tokens": 16});
    let expected = json!({
        "id": null, "object": "text_completion", "created": null, "model": "openai-community/gpt2",
        "choices": [{"index": 0, "text": server.generate(&same).ok()["completion"], "logprobs": null, "finish_reason": "length", "seed": 1}],
        "system_fingerprint": server.get("/health").ok()["system_fingerprint"],
        "usage": {"prompt_tokens": 4, "completion_tokens": 16, "total_tokens": 20, "prompt_tokens_details": {"cached_tokens": 0}},
    });
    assert_eq!(answer, expected);
    complete(&server, json!({"prompt": "a", "model": "gpt2", "max_tokens": 1})).ok();
}

#[test]
fn every_form_of_prompt_gives_the_text_of_transformers() {
    let (server, cases) = (Server::tiny(&[]), cases("tiny/plain.jsonl"));
    let (a, b) = (&cases[0], &cases[1]);
    let texts = |prompt: Value| {
        let answer = complete(
            &server,
            json!({"prompt": prompt, "temperature": 0, "max_tokens": 40, "n": 2}),
        )
        .ok();
        items(&answer["choices"]).iter().map(|choice| choice["text"].clone()).collect::<Value>()
    };
    for one in [json!(a.prompt), json!(a.prompt_ids)] {
        assert_eq!(texts(one), json!([a.completion, a.completion]));
    }
    for two in [json!([a.prompt, b.prompt]), json!([a.prompt_ids, b.prompt_ids])] {
        assert_eq!(texts(two), json!([a.completion, a.completion, b.completion, b.completion]));
    }
}

#[test]
fn a_stream_adds_up_to_the_whole_answer_and_ends_with_usage() {
    let server = Server::tiny(&["--no-prefix-cache"]);
    for (echo, seed) in [false, true].into_iter().cycle().zip(0..20) {
        let mut body = json!({"prompt": ["Crème 😀", "a"], "n": 3, "seed": seed, "logprobs": 2, "echo": echo,
                              "temperature": 2, "max_tokens": 60, "stop": ["e", "ab", "c", "dd", "ff"]});
        let whole = complete(&server, body.clone()).ok();
        body["stream"] = true.into();
        body["stream_options"] = json!({"include_usage": echo});
        let chunks = complete(&server, body).chunks();
        assert_eq!(assemble(&chunks), whole["choices"]);
        let (last, earlier) = chunks.split_last().unwrap();
        assert!(earlier.iter().all(|chunk| chunk["usage"].is_null() && chunk["id"] == last["id"]));
        assert_eq!(last["usage"], if echo { whole["usage"].clone() } else { Value::Null });
        assert_eq!(items(&last["choices"]).is_empty(), echo);
    }
}

#[test]
fn echo_scores_each_token_once_with_offsets_in_code_points() {
    let server = Server::gpt2(&[]);
    let body = json!({"prompt": "né 😀 ok", "echo": true, "logprobs": 20, "max_tokens": 1, "seed": 1, "logit_bias": {"50256": 100}});
    let answer = complete(&server, body).ok();
    let (choice, scores) = (&answer["choices"][0], &answer["choices"][0]["logprobs"]);
    assert_eq!((&choice["text"], &choice["finish_reason"]), (&json!("né 😀 ok"), &json!("stop")));
    assert_eq!(
        scores["tokens"],
        json!(["n", "é", r"bytes:\x20\xf0\x9f\x98", r"bytes:\x80", " ok", "<|endoftext|>"])
    );
    assert_eq!(scores["text_offset"], json!([0, 1, 2, 3, 4, 7]));
    assert_eq!(answer["usage"]["total_tokens"], 6);
    assert!(scores["token_logprobs"][0].is_null() && scores["top_logprobs"][0].is_null());
    for at in 1..6 {
        let top = scores["top_logprobs"][at].as_object().unwrap();
        assert!(matches!(top.len(), 20 | 21) && top.values().all(Value::is_f64));
        assert_eq!(top[scores["tokens"][at].as_str().unwrap()], scores["token_logprobs"][at]);
    }
    // The bias chose the last Token, but is not in its score.
    assert!(scores["token_logprobs"][5].as_f64().unwrap() < -2.0);

    let ids = server.post("/tokenize", &json!({"prompt": "né 😀 ok"})).ok()["tokens"].take();
    let by_ids = json!({"prompt": ids, "echo": true, "logprobs": 20, "max_tokens": 1, "seed": 1, "logit_bias": {"50256": 100}});
    assert_eq!(&first_choice(&server, by_ids), choice);
}

#[test]
fn a_whole_context_is_scored_like_transformers_and_the_same_warm_or_cold() {
    let (server, case) = (Server::gpt2(&["--device", "cpu"]), cases("gpt2_edges.jsonl").remove(0));
    let ids = [&case.prompt_ids[..], &case.token_ids].concat();
    let score = |ids: &[u32], max_tokens: usize| {
        let body = json!({"prompt": ids, "echo": true, "logprobs": 0, "temperature": 0, "max_tokens": max_tokens});
        first_choice(&server, body)["logprobs"]["token_logprobs"].take()
    };
    let cold = score(&ids[..1023], 1);
    assert_eq!(items(&cold).len(), 1024);
    for (ours, theirs) in items(&cold)[1016..].iter().zip(&case.logprobs) {
        assert!((ours.as_f64().unwrap() - f64::from(*theirs)).abs() < 1e-3);
    }
    assert_eq!(score(&ids, 0), cold);
    let hit =
        complete(&server, json!({"prompt": ids[..1023], "logprobs": 0, "temperature": 0})).ok();
    assert_eq!(hit["usage"]["prompt_tokens_details"]["cached_tokens"], 1008);
    assert_eq!(hit["choices"][0]["logprobs"]["token_logprobs"], json!([cold[1023]]));
}

#[test]
fn bias_penalties_and_ignore_eos_take_effect() {
    let server = Server::tiny(&[]);
    let tokens = |extra: Value| {
        let mut body = json!({"prompt": "a", "temperature": 0, "max_tokens": 40, "logprobs": 0});
        body.as_object_mut().unwrap().extend(extra.as_object().unwrap().clone());
        first_choice(&server, body)["logprobs"]["tokens"].take()
    };
    let end = "<|endoftext|>";
    assert_eq!(tokens(json!({"logit_bias": {"0": 100}})), json!([end]));
    assert_eq!(tokens(json!({"logit_bias": {"0": 100}, "ignore_eos": true})), json!(vec![end; 40]));
    assert_eq!(
        tokens(json!({"logit_bias": {"319": 100}, "max_tokens": 1})),
        json!(["token_id:319"])
    );

    let server = Server::gpt2(&[]);
    let variety = |name: &str, penalty: i32| {
        let body =
            json!({"prompt": "Once upon a time", "temperature": 0, "logprobs": 0, name: penalty});
        items(&first_choice(&server, body)["logprobs"]["tokens"])
            .iter()
            .collect::<HashSet<_>>()
            .len()
    };
    for name in ["presence_penalty", "frequency_penalty"] {
        assert!(variety(name, 2) > variety(name, -2));
    }
}

#[test]
fn null_unknown_and_neutral_fields_change_nothing() {
    let server = Server::tiny(&[]);
    let plain = first_choice(&server, json!({"prompt": "a", "seed": 1}));
    let noisy = json!({
        "prompt": "a", "seed": 1.0, "model": null, "n": null, "stop": [], "logprobs": null, "echo": null,
        "logit_bias": {}, "stream_options": null, "user": "x", "novel": [1], "suffix": null, "best_of": 1,
        "min_p": 0.0, "use_beam_search": false, "response_format": {"type": "text"}, "max_tokens": null,
    });
    assert_eq!(first_choice(&server, noisy), plain);
}

#[test]
fn what_cannot_be_honoured_is_refused_by_name() {
    let server = Server::tiny(&[]);
    for (name, value, words) in [
        ("prompt", json!(null), "required"),
        ("prompt", json!([]), "empty"),
        ("prompt", json!(["a", ""]), "empty"),
        ("prompt", json!([[1], [320]]), "index 1"),
        ("prompt", json!([-1]), "not negative"),
        ("prompt", json!(["a", 1]), "an array (each a string)"),
        ("prompt", json!(vec!["a"; 2049]), "2048"),
        ("n", json!(0), "1 to 2048"),
        ("n", json!(u64::MAX), "1 to 2048"),
        ("logprobs", json!(21), "0 to 20"),
        ("logit_bias", json!({"320": 1}), "320"),
        ("logit_bias", json!({"the": 1}), "Token ids"),
        ("logit_bias", json!({"1": 101}), "-100 to 100"),
        ("logit_bias", json!({"1": "x"}), "each value: a number"),
        ("temperature", json!(2.5), "0 to 2"),
        ("presence_penalty", json!(3), "-2 to 2"),
        ("stream_options", json!({"include_usage": 1}), "include_usage: true or false"),
        ("suffix", json!("end"), "not supported"),
        ("best_of", json!(2), "not supported"),
    ] {
        let mut body = json!({"prompt": "a"});
        body[name] = value;
        complete(&server, body).fails(400, Some(name), &[words]);
    }
    complete(&server, json!({"prompt": "a", "n": 2048, "logprobs": 20})).fails(
        400,
        Some("logprobs"),
        &["262144"],
    );
    complete(&server, json!({"prompt": "a", "model": "gpt2"})).fails(
        404,
        Some("model"),
        &["tiny/plain"],
    );
}

#[test]
fn a_batch_larger_than_the_queue_completes() {
    let server = Server::tiny(&["--max-batch", "2", "--max-queue", "0"]);
    let answer = complete(
        &server,
        json!({"prompt": vec!["a"; 512], "n": 4, "max_tokens": 2, "ignore_eos": true}),
    )
    .ok();
    assert!(
        items(&answer["choices"])
            .iter()
            .map(|choice| choice["index"].as_u64().unwrap())
            .eq(0..2048)
    );
    assert_eq!(
        json!([answer["usage"]["prompt_tokens"], answer["usage"]["completion_tokens"]]),
        json!([512, 4096])
    );
}

#[test]
fn a_failure_inside_a_stream_is_an_error_event() {
    let folder = crate::common::tiny_with_nan();
    let server = Server::spawn(binary(&["--model"]).arg(folder.path())).ready();
    let chunks =
        complete(&server, json!({"prompt": "a", "echo": true, "temperature": 0, "stream": true}))
            .chunks();
    assert_eq!(chunks.last().unwrap()["error"]["code"], "generation_failed");
}

#[test]
fn the_model_and_its_tokenizer_describe_themselves() {
    let server = Server::gpt2(&["--served-model-name", "ours"]);
    let card = server.get("/v1/models").ok()["data"][0].take();
    assert_eq!(
        json!([card["id"], card["root"], card["max_model_len"]]),
        json!(["ours", "openai-community/gpt2", 1024])
    );
    assert_eq!(server.get("/v1/models/openai-community/gpt2").ok(), card);
    server.get("/v1/models/%ff").fails(404, Some("model"), &["ours"]);
    assert_eq!(server.get("/tokenizer_info").ok()["eos_token"], "<|endoftext|>");
    for case in cases("gpt2_greedy.jsonl") {
        let tokens = server
            .post("/tokenize", &json!({"prompt": case.prompt, "add_special_tokens": false}))
            .ok();
        assert_eq!(tokens["tokens"], json!(case.prompt_ids));
        assert_eq!(server.post("/detokenize", &tokens).ok()["prompt"], case.prompt);
    }
    server.post("/detokenize", &json!({"tokens": [50257]})).fails(400, Some("tokens"), &["50256"]);
    server.post("/tokenize", &json!({"prompt": "a".repeat(1 << 20)})).fails(
        400,
        Some("prompt"),
        &["524288"],
    );
}

/// Generated clients name their classes and methods after these.
#[test]
fn the_description_keeps_its_tags_and_operation_ids() {
    let description = Server::tiny(&[]).get("/openapi.json").ok();
    let paths = description["paths"].as_object().unwrap().values();
    let operations = paths.flat_map(|path| path.as_object().unwrap().values());
    let mut names: Vec<_> = operations
        .map(|one| format!("{}.{}", one["tags"][0], one["operationId"]).replace('"', ""))
        .collect();
    names.sort();
    assert_eq!(
        names.join(" "),
        "chat.chat classify.classify completions.complete decisions.decide decisions.system_one embeddings.embed \
         generate.generate health.health health.livez messages.count_tokens messages.create_message \
         metrics.metrics models.get_model models.list_models rerank.rerank responses.create_response \
         responses.delete_response responses.get_response tokens.detokenize tokens.info tokens.tokenize"
    );
}
