//! Sharing between tenants: of time by what each has been served, and of room by what each holds.

mod places;
mod shares;
mod tenant;

pub(crate) use self::places::{Place, Places};
pub use self::shares::FairShares;
pub use self::tenant::Tenant;
