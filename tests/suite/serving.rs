//! Many clients at once: streams, the queue, the pool, and clients that leave or stall.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::thread;

use crate::common::server::{Server, finish, is_silent, until};
use crate::common::{binary, cases};
use serde_json::{Value, json};

/// Without a KV Cache this takes minutes, so it holds its place for as long as a test needs.
fn endless(stream: bool) -> Value {
    json!({"prompt": "Once upon a time", "max_tokens": 512, "stream": stream})
}

fn short() -> Value {
    json!({"prompt": "Once upon a time", "max_tokens": 1})
}

fn await_first_delta(socket: &TcpStream) {
    assert!(BufReader::new(socket).lines().any(|line| line.unwrap().contains("delta")));
}

#[test]
fn deltas_add_up_to_the_completion_and_the_response_comes_last() {
    let server = Server::tiny(&[]);
    for case in cases("tiny/plain.jsonl") {
        let reply = server.generate(
            &json!({"prompt": case.prompt, "max_tokens": case.max_tokens, "stream": true}),
        );
        assert_eq!(reply.headers["x-accel-buffering"], "no");
        assert_eq!(reply.headers["cache-control"], "no-cache");
        let mut events = reply.events();
        let last = events.pop().unwrap();
        let deltas: Vec<&str> =
            events.iter().map(|event| event["delta"].as_str().unwrap()).collect();
        assert!(deltas.len() > 1 && !deltas.contains(&""));
        assert_eq!(deltas.concat(), case.completion);
        assert_eq!(
            (&last["completion"], &last["token_ids"]),
            (&json!(case.completion), &json!(case.token_ids))
        );
    }
}

#[test]
fn a_stream_fails_with_a_status_before_it_begins_and_an_event_after() {
    let folder = crate::common::tiny_with_nan();
    let server = Server::spawn(binary(&["--model"]).arg(folder.path())).ready();
    server.generate(&json!({"prompt": "", "stream": true})).fails(400, Some("prompt"), &[]);
    server.generate(&json!({"prompt": "#".repeat(20), "stream": true})).fails(500, None, &["NaN"]);
    let events = server.generate(&json!({"prompt": "a", "stream": true})).events();
    assert!(events[0]["delta"].is_string());
    assert_eq!(events.last().unwrap()["error"]["code"], "generation_failed");
}

#[test]
fn gpt2_gives_nineteen_clients_at_once_the_tokens_of_transformers() {
    // The pool holds a third of them, so the rest wait.
    let server = Server::gpt2(&["--kv-cache-mb", "36"]);
    let cases = cases("gpt2_greedy.jsonl");
    let begin = |case: &crate::common::Case| {
        server.begin(&json!({"prompt": case.prompt, "max_tokens": case.max_tokens}))
    };
    let sockets: Vec<_> = cases.iter().map(begin).collect();
    for (socket, case) in sockets.into_iter().zip(&cases) {
        assert_eq!(finish(socket)["token_ids"], json!(case.token_ids));
    }
}

#[test]
fn a_short_request_overtakes_a_long_one() {
    let server = Server::gpt2(&["--no-kv-cache"]);
    let long = server.begin(&endless(false));
    (0..3).for_each(|_| _ = server.generate(&short()).ok());
    assert!(is_silent(&long));
}

#[test]
fn cached_tokens_reports_the_prefix_cache() {
    let body = json!({"prompt": "#".repeat(40), "logprobs": true});
    for (flags, cached) in [(&[][..], 32), (&["--no-prefix-cache"], 0)] {
        let server = Server::tiny(flags);
        let [cold, warm] = [(); 2].map(|()| server.generate(&body).ok());
        assert_eq!((&cold["cached_tokens"], &warm["cached_tokens"]), (&json!(0), &json!(cached)));
        assert_eq!(cold["logprobs"], warm["logprobs"]);
    }
}

#[test]
fn a_request_beyond_the_whole_pool_is_400_and_memory_stays_in_the_budget() {
    let server = Server::gpt2(&["--kv-cache-mb", "9", "--kernels", "tuned"]);
    let too_big = json!({"prompt": "Hello", "max_tokens": 200});
    server.generate(&too_big).fails(400, Some("max_tokens"), &["128 Tokens", "--kv-cache-mb"]);
    let by_default = json!({"prompt": " and".repeat(100)});
    assert_eq!(server.generate(&by_default).ok()["tokens_generated"], 28);

    let ask = |n: usize| json!({"prompt": format!("{n}{}", " and".repeat(100)), "max_tokens": 2});
    // Long enough for the int8 copies to be built.
    server.generate(&json!({"prompt": "Hello"})).ok();
    server.generate(&ask(0)).ok();
    let before = server.resident_kib();
    let sockets: Vec<_> = (1..12).map(|n| server.begin(&ask(n))).collect();
    sockets.into_iter().for_each(|socket| assert_eq!(finish(socket)["tokens_generated"], 2));
    // Unbounded, these would take 90 MiB more.
    assert!(server.resident_kib() < before + 16 * 1024);
}

#[test]
fn a_full_queue_is_503_until_a_client_leaves() {
    // On one thread this outlasts the test's patience several times, unless it is cancelled.
    let flags =
        ["--no-kv-cache", "--threads", "1", "--max-tokens-limit", "1020", "--device", "cpu"];
    let holder =
        |stream| json!({"prompt": "Once upon a time", "max_tokens": 1020, "stream": stream});
    for queued in [false, true] {
        let queue = if queued { "1" } else { "0" };
        let server =
            Server::gpt2(&[&flags[..], &["--max-batch", "1", "--max-queue", queue]].concat());
        let _running = queued.then(|| server.begin(&holder(true))).inspect(await_first_delta);
        // A probe that gets the place is answered 400, since its Prompt is too long.
        let probe = || server.generate(&json!({"prompt": "#\n".repeat(600)}));
        for stream in [true, false] {
            let mut socket = server.begin(&holder(stream));
            until(|| {
                let full = probe().status == 503;
                // The probe may have held the place just when the holder arrived.
                if !full && !is_silent(&socket) {
                    socket = server.begin(&holder(stream));
                }
                full
            });
            let refused = probe();
            refused.fails(503, None, &["--max-queue"]);
            assert_eq!(refused.headers["retry-after"], "1");
            drop(socket);
            until(|| probe().status == 400);
        }
    }
}

#[test]
fn a_request_that_waits_too_long_is_503_also_as_a_stream() {
    let server = Server::gpt2(&["--no-kv-cache", "--max-batch", "1", "--queue-timeout", "0.2"]);
    let running = server.begin(&endless(true));
    await_first_delta(&running);
    for stream in [false, true] {
        let late = server.generate(&endless(stream));
        late.fails(503, None, &["--queue-timeout"]);
        assert!(late.headers.contains_key("retry-after"));
    }
}

#[test]
fn slow_headers_slow_bodies_and_stalled_readers_are_dropped() {
    let server = Server::tiny(&["--client-timeout", "0.3"]);
    let answer_to = |start: &str| {
        let mut socket = TcpStream::connect(&server.address).unwrap();
        socket.write_all(start.as_bytes()).unwrap();
        let mut answer = String::new();
        socket.read_to_string(&mut answer).unwrap();
        answer
    };
    assert_eq!(answer_to("POST /generate HTTP/1.1\r\nHost"), "");
    assert!(
        answer_to("POST /generate HTTP/1.1\r\nContent-Length: 9\r\n\r\n{")
            .starts_with("HTTP/1.1 408")
    );

    // Each answer quotes the long path. Unread, they fill the buffers, and then the server hangs up.
    let mut socket = TcpStream::connect(&server.address).unwrap();
    let request = format!("GET /{} HTTP/1.1\r\n\r\n", "a".repeat(50_000));
    assert!((0..5000).any(|_| socket.write_all(request.as_bytes()).is_err()));
}

#[test]
fn a_crowd_gets_right_answers_or_503() {
    let server = Server::tiny(&["--max-batch", "4", "--max-queue", "4"]);
    let case = &cases("tiny/plain.jsonl")[0];
    let body = json!({"prompt": case.prompt, "max_tokens": case.max_tokens});
    let replies = thread::scope(|scope| {
        let clients: Vec<_> = (0..200).map(|_| scope.spawn(|| server.generate(&body))).collect();
        clients.into_iter().map(|client| client.join().unwrap()).collect::<Vec<_>>()
    });
    let (served, refused): (Vec<_>, Vec<_>) = replies.iter().partition(|reply| reply.status == 200);
    assert!(served.len() >= 8);
    served.iter().for_each(|reply| assert_eq!(reply.json()["token_ids"], json!(case.token_ids)));
    refused.iter().for_each(|reply| reply.fails(503, None, &["try again"]));
}

#[test]
fn a_caller_that_never_reads_stalls_nobody() {
    use vllm_inferencer::{Kernels, Request};

    let engine = crate::common::engine(&crate::common::tiny("plain"), Kernels::Tuned, |options| {
        options.max_batch = 1
    });
    let unread = engine.prepare(Request::new("a").max_tokens(120), 1).unwrap().start().unwrap();
    engine.generate(Request::new("b")).unwrap();
    let answer = futures::FutureExt::now_or_never(unread.response()).expect("it has ended");
    assert_eq!(answer.unwrap().tokens_generated, 120);
}

#[test]
fn chats_without_max_tokens_share_a_small_pool_and_get_their_solo_bits() {
    let flags = ["--model", crate::common::SMOLLM2, "--device", "cpu", "--kv-cache-mb", "64"];
    let server = Server::spawn(&mut crate::common::binary(&flags));
    crate::common::assert_mentions(
        &server.await_log("the context is"),
        &["1456 Tokens", "8192", "--kv-cache-mb to 360"],
    );
    let server = server.ready();
    let chat = |n: usize| {
        let messages =
            [json!({"role": "user", "content": format!("Write a long story about {n} cats.")})];
        // No length is named: the stop string ends it.
        json!({"messages": messages, "temperature": 0, "logprobs": true, "stop": "\n\n"})
    };
    let sockets: Vec<_> =
        (2..26).map(|n| server.begin_at("/v1/chat/completions", "", &chat(n))).collect();
    until(|| server.metric("vllm:num_requests_running") >= 12.0);
    let answers: Vec<_> = sockets.into_iter().map(finish).collect();
    assert!(server.metric("preemptions_total") > 0.0);
    for n in [2, 20, 25] {
        assert_eq!(
            server.post("/v1/chat/completions", &chat(n)).ok()["choices"],
            answers[n - 2]["choices"]
        );
    }
}
