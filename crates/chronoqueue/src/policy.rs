//! ChronoQueue's lease policies, and the lease extensions that they allow.

use std::time::Duration;

use millpond::{Limit, Settings};
use millpond_core::extension::{CappedExtension, ExtensionKind, RequestedLength};

use crate::proto::{LeasePolicy, Metadata, QueueMetadata};
use crate::refusal::{Answer, not_negative};
use crate::time::{length, length_or_zero};

/// A lease policy. A field that a message's policy leaves unset comes from its queue's policy. A
/// limit that both leave unset does not apply.
#[derive(Clone, Copy, Default)]
pub struct Policy {
    pub base: Option<Duration>,
    max_extension: Option<Duration>,
    pub heartbeat_timeout: Option<Duration>,
    step: Option<Duration>,
    max_renewals: Option<u32>,
}

impl Policy {
    /// Reads and checks a policy. `lease_duration` is the older name for `base_lease`, and applies
    /// if that is unset.
    pub fn read(
        policy: Option<LeasePolicy>,
        lease_duration: Option<prost_types::Duration>,
    ) -> Answer<Self> {
        let policy = policy.unwrap_or_default();
        let max_renewals = not_negative("max_renewals", policy.max_renewals)?;
        Ok(Self {
            base: length("base_lease", policy.base_lease)?
                .or(length("lease_duration", lease_duration)?),
            max_extension: length_or_zero("max_extension", policy.max_extension)?,
            heartbeat_timeout: length("heartbeat_timeout", policy.heartbeat_timeout)?,
            step: length("extend_step", policy.extend_step)?,
            max_renewals: (max_renewals > 0).then_some(max_renewals),
        })
    }

    /// Returns the policy of an attempt. Each field comes from the first source that sets it: the
    /// lease that `GetNextMessage` asked for, the message's policy, or the queue's.
    pub fn of(
        asked: Option<Duration>,
        message: &Metadata,
        queue: &QueueMetadata,
        settings: &Settings,
    ) -> Self {
        let own = Self::read(message.lease_policy, message.lease_duration).unwrap_or_default();
        let inherited = Self::read(queue.lease_policy, None).unwrap_or_default();
        Self {
            base: asked.or(own.base).or(settings.lease.finite()),
            max_extension: own.max_extension.or(inherited.max_extension),
            heartbeat_timeout: own.heartbeat_timeout.or(inherited.heartbeat_timeout),
            step: own.step.or(inherited.step),
            max_renewals: own.max_renewals.or(inherited.max_renewals),
        }
    }

    /// Returns the extension to apply when an attempt begins. It adds no time, and only makes the
    /// lease end if no heartbeat comes within `heartbeat_timeout`.
    pub fn start(self) -> CappedExtension {
        self.extension(RequestedLength::More(Duration::ZERO), ExtensionKind::Heartbeat)
    }

    /// Returns the extension for a heartbeat, `elapsed` into the attempt. Each heartbeat adds the
    /// policy's `extend_step`, so frequent ones could build up a lease that outlives its worker by
    /// hours. So if `max_extension` is unset, the added time is capped at `elapsed` plus one step.
    pub fn heartbeat(self, elapsed: Duration) -> CappedExtension {
        let max_extension = self.max_extension.or(self.step.map(|step| step + elapsed));
        Self { max_extension, ..self }.extension(self.default_request(), ExtensionKind::Heartbeat)
    }

    pub fn renewal(self, asked: Option<Duration>) -> CappedExtension {
        let kind = ExtensionKind::Renewal { most: limit(self.max_renewals) };
        self.extension(asked.map_or(self.default_request(), RequestedLength::FromNow), kind)
    }

    /// Returns the extension to ask for by default: one more step, or else the base lease from now.
    fn default_request(self) -> RequestedLength {
        match (self.step, self.base) {
            (None, Some(base)) => RequestedLength::FromNow(base),
            (step, _) => RequestedLength::More(step.unwrap_or_default()),
        }
    }

    fn extension(self, requested: RequestedLength, kind: ExtensionKind) -> CappedExtension {
        let longest =
            self.base.zip(self.max_extension).map(|(base, more)| base.saturating_add(more));
        CappedExtension {
            requested,
            longest: limit(longest),
            gap: limit(self.heartbeat_timeout),
            kind,
        }
    }
}

fn limit<T>(bound: Option<T>) -> Limit<T> {
    bound.map_or(Limit::Unlimited, Limit::Finite)
}
