//! One topic's log: appending, sharing syncs, and giving space back.

use std::collections::VecDeque;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use millpond_log::disk::Disk;
use millpond_log::raw::{self, Appender, Reader, SegmentSizes, Store};
use millpond_machine::{EventTime, encode_event, event_bound};
use parking_lot::Mutex;
use tokio::sync::oneshot;

use super::super::recent::Recent;
use super::super::{blocking, closed, storage_error};
use super::search::Search;
use super::waiters::Waiters;
use crate::engine::stage;
use crate::{Durability, Error, NewMessage, Result, Retention, Timestamp};

/// The sizes of a topic's segments. They are small at first, so that an idle topic costs next to
/// nothing.
pub const SIZES: SegmentSizes =
    SegmentSizes { first_bytes: 16 << 10, max_bytes: 64 << 20, growth: 4 };
/// The age below which a message is read without checking that it is in the page cache. It is long
/// enough to hand one message to many thousands of subscribers.
const SURELY_CACHED: Duration = Duration::from_secs(2);

pub struct TopicLog {
    pub(super) store: Arc<Store>,
    durability: Durability,
    /// The log's appender, or `None` once the topic is deleted or the broker is closed.
    writer: Mutex<Option<Appender>>,
    /// The time of the last message, and the offset after it. They change only under the writer's
    /// lock.
    pub(super) last_time: Mutex<(EventTime, u64)>,
    /// A lock that lets only one publisher at a time have a thread make the next file.
    preparing: tokio::sync::Mutex<()>,
    pub(super) recent: Mutex<Recent>,
    /// The offset after the last append.
    pub(super) written: AtomicU64,
    /// The offset up to which readers may see. With `Sync`, only what is on the disk.
    visible: AtomicU64,
    /// The publishers that wait for the next sync, or `None` while no task is running syncs.
    sync_waiters: Mutex<Option<Vec<oneshot::Sender<Result<()>>>>>,
    /// Whether the log has been written since the maintenance thread's last visit.
    pub(super) is_dirty: AtomicBool,
    /// The cached searches for the oldest retained message: one without an age limit, and one with.
    pub(super) oldest: Mutex<[Option<Search>; 2]>,
    /// Readers at the offsets where the last few reads ended, which is where the next ones tend to
    /// begin.
    pub(super) bookmarks: Mutex<VecDeque<Reader>>,
    pub(super) waiters: Waiters,
}

impl TopicLog {
    pub fn open(disk: Arc<dyn Disk>, dir: &Path, durability: Durability) -> Result<Self> {
        let appender = raw::open_unlocked(disk, dir, SIZES).map_err(storage_error)?;
        let store = appender.store().clone();
        let end = appender.next_offset();
        let last = Reader::seek(&store, end.saturating_sub(1))
            .and_then(|mut last| last.read(&store, 1, end));
        let last = last.map_err(storage_error)?;
        let last_time =
            last.iter().flat_map(raw::Run::iter).map(|(_, entry)| EventTime::read(entry)).next();
        Ok(Self {
            store,
            durability,
            writer: Mutex::new(Some(appender)),
            last_time: (last_time.unwrap_or_default(), end).into(),
            preparing: Default::default(),
            recent: Recent::new(SURELY_CACHED).into(),
            written: end.into(),
            visible: end.into(),
            sync_waiters: Mutex::default(),
            is_dirty: false.into(),
            oldest: Mutex::default(),
            bookmarks: Mutex::default(),
            waiters: Waiters::default(),
        })
    }

    /// Returns the offset after the last message that readers may see.
    pub fn end(&self) -> u64 {
        self.visible.load(Ordering::Acquire)
    }

    pub fn used_bytes(&self) -> usize {
        self.store.used_bytes()
    }

    /// Returns why the log takes no more messages, if a write or a sync has failed.
    pub fn fault(&self) -> Option<String> {
        self.store.check().err().map(|error| error.to_string())
    }

    pub fn is_stopped(&self) -> bool {
        self.writer.lock().is_none()
    }

    /// Makes the next file, if appending `messages` would need one, on a thread that may wait for
    /// its syncs. If that fails, the append tries again and returns the error.
    pub async fn prepare_for(&self, messages: &[NewMessage]) {
        let bytes = messages.iter().map(event_bound).sum();
        let lacking = || self.writer.lock().as_ref()?.room_to_prepare(bytes, 0);
        while let Some(room) = lacking() {
            let _one_thread_at_a_time = self.preparing.lock().await;
            let store = self.store.clone();
            if blocking(move || store.prepare(room).map_err(storage_error)).await.is_err() {
                return;
            }
        }
    }

    /// Appends messages, each with its time, and returns their offsets. An import gives the
    /// `offset` of the first. Returns `None` if the log has been stopped.
    pub fn append<'a>(
        &self,
        messages: impl Iterator<Item = (&'a NewMessage, Timestamp)> + Clone,
        offset: Option<u64>,
    ) -> Result<Option<Range<u64>>> {
        let mut guard = self.writer.lock();
        let Some(appender) = &mut *guard else { return Ok(None) };
        let start = offset.unwrap_or(appender.next_offset());
        if start < appender.next_offset() {
            return Err(Error::invalid("the topic was published to during the import"));
        }
        self.recent.lock().note(stage::now(), start);
        appender.skip_to(start).map_err(storage_error)?;
        let bytes = messages.clone().map(|(message, _)| event_bound(message)).sum();
        appender.reserve(bytes, 0).map_err(storage_error)?;
        let (mut last_time, _) = *self.last_time.lock();
        for (message, time) in messages {
            last_time = last_time.next(time);
            appender.push(|out| encode_event(message, last_time, out));
        }
        appender.commit().map_err(storage_error)?;
        let end = appender.next_offset();
        *self.last_time.lock() = (last_time, end);
        self.written.store(end, Ordering::Release);
        drop(guard);
        if self.durability != Durability::Sync {
            self.make_visible(end);
        }
        Ok(Some(start..end))
    }

    /// Returns a future that ends when all that has been appended is as durable as promised. The
    /// sync is asked for at once, before the future is polled.
    ///
    /// The first to ask starts a task that syncs for as long as anybody waits. So publishers share
    /// syncs, topics do not queue behind each other, and an idle one has no thread.
    pub fn durable(self: &Arc<Self>) -> impl Future<Output = Result<()>> + use<> {
        let answer = (self.durability == Durability::Sync).then(|| {
            let (sender, answer) = oneshot::channel();
            let mut waiters = self.sync_waiters.lock();
            let is_first = waiters.is_none();
            waiters.get_or_insert_default().push(sender);
            drop(waiters);
            if is_first {
                let log = self.clone();
                stage::detach(move || log.run_syncs());
            }
            answer
        });
        async {
            match answer {
                Some(answer) => answer.await.unwrap_or_else(|_| Err(closed())),
                None => Ok(()),
            }
        }
    }

    fn run_syncs(&self) {
        loop {
            let mut guard = self.sync_waiters.lock();
            let Some(waiters) = guard.take().filter(|waiters| !waiters.is_empty()) else { return };
            *guard = Some(Vec::new());
            drop(guard);
            let result = self.sync();
            // A caller may have stopped waiting, so a failed send is ignored.
            for waiter in waiters {
                let _ = waiter.send(result.clone());
            }
        }
    }

    pub fn sync(&self) -> Result<()> {
        let end = self.written.load(Ordering::Acquire);
        self.store.sync().map_err(storage_error)?;
        stage::interlude();
        self.make_visible(end);
        Ok(())
    }

    /// Lets readers see the offsets below `end`, and wakes those who wait.
    fn make_visible(&self, end: u64) {
        if self.visible.fetch_max(end, Ordering::AcqRel) < end {
            self.waiters.wake_every_group();
        }
    }

    /// Limits the log's files to a quarter of `retain_bytes`. Files are removed whole, so they have
    /// to be small beside what is retained.
    pub fn fit_segments(&self, retention: Retention) {
        let quarter = retention.retain_bytes.finite().map_or(u64::MAX, |bytes| bytes / 4);
        self.store.limit_segments(quarter.min(SIZES.max_bytes as u64) as usize);
    }

    /// Removes the files whose messages are all before the offset `start`. It calls
    /// `before_removing` before each removal.
    pub fn drop_before(
        &self,
        start: u64,
        retention: Retention,
        before_removing: impl Fn() -> Result<()>,
    ) -> Result<()> {
        // Old files are removed first, since on a full disk that makes the room for what follows.
        self.remove_files(start, &before_removing)?;
        if self.written.load(Ordering::Acquire) == start
            && self.store.first_segment().base_offset() < start
            && !self.is_stopped()
        {
            // Every message has expired, so the file being written can go too, once a small one
            // follows it. Making that file takes syncs, so it is done before taking the lock that
            // publishers need.
            self.store.limit_segments(0);
            self.store.prepare(1).map_err(storage_error)?;
            if let Some(appender) = &mut *self.writer.lock()
                && appender.next_offset() == start
            {
                appender.start_segment().map_err(storage_error)?;
            }
            self.remove_files(start, &before_removing)?;
        }
        self.fit_segments(retention);
        Ok(())
    }

    fn remove_files(&self, start: u64, before_removing: impl Fn() -> Result<()>) -> Result<()> {
        let needed =
            self.store.segments().into_iter().rfind(|segment| segment.base_offset() <= start);
        if let Some(first) = needed.map(|segment| segment.number())
            && first > self.store.first_segment().number()
        {
            before_removing()?;
            self.store.remove_before(first).map_err(storage_error)?;
            // Cached readers would keep the removed files' space in use.
            self.bookmarks.lock().clear();
            *self.oldest.lock() = [None; 2];
        }
        Ok(())
    }

    /// Makes the log refuse further messages, and wakes its waiters so that they leave.
    pub fn stop(&self) {
        *self.writer.lock() = None;
        self.waiters.wake_every_group();
    }

    pub fn close(&self) -> Result<()> {
        self.sync()?;
        self.store.checkpoint().map_err(storage_error)
    }
}
