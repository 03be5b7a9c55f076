//! `--output`, written so that the same command resumes the job however it stopped.
//!
//! Before rows are appended, the journal beside the output is replaced by one that has the hash of all
//! earlier bytes, and the new rows themselves. So whatever stops a run, the output is the hashed bytes and
//! then some of the new rows' bytes. Any other content is refused, and resuming never truncates.
//!
//! `--retry-failed` writes a draft, which is an output with a journal of its own, and then renames the
//! draft over the output. During that rename the journal describes both files.

use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Seek, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};
use vllm_inferencer::{InferenceError, Result};

use super::entry::{Entry, Progress, Tally};
use super::privacy::Readers;
use crate::api::json::Rest;
use crate::cli::job_flags::JobFlags;

/// The settings that `--retry-failed` may change, since a row can fail on them.
const LIMITS: [&str; 4] = ["max_tokens", "max_tokens_limit", "context_tokens", "truncate"];

pub const REMEDY: &str = "name another --output, or add --overwrite to start again";

pub struct Journal {
    path: PathBuf,
    output: File,
    /// Who may read the input.
    readers: Readers,
    pub entry: Entry,
    /// Hash of the whole output, including the pending rows.
    hash: Sha256,
    /// The end of the pending rows, which the output still lacks.
    missing: Vec<u8>,
    is_new: bool,
    /// With `--retry-failed`, this run's values of the [`LIMITS`].
    retry_limits: Option<Rest>,
}

fn journal_path(output: &Path) -> PathBuf {
    output.with_added_extension("job")
}

/// Follows symlinks, so that renaming the draft replaces the output and not a link to it.
fn draft_path(output: &Path) -> io::Result<PathBuf> {
    Ok(output.canonicalize()?.with_added_extension("job.retry"))
}

pub fn refuse(path: &Path, problem: impl Display) -> InferenceError {
    InferenceError::invalid("output", format!("{} {problem}", path.display()))
}

/// The journal of a job that has written to `output`, unchecked. [`Journal::open`] reports what is wrong.
pub fn peek(output: &Path) -> Option<Entry> {
    output.metadata().ok().filter(|metadata| metadata.len() > 0)?;
    Entry::parse(&fs::read(journal_path(output)).ok()?)
}

/// Refuses an `output` that is the `input`, or is no regular file.
pub fn require_apart(output: &Path, input: &File) -> Result<()> {
    match output.metadata().and_then(|own| Ok((own, input.metadata()?))) {
        Ok((own, input)) if (own.dev(), own.ino()) == (input.dev(), input.ino()) => {
            Err(refuse(output, "is the input: name another --output"))
        }
        Ok((own, _)) if !own.is_file() => Err(refuse(
            output,
            "is not a regular file: name one, or drop --output to write to stdout",
        )),
        _ => Ok(()),
    }
}

pub fn require_finished(output: &Path, done: usize, total: usize) -> Result<()> {
    match done == total {
        true => Ok(()),
        false => Err(refuse(
            output,
            format_args!("is unfinished, with {done} of {total} rows: run its job's command again"),
        )),
    }
}

impl Journal {
    /// Opens an output only to read it, and refuses one that does not match its journal.
    pub fn inspect(path: &Path) -> Result<Self> {
        let unreadable = |path: &Path, error: io::Error| {
            refuse(
                path,
                format_args!("cannot be read ({error}): keep a job's output and journal together"),
            )
        };
        let output = File::open(path).map_err(|error| unreadable(path, error))?;
        let beside = &journal_path(path);
        let entry = Entry::parse(&fs::read(beside).map_err(|error| unreadable(beside, error))?);
        let entry =
            entry.ok_or_else(|| refuse(beside, "is not a journal that this release can read"))?;
        let mut journal = Self::new(path, Readers::of(&output)?, output);
        journal.resume_from(entry).map_err(|_| refuse(path, "has changed since it was written"))?;
        match journal.missing.is_empty() {
            true => Ok(journal),
            false => Err(refuse(path, "is unfinished: run its job's command again")),
        }
    }

    /// Locks the output, creating an empty file if there is none. Writes nothing yet.
    pub fn open(path: &Path, input: &File, flags: &JobFlags) -> Result<Self> {
        require_apart(path, input)?;
        if flags.retry_failed && !path.metadata().is_ok_and(|own| own.len() > 0) {
            let problem = "has no rows to retry: name a job's --output, or drop --retry-failed";
            return Err(refuse(path, problem));
        }
        let mut journal = Self::lock(path, Readers::of(input)?)?;
        journal.retry_limits = flags.retry_failed.then(Rest::new);
        if !flags.overwrite
            && let Some(entry) = journal.read_entry()?
        {
            journal.resume_from(entry)?;
        }
        Ok(journal)
    }

    fn lock(path: &Path, readers: Readers) -> Result<Self> {
        let mut options = File::options();
        options.read(true).append(true).create(true).mode(readers.creation_mode());
        let output = options.open(path).map_err(|error| {
            refuse(path, format_args!("cannot be written ({error}): name another --output"))
        })?;
        if let Err(fs::TryLockError::WouldBlock) = output.try_lock() {
            return Err(refuse(
                path,
                "is being written by another run: wait for that run, or stop it",
            ));
        }
        Ok(Self::new(path, readers, output))
    }

    fn new(path: &Path, readers: Readers, output: File) -> Self {
        Self {
            path: path.into(),
            output,
            readers,
            entry: Entry::new(),
            hash: Sha256::new(),
            missing: Vec::new(),
            is_new: true,
            retry_limits: None,
        }
    }

    /// Makes [`begin`](Self::begin) discard what an earlier run wrote.
    pub fn restart(&mut self) {
        (self.entry, self.hash, self.is_new) = (Entry::new(), Sha256::new(), true);
    }

    /// `None` if no earlier run has written anything.
    fn read_entry(&self) -> Result<Option<Entry>> {
        let (path, is_empty) = (&journal_path(&self.path), self.output.metadata()?.len() == 0);
        match fs::read(path).map(|bytes| Entry::parse(&bytes)) {
            Ok(Some(entry)) => Ok((!is_empty).then_some(entry)),
            Ok(None) => Err(refuse(
                path,
                format_args!("is not a journal that this release can read: {REMEDY}"),
            )),
            Err(error) if error.kind() == ErrorKind::NotFound && is_empty => Ok(None),
            Err(error) if error.kind() == ErrorKind::NotFound => Err(refuse(
                &self.path,
                format_args!("exists, but has no journal {}: {REMEDY}", path.display()),
            )),
            Err(error) => Err(refuse(path, format_args!("cannot be read: {error}"))),
        }
    }

    /// Resumes from the `entry`, if the output matches it.
    fn resume_from(&mut self, mut entry: Entry) -> Result<()> {
        for progress in entry.replacement.take().into_iter().chain([entry.progress.clone()]) {
            (&self.output).rewind()?;
            let (mut hash, mut tail) = (Sha256::new(), Vec::new());
            let hashed = hash_all(&mut hash, (&self.output).take(progress.length))?;
            (&self.output).take(progress.pending.len() as u64 + 1).read_to_end(&mut tail)?;
            if hashed == progress.length
                && hex::encode(hash.clone().finalize()) == progress.sha256
                && let Some(missing) = progress.pending.as_bytes().strip_prefix(&tail[..])
            {
                (self.missing, self.is_new) = (missing.into(), false);
                self.hash = hash.chain_update(&progress.pending);
                self.entry = Entry { progress, ..entry };
                return Ok(());
            }
        }
        Err(refuse(&self.path, format_args!("has changed since it was written: {REMEDY}")))
    }

    /// Records a new job's `settings`, or refuses a resumed job's if they changed. Null equals absent.
    pub fn require(&mut self, settings: Rest) -> Result<()> {
        if self.is_new {
            self.entry.settings.extend(settings.into_iter().filter(|(_, value)| !value.is_null()));
            return Ok(());
        }
        let mut changed = Vec::new();
        for (key, value) in settings {
            match &mut self.retry_limits {
                Some(limits) if LIMITS.contains(&key.as_str()) => _ = limits.insert(key, value),
                _ if *self.entry.setting(&key) != value => changed.push(key),
                _ => {}
            }
        }
        if changed.is_empty() {
            return Ok(());
        }
        let retry = match changed.iter().all(|key| LIMITS.contains(&key.as_str())) {
            true => {
                "add --retry-failed to use the new value for the failed and the remaining rows, "
            }
            false => "",
        };
        Err(refuse(
            &self.path,
            format_args!(
                "was begun with other settings, so it cannot be resumed. Changed: {}. Restore what {} \
                 records, {retry}{REMEDY}",
                Vec::from_iter(changed.iter().map(|key| self.entry.describe(key))).join("; "),
                journal_path(&self.path).display()
            ),
        ))
    }

    pub fn tally(&self) -> &Tally {
        &self.entry.progress.tally
    }

    /// Completes a resumed output's pending rows, or starts a new output with the `opening` and its `tally`.
    pub fn begin(&mut self, opening: String, tally: Tally) -> io::Result<()> {
        self.readers.restrict(&self.output).map_err(|error| {
            io::Error::other(format!(
                "chmod cannot make the output as private as the input: {error}"
            ))
        })?;
        let draft = draft_path(&self.path)?;
        if self.is_new || !draft.exists() {
            // An abandoned retry's files hold the user's rows too, so remove them.
            [journal_path(&draft), draft].iter().for_each(|path| _ = fs::remove_file(path));
        }
        if !self.is_new {
            return self.output.write_all(&std::mem::take(&mut self.missing));
        }
        self.output.set_len(0)?;
        self.append(opening, tally)
    }

    /// Appends `rows`. The `tally` includes them.
    pub fn append(&mut self, rows: String, tally: Tally) -> io::Result<()> {
        // The journal must not vouch for bytes that a power cut could still lose.
        self.output.sync_data()?;
        let Progress { length, pending, .. } = &self.entry.progress;
        let (length, sha256) = (length + pending.len() as u64, self.sha256());
        self.entry.progress = Progress { tally, length, sha256, pending: rows };
        self.save()?;
        self.hash.update(&self.entry.progress.pending);
        self.output.write_all(self.entry.progress.pending.as_bytes())
    }

    fn sha256(&self) -> String {
        hex::encode(self.hash.clone().finalize())
    }

    pub fn save(&self) -> io::Result<()> {
        let next = self.path.with_added_extension("job.new");
        // The journal holds rows, so it is as private as the output. A leftover file may not be.
        let (readers, _) = (Readers::of(&self.output)?, fs::remove_file(&next));
        let mut file = File::options()
            .write(true)
            .create_new(true)
            .mode(readers.creation_mode())
            .open(&next)?;
        let mut write = || {
            readers.restrict(&file)?;
            file.write_all(&serde_json::to_vec_pretty(&self.entry)?)?;
            file.sync_data()?;
            fs::rename(&next, journal_path(&self.path))
        };
        write().inspect_err(|_| _ = fs::remove_file(&next))
    }

    /// Opens a retry's draft, resuming one for the same output and limits. Call [`begin`](Self::begin) first.
    pub fn draft(&self) -> Result<Self> {
        let mut draft = Self::lock(&draft_path(&self.path)?, Readers::of(&self.output)?)?;
        draft.entry.settings = self.retry_limits.clone().unwrap_or_default();
        draft.entry.settings.insert("retried_sha256".into(), self.sha256().into());
        if let Ok(Some(entry)) = draft.read_entry()
            && entry.settings == draft.entry.settings
        {
            // A damaged draft is simply written again.
            let _ = draft.resume_from(entry);
        }
        Ok(draft)
    }

    /// Puts a finished `draft` in the output's place.
    pub fn replace_with(&mut self, draft: Self) -> io::Result<()> {
        let target = self.path.canonicalize()?;
        // Each step must be on the disk before the next, whatever happens to the power.
        let sync_folder =
            |file: &Path| File::open(file.parent().unwrap_or(file)).and_then(|one| one.sync_all());
        self.output.sync_data()?;
        draft.output.sync_data()?;
        self.entry.replacement = Some(draft.entry.progress.clone());
        self.save()?;
        sync_folder(&journal_path(&self.path).canonicalize()?)?;
        fs::rename(&draft.path, &target)?;
        sync_folder(&target)?;
        (self.output, self.hash) = (draft.output, draft.hash);
        (self.entry.progress, self.entry.replacement) = (draft.entry.progress, None);
        self.save()?;
        fs::remove_file(journal_path(&draft.path))
    }
}

/// Hashes the rest of the `source`, and returns the number of bytes read.
pub fn hash_all(hash: &mut Sha256, mut source: impl Read) -> io::Result<u64> {
    let (mut piece, mut total) = (vec![0; 1 << 16], 0);
    while let count @ 1.. = source.read(&mut piece)? {
        hash.update(&piece[..count]);
        total += count as u64;
    }
    Ok(total)
}
