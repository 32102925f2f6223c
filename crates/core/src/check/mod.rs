//! Checks of callers' arguments. They run before any engine sees a call.

mod requests;
mod values;

pub use requests::*;
pub use values::*;
