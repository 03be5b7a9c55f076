//! Text files as people save them: UTF-8, or UTF-16 with a byte-order mark, and any line ending.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use encoding_rs::{Encoding, UTF_8, UTF_16BE};
use encoding_rs_io::DecodeReaderBytesBuilder;
use vllm_inferencer::{InferenceError, Result};

/// Far more than any context holds. It keeps an endless pipe from filling the memory.
pub const LARGEST_TEXT: usize = 16 << 20;

const LONGEST_OPENING: usize = 1 << 20;

/// A file, or stdin for `-`, opened past its byte-order mark.
pub struct TextFile {
    path: PathBuf,
    encoding: &'static Encoding,
    bytes: BufReader<Box<dyn Read + Send>>,
    /// Whether it began with a byte-order mark.
    pub has_mark: bool,
    lines: usize,
    after_carriage_return: bool,
}

pub struct Line {
    /// From 1.
    pub number: usize,
    pub text: Result<String>,
}

impl TextFile {
    pub fn open(path: &Path) -> Result<Self> {
        Self::of(path, open(path)?)
    }

    /// What is read from `source`, under the name of `path`.
    pub fn of(path: &Path, source: impl Read + Send + 'static) -> Result<Self> {
        let open = || {
            let mut source: Box<dyn Read + Send> = Box::new(source);
            let mut opening = Vec::new();
            // A terminal would block on more than it must give, and again after its end.
            source.by_ref().take(1).read_to_end(&mut opening)?;
            match opening[..] {
                [] => source = Box::new(io::empty()),
                [0xef] => _ = source.by_ref().take(2).read_to_end(&mut opening)?,
                [0xfe | 0xff] => _ = source.by_ref().take(1).read_to_end(&mut opening)?,
                _ => {}
            }
            let (encoding, mark) = Encoding::for_bom(&opening).unwrap_or((UTF_8, 0));
            let rest = Cursor::new(opening.split_off(mark)).chain(source);
            Ok(Self {
                path: path.to_owned(),
                encoding,
                bytes: BufReader::new(Box::new(rest)),
                has_mark: mark > 0,
                lines: 0,
                after_carriage_return: false,
            })
        };
        open().map_err(|error| unreadable(path, error))
    }

    /// At least its first line that is not blank, or much of a JSON array. It is left to be read.
    pub fn opening(&mut self) -> Result<String> {
        let mut taken = Vec::new();
        let opening = loop {
            let more = self.bytes.fill_buf().map_err(|error| unreadable(&self.path, error))?;
            let count = more.len();
            taken.extend(more);
            self.bytes.consume(count);
            let text = self.encoding.decode_without_bom_handling(&taken).0;
            let text = text.trim_start_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
            let is_array =
                text.strip_prefix('[').is_some_and(|rest| rest.trim_start().starts_with('{'));
            let has_line =
                text.trim_start_matches(['[', '{', ' ', '\t', '\r', '\n']).contains(['\r', '\n']);
            if count == 0 || taken.len() >= LONGEST_OPENING || has_line && !is_array {
                break text.to_owned();
            }
        };
        let nothing: Box<dyn Read + Send> = Box::new(io::empty());
        let rest = std::mem::replace(&mut self.bytes, BufReader::new(nothing));
        self.bytes = BufReader::new(Box::new(Cursor::new(taken).chain(rest)));
        Ok(opening)
    }

    /// All of it as UTF-8. What claims to be that already is not checked.
    pub fn into_utf8(self) -> impl Read {
        let wide = Some(self.encoding).filter(|&encoding| encoding != UTF_8);
        DecodeReaderBytesBuilder::new().encoding(wide).bom_sniffing(false).build(self.bytes)
    }

    /// All of it as one Prompt, without the final newline.
    pub fn into_prompt(mut self) -> Result<String> {
        let mut bytes = Vec::new();
        let all = self.bytes.by_ref().take(LARGEST_TEXT as u64 + 1).read_to_end(&mut bytes);
        all.map_err(|error| unreadable(&self.path, error))?;
        let mut text = self.decode(&bytes)?.replace("\r\n", "\n");
        if text.ends_with('\n') {
            text.pop();
        }
        Ok(text)
    }

    /// The next line. One that cannot be decoded is still a line, and reading goes on after it.
    pub fn next_line(&mut self) -> Result<Option<Line>> {
        let width = if self.encoding == UTF_8 { 1 } else { 2 };
        let is = |unit: &[u8], ascii: u8| match *unit {
            [byte] => width == 1 && byte == ascii,
            _ => unit == if self.encoding == UTF_16BE { [0, ascii] } else { [ascii, 0] },
        };
        let (mut bytes, mut unit) = (Vec::new(), Vec::new());
        loop {
            unit.clear();
            let read = self.bytes.by_ref().take(width).read_to_end(&mut unit);
            read.map_err(|error| unreadable(&self.path, error))?;
            let carriage_return = is(&unit, b'\r');
            let in_pair = std::mem::replace(&mut self.after_carriage_return, carriage_return);
            match is(&unit, b'\n') {
                true if in_pair => {}
                true => break,
                _ if unit.is_empty() && bytes.is_empty() => return Ok(None),
                _ if unit.is_empty() || carriage_return => break,
                _ if bytes.len() <= LARGEST_TEXT => bytes.extend(&unit),
                _ => {}
            }
        }
        self.lines += 1;
        // Files joined with `cat` keep their marks.
        let text = self.decode(&bytes).map(|text| text.trim_start_matches('\u{feff}').to_owned());
        Ok(Some(Line { number: self.lines, text }))
    }

    fn decode(&self, bytes: &[u8]) -> Result<String> {
        if bytes.len() > LARGEST_TEXT {
            let problem = format!("over {} MiB: shorten it", LARGEST_TEXT >> 20);
            return Err(invalid(&self.path, problem));
        }
        let text = self.encoding.decode_without_bom_handling_and_without_replacement(bytes);
        let problem = match text {
            // UTF-16 without its mark is valid UTF-8, with a NUL beside each ASCII letter.
            Some(text) if text.contains('\0') => {
                "has NUL characters: remove them or save it as UTF-8"
            }
            Some(text) => return Ok(text.into()),
            None => "not UTF-8, or UTF-16 with a byte-order mark: save it as UTF-8",
        };
        Err(invalid(&self.path, problem))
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
