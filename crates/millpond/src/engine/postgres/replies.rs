//! Replies on their way to the broker that has their inbox.
//!
//! Nothing records where an inbox is. Each broker lists the addresses that have replies, which are
//! few at any time, and takes its own. `maintain()` removes the replies that nobody takes.

use std::sync::Arc;

use millpond_core::internal::*;
use millpond_core::reply::{INBOX_BYTES, INBOX_REPLIES, ReplyAddress};

use super::Database;
use super::allowance::{Allowance, Size};
use super::batcher::{self, Batch, Batcher};
use super::columns::{self, MessageColumns};
use super::statement::Failure;
use crate::{NewMessage, Result};

pub struct Replying;

impl Batch for Replying {
    type Key = ReplyAddress;
    type Call = Vec<NewMessage>;
    type Answer = ();

    fn batcher(database: &Database) -> &Batcher<Self> {
        &database.replies
    }

    fn size(messages: &Vec<NewMessage>) -> Size {
        Size { messages: messages.len(), bytes: messages.iter().map(NewMessage::bytes).sum() }
    }

    async fn run(
        database: &Arc<Database>,
        to: &ReplyAddress,
        calls: &[Vec<NewMessage>],
        allowance: Allowance,
    ) -> Result<Vec<()>, Failure> {
        let all: Vec<_> = calls.iter().flatten().collect();
        let MessageColumns { bodies, content_types, headers, .. } = MessageColumns::new(&all);
        let key = to.key();
        let most = INBOX_REPLIES as i64;
        let bytes = INBOX_BYTES as i64;
        let sql = "select millpond._call_reply($1, $2, $3, $4, $5, $6)";
        database
            .pool
            .run_with(allowance, sql, &[&key, &bodies, &content_types, &headers, &most, &bytes])
            .await?;
        database.waiters.wake_replies();
        Ok(vec![(); calls.len()])
    }
}

impl Database {
    pub async fn forward_replies(
        self: &Arc<Self>,
        to: ReplyAddress,
        messages: Vec<NewMessage>,
    ) -> Result<()> {
        batcher::submit::<Replying>(self, to, messages).await
    }

    /// Moves the replies for this broker's inboxes into them.
    pub(super) async fn collect_replies(&self) -> Result<()> {
        let waiting = self.pool.run("select * from millpond._call_replied_to()", &[]).await?;
        let addresses = waiting.iter().filter_map(|row| ReplyAddress::from_key(row.get(0)));
        let ours: Vec<_> =
            addresses.filter(|to| self.inboxes.has(*to)).map(ReplyAddress::key).collect();
        // Take a few addresses at a time, since each can have megabytes of replies.
        for keys in ours.chunks(16) {
            let sql =
                "select key, content_type, headers, body from millpond._call_take_replies($1)";
            for row in self.pool.run(sql, &[&keys.to_vec()]).await? {
                let reply = columns::reply(row.get(1), row.get(2), row.get(3))?;
                let to = ReplyAddress::from_key(row.get(0)).expect("it was asked for");
                self.inboxes.put(to, [reply]);
            }
        }
        Ok(())
    }
}
