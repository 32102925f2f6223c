//! Commits, which are repeated after a lost connection. A token makes that safe.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use millpond_core::internal::*;
use millpond_core::json::api::{CommitRoute, IDEMPOTENCY_HEADER, SendReply};
use reqwest::Method;
use tokio::time::{Instant, sleep};

use super::{Miss, Remote};
use crate::{Commit, Error, ErrorCode, Result, Sent};

const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

impl Remote {
    pub(super) async fn commit_once(&self, commit: Commit) -> Result<Vec<Sent>> {
        let own = || format!("{:x}.{:x}", self.token_prefix, self.commits.fetch_add(1, Relaxed));
        // Without retries a token would only cost the server memory.
        let token = commit
            .given_idempotency_key()
            .map(Into::into)
            .or_else(|| (!self.retry_for.is_zero()).then(own));
        let request = match CommitRoute::new(commit) {
            CommitRoute::Send(queue, body) => {
                self.request(Method::POST, &["queues", &queue, "send"]).json(&body)
            }
            CommitRoute::Commit(body) => self.request(Method::POST, &["commit"]).json(&body),
        };
        let request = token
            .into_iter()
            .fold(request, |request, token: String| request.header(IDEMPOTENCY_HEADER, token));
        let (deadline, mut pause) = (Instant::now() + self.retry_for, FIRST_PAUSE);
        let mut doubt = None;
        loop {
            let Some(attempt) = request.try_clone() else {
                return Ok(self.exchange::<SendReply>(request).await?.messages);
            };
            let error = match self.try_exchange::<SendReply>(attempt).await {
                Ok(reply) => return Ok(reply.messages),
                Err(Miss::Answered(error)) if !is_passing(&error) => {
                    // A refused login says nothing of what an earlier try did.
                    let is_login =
                        matches!(error.code(), ErrorCode::Unauthorized | ErrorCode::Forbidden);
                    return Err(doubt.filter(|_| is_login).unwrap_or(error));
                }
                Err(Miss::Final(error)) => return Err(doubt.unwrap_or(error)),
                // Most likely the URL is wrong, or the server was never started.
                Err(Miss::NotSent(error))
                    if doubt.is_none() && !self.has_answered.load(Relaxed) =>
                {
                    return Err(error);
                }
                Err(Miss::Answered(error)) if error.code() != ErrorCode::Unavailable => {
                    doubt.clone().unwrap_or(error)
                }
                Err(Miss::NotSent(error)) => doubt.clone().unwrap_or(error),
                Err(Miss::Answered(error) | Miss::Lost(error)) => doubt.insert(error).clone(),
            };
            if Instant::now() + pause > deadline {
                return Err(error);
            }
            sleep(pause).await;
            pause = LONGEST_PAUSE.min(2 * pause);
        }
    }
}

fn is_passing(error: &Error) -> bool {
    matches!(error.code(), ErrorCode::Unavailable | ErrorCode::Overloaded | ErrorCode::TooSlow)
}
