//! A Hub on loopback that serves a tiny checkpoint under any name, and misbehaves on request.

use std::collections::VecDeque;
use std::fs;
use std::io::{self, BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::thread;

use sha2::Digest;
use tempfile::TempDir;

use super::{binary, records, tiny};

pub const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

/// What happens to one download of `model.safetensors`.
#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    /// The connection closes halfway, and any range is ignored.
    Cut,
    /// The same, from where the request's range starts.
    CutInRange,
    /// The range is honoured, with other bytes.
    WrongRange,
    /// 429, with this header.
    Limit(&'static str),
    /// An HTML page with this status arrives in place of the file.
    Page(u16),
    /// Half arrives, then nothing.
    Stall,
    /// Half arrives, and the rest after [`Hub::release`].
    Hold,
}

#[derive(Default)]
struct State {
    faults: VecDeque<Fault>,
    requests: Vec<String>,
    released: bool,
    /// The commit that `main` is at, and its files.
    commit: &'static str,
    folder: PathBuf,
}

pub struct Hub {
    endpoint: String,
    state: Arc<Mutex<State>>,
    pub home: TempDir,
}

impl Hub {
    pub fn start(variant: &str, faults: &[Fault]) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let endpoint = format!("http://{}", listener.local_addr().unwrap());
        let faults = faults.iter().copied().collect();
        let state = Arc::new(Mutex::new(State {
            faults,
            commit: COMMIT,
            folder: tiny(variant).into(),
            ..State::default()
        }));
        let shared = Arc::clone(&state);
        thread::spawn(move || {
            for socket in listener.incoming().flatten() {
                let state = Arc::clone(&shared);
                thread::spawn(move || answer(socket, &state));
            }
        });
        Self { endpoint, state, home: tempfile::tempdir().unwrap() }
    }

    /// The binary, pointed at this Hub and an own cache, with `--model test/tiny`.
    pub fn client(&self, args: &[&str]) -> Command {
        let mut command = binary(&[]);
        command.env_clear().env("HF_ENDPOINT", &self.endpoint).env("HF_HOME", self.home.path());
        command.env("INFERENCER_MODEL", "test/tiny");
        if let Some(libraries) = std::env::var_os("LD_LIBRARY_PATH") {
            command.env("LD_LIBRARY_PATH", libraries);
        }
        command.args(args);
        command
    }

    /// How many request lines so far have all the `words`.
    pub fn requests(&self, words: &[&str]) -> usize {
        let state = self.state.lock().unwrap();
        state.requests.iter().filter(|line| words.iter().all(|word| line.contains(word))).count()
    }

    /// Moves `main` to another commit, with the files in `folder`.
    pub fn push(&self, folder: impl Into<PathBuf>) {
        let mut state = self.state.lock().unwrap();
        state.commit = if state.commit == COMMIT {
            "fedcba9876543210fedcba9876543210fedcba98"
        } else {
            COMMIT
        };
        state.folder = folder.into();
    }

    pub fn release(&self) {
        self.state.lock().unwrap().released = true;
    }

    /// The cache's folder for `test/tiny`.
    pub fn repository(&self) -> PathBuf {
        self.home.path().join("hub/models--test--tiny")
    }

    pub fn snapshot(&self) -> PathBuf {
        self.repository().join("snapshots").join(COMMIT)
    }

    /// Writes the cache that the released binary left after downloading `variant`.
    pub fn fill_cache_as_released(&self, variant: &str) {
        let caches = records("release/caches.jsonl");
        let cache = caches.iter().find(|cache| cache["variant"] == variant).unwrap();
        let place = |name: &str| {
            let path = self.repository().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            path
        };
        for (name, text) in cache["files"].as_object().unwrap() {
            fs::write(place(name), text.as_str().unwrap()).unwrap();
        }
        fs::create_dir(place("blobs")).unwrap();
        for (name, blob) in cache["links"].as_object().unwrap() {
            let link = place(name);
            std::os::unix::fs::symlink(blob.as_str().unwrap(), &link).unwrap();
            let original =
                Path::new(&tiny(variant)).join(link.strip_prefix(self.snapshot()).unwrap());
            fs::write(link, fs::read(original).unwrap()).unwrap();
        }
    }
}

/// An endpoint that refuses connections. The socket is bound but not listening, which keeps the port ours.
pub fn closed_endpoint() -> (tokio::net::TcpSocket, String) {
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let endpoint = format!("http://{}", socket.local_addr().unwrap());
    (socket, endpoint)
}

fn answer(mut socket: TcpStream, state: &Mutex<State>) -> io::Result<()> {
    let lines = BufReader::new(&socket).lines().map_while(Result::ok);
    let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
    let Some(request) = head.first() else { return Ok(()) };
    let range = head.iter().find_map(|line| {
        line.strip_prefix("range: bytes=")?.strip_suffix('-')?.parse::<usize>().ok()
    });
    let (commit, folder) = {
        let mut state = state.lock().unwrap();
        state.requests.push(format!(
            "{request} {}",
            range.map_or(String::new(), |start| format!("from {start}"))
        ));
        (state.commit, state.folder.clone())
    };
    let (path, port) = (request.split(' ').nth(1).unwrap(), socket.local_addr()?.port());
    // After /owner/name/resolve/revision/.
    let name = path.splitn(6, '/').last().unwrap();
    let mut begin = |status: u16, length: usize, etag: &str, more: &str| {
        write!(
            socket,
            "HTTP/1.1 {status} X\r\nConnection: close\r\nContent-Length: {length}\r\n\
             ETag: \"{etag}\"\r\nX-Repo-Commit: {commit}\r\n{more}\r\n"
        )
    };

    // As a large file is: by two redirects to another origin, which must not get the token.
    if path.starts_with("/stored/") && request.starts_with("GET") {
        return begin(
            302,
            0,
            "",
            &format!("Location: http://localhost:{port}/hop/a/b/c/{name}\r\n"),
        );
    }
    if path.starts_with("/hop/") {
        return begin(302, 0, "", &format!("Location: /storage/a/b/c/{name}\r\n"));
    }
    if path.starts_with("/storage/") && head.iter().any(|line| line.contains("Bearer")) {
        return begin(400, 0, "", "");
    }
    if path.starts_with("/silent/") {
        return io::copy(&mut socket, &mut io::sink()).map(drop);
    }
    if path.starts_with("/gated/") && !head.iter().any(|line| line.ends_with("Bearer hf_right")) {
        return begin(401, 0, "", "X-Error-Code: GatedRepo\r\n");
    }
    let Ok(file) = std::fs::read(folder.join(name)) else { return begin(404, 0, "", "") };
    let etag = if name.ends_with(".safetensors") {
        hex::encode(sha2::Sha256::digest(&file))
    } else {
        hex::encode(sha1::Sha1::digest(
            [format!("blob {}\0", file.len()).as_bytes(), &file].concat(),
        ))
    };
    if request.starts_with("HEAD") {
        let has_xet = path.starts_with("/xet/") && name.ends_with(".safetensors");
        return begin(
            200,
            file.len(),
            &etag,
            &if has_xet { format!("X-Xet-Hash: {etag}\r\n") } else { String::new() },
        );
    }

    let fault = (name == "model.safetensors").then(|| state.lock().unwrap().faults.pop_front());
    if let Some(Fault::Page(status)) = fault.flatten() {
        let page = b"<html>Something went wrong</html>";
        return begin(status, page.len(), &etag, "").and_then(|()| socket.write_all(page));
    }
    if let Some(Fault::Limit(header)) = fault.flatten() {
        return begin(429, 0, "", &format!("{header}\r\n"));
    }
    if let (Some(start), None | Some(Fault::CutInRange | Fault::WrongRange)) =
        (range, fault.flatten())
    {
        begin(
            206,
            file.len() - start,
            &etag,
            &format!("Content-Range: bytes {start}-{}/{}\r\n", file.len() - 1, file.len()),
        )?;
        return socket.write_all(match fault.flatten() {
            Some(Fault::CutInRange) => &file[start..start.midpoint(file.len())],
            Some(_) => &file[..file.len() - start],
            None => &file[start..],
        });
    }
    begin(200, file.len(), &etag, "")?;
    let (first, second) = file.split_at(file.len() / 2);
    socket.write_all(first)?;
    match fault.flatten() {
        Some(Fault::Cut | Fault::CutInRange) => return Ok(()),
        Some(Fault::Stall) => return io::copy(&mut socket, &mut io::sink()).map(drop),
        Some(Fault::Hold) => super::server::until(|| state.lock().unwrap().released),
        _ => {}
    }
    socket.write_all(second)
}
