//! The fair queue: which waiting item gets the next free slot.

use std::collections::{HashMap, VecDeque};
use std::time::Duration;

use super::shares::FairShares;
use super::tenant::Tenant;

/// A credit that lets a newcomer's short work go before a busy tenant's.
pub(super) const USUAL_CREDIT: Duration = Duration::from_millis(100);

/// Whom an item counts against.
pub(super) struct Ticket {
    /// Is charged for the item's time.
    pub tenant: Tenant,
    /// A party starts an item only while it holds fewer slots than are idle, so it never holds them all.
    pub party: Option<Tenant>,
}

/// Start-time fair queuing: a free slot goes to the oldest item of the tenant that has used the least time.
pub(super) struct FairQueue<T> {
    waiting: VecDeque<(Ticket, T)>,
    slots_by_party: HashMap<Tenant, usize>,
    idle_slots: usize,
    /// In microseconds.
    shares: FairShares,
}

impl<T> FairQueue<T> {
    /// A tenant that was idle starts `credit` ahead of the tenant that last got a slot.
    pub fn new(slots: usize, credit: Duration) -> Self {
        Self {
            waiting: VecDeque::new(),
            slots_by_party: HashMap::new(),
            idle_slots: slots,
            shares: FairShares::new(credit.as_micros() as usize),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.waiting.is_empty()
    }

    pub fn push(&mut self, ticket: Ticket, item: T) {
        self.waiting.push_back((ticket, item));
    }

    pub fn retain(&mut self, is_wanted: impl Fn(&T) -> bool) {
        self.waiting.retain(|(_, item)| is_wanted(item));
    }

    /// The next item that may start. The item holds a slot until [`finish`](Self::finish).
    pub fn start_next(&mut self) -> Option<(Ticket, T)> {
        let held = |ticket: &Ticket| self.slots_by_party.get(ticket.party.as_ref()?).copied();
        let tickets = self.waiting.iter().map(|(ticket, _)| ticket).enumerate();
        let (next, _) = tickets
            .filter(|(_, ticket)| held(ticket).unwrap_or(0) < self.idle_slots)
            .min_by_key(|(_, ticket)| self.shares.served(&ticket.tenant))?;
        let (ticket, item) = self.waiting.remove(next)?;
        if let Some(party) = &ticket.party {
            *self.slots_by_party.entry(party.clone()).or_default() += 1;
        }
        self.idle_slots -= 1;
        self.shares.raise_floor_to(&ticket.tenant);
        Some((ticket, item))
    }

    pub fn finish(&mut self, ticket: &Ticket, took: Duration) {
        if let Some(party) = &ticket.party {
            self.slots_by_party.entry(party.clone()).and_modify(|slots| *slots -= 1);
        }
        self.idle_slots += 1;
        self.shares.add(&ticket.tenant, 1 + took.as_micros() as usize);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Who gets `count` slots in a row, if each tenant always has an item of so many milliseconds waiting.
    fn order(queue: &mut FairQueue<u64>, tenants: &[(&str, u64)], count: usize) -> String {
        for &(name, millis) in tenants {
            queue.push(Ticket { tenant: Tenant::new(name, 1), party: None }, millis);
        }
        let run = |_| {
            let (ticket, millis) = queue.start_next().unwrap();
            assert!(queue.start_next().is_none());
            queue.finish(&ticket, Duration::from_millis(millis));
            let name = ticket.tenant.name().to_owned();
            queue.push(ticket, millis);
            name
        };
        (0..count).map(run).collect()
    }

    #[test]
    fn tenants_get_equal_time_however_long_their_items_take() {
        let queue = &mut FairQueue::new(1, Duration::ZERO);
        assert_eq!(order(queue, &[("L", 3000), ("s", 1000)], 9), "LsssLsssL");
    }

    #[test]
    fn idle_time_buys_only_the_credit() {
        let queue = &mut FairQueue::new(1, Duration::from_millis(25));
        assert_eq!(order(queue, &[("a", 10)], 100), "a".repeat(100));
        assert_eq!(order(queue, &[("b", 10)], 8), "bbbbabab");
    }
}
