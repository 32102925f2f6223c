//! The operations on queues and their messages.

use std::sync::Arc;

use async_trait::async_trait;
use millpond_core::internal::*;
use millpond_core::operations::*;

use super::{Embedded, inspect, sweeps};
use crate::engine::{import, shared_rules};
use crate::{ErrorCount, Message, Page, Queue, Redrive, Result};

impl Embedded {
    async fn set_paused(&self, queue: &str, paused: bool) -> Result<Queue> {
        self.shared().call(|machine, cx| machine.set_paused(cx, queue, paused)).await
    }
}

#[async_trait]
impl Perform<CancelMessages> for Embedded {
    async fn perform(&self, CancelMessages { ref queue, ids }: CancelMessages) -> Result<u64> {
        self.shared().call(|machine, cx| machine.cancel(cx, queue, &ids)).await
    }
}

#[async_trait]
impl Perform<RedriveMessages> for Embedded {
    async fn perform(&self, RedriveMessages { ref queue, which }: RedriveMessages) -> Result<u64> {
        if let Redrive::Ids(ids) = &which {
            return self.shared().call(|machine, cx| machine.redrive_ids(cx, queue, ids)).await;
        }
        sweeps::redrive(self.shared(), queue, &which).await
    }
}

#[async_trait]
impl Perform<PurgeMessages> for Embedded {
    async fn perform(&self, PurgeMessages { ref queue, which }: PurgeMessages) -> Result<u64> {
        sweeps::purge(self.shared(), queue, &which).await
    }
}

#[async_trait]
impl Perform<PauseQueue> for Embedded {
    async fn perform(&self, PauseQueue { ref queue }: PauseQueue) -> Result<Queue> {
        self.set_paused(queue, true).await
    }
}

#[async_trait]
impl Perform<ResumeQueue> for Embedded {
    async fn perform(&self, ResumeQueue { ref queue }: ResumeQueue) -> Result<Queue> {
        self.set_paused(queue, false).await
    }
}

#[async_trait]
impl Perform<ConfigureQueue> for Embedded {
    async fn perform(&self, ConfigureQueue { ref queue, change }: ConfigureQueue) -> Result<Queue> {
        let queue = self.shared().call(|machine, cx| machine.configure(cx, queue, &change)).await?;
        sweeps::apply_ttl(self.shared(), queue, &change).await
    }
}

#[async_trait]
impl Perform<DeleteQueue> for Embedded {
    async fn perform(&self, DeleteQueue { ref queue }: DeleteQueue) -> Result<Queue> {
        let deleted = self.shared().durably(|state| {
            state.waiters.retain(|_, waiters| Arc::strong_count(waiters) > 1);
            state.run(|machine, cx| machine.delete_queue(cx, queue))
        });
        deleted.await
    }
}

#[async_trait]
impl Perform<ShowQueue> for Embedded {
    async fn perform(&self, ShowQueue { ref queue }: ShowQueue) -> Result<Queue> {
        self.shared().call(|machine, cx| machine.queue(cx, queue)).await
    }
}

#[async_trait]
impl Perform<ListQueues> for Embedded {
    async fn perform(&self, ListQueues { page: query }: ListQueues) -> Result<Page<Queue>> {
        self.shared()
            .call(|machine, _| Ok(machine.queues(query.after.as_deref(), query.limit())))
            .await
    }
}

#[async_trait]
impl Perform<ShowMessage> for Embedded {
    async fn perform(
        &self,
        ShowMessage { ref queue, ref id, query }: ShowMessage,
    ) -> Result<Message> {
        if !query.wait().is_zero() {
            inspect::wait_for_end(self.shared(), queue, id, query.wait()).await?;
        }
        inspect::read(self.shared(), |machine, cx| machine.message(cx, queue, id)).await
    }
}

#[async_trait]
impl Perform<RetryMessage> for Embedded {
    async fn perform(&self, RetryMessage { ref queue, ref id }: RetryMessage) -> Result<Message> {
        let retried = inspect::read(self.shared(), |machine, cx| {
            machine.retry(cx, queue, id)?;
            machine.follow_up(cx);
            machine.message(cx, queue, id)
        });
        retried.await
    }
}

#[async_trait]
impl Perform<ListMessages> for Embedded {
    async fn perform(
        &self,
        ListMessages { ref queue, filter }: ListMessages,
    ) -> Result<Page<Message>> {
        if filter.parts().id.is_some() {
            return shared_rules::list_by_id(self, queue, filter).await;
        }
        sweeps::messages(self.shared(), queue, &filter).await
    }
}

#[async_trait]
impl Perform<ListErrors> for Embedded {
    async fn perform(&self, ListErrors { ref queue }: ListErrors) -> Result<Vec<ErrorCount>> {
        sweeps::errors(self.shared(), queue).await
    }
}

#[async_trait]
impl Perform<Import> for Embedded {
    async fn perform(&self, Import { lines }: Import) -> Result<u64> {
        import::import(self, lines).await
    }
}
