//! Bundles: named sets of jobs that other jobs can follow.
//!
//! Only a bundle's head, its members' names and their acks are records. All else here follows from
//! the jobs themselves, and is worked out again after a restart. So a job's end, however it comes,
//! is the durable note that its bundle has changed, and no crash can strand a follower.

pub mod adding;
pub mod following;
pub mod joining;
pub mod members;
pub mod reading;
pub mod records;
pub mod state;
pub mod transfer;
