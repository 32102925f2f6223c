//! The calls that only a server's own front ends make.

use async_trait::async_trait;
use millpond_core::extension::{CappedExtension, Extended};

use super::Embedded;
use super::bodies::Bodies;
use crate::engine::{Engine, LocalEngine};
use crate::{Message, Result, Settings};

#[async_trait]
impl LocalEngine for Embedded {
    async fn settings(&self, queue: &str) -> Result<Settings> {
        Ok(self.queue(queue).await?.settings)
    }

    async fn count_finished(&self, queue: &str) -> Result<[u64; 2]> {
        self.shared().call(|machine, cx| machine.count_finished(cx, queue)).await
    }

    async fn purge_dead(&self, queue: &str, id: &str) -> Result<bool> {
        let ids = [id.into()];
        Ok(self.shared().call(|machine, cx| machine.purge_dead(cx, queue, &ids)).await? > 0)
    }

    async fn holding(&self, queue: &str, id: &str) -> Result<(Message, Option<String>)> {
        let found = self.shared().durably(|state| {
            let (message, receipt) = state.run(|machine, cx| machine.holding(cx, queue, id))?;
            Ok((Bodies::pin(state, [&message]), message, receipt))
        });
        let (bodies, message, receipt) = found.await?;
        Ok((bodies.read(message)?, receipt))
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
