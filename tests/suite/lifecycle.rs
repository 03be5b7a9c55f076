//! A server's start and end, and its life with few file descriptors.

use std::net::{TcpListener, TcpStream};
use std::process::{Command, Stdio};

use crate::common::hub::{Fault, Hub};
use crate::common::server::{Server, finish};
use crate::common::{BINARY, binary, run, tiny};
use serde_json::json;

#[test]
fn health_says_loading_until_the_model_is_ready() {
    let hub = Hub::start("plain", &[Fault::Hold]);
    let server = Server::spawn(&mut hub.client(&[]));
    let health = server.get("/health");
    assert_eq!((health.status, &health.json()["status"]), (503, &json!("loading")));
    let early = server.generate(&json!({"prompt": "a"}));
    early.fails(503, None, &["loading"]);
    assert!(early.headers.contains_key("retry-after"));
    hub.release();
    server.ready().generate(&json!({"prompt": "a"})).ok();
}

#[test]
fn a_signal_during_loading_ends_the_server() {
    let hub = Hub::start("plain", &[Fault::Stall]);
    let server = Server::spawn(&mut hub.client(&[]));
    server.signal("TERM");
    server.wait().ok();
}

#[test]
fn a_model_that_cannot_load_ends_the_server() {
    let empty = tempfile::tempdir().unwrap();
    Server::spawn(binary(&["--model"]).arg(empty.path())).wait().fails(1, &["no config.json"]);
}

#[test]
fn a_port_in_use_is_named() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port().to_string();
    run(&mut binary(&["--port", &port])).fails(1, &[&port, "in use", "--port"]);
}

#[test]
fn a_signal_lets_accepted_requests_finish_and_turns_new_ones_away() {
    for signal in ["TERM", "INT"] {
        let server = Server::gpt2(&["--no-kv-cache"]);
        let body = json!({"prompt": "Once upon a time", "max_tokens": 32});
        let accepted = [server.begin(&body), server.begin(&body)];
        let _idle = TcpStream::connect(&server.address).unwrap();
        server.signal(signal);
        server.await_status("draining");
        server.generate(&body).fails(503, None, &["draining"]);
        for socket in accepted {
            assert_eq!(finish(socket)["tokens_generated"], 32);
        }
        server.wait().ok();
    }
}

#[test]
fn draining_ends_at_its_deadline_or_a_second_signal() {
    let endless = json!({"prompt": "Once upon a time", "max_tokens": 512});
    let server = Server::gpt2(&["--no-kv-cache", "--drain-timeout", "0.1"]);
    let _request = server.begin(&endless);
    server.signal("TERM");
    server.wait().fails(1, &["--drain-timeout"]);

    let server = Server::gpt2(&["--no-kv-cache"]);
    let _request = server.begin(&endless);
    server.signal("INT");
    server.await_status("draining");
    server.signal("INT");
    server.wait().fails(1, &["second signal arrived"]);
}

#[test]
fn running_out_of_file_descriptors_is_survived() {
    let mut limited = Command::new("sh");
    limited.args(["-c", "ulimit -n 40 && exec \"$@\"", "sh", BINARY, "--model", &tiny("plain")]);
    let server = Server::spawn(limited.stderr(Stdio::piped())).ready();
    let crowd: Vec<_> = (0..80).map(|_| TcpStream::connect(&server.address).unwrap()).collect();
    server.await_log("ulimit -n");
    drop(crowd);
    server.generate(&json!({"prompt": "a"})).ok();
}
