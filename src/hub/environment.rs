//! The `HF_` variables that Hugging Face's tools share. An empty one counts as unset.

use std::io::{self, ErrorKind};
use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

use reqwest::Url;

use crate::error::{InferenceError, Result};

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
const DEFAULT_STALL_LIMIT: Duration = Duration::from_secs(30);

pub(super) struct Environment {
    pub cache: PathBuf,
    pub endpoint: Url,
    pub offline: bool,
    /// The name of the variable that decided `offline`, for messages.
    pub offline_variable: &'static str,
    pub uses_xet: bool,
    pub token: Option<String>,
    /// How long a download may go without receiving anything.
    pub stall_limit: Duration,
}

impl Environment {
    pub fn read() -> Result<Self> {
        let stall_limit = variable("HF_HUB_DOWNLOAD_TIMEOUT", "seconds above 0", |value| {
            Duration::try_from_secs_f64(value.parse().ok()?).ok().filter(|limit| !limit.is_zero())
        })?;
        let endpoint = variable("HF_ENDPOINT", "an http or https URL", |value| {
            Url::parse(value).ok().filter(|url| matches!(url.scheme(), "http" | "https"))
        })?;
        let token_variable = first_set(["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]);
        let token = variable(token_variable, "a token with no spaces inside", |value| {
            let token = value.trim();
            token.bytes().all(|byte| byte.is_ascii_graphic()).then(|| token.to_owned())
        })?;
        let offline_variable = first_set(["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"]);

        let home = env::home_dir().unwrap_or_else(env::temp_dir);
        let path = |name: &str| {
            let path = PathBuf::from(env::var_os(name).filter(|value| !value.is_empty())?);
            Some(path.strip_prefix("~").map_or(path.clone(), |rest| home.join(rest)))
        };
        let root = path("HF_HOME").unwrap_or_else(|| {
            path("XDG_CACHE_HOME").unwrap_or(home.join(".cache")).join("huggingface")
        });
        let cache = path("HF_HUB_CACHE")
            .or_else(|| path("HUGGINGFACE_HUB_CACHE"))
            .unwrap_or(root.join("hub"));
        // The file where `hf auth login` keeps the token.
        let stored = |file: PathBuf| {
            Some(fs::read_to_string(file).ok()?.trim().to_owned()).filter(|token| !token.is_empty())
        };
        let token = token.filter(|token| !token.is_empty());
        let token = token.or_else(|| stored(path("HF_TOKEN_PATH").unwrap_or(root.join("token"))));

        Ok(Self {
            cache,
            endpoint: endpoint.unwrap_or(Url::parse(DEFAULT_ENDPOINT).expect("the URL is valid")),
            offline: is_on(offline_variable)?,
            offline_variable,
            uses_xet: !is_on("HF_HUB_DISABLE_XET")?,
            token: if is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN")? { None } else { token },
            stall_limit: stall_limit.unwrap_or(DEFAULT_STALL_LIMIT),
        })
    }

    pub fn cache_error(&self, error: io::Error) -> InferenceError {
        let remedy = match error.kind() {
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded => "free some disk space",
            _ => "make it a writable folder",
        };
        InferenceError::ModelLoadingError(format!(
            "cannot write to the cache at {} ({error}): {remedy}, or set HF_HOME to another place",
            self.cache.display()
        ))
    }
}

/// The first of a variable's current and older names that is set, or else the current one.
fn first_set(names: [&'static str; 2]) -> &'static str {
    let is_set = |name: &&str| env::var_os(name).is_some_and(|value| !value.is_empty());
    names.into_iter().find(is_set).unwrap_or(names[0])
}

fn is_on(name: &str) -> Result<bool> {
    let value = variable(name, "1 or 0", |value| match value.to_ascii_lowercase().as_str() {
        "1" | "on" | "yes" | "true" => Some(true),
        "0" | "off" | "no" | "false" => Some(false),
        _ => None,
    });
    Ok(value?.unwrap_or(false))
}

fn variable<T>(name: &str, expected: &str, parse: impl Fn(&str) -> Option<T>) -> Result<Option<T>> {
    let Some(value) = env::var_os(name).filter(|value| !value.is_empty()) else {
        return Ok(None);
    };
    value.to_str().and_then(parse).map(Some).ok_or_else(|| {
        InferenceError::invalid(name, format!("{name} must be {expected}: correct or unset it"))
    })
}
