//! The broker's operations, each declared once.
//!
//! An operation is a value that carries its arguments. Its row in one of the tables here gives the
//! type of its reply, its checks, the right that it needs, and its route. From that row the broker
//! checks it, the server allows, serves and documents it, and a client sends it. All that is left
//! to write is a [`Perform`] for each engine that stores queues.
//!
//! Sending, receiving and settling are not operations. They run for every message, so they stay
//! typed methods that copy nothing.

mod access;
mod bundles;
mod catalog;
mod forms;
mod local;
pub mod openapi;
mod queues;
mod route;
mod table;
mod topics;

use async_trait::async_trait;

use crate::{Page, Result};
pub use access::{Access, Right, Scope};
pub use bundles::*;
pub use catalog::*;
pub use local::*;
pub use queues::*;
pub use route::{HttpInput, Input, JsonForm, Method, Route, RouteVisitor, Routed};
pub use topics::*;

pub trait Operation: Sized + Send + Sync + 'static {
    type Reply: Send;

    /// Refuses arguments that no engine would take.
    fn check(&self) -> Result<()>;
    fn access(&self) -> Access<'_>;
    /// Returns the part of `engine` that performs this operation.
    fn performer(engine: &dyn Operations) -> Result<&dyn Perform<Self>>;
}

/// An engine's side of one operation, whose arguments have passed [`Operation::check`].
#[async_trait]
pub trait Perform<O: Operation>: Send + Sync {
    async fn perform(&self, operation: O) -> Result<O::Reply>;
}

/// Every operation that a storage engine must implement. An engine that lacks one does not compile.
pub trait Operations:
    QueueOperations
    + BundleOperations
    + TopicOperations
    + ScheduleOperations
    + SchemaOperations
    + ImportOperations
{
    /// Returns the operations that have no route, which a client of a server cannot perform.
    fn local(&self) -> Result<&dyn LocalOperations>;
}

/// An operation that lists things in the order of their names. A user with access to only some
/// queues or topics is shown only the items that belong to those.
pub trait Listing: Operation<Reply = Page<Self::Item>> {
    type Item: Send;

    fn page(after: Option<&str>, limit: usize) -> Self;
    /// Returns an item's own name, and the name of the queue or topic that it belongs to.
    fn names(item: &Self::Item) -> (&str, &str);
}

/// Shows `visitor` every operation that has a route.
pub fn visit_routes(visitor: &mut impl RouteVisitor) {
    <dyn QueueOperations>::visit_routes(visitor);
    <dyn BundleOperations>::visit_routes(visitor);
    <dyn TopicOperations>::visit_routes(visitor);
    <dyn ScheduleOperations>::visit_routes(visitor);
    <dyn SchemaOperations>::visit_routes(visitor);
    <dyn ImportOperations>::visit_routes(visitor);
}
