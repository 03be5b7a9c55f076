//! The binary as a server on a free loopback port.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, Command};
use std::sync::{Mutex, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use serde_json::Value;
use ureq::http::{HeaderMap, Request};

use super::{Run, assert_mentions, binary, tiny};

/// Only there so that a hang fails. No test measures time.
const PATIENCE: Duration = Duration::from_secs(300);

/// The `--metrics-key` of a server with tenants.
pub const METRICS_KEY: &str = "metrics-key";

pub struct Server {
    child: Child,
    pub address: String,
    /// The lines of stderr not looked at yet.
    log: Mutex<mpsc::Receiver<String>>,
}

pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: String,
}

impl Server {
    /// A ready server for the tiny checkpoint.
    pub fn tiny(args: &[&str]) -> Self {
        Self::spawn(binary(&["--model", &tiny("plain")]).args(args)).ready()
    }

    /// A ready server for the default Model.
    pub fn gpt2(args: &[&str]) -> Self {
        Self::spawn(&mut binary(args)).ready()
    }

    /// Returns as soon as it listens.
    pub fn spawn(command: &mut Command) -> Self {
        let mut child = command.args(["--port", "0"]).spawn().unwrap();
        let stderr = BufReader::new(child.stderr.take().unwrap());
        let (lines, log) = mpsc::channel();
        thread::spawn(move || stderr.lines().try_for_each(|line| lines.send(line.unwrap())));
        let mut server = Self { child, address: String::new(), log: Mutex::new(log) };
        server.address = address_in(&server.await_log("listening on"));
        server
    }

    /// One whose log the caller reads, and that has logged this `line` about where it listens.
    pub fn of(child: Child, line: &str) -> Self {
        Self { child, address: address_in(line), log: Mutex::new(mpsc::channel().1) }
    }

    /// The next log line that has `words`.
    pub fn await_log(&self, words: &str) -> String {
        let log = self.log.lock().unwrap();
        let mut lines = std::iter::from_fn(|| log.recv_timeout(PATIENCE).ok());
        lines.find(|line| line.contains(words)).unwrap_or_else(|| panic!("never logged: {words}"))
    }

    pub fn ready(self) -> Self {
        self.await_status("ok");
        self
    }

    pub fn await_status(&self, status: &str) {
        until(|| self.get("/health").json()["status"] == status);
    }

    pub fn send(&self, method: &str, path: &str, headers: &[(&str, &str)], body: &[u8]) -> Reply {
        let config = ureq::Agent::config_builder().http_status_as_error(false).proxy(None);
        let agent = config.timeout_global(Some(PATIENCE)).build().new_agent();
        let request =
            Request::builder().method(method).uri(format!("http://{}{path}", self.address));
        let request =
            headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
        let response = match body {
            [] => agent.run(request.body(()).unwrap()),
            _ => agent.run(request.body(body).unwrap()),
        };
        let (head, mut body) = response.unwrap().into_parts();
        Reply {
            status: head.status.as_u16(),
            headers: head.headers,
            body: body.read_to_string().unwrap(),
        }
    }

    pub fn get(&self, path: &str) -> Reply {
        self.send("GET", path, &[], b"")
    }

    /// `/metrics`, as a scraper with [`METRICS_KEY`] sees them.
    pub fn metrics(&self) -> String {
        self.send("GET", "/metrics", &[("authorization", &format!("Bearer {METRICS_KEY}"))], b"")
            .body
    }

    /// The value of the `series` with this name and these labels.
    pub fn metric(&self, series: &str) -> f64 {
        let text = self.metrics();
        let is_meant = |line: &&str| {
            line.strip_prefix(series).is_some_and(|rest| rest.starts_with([' ', '{']))
        };
        let line = text.lines().find(is_meant).unwrap_or_else(|| panic!("no {series} in {text}"));
        line.rsplit(' ').next().unwrap().parse().unwrap()
    }

    pub fn generate(&self, body: &Value) -> Reply {
        self.post("/generate", body)
    }

    pub fn post(&self, path: &str, body: &Value) -> Reply {
        self.send("POST", path, &[], body.to_string().as_bytes())
    }

    /// Sends a `/generate` request and returns the connection once the server has accepted it.
    pub fn begin(&self, body: &Value) -> TcpStream {
        self.begin_at("/generate", "", body)
    }

    /// [`begin`](Self::begin) for any `path`, with more `headers`, each with its line end.
    pub fn begin_at(&self, path: &str, headers: &str, body: &Value) -> TcpStream {
        let body = body.to_string();
        let mut socket = TcpStream::connect(&self.address).unwrap();
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        let head = "HTTP/1.1\r\nHost: test\r\nConnection: close\r\nExpect: 100-continue";
        write!(socket, "POST {path} {head}\r\n{headers}Content-Length: {}\r\n\r\n", body.len())
            .unwrap();
        let mut go_on = [0; 25];
        socket.read_exact(&mut go_on).unwrap();
        assert_eq!(&go_on, b"HTTP/1.1 100 Continue\r\n\r\n");
        socket.write_all(body.as_bytes()).unwrap();
        socket
    }

    pub fn signal(&self, name: &str) {
        let kill = format!("kill -{name} {}", self.child.id());
        assert!(Command::new("sh").args(["-c", &kill]).status().unwrap().success());
    }

    pub fn resident_kib(&self) -> u64 {
        let pid = sysinfo::Pid::from_u32(self.child.id());
        let mut system = sysinfo::System::new();
        system.refresh_processes(sysinfo::ProcessesToUpdate::Some(&[pid]), false);
        system.process(pid).unwrap().memory() >> 10
    }

    pub fn wait(mut self) -> Run {
        until(|| self.child.try_wait().unwrap().is_some());
        let stderr = self.log.lock().unwrap().iter().collect::<Vec<_>>().join("\n").into_bytes();
        std::process::Output { status: self.child.wait().unwrap(), stdout: Vec::new(), stderr }
            .into()
    }
}

fn address_in(line: &str) -> String {
    line.split_once("http://").unwrap().1.split('"').next().unwrap().to_owned()
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// The JSON body that a connection from [`Server::begin`] ends with.
pub fn finish(mut socket: TcpStream) -> Value {
    let mut response = String::new();
    socket.read_to_string(&mut response).unwrap();
    serde_json::from_str(response.split_once("\r\n\r\n").unwrap().1).unwrap()
}

/// Whether nothing has arrived on the connection yet.
pub fn is_silent(socket: &TcpStream) -> bool {
    socket.set_nonblocking(true).unwrap();
    let silent = socket.peek(&mut [0]).is_err();
    socket.set_nonblocking(false).unwrap();
    silent
}

#[track_caller]
pub fn until(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting");
        thread::sleep(Duration::from_millis(5));
    }
}

impl Reply {
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap_or_else(|_| panic!("not JSON: {}", self.body))
    }

    /// Asserts 200 and returns the body.
    #[track_caller]
    pub fn ok(&self) -> Value {
        assert_eq!(self.status, 200, "{}", self.body);
        self.json()
    }

    /// The data of each server-sent event. An event whose data has a `type` must have that name.
    pub fn events(&self) -> Vec<Value> {
        self.events_before("")
    }

    /// The chunks of an OpenAI stream.
    pub fn chunks(&self) -> Vec<Value> {
        self.events_before("data: [DONE]\n\n")
    }

    fn events_before(&self, closing: &str) -> Vec<Value> {
        assert_eq!(
            (self.status, self.headers["content-type"].to_str().unwrap()),
            (200, "text/event-stream")
        );
        let data = |event: &str| {
            let (head, data) = event.split_once("data: ").unwrap();
            let data: Value = serde_json::from_str(data).unwrap();
            let named = data["type"].as_str().map(|name| format!("event: {name}\n"));
            assert_eq!(head, named.unwrap_or_default());
            data
        };
        self.body.strip_suffix(closing).unwrap().split_terminator("\n\n").map(data).collect()
    }

    /// Asserts the error shape, with this status and field, and a message that has all the `words`.
    #[track_caller]
    pub fn fails(&self, status: u16, param: Option<&str>, words: &[&str]) {
        assert_eq!(self.status, status, "{}", self.body);
        let error = &self.json()["error"];
        assert!(error["type"].is_string() && error["code"].is_string(), "{error}");
        assert_eq!(error.get("param"), Some(&param.into()), "{error}");
        assert_mentions(error["message"].as_str().unwrap(), words);
    }
}
