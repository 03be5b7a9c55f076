//! Weighted fair queuing with a virtual counter for each tenant.

use std::collections::HashMap;

use super::tenant::Tenant;

/// How much each [`Tenant`] has been served of something, for its weight. Serve the one that has had the least.
///
/// Nobody is further behind than a credit. So a newcomer goes first, and no time of idleness buys more than that.
#[derive(Debug)]
#[doc(alias = "VTC")]
pub struct FairShares {
    /// Only those above the floor.
    served: HashMap<Tenant, u128>,
    floor: u128,
    credit: u128,
}

impl FairShares {
    /// The `credit` is that of a tenant of weight 1.
    pub fn new(credit: usize) -> Self {
        Self { served: HashMap::new(), floor: 0, credit: Tenant::default().weighted(credit) }
    }

    /// Shares of a Model's passes. The credit is a few passes' Tokens.
    pub(crate) fn of_tokens() -> Self {
        Self::new(256)
    }

    /// A number that is only for comparing with another tenant's.
    pub fn served(&self, tenant: &Tenant) -> u128 {
        self.served.get(tenant).copied().unwrap_or(self.floor)
    }

    /// Notes that the `tenant` has been served this `amount` more.
    pub fn charge(&mut self, tenant: &Tenant, amount: usize) {
        let served = self.served(tenant) + tenant.weighted(amount);
        self.served.insert(tenant.clone(), served);
        if served > self.floor + self.credit {
            self.floor = served - self.credit;
            self.served.retain(|_, served| *served > self.floor);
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
