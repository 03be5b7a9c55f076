//! The server's flags.

use std::path::PathBuf;
use std::time::Duration;

use axum::http::{HeaderValue, Uri};
use clap::builder::{BoolishValueParser, NonEmptyStringValueParser};

use crate::api::flags::seconds;

#[derive(clap::Args)]
pub struct ServerOptions {
    /// The address to listen on. Beyond loopback, the server needs --api-key, --tenants or --no-auth
    #[arg(long, env = "INFERENCER_HOST", default_value = "127.0.0.1")]
    pub(super) host: String,

    /// The port to listen on; 0 picks a free one
    #[arg(long, env = "INFERENCER_PORT", default_value_t = 3000)]
    pub(super) port: u16,

    /// Serve HTTPS with this PEM file: the server's certificate, then any intermediates. A renewed file applies without a restart
    #[arg(long, env = "INFERENCER_TLS_CERT", value_name = "FILE", requires = "tls_key")]
    pub(super) tls_cert: Option<PathBuf>,

    /// The PEM file with the certificate's private key
    #[arg(long, env = "INFERENCER_TLS_KEY", value_name = "FILE", requires = "tls_cert")]
    pub(super) tls_key: Option<PathBuf>,

    /// The first Model's name in requests and answers [default: its id or folder]
    #[arg(long, env = "INFERENCER_SERVED_MODEL_NAME", value_name = "NAME")]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    pub(super) served_model_name: Option<String>,

    /// Origins that browsers may call from, such as https://example.com, or * for any
    #[arg(long, env = "INFERENCER_CORS_ORIGIN", value_name = "ORIGIN", value_delimiter = ',')]
    #[arg(value_parser = origin)]
    pub(super) cors_origin: Vec<HeaderValue>,

    /// How long accepted requests get to finish after SIGTERM or Ctrl-C
    #[arg(long, env = "INFERENCER_DRAIN_TIMEOUT", value_name = "SECONDS", default_value = "60")]
    #[arg(value_parser = seconds)]
    pub(super) drain_timeout: Duration,

    /// How long a client may take to send its headers or its body, or leave a response unread
    #[arg(long, env = "INFERENCER_CLIENT_TIMEOUT", value_name = "SECONDS", default_value = "30")]
    #[arg(value_parser = seconds)]
    pub(super) client_timeout: Duration,

    /// MiB that the server may hold for clients: connections, bodies, waiting Prompts and unread answers
    #[arg(long, env = "INFERENCER_CLIENT_MEMORY_MB", value_name = "N", default_value_t = 256)]
    #[arg(value_parser = clap::value_parser!(u32).range(8..=1 << 20))]
    pub(super) client_memory_mb: u32,

    /// The key that clients must send as "Authorization: Bearer KEY" or "x-api-key: KEY"
    #[arg(long, env = "INFERENCER_API_KEY", value_name = "KEY", hide_env_values = true)]
    #[arg(allow_hyphen_values = true)]
    pub(super) api_key: Option<String>,

    /// A TOML file of tenants, with their hashed keys and limits. Changes apply without a restart
    #[arg(long, env = "INFERENCER_TENANTS", value_name = "FILE", conflicts_with = "api_key")]
    pub(super) tenants: Option<PathBuf>,

    /// Serve without a key beyond loopback too, to anyone who can reach the address
    #[arg(long, env = "INFERENCER_NO_AUTH", value_parser = BoolishValueParser::new())]
    pub(super) no_auth: bool,

    /// The key that unlocks per-tenant usage in /metrics. Without the key, /metrics shows totals
    #[arg(long, env = "INFERENCER_METRICS_KEY", value_name = "KEY", hide_env_values = true)]
    #[arg(allow_hyphen_values = true)]
    pub(super) metrics_key: Option<String>,

    /// Redis or Valkey, through which replicas share quotas, the response cache and stored responses
    #[arg(long, env = "INFERENCER_REDIS_URL", value_name = "URL", hide_env_values = true)]
    pub(super) redis_url: Option<String>,

    /// Cache greedy and seeded answers for this long [default: no response cache]
    #[arg(long, env = "INFERENCER_RESPONSE_CACHE_TTL", value_name = "SECONDS")]
    #[arg(value_parser = seconds)]
    pub(super) response_cache_ttl: Option<Duration>,

    /// MiB for the response cache
    #[arg(long, env = "INFERENCER_RESPONSE_CACHE_MB", value_name = "N", default_value_t = 64)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=1 << 20))]
    pub(super) response_cache_mb: u32,

    /// How long /v1/responses keeps a response for later requests
    #[arg(
        long,
        env = "INFERENCER_RESPONSE_STORE_TTL",
        value_name = "SECONDS",
        default_value = "86400"
    )]
    #[arg(value_parser = seconds)]
    pub(super) response_store_ttl: Duration,

    /// MiB for stored responses; 0 keeps none
    #[arg(long, env = "INFERENCER_RESPONSE_STORE_MB", value_name = "N", default_value_t = 128)]
    #[arg(value_parser = clap::value_parser!(u32).range(0..=1 << 20))]
    pub(super) response_store_mb: u32,
}

impl ServerOptions {
    pub(super) fn scheme(&self) -> &'static str {
        if self.tls_cert.is_some() { "https" } else { "http" }
    }
}

/// Reads a `--cors-origin` value into the form that browsers send.
fn origin(text: &str) -> Result<HeaderValue, &'static str> {
    let origin = text.trim().trim_end_matches('/').to_ascii_lowercase();
    let bare = |uri: Uri| Some(format!("{}://{}", uri.scheme()?, uri.authority()?));
    let valid = origin == "*" || origin.parse().ok().and_then(bare).as_ref() == Some(&origin);
    let header = HeaderValue::from_str(&origin).ok().filter(|_| valid);
    header.ok_or("expected * or an origin without a path, such as https://example.com")
}
