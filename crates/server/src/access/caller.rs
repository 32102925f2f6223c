//! The broker as one user may use it. Every rule of access is enforced here.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use millpond::internals::*;
use millpond::*;
use millpond_core::Settlement;
use millpond_core::check::{self, MAX_BATCH};
use millpond_core::moving::{Destination, Moved};
use millpond_core::operations::{
    Access, CancelBundle, CancelBundleIn, ListBundleQueues, ListMessages, ListQueues, Listing,
    MoveDead, Operation, Right, Scope, ShowDatabaseId, ShowQueue, ShowSettings,
};
use millpond_core::reply::ReplyAddress;
use tokio::sync::SemaphorePermit;

use super::{AccessKey, Credentials, Fallback, Role, User, secrets};
use crate::limits::Reservation;
use crate::peers::Peer;

#[derive(Clone)]
pub struct Caller {
    pub peer: Arc<Peer>,
    pub user: Arc<User>,
    /// The tracing headers of the caller's request, which are added to the messages that it sends.
    pub trace: Option<Arc<BTreeMap<String, String>>>,
}

/// Operations, each of which says what right it needs.
impl Caller {
    pub async fn call<O: Operation>(&self, operation: O) -> Result<O::Reply> {
        let wait = operation.access().wait;
        let _turn = self.admit(operation.access()).await?;
        if let Scope::Bundle(name) = operation.access().scope {
            // The bundle may have begun or grown since the check, so the answer is checked too.
            let name = name.to_owned();
            let reply = self.broker().call(operation).await?;
            return self.allow_on_bundles([&*name].into()).await.map(|()| reply);
        }
        if wait.is_zero() {
            return self.broker().call(operation).await;
        }
        let _place = self.peer.server.receivers.take(1)?;
        self.until_stopped(self.broker().call(operation)).await?.ok_or_else(stopping)
    }

    /// Cancels a bundle. A limited user cancels only jobs in the queues that were checked, since a
    /// job of another queue can join meanwhile, and a member can be in a dead-letter queue.
    pub async fn cancel_bundle(&self, name: &str) -> Result<u64> {
        if self.user.reaches_all() {
            return self.call(CancelBundle::new(name)).await;
        }
        self.require(Right::Manage)?;
        let queues = self.allowed_queues_of_bundle(name).await?;
        self.broker().call(CancelBundleIn::new(name, queues)).await
    }

    /// Makes a call that returns a job.
    pub async fn job<O: Operation<Reply = Message>>(&self, operation: O) -> Result<Message> {
        let mut job = self.call(operation).await?;
        self.hide_foreign_waits(std::slice::from_mut(&mut job)).await;
        Ok(job)
    }

    pub async fn jobs(&self, listing: ListMessages) -> Result<Page<Message>> {
        let mut page = self.call(listing).await?;
        self.hide_foreign_waits(&mut page.items).await;
        Ok(page)
    }

    /// Leaves out what holds a follower back, unless the user may use all queues of its bundles.
    async fn hide_foreign_waits(&self, jobs: &mut [Message]) {
        let is_follower =
            |job: &&mut Message| job.waiting.as_ref().is_some_and(|it| it.reason == Reason::After);
        // A page's followers mostly wait for the same bundles.
        let mut verdicts = BTreeMap::new();
        for job in jobs.iter_mut().filter(is_follower) {
            if !verdicts.contains_key(job.after()) {
                let names = job.after().iter().map(String::as_str).collect();
                verdicts.insert(job.after().to_vec(), self.allow_on_bundles(names).await.is_ok());
            }
            if !verdicts[job.after()] {
                job.waiting.as_mut().expect("it is waiting").detail =
                    "it waits for a bundle that has queues which you may not use".into();
            }
        }
    }

    /// Checks that the user may use all queues of these bundles, as far as they exist.
    async fn allow_on_bundles(&self, names: BTreeSet<&str>) -> Result<()> {
        if self.user.reaches_all() {
            return Ok(());
        }
        for name in names {
            self.allowed_queues_of_bundle(name).await?;
        }
        Ok(())
    }

    /// Returns a bundle's queues, if the user may use them all. There are none if it does not exist.
    async fn allowed_queues_of_bundle(&self, name: &str) -> Result<Vec<String>> {
        let queues = self.broker().call(ListBundleQueues::new(name)).await?;
        if !queues.iter().all(|queue| self.user.reaches(queue)) {
            let action = format!("use all the queues of bundle {name:?}");
            return Err(self.user.refusal(&action, "queues"));
        }
        Ok(queues)
    }

    /// Checks that the user has this access. A costly operation then waits for one of the server's
    /// few `listings` permits, which is returned for the caller to hold while it runs.
    async fn admit(&self, access: Access<'_>) -> Result<Option<SemaphorePermit<'_>>> {
        let Access { right, scope, sends_to, is_costly, .. } = access;
        if let Some(queue) = sends_to {
            self.allow(right, queue)?;
        }
        match scope {
            Scope::Name(name) => self.allow(right, name)?,
            Scope::Schedule(name) => self.allow_on_schedule(right, name).await?,
            Scope::Bundle(name) => {
                self.require(right)?;
                self.allow_on_bundles([name].into()).await?;
                self.broker()
            }
            Scope::All => self.allow_on_all(right)?,
        };
        Ok(if is_costly { self.peer.server.listings.acquire().await.ok() } else { None })
    }

    /// Returns a page of a listing, without the items that the user may not see. The page's `next`
    /// cursor is the last visible item's name, so it reveals no hidden one.
    pub async fn list<L: Listing>(
        &self,
        after: Option<&str>,
        limit: usize,
    ) -> Result<Page<L::Item>> {
        self.require(Right::Read)?;
        self.list_reached::<L>(after, limit).await
    }

    async fn list_reached<L: Listing>(
        &self,
        after: Option<&str>,
        limit: usize,
    ) -> Result<Page<L::Item>> {
        check::count("limit", limit)?;
        let step = if self.user.reaches_all() { limit } else { limit.max(1000) };
        let mut items = Vec::new();
        let mut next = Some(after.unwrap_or_default().to_owned());
        while let Some(after) = next.take_if(|_| items.len() < limit) {
            let more = self.broker().call(L::page(Some(&after), step)).await?;
            items.extend(more.items.into_iter().filter(|item| self.user.reaches(L::names(item).1)));
            next = more.next;
        }
        let has_more = next.is_some() || items.len() > limit;
        items.truncate(limit);
        let next = items.last().filter(|_| has_more).map(|last| L::names(last).0.to_owned());
        Ok(Page::new(items, next))
    }

    /// Returns a schedule, if the user may use the queue that it sends to.
    pub async fn schedule(&self, name: &str) -> Result<Schedule> {
        self.require(Right::Read)?;
        let schedule = self.broker().schedule(name).await?;
        if !self.user.reaches(&schedule.queue) {
            let action = format!("use the queue of schedule {name:?}");
            return Err(self.user.refusal(&action, "queues"));
        }
        Ok(schedule)
    }

    async fn allow_on_schedule(&self, right: Right, name: &str) -> Result<&Broker> {
        self.require(right)?;
        if !self.user.reaches_all()
            && let Err(error) = self.schedule(name).await
            && error.code() != ErrorCode::NotFound
        {
            return Err(error);
        }
        Ok(self.broker())
    }

    /// Any sender may ask, even one who is limited to some queues, since the id names none.
    pub async fn database_id(&self) -> Result<Option<String>> {
        self.require(Right::Send)?;
        self.broker().call(ShowDatabaseId::new()).await
    }

    pub fn export(&self) -> Result<Export> {
        Ok(self.allow_on_all(Right::Manage)?.export())
    }
}

/// The calls that send.
impl Caller {
    pub async fn send(&self, queue: &str, message: NewMessage) -> Result<Sent> {
        let sent = self.commit(Commit::new().send(queue, message)).await?.pop();
        Ok(sent.expect("each message is answered"))
    }

    pub async fn commit(&self, mut commit: Commit) -> Result<Vec<Sent>> {
        let broker = self.allow_commit(&commit).await?;
        self.add_trace(commit.messages_mut());
        // Each user's idempotency keys are kept apart, so that nobody gets the answer to another
        // user's request, or keeps it from being made.
        if let (Some(token), Some(user)) = (commit.given_idempotency_key(), &self.user.name) {
            check::name("Idempotency-Key", token)?;
            let own = secrets::hex(&secrets::digest_of(format!("{user}:{token}").as_bytes())[..16]);
            // The keys of callers without a name are ASCII, so none of them can begin like this.
            commit = commit.idempotency_key(Some(format!("§{own}")));
        }
        broker.commit(commit).await
    }

    pub async fn commit_unconfirmed(&self, commit: &Commit) -> Result<Unconfirmed<Vec<Sent>>> {
        self.allow_commit(commit).await?.commit_unconfirmed(commit).await
    }

    /// Moves a dead message to the queue `target`, as `message`.
    pub async fn move_dead(
        &self,
        (queue, id): (&str, &str),
        target: &str,
        mut message: NewMessage,
    ) -> Result<Moved> {
        self.add_trace([&mut message].into_iter());
        self.call(MoveDead::new(queue, id, Destination::new(target, message))).await
    }

    pub async fn publish(&self, topic: &str, mut messages: Vec<NewMessage>) -> Result<Range<u64>> {
        self.add_trace(messages.iter_mut());
        self.allow(Right::Send, topic)?.publish_batch(topic, messages).await
    }

    /// Sends replies. Their address cannot be guessed, so knowing it is the permission.
    pub async fn reply(&self, to: ReplyAddress, mut messages: Vec<NewMessage>) -> Result<()> {
        self.require(Right::Send)?;
        self.add_trace(messages.iter_mut());
        self.broker().reply_batch(to, messages).await
    }

    /// Returns a queue's settings to a user who may send to it or read it. A front end needs them
    /// to check a send.
    pub async fn settings(&self, queue: &str) -> Result<Settings> {
        self.allow(self.right_to_find_queues(), queue)?.call(ShowSettings::new(queue)).await
    }

    /// Returns a queue to a user who may send to it or read it. SQS's producers ask before they send.
    pub async fn queue_to_send_to(&self, queue: &str) -> Result<Queue> {
        self.allow(self.right_to_find_queues(), queue)?.call(ShowQueue::new(queue)).await
    }

    /// Returns a page of the queues that the user may send to or read.
    pub async fn queues_to_send_to(&self, after: &str, limit: usize) -> Result<Page<Queue>> {
        self.require(self.right_to_find_queues())?;
        self.list_reached::<ListQueues>(Some(after), limit).await
    }

    fn right_to_find_queues(&self) -> Right {
        if self.user.rights.contains(&Right::Send) { Right::Send } else { Right::Read }
    }

    /// Returns a caller who may read every schema. Use it only to check a send against one.
    pub fn schema_reader(&self) -> Self {
        Self { user: User::unnamed(Role::Viewer), ..self.clone() }
    }

    async fn allow_commit(&self, commit: &Commit) -> Result<&Broker> {
        self.require(Right::Send)?;
        commit.runs().iter().try_for_each(|(queue, _)| self.allow(Right::Send, queue).map(drop))?;
        commit
            .settled_queues()
            .try_for_each(|(queue, _)| self.allow(Right::Receive, queue).map(drop))?;
        // A member can hold another user's follower back, and a follower learns when members end.
        if !self.user.reaches_all() {
            Box::pin(self.allow_on_bundles(commit.bundles().collect())).await?;
        }
        Ok(self.broker())
    }

    fn add_trace<'a>(&self, messages: impl Iterator<Item = &'a mut NewMessage>) {
        if let Some(trace) = &self.trace {
            messages.for_each(|message| message.inherit(trace));
        }
    }
}

/// The calls that receive and settle. A call that waits is answered with nothing when the server
/// stops.
impl Caller {
    pub async fn receive(&self, queue: &str, mut request: Receive) -> Result<Vec<Delivery>> {
        let broker = self.allow(Right::Receive, queue)?;
        let _place = self.make_room(request.parts().wait, &mut request.parts_mut().max)?;
        self.until_stopped(broker.receive(queue, request)).await.map(Option::unwrap_or_default)
    }

    pub async fn exchange(&self, mut exchange: Exchange) -> Result<Exchanged> {
        self.require(Right::Receive)?;
        let ExchangeParts { queues, receive, settlements, .. } = exchange.parts_mut();
        let mut names = queues.iter().chain(settlements.iter().map(|(queue, ..)| queue));
        names.try_for_each(|queue| self.allow(Right::Receive, queue).map(drop))?;
        let _place = self.make_room(receive.parts().wait, &mut receive.parts_mut().max)?;
        self.broker().exchange_until(exchange, self.peer.stopping.cancelled()).await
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
            // The server is stopping. Read again without waiting, since even an empty answer has to
            // give the offset to continue from.
            None => broker.read(topic, from, request.wait(Duration::ZERO)).await,
        }
    }

    pub async fn settle(
        &self,
        queue: &str,
        claims: Claims,
        how: Settlement,
    ) -> Result<Vec<Outcome>> {
        self.allow(Right::Receive, queue)?.settle(queue, claims, how).await
    }

    /// Settles as [`Self::settle`] does, but waits for no locked job.
    pub async fn try_settle(
        &self,
        queue: &str,
        claims: Claims,
        how: Settlement,
    ) -> Result<Vec<Outcome>> {
        self.allow(Right::Receive, queue)?.try_settle(queue, claims, how).await
    }

    /// Settles as [`Self::settle`] does, and also says how long each extended lease now has.
    pub async fn settle_fully(
        &self,
        queue: &str,
        claims: Claims,
        how: Settlement,
    ) -> Result<Vec<Settled>> {
        self.allow(Right::Receive, queue)?.settle_fully(queue, claims, how).await
    }

    pub async fn settle_events(
        &self,
        topic: &str,
        group: &str,
        claims: Claims,
        how: Settlement,
    ) -> Result<Vec<Outcome>> {
        self.allow(Right::Receive, topic)?.settle_events(topic, group, claims, how).await
    }

    /// Checks that the user may receive from a queue, and creates the queue if it is missing by
    /// sending it an empty batch.
    pub async fn open_queue(&self, queue: &str) -> Result<()> {
        let broker = self.allow(Right::Receive, queue)?;
        match broker.commit(Commit::new().send_batch(queue, Vec::<NewMessage>::new())).await {
            // A queue that refuses sends can still be received from, so it need only exist.
            Err(refusal) => {
                broker.call(ShowSettings::new(queue)).await.map(drop).map_err(|_| refusal)
            }
            Ok(_) => Ok(()),
        }
    }

    pub async fn create_topic(&self, topic: &str) -> Result<Topic> {
        self.allow(Right::Receive, topic)?.configure_topic(topic, RetentionChange::new()).await
    }

    /// Counts the call against `max_waiting_receivers`, if it waits. At `max_bytes_in_flight`, it
    /// lowers the batch size `most` to 1 rather than refusing, so that queues still drain.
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

/// The calls that need no right.
impl Caller {
    pub fn max_message_size(&self) -> usize {
        self.broker().max_message_size()
    }

    pub fn check_alive(&self) -> Result<()> {
        self.broker().check_alive().map_err(|error| self.for_strangers(error))
    }

    pub async fn check_ready(&self) -> Result<()> {
        // Give up when the server stops, or a database that does not answer would delay shutdown.
        let checked = self.until_stopped(self.broker().check_ready()).await;
        checked.map_err(|error| self.for_strangers(error))?.ok_or_else(stopping)
    }

    /// Hides an error's cause from clients on other machines, since it can name files and hosts.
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
    /// Fails unless the user has this right. It is for a call that reaches no queue, or that must
    /// not fail half way for want of a right.
    pub fn require(&self, right: Right) -> Result<()> {
        self.user.check_right(right)
    }

    /// Fails unless the user has this right on the queue or topic `name`.
    pub fn require_on(&self, right: Right, name: &str) -> Result<()> {
        self.allow(right, name).map(drop)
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

fn stopping() -> Error {
    Error::new(ErrorCode::Unavailable, "the server is stopping")
}

impl Peer {
    pub fn as_caller(self: &Arc<Self>, user: Arc<User>) -> Caller {
        Caller { peer: self.clone(), user, trace: None }
    }

    pub fn as_nobody(self: &Arc<Self>) -> Caller {
        self.as_caller(self.server.nobody.clone())
    }

    /// Logs in as the user of an access key, if `verify` finds the request signed with its secret.
    pub fn log_in_by_key<E: From<Error>>(
        self: &Arc<Self>,
        key: &AccessKey,
        verify: impl FnOnce(&str) -> Result<(), E>,
    ) -> Result<Caller, E> {
        verify(&key.secret)
            .inspect_err(|_| self.server.logins.record_failure(Some(&key.user), self.address))?;
        if !self.add_user(&key.user) {
            return Err(
                Error::new(ErrorCode::Unavailable, "the user has just changed; try again").into()
            );
        }
        Ok(self.as_caller(key.user.clone()))
    }

    /// Logs in with the given credentials, or as `fallback` allows if there are none.
    pub async fn log_in(
        self: Arc<Self>,
        given: Option<Credentials>,
        fallback: Fallback,
    ) -> Result<Caller> {
        Ok(self.as_caller(self.identify(given, fallback).await?))
    }
}
