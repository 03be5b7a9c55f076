//! Text files as people save them: UTF-8, or UTF-16 with a byte-order mark, and any line ending.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use encoding_rs::Encoding;
use encoding_rs_io::DecodeReaderBytesBuilder;
use vllm_inferencer::{InferenceError, Result};

/// In bytes of UTF-8. Far more than any context holds, but an endless pipe cannot fill the memory.
pub const LARGEST_TEXT: usize = 16 << 20;

pub const NAME_ENCODING: &str =
    "name the --encoding of --input, such as windows-1252, and --overwrite any --output";

const LONGEST_OPENING: usize = 1 << 20;

/// A file, or stdin for `-`, read as UTF-8 without its byte-order mark.
pub struct TextFile {
    path: PathBuf,
    bytes: Box<dyn BufRead + Send>,
    lines: usize,
    newlines: Newlines,
}

pub struct Line {
    /// From 1.
    pub number: usize,
    pub text: Result<String>,
}

impl TextFile {
    pub fn open(path: &Path) -> Result<Self> {
        Ok(Self::of(path, open(path)?, None))
    }

    /// Reads from `source`. Errors name `path`. A byte-order mark overrides the `encoding`.
    pub fn of(
        path: &Path,
        source: impl Read + Send + 'static,
        encoding: Option<&'static Encoding>,
    ) -> Self {
        // Without the passthrough, invalid UTF-8 after a byte-order mark would be silently replaced.
        // With the passthrough, a UTF-8 mark would not override the `encoding`.
        let utf8 = DecodeReaderBytesBuilder::new()
            .encoding(encoding)
            .bom_override(true)
            .utf8_passthru(encoding.is_none())
            .strip_bom(true)
            .build(ShortFirstLine { source, awaited: 3, ends_wait: false });
        let bytes = Box::new(BufReader::new(utf8));
        Self { path: path.into(), bytes, lines: 0, newlines: Newlines::default() }
    }

    /// Peeks at the start: at least the first line that is not blank, or much of a JSON array.
    pub fn opening(&mut self) -> Result<String> {
        let mut taken = Vec::new();
        let opening = loop {
            let more = self.bytes.fill_buf().map_err(|error| unreadable(&self.path, error))?;
            let count = more.len();
            taken.extend(more);
            self.bytes.consume(count);
            let text = String::from_utf8_lossy(&taken);
            let text = text.trim_start_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
            let is_array =
                text.strip_prefix('[').is_some_and(|rest| rest.trim_start().starts_with('{'));
            let has_line =
                text.trim_start_matches(['[', '{', ' ', '\t', '\r', '\n']).contains(['\r', '\n']);
            if count == 0 || taken.len() >= LONGEST_OPENING || has_line && !is_array {
                break text.to_owned();
            }
        };
        let rest = std::mem::replace(&mut self.bytes, Box::new(io::empty()));
        self.bytes = Box::new(Cursor::new(taken).chain(rest));
        Ok(opening)
    }

    /// The whole text with its own line endings. The caller must check that the bytes are valid UTF-8.
    pub fn into_utf8(self) -> impl Read {
        self.bytes
    }

    /// The whole text as one Prompt, without the final newline. A lone CR is text here, not a line ending.
    pub fn into_prompt(mut self) -> Result<String> {
        let mut bytes = Vec::new();
        let all = self.bytes.by_ref().take(LARGEST_TEXT as u64 + 1).read_to_end(&mut bytes);
        all.map_err(|error| unreadable(&self.path, error))?;
        let text = self.validate(&bytes)?.replace("\r\n", "\n");
        Ok(text.strip_suffix('\n').unwrap_or(&text).into())
    }

    /// An invalid or oversized line has an error as its text, and reading can go on after that line.
    pub fn next_line(&mut self) -> Result<Option<Line>> {
        let mut bytes = Vec::new();
        loop {
            let next = self.bytes.by_ref().bytes().next().transpose();
            match next.map_err(|error| unreadable(&self.path, error))? {
                None if bytes.is_empty() => return Ok(None),
                None => break,
                Some(byte) => match self.newlines.normalize(byte) {
                    Some(b'\n') => break,
                    Some(byte) if bytes.len() <= LARGEST_TEXT => bytes.push(byte),
                    _ => {}
                },
            }
        }
        self.lines += 1;
        // Files joined with `cat` keep their byte-order marks.
        let text = self.validate(&bytes).map(|text| text.trim_start_matches('\u{feff}').into());
        Ok(Some(Line { number: self.lines, text }))
    }

    fn validate<'a>(&self, bytes: &'a [u8]) -> Result<&'a str> {
        if bytes.len() > LARGEST_TEXT {
            let problem = format!("over {} MiB: shorten it", LARGEST_TEXT >> 20);
            return Err(invalid(&self.path, problem));
        }
        let problem = match str::from_utf8(bytes) {
            // UTF-16 without its mark is valid UTF-8, with a NUL beside each ASCII letter.
            Ok(text) if text.contains('\0') => {
                "has NUL characters: remove them or save it as UTF-8".into()
            }
            Ok(text) => return Ok(text),
            Err(_) => format!(
                "not UTF-8, or UTF-16 with a byte-order mark: save it as UTF-8, or {NAME_ENCODING}"
            ),
        };
        Err(invalid(&self.path, problem))
    }
}

/// Keeps a pipe's first line from stalling if it has under three bytes. The decoder passes nothing on until
/// it has three bytes or an empty read, so such a line is followed by one empty read.
struct ShortFirstLine<R> {
    source: R,
    /// Bytes that the decoder still waits for.
    awaited: usize,
    ends_wait: bool,
}

impl<R: Read> Read for ShortFirstLine<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if std::mem::take(&mut self.ends_wait) {
            return Ok(0);
        }
        let count = self.source.read(buffer)?;
        self.awaited = self.awaited.saturating_sub(count);
        if self.awaited > 0 && matches!(buffer[..count], [] | [.., b'\r' | b'\n']) {
            (self.awaited, self.ends_wait) = (0, true);
        }
        Ok(count)
    }
}

/// Turns CRLF and CR into LF. It never looks ahead, so a pipe's line ends as soon as its CR arrives.
#[derive(Default)]
pub struct Newlines {
    after_carriage_return: bool,
}

impl Newlines {
    /// `None` for the LF of a CRLF.
    pub fn normalize(&mut self, byte: u8) -> Option<u8> {
        match (std::mem::replace(&mut self.after_carriage_return, byte == b'\r'), byte) {
            (true, b'\n') => None,
            (_, b'\r') => Some(b'\n'),
            _ => Some(byte),
        }
    }

    pub fn normalize_text(text: &str) -> String {
        let mut newlines = Self::default();
        let bytes = Vec::from_iter(text.bytes().filter_map(|byte| newlines.normalize(byte)));
        String::from_utf8(bytes).expect("only ASCII bytes change")
    }
}

/// A file, or stdin for `-`.
pub fn open(path: &Path) -> Result<File> {
    let stdin = || io::stdin().as_fd().try_clone_to_owned().map(File::from);
    (if path == Path::new("-") { stdin() } else { File::open(path) })
        .map_err(|error| unreadable(path, error))
}

pub fn unreadable(path: &Path, error: io::Error) -> InferenceError {
    invalid(path, format!("{error}: name a readable file"))
}

pub fn invalid(path: &Path, problem: impl Display) -> InferenceError {
    InferenceError::invalid("prompt", format!("{}: {problem}", path.display()))
}
