//! What every engine runs on: its thread and handle, fair shares of time, and bounds on memory.

mod handle;
pub(crate) mod ledger;
mod load;
mod memory;
mod permits;
mod pool;
mod queue;
mod resources;
mod shares;
mod tenant;
mod turns;

pub use self::handle::EngineHandle;
pub(crate) use self::handle::{ModelFacts, stopped};
pub(crate) use self::load::Load;
pub use self::load::Occupancy;
pub use self::memory::{MemoryBudget, MemoryHold};
pub(crate) use self::permits::{Permit, Permits};
pub(crate) use self::pool::FairPool;
pub use self::resources::Resources;
pub(crate) use self::shares::FairShares;
pub use self::tenant::Tenant;
pub(crate) use self::turns::Seat;
pub use self::turns::{Turn, Turns};
