//! Files whose changes apply without a restart.

use std::path::{Path, PathBuf};
use std::sync::{Arc, PoisonError, RwLock};
use std::time::Duration;
use std::{fs, thread};

use prometheus::IntGauge;
use tokio::signal::unix::{SignalKind, signal};
use vllm_inferencer::{InferenceError, Result};

const LARGEST_FILE: u64 = 16 << 20;

/// How often the files are read. Their content is compared, because Kubernetes changes a mounted file by
/// swapping a link.
const POLL: Duration = Duration::from_millis(500);

/// A file, and the option that names it.
pub struct NamedFile {
    pub option: &'static str,
    pub path: PathBuf,
}

/// What is wrong with the file at this index.
#[derive(Clone, PartialEq)]
pub struct Problem(pub usize, pub String);

/// The latest value that the files gave.
pub struct Reloaded<T>(Arc<RwLock<Arc<T>>>);

impl<T: Send + Sync + 'static> Reloaded<T> {
    /// A value that has no files.
    pub fn fixed(value: T) -> Self {
        Self(Arc::new(RwLock::new(Arc::new(value))))
    }

    /// Calls `load` on the contents of the `files`, now and after each change. The log calls the value `noun`. While
    /// the files are bad, the last good value stays and the gauge `rejected` is 1.
    pub fn follow<const N: usize>(
        noun: &'static str,
        files: [NamedFile; N],
        rejected: IntGauge,
        load: impl Fn(&[Vec<u8>; N]) -> Result<T, Problem> + Send + 'static,
    ) -> Result<Self> {
        let judge =
            move |read: &Result<_, Problem>| read.as_ref().map_err(Problem::clone).and_then(&load);
        let (mut judged, mut last) = (read_all(&files), None);
        let first = judge(&judged).map_err(|Problem(index, problem)| {
            let NamedFile { option, path } = &files[index];
            let message =
                format!("cannot use --{} {}: {problem}", option.replace('_', "-"), path.display());
            InferenceError::invalid(option, message)
        })?;
        let this = Self::fixed(first);
        let current = Arc::clone(&this.0);
        thread::Builder::new().name(files[0].option.into()).spawn(move || {
            loop {
                thread::sleep(POLL);
                let earlier = last.replace(read_all(&files));
                // Wait for two equal reads: a half-written file may parse and yet lack its end.
                let Some(new) =
                    earlier.filter(|earlier| Some(earlier) == last.as_ref() && *earlier != judged)
                else {
                    continue;
                };
                judged = new;
                let outcome = judge(&judged);
                rejected.set(outcome.is_err().into());
                match outcome {
                    Ok(value) => {
                        *current.write().unwrap_or_else(PoisonError::into_inner) = Arc::new(value);
                        tracing::info!("reloaded the {noun} from {}", files[0].path.display());
                    }
                    Err(Problem(index, problem)) => {
                        let path = files[index].path.display();
                        tracing::error!("keeping the old {noun}, as {path} is bad: {problem}")
                    }
                }
            }
        })?;
        // Ignore SIGHUP. Operators send it to reload a file, and by default it kills the process.
        drop(signal(SignalKind::hangup())?);
        Ok(this)
    }

    pub fn get(&self) -> Arc<T> {
        Arc::clone(&self.0.read().unwrap_or_else(PoisonError::into_inner))
    }
}

fn read_all<const N: usize>(files: &[NamedFile; N]) -> Result<[Vec<u8>; N], Problem> {
    let mut contents = std::array::from_fn(|_| Vec::new());
    for (index, file) in files.iter().enumerate() {
        contents[index] = read(&file.path).map_err(|problem| Problem(index, problem))?;
    }
    Ok(contents)
}

fn read(path: &Path) -> Result<Vec<u8>, String> {
    match fs::metadata(path).map_err(|error| error.to_string())? {
        file if !file.is_file() => Err("it is not a regular file".into()),
        file if file.len() > LARGEST_FILE => Err(format!("it is over {} MiB", LARGEST_FILE >> 20)),
        _ => fs::read(path).map_err(|error| error.to_string()),
    }
}
