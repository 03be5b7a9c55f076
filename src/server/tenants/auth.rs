//! Authentication: maps a request's API key to its tenant, and reloads the tenants file.

use std::path::{Path, PathBuf};
use std::sync::{Arc, PoisonError, RwLock};
use std::time::Duration;
use std::{fs, thread};

use axum::http::HeaderMap;
use axum::http::header::AUTHORIZATION;
use tokio::signal::unix::{SignalKind, signal};
use vllm_inferencer::{InferenceError, Result};

use super::file::{self, Account, Tenants};
use crate::api::error::ApiError;
use crate::server::error;
use crate::server::metrics::Metrics;
use crate::server::options::ServerOptions;

const LARGEST_FILE: u64 = 16 << 20;

/// How often the tenants file is read. Its content is compared, because Kubernetes changes a mounted
/// file by swapping a link.
const POLL: Duration = Duration::from_millis(500);

pub enum Auth {
    Open(Arc<Account>),
    Keyed(Arc<RwLock<Tenants>>),
}

impl Auth {
    pub fn new(options: &ServerOptions, metrics: &Arc<Metrics>) -> Result<Self> {
        let ServerOptions { api_key, tenants, no_auth, .. } = options;
        if *no_auth && (api_key.is_some() || tenants.is_some()) {
            let message = "--no-auth cannot be used with --api-key or --tenants: drop one, or unset \
                           its INFERENCER_ variable";
            return Err(InferenceError::invalid("no_auth", message));
        }
        if let Some(path) = tenants {
            return Self::following(path, Arc::clone(metrics));
        }
        metrics.start_tenant(file::DEFAULT);
        match api_key {
            Some(key) => Self::single("api_key", key),
            None => Ok(Self::Open(Account::unlimited())),
        }
    }

    /// The check for seeing per-tenant usage in `/metrics`. `None` if nobody may see it.
    pub fn for_metrics(options: &ServerOptions) -> Result<Option<Self>> {
        let keyed = options.metrics_key.as_ref().map(|key| Self::single("metrics_key", key));
        match (keyed.transpose()?, &options.tenants) {
            (keyed, Some(_)) => Ok(keyed),
            (_, None) => Ok(Some(Self::Open(Account::unlimited()))),
        }
    }

    /// Accepts only `key`. `option` names the key's flag in errors.
    fn single(option: &str, key: &str) -> Result<Self> {
        let key = key.trim();
        if key.is_empty() || !key.bytes().all(|byte| byte.is_ascii_graphic()) {
            let problem = if key.is_empty() { "is empty" } else { "must be ASCII without spaces" };
            let (flag, variable) = (option.replace('_', "-"), option.to_uppercase());
            let message = format!(
                "--{flag} (or INFERENCER_{variable}) {problem}: make one with openssl rand -hex 32"
            );
            return Err(InferenceError::invalid(option, message));
        }
        Ok(Self::Keyed(Arc::new(Tenants::single(key).into())))
    }

    fn following(path: &Path, metrics: Arc<Metrics>) -> Result<Self> {
        let refuse = |problem| {
            let message = format!("cannot use --tenants {}: {problem}", path.display());
            InferenceError::invalid("tenants", message)
        };
        let content = read(path).map_err(refuse)?;
        let tenants = Arc::new(RwLock::new(load(&content, &metrics).map_err(refuse)?));
        let (path, current) = (path.to_owned(), Arc::clone(&tenants));
        thread::Builder::new()
            .name("tenants".into())
            .spawn(move || follow(path, content, &current, &metrics))?;
        // Ignore SIGHUP. Operators send it to reload a file, and by default it kills the process.
        drop(signal(SignalKind::hangup())?);
        Ok(Self::Keyed(tenants))
    }

    pub fn identify(&self, headers: &HeaderMap) -> Result<Arc<Account>, ApiError> {
        let tenants = match self {
            Self::Open(everyone) => return Ok(Arc::clone(everyone)),
            Self::Keyed(tenants) => tenants.read().unwrap_or_else(PoisonError::into_inner),
        };
        let given =
            headers.get(AUTHORIZATION).and_then(|value| value.as_bytes().split_at_checked(7));
        match given {
            Some((scheme, key)) if scheme.eq_ignore_ascii_case(b"bearer ") => {
                tenants.find(key.trim_ascii()).ok_or_else(error::wrong_key)
            }
            _ => Err(error::no_key()),
        }
    }
}

fn load(content: &[u8], metrics: &Metrics) -> Result<Tenants, String> {
    Tenants::parse(content)
        .inspect(|tenants| tenants.names().for_each(|name| metrics.start_tenant(name)))
}

fn read(path: &Path) -> Result<Vec<u8>, String> {
    match fs::metadata(path).map_err(|error| error.to_string())? {
        file if !file.is_file() => Err("it is not a regular file".into()),
        file if file.len() > LARGEST_FILE => Err(format!("it is over {} MiB", LARGEST_FILE >> 20)),
        _ => fs::read(path).map_err(|error| error.to_string()),
    }
}

fn follow(path: PathBuf, content: Vec<u8>, tenants: &RwLock<Tenants>, metrics: &Metrics) {
    let (mut judged, mut last) = (Ok(content.clone()), Ok(content));
    loop {
        thread::sleep(POLL);
        let earlier = std::mem::replace(&mut last, read(&path));
        // Wait for two equal reads: a half-written file may parse and yet lack its limits.
        if last != earlier || last == judged {
            continue;
        }
        judged = earlier;
        let outcome = judged.as_deref().map_err(String::clone).and_then(|new| load(new, metrics));
        metrics.tenants_file_rejected.set(outcome.is_err().into());
        match outcome {
            Ok(new) => {
                *tenants.write().unwrap_or_else(PoisonError::into_inner) = new;
                tracing::info!("reloaded the tenants from {}", path.display());
            }
            Err(problem) => {
                tracing::error!("keeping the old tenants, as {} is bad: {problem}", path.display())
            }
        }
    }
}
