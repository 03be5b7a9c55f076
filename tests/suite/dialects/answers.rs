//! Reading an answer of any dialect, whole or streamed.

use serde_json::{Value, json};

use crate::common::with;

/// What an answer says in any dialect.
#[derive(Debug, Default, PartialEq)]
pub struct Said {
    pub reasoning: String,
    pub text: String,
    /// Each call's name and arguments.
    pub calls: Vec<(String, Value)>,
    pub is_cut: bool,
    pub input_tokens: u64,
    pub output_tokens: u64,
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

pub fn count(value: &Value) -> u64 {
    value.as_u64().unwrap()
}

fn call(function: &Value) -> (String, Value) {
    (text(&function["name"]).into(), text(&function["arguments"]).parse().unwrap_or(json!({})))
}

pub fn said_in_chat(answer: &Value) -> Said {
    let (choice, usage) = (&answer["choices"][0], &answer["usage"]);
    let message = &choice["message"];
    Said {
        reasoning: text(&message["reasoning_content"]).into(),
        text: text(&message["content"]).into(),
        calls: list(&message["tool_calls"]).iter().map(|one| call(&one["function"])).collect(),
        is_cut: choice["finish_reason"] == "length",
        input_tokens: count(&usage["prompt_tokens"]),
        output_tokens: count(&usage["completion_tokens"]),
    }
}

pub fn said_in_response(response: &Value) -> Said {
    let mut said = Said {
        is_cut: response["status"] == "incomplete",
        input_tokens: count(&response["usage"]["input_tokens"]),
        output_tokens: count(&response["usage"]["output_tokens"]),
        ..Default::default()
    };
    for item in list(&response["output"]) {
        let parts = [&item["content"], &item["summary"]].into_iter().flat_map(list);
        let words: String = parts.map(|part| text(&part["text"])).collect();
        match text(&item["type"]) {
            "reasoning" => said.reasoning += &words,
            "message" => said.text += &words,
            _ => said.calls.push(call(item)),
        }
    }
    said
}

pub fn said_in_message(message: &Value) -> Said {
    let usage = &message["usage"];
    let mut said = Said {
        is_cut: message["stop_reason"] == "max_tokens",
        input_tokens: count(&usage["input_tokens"]) + count(&usage["cache_read_input_tokens"]),
        output_tokens: count(&usage["output_tokens"]),
        ..Default::default()
    };
    for block in list(&message["content"]) {
        match text(&block["type"]) {
            "thinking" => said.reasoning += text(&block["thinking"]),
            "text" => said.text += text(&block["text"]),
            _ => said.calls.push((text(&block["name"]).into(), block["input"].clone())),
        }
    }
    said
}

fn append(to: &mut Value, more: &Value) {
    *to = format!("{}{}", text(to), text(more)).into();
}

/// Builds the output from the deltas alone, and checks every event that repeats some of that output.
pub fn join_response(events: &[Value]) -> Value {
    let [created, _, steps @ .., last] = events else { panic!("{events:?}") };
    assert!(events.iter().enumerate().all(|(index, event)| event["sequence_number"] == index));
    assert_eq!(created["type"], "response.created");
    assert_eq!(created["response"]["output"], json!([]));
    assert_eq!(created["response"]["id"], last["response"]["id"]);
    let mut output: Vec<Value> = Vec::new();
    for event in steps {
        let name = text(&event["type"]).strip_prefix("response.").unwrap();
        output.extend((name == "output_item.added").then(|| event["item"].clone()));
        assert_eq!(event["output_index"], output.len() - 1);
        let item = output.last_mut().unwrap();
        assert_eq!(item["status"], "in_progress");
        assert_eq!(item["id"], *event.get("item_id").unwrap_or(&event["item"]["id"]));
        let parts = if name.contains("summary") { "summary" } else { "content" };
        match name.split_once('.').unwrap() {
            ("output_item", "added") => {}
            ("output_item", "done") => item["status"] = event["item"]["status"].clone(),
            ("function_call_arguments", "delta") => append(&mut item["arguments"], &event["delta"]),
            ("function_call_arguments", _) => assert_eq!(item["arguments"], event["arguments"]),
            (_, "added") => item[parts] = json!([event["part"]]),
            (_, "delta") => append(&mut item[parts][0]["text"], &event["delta"]),
            (kind, _) if kind.ends_with("part") => assert_eq!(item[parts][0], event["part"]),
            _ => assert_eq!(item[parts][0]["text"], event["text"]),
        }
        if name == "output_item.done" {
            assert_eq!(*item, event["item"]);
        }
    }
    assert_eq!(last["type"], format!("response.{}", text(&last["response"]["status"])));
    assert_eq!(last["response"]["output"], json!(output));
    last["response"].clone()
}

pub fn join_message(events: &[Value]) -> Value {
    let [start, steps @ .., end, stop] = events else { panic!("{events:?}") };
    let names = [start, end, stop].map(|event| text(&event["type"]));
    assert_eq!(names, ["message_start", "message_delta", "message_stop"]);
    let (mut closed, mut open, mut input) = (Vec::new(), Value::Null, Value::Null);
    for event in steps.iter().filter(|event| event["type"] != "ping") {
        assert_eq!(event["index"], closed.len());
        assert_eq!(open.is_null(), event["type"] == "content_block_start");
        let delta = &event["delta"];
        match (text(&event["type"]), text(&delta["type"]).trim_end_matches("_delta")) {
            ("content_block_start", _) => open = event["content_block"].clone(),
            (_, "input_json") => append(&mut input, &delta["partial_json"]),
            ("content_block_delta", field) => append(&mut open[field], &delta[field]),
            _ => {
                text(&input.take()).parse().into_iter().for_each(|input| open["input"] = input);
                closed.push(open.take());
            }
        }
    }
    let ended = with(&start["message"], end["delta"].clone());
    with(&ended, json!({"content": closed, "usage": end["usage"]}))
}
