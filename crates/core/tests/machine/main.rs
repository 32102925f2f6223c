//! The state machine on a virtual clock.

mod pond;
mod replay;
mod stories;
