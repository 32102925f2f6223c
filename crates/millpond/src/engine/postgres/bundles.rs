//! The operations on bundles.

use async_trait::async_trait;
use millpond_core::State;
use millpond_core::internal::*;
use millpond_core::operations::*;

use super::Postgres;
use super::allowance::LOCK_TIMEOUT;
use super::columns::{json, stored};
use super::statement::value;
use crate::{Bundle, Member, Page, Result};

#[async_trait]
impl Perform<ShowBundle> for Postgres {
    async fn perform(&self, ShowBundle { ref name }: ShowBundle) -> Result<Bundle> {
        stored(value(&self.run_long("select millpond._call_bundle($1)", &[name]).await?)?)
    }
}

#[async_trait]
impl Perform<ListBundleQueues> for Postgres {
    async fn perform(&self, ListBundleQueues { name }: ListBundleQueues) -> Result<Vec<String>> {
        value(&self.run("select millpond._call_bundle_queues($1)", &[&name]).await?)
    }
}

#[async_trait]
impl Perform<ListMembers> for Postgres {
    async fn perform(&self, ListMembers { ref name, page }: ListMembers) -> Result<Page<Member>> {
        let (first, most) = (page.position()? as i64, page.limit() as i64);
        let sql = "select * from millpond._call_members($1, $2, $3)";
        let mut rows = self.run_long(sql, &[name, &first, &most]).await?;
        let more = rows.pop_if(|last| last.get::<_, Option<&str>>(2).is_none());
        let members = rows.iter().map(|row| {
            let (state, result) = (State::from_stored(row.get(3)), json(row.get(4))?);
            Ok(MemberFields { queue: row.get(1), id: row.get(2), state, result }.build())
        });
        let next = more.map(|row| row.get::<_, i64>(0).to_string());
        Ok(Page::new(members.collect::<Result<_>>()?, next))
    }
}

#[async_trait]
impl Perform<CancelBundle> for Postgres {
    async fn perform(&self, CancelBundle { name }: CancelBundle) -> Result<u64> {
        self.cancel_bundle(&name, None).await
    }
}

#[async_trait]
impl Perform<CancelBundleIn> for Postgres {
    async fn perform(&self, CancelBundleIn { name, queues }: CancelBundleIn) -> Result<u64> {
        self.cancel_bundle(&name, Some(queues)).await
    }
}

impl Postgres {
    async fn cancel_bundle(&self, name: &str, only_in: Option<Vec<String>>) -> Result<u64> {
        let sql = "select canceled, cursor from millpond._call_cancel_bundle($1, $2, $3, $4)";
        let mut count = 0;
        let mut cursor = None::<Vec<i64>>;
        loop {
            let rows = self.run(sql, &[LOCK_TIMEOUT, &name, &only_in, &cursor]).await?;
            count += value::<i64>(&rows)? as u64;
            cursor = rows[0].get(1);
            if cursor.is_none() {
                return Ok(count);
            }
        }
    }
}
