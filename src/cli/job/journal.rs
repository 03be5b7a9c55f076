//! `--output`, written so that the same command can go on with it after any end.
//!
//! Before rows are appended, a file beside it is replaced by one that has the hash of all that came before,
//! and those rows themselves. So whatever stops a run, the output is that hash's bytes and then some of
//! those rows' bytes. Anything else is not ours, and nothing is ever cut off.

use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use vllm_inferencer::{InferenceError, Result};

use super::survey::hash_all;
use crate::api::clock::now;
use crate::api::json::Rest;

const VERSION: u32 = 1;

/// How far a job has come.
#[derive(Clone, Default, Deserialize, Serialize)]
pub struct Tally {
    pub rows: usize,
    pub failed: usize,
    /// Answers that ran out of Tokens before their form was complete.
    pub cut: usize,
    pub first_failure: Option<String>,
    /// Whether any failure was not the input's fault.
    pub has_fault: bool,
}

#[derive(Default, Deserialize, Serialize)]
struct Entry {
    vllm_inferencer_job: u32,
    /// When it was first started, in seconds since 1970.
    created: u64,
    /// All that decides the output, each by the name that a user knows it by.
    settings: Rest,
    /// With the pending rows.
    tally: Tally,
    length: u64,
    sha256: String,
    pending: String,
}

pub struct Journal {
    path: PathBuf,
    output: File,
    entry: Entry,
    /// Of all the output, once the pending rows are in it.
    hash: Sha256,
    /// The end of those rows, which the output still lacks.
    missing: Vec<u8>,
    is_new: bool,
}

fn beside(path: &Path, ending: &str) -> PathBuf {
    path.with_added_extension(ending)
}

fn refuse(path: &Path, problem: impl Display) -> InferenceError {
    InferenceError::invalid("output", format!("{} {problem}", path.display()))
}

impl Journal {
    /// Changes nothing yet, but for making an empty file.
    pub fn open(path: &Path, input: &File, overwrite: bool) -> Result<Self> {
        let unusable = |error| {
            refuse(path, format_args!("cannot be written ({error}): name another --output"))
        };
        if let Ok((own, input)) = path.metadata().and_then(|own| Ok((own, input.metadata()?))) {
            if (own.dev(), own.ino()) == (input.dev(), input.ino()) {
                return Err(refuse(path, "is the input: name another --output"));
            }
            if !own.is_file() {
                return Err(refuse(
                    path,
                    "is no regular file: name one, or drop --output to write to stdout",
                ));
            }
        }
        let output =
            File::options().read(true).append(true).create(true).open(path).map_err(unusable)?;
        if let Err(fs::TryLockError::WouldBlock) = output.try_lock() {
            return Err(refuse(path, "is being written by another run: wait for that, or stop it"));
        }
        let entry = Entry { vllm_inferencer_job: VERSION, created: now(), ..Entry::default() };
        let mut this = Self {
            path: path.into(),
            output,
            entry,
            hash: Sha256::new(),
            missing: Vec::new(),
            is_new: true,
        };
        if !overwrite {
            this.find_earlier_run()?;
        }
        Ok(this)
    }

    fn find_earlier_run(&mut self) -> Result<()> {
        const REMEDY: &str = "name another --output, or add --overwrite to start again";
        let (path, length) = (&beside(&self.path, "job"), self.output.metadata()?.len());
        let entry = match fs::read(path) {
            Ok(bytes) => serde_json::from_slice::<Entry>(&bytes)
                .ok()
                .filter(|entry| entry.vllm_inferencer_job == VERSION),
            Err(error) if error.kind() == ErrorKind::NotFound && length == 0 => return Ok(()),
            Err(error) if error.kind() == ErrorKind::NotFound => {
                return Err(refuse(
                    &self.path,
                    format_args!(
                        "exists, and no {} says that it is ours: {REMEDY}",
                        path.display()
                    ),
                ));
            }
            Err(error) => return Err(refuse(path, format_args!("cannot be read: {error}"))),
        };
        let entry = entry.ok_or_else(|| {
            refuse(path, format_args!("is not a job of this program's version: {REMEDY}"))
        })?;
        if length == 0 {
            return Ok(());
        }
        let hashed = hash_all(&mut self.hash, (&self.output).take(entry.length))?;
        let mut tail = Vec::new();
        (&self.output).take(entry.pending.len() as u64 + 1).read_to_end(&mut tail)?;
        let is_whole =
            hashed == entry.length && hex::encode(self.hash.clone().finalize()) == entry.sha256;
        let Some(missing) = entry.pending.as_bytes().strip_prefix(&tail[..]).filter(|_| is_whole)
        else {
            return Err(refuse(
                &self.path,
                format_args!("has changed since it was written: {REMEDY}"),
            ));
        };
        self.hash.update(&entry.pending);
        (self.missing, self.is_new) = (missing.into(), false);
        self.entry = entry;
        Ok(())
    }

    /// Notes these `settings`, or refuses those that an earlier run had otherwise. Null is the same as absent.
    pub fn require(&mut self, settings: Rest) -> Result<()> {
        if self.is_new {
            self.entry.settings.extend(settings.into_iter().filter(|(_, value)| !value.is_null()));
            return Ok(());
        }
        let was = |name: &String| self.entry.settings.get(name).cloned().unwrap_or_default();
        let changed: Vec<&str> = settings
            .iter()
            .filter(|(name, value)| was(name) != **value)
            .map(|(name, _)| &**name)
            .collect();
        if changed.is_empty() {
            return Ok(());
        }
        Err(refuse(
            &self.path,
            format_args!(
                "was begun with other settings, so it cannot go on. Changed: {}. Put that back as {} has it, name \
             another --output, or add --overwrite to start again",
                changed.join(", "),
                beside(&self.path, "job").display()
            ),
        ))
    }

    pub fn tally(&self) -> &Tally {
        &self.entry.tally
    }

    pub fn created(&self) -> u64 {
        self.entry.created
    }

    /// Makes the output whole, or starts it with the `opening`.
    pub fn begin(&mut self, opening: String) -> io::Result<()> {
        if !self.is_new {
            return self.output.write_all(&self.missing);
        }
        self.output.set_len(0)?;
        self.append(opening, Tally::default())
    }

    /// Adds some `rows`, with which the job has come as far as the `tally` says.
    pub fn append(&mut self, rows: String, tally: Tally) -> io::Result<()> {
        // The entry must not vouch for bytes that a power cut could still take.
        self.output.sync_data()?;
        let entry = &mut self.entry;
        entry.length += entry.pending.len() as u64;
        entry.sha256 = hex::encode(self.hash.clone().finalize());
        (entry.pending, entry.tally) = (rows, tally);
        let draft = beside(&self.path, "job.new");
        // It holds rows, so it is as private as the output.
        let mode = self.output.metadata()?.mode() & 0o777;
        let mut file =
            File::options().write(true).create(true).truncate(true).mode(mode).open(&draft)?;
        let written =
            file.write_all(&serde_json::to_vec_pretty(entry)?).and_then(|()| file.sync_data());
        written
            .and_then(|()| fs::rename(&draft, beside(&self.path, "job")))
            .inspect_err(|_| _ = fs::remove_file(&draft))?;
        self.hash.update(&entry.pending);
        self.output.write_all(entry.pending.as_bytes())
    }
}
