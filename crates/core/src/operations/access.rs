//! What a user needs in order to make a call. The server enforces it.

use std::time::Duration;

/// A kind of call that a role allows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case")]
pub enum Right {
    /// Sending, publishing and replying.
    Send,
    /// Receiving and settling.
    Receive,
    Read,
    Purge,
    Manage,
}

pub struct Access<'a> {
    pub right: Right,
    pub scope: Scope<'a>,
    /// The queue that a schedule's runs or dead letters will go to, if the operation sets one.
    /// The user needs the right on that queue too.
    pub sends_to: Option<&'a str>,
    /// Whether the reply can be so large that only a few may be built at once.
    pub is_costly: bool,
    /// How long the call may wait for something to happen.
    pub wait: Duration,
}

/// Where the user needs the right.
pub enum Scope<'a> {
    /// On the queue or topic of this name.
    Name(&'a str),
    /// On the queue of this schedule, if the schedule exists.
    Schedule(&'a str),
    /// On all queues of this bundle.
    Bundle(&'a str),
    /// On every queue and topic.
    All,
}

impl Right {
    pub fn on(self, name: &str) -> Access<'_> {
        self.within(Scope::Name(name))
    }

    pub fn on_schedule(self, name: &str) -> Access<'_> {
        self.within(Scope::Schedule(name))
    }

    pub fn on_bundle(self, name: &str) -> Access<'_> {
        self.within(Scope::Bundle(name))
    }

    pub fn on_all(self) -> Access<'static> {
        self.within(Scope::All)
    }

    fn within(self, scope: Scope<'_>) -> Access<'_> {
        Access { right: self, scope, sends_to: None, is_costly: false, wait: Duration::ZERO }
    }
}

impl<'a> Access<'a> {
    pub fn sending_to(self, queue: Option<&'a str>) -> Self {
        Self { sends_to: queue, ..self }
    }

    pub fn waiting(self, wait: Duration) -> Self {
        Self { wait, ..self }
    }

    pub fn costly(self) -> Self {
        Self { is_costly: true, ..self }
    }
}
