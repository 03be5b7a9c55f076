//! Whom a request is for.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

/// One of those who share an Engine. Tenants of one name are the same.
#[derive(Clone, Debug)]
pub struct Tenant {
    name: Arc<str>,
    weight: u16,
}

impl Tenant {
    /// While several want more than there is, each gets a share in proportion to its `weight`, which is at least 1.
    pub fn new(name: &str, weight: u16) -> Self {
        Self { name: name.into(), weight: weight.max(1) }
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// An `amount` of its own, in a measure that can be compared with another's.
    pub(crate) fn weighted(&self, amount: usize) -> u128 {
        ((amount as u128) << 16) / u128::from(self.weight)
    }
}

/// The one that requests are for unless they name another. It has no name, and a weight of 1.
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
