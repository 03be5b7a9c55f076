//! Chat Completions, Responses and Messages are three spellings of one request.

mod answers;
mod bodies;
mod fields;
mod serving;

use serde_json::{Value, json};

use self::answers::{
    count, join_message, join_response, said_in_chat, said_in_message, said_in_response, text,
};
use self::bodies::{Setting, bodies, conversations, schema, settings, short_requests};
use crate::common::server::Server;
use crate::common::{assert_mentions, binary, tiny_for_chat, tiny_with_nan, with};

const CHAT: &str = "/v1/chat/completions";
pub const RESPONSES: &str = "/v1/responses";
pub const MESSAGES: &str = "/v1/messages";

pub fn serve(flags: &[&str]) -> Server {
    serve_with("hermes.jinja", flags)
}

pub fn serve_with(template: &str, flags: &[&str]) -> Server {
    let folder = tiny_for_chat(Some(template));
    Server::spawn(binary(flags).arg("--model").arg(folder.path())).ready()
}

fn streamed(server: &Server, path: &str, body: &Value) -> Vec<Value> {
    server.post(path, &with(body, json!({"stream": true}))).events()
}

#[test]
fn one_conversation_gets_one_answer_in_every_dialect_whole_or_streamed() {
    compare_dialects(&serve(&[]), settings());
}

#[test]
fn the_dialects_agree_on_a_template_that_knows_no_tools() {
    let server =
        serve_with("{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}", &[]);
    compare_dialects(&server, settings().into_iter().take(5));
}

fn compare_dialects(server: &Server, settings: impl IntoIterator<Item = Setting>) {
    for (fields, is_as_set) in settings {
        let [chat, responses, messages] = bodies(fields.clone());
        let said = said_in_chat(&server.post(CHAT, &chat).ok());
        assert!(is_as_set(&said), "{said:?} for {}", fields[0]);
        for other in [
            said_in_response(&server.post(RESPONSES, &responses).ok()),
            said_in_response(&join_response(&streamed(server, RESPONSES, &responses))),
            said_in_message(&server.post(MESSAGES, &messages).ok()),
            said_in_message(&join_message(&streamed(server, MESSAGES, &messages))),
        ] {
            assert_eq!(other, said, "{}", fields[0]);
        }
        let counted = server.post("/v1/messages/count_tokens", &messages).ok();
        assert_eq!(counted, json!({"input_tokens": said.input_tokens}));
    }
}

/// The response cache's key is a hash of the Prompt's Tokens and of every setting.
#[test]
fn one_conversation_is_one_entry_of_the_response_cache() {
    let server = serve(&["--response-cache-ttl", "600"]);
    for (fields, _) in settings() {
        let [chat, responses, messages] = bodies(fields.clone());
        let chat = server.post(CHAT, &with(&chat, json!({"return_token_ids": true})));
        let stream = with(&responses, json!({"stream": true}));
        let replies = [chat, server.post(RESPONSES, &stream), server.post(MESSAGES, &messages)];
        let lookups = replies.each_ref().map(|reply| reply.headers["x-cache"].clone());
        assert_eq!(lookups, ["miss", "hit", "hit"], "{}", fields[0]);
        let said = said_in_chat(&replies[0].ok());
        assert_eq!(said_in_response(&join_response(&replies[1].events())), said);
        assert_eq!(said_in_message(&replies[2].ok()), said);
    }
}

#[test]
fn a_message_says_why_it_ended_and_may_continue_the_assistants_text() {
    let server = serve(&[]);
    let letter = server.post("/tokenize", &json!({"prompt": "x"})).ok()["tokens"][0].to_string();
    let body =
        json!({"messages": [{"role": "user", "content": "Hi"}], "logit_bias": {letter: 100}});
    let tools = json!([{"name": "up", "input_schema": schema()}]);
    let calling = json!({"tools": tools, "tool_choice": {"type": "tool", "name": "up"}, "chat_template_kwargs": {"opening": "</think>"}});
    for (fields, reason, sequence) in [
        (json!({"max_tokens": 3}), "max_tokens", None),
        (json!({"max_tokens": 4096}), "model_context_window_exceeded", None),
        (json!({"stop_sequences": ["y", "xxx"]}), "stop_sequence", Some("xxx")),
        (json!({"structured_outputs": {"choice": ["x"]}}), "end_turn", None),
        (calling, "tool_use", None),
    ] {
        let body = with(&body, fields);
        for message in
            [server.post(MESSAGES, &body).ok(), join_message(&streamed(&server, MESSAGES, &body))]
        {
            assert_eq!(
                [&message["stop_reason"], &message["stop_sequence"]],
                [&json!(reason), &json!(sequence)]
            );
        }
    }
    let begun =
        json!([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "So, the"}]);
    let body = json!({"messages": begun, "max_tokens": 8, "seed": 1});
    assert_eq!(
        said_in_message(&server.post(MESSAGES, &body).ok()),
        said_in_chat(
            &server.post(CHAT, &with(&body, json!({"continue_final_message": true}))).ok()
        )
    );
}

#[test]
fn a_results_failed_status_is_its_error() {
    let (server, [.., body]) = (serve(&[]), conversations());
    let length = |mark: &str| {
        let body: Value = body.to_string().replace(r#""is_error":true"#, mark).parse().unwrap();
        count(&server.post("/v1/messages/count_tokens", &body).ok()["input_tokens"])
    };
    assert_eq!(length(r#""status":"failed""#), length(r#""is_error":true"#));
    assert!(length(r#""status":"failed""#) > length(r#""status":"completed""#));
}

#[test]
fn reasoning_comes_back_through_its_opaque_field_alone() {
    let server = serve(&[]);
    let user = json!({"role": "user", "content": "Hi"});
    let common = json!({"seed": 1, "chat_template_kwargs": {"opening": "<think>\n"}, "structured_outputs": {"choice": ["yes"]}});
    let thinking = |display| {
        with(
            &common,
            json!({"messages": [user], "thinking": {"type": "enabled", "budget_tokens": 9, "display": display}}),
        )
    };
    let shown = server.post(MESSAGES, &thinking("summarized")).ok()["content"].take();
    let hidden = join_message(&streamed(&server, MESSAGES, &thinking("omitted")))["content"].take();
    assert!(shown[0]["thinking"] != "" && hidden[0]["thinking"] == "");
    let length = |content: &Value| {
        let body = json!({"messages": [user, {"role": "assistant", "content": content}, user]});
        count(&server.post("/v1/messages/count_tokens", &body).ok()["input_tokens"])
    };
    assert!(length(&hidden) == length(&shown) && length(&shown) > length(&json!("yes")));

    let asking = json!({"input": "Hi", "thinking_token_budget": 9, "include": ["reasoning.encrypted_content"]});
    let response = server.post(RESPONSES, &with(&common, asking)).ok();
    assert!(
        (1..=9).contains(&count(&response["usage"]["output_tokens_details"]["reasoning_tokens"]))
    );
    let opaque = with(&response["output"][0], json!({"content": []}));
    let next =
        json!({"input": [user, opaque, response["output"][1], user], "max_output_tokens": 1});
    assert_eq!(server.post(RESPONSES, &next).ok()["usage"]["input_tokens"], length(&shown));
}

#[test]
fn a_failure_after_the_first_token_ends_each_stream_with_its_dialects_error() {
    let damaged = tiny_with_nan();
    std::fs::write(damaged.path().join("chat_template.jinja"), "{{ messages[0].content }}")
        .unwrap();
    let server = Server::spawn(binary(&["--model"]).arg(damaged.path())).ready();
    let common = json!({"temperature": 0, "ignore_eos": true});
    let events = streamed(&server, RESPONSES, &with(&common, json!({"input": "a"})));
    let [.., error, failed] = &events[..] else { panic!() };
    assert_eq!([&error["type"], &error["code"]], ["error", "generation_failed"]);
    assert_eq!([&failed["type"], &failed["response"]["status"]], ["response.failed", "failed"]);
    server.get(&format!("{RESPONSES}/{}", text(&failed["response"]["id"]))).fails(404, None, &[]);

    let body = with(&common, json!({"messages": [{"role": "user", "content": "a"}]}));
    let events = streamed(&server, MESSAGES, &body);
    let last = events.last().unwrap();
    assert_eq!([&last["type"], &last["error"]["type"]], ["error", "api_error"]);
    assert_eq!(
        server.metric(&format!(
            r#"inference_requests_total{{model="{}",status="500"}}"#,
            damaged.path().display()
        )),
        2.0
    );
}

#[test]
fn each_dialects_switch_for_reasoning_reaches_the_template() {
    let server = serve_with(
        "{{ raise_exception('got ' ~ enable_thinking ~ ' ' ~ reasoning_effort ~ '.') }}",
        &[],
    );
    let [responses, messages] = short_requests();
    for ((path, body), fields, words) in [
        (&responses, json!({"reasoning": {"effort": "none"}}), "got false none."),
        (&responses, json!({"reasoning": {"effort": "high"}}), "got true high."),
        (&messages, json!({"thinking": {"type": "disabled"}}), "got false ."),
        (&messages, json!({"thinking": {"type": "adaptive"}}), "got true ."),
        (&messages, json!({"output_config": {"effort": "low"}}), "got true low."),
        (&messages, json!({}), "got  ."),
    ] {
        assert_mentions(&server.post(path, &with(body, fields)).body.to_lowercase(), &[words]);
    }
}
