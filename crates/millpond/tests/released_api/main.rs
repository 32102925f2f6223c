//! Checks that all that the docs of `millpond` and `millpond-log` showed in a release still works.
//!
//! Each module uses every documented item of one release, with the types that it had then. Nothing
//! runs: the check is that this compiles. An error here means that a change would break a program
//! that was written for that release, so mend the library and leave the module as it is.
//!
//! For each new release, add a module with `scripts/keep-released-api`.

#![allow(dead_code, reason = "the functions are compiled and never called")]
#![allow(deprecated, reason = "a deprecated item must go on working")]
#![allow(irrefutable_let_patterns, reason = "structs and variants are read in the same way")]
#![allow(drop_bounds, reason = "the docs show which types implement `Drop`")]
#![allow(clippy::all, reason = "the modules are generated")]

#[rustfmt::skip]
mod v0_1;

fn main() {}
