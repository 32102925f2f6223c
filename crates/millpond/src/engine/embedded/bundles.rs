//! The operations on bundles. Those that go through many members take the lock a step at a time.

use async_trait::async_trait;
use millpond_core::internal::*;
use millpond_core::operations::*;
use millpond_machine::{BundleWalk, UnreadMember};
use tokio::task::yield_now;

use super::Embedded;
use super::bodies::Bodies;
use crate::{Bundle, Member, Page, Result};

#[async_trait]
impl Perform<ShowBundle> for Embedded {
    async fn perform(&self, ShowBundle { ref name }: ShowBundle) -> Result<Bundle> {
        self.shared().call(|machine, _| machine.bundle(name)).await
    }
}

#[async_trait]
impl Perform<ListBundleQueues> for Embedded {
    async fn perform(&self, ListBundleQueues { name }: ListBundleQueues) -> Result<Vec<String>> {
        // This waits for no sync, since the call that it is a check for will.
        Ok(self.shared().begin(|state| state.machine.bundle_queues(&name))?.0)
    }
}

#[async_trait]
impl Perform<ListMembers> for Embedded {
    async fn perform(&self, ListMembers { ref name, page }: ListMembers) -> Result<Page<Member>> {
        let mut walk = BundleWalk::starting_at(page.position()?);
        let mut members = Vec::new();
        while !walk.is_done && !walk.is_full() && members.len() < page.limit() {
            let (bodies, found) = self.shared().locked(|state| {
                let found =
                    state.machine.members_step(name, &mut walk, page.limit() - members.len())?;
                Ok((Bodies::pin(state, found.iter().flat_map(UnreadMember::locations)), found))
            })?;
            let bodies = bodies.load().await?;
            for member in found {
                members.push(member.read(&bodies)?);
            }
            yield_now().await;
        }
        let next = (!walk.is_done).then(|| walk.from.to_string());
        self.shared().durably(|_| Ok(Page::new(members, next))).await
    }
}

#[async_trait]
impl Perform<CancelBundle> for Embedded {
    async fn perform(&self, CancelBundle { name }: CancelBundle) -> Result<u64> {
        self.cancel_bundle(&name, None).await
    }
}

#[async_trait]
impl Perform<CancelBundleIn> for Embedded {
    async fn perform(&self, CancelBundleIn { name, queues }: CancelBundleIn) -> Result<u64> {
        self.cancel_bundle(&name, Some(&queues)).await
    }
}

impl Embedded {
    async fn cancel_bundle(&self, name: &str, only_in: Option<&[String]>) -> Result<u64> {
        let mut walk = BundleWalk::default();
        let mut count = 0;
        while !walk.is_done {
            count += self.shared().locked(|state| {
                state.run(|machine, cx| machine.cancel_bundle_step(cx, name, only_in, &mut walk))
            })?;
            yield_now().await;
        }
        self.shared().durably(|_| Ok(count)).await
    }
}
