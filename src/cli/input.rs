//! Text files as people save them: UTF-8, or UTF-16 with a byte-order mark, and either line ending.

use std::{
    fs::File,
    io::{self, Read},
    path::Path,
};

use vllm_inferencer::{InferenceError, Result};

/// Far more than any context holds. It keeps an endless pipe from filling the memory.
const LARGEST_PROMPT: u64 = 16 << 20;

/// The Prompt in `path`, or in stdin for `-`, without its final newline.
pub fn read_prompt(path: &Path) -> Result<String> {
    let invalid = |problem: &dyn std::fmt::Display| {
        InferenceError::invalid("prompt_file", format!("{}: {problem}", path.display()))
    };
    let mut bytes = Vec::new();
    open(path)
        .and_then(|file| file.take(LARGEST_PROMPT + 1).read_to_end(&mut bytes))
        .map_err(|error| invalid(&format_args!("{error}: give --prompt-file a readable file")))?;
    if bytes.len() as u64 > LARGEST_PROMPT {
        return Err(invalid(&format_args!("over {} MiB: shorten it", LARGEST_PROMPT >> 20)));
    }
    let (text, _, malformed) = encoding_rs::UTF_8.decode(&bytes);
    // UTF-16 without its mark is valid UTF-8, with a NUL beside each ASCII letter.
    if malformed || text.contains('\0') {
        return Err(invalid(&"not UTF-8, or UTF-16 with a byte-order mark: save it as UTF-8"));
    }
    let mut text = text.replace("\r\n", "\n");
    if text.ends_with('\n') {
        text.pop();
    }
    Ok(text)
}

fn open(path: &Path) -> io::Result<Box<dyn Read>> {
    Ok(if path == Path::new("-") { Box::new(io::stdin()) } else { Box::new(File::open(path)?) })
}
