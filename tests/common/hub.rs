//! A Hub on loopback that serves a tiny checkpoint under any name, and misbehaves on request.

use std::collections::VecDeque;
use std::fs;
use std::io::{self, BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::thread;

use serde_json::{Value, json};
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

/// How a server tells that a file does not exist.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Style {
    /// With `EntryNotFound`, and in the commit's listing.
    #[default]
    Hub,
    /// Only with `EntryNotFound`.
    NoListing,
    /// Only in the listing: a 404 has no reason.
    PlainNotFound,
    /// Not at all, as a plain file server.
    Neither,
}

#[derive(Default)]
struct State {
    style: Style,
    /// Each is the end of a path, and the status with which one request for such a path fails.
    outages: Vec<(&'static str, u16)>,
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

    pub fn set_style(&self, style: Style) {
        self.state.lock().unwrap().style = style;
    }

    /// Answers the next requests whose path has this `ending` with a bare `status`, so many `times`.
    pub fn fail(&self, ending: &'static str, status: u16, times: usize) {
        self.state.lock().unwrap().outages.extend(vec![(ending, status); times]);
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

fn checksum(name: &str, file: &[u8]) -> String {
    match name.ends_with(".safetensors") {
        true => hex::encode(sha2::Sha256::digest(file)),
        false => hex::encode(sha1::Sha1::digest(
            [format!("blob {}\0", file.len()).as_bytes(), file].concat(),
        )),
    }
}

/// The entries of the Hub's tree API for all that is in `folder`, whose names start with `prefix`.
pub fn tree(folder: &Path, prefix: &str) -> Vec<Value> {
    let mut paths: Vec<_> = fs::read_dir(folder).unwrap().map(|one| one.unwrap().path()).collect();
    paths.sort();
    let mut entries = Vec::new();
    for path in paths {
        let name = format!("{prefix}{}", path.file_name().unwrap().display());
        let Ok(file) = fs::read(&path) else {
            entries.push(json!({"type": "directory", "path": name, "oid": COMMIT}));
            entries.extend(tree(&path, &format!("{name}/")));
            continue;
        };
        let mut entry = json!({"type": "file", "path": name, "oid": checksum("", &file)});
        if name.ends_with(".safetensors") {
            (entry["oid"], entry["lfs"]) = (json!(COMMIT), json!({"oid": checksum(&name, &file)}));
        }
        entries.push(entry);
    }
    entries
}

fn answer(mut socket: TcpStream, state: &Mutex<State>) -> io::Result<()> {
    let lines = BufReader::new(&socket).lines().map_while(Result::ok);
    let head: Vec<String> = lines.take_while(|line| !line.is_empty()).collect();
    let Some(request) = head.first() else { return Ok(()) };
    let range = head.iter().find_map(|line| {
        line.strip_prefix("range: bytes=")?.strip_suffix('-')?.parse::<usize>().ok()
    });
    let (commit, folder, style) = {
        let mut state = state.lock().unwrap();
        state.requests.push(format!(
            "{request} {}",
            range.map_or(String::new(), |start| format!("from {start}"))
        ));
        (state.commit, state.folder.clone(), state.style)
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

    let outage = {
        let outages = &mut state.lock().unwrap().outages;
        let at = outages.iter().position(|(ending, _)| path.ends_with(ending));
        at.map(|at| outages.remove(at).1)
    };
    if let Some(status) = outage {
        return begin(status, 0, "", "");
    }
    if path.contains("/resolve/no-such-revision/") {
        return begin(404, 0, "", "X-Error-Code: RevisionNotFound\r\n");
    }
    if path.contains("/tree/") && matches!(style, Style::Hub | Style::PlainNotFound) {
        // Two pages. As on some mirrors, the link to the second names another origin.
        let entries = tree(&folder, "");
        let (first, second) = entries.split_at(entries.len() / 2);
        let link = format!("Link: <http://localhost:{port}/a/b?cursor=2>; rel=\"next\"\r\n");
        let (page, link) = if path.ends_with("cursor=2") { (second, "") } else { (first, &*link) };
        let page = json!(page).to_string();
        return begin(200, page.len(), "", link).and_then(|()| socket.write_all(page.as_bytes()));
    }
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
    let Ok(file) = fs::read(folder.join(name)) else {
        let explains = matches!(style, Style::Hub | Style::NoListing) && path.contains("/resolve/");
        return begin(404, 0, "", if explains { "X-Error-Code: EntryNotFound\r\n" } else { "" });
    };
    let etag = checksum(name, &file);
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
