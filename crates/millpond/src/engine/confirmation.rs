//! Answers that are known before they may be given. In a directory a call takes effect at once, and
//! is confirmed by a later sync. A caller that keeps the two apart can make its next call
//! meanwhile, and need not keep its messages.

use std::pin::Pin;
use std::task::{Context, Poll};

use tokio::sync::oneshot;

use super::closed;
use crate::Result;

/// The answer of a call that has taken effect. Later calls see that effect, and are never durable
/// without it. But no user may learn of the answer before the confirmation has come.
#[must_use]
pub struct Unconfirmed<T> {
    pub answer: T,
    pub confirmation: Confirmation,
}

impl<T> Unconfirmed<T> {
    /// Returns an answer that has nothing left to wait for.
    pub fn ready(answer: T) -> Self {
        Self { answer, confirmation: Confirmation::default() }
    }

    pub fn map<U>(self, change: impl FnOnce(T) -> U) -> Unconfirmed<U> {
        Unconfirmed { answer: change(self.answer), confirmation: self.confirmation }
    }

    pub async fn confirmed(self) -> Result<T> {
        self.confirmation.await.map(|()| self.answer)
    }
}

/// A future that completes once a call is as durable as promised. The default has come already.
#[derive(Default)]
#[must_use]
pub struct Confirmation {
    /// The position in the journal that has to be durable.
    position: u64,
    outcome: Option<oneshot::Receiver<Result<()>>>,
}

impl Confirmation {
    #[cfg(feature = "embedded")]
    pub(crate) fn new(position: u64, outcome: oneshot::Receiver<Result<()>>) -> Self {
        Self { position, outcome: Some(outcome) }
    }

    pub fn is_pending(&self) -> bool {
        self.outcome.is_some()
    }

    /// Makes this confirmation stand for `other` too. The later of two covers both.
    pub fn include(&mut self, other: Self) {
        if other.position > self.position {
            *self = other;
        }
    }
}

impl Future for Confirmation {
    type Output = Result<()>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context) -> Poll<Result<()>> {
        let Some(outcome) = &mut self.outcome else { return Poll::Ready(Ok(())) };
        Pin::new(outcome).poll(cx).map(|outcome| outcome.unwrap_or_else(|_| Err(closed())))
    }
}
