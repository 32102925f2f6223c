//! The embedded engine's side of the calls that only a server's own front ends make.

use async_trait::async_trait;
use millpond_core::extension::{CappedExtension, Extended};
use millpond_core::vitals::{QueueVitals, StorageVitals};

use super::Embedded;
use super::bodies::Bodies;
use crate::engine::{Engine, LocalEngine};
use crate::{Message, Page, Result, Settings};

#[async_trait]
impl LocalEngine for Embedded {
    async fn settings(&self, queue: &str) -> Result<Settings> {
        Ok(self.queue(queue).await?.settings)
    }

    async fn count_finished(&self, queue: &str) -> Result<[u64; 2]> {
        self.shared().call(|machine, cx| machine.count_finished(cx, queue)).await
    }

    /// Reads the vitals without waiting for a sync, so that a disk that hangs does not hide the
    /// queues.
    async fn vitals(&self, after: Option<&str>) -> Result<Page<QueueVitals>> {
        tokio::task::yield_now().await;
        self.shared().locked(|state| Ok(state.machine.vitals(self.now(), after)))
    }

    async fn storage_vitals(&self) -> Result<StorageVitals> {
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

    async fn purge_dead(&self, queue: &str, id: &str) -> Result<bool> {
        let ids = [id.into()];
        Ok(self.shared().call(|machine, cx| machine.purge_dead(cx, queue, &ids)).await? > 0)
    }

    async fn message_and_receipt(
        &self,
        queue: &str,
        id: &str,
    ) -> Result<(Message, Option<String>)> {
        let found = self.shared().durably(|state| {
            let (message, receipt) =
                state.run(|machine, cx| machine.message_and_receipt(cx, queue, id))?;
            Ok((Bodies::pin(state, [&message]), message, receipt))
        });
        let (bodies, message, receipt) = found.await?;
        Ok((bodies.load().await?.read(&message)?, receipt))
    }

    async fn extend_capped(
        &self,
        queue: &str,
        receipt: &str,
        extension: CappedExtension,
    ) -> Result<Extended> {
        self.shared().call(|machine, cx| machine.extend_capped(cx, queue, receipt, extension)).await
    }
}
