//! Reads the broker's paged lists in full, since ChronoQueue's list calls have no paging.

use std::ops::ControlFlow;

use millpond::{Filter, Message, Page, State};
use millpond_core::operations::ListMessages;

use crate::Service;
use crate::refusal::{Answer, Lookup, not_negative};

pub const PAGE: usize = 1000;
/// The most bytes of messages in one reply. gRPC clients refuse a reply of over 4 MiB.
pub const MOST_BYTES: usize = 4_000_000;
const DEFAULT_LIMIT: usize = 100;

/// Returns how many messages to list, given a request's `limit`. Zero means the default.
pub fn limit(given: impl Into<i64>) -> Answer<usize> {
    Ok(Some(not_negative("limit", given)?).filter(|limit| *limit > 0).unwrap_or(DEFAULT_LIMIT))
}

/// Returns all items whose names start with `prefix`, sorted by name. `page` fetches the page that
/// follows a given name.
pub async fn with_prefix<T, F: Future<Output = millpond::Result<Page<T>>>>(
    prefix: &str,
    name: impl Fn(&T) -> &str,
    page: impl Fn(String) -> F,
) -> Answer<Vec<T>> {
    let mut found = Vec::new();
    let mut after = prefix.to_owned();
    after.pop();
    loop {
        let Page { items, next, .. } = page(after).await?;
        let is_past = |item: &T| name(item) > prefix && !name(item).starts_with(prefix);
        let next = next.filter(|_| !items.last().is_some_and(is_past));
        found.extend(items.into_iter().filter(|item| name(item).starts_with(prefix)));
        let Some(next) = next else { return Ok(found) };
        after = next;
    }
}

impl Service {
    /// Calls `visit` on each of a queue's messages in `state`, in order, until it returns `Break`.
    pub(super) async fn each_message(
        &self,
        queue: &str,
        state: State,
        page_size: usize,
        mut visit: impl FnMut(Message) -> ControlFlow<()>,
    ) -> Answer<()> {
        let mut filter = Filter::new().state(state).limit(page_size.min(PAGE));
        loop {
            let page = self
                .caller
                .call(ListMessages::new(queue, filter.clone()))
                .await
                .or_missing("queue", queue)?;
            let goes_on = page.items.into_iter().try_for_each(&mut visit).is_continue();
            let Some(next) = page.next.filter(|_| goes_on) else { return Ok(()) };
            filter = filter.after(next).limit(PAGE);
        }
    }
}
