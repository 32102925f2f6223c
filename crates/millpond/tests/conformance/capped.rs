//! Leases that a front end looks up by id, and extends within caps, as ChronoQueue's API does.

use std::time::Duration;

use millpond::internals::*;
use millpond::*;
use millpond_core::extension::ExtensionKind::{self, Heartbeat, Renewal};
use millpond_core::extension::RequestedLength::{self, FromNow, More};
use millpond_core::extension::{CappedExtension, Extended};
use millpond_core::operations::{CountFinished, ExtendCapped, FindLease, PurgeDead, ShowSettings};

use crate::conformance;
use crate::fixture::*;

const RENEWAL: ExtensionKind = Renewal { most: Limit::Unlimited };

/// Returns an extension that lets the lease last up to four hours in all.
fn capped(kind: ExtensionKind, requested: RequestedLength) -> CappedExtension {
    CappedExtension { requested, longest: (4 * HOUR).into(), gap: Limit::Unlimited, kind }
}

/// Extends the job's lease, and returns how long it has left, to the nearest hour. Returns `None`
/// if a cap refuses the extension.
async fn extend(pond: &Fixture, job: &Delivery, extension: CappedExtension) -> Option<u64> {
    match pond.owner().call(ExtendCapped::new(Q, &job.receipt, extension)).await.unwrap() {
        Extended::By(left) => Some((left + HOUR / 2).as_secs() / 3600),
        Extended::AtCap => None,
        Extended::NotLeased(outcome) => panic!("{outcome}"),
    }
}

conformance! {
    async fn a_capped_extension_keeps_to_each_of_its_caps(pond) {
        pond.put("job").await;
        let job = pond.take_with(Receive::new().lease(HOUR)).await;
        let beat = capped(Heartbeat, More(HOUR));
        assert_eq!(extend(&pond, &job, beat).await, Some(2));
        assert_eq!(extend(&pond, &job, capped(Heartbeat, FromNow(HOUR))).await, Some(2));
        assert_eq!(extend(&pond, &job, CappedExtension { gap: HOUR.into(), ..beat }).await, Some(1));
        pond.restart().await;
        // The `gap` shortened the lease, but the time that had been granted still counts.
        assert_eq!(extend(&pond, &job, beat).await, Some(4));
        assert_eq!(extend(&pond, &job, beat).await, Some(4));
        assert_eq!(extend(&pond, &job, capped(RENEWAL, More(HOUR))).await, None);

        let twice = Renewal { most: 2.into() };
        assert_eq!(extend(&pond, &job, capped(twice, FromNow(HOUR))).await, Some(1));
        assert_eq!(extend(&pond, &job, capped(twice, FromNow(9 * HOUR))).await, Some(4));
        assert_eq!(extend(&pond, &job, capped(twice, FromNow(HOUR))).await, None);
        let leased = pond.message(Q, &job.id).await.unwrap();
        assert_eq!((leased.extensions, leased.lease), (2, (4 * HOUR).into()));

        pond.set(SettingsChange::new().timeout(2 * HOUR)).await;
        assert_eq!(extend(&pond, &job, beat).await, Some(2));
    }

    async fn one_message_is_purged_only_while_it_is_dead(pond) {
        pond.set(SettingsChange::new().keep_finished(HOUR)).await;
        let message = NewMessage::new("job").id("m");
        pond.put(message.clone()).await;
        assert_eq!(pond.owner().call(PurgeDead::new(Q, "m")).await, Ok(false));
        let job = pond.take().await;
        assert_eq!(pond.owner().call(PurgeDead::new(Q, "m")).await, Ok(false));
        pond.fail(&job, Nack::new().dead()).await;
        assert_eq!(pond.owner().call(PurgeDead::new(Q, "m")).await, Ok(true));
        pond.restart().await;
        assert!(!pond.send(Q, message).await.unwrap().duplicate);
    }

    async fn a_lease_that_is_looked_up_by_id_is_still_fenced(pond) {
        refused(pond.owner().call(ShowSettings::new(Q)).await, ErrorCode::NotFound, Q);
        pond.set(no_backoff().keep_finished(Limit::<Duration>::Unlimited)).await;
        assert_eq!(pond.owner().call(ShowSettings::new(Q)).await, Ok(pond.queue(Q).await.unwrap().settings));
        let id = pond.put("job").await;
        assert_eq!(pond.owner().call(FindLease::new(Q, &id)).await.unwrap().1, None);
        refused(pond.owner().call(FindLease::new(Q, "other")).await, ErrorCode::NotFound, "other");

        let first = pond.take_with(Receive::new().lease(HOUR)).await;
        let (message, stale) = pond.owner().call(FindLease::new(Q, &id)).await.unwrap();
        assert_eq!(message, first.message);
        let beat = capped(Heartbeat, More(HOUR));
        extend(&pond, &first, CappedExtension { gap: BRIEF.into(), ..beat }).await;
        assert_eq!(pond.take_with(Receive::new().lease(HOUR)).await.attempt, 2);
        let extended = pond.owner().call(ExtendCapped::new(Q, &stale.unwrap(), beat)).await;
        assert_eq!(extended, Ok(Extended::NotLeased(Outcome::LeaseLost)));

        let (_, receipt) = pond.owner().call(FindLease::new(Q, &id)).await.unwrap();
        assert_eq!(pond.ack(Q, receipt).await.unwrap(), [Outcome::Ok]);
        pond.cancel(Q, [pond.put("a").await, pond.put("b").await]).await.unwrap();
        assert_eq!(pond.owner().call(CountFinished::new(Q)).await, Ok([1, 2]));
    }
}
