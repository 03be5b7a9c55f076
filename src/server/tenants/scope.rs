//! Whose limit it is: a user's, a tenant's or everybody's.

use serde_json::Value;
use sha2::{Digest, Sha256};
use vllm_inferencer::Tenant;

/// The hash of a body's `user`, which may be long or personal.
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
    /// The start of its keys in Redis.
    pub fn key(&self) -> String {
        match self {
            Self::User(tenant, User(hash)) => {
                format!("{{tenant:{}}}:user:{}", tenant.name(), hex::encode(hash))
            }
            Self::Tenant(tenant) => format!("{{tenant:{}}}", tenant.name()),
            Self::Global => "{global}".into(),
        }
    }

    /// For a message.
    pub fn subject(&self) -> &'static str {
        match self {
            Self::User(..) => "this user",
            Self::Tenant(_) => "this key",
            Self::Global => "the whole service",
        }
    }
}
