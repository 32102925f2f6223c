//! Keeps the broker from the front ends, so that none can get around the rules of access.

use millpond::Broker;

/// A wrapper that hides the broker from the protocols, so that they have to go through a
/// [`Caller`](super::Caller). The tasks that fetch for subscriptions have an unwrapped broker,
/// since access is checked when a subscription opens.
pub struct Guarded(pub(super) Broker);

impl From<Broker> for Guarded {
    fn from(broker: Broker) -> Self {
        Self(broker)
    }
}
