//! The fields that vLLM added to OpenAI's, ceilings, and finding out what gave an answer.

use serde_json::{Value, json};

use crate::common::server::Server;
use crate::common::{SMOLLM2, assert_mentions, binary, run, set, tiny, tiny_copy};

const CHAT: &str = "/v1/chat/completions";

fn serve(flags: &[&str]) -> Server {
    Server::spawn(binary(&["--model", &tiny("llama")]).args(flags)).ready()
}

fn complete(server: &Server, body: Value) -> Value {
    server.post("/v1/completions", &body).ok()["choices"][0].take()
}

#[test]
fn max_tokens_is_a_ceiling_and_only_the_operator_limits_it() {
    let folder = tiny_copy("llama");
    set(&folder.path().join("config.json"), "max_position_embeddings", json!(700));
    for (flags, total) in [(&[][..], None), (&["--max-tokens-limit", "20"], Some(20))] {
        let server = Server::spawn(binary(&["--model"]).arg(folder.path()).args(flags)).ready();
        for (path, max_tokens) in
            [(CHAT, json!(null)), (CHAT, json!(4096)), ("/v1/completions", json!(4096))]
        {
            let body = json!({"prompt": "a", "messages": [{"role": "user", "content": "a"}], "ignore_eos": true, "max_tokens": max_tokens});
            let answer = server.post(path, &body).ok();
            assert_eq!(answer["choices"][0]["finish_reason"], "length");
            assert_eq!(
                answer["usage"][if total.is_some() { "completion_tokens" } else { "total_tokens" }],
                total.unwrap_or(700)
            );
        }
        server.generate(&json!({"prompt": "a", "max_tokens": 513})).fails(
            400,
            Some("max_tokens"),
            &[],
        );
        let long = server.post("/v1/completions", &json!({"prompt": vec![5; 700]}));
        long.fails(400, Some("prompt"), &["This model's maximum context length is 700 tokens"]);
    }
    run(binary(&["--chat", "--prompt", "a", "--max-tokens", "4096", "--model"]).arg(folder.path()))
        .ok();
}

#[test]
fn token_ids_can_be_echoed_returned_scored_skipped_and_stopped_at() {
    let server = serve(&[]);
    assert_eq!(
        complete(&server, json!({"prompt": [289, 264, 262, 278], "echo": true, "max_tokens": 0}))["text"],
        "the cat"
    );
    let ask = |more: Value| {
        let mut body = json!({"prompt": [5, 6], "max_tokens": 2, "logit_bias": {"1": 100}});
        body.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        complete(&server, body)
    };
    assert_eq!(ask(json!({}))["text"], "<s><s>");
    let skipped = ask(json!({"skip_special_tokens": true, "return_token_ids": true}));
    assert_eq!(
        [&skipped["text"], &skipped["prompt_token_ids"], &skipped["token_ids"]],
        [&json!(""), &json!([5, 6]), &json!([1, 1])]
    );
    let stopped = ask(json!({"stop_token_ids": [1]}));
    assert_eq!([&stopped["text"], &stopped["finish_reason"]], ["", "stop"]);

    let listed =
        ask(json!({"logprobs": 5, "logprob_token_ids": [278]}))["logprobs"]["top_logprobs"][0]
            .take();
    let scored = complete(
        &server,
        json!({"prompt": [5, 6, 278], "echo": true, "max_tokens": 0, "logprobs": 0}),
    );
    assert_eq!(listed.as_object().unwrap().len(), 2);
    assert_eq!(
        listed[scored["logprobs"]["tokens"][2].as_str().unwrap()],
        scored["logprobs"]["token_logprobs"][2]
    );
    for (name, value) in [
        ("stop_token_ids", json!([320])),
        ("stop_token_ids", json!(vec![1; 129])),
        ("logprob_token_ids", json!([1])),
        ("min_p", json!(2)),
    ] {
        server.post("/v1/completions", &json!({"prompt": "a", name: value})).fails(
            400,
            Some(name),
            &[name],
        );
    }
    let text = |body| complete(&server, body)["text"].take();
    assert_eq!(
        text(json!({"prompt": "a", "min_p": 1})),
        text(json!({"prompt": "a", "temperature": 0}))
    );
}

#[test]
fn an_answer_can_be_traced_and_replayed() {
    let server = serve(&["--log-format", "json"]);
    let reply = server.post("/v1/completions", &json!({"prompt": "a"}));
    let (answer, health) = (reply.ok(), server.get("/health").ok());
    let id = answer["id"].as_str().unwrap().strip_prefix("cmpl-").unwrap();
    assert_mentions(
        &server.await_log("serving"),
        &[answer["system_fingerprint"].as_str().unwrap(), "f32"],
    );
    server.await_log(id);
    let card = server.get("/v1/models").ok()["data"][0].take();
    assert!(
        [&health, &card]
            .iter()
            .all(|about| about["system_fingerprint"] == answer["system_fingerprint"]
                && about["precision"] == "f32")
    );

    let other = serve(&["--threads", "1", "--no-speculation"]);
    let again = other
        .post("/v1/completions", &json!({"prompt": "a", "seed": answer["choices"][0]["seed"]}))
        .ok();
    assert_eq!(
        [&again["choices"], &again["system_fingerprint"]],
        [&answer["choices"], &answer["system_fingerprint"]]
    );
    for flags in [["--precision", "int8"], ["--kernels", "reference"]] {
        assert_ne!(
            serve(&flags).get("/health").ok()["system_fingerprint"],
            answer["system_fingerprint"]
        );
    }
    server.post("/api/chat", &json!({})).fails(404, None, &[CHAT]);
    for (path, words) in [
        ("/responses", "add /v1"),
        ("/v1/v1/messages", "take /v1 off"),
        ("/v1/responses/compact", "no route"),
    ] {
        server.post(path, &json!({})).fails(404, None, &[words]);
    }
}

#[test]
fn a_final_message_is_continued_as_in_transformers() {
    let server = Server::spawn(&mut binary(&["--model", SMOLLM2])).ready();
    let messages = json!([{"role": "user", "content": "Name three fruits."}, {"role": "assistant", "content": "Sure: apple, pear and"}]);
    let mut body = json!({"messages": messages, "continue_final_message": true, "temperature": 0, "max_tokens": 8});
    let answer = server.post(CHAT, &body).ok();
    assert_eq!(answer["usage"]["prompt_tokens"], 40);
    assert_eq!(
        answer["choices"][0]["message"]["content"],
        " banana are three common fruits that are commonly"
    );
    assert_eq!(server.get("/health").ok()["revision"].as_str().unwrap().len(), 40);
    body["add_generation_prompt"] = true.into();
    server.post(CHAT, &body).fails(400, Some("continue_final_message"), &["drop one"]);
}

#[test]
fn the_terminal_has_a_system_message_and_template_variables() {
    let flags = [
        "--model",
        &tiny("qwen3"),
        "--json",
        "--max-tokens",
        "1",
        "--prompt",
        "Hi",
        "--system",
        "Be brief",
    ];
    let answer =
        run(binary(&flags).args(["--chat", "--chat-template-kwargs", r#"{"terse": true}"#])).ok();
    assert_mentions(&answer, &["[SYSTEM]", "Be brief", "[ASSISTANT]."]);
    run(&mut binary(&flags)).fails(2, &["--chat"]);
    run(binary(&flags).args(["--chat", "--chat-template-kwargs", "[]"])).fails(2, &["JSON object"]);
}
