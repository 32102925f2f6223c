//! Access control: users, logins, and the rules for what each user may do.
//!
//! ```text
//! connection ─▶ Peer ── log_in ──▶ Caller ── a rule for each call ──▶ Broker
//! ```
//!
//! A front end never has the broker, only a [`Caller`]. So all access is enforced in `caller`, and
//! a new route can make only operations, which name their right, and the calls that are there.

mod caller;
mod guarded;
mod logins;
mod password;
pub mod secrets;
mod users;

pub use caller::Caller;
pub use guarded::Guarded;
pub use logins::{Credentials, Logins};
pub use millpond_core::operations::Right;
pub use users::{Fallback, Role, User, UserConfig, Users};
