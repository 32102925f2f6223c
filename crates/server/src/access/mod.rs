//! Who may do what.
//!
//! ```text
//! connection ─▶ Peer ── log_in ──▶ Caller ── a rule for each call ──▶ Broker
//! ```
//!
//! A front end never has the broker, only a [`Caller`]. So all rules are in `caller`, and a new route
//! can reach nothing that has no rule there.

mod caller;
mod logins;
pub mod secrets;
mod users;

pub use caller::{Caller, Guarded};
pub use logins::{Credentials, Logins};
pub use users::{Fallback, Right, Role, User, UserConfig, Users};
