//! ChronoQueue's calls that lease a message, extend its lease and acknowledge it.
//!
//! ChronoQueue's clients name a lease by message id and attempt id, but millpond needs a receipt.
//! So a call looks the lease up, checks that the ids match its holder, and then uses its receipt.
//! If the lease ends in between, the receipt is stale and the call fails.

use std::time::Duration;

use millpond::{Claims, Nack, Outcome, Receive};
use millpond_core::Settlement;
use millpond_core::cause::{LAPSED, TIMED_OUT};
use millpond_core::extension::{CappedExtension, Extended};
use millpond_core::operations::{ExtendCapped, FindLease};
use tonic::Code;

use crate::holder::Holder;
use crate::messages::{show, state_of};
use crate::policy::Policy;
use crate::proto::*;
use crate::queues::QueueConfig;
use crate::refusal::{Answer, Lookup, Refusal, variant};
use crate::{Service, payload, time};

/// The lease that a call names. With `worker` and `attempt` empty, it names the message's current
/// lease, whoever owns it.
#[derive(Clone, Copy)]
struct Claim<'a> {
    queue: &'a str,
    id: &'a str,
    worker: &'a str,
    attempt: &'a str,
}

impl Claim<'_> {
    fn expired(self) -> Refusal {
        Refusal::new(
            Code::DeadlineExceeded,
            format!("attempt mismatch: the lease of message {:?} has expired", self.id),
        )
    }

    /// Returns the error for a lease that ended between its lookup and the call on it.
    fn lost(self, outcome: Outcome) -> Refusal {
        if outcome == Outcome::Gone {
            Refusal::not_found("message", self.id)
        } else {
            self.expired()
        }
    }
}

fn policy_of(message: &millpond::Message, queue: &QueueConfig) -> Policy {
    let own = payload::own_fields(&message.headers).unwrap_or_default();
    Policy::of(Holder::of(message.worker.as_deref()).lease, &own, &queue.metadata, &queue.settings)
}

impl Service {
    pub(super) async fn get_next_message(
        &self,
        request: GetNextMessageRequest,
    ) -> Answer<GetNextMessageResponse> {
        let queue = self.queue_config(&request.queue_name).await?;
        queue.check_key(&request.exclusivity_key)?;
        let lease = time::length("lease_duration", request.lease_duration)?;
        let holder = Holder::new(request.worker_id(), request.attempt_id(), lease)?;
        let mut receive = Receive::new().worker(holder.to_string());
        if let Some(lease) = lease {
            receive = receive.lease(lease);
        }
        let Some(mut job) = self.caller.receive(&queue.name, receive).await?.pop() else {
            return Ok(GetNextMessageResponse::default());
        };
        // If the heartbeat timeout is shorter than the lease, shorten the lease to it. The timeout
        // is not stored as the message's own lease, since that would also bind workers on other
        // protocols, which send no heartbeats.
        let policy = policy_of(&job, &queue);
        if let Some(gap) = policy.heartbeat_timeout.filter(|gap| job.lease > (*gap).into()) {
            // A failure here only leaves the lease longer, so the message is delivered anyway.
            if let Ok(Extended::By(_)) =
                self.caller.call(ExtendCapped::new(&queue.name, &job.receipt, policy.start())).await
            {
                job.message.lease_expires_at = job.leased_at.map(|began| began + gap);
            }
        }
        Ok(GetNextMessageResponse {
            message: Some(show(job.message, &queue)),
            worker_id: Some(holder.worker),
            attempt_id: Some(holder.attempt),
        })
    }

    pub(super) async fn acknowledge_message(
        &self,
        request: AcknowledgeMessageRequest,
    ) -> Answer<AcknowledgeMessageResponse> {
        let queue = &request.queue_name;
        let id = &request.message_id;
        let claim = Claim { queue, id, worker: request.worker_id(), attempt: request.attempt_id() };
        let how = match variant("state", request.state)? {
            State::Completed => Settlement::ACK,
            State::Errored => Settlement::Nack(Nack::new().delay(Duration::ZERO)),
            other => {
                let message =
                    format!("`state` is {}; use COMPLETED or ERRORED", other.as_str_name());
                return Err(Refusal::invalid(message));
            }
        };
        if claim.worker.is_empty() && claim.attempt.is_empty() {
            let by_id = self.caller.settle(queue, Claims::Ids(vec![id.clone()]), how).await?;
            if by_id != [Outcome::Ok] {
                return Err(self.find_lease(claim).await.err().unwrap_or_else(|| claim.expired()));
            }
        } else {
            let (_, receipt) = self.find_lease(claim).await?;
            let outcomes = self.caller.settle(queue, [receipt].into(), how).await?;
            if let Some(outcome) = outcomes.into_iter().find(|outcome| *outcome != Outcome::Ok) {
                return Err(claim.lost(outcome));
            }
        }
        Ok(AcknowledgeMessageResponse { success: true })
    }

    pub(super) async fn send_message_heart_beat(
        &self,
        request: SendMessageHeartBeatRequest,
    ) -> Answer<SendMessageHeartBeatResponse> {
        let queue = &request.queue_name;
        let id = &request.message_id;
        let claim = Claim { queue, id, worker: request.worker_id(), attempt: request.attempt_id() };
        let remaining_time = Some(self.extend(claim, Policy::heartbeat).await?);
        Ok(SendMessageHeartBeatResponse { remaining_time, state: State::Running.into() })
    }

    pub(super) async fn renew_message_lease(
        &self,
        request: RenewMessageLeaseRequest,
    ) -> Answer<RenewMessageLeaseResponse> {
        let claim =
            Claim { queue: &request.queue_name, id: &request.message_id, worker: "", attempt: "" };
        let asked = time::length("lease_duration", request.lease_duration)?;
        let remaining_time = Some(self.extend(claim, |policy, _| policy.renewal(asked)).await?);
        Ok(RenewMessageLeaseResponse { remaining_time, state: State::Running.into() })
    }

    /// Extends a lease, and returns the time that it has left. `how` makes the extension from the
    /// attempt's policy and age.
    async fn extend(
        &self,
        claim: Claim<'_>,
        how: impl FnOnce(Policy, Duration) -> CappedExtension,
    ) -> Answer<prost_types::Duration> {
        let queue = self.queue_config(claim.queue).await?;
        let (message, receipt) = self.find_lease(claim).await?;
        let age = message.leased_at.map(|began| time::now().since(began));
        let extension = how(policy_of(&message, &queue), age.unwrap_or_default());
        match self.caller.call(ExtendCapped::new(claim.queue, &receipt, extension)).await? {
            Extended::By(left) => Ok(time::duration(left)),
            Extended::NotLeased(outcome) => Err(claim.lost(outcome)),
            Extended::AtCap => Err(Refusal::wrong_state(format!(
                "the lease of message {:?} has had all that `max_renewals` or `max_extension` allows",
                claim.id
            ))),
        }
    }

    /// Returns the message and its receipt, or an error unless `claim` names its current lease.
    async fn find_lease(&self, claim: Claim<'_>) -> Answer<(millpond::Message, String)> {
        let Some((message, receipt)) =
            self.caller.call(FindLease::new(claim.queue, claim.id)).await.if_any()?
        else {
            self.queue_config(claim.queue).await?;
            return Err(Refusal::not_found("message", claim.id));
        };
        let has_lapsed = message.state != millpond::State::Done
            && message.state != millpond::State::Canceled
            && matches!(message.last_error.as_deref(), Some(LAPSED | TIMED_OUT));
        let fault = match receipt {
            Some(receipt)
                if Holder::of(message.worker.as_deref()).is(claim.worker, claim.attempt) =>
            {
                return Ok((message, receipt));
            }
            Some(_) => "is RUNNING in another attempt".into(),
            None if has_lapsed => return Err(claim.expired()),
            None => format!("is {}, not RUNNING", state_of(message.state).as_str_name()),
        };
        Err(Refusal::wrong_state(format!("attempt mismatch: message {:?} {fault}", claim.id)))
    }
}
