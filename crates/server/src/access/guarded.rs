//! Keeps the broker from the front ends, so that none can get around the rules of access.

use millpond::Broker;

/// The front ends' broker, which only a [`Caller`](super::Caller) can get at. Feeds have their own,
/// for subscriptions that a caller has opened.
pub struct Guarded(pub(super) Broker);

impl From<Broker> for Guarded {
    fn from(broker: Broker) -> Self {
        Self(broker)
    }
}
