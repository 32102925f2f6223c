//! The calls that only millpond itself makes. A broker on a server's URL refuses most.

use millpond_core::check;
use millpond_core::extension::{CappedExtension, Extended};
use millpond_core::vitals::{QueueVitals, StorageVitals};

use super::Broker;
use crate::{Message, Page, Result, Settings};

impl Broker {
    /// A queue's settings, without the cost of counting its messages if that can be avoided.
    #[doc(hidden)]
    pub async fn settings(&self, queue: &str) -> Result<Settings> {
        check::queue(queue)?;
        match self.engine.local() {
            Ok(engine) => engine.settings(queue).await,
            Err(_) => Ok(self.engine.queue(queue).await?.settings),
        }
    }

    /// How many done and how many canceled messages a queue keeps.
    #[doc(hidden)]
    pub async fn count_finished(&self, queue: &str) -> Result<[u64; 2]> {
        check::queue(queue)?;
        self.engine.local()?.count_finished(queue).await
    }

    /// Some queues' vitals, in the order of their names.
    #[doc(hidden)]
    pub async fn vitals(&self, after: Option<&str>) -> Result<Page<QueueVitals>> {
        let mut page = self.engine.local()?.vitals(after).await?;
        page.items.iter_mut().for_each(|queue| self.future_backlogs.correct_age(queue));
        Ok(page)
    }

    #[doc(hidden)]
    pub async fn storage_vitals(&self) -> Result<StorageVitals> {
        self.engine.local()?.storage_vitals().await
    }

    /// Removes one message, if it is dead at that moment.
    #[doc(hidden)]
    pub async fn purge_dead(&self, queue: &str, id: &str) -> Result<bool> {
        check::queue(queue)?;
        check::name("id", id)?;
        self.engine.local()?.purge_dead(queue, id).await
    }

    /// A message, and the receipt of its lease if it has one. So a protocol that names a lease in its
    /// own way can check that, and still settle behind the fence.
    #[doc(hidden)]
    pub async fn message_and_receipt(
        &self,
        queue: &str,
        id: &str,
    ) -> Result<(Message, Option<String>)> {
        check::queue(queue)?;
        check::name("id", id)?;
        self.engine.local()?.message_and_receipt(queue, id).await
    }

    /// Extends a lease within caps.
    #[doc(hidden)]
    pub async fn extend_capped(
        &self,
        queue: &str,
        receipt: &str,
        extension: CappedExtension,
    ) -> Result<Extended> {
        check::queue(queue)?;
        self.engine.local()?.extend_capped(queue, receipt, extension).await
    }
}
