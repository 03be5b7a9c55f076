//! What a limit applies to: one user, one tenant or the whole service.

use serde_json::Value;
use sha2::{Digest, Sha256};
use vllm_inferencer::Tenant;

/// A body's `user`, hashed because the value may be long or personal.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct User([u8; 16]);

impl User {
    pub fn named(name: &Value) -> Option<Self> {
        let text = match name {
            Value::Null => return None,
            Value::String(text) => text.clone(),
            other => other.to_string(),
        };
        Sha256::digest(text).first_chunk().copied().map(Self)
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Scope {
    User(Tenant, User),
    Tenant(Tenant),
    Global,
}

impl Scope {
    /// The prefix of this scope's Redis keys.
    pub fn key(&self) -> String {
        match self {
            Self::User(tenant, User(hash)) => {
                format!("{{tenant:{}}}:user:{}", tenant.name(), hex::encode(hash))
            }
            Self::Tenant(tenant) => format!("{{tenant:{}}}", tenant.name()),
            Self::Global => "{global}".into(),
        }
    }

    /// How an error message names this scope.
    pub fn subject(&self) -> &'static str {
        match self {
            Self::User(..) => "this user",
            Self::Tenant(_) => "this key",
            Self::Global => "the whole service",
        }
    }
}
