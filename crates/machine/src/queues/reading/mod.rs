//! The calls that show queues and messages.

pub mod inspect;
pub mod listing;
pub mod story;
pub mod unread;
pub mod vitals;
pub mod why;
