//! Tests of the state machine on a virtual clock.

mod clocks;
mod keeping;
mod limits;
mod model;
mod pond;
mod replay;
mod schedules;
mod stored;
mod stories;
