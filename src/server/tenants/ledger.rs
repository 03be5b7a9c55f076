//! The claims that this replica has granted.

use std::collections::HashMap;

use super::claim::Claim;
use super::scope::Scope;

#[derive(Default)]
struct Count {
    period: Option<(u64, u64)>,
    used: u64,
}

/// Usage by scope and kind of limit: `true` for a Token budget, `false` for a concurrency limit.
#[derive(Default)]
pub struct Ledger(HashMap<(Scope, bool), Count>);

impl Ledger {
    fn count(&mut self, claim: &Claim) -> &mut Count {
        self.0.entry((claim.scope.clone(), claim.period.is_some())).or_default()
    }

    pub fn take(&mut self, claim: &Claim) -> bool {
        let count = self.count(claim);
        if count.period != claim.period {
            *count = Count { period: claim.period, used: 0 };
        }
        let fits = count.used + claim.amount <= claim.limit;
        count.used += if fits { claim.amount } else { 0 };
        fits
    }

    pub fn give_back(&mut self, claim: &Claim, amount: u64) {
        let count = self.count(claim);
        if count.period == claim.period {
            count.used = count.used.saturating_sub(amount);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_period_renews_and_takes_no_refund_from_the_one_before() {
        let claim = |end, amount| Claim {
            scope: Scope::Global,
            period: Some((60, end)),
            limit: 10,
            amount,
        };
        let mut ledger = Ledger::default();
        assert!(ledger.take(&claim(60, 8)) && !ledger.take(&claim(60, 3)));
        ledger.give_back(&claim(60, 8), 1);
        assert!(ledger.take(&claim(60, 3)) && ledger.take(&claim(120, 10)));
        ledger.give_back(&claim(60, 3), 3);
        assert!(!ledger.take(&claim(120, 1)));
        assert!(ledger.take(&Claim { scope: Scope::Tenant(Default::default()), ..claim(120, 10) }));
    }
}
