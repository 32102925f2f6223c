//! The broker as one user may use it. Every rule of access is here.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use millpond::*;
use millpond_core::Settlement;
use millpond_core::check::{self, MAX_BATCH};
use millpond_core::export::Line;
use millpond_core::extension::{CappedExtension, Extended};
use millpond_core::internal::*;
use millpond_core::reply::ReplyAddress;
use millpond_core::vitals::{QueueVitals, StorageVitals};

use super::{Right, Role, User, secrets};
use crate::limits::Reservation;
use crate::peers::Peer;

#[derive(Clone)]
pub struct Caller {
    pub peer: Arc<Peer>,
    pub user: Arc<User>,
    /// Headers of its request that travel with what it sends.
    pub trace: Option<Arc<BTreeMap<String, String>>>,
}

/// Calls that need a right on the queue or topic that they name.
macro_rules! on_one_name {
    ($($right:ident $call:ident($($argument:ident: $kind:ty),*) -> $answer:ty;)*) => {
        impl Caller {$(
            pub async fn $call(&self, name: &str, $($argument: $kind),*) -> Result<$answer> {
                self.allow(Right::$right, name)?.$call(name, $($argument),*).await
            }
        )*}
    };
}

on_one_name! {
    Receive settle(claims: Claims, how: Settlement) -> Vec<Outcome>;
    Receive extend_capped(receipt: &str, extension: CappedExtension) -> Extended;
    Receive settle_events(group: &str, claims: Claims, how: Settlement) -> Vec<Outcome>;
    Receive start_group(group: &str, at: Seek) -> ();
    Read queue() -> Queue;
    Read count_finished() -> [u64; 2];
    Read message(id: &str) -> Message;
    Read message_and_receipt(id: &str) -> (Message, Option<String>);
    Read errors() -> Vec<ErrorCount>;
    Read topic() -> Topic;
    Read group(group: &str) -> Group;
    Purge purge(which: Purge) -> u64;
    Purge purge_dead(id: &str) -> bool;
    Manage cancel(ids: Vec<String>) -> u64;
    Manage redrive(which: Redrive) -> u64;
    Manage pause() -> Queue;
    Manage resume() -> Queue;
    Manage configure(change: SettingsChange) -> Queue;
    Manage delete_queue() -> Queue;
    Manage seek(group: &str, to: Seek) -> Group;
    Manage delete_group(group: &str) -> Group;
    Manage configure_topic(change: RetentionChange) -> Topic;
    Manage delete_topic() -> Topic;
}

/// Sending.
impl Caller {
    pub async fn send(&self, queue: &str, message: NewMessage) -> Result<Sent> {
        let sent = self.commit(Commit::new().send(queue, message)).await?.pop();
        Ok(sent.expect("each message is answered"))
    }

    pub async fn commit(&self, mut commit: Commit) -> Result<Vec<Sent>> {
        let broker = self.allow_commit(&commit)?;
        self.add_trace(commit.messages_mut());
        // So that nobody gets the answer to another user's request, or keeps it from being made.
        if let (Some(token), Some(user)) = (commit.given_idempotency_key(), &self.user.name) {
            check::name("Idempotency-Key", token)?;
            let own = secrets::hex(&secrets::digest_of(format!("{user}:{token}").as_bytes())[..16]);
            // The keys of callers without a name are ASCII.
            commit = commit.idempotency_key(Some(format!("§{own}")));
        }
        broker.commit(commit).await
    }

    pub async fn commit_borrowed(&self, commit: &Commit) -> Result<Vec<Sent>> {
        self.allow_commit(commit)?.commit_borrowed(commit).await
    }

    pub async fn publish(&self, topic: &str, mut messages: Vec<NewMessage>) -> Result<Range<u64>> {
        self.add_trace(messages.iter_mut());
        self.allow(Right::Send, topic)?.publish_batch(topic, messages).await
    }

    /// The address is unguessable, and so it is the permission.
    pub async fn reply(&self, to: ReplyAddress, mut messages: Vec<NewMessage>) -> Result<()> {
        self.require(Right::Send)?;
        self.add_trace(messages.iter_mut());
        self.broker().reply_batch(to, messages).await
    }

    /// For a front end that checks a send against its queue, so any role will do.
    pub async fn settings(&self, queue: &str) -> Result<Settings> {
        let broker = self.allow(Right::Send, queue).or_else(|_| self.allow(Right::Read, queue))?;
        broker.settings(queue).await
    }

    /// Likewise, against a schema. Use it for nothing else.
    pub fn schema_reader(&self) -> Self {
        Self { user: User::unnamed(Role::Viewer), ..self.clone() }
    }

    fn allow_commit(&self, commit: &Commit) -> Result<&Broker> {
        self.require(Right::Send)?;
        commit.runs().iter().try_for_each(|(queue, _)| self.allow(Right::Send, queue).map(drop))?;
        commit
            .settled_queues()
            .try_for_each(|(queue, _)| self.allow(Right::Receive, queue).map(drop))?;
        Ok(self.broker())
    }

    fn add_trace<'a>(&self, messages: impl Iterator<Item = &'a mut NewMessage>) {
        if let Some(trace) = &self.trace {
            messages.for_each(|message| message.inherit(trace));
        }
    }
}

/// Receiving. A call that waits is answered with nothing when the server stops.
impl Caller {
    pub async fn receive(&self, queue: &str, mut request: Receive) -> Result<Vec<Delivery>> {
        let broker = self.allow(Right::Receive, queue)?;
        let _place = self.make_room(request.parts().wait, &mut request.parts_mut().max)?;
        self.until_stopped(broker.receive(queue, request)).await.map(Option::unwrap_or_default)
    }

    pub async fn poll(&self, topic: &str, group: &str, mut request: Poll) -> Result<Events> {
        let broker = self.allow(Right::Receive, topic)?;
        let _place = self.make_room(request.parts().wait, &mut request.parts_mut().max)?;
        self.until_stopped(broker.poll(topic, group, request)).await.map(Option::unwrap_or_default)
    }

    pub async fn read(&self, topic: &str, from: Seek, mut request: Poll) -> Result<Events> {
        let broker = self.allow(Right::Read, topic)?;
        let _place = self.make_room(request.parts().wait, &mut request.parts_mut().max)?;
        match self.until_stopped(broker.read(topic, from, request.clone())).await? {
            Some(events) => Ok(events),
            // Even an empty answer has to say where to go on.
            None => broker.read(topic, from, request.wait(Duration::ZERO)).await,
        }
    }

    /// Lets a subscription take from a queue, and creates that if need be.
    pub async fn open_queue(&self, queue: &str) -> Result<()> {
        let broker = self.allow(Right::Receive, queue)?;
        match broker.commit(Commit::new().send_batch(queue, Vec::<NewMessage>::new())).await {
            // One that is closed to sends can still be drained.
            Err(refusal) => broker.settings(queue).await.map(drop).map_err(|_| refusal),
            Ok(_) => Ok(()),
        }
    }

    pub async fn create_topic(&self, topic: &str) -> Result<Topic> {
        self.allow(Right::Receive, topic)?.configure_topic(topic, RetentionChange::new()).await
    }

    /// With no room for more bytes in flight, queues still drain, a message at a time.
    fn make_room(&self, wait: Duration, most: &mut usize) -> Result<Option<Reservation>> {
        let server = &self.peer.server;
        if (2..=MAX_BATCH).contains(most) && !server.bytes.has_room_for(1) {
            *most = 1;
        }
        (!wait.is_zero()).then(|| server.receivers.take(1)).transpose()
    }

    async fn until_stopped<T>(&self, call: impl Future<Output = Result<T>>) -> Result<Option<T>> {
        self.peer.stopping.run_until_cancelled(call).await.transpose()
    }
}

/// Lists, which leave out what the user does not reach.
impl Caller {
    pub async fn messages(&self, queue: &str, filter: Filter) -> Result<Page<Message>> {
        let broker = self.allow(Right::Read, queue)?;
        let _turn = self.peer.server.listings.acquire().await;
        broker.messages(queue, filter).await
    }

    pub async fn queues(&self, after: Option<&str>, limit: usize) -> Result<Page<Queue>> {
        let page =
            |after: String, limit| async move { self.broker().queues(Some(&after), limit).await };
        self.visible(after, limit, page, |queue| (&queue.name, &queue.name)).await
    }

    pub async fn topics(&self, after: Option<&str>, limit: usize) -> Result<Page<Topic>> {
        let page =
            |after: String, limit| async move { self.broker().topics(Some(&after), limit).await };
        self.visible(after, limit, page, |topic| (&topic.name, &topic.name)).await
    }

    pub async fn schedules(&self, after: Option<&str>, limit: usize) -> Result<Page<Schedule>> {
        let page = |after: String, limit| async move {
            self.broker().schedules(Some(&after), limit).await
        };
        self.visible(after, limit, page, |schedule| (&schedule.name, &schedule.queue)).await
    }

    pub async fn vitals(&self, after: Option<&str>, limit: usize) -> Result<Page<QueueVitals>> {
        let page = |after: String, _| async move { self.broker().vitals(Some(&after)).await };
        self.visible(after, limit, page, |queue| (&queue.name, &queue.name)).await
    }

    /// `names` gives an item's own name, and that of its queue. No `next` gives a hidden name away.
    async fn visible<T, F: Future<Output = Result<Page<T>>>>(
        &self,
        after: Option<&str>,
        limit: usize,
        page: impl Fn(String, usize) -> F,
        names: fn(&T) -> (&String, &String),
    ) -> Result<Page<T>> {
        self.require(Right::Read)?;
        check::count("limit", limit)?;
        let step = if self.user.reaches_all() { limit } else { limit.max(1000) };
        let (mut items, mut next) = (Vec::new(), Some(after.unwrap_or_default().to_owned()));
        while let Some(after) = next.take_if(|_| items.len() < limit) {
            let more = page(after, step).await?;
            items.extend(more.items.into_iter().filter(|item| self.user.reaches(names(item).1)));
            next = more.next;
        }
        let has_more = next.is_some() || items.len() > limit;
        items.truncate(limit);
        let next = items.last().filter(|_| has_more).map(|last| names(last).0.clone());
        Ok(Page::new(items, next))
    }
}

/// A group sends to its dead-letter queue, so whoever chooses that queue has to reach it too.
impl Caller {
    pub async fn configure_group(
        &self,
        topic: &str,
        group: &str,
        change: GroupChange,
    ) -> Result<Group> {
        if let Some(queue) = change.chosen_queue(topic, group) {
            self.allow(Right::Manage, queue)?;
        }
        self.allow(Right::Manage, topic)?.configure_group(topic, group, change).await
    }
}

/// A schedule belongs to its queue.
impl Caller {
    pub async fn schedule(&self, name: &str) -> Result<Schedule> {
        self.require(Right::Read)?;
        let schedule = self.broker().schedule(name).await?;
        if !self.user.reaches(&schedule.queue) {
            return Err(self
                .user
                .refusal(&format!("use the queue of schedule {name:?}"), "queues"));
        }
        Ok(schedule)
    }

    pub async fn set_schedule(&self, name: &str, schedule: NewSchedule) -> Result<Schedule> {
        self.allow(Right::Manage, schedule.queue())?;
        self.allow_on_schedule(name).await?.set_schedule(name, schedule).await
    }

    pub async fn pause_schedule(&self, name: &str) -> Result<Schedule> {
        self.allow_on_schedule(name).await?.pause_schedule(name).await
    }

    pub async fn resume_schedule(&self, name: &str) -> Result<Schedule> {
        self.allow_on_schedule(name).await?.resume_schedule(name).await
    }

    pub async fn delete_schedule(&self, name: &str) -> Result<Schedule> {
        self.allow_on_schedule(name).await?.delete_schedule(name).await
    }

    async fn allow_on_schedule(&self, name: &str) -> Result<&Broker> {
        self.require(Right::Manage)?;
        if !self.user.reaches_all()
            && let Err(error) = self.schedule(name).await
            && error.code() != ErrorCode::NotFound
        {
            return Err(error);
        }
        Ok(self.broker())
    }
}

/// What belongs to no queue takes a user who reaches all.
impl Caller {
    pub async fn schema(&self, name: &str) -> Result<Schema> {
        self.allow_on_all(Right::Read)?.schema(name).await
    }

    pub async fn schemas(&self, after: Option<&str>, limit: usize) -> Result<Page<Schema>> {
        self.allow_on_all(Right::Read)?.schemas(after, limit).await
    }

    pub async fn storage_vitals(&self) -> Result<StorageVitals> {
        self.allow_on_all(Right::Read)?.storage_vitals().await
    }

    pub async fn register_schema(&self, name: &str, json: String) -> Result<Schema> {
        self.allow_on_all(Right::Manage)?.register_schema(name, json).await
    }

    pub async fn delete_schema(&self, name: &str) -> Result<Schema> {
        self.allow_on_all(Right::Manage)?.delete_schema(name).await
    }

    pub fn export(&self) -> Result<Export> {
        Ok(self.allow_on_all(Right::Manage)?.export())
    }

    pub async fn import(&self, lines: Vec<Line>) -> Result<u64> {
        self.allow_on_all(Right::Manage)?.import(lines).await
    }
}

/// For anybody.
impl Caller {
    pub fn max_message_size(&self) -> usize {
        self.broker().max_message_size()
    }

    pub fn check_alive(&self) -> Result<()> {
        self.broker().check_alive().map_err(|error| self.for_strangers(error))
    }

    pub async fn check_ready(&self) -> Result<()> {
        // A database that does not answer would hold the check past the end of the server.
        let checked = self.until_stopped(self.broker().check_ready()).await;
        checked
            .map_err(|error| self.for_strangers(error))?
            .ok_or_else(|| Error::new(ErrorCode::Unavailable, "the server is stopping"))
    }

    /// The cause can name files and hosts.
    fn for_strangers(&self, error: Error) -> Error {
        match self.peer.address.is_loopback() {
            true => error,
            false => Error::new(
                error.code(),
                "the server cannot write; ask it from its own machine for the cause",
            ),
        }
    }
}

impl Caller {
    /// For a call that reaches no queue, or that must not fail half way for want of a right.
    pub fn require(&self, right: Right) -> Result<()> {
        self.user.check_right(right)
    }

    fn allow(&self, right: Right, name: &str) -> Result<&Broker> {
        self.require(right)?;
        self.user.check_reach(Some(name)).map(|()| self.broker())
    }

    fn allow_on_all(&self, right: Right) -> Result<&Broker> {
        self.require(right)?;
        self.user.check_reach(None).map(|()| self.broker())
    }

    fn broker(&self) -> &Broker {
        &self.peer.server.broker.0
    }
}

/// The front ends' broker, which only a [`Caller`] can get at. Feeds have their own, for subscriptions that
/// a caller has opened.
pub struct Guarded(Broker);

impl From<Broker> for Guarded {
    fn from(broker: Broker) -> Self {
        Self(broker)
    }
}
