//! The rules that every engine keeps, written once against `Broker`.
//!
//! Time is real here, so a test waits for events with long polls, and never asserts that something
//! has not happened yet unless it is an hour away. A test can set the broker's clock wrong, but not
//! stop it, so exact times are tested in `millpond-core`.

mod batching;
mod bundles;
mod capped;
mod catalog;
mod clocks;
mod creating;
mod dead_letters;
mod dedupe_keys;
mod errors;
mod exchanges;
mod fixture;
mod groups;
mod ids;
mod keeping;
mod keys;
mod late;
mod leases;
mod limits;
mod moving;
mod operating;
mod queue_times;
mod replacing;
mod replies;
mod sending;
mod stories;
mod topics;
mod transfer;
mod waiting;
mod workers;

/// Defines each test once for each engine.
#[macro_export]
macro_rules! conformance {
    ($(async fn $name:ident($pond:ident) $body:block)*) => {$(
        #[allow(unused_mut, reason = "only tests that restart need it")]
        async fn $name(mut $pond: $crate::fixture::Fixture) $body

        mod $name {
            $crate::conformance!(@on $name: embedded Embedded, memory Memory, postgres Postgres, remote Remote);
        }
    )*};
    (@on $name:ident: $($test:ident $engine:ident),*) => {$(
        #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
        async fn $test() {
            use $crate::fixture::{Engine, Fixture};
            super::$name(Fixture::new(Engine::$engine).await).await
        }
    )*};
}
