//! The action that receives messages.

use std::borrow::Cow;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use md5::{Digest, Md5};
use millpond::{Attempt, Claims, Delivery, Message, Nack, Receive};
use millpond_core::internal::*;
use millpond_core::operations::ShowMessage;
use millpond_core::{Batching, SOURCE_HEADER, Settlement};
use serde::Deserialize;
use uuid::Uuid;

use super::Call;
use super::address::{ACCOUNT, is_fifo};
use super::attempts::AttemptId;
use super::batch::MOST_ENTRIES;
use super::handle::Handle;
use super::message_attributes::{Attributes, DEDUPLICATION_HEADER, TRACE_HEADER, md5_of};
use super::output::Output;
use super::parameters::{Scalar, allowed_text, number, token};
use super::queue_attributes::{LONGEST_VISIBILITY, LONGEST_WAIT};
use super::refusal::Answer;
use super::reply::Reply;
use super::sending::sequence_number;
use crate::access::Right;

const FIRST_RECEIVE: &str = "ApproximateFirstReceiveTimestamp";
const RECEIVE_COUNT: &str = "ApproximateReceiveCount";

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Input {
    queue_url: Option<String>,
    max_number_of_messages: Option<Scalar>,
    wait_time_seconds: Option<Scalar>,
    visibility_timeout: Option<Scalar>,
    receive_request_attempt_id: Option<String>,
    attribute_names: Option<Vec<String>>,
    message_system_attribute_names: Option<Vec<String>>,
    message_attribute_names: Option<Vec<String>>,
}

/// The attributes that a receive asks for.
struct Wanted {
    system: Vec<String>,
    /// Names of message attributes, and prefixes that end in `.*`.
    patterns: Vec<String>,
}

impl Wanted {
    fn has_system(&self, name: &str) -> bool {
        self.system.iter().any(|wanted| wanted == name || wanted == "All")
    }

    fn has(&self, name: &str) -> bool {
        self.patterns.iter().any(|pattern| match pattern.strip_suffix(".*") {
            Some(prefix) => name.starts_with(prefix),
            None => [name, "All", "*"].contains(&pattern.as_str()),
        })
    }
}

impl Call<'_> {
    pub(super) async fn receive(&self) -> Answer<Reply> {
        let input: Input = self.read()?;
        let queue = &self.queue(input.queue_url.as_deref())?;
        let profile = self.app.profiles.get(self.caller, Right::Receive, queue).await?;
        let most =
            number("MaxNumberOfMessages", &input.max_number_of_messages, 1..=MOST_ENTRIES as u64)?;
        let wait = number("WaitTimeSeconds", &input.wait_time_seconds, 0..=LONGEST_WAIT)?;
        let visibility =
            number("VisibilityTimeout", &input.visibility_timeout, 0..=LONGEST_VISIBILITY)?;
        let system = [input.attribute_names, input.message_system_attribute_names];
        let wanted = Wanted {
            system: system.into_iter().flatten().flatten().collect(),
            patterns: input.message_attribute_names.unwrap_or_default(),
        };
        let attempt_id = input.receive_request_attempt_id.filter(|_| profile.is_fifo);
        let attempt_id = token("ReceiveRequestAttemptId", attempt_id)?.map(|id| AttemptId {
            user: self.caller.user.name.clone(),
            queue: queue.clone(),
            id,
        });

        let mut request = request_for(queue)
            .max(most.unwrap_or(1) as usize)
            .wait(Duration::from_secs(wait.unwrap_or(profile.wait)));
        if let Some(seconds) = visibility.or(profile.hides_nothing.then_some(0)) {
            request = request.lease_even_zero(Duration::from_secs(seconds));
        }
        let jobs = match attempt_id {
            Some(id) => self.receive_once(queue, request, id).await?,
            None => self.receive_fit(queue, request).await?,
        };
        let stories = self.stories(queue, &jobs, &wanted).await;
        self.reply(|out| {
            out.list(["Messages", "Message"], jobs.iter().enumerate(), |out, (at, job)| {
                let story =
                    stories.get(at).and_then(Option::as_ref).map_or(&[][..], Message::attempts);
                out.record(|out| self.write(out, queue, job, story, &wanted));
            });
        })
    }

    /// Receives, unless this repeats a receive whose jobs are still as it left them.
    async fn receive_once(
        &self,
        queue: &str,
        request: Receive,
        id: AttemptId,
    ) -> Answer<Vec<Delivery>> {
        if let Some(jobs) =
            self.app.attempts.repeat(self.caller, &id, request.parts().lease).await?
        {
            return Ok(jobs);
        }
        let jobs = self.receive_fit(queue, request).await?;
        if !jobs.is_empty() {
            self.app.attempts.remember(id, &jobs);
        }
        Ok(jobs)
    }

    /// Receives jobs whose bodies SQS allows. Any other has come through another protocol, and is made
    /// dead, since a client would fail on the whole reply.
    async fn receive_fit(&self, queue: &str, mut request: Receive) -> Answer<Vec<Delivery>> {
        let deadline = Instant::now() + request.parts().wait;
        loop {
            let mut jobs = self.caller.receive(queue, request.clone()).await?;
            if jobs.is_empty() {
                // A queue that has been deleted is empty to the broker, but an error to a client.
                return self.app.profiles.read(self.caller, queue).await.map(|_| jobs);
            }
            let unfit =
                jobs.extract_if(.., |job| allowed_text(&job.body).is_none_or(str::is_empty));
            let unfit: Vec<_> = unfit.map(|job| job.receipt).collect();
            if !unfit.is_empty() {
                let why = "SQS's clients need a body that is text, is not empty and has no control character";
                let nack = Settlement::Nack(Nack::new().error(why).dead());
                self.caller.settle(queue, Claims::Late(unfit), nack).await?;
            }
            if !jobs.is_empty() {
                return Ok(jobs);
            }
            request = request.wait(deadline.saturating_duration_since(Instant::now()));
        }
    }

    /// Reads the stories of the jobs whose earlier attempts are asked about. Returns nothing if there
    /// are none. A story that cannot be read only makes its job's attributes less exact.
    async fn stories(
        &self,
        queue: &str,
        jobs: &[Delivery],
        wanted: &Wanted,
    ) -> Vec<Option<Message>> {
        let needs_story = |job: &Delivery| {
            let is_dead_letter = job.headers.contains_key(SOURCE_HEADER);
            (is_dead_letter || job.attempt > 1) && wanted.has_system(FIRST_RECEIVE)
                || is_dead_letter && wanted.has_system(RECEIVE_COUNT)
        };
        if !jobs.iter().any(needs_story) {
            return Vec::new();
        }
        let mut reads = Vec::new();
        for job in jobs {
            let read =
                needs_story(job).then(|| ShowMessage::new(queue, &job.id, Default::default()));
            reads.push(async { self.caller.call(read?).await.ok() });
        }
        join_all(reads).await
    }

    fn write(
        &self,
        out: &mut Output,
        queue: &str,
        job: &Delivery,
        story: &[Attempt],
        wanted: &Wanted,
    ) {
        let id = message_id(job);
        out.text("MessageId", &id);
        out.text("ReceiptHandle", &Handle::text_of(job, queue));
        out.md5("MD5OfBody", Some(md5_of(&job.body)));
        out.text("Body", str::from_utf8(&job.body).expect("the body has been checked"));
        if !wanted.system.is_empty() {
            let all = self.system_attributes(queue, job, &id, story);
            out.attributes(all.into_iter().filter(|(name, _)| wanted.has_system(name)));
        }
        if !wanted.patterns.is_empty() {
            let attributes = Attributes::in_headers(&job.headers, |name| wanted.has(name));
            out.md5("MD5OfMessageAttributes", attributes.md5());
            attributes.write(out);
        }
    }

    fn system_attributes(
        &self,
        queue: &str,
        job: &Message,
        id: &str,
        story: &[Attempt],
    ) -> Vec<(&'static str, String)> {
        let source = job.headers.get(SOURCE_HEADER);
        let first_receive = story.first().map(|first| first.started_at).or(job.leased_at);
        // A dead letter's attempts are numbered from 1 again, but its receive count goes on.
        let restarts =
            story.windows(2).filter(|pair| source.is_some() && pair[1].attempt <= pair[0].attempt);
        let count = restarts.fold(job.attempt, |count, pair| count.saturating_add(pair[0].attempt));
        let deduplication_id =
            source.map(|_| id.into()).or(job.headers.get(DEDUPLICATION_HEADER).cloned());
        let all = [
            ("SenderId", Some(ACCOUNT.into())),
            ("SentTimestamp", Some(job.created_at.unix_millis().to_string())),
            (FIRST_RECEIVE, first_receive.map(|time| time.unix_millis().to_string())),
            (RECEIVE_COUNT, Some(count.to_string())),
            ("MessageGroupId", job.key.clone()),
            ("MessageDeduplicationId", deduplication_id.filter(|_| is_fifo(queue))),
            ("SequenceNumber", is_fifo(queue).then(|| sequence_number(id)).flatten()),
            ("DeadLetterQueueSourceArn", source.map(|source| self.addresses.arn(source))),
            ("AWSTraceHeader", job.headers.get(TRACE_HEADER).cloned()),
        ];
        all.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
    }
}

/// Returns a request that receives from `queue` as SQS does.
pub fn request_for(queue: &str) -> Receive {
    Receive::new()
        .batching(if is_fifo(queue) { Batching::Runs } else { Batching::Mixed })
        .lease_if_endless(Duration::from_secs(LONGEST_VISIBILITY))
        .without_creating()
}

/// Returns a job's id if that is a UUID, as clients expect. Otherwise derives one, which sorts by the
/// time of the send as generated ids do.
pub fn message_id(job: &Message) -> Cow<'_, str> {
    if job.id.len() == 36 && Uuid::try_parse(&job.id).is_ok() {
        return Cow::Borrowed(&job.id);
    }
    let hash = Md5::digest(&job.id);
    let rest = hash.first_chunk().expect("a hash is longer");
    uuid::Builder::from_unix_timestamp_millis(job.created_at.unix_millis(), rest)
        .into_uuid()
        .to_string()
        .into()
}
