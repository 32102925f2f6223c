//! The real binary, over real sockets.

mod access;
mod api;
mod catalog;
mod clocks;
mod commands;
// It uses strace, and reads what threads do from /proc.
#[cfg(target_os = "linux")]
mod disks;
mod frames;
mod harness;
mod kills;
// It reads a process's memory from /proc, and changes its limits.
#[cfg(target_os = "linux")]
mod limits;
mod manual;
mod old_data;
mod operating;
mod outcomes;
mod postgres;
mod push;
mod starting;
mod tlq;
mod topics;
mod transfer;
mod work;
