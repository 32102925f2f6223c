use millpond_core::reply::{Reply, ReplyAddress};
use millpond_core::{Policy, check};

use super::Broker;
use crate::{Inbox, NewMessage, Result};

impl Broker {
    /// Answers a STOMP or TTMP client that waits for a reply. `to` is the `reply-to` header of its
    /// request. On PostgreSQL the client can be connected to any server.
    ///
    /// A reply has a body, a content type and headers. It is not durable, and is dropped without an
    /// error if the client has left or has too many that it has not read.
    pub async fn reply(&self, to: &str, message: impl Into<NewMessage>) -> Result<()> {
        self.reply_batch(to.parse()?, vec![message.into()]).await
    }

    /// The same for several, for millpond's own front ends.
    #[doc(hidden)]
    pub async fn reply_batch(&self, to: ReplyAddress, messages: Vec<NewMessage>) -> Result<()> {
        check::replies(&messages)?;
        let limit = self.max_message_size();
        messages.iter().try_for_each(|message| Policy::check_size_against(message, limit))?;
        if self.inboxes.has(to) {
            self.inboxes.put(to, messages.into_iter().map(Reply::new));
            return Ok(());
        }
        self.engine.forward_replies(to, messages).await
    }

    /// For millpond's own front ends. `address` has to be random.
    #[doc(hidden)]
    pub fn open_inbox(&self, address: ReplyAddress) -> Inbox {
        self.inboxes.open(address)
    }
}
