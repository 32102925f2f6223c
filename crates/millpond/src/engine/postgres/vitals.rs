//! The queues' vitals. Their depths come from the database, and their activity is what passed
//! through this broker.

use std::collections::HashMap;
use std::time::Duration;

use millpond_core::internal::*;
use millpond_core::vitals::{Activity, QueueVitals};
use parking_lot::Mutex;

use super::Postgres;
use super::columns::{self, QueueRow, stored};
use super::paging::{page, page_range};
use crate::engine::stage;
use crate::{Page, Result, Timestamp};

const PAGE: usize = 200;

/// What this broker has seen of each queue.
#[derive(Default)]
pub struct Seen(Mutex<HashMap<String, SeenQueue>>);

#[derive(Default)]
struct SeenQueue {
    /// When a receive last asked this broker for the queue's messages, by the broker's clock.
    asked_at: Option<Timestamp>,
    activity: Option<Box<Activity>>,
}

impl Seen {
    /// Returns when a receive last asked for the queue's messages, by the database's clock, which
    /// shows `now`. That clock can differ from the broker's, so only the age is carried over.
    pub fn asked_at(&self, queue: &str, now: Timestamp) -> Option<Timestamp> {
        let asked_at = self.0.lock().get(queue)?.asked_at?;
        Some(now.before(stage::now().since(asked_at)))
    }

    pub fn note_receive(&self, queue: &str) {
        self.0.lock().entry(queue.into()).or_default().asked_at = Some(stage::now());
    }

    pub fn note(&self, queue: &str, change: impl FnOnce(&mut Activity)) {
        change(self.0.lock().entry(queue.into()).or_default().activity.get_or_insert_default());
    }

    pub fn forget(&self, queue: &str) {
        self.0.lock().remove(queue);
    }
}

pub fn age(millis: Option<i64>) -> Option<Duration> {
    millis.map(|millis| Duration::from_millis(millis.max(0) as u64))
}

impl Postgres {
    pub(super) async fn read_vitals(&self, after: Option<&str>) -> Result<Page<QueueVitals>> {
        let (after, most) = page_range(after, PAGE);
        let sql = "select * from millpond._call_vitals($1, $2)";
        let rows = self.run(sql, &[&after, &most]).await?;
        let all = rows.iter().map(|row| {
            let queue = stored::<QueueRow>(row.get(0))?.into_queue()?;
            let read_at = columns::time(row.get(5));
            let seen = &self.database.seen;
            let asked_at = seen.asked_at(&queue.name, read_at);
            let activity = seen.0.lock().get(&queue.name).and_then(|seen| seen.activity.clone());
            let [oldest_ready, oldest_attempt] = [1, 2].map(|column| age(row.get(column)));
            let crate::Queue { name, paused, counts, .. } = queue;
            Ok(QueueVitals {
                name,
                paused,
                counts,
                oldest_ready,
                latest_front: row.get::<_, Option<i64>>(4).map(columns::time),
                read_at,
                oldest_attempt,
                is_offering: row.get(3),
                asked_at,
                activity,
            })
        });
        Ok(page(all.collect::<Result<_>>()?, PAGE, |queue| &queue.name))
    }
}
