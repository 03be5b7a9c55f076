//! Servers with a tenants file.

use std::fs;
use std::path::PathBuf;

use serde_json::Value;
use sha2::{Digest, Sha256};
use tempfile::TempDir;

use super::binary;
use super::server::{METRICS_KEY, Reply, Server};

/// No test lives to see this budget renew.
pub const FOR_YEARS: &str = "budget_seconds = 4_000_000_000";

/// A tenants file in which the key of `name` is `name-key`.
pub struct Tenants(TempDir);

impl Tenants {
    pub fn new(tenants: &[(&str, &str)]) -> Self {
        let file = Self(tempfile::tempdir().unwrap());
        file.write(tenants);
        file
    }

    pub fn path(&self) -> PathBuf {
        self.0.path().join("tenants.toml")
    }

    pub fn write(&self, tenants: &[(&str, &str)]) {
        let entry = |(name, limits): &(&str, &str)| {
            let hash = hex::encode(Sha256::digest(format!("{name}-key")));
            format!("[tenants.{name}]\nkey_sha256 = \"{hash}\"\n{limits}\n")
        };
        fs::write(self.path(), tenants.iter().map(entry).collect::<String>()).unwrap();
    }

    pub fn serve(&self, model: &str, args: &[&str]) -> Server {
        let mut command = binary(&["--model", model, "--metrics-key", METRICS_KEY, "--tenants"]);
        Server::spawn(command.arg(self.path()).args(args)).ready()
    }
}

pub fn post_as(server: &Server, name: &str, path: &str, body: &Value) -> Reply {
    let key = format!("Bearer {name}-key");
    server.send("POST", path, &[("authorization", &key)], body.to_string().as_bytes())
}
