//! Commits, which are repeated after a lost connection. An idempotency key makes that safe.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use millpond_core::internal::*;
use millpond_core::json::api::{CommitRoute, IDEMPOTENCY_HEADER, SendReply};
use tokio::time::{Instant, sleep};

use super::Remote;
use super::exchange::Failure;
use crate::{Commit, Error, ErrorCode, Result, Sent};

const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

impl Remote {
    /// Sends a commit until it is answered, or `retry_for` is over. The server applies it only
    /// once.
    pub(super) async fn commit_once(&self, commit: Commit) -> Result<Vec<Sent>> {
        let own = || format!("{:x}.{:x}", self.key_prefix, self.commits.fetch_add(1, Relaxed));
        // Without retries, an idempotency key would only cost the server memory.
        let key = commit.given_idempotency_key().map(String::from);
        let key = key.or_else(|| (!self.retry_for.is_zero()).then(own));
        let mut request = match CommitRoute::new(commit) {
            CommitRoute::Send(queue, body) => {
                self.post_request("/api/queues/{queue}/send", &[&queue], body)?
            }
            CommitRoute::Commit(body) => self.post_request("/api/commit", &[], body)?,
        };
        if let Some(key) = key {
            let key = key.try_into().expect("it was checked to have no control character");
            request.headers_mut().insert(IDEMPOTENCY_HEADER, key);
        }
        let deadline = Instant::now() + self.retry_for;
        let mut pause = FIRST_PAUSE;
        // The error of the last try that may have taken effect.
        let mut doubt = None;
        loop {
            let error = match self.exchange::<SendReply>(request.clone(), Duration::ZERO).await {
                Ok(reply) => return Ok(reply.messages),
                Err(Failure::Answered(error)) if !is_passing(&error) => {
                    // A refused login says nothing of what an earlier try did, so if one may have
                    // taken effect, its error is returned instead.
                    let is_login =
                        matches!(error.code(), ErrorCode::Unauthorized | ErrorCode::Forbidden);
                    return Err(doubt.filter(|_| is_login).unwrap_or(error));
                }
                Err(Failure::Final(error)) => return Err(doubt.unwrap_or(error)),
                // This server has never answered, so most likely the URL is wrong or the server was
                // never started. That is not retried.
                Err(Failure::NotSent(error))
                    if doubt.is_none() && !self.has_answered.load(Relaxed) =>
                {
                    return Err(error);
                }
                Err(Failure::Answered(error)) if error.code() != ErrorCode::Unavailable => {
                    doubt.clone().unwrap_or(error)
                }
                Err(Failure::NotSent(error)) => doubt.clone().unwrap_or(error),
                Err(Failure::Answered(error) | Failure::Lost(error)) => doubt.insert(error).clone(),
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
