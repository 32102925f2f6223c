//! The real binary, over real sockets.

mod api;
mod catalog;
mod commands;
mod harness;
mod kills;
mod postgres;
mod push;
mod starting;
mod tlq;
mod topics;
mod transfer;
mod work;
