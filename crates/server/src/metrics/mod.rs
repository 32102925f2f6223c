//! Writes `/metrics` as OpenMetrics text. Each scrape reads the current state, so a deleted queue
//! leaves no series behind.
//!
//! Past `max_queues_in_metrics`, the queues that least need attention are added up under one label.

mod choice;
pub mod counters;

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use millpond::internals::*;
use millpond::{Counts, Group, Page, Result, Topic};
use millpond_core::check::MAX_BATCH;
use millpond_core::operations::{ListTopics, ListVitals, ShowStorage};
use millpond_core::vitals::{
    Activity, Bounds, Histogram, JOB_BOUNDS, QueueVitals, SYNC_BOUNDS, StorageVitals,
};
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, MetricEncoder, NoLabelSet, text};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;

use crate::access::Caller;
use crate::peers::ServerState;
use choice::{GROUP_NEEDS, QUEUE_NEEDS, choose};
use counters::OTHERS;

pub const CONTENT_TYPE: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

/// The limit on consumer groups with their own series, as a multiple of `max_queues_in_metrics`. It
/// is higher because a group has far fewer series than a queue.
const GROUPS_PER_QUEUE: usize = 5;

/// Returns the metrics that the caller may see, as OpenMetrics text.
pub async fn scrape(caller: &Caller) -> Result<String> {
    let server = &caller.peer.server;
    let viewer = (!caller.user.reaches_all()).then(|| caller.user.name.clone().unwrap_or_default());
    let counters = server.scraped.0.lock().entry(viewer).or_default().clone();
    // Scrapes run one at a time, so that none applies counts older than those of the one before.
    let mut counters = counters.lock_owned().await;
    let _turn = server.listings.acquire().await;
    let mut queues =
        Page::all(
            |after| async move { caller.list::<ListVitals>(after.as_deref(), MAX_BATCH).await },
        )
        .await?;
    let mut topics =
        Page::all(
            |after| async move { caller.list::<ListTopics>(after.as_deref(), MAX_BATCH).await },
        )
        .await?;
    let most = server.limits.queues_in_metrics;
    let server = match caller.user.reaches_all() {
        true => Some((caller.call(ShowStorage::new()).await?, server.clone())),
        false => None,
    };
    let write = move || {
        let activity = counters.update(&mut queues, most);
        let queue_count = queues.len();
        let (chosen, rest) = choose(queues, most, &QUEUE_NEEDS);
        let mut gauges: Vec<_> = chosen.into_iter().map(QueueGauges::from).collect();
        gauges.extend(QueueGauges::of_others(rest));
        let groups = topics.iter_mut().flat_map(|Topic { name, groups, .. }| {
            groups.drain(..).map(|group| (name.clone(), group))
        });
        let groups = choose(groups.collect(), most.saturating_mul(GROUPS_PER_QUEUE), &GROUP_NEEDS);
        let scrape = Scrape { queue_count, gauges, activity, topics, groups, server };
        let mut registry = Registry::with_prefix("millpond");
        let mut out = String::new();
        registry.register_collector(Box::new(scrape));
        text::encode(&mut out, &registry).expect("a string takes any text");
        out
    };
    Ok(tokio::task::spawn_blocking(write).await.expect("it does not panic"))
}

/// Groups, each paired with its topic's name.
type Groups = Vec<(String, Group)>;

/// The data for one reply to `/metrics`.
struct Scrape {
    queue_count: usize,
    gauges: Vec<QueueGauges>,
    activity: Vec<(String, Option<Activity>)>,
    topics: Vec<Topic>,
    /// The groups that get their own series, and the groups that are added up as one.
    groups: (Groups, Groups),
    /// The sources of the server-wide metrics, if the caller may use every queue.
    server: Option<(StorageVitals, Arc<ServerState>)>,
}

/// The gauges of one queue, or the combined gauges of all queues without their own series.
#[derive(Default)]
struct QueueGauges {
    name: String,
    counts: Counts,
    paused: u32,
    oldest_ready: Option<Duration>,
    oldest_attempt: Option<Duration>,
}

impl From<QueueVitals> for QueueGauges {
    fn from(queue: QueueVitals) -> Self {
        let QueueVitals { name, counts, paused, oldest_ready, oldest_attempt, .. } = queue;
        Self { name, counts, paused: paused.into(), oldest_ready, oldest_attempt }
    }
}

impl QueueGauges {
    fn of_others(queues: Vec<QueueVitals>) -> Option<Self> {
        let mut sum = Self { name: OTHERS.into(), ..Self::default() };
        for queue in &queues {
            sum.counts.scheduled += queue.counts.scheduled;
            sum.counts.ready += queue.counts.ready;
            sum.counts.leased += queue.counts.leased;
            sum.counts.dead += queue.counts.dead;
            sum.paused += u32::from(queue.paused);
            // Leave paused queues out of the combined age. Their jobs wait on purpose, and would
            // set off an alert on the whole sum.
            sum.oldest_ready = sum.oldest_ready.max(queue.oldest_ready.filter(|_| !queue.paused));
            sum.oldest_attempt = sum.oldest_attempt.max(queue.oldest_attempt);
        }
        (!queues.is_empty()).then_some(sum)
    }
}

impl fmt::Debug for Scrape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Scrape")
    }
}

impl Collector for Scrape {
    fn encode(&self, encoder: DescriptorEncoder) -> fmt::Result {
        let mut out = Out(encoder);
        self.write_queues(&mut out)?;
        self.write_topics(&mut out)?;
        if let Some((storage, server)) = &self.server {
            write_server(&mut out, storage, server)?;
        }
        Ok(())
    }
}

impl Scrape {
    fn write_queues(&self, out: &mut Out) -> fmt::Result {
        out.gauge("queues", "How many queues there are.", [([], self.queue_count as f64)])?;
        let gauges = self.gauges.iter().flat_map(|QueueGauges { name, counts, .. }| {
            let states = [
                ("scheduled", counts.scheduled),
                ("ready", counts.ready),
                ("leased", counts.leased),
                ("dead", counts.dead),
            ];
            states.map(|(state, count)| ([("queue", &**name), ("state", state)], count as f64))
        });
        out.gauge("messages", "Messages by state.", gauges)?;
        let each = |value: fn(&QueueGauges) -> f64| {
            self.gauges.iter().map(move |queue| ([("queue", &*queue.name)], value(queue)))
        };
        out.gauge("paused", "1 while the queue is paused.", each(|queue| queue.paused.into()))?;
        out.gauge(
            "oldest_ready_seconds",
            "How long the oldest ready message has waited.",
            each(|queue| seconds(queue.oldest_ready)),
        )?;
        out.gauge(
            "oldest_attempt_seconds",
            "How long the oldest attempt has run.",
            each(|queue| seconds(queue.oldest_attempt)),
        )?;

        let each = |value: fn(&Activity) -> u64| {
            self.activity.iter().map(move |(name, activity)| {
                ([("queue", &**name)], activity.as_ref().map_or(0, value))
            })
        };
        out.counter("sent", "Messages that were stored.", each(|activity| activity.sent))?;
        out.counter("delivered", "Attempts that began.", each(|activity| activity.waits.count()))?;
        out.counter("acked", "Messages that were finished.", each(|activity| activity.acked))?;
        out.counter("nacked", "Attempts that a worker failed.", each(|activity| activity.nacked))?;
        let each = |value: fn(&Activity) -> &Histogram| {
            self.activity.iter().filter_map(move |(name, activity)| {
                Some(([("queue", &**name)], value(activity.as_ref()?)))
            })
        };
        out.histogram(
            "wait_seconds",
            "From being ready to being delivered.",
            &JOB_BOUNDS,
            each(|activity| &activity.waits),
        )?;
        out.histogram(
            "run_seconds",
            "From being delivered to the ack or nack.",
            &JOB_BOUNDS,
            each(|activity| &activity.runs),
        )
    }

    fn write_topics(&self, out: &mut Out) -> fmt::Result {
        let topics = || self.topics.iter().map(|topic| ([("topic", &*topic.name)], topic));
        out.counter(
            "published",
            "Messages that a topic has ever had.",
            topics().map(|(name, topic)| (name, topic.end_offset)),
        )?;
        let kept =
            topics().map(|(name, topic)| (name, (topic.end_offset - topic.start_offset) as f64));
        out.gauge("topic_messages", "Messages that a topic keeps.", kept)?;
        let failed = topics().map(|(name, topic)| (name, u8::from(topic.fault.is_some()).into()));
        out.gauge("topic_failed", "1 once a write of the topic has failed.", failed)?;

        let (chosen, rest) = &self.groups;
        let each = |value: fn(&Group) -> u64, join: fn(u64, u64) -> u64| {
            let own =
                chosen.iter().map(move |(topic, group)| (&**topic, &*group.name, value(group)));
            let others = rest.iter().map(|(_, group)| value(group)).reduce(join);
            own.chain(others.map(|value| (OTHERS, OTHERS, value)))
                .map(|(topic, group, value)| ([("topic", topic), ("group", group)], value as f64))
        };
        out.gauge(
            "group_lag",
            "Messages from a group's cursor to the end of its topic.",
            each(|group| group.lag, u64::saturating_add),
        )?;
        out.gauge(
            "group_overdue",
            "Messages that are kept past retain_for for this group.",
            each(|group| group.overdue, u64::saturating_add),
        )?;
        out.gauge(
            "group_skipped",
            "Messages that a group has missed in all.",
            each(|group| group.skipped, u64::saturating_add),
        )?;
        out.gauge(
            "group_stuck_attempts",
            "Attempts at the message that a group is stuck on.",
            each(|group| group.stuck.as_ref().map_or(0, |stuck| stuck.attempt.into()), u64::max),
        )
    }
}

fn write_server(out: &mut Out, storage: &StorageVitals, server: &ServerState) -> fmt::Result {
    out.gauge(
        "disk_used_bytes",
        "The size of the stored data.",
        [([], storage.used_bytes as f64)],
    )?;
    out.gauge(
        "disk_free_bytes",
        "Free space on the data directory's disk.",
        storage.free_bytes.map(|free| ([], free as f64)),
    )?;
    out.histogram(
        "sync_seconds",
        "Syncs of the journal.",
        &SYNC_BOUNDS,
        storage.syncs.iter().map(|syncs| ([], syncs)),
    )?;
    out.counter(
        "failed_logins",
        "Wrong names, passwords and tokens.",
        [([], server.logins.failures())],
    )?;
    let meters = [&server.connections, &server.receivers, &server.bytes];
    for meter in meters {
        out.gauge(meter.name, "In use now.", [([], meter.used() as f64)])?;
        out.gauge(&format!("max_{}", meter.name), "The limit.", [([], meter.most as f64)])?;
    }
    out.counter(
        "refusals",
        "Calls and connections that met a limit.",
        meters.map(|meter| ([("limit", meter.name)], meter.refusals())),
    )
}

fn seconds(age: Option<Duration>) -> f64 {
    age.unwrap_or_default().as_secs_f64()
}

/// A writer of metric families.
struct Out<'a>(DescriptorEncoder<'a>);

type Labels<'a, const N: usize> = [(&'static str, &'a str); N];

impl Out<'_> {
    fn gauge<'a, const N: usize>(
        &mut self,
        name: &str,
        help: &str,
        all: impl IntoIterator<Item = (Labels<'a, N>, f64)>,
    ) -> fmt::Result {
        self.family((name, help, MetricType::Gauge), all, |out, value| out.encode_gauge(&value))
    }

    fn counter<'a, const N: usize>(
        &mut self,
        name: &str,
        help: &str,
        all: impl IntoIterator<Item = (Labels<'a, N>, u64)>,
    ) -> fmt::Result {
        self.family((name, help, MetricType::Counter), all, |out, value| {
            out.encode_counter::<NoLabelSet, _, u64>(&value, None)
        })
    }

    fn histogram<'a, const N: usize>(
        &mut self,
        name: &str,
        help: &str,
        bounds: &Bounds,
        all: impl IntoIterator<Item = (Labels<'a, N>, &'a Histogram)>,
    ) -> fmt::Result {
        self.family((name, help, MetricType::Histogram), all, |out, histogram| {
            let buckets: Vec<_> =
                bounds.iter().copied().chain([f64::INFINITY]).zip(histogram.buckets).collect();
            out.encode_histogram::<NoLabelSet>(histogram.seconds, histogram.count(), &buckets, None)
        })
    }

    fn family<'a, const N: usize, T>(
        &mut self,
        (name, help, kind): (&str, &str, MetricType),
        all: impl IntoIterator<Item = (Labels<'a, N>, T)>,
        write: impl Fn(&mut MetricEncoder, T) -> fmt::Result,
    ) -> fmt::Result {
        let mut family = self.0.encode_descriptor(name, help, None, kind)?;
        all.into_iter().try_for_each(|(labels, value)| match N {
            0 => write(&mut family, value),
            _ => write(&mut family.encode_family(&labels)?, value),
        })
    }
}
