//! Results on stdout; remarks and progress on stderr.

use std::fmt::{self, Display};
use std::io::{self, ErrorKind, Write};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use indicatif::{HumanBytes, HumanDuration, ProgressBar, ProgressState, ProgressStyle};
use vllm_inferencer::{DownloadProgress, InferenceError, Result};

use crate::logging::is_json;
use crate::logging::stderr::Stderr;

/// The interval between a log's progress lines doubles, up to the longest.
const FIRST_PROGRESS_WAIT: Duration = Duration::from_secs(5);
const LONGEST_PROGRESS_WAIT: Duration = Duration::from_secs(60);

/// Writes to stdout at once. If the reader has gone, the program ends quietly.
pub fn print(text: impl Display) -> Result<()> {
    let mut stdout = io::stdout().lock();
    match write!(stdout, "{text}").and_then(|()| stdout.flush()) {
        Ok(()) => Ok(()),
        Err(error) if error.kind() == ErrorKind::BrokenPipe => std::process::exit(0),
        Err(error) => Err(InferenceError::IoError(format!("cannot write to stdout: {error}"))),
    }
}

/// Writes a line to stderr. Unlike `eprintln!`, it does not panic if stderr is closed.
pub fn say(line: impl Display) {
    if is_json() {
        tracing::info!("{line}");
    } else {
        let _ = Stderr.write_all(format!("{line}\n").as_bytes());
    }
}

/// The last line of a run that failed.
pub fn say_error(error: &InferenceError) {
    if is_json() {
        tracing::error!("{error}");
    } else {
        say(format_args!("error: {error}"));
    }
}

/// Such as `1 row` or `2 rows`.
pub fn count(number: usize, thing: &str) -> String {
    format!("{number} {thing}{}", if number == 1 { "" } else { "s" })
}

pub fn percent(part: usize, whole: usize) -> String {
    format!("{:.1}%", 100.0 * part as f64 / whole as f64)
}

/// The closing line: what ran where, and how fast.
pub fn speed(model: &str, tokens: usize, time: Duration) -> String {
    let seconds = time.as_secs_f64().max(1e-3);
    let (counted, speed) = (count(tokens, "Token"), tokens as f64 / seconds);
    format!("{model}: {counted} in {seconds:.2} s, {speed:.1} Tokens/s")
}

/// Shows each download as a bar, or as one line where stderr is not a terminal.
pub fn download_bar() -> impl Fn(DownloadProgress) + Send + Sync {
    const TEMPLATE: &str = "{msg} [{wide_bar}] {bytes}/{total_bytes} {bytes_per_sec} {eta}";
    let shown = Mutex::new(ProgressBar::hidden());
    move |DownloadProgress { file, done, total, .. }| {
        let mut bar = shown.lock().unwrap_or_else(PoisonError::into_inner);
        if bar.message() != file || bar.is_finished() && done < total {
            *bar = styled(ProgressBar::new(total), TEMPLATE).with_message(file.to_owned());
            if bar.is_hidden() {
                say(format_args!("downloading {file} ({})", HumanBytes(total)));
            }
        }
        bar.set_position(done);
        if done == total {
            bar.finish_and_clear();
        }
    }
}

/// A job's progress: a bar on a terminal, and otherwise a line now and then. Both stop on drop.
pub struct RowProgress {
    pub bar: ProgressBar,
    _stops_lines: mpsc::Sender<()>,
}

impl RowProgress {
    /// `done` counts the rows of earlier runs. A pipe has no `total`.
    pub fn start(done: usize, total: Option<usize>) -> Result<Self> {
        let bar = match total {
            Some(total) => {
                styled(ProgressBar::new(total as u64), "{pos} of {len} rows [{wide_bar}] {left}")
            }
            None => styled(ProgressBar::no_length(), "{pos} rows in {elapsed}"),
        };
        let bar = bar.with_position(done as u64);
        let eta = move |state: &ProgressState, text: &mut dyn fmt::Write| {
            let left = time_left(state.elapsed(), done as u64, state.pos(), state.len());
            let _ = left.map_or(Ok(()), |left| write!(text, "{left:#} left"));
        };
        bar.set_style(bar.style().with_key("left", eta));
        bar.tick();
        let (stops_lines, stopped) = mpsc::channel();
        if bar.is_hidden() {
            let (bar, mut wait) = (bar.clone(), FIRST_PROGRESS_WAIT);
            thread::Builder::new().name("progress".into()).spawn(move || {
                while stopped.recv_timeout(wait) == Err(RecvTimeoutError::Timeout) {
                    say(progress_line(&bar, done as u64));
                    wait = (2 * wait).min(LONGEST_PROGRESS_WAIT);
                }
            })?;
        }
        Ok(Self { bar, _stops_lines: stops_lines })
    }
}

impl Drop for RowProgress {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}

/// At this run's mean speed, once it has finished a row beyond those `done` by earlier runs. Rows finish in
/// bursts, between which indicatif's own estimate grows to years.
fn time_left(elapsed: Duration, done: u64, rows: u64, total: Option<u64>) -> Option<HumanDuration> {
    let ratio = total?.saturating_sub(rows) as f64 / rows.saturating_sub(done) as f64;
    Duration::try_from_secs_f64(elapsed.as_secs_f64() * ratio).ok().map(HumanDuration)
}

fn progress_line(bar: &ProgressBar, done: u64) -> String {
    let (rows, seconds) = (bar.position(), bar.elapsed().as_secs());
    match (bar.length(), time_left(bar.elapsed(), done, rows, bar.length())) {
        (Some(total), Some(left)) => {
            format!("{rows} of {total} rows after {seconds} s, {left} left")
        }
        (Some(total), None) => format!("{rows} of {total} rows after {seconds} s"),
        (None, _) => format!("{} after {seconds} s", count(rows as usize, "row")),
    }
}

fn styled(bar: ProgressBar, template: &str) -> ProgressBar {
    let style = ProgressStyle::with_template(template).unwrap_or_else(|_| bar.style());
    bar.with_style(style.progress_chars("=> "))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_time_left_follows_the_mean_speed_of_this_run() {
        let left =
            |rows| time_left(Duration::from_secs(200), 10, rows, Some(120)).map(|left| left.0);
        assert_eq!([10, 20].map(left), [None, Some(Duration::from_secs(2000))]);
    }
}
