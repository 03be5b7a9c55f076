//! Errors, including those that the file libraries report by a panic.

use std::cell::Cell;
use std::io;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

pub const READING: &str = "the file is damaged: export it again";
pub const WRITING: &str =
    "writing failed: check that the output's disk and the temporary folder have room";

pub fn refuse<T>(message: impl Into<String>) -> io::Result<T> {
    Err(io::Error::other(message.into()))
}

pub fn missing_record(record: usize) -> io::Error {
    io::Error::other(format!(
        "the input has no row {record} at this place: add --overwrite to start again"
    ))
}

thread_local! {
    static CATCHES_PANICS: Cell<bool> = const { Cell::new(false) };
}

/// Turns a panic into an error that starts with `advice`, and keeps the panic off stderr.
/// `parquet` panics on some damaged files, and `rust_xlsxwriter` panics on a full disk.
pub fn without_panic<T>(advice: &str, work: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            if !CATCHES_PANICS.get() {
                report(panic);
            }
        }));
    });
    let before = CATCHES_PANICS.replace(true);
    let result = panic::catch_unwind(AssertUnwindSafe(work));
    CATCHES_PANICS.set(before);
    result.unwrap_or_else(|panic| {
        let cause = panic.downcast_ref::<String>().map(String::as_str);
        let cause = cause.or(panic.downcast_ref::<&str>().copied()).unwrap_or("unknown cause");
        refuse(format!("{advice} ({cause:.200})"))
    })
}
