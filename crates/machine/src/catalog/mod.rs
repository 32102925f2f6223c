//! Schedules and schemas.

pub mod schedules;
pub mod schemas;
