//! The log, on stderr.

pub mod stderr;

use std::io;

use tracing::Level;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::Layer;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;

use self::stderr::Stderr;

/// The `tracing` target of the line for each request.
pub const REQUEST_LOG: &str = "request";

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum LogFormat {
    /// Plain text
    Text,
    /// One JSON object per line, and a line for each request
    Json,
}

/// Logs this crate's warnings, and its info lines too for a server or as JSON. A server's log has timestamps
/// and never blocks.
pub fn start_logging(server: bool, format: LogFormat) -> io::Result<()> {
    std::panic::set_hook(Box::new(move |panic| {
        // A formatted message may quote a Prompt, which a server's log must not hold.
        let fixed = panic.payload().downcast_ref::<&str>().copied();
        let what = if server { fixed } else { panic.payload_as_str() }.unwrap_or("a panic");
        let place = panic.location().map_or(String::new(), ToString::to_string);
        tracing::error!("internal error: {what} ({place})");
    }));
    let json = format == LogFormat::Json;
    let level = if server || json { Level::INFO } else { Level::WARN };
    let wanted = Targets::new()
        .with_target(env!("CARGO_CRATE_NAME"), level)
        .with_target(REQUEST_LOG, if json { LevelFilter::INFO } else { LevelFilter::OFF });
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(|| Stderr)
        .with_target(false)
        .with_ansi(false)
        .log_internal_errors(false);
    let lines = match (json, server) {
        (true, _) => lines.json().flatten_event(true).boxed(),
        (false, true) => lines.boxed(),
        (false, false) => lines.without_time().boxed(),
    };
    tracing_subscriber::registry().with(wanted).with(lines).init();
    if server { stderr::stop_waiting() } else { Ok(()) }
}

/// Whether the log is JSON, in which case nothing else may be written to stderr.
pub fn is_json() -> bool {
    tracing::enabled!(target: REQUEST_LOG, Level::INFO)
}
