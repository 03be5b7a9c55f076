//! Sampling and stop strings, on the CLI and on `/generate`.

use crate::common::server::Server;
use crate::common::{binary, run, run_with_stdin, tiny};
use serde_json::{Value, json};

#[test]
fn a_seed_gives_the_same_text_alone_in_a_crowd_and_without_speculation() {
    let body = |seed: usize| {
        json!({"prompt": "Once upon a time", "max_tokens": 40, "temperature": 0.9, "top_k": 200,
               "top_p": 0.95, "repetition_penalty": 1.1, "seed": seed})
    };
    let server = Server::gpt2(&["--device", "cpu"]);
    let alone: Vec<Value> = (0..4).map(|seed| server.generate(&body(seed)).ok()).collect();
    assert!(alone.windows(2).all(|pair| pair[0]["text"] != pair[1]["text"]));
    let crowd: Vec<_> = (0..8).map(|seed| server.begin(&body(seed % 4))).collect();
    for (socket, alone) in crowd.into_iter().zip(alone.iter().cycle()) {
        assert_eq!(crate::common::server::finish(socket)["token_ids"], alone["token_ids"]);
    }

    let flags = "--device cpu --no-speculation --max-tokens 40 --temperature 0.9 --top-k 200 \
                 --top-p 0.95 --repetition-penalty 1.1 --seed 3";
    let text = run(binary(&["--prompt", "Once upon a time"]).args(flags.split(' '))).ok();
    assert_eq!(text.strip_suffix('\n'), alone[3]["text"].as_str());
}

#[test]
fn without_a_seed_draws_differ_and_without_a_temperature_there_are_none() {
    let server = Server::tiny(&[]);
    let ids = |body: Value| server.generate(&body).ok()["token_ids"].take();
    let free = json!({"prompt": "a", "temperature": 5});
    assert!((0..5).any(|_| ids(free.clone()) != ids(free.clone())));
    let greedy = ids(json!({"prompt": "a"}));
    assert_eq!(ids(json!({"prompt": "a", "seed": -1, "top_p": 0.5, "top_k": -1})), greedy);
    assert_eq!(ids(json!({"prompt": "a", "temperature": 1e-40, "seed": u64::MAX})), greedy);
    assert_eq!(ids(json!({"prompt": "a", "temperature": 2, "top_k": 1})), greedy);
}

#[test]
fn a_stop_string_never_leaks_and_the_text_before_it_is_kept() {
    // The Tokens are "," " the" " world" " was" " a" " place".
    let server = Server::gpt2(&[]);
    for (stop, completion, tokens, reason) in [
        (json!("rld wa"), ", the wo", 4, "stop"),
        (json!([" place", "he w", "upon"]), ", t", 3, "stop"),
        (json!(","), "", 1, "stop"),
        (json!(["a place to", ""]), ", the world was a place", 6, "length"),
    ] {
        let body =
            json!({"prompt": "Once upon a time", "max_tokens": 6, "stop": stop, "stream": true});
        let mut events = server.generate(&body).events();
        let last = events.pop().unwrap();
        let streamed: String =
            events.iter().map(|event| event["delta"].as_str().unwrap()).collect();
        assert_eq!(streamed, completion);
        assert_eq!(
            json!([last["completion"], last["tokens_generated"], last["finish_reason"]]),
            json!([completion, tokens, reason])
        );
    }
    let text =
        run(&mut binary(&["--prompt", "Once upon a time", "--stop", "--", "--stop", "rld"])).ok();
    assert_eq!(text, "Once upon a time, the wo\n");
}

#[test]
fn settings_out_of_range_are_refused_by_name() {
    let server = Server::tiny(&[]);
    for (name, value, words) in [
        ("temperature", json!(-0.1), "from 0 to 100"),
        ("temperature", json!("hot"), "a number"),
        ("top_k", json!(-2), "at least -1"),
        ("top_p", json!(1.5), "from 0 to 1"),
        ("repetition_penalty", json!(0), "from 0.01"),
        ("seed", json!(0.5), "whole number"),
        ("stop", json!([1]), "a string or an array (each a string)"),
        ("stop", json!("x".repeat(16_385)), "16384"),
    ] {
        server.generate(&json!({"prompt": "a", name: value})).fails(400, Some(name), &[words]);
    }
    for flag in ["--temperature=nan", "--temperature=-1", "--top-p=2", "--top-k=-5", "--seed=x"] {
        let refused = run(&mut binary(&["--model", "/missing", "--prompt", "a", flag]));
        refused.fails(2, &[flag[2..].split(['-', '=']).next().unwrap()]);
    }
    run(&mut binary(&["--model", "/missing", "--temperature", "1"])).fails(2, &["--prompt"]);
}

#[test]
fn flags_are_the_defaults_for_each_line_of_a_file() {
    let lines = r#"{"prompt": "a"}
        {"prompt": "a", "temperature": 2, "seed": 1}
        {"prompt": "a", "seed": 2}"#;
    let flags = ["--model", &tiny("plain"), "--input", "-", "--temperature", "2", "--seed", "1"];
    let output = run_with_stdin(&mut binary(&flags), lines.as_bytes()).ok();
    let ids = |line| serde_json::from_str::<Value>(line).unwrap()["token_ids"].take();
    let ids: Vec<Value> = output.lines().map(ids).collect();
    assert!(ids[0] == ids[1] && ids[1] != ids[2], "{ids:?}");
}
