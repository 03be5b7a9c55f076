//! Sharing between tenants: of time by what each has been served, and of room by what each holds.

mod memory;
mod places;
mod pool;
mod shares;
mod tenant;

pub use self::memory::{MemoryBudget, MemoryHold};
pub(crate) use self::places::{Place, Places};
pub(crate) use self::pool::FairPool;
pub use self::shares::FairShares;
pub use self::tenant::Tenant;
