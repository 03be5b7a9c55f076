//! Whom a request is for.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

/// A customer, team or program that shares an engine with others. Tenants with the same name are equal.
#[derive(Clone, Debug)]
pub struct Tenant {
    name: Arc<str>,
    weight: u16,
}

impl Tenant {
    /// When the engine is busy, each tenant gets a share in proportion to its `weight`, which is at least 1.
    pub fn new(name: &str, weight: u16) -> Self {
        Self { name: name.into(), weight: weight.max(1) }
    }

    /// The tenant's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The `amount` divided by the tenant's weight, in fixed point.
    pub(crate) fn weighted(&self, amount: usize) -> u128 {
        ((amount as u128) << 16) / u128::from(self.weight)
    }
}

/// The tenant of requests that name none. Its name is empty, and its weight is 1.
impl Default for Tenant {
    fn default() -> Self {
        Self::new("", 1)
    }
}

impl PartialEq for Tenant {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Eq for Tenant {}

impl Hash for Tenant {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}
