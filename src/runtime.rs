//! What every engine runs on: its thread and handle, fair shares of time, and bounds on memory.

pub(crate) mod ledger;
mod memory;
mod permits;
mod pool;
mod resources;
mod shares;
mod tenant;
mod turns;

pub use self::memory::{MemoryBudget, MemoryHold};
pub(crate) use self::permits::{Place, Places};
pub(crate) use self::pool::FairPool;
pub use self::resources::Resources;
pub use self::shares::FairShares;
pub use self::tenant::Tenant;
pub(crate) use self::turns::{Seat, Turns};
