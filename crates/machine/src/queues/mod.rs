//! The rules of queues, with a file for each kind of call. `transition` has the moves of a
//! message's life, which they all share, and `endings` the last of those.

pub mod admin;
pub mod answers;
pub mod capped;
pub mod endings;
pub mod late;
pub mod memory;
pub mod rates;
pub mod reading;
pub mod receive;
pub mod redrive;
pub mod rewind;
pub mod send;
pub mod settle;
pub mod timers;
pub mod transition;
pub mod turns;
