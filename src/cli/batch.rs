//! `--input`: a file's lines through an Engine, answered as JSON Lines in the same order.

use std::path::Path;
use std::sync::mpsc;
use std::thread;
use std::time::Instant;

use futures::executor::block_on;
use futures::future::BoxFuture;
use serde::Serialize;
use vllm_inferencer::{EngineOptions, InferenceError, Result};

use super::args::{Args, Format};
use super::input::TextFile;
use super::terminal::{self, to_json};
use crate::api::error::ApiError;

/// Lines read ahead, as a multiple of the batch: enough to keep it full while a long Generation
/// holds up the output.
const READ_AHEAD: usize = 4;

#[derive(Serialize)]
struct Record<T> {
    line: usize,
    #[serde(flatten)]
    answer: T,
}

/// The Tokens that count towards the speed, and the answer, once those come.
pub type Running<T> = BoxFuture<'static, Result<(usize, T)>>;

/// A line that has been handed to the Engine, or refused.
struct Pending<T> {
    line: usize,
    end: u64,
    running: Result<Running<T>>,
}

/// Gives an Engine room for the lines that are read ahead, and says how many those are.
pub fn read_ahead(options: &mut EngineOptions) -> usize {
    let ahead = (READ_AHEAD * options.max_batch).min(1 << 16);
    // A channel is the queue. Each of its ends holds one more line.
    (options.max_queue, options.queue_timeout) = (ahead + 2, None);
    ahead
}

/// Has each line of the `file` at `path` submitted, and prints the answers of the Model with this `description`.
pub fn run<T: Serialize + 'static>(
    args: &Args,
    (file, path): (TextFile, &Path),
    (description, ahead): (&str, usize),
    submit: impl Fn(Format, String) -> Result<Running<T>> + Send + 'static,
) -> Result<()> {
    let (start, bar) = (Instant::now(), terminal::file_bar(file.size));
    let (sender, pending) = mpsc::sync_channel(ahead);
    let format = args.input_format.or(has_json_extension(path).then_some(Format::Jsonl));
    let reader = thread::Builder::new().name("reader".into());
    let reader = reader.spawn(move || submit_lines(file, format, submit, &sender))?;

    let (mut lines, mut tokens, mut failed, mut all_input) = (0, 0, 0, true);
    let mut first_failure = None;
    for Pending { line, end, running } in pending {
        let record = match running.and_then(block_on) {
            Ok((count, answer)) => {
                tokens += count;
                to_json(&Record { line, answer })
            }
            Err(error) => {
                failed += 1;
                first_failure.get_or_insert_with(|| format!("line {line}: {error}"));
                all_input &= matches!(error, InferenceError::InvalidInput { .. });
                to_json(&Record { line, answer: ApiError::from(error) })
            }
        }?;
        bar.suspend(|| terminal::print(format_args!("{record}\n")))?;
        lines += 1;
        bar.set_message(format!("{lines} done"));
        bar.set_position(end);
    }
    bar.finish_and_clear();
    reader.join().unwrap_or_else(|_| Err(InferenceError::IoError("reading crashed".into())))?;
    terminal::say_speed(description, tokens, start.elapsed());

    let failures = format!(
        "{failed} of {lines} Prompts failed, the first at {}",
        first_failure.unwrap_or_default()
    );
    match (lines, failed) {
        (0, _) => {
            Err(InferenceError::invalid("input", format!("{} has no Prompts", path.display())))
        }
        (_, 0) => Ok(()),
        _ if all_input => Err(InferenceError::invalid("input", failures)),
        _ => Err(InferenceError::GenerationError(failures)),
    }
}

/// Submits each line that is not blank. Unless the format is `known`, the first of them settles it.
fn submit_lines<T>(
    mut file: TextFile,
    known: Option<Format>,
    submit: impl Fn(Format, String) -> Result<Running<T>>,
    pending: &mpsc::SyncSender<Pending<T>>,
) -> Result<()> {
    let mut settled = known;
    while let Some(line) = file.next_line()? {
        if line.text.as_ref().is_ok_and(|text| text.trim().is_empty()) {
            continue;
        }
        let running = line.text.and_then(|text| {
            let seems = if opens_json(&text) { Format::Jsonl } else { Format::Text };
            let mixed = match (*settled.get_or_insert(seems), seems) {
                (Format::Text, Format::Jsonl) if known.is_none() => {
                    "is JSON, but the first was plain text"
                }
                (Format::Jsonl, Format::Text) => {
                    "is not a JSON object, of which each line must hold one"
                }
                (format, _) => return submit(format, text),
            };
            let message = format!("this line {mixed}: mend the file, or set --input-format");
            Err(InferenceError::invalid("input", message))
        });
        if pending.send(Pending { line: line.number, end: line.end, running }).is_err() {
            break;
        }
    }
    Ok(())
}

fn has_json_extension(path: &Path) -> bool {
    let extension = path.extension().unwrap_or_default();
    ["jsonl", "ndjson", "json"].iter().any(|json| extension.eq_ignore_ascii_case(json))
}

/// Whether `text` starts as a JSON object does, or an array of them.
fn opens_json(text: &str) -> bool {
    let opening: String = text.chars().filter(|c| !c.is_whitespace()).take(3).collect();
    ["{\"", "{}", "[{\""].iter().any(|json| opening.starts_with(json))
}
