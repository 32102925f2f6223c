//! The rules of topics and their groups. The messages themselves are in logs that the engine keeps.

pub mod dead_letters;
pub mod finished;
pub mod group;
pub mod group_state;
pub mod registry;
