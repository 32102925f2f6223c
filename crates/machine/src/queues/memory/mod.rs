//! What memory holds of queues and their messages, and the tables and indexes that hold it.

pub mod entry;
pub mod errors;
pub mod finished;
pub mod ids;
pub mod index;
pub mod keys;
pub mod names;
pub mod places;
pub mod queue;
pub mod slab;
pub mod sorting;
pub mod stories;
