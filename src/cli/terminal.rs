//! Results on stdout; logs and progress on stderr.

use std::{
    fmt::Display,
    io::{self, ErrorKind, Write},
    sync::{Mutex, PoisonError},
};

use indicatif::{HumanBytes, ProgressBar, ProgressStyle};
use tracing::Level;
use tracing_subscriber::{filter::Targets, layer::SubscriberExt, util::SubscriberInitExt};
use vllm_inferencer::{DownloadProgress, InferenceError, Result};

/// Writes to stdout at once. If the reader has gone, the program ends quietly.
pub fn print(text: impl Display) -> Result<()> {
    let mut stdout = io::stdout().lock();
    match write!(stdout, "{text}").and_then(|()| stdout.flush()) {
        Ok(()) => Ok(()),
        Err(error) if error.kind() == ErrorKind::BrokenPipe => std::process::exit(0),
        Err(error) => Err(InferenceError::IoError(format!("cannot write to stdout: {error}"))),
    }
}

/// Writes a line to stderr. Unlike `eprintln!`, it does not panic if that is closed.
pub fn say(line: impl Display) {
    let _ = writeln!(io::stderr(), "{line}");
}

/// Logs this crate's warnings, and for a server also its progress, with the time.
pub fn start_logging(server: bool) {
    std::panic::set_hook(Box::new(|panic| {
        let (what, place) = (panic.payload_as_str().unwrap_or("unknown"), panic.location());
        tracing::error!(
            "internal error: {what} ({})",
            place.map_or(String::new(), ToString::to_string)
        );
    }));
    let level = if server { Level::INFO } else { Level::WARN };
    let ours = Targets::new().with_target(env!("CARGO_CRATE_NAME"), level);
    let registry = tracing_subscriber::registry().with(ours);
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(io::stderr)
        .with_target(false)
        .with_ansi(false)
        .log_internal_errors(false);
    if server {
        registry.with(lines).init();
    } else {
        registry.with(lines.without_time()).init();
    }
}

/// Shows each download as a bar, or as one line where stderr is not a terminal.
pub fn download_bar() -> impl Fn(DownloadProgress) + Send + Sync {
    const TEMPLATE: &str = "{msg} [{wide_bar}] {bytes}/{total_bytes} {bytes_per_sec} {eta}";
    let shown = Mutex::new(ProgressBar::hidden());
    move |DownloadProgress { file, done, total, .. }| {
        let mut bar = shown.lock().unwrap_or_else(PoisonError::into_inner);
        if bar.message() != file || bar.is_finished() && done < total {
            let style = ProgressStyle::with_template(TEMPLATE);
            let style =
                style.unwrap_or_else(|_| ProgressStyle::default_bar()).progress_chars("=> ");
            *bar = ProgressBar::new(total).with_style(style).with_message(file.to_owned());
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
