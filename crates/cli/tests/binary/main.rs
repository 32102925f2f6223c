//! Tests of the real `millpond` binary, over real sockets.

mod access;
mod api;
mod catalog;
mod clocks;
mod commands;
// These tests use strace, and read what threads do from /proc.
#[cfg(target_os = "linux")]
mod disks;
mod frames;
mod harness;
mod jobs;
mod kills;
// These tests read a process's memory from /proc, and change its limits.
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
