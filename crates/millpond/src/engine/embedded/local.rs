//! The embedded engine's side of the calls that only a server's own front ends make.

use std::borrow::Cow;
use std::time::Instant;

use async_trait::async_trait;
use millpond_core::Amendment;
use millpond_core::extension::Extended;
use millpond_core::moving::Moved;
use millpond_core::operations::*;
use millpond_core::vitals::{QueueVitals, StorageVitals};

use super::bodies::Bodies;
use super::{Embedded, sweeps};
use crate::{Message, Page, Result, Settings};

#[async_trait]
impl Perform<ShowSettings> for Embedded {
    async fn perform(&self, ShowSettings { ref queue }: ShowSettings) -> Result<Settings> {
        Ok(self.perform(ShowQueue::new(queue)).await?.settings)
    }
}

#[async_trait]
impl Perform<CreateQueue> for Embedded {
    async fn perform(&self, CreateQueue { ref queue, change }: CreateQueue) -> Result<bool> {
        let created =
            self.shared().call(|machine, cx| machine.configure_if(cx, queue, None, &change));
        Ok(created.await?.is_some())
    }
}

#[async_trait]
impl Perform<AmendQueue> for Embedded {
    async fn perform(&self, AmendQueue { ref queue, amendment }: AmendQueue) -> Result<bool> {
        let Amendment { seen, change } = &amendment;
        let changed =
            self.shared().call(|machine, cx| machine.configure_if(cx, queue, Some(seen), change));
        let Some(queue) = changed.await? else { return Ok(false) };
        sweeps::apply_ttl(self.shared(), queue, change).await.map(|_| true)
    }
}

#[async_trait]
impl Perform<CountFinished> for Embedded {
    async fn perform(&self, CountFinished { ref queue }: CountFinished) -> Result<[u64; 2]> {
        self.shared().call(|machine, cx| machine.count_finished(cx, queue)).await
    }
}

#[async_trait]
impl Perform<ListVitals> for Embedded {
    /// Reads the vitals without waiting for a sync, so that a disk that hangs does not hide the
    /// queues.
    async fn perform(&self, ListVitals { after }: ListVitals) -> Result<Page<QueueVitals>> {
        tokio::task::yield_now().await;
        let page =
            self.shared().locked(|state| Ok(state.machine.vitals(self.now(), after.as_deref())))?;
        Ok(self.0.future_backlogs.lock().correct(page, Instant::now()))
    }
}

#[async_trait]
impl Perform<ShowStorage> for Embedded {
    async fn perform(&self, _: ShowStorage) -> Result<StorageVitals> {
        let (journal, logs) = self.shared().locked(|state| {
            Ok((state.journal.store().clone(), Vec::from_iter(state.topic_logs.values().cloned())))
        })?;
        let used = journal.used_bytes() + logs.iter().map(|log| log.used_bytes()).sum::<usize>();
        Ok(StorageVitals {
            used_bytes: used as u64,
            free_bytes: journal.available_bytes(),
            syncs: Some(self.shared().committer.sync_times()),
        })
    }
}

#[async_trait]
impl Perform<ShowDatabaseId> for Embedded {
    async fn perform(&self, _: ShowDatabaseId) -> Result<Option<String>> {
        Ok(None)
    }
}

#[async_trait]
impl Perform<PurgeDead> for Embedded {
    async fn perform(&self, PurgeDead { ref queue, ref id }: PurgeDead) -> Result<bool> {
        let ids = [id.into()];
        Ok(self.shared().call(|machine, cx| machine.purge_dead(cx, queue, &ids)).await? > 0)
    }
}

#[async_trait]
impl Perform<MoveDead> for Embedded {
    async fn perform(&self, MoveDead { ref queue, ref id, to }: MoveDead) -> Result<Moved> {
        let sent = self.commit_by(Cow::Owned(to.into_commit()), |machine, cx, commit| {
            machine.move_dead(cx, queue, id, commit)
        });
        Ok(match sent.await?.confirmed().await?.first() {
            None => Moved::NotDead,
            Some(sent) if sent.duplicate => Moved::IdTaken,
            Some(_) => Moved::Done,
        })
    }
}

#[async_trait]
impl Perform<FindLease> for Embedded {
    async fn perform(
        &self,
        FindLease { ref queue, ref id }: FindLease,
    ) -> Result<(Message, Option<String>)> {
        let found = self.shared().durably(|state| {
            let (message, receipt) =
                state.run(|machine, cx| machine.message_and_receipt(cx, queue, id))?;
            Ok((Bodies::pin(state, message.locations()), message, receipt))
        });
        let (bodies, message, receipt) = found.await?;
        Ok((message.read(&bodies.load().await?)?, receipt))
    }
}

#[async_trait]
impl Perform<ExtendCapped> for Embedded {
    async fn perform(
        &self,
        ExtendCapped { ref queue, ref receipt, extension }: ExtendCapped,
    ) -> Result<Extended> {
        self.shared().call(|machine, cx| machine.extend_capped(cx, queue, receipt, extension)).await
    }
}
