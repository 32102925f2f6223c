//! What millpond's own server, command line and tests need beyond the public API. All of it can
//! change in any release.

pub use millpond_core::internal::*;

#[cfg(feature = "postgres")]
pub use crate::broker::open::open_with_retries;
pub use crate::broker::{BrokerInternals, Export};
#[cfg(feature = "embedded")]
pub use crate::engine::embedded::{QuickSyncs, check as directory};
pub use crate::engine::{Confirmation, IfLocked, NOTICE, Unconfirmed, checking};
#[cfg(feature = "simulation")]
pub use crate::engine::{simulation, stage::Clock};
pub use crate::inbox::Inbox;
pub use crate::options::OptionsInternals;
pub use crate::worker::{JobErrorInternals, JobInternals, WorkerInternals};

/// Connection strings, migrations, and the check of a deployment.
#[cfg(feature = "postgres")]
pub mod database {
    pub use crate::engine::postgres::migrate::migrate;
    pub use crate::engine::postgres::script::{VERSION, script};
    pub use crate::engine::postgres::{Target, check as deployment, names_a_database};
}

/// Certificates, which the server reads as clients do.
#[cfg(any(feature = "postgres", feature = "remote"))]
pub mod tls {
    pub use crate::tls::{certificates, provider, unreadable};
}
