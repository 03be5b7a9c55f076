//! Authentication: maps a request's API key to its tenant, and reloads the tenants file.

use std::path::Path;
use std::sync::Arc;

use axum::http::HeaderMap;
use axum::http::header::AUTHORIZATION;
use vllm_inferencer::{InferenceError, Result};

use super::file::{self, Account, Tenants};
use crate::api::error::ApiError;
use crate::server::error;
use crate::server::metrics::Metrics;
use crate::server::options::ServerOptions;
use crate::server::reload::{NamedFile, Problem, Reloaded};

pub enum Auth {
    Open(Arc<Account>),
    Keyed(Reloaded<Tenants>),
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
        Ok(Self::Keyed(Reloaded::fixed(Tenants::single(key))))
    }

    fn following(path: &Path, metrics: Arc<Metrics>) -> Result<Self> {
        let (file, rejected) = (
            NamedFile { option: "tenants", path: path.into() },
            metrics.tenants_file_rejected.clone(),
        );
        let load = move |[content]: &[Vec<u8>; 1]| {
            let tenants = Tenants::parse(content).map_err(|problem| Problem(0, problem))?;
            tenants.names().for_each(|name| metrics.start_tenant(name));
            Ok(tenants)
        };
        Reloaded::follow("tenants", [file], rejected, load).map(Self::Keyed)
    }

    /// The account of the bearer token, or else of `x-api-key`. A client may send a placeholder in the other header.
    pub fn identify(&self, headers: &HeaderMap) -> Result<Arc<Account>, ApiError> {
        let tenants = match self {
            Self::Open(everyone) => return Ok(Arc::clone(everyone)),
            Self::Keyed(tenants) => tenants.get(),
        };
        let bearer = (headers.get(AUTHORIZATION))
            .and_then(|value| value.as_bytes().split_at_checked(7))
            .and_then(|(scheme, key)| scheme.eq_ignore_ascii_case(b"bearer ").then_some(key));
        match [bearer, headers.get("x-api-key").map(|value| value.as_bytes())] {
            [None, None] => Err(error::no_key()),
            keys => (keys.into_iter().flatten())
                .find_map(|key| tenants.find(key.trim_ascii()))
                .ok_or_else(error::wrong_key),
        }
    }
}
