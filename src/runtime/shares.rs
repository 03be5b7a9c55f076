//! Weighted fair queuing with a virtual counter for each tenant.

use std::collections::HashMap;

use super::tenant::Tenant;

/// How much service each [`Tenant`] has had, divided by its weight. The tenant with the least goes next.
///
/// A floor follows the busy tenants at the distance of a credit, and no counter is below the floor. So a
/// newcomer goes first, and idle time never buys more than the credit.
#[derive(Debug)]
#[doc(alias = "VTC")]
pub(crate) struct FairShares {
    /// Only the counters above the floor.
    served: HashMap<Tenant, u128>,
    floor: u128,
    credit: u128,
}

impl FairShares {
    /// The `credit` is for a tenant of weight 1.
    pub fn new(credit: usize) -> Self {
        Self { served: HashMap::new(), floor: 0, credit: Tenant::default().weighted(credit) }
    }

    /// Shares of a Model's passes. The credit is a few passes' Tokens.
    pub fn of_tokens() -> Self {
        Self::new(256)
    }

    /// The tenant's counter, which means something only beside another tenant's.
    pub fn served(&self, tenant: &Tenant) -> u128 {
        self.served.get(tenant).copied().unwrap_or(self.floor)
    }

    /// Adds to the tenant's counter and raises the floor.
    pub fn charge(&mut self, tenant: &Tenant, amount: usize) {
        self.add(tenant, amount);
        self.raise_floor_to(tenant);
    }

    pub(super) fn add(&mut self, tenant: &Tenant, amount: usize) {
        self.served.insert(tenant.clone(), self.served(tenant) + tenant.weighted(amount));
    }

    /// Brings every counter to within the credit of this tenant's.
    pub(super) fn raise_floor_to(&mut self, tenant: &Tenant) {
        let floor = self.served(tenant).saturating_sub(self.credit);
        if floor > self.floor {
            self.floor = floor;
            self.served.retain(|_, served| *served > floor);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn turns_follow_the_weights_and_idleness_buys_only_the_credit() {
        let (mut shares, tenants) =
            (FairShares::new(10), [Tenant::new("a", 1), Tenant::new("b", 4)]);
        shares.charge(&tenants[0], 1_000_000);
        let mut turns = [0; 2];
        for _ in 0..40 + 500 {
            let next = usize::from(shares.served(&tenants[1]) < shares.served(&tenants[0]));
            shares.charge(&tenants[next], 1);
            turns[next] += 1;
        }
        assert_eq!(turns, [100, 40 + 400]);
    }
}
