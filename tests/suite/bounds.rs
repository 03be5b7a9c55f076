//! What clients can make a server hold or wait for.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use serde_json::{Value, json};

use crate::common::server::{Server, finish, is_silent, until};
use crate::common::tenants::{Tenants, post_as};
use crate::common::{assert_mentions, binary, tiny};

const AS_A: &str = "Authorization: Bearer a-key\r\n";
const MIB: f64 = (1 << 20) as f64;

fn held_mib(server: &Server) -> f64 {
    server.metric("client_memory_bytes") / MIB
}

fn sent(server: &Server, bytes: &str) -> TcpStream {
    let mut socket = TcpStream::connect(&server.address).unwrap();
    let _ = socket.write_all(bytes.as_bytes());
    socket
}

/// Its answer has 13 MB, which is more than the kernel's buffers take.
fn long_text() -> Value {
    json!({"tokens": vec![10097; 200_000]})
}

fn status_of(socket: &TcpStream) -> u16 {
    let mut start = [0; 12];
    until(|| socket.peek(&mut start).unwrap() == start.len());
    str::from_utf8(&start[9..]).unwrap().parse().unwrap()
}

#[test]
fn unfinished_headers_and_bodies_count_and_leave_room_for_small_requests() {
    let head = format!("GET /health HTTP/1.1\r\nCookie: {}", "a".repeat(60_000));
    let body = format!(
        "POST /generate HTTP/1.1\r\nContent-Length: 2000001\r\n\r\n{}",
        " ".repeat(2_000_000)
    );
    for (unfinished, count) in [(head, 150), (body, 15)] {
        let server = Server::tiny(&["--client-memory-mb", "16", "--client-timeout", "300"]);
        let crowd = Vec::from_iter((0..count).map(|_| sent(&server, &unfinished)));
        until(|| held_mib(&server) > 7.0);
        server.generate(&json!({"prompt": "a"})).ok();
        if count > 100 {
            server.post("/tokenize", &json!({"prompt": "a ".repeat(50_000)})).ok();
        }
        assert!(held_mib(&server) < 14.0);
        drop(crowd);
        until(|| held_mib(&server) < 0.1);
    }
    let server = Server::tiny(&[]);
    assert_eq!(
        status_of(&sent(
            &server,
            &format!("GET /health HTTP/1.1\r\nCookie: {}", "a".repeat(66_000))
        )),
        431
    );
}

#[test]
fn waiting_prompts_count_and_one_tenant_leaves_room_for_another() {
    let file = Tenants::new(&[("a", ""), ("b", "")]);
    let server =
        file.serve("gpt2", &["--no-kv-cache", "--max-batch", "1", "--client-memory-mb", "16"]);
    let _running = server.begin_at(
        "/generate",
        AS_A,
        &json!({"prompt": "Once upon a time", "max_tokens": 512}),
    );
    until(|| server.metric("vllm:num_requests_running") == 1.0);
    // 120 KB as a body, and over 2 MB as Prompts.
    let large = json!({"prompt": vec![vec![10097; 1000]; 20], "max_tokens": 1});
    let mut queued = Vec::new();
    while queued.len() < 20 && server.metric("vllm:num_requests_waiting") == queued.len() as f64 {
        let client = server.begin_at("/v1/completions", AS_A, &large);
        until(|| {
            server.metric("vllm:num_requests_waiting") > queued.len() as f64
                || !crate::common::server::is_silent(&client)
        });
        queued.push(client);
    }
    assert!(
        finish(queued.pop().unwrap())["error"]["message"]
            .as_str()
            .unwrap()
            .contains("--client-memory-mb")
    );
    assert!((4..9).contains(&queued.len()), "{}", queued.len());
    post_as(&server, "b", "/detokenize", &json!({"tokens": vec![10097; 20_000]})).ok();
}

#[test]
fn unread_answers_count_until_they_are_read() {
    let server = Server::gpt2(&["--client-memory-mb", "48", "--client-timeout", "300"]);
    let ask = || {
        Some(server.begin_at("/detokenize", "", &long_text()))
            .map(|client| (status_of(&client), client))
            .unwrap()
    };
    let unread = [(); 3].map(|()| ask());
    assert_eq!(unread.each_ref().map(|(status, _)| *status), [200, 200, 503]);
    assert!(held_mib(&server) > 24.0);
    unread.into_iter().for_each(|(_, client)| _ = finish(client));
    until(|| held_mib(&server) < 0.1);
}

#[test]
fn an_answer_that_outgrows_the_bound_fails_whether_whole_or_an_unread_stream() {
    let server = Server::tiny(&["--client-memory-mb", "8", "--client-timeout", "300"]);
    let mut body =
        json!({"prompt": "a", "n": 100, "max_tokens": 100, "ignore_eos": true, "logprobs": 20});
    server.post("/v1/completions", &body).fails(503, None, &["--client-memory-mb"]);
    (body["n"], body["logprobs"], body["stream"]) = (2000.into(), Value::Null, true.into());
    let mut client = server.begin_at("/v1/completions", "", &body);
    until(|| server.get("/metrics").body.contains("status=\"503\"} 2"));
    let mut text = String::new();
    client.read_to_string(&mut text).unwrap();
    assert!(text.contains("--client-memory-mb") && text.contains("[DONE]"));
    until(|| held_mib(&server) < 0.1);
}

#[test]
fn encoding_stops_once_the_context_is_exceeded() {
    let refusal = Server::gpt2(&[]).generate(&json!({"prompt": "7 ".repeat(50_000)}));
    refusal.fails(400, Some("prompt"), &["over 1024 Tokens", "maximum context length"]);
}

#[test]
fn the_queues_time_limit_counts_from_arrival() {
    let server = Server::gpt2(&["--no-kv-cache", "--max-batch", "1", "--queue-timeout", "3"]);
    // `100 Continue` shows that a request has arrived. Its body follows after the limit.
    let [mut unhindered, mut queued] = [(); 2].map(|()| {
        let head = "Host: test\r\nConnection: close\r\nExpect: 100-continue\r\nContent-Length: 29";
        let mut socket = sent(&server, &format!("POST /generate HTTP/1.1\r\n{head}\r\n\r\n"));
        socket.read_exact(&mut [0; b"HTTP/1.1 100 Continue\r\n\r\n".len()]).unwrap();
        socket
    });
    std::thread::sleep(Duration::from_secs(3));
    let body = br#"{"prompt":"a","max_tokens":1}"#;
    unhindered.write_all(body).unwrap();
    assert!(finish(unhindered)["time_ms"].as_u64().unwrap() >= 3000);

    let tokens = || {
        server.metric(r#"inference_tokens_total{direction="out",model="openai-community/gpt2",tenant="default"}"#)
    };
    let running = server.begin(&json!({"prompt": "Once upon a time", "max_tokens": 512}));
    until(|| tokens() > 1.0);
    queued.write_all(body).unwrap();
    // The batch is full for only three more steps. A limit that counted from now would let the request start.
    until(|| !is_silent(&queued) || server.metric("vllm:num_requests_waiting") > 0.0);
    let before = tokens();
    until(|| !is_silent(&queued) || tokens() >= before + 3.0);
    drop(running);
    assert_mentions(&finish(queued)["error"].to_string(), &["--queue-timeout"]);
}

#[test]
fn draining_waits_for_an_answer_that_is_read_late_and_says_if_it_cut_one() {
    let draining = |flags: &[&str]| {
        let server = Server::gpt2(flags);
        let client = server.begin_at("/detokenize", "", &long_text());
        assert_eq!(status_of(&client), 200);
        server.signal("TERM");
        (server, client)
    };
    let (server, client) = draining(&[]);
    std::thread::sleep(Duration::from_secs(3));
    assert_eq!(finish(client)["prompt"].as_str().unwrap().len(), 64 * 200_000);
    server.wait().ok();
    for flag in ["--client-timeout", "--drain-timeout"] {
        let (server, _client) = draining(&[flag, "3"]);
        server.wait().fails(1, &[flag, "answers were written"]);
    }
}

#[test]
fn a_log_that_nobody_reads_loses_lines_and_blocks_nothing() {
    let mut child = binary(&["--model", &tiny("plain"), "--port", "0", "--log-format", "json"])
        .spawn()
        .unwrap();
    let mut log = BufReader::new(child.stderr.take().unwrap()).lines().map(Result::unwrap);
    let first = log.find(|line| line.contains("listening on")).unwrap();
    let server = Server::of(child, &first);
    let flood = || {
        let mut socket = sent(&server, "");
        let mut answers = BufReader::new(socket.try_clone().unwrap());
        for _ in 0..6000 {
            socket.write_all(b"GET /livez HTTP/1.1\r\n\r\n").unwrap();
            assert!(answers.skip_until(b'}').unwrap() > 0);
        }
    };
    flood();
    assert!(server.metric("log_lines_dropped_total") > 1000.0);
    assert!(log.any(|line| line.contains("lines of this log")));
    flood();
    server.signal("TERM");
    server.wait().ok();
}
