//! Access control: users, logins, and the rules for what each user may do.
//!
//! ```text
//! connection ─▶ Peer ── log_in ──▶ Caller ── a rule for each call ──▶ Broker
//! ```
//!
//! A front end (the code for one protocol) gets a [`Caller`] instead of the broker. Each of its
//! methods checks the right that it needs, so a new route cannot forget to check.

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
pub use users::{AccessKey, Fallback, Role, User, UserConfig, Users};
