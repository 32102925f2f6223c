//! The calls that carry messages to and from a server's topics.

use std::ops::Range;

use async_trait::async_trait;
use millpond_core::Settlement;
use millpond_core::internal::*;
use millpond_core::json::{self, api, topics};

use super::Remote;
use crate::engine::{EventEngine, Stop, unless};
use crate::{Events, NewMessage, Outcome, Poll, Result, Seek};

const GROUP_ROUTE: &str = "/api/topics/{topic}/groups/{group}/{verb}";

#[async_trait]
impl EventEngine for Remote {
    async fn publish(&self, topic: &str, messages: Vec<NewMessage>) -> Result<Range<u64>> {
        let body = api::SendRequest::new(messages);
        let topics::PublishReply { offsets } =
            self.post("/api/topics/{topic}/publish", &[topic], body).await?;
        let start = offsets.first().copied().unwrap_or(0);
        Ok(start..start + offsets.len() as u64)
    }

    async fn poll(&self, topic: &str, group: &str, poll: Poll, stop: Stop<'_>) -> Result<Events> {
        let wait = poll.parts().wait;
        let request = self.post_request(
            GROUP_ROUTE,
            &[topic, group, "poll"],
            topics::PollRequest::new(poll),
        )?;
        Ok(unless(stop, self.exchange(request, wait)).await.transpose()?.unwrap_or_default())
    }

    async fn read(&self, topic: &str, from: Seek, poll: Poll) -> Result<Events> {
        let query = json::write_query(&topics::ReadQuery::new(from, &poll));
        let request = self.get_request("/api/topics/{topic}/messages", &[topic], &query)?;
        Ok(self.exchange(request, poll.parts().wait).await?)
    }

    async fn settle_events(
        &self,
        topic: &str,
        group: &str,
        (receipts, is_late): (Vec<String>, bool),
        how: Settlement,
    ) -> Result<Vec<Outcome>> {
        let (verb, body) = topics::settle_request(receipts, is_late, how);
        let reply: api::SettleReply = self.post(GROUP_ROUTE, &[topic, group, verb], body).await?;
        Ok(reply.results)
    }
}
