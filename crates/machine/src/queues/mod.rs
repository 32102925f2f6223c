//! The rules of queues, with a file for each kind of call. They share `transition`, which changes a
//! message's state, and `endings`, which makes it done, canceled or dead, or purges it.

pub mod admin;
pub mod answers;
pub mod capped;
pub mod dead_letters;
pub mod dedupe_keys;
pub mod endings;
pub mod fates;
pub mod late;
pub mod memory;
pub mod moving;
pub mod rates;
pub mod reading;
pub mod receive;
pub mod recent;
pub mod redrive;
pub mod replacing;
pub mod rewind;
pub mod send;
pub mod settle;
pub mod story;
pub mod timers;
pub mod transition;
pub mod ttl;
pub mod turns;
