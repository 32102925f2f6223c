//! Keeps the names, retention and groups of topics. Their messages are in logs of their own, which
//! the engine keeps: it tells the machine which offsets there are, and reads those that the machine
//! leases.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Unbounded};
use std::ops::Range;
use std::time::Duration;

use millpond_core::internal::*;
use millpond_core::{
    Caps, Limit, NewMessage, Result, Retention, RetentionChange, Timestamp, Topic,
};

use super::group_state::GroupState;
use crate::journal::Purpose;
use crate::journal::numbers::TopicNumber;
use crate::journal::record::{Location, Placement, Record};
use crate::journal::topic_record::TopicRecord;
use crate::{Context, Machine};

/// The least time for which imported messages are kept whatever their age, so that the import can
/// still create the groups that need them.
const LEAST_IMPORT_GRACE: Duration = Duration::from_mins(1);

#[derive(Default)]
pub struct Topics {
    pub by_number: BTreeMap<TopicNumber, TopicState>,
    names: BTreeMap<String, TopicNumber>,
    next: u32,
    /// The topics whose deletion was replayed. A crash may have left their logs behind.
    pub deleted: Vec<TopicNumber>,
    /// A time by which every group's finite leases have ended. The engine's timer keeps running
    /// until then, so that it notices if the process is frozen, and workers get time to settle
    /// late.
    pub leases_end: Option<Timestamp>,
}

pub struct TopicState {
    pub name: String,
    retention: Retention,
    imported_at: Option<Timestamp>,
    placement: Placement,
    pub groups: BTreeMap<String, GroupState>,
}

/// The facts about a topic that the engine needs.
#[derive(Clone, Copy)]
pub struct TopicInfo {
    pub number: TopicNumber,
    pub retention: Retention,
    /// When an import last brought messages.
    imported_at: Option<Timestamp>,
    /// The location of the topic's record. Nothing in the topic is durable before that record is.
    pub location: Location,
}

impl TopicInfo {
    /// Returns the time until which no message may be removed for its age, after an import. An
    /// export of version 1 has a topic's groups after its messages, and those groups may need
    /// messages that are past their time. An import that lies more than one such wait in the future
    /// was made by a wrong clock, and does not count.
    pub fn awaits_groups_until(&self, now: Timestamp) -> Option<Timestamp> {
        let grace = self.retention.retain_for.finite()?.max(LEAST_IMPORT_GRACE);
        let imported_at = self.imported_at.filter(|_| !self.retention.drop_unread)?;
        Some(imported_at + grace).filter(|end| now < *end && imported_at < now + grace)
    }
}

/// The offsets in a topic's log, whatever its groups have read.
#[derive(Clone, Copy, Default)]
pub struct Extent {
    /// The oldest offset that the log has within `retain_bytes`.
    pub first: u64,
    /// The oldest offset that is within both `retain_bytes` and `retain_for`.
    pub fresh: u64,
    pub end: u64,
}

impl Extent {
    /// Returns the oldest offset that is retained, if no group is further back than `cursor`.
    pub fn start_for(self, retention: Retention, cursor: u64) -> u64 {
        if retention.drop_unread { self.fresh } else { cursor.min(self.fresh).max(self.first) }
    }
}

impl Topics {
    /// Returns a topic, and creates it under a placeholder name if it is unknown. A replay can meet
    /// a topic's groups before its own record, and a repair can lose that record.
    fn get_or_unnamed(&mut self, number: TopicNumber) -> &mut TopicState {
        self.next = self.next.max(number.0.saturating_add(1));
        self.by_number.entry(number).or_insert_with(|| TopicState {
            name: format!("recovered-{}", number.0),
            retention: RetentionFields {
                retain_for: Limit::Unlimited,
                retain_bytes: Limit::Unlimited,
                drop_unread: false,
            }
            .build(),
            imported_at: None,
            placement: Placement::default(),
            groups: BTreeMap::new(),
        })
    }

    /// Lists unnamed topics under their placeholder names, and resets each group to what is stored.
    /// Tokens up to `void_token` are from before the restart.
    pub fn finish_replay(&mut self, void_token: u64) {
        for (number, topic) in &mut self.by_number {
            self.names.entry(topic.name.clone()).or_insert(*number);
            for group in topic.groups.values_mut() {
                group.resume(void_token);
            }
        }
    }

    /// Returns whether the record at `location` is the latest of its topic or group.
    pub fn is_live(&self, record: &TopicRecord, location: Location) -> bool {
        let placement = || match *record {
            TopicRecord::Topic { number, .. } => Some(self.by_number.get(&number)?.placement),
            TopicRecord::Group { topic, name, .. } => {
                Some(self.by_number.get(&topic)?.groups.get(name)?.placement)
            }
            TopicRecord::TopicDeleted { .. } | TopicRecord::GroupDeleted { .. } => None,
        };
        placement().is_some_and(|placement| placement.location == location)
    }
}

impl Machine {
    pub fn find_topic(&self, name: &str) -> Option<TopicInfo> {
        self.topic_info(*self.topics.names.get(name)?)
    }

    pub fn topic_info(&self, number: TopicNumber) -> Option<TopicInfo> {
        let TopicState { retention, imported_at, placement, .. } =
            *self.topics.by_number.get(&number)?;
        Some(TopicInfo { number, retention, imported_at, location: placement.location })
    }

    /// Returns the offsets that a topic keeps: those within its retention, and those that a group
    /// still needs.
    pub fn retained(&self, number: TopicNumber, extent: Extent) -> Range<u64> {
        let topic = self.topics.by_number.get(&number).filter(|_| extent.first < extent.fresh);
        let start = topic.and_then(|topic| {
            let lowest = topic.groups.values().map(GroupState::cursor).min()?;
            Some(extent.start_for(topic.retention, lowest))
        });
        start.unwrap_or(extent.fresh)..extent.end
    }

    /// Returns the topics after the name `after`, in the order of their names.
    pub fn topic_names(&self, after: Option<&str>) -> impl Iterator<Item = (&str, TopicNumber)> {
        let names =
            self.topics.names.range::<str, _>((after.map_or(Unbounded, Excluded), Unbounded));
        names.map(|(name, number)| (&**name, *number))
    }

    pub fn was_topic_deleted(&self, number: TopicNumber) -> bool {
        self.topics.deleted.contains(&number)
    }

    /// Registers, under a placeholder name, a topic whose log exists but which no record names. So
    /// a repair of the journal loses no topic.
    pub fn adopt_topic(&mut self, number: TopicNumber) {
        self.topics.get_or_unnamed(number);
        self.topics.finish_replay(self.next_token);
    }

    pub fn check_publish(&self, name: &str, messages: &[NewMessage]) -> Result<()> {
        self.policy.allow(name)?;
        let sizes = messages.iter().map(|message| self.policy.check_size(message));
        sizes
            .enumerate()
            .try_for_each(|(index, size)| size.map_err(|e| e.at(index, messages.len())))
    }

    /// Reserves the number for a new topic's log. Fails if the topic or its retention would be
    /// refused.
    pub fn reserve_topic(&mut self, name: &str, change: &RetentionChange) -> Result<TopicNumber> {
        self.policy.allow(name)?;
        Caps::check("topics", self.topics.names.len() + 1, self.policy.caps.topics)?;
        change.applied_to(self.policy.retention())?;
        self.topics.next += 1;
        Ok(TopicNumber(self.topics.next - 1))
    }

    /// Changes a topic, or creates the one that `number` was reserved for.
    pub fn configure_topic(
        &mut self,
        cx: &mut Context,
        number: TopicNumber,
        name: &str,
        change: &RetentionChange,
    ) -> Result<()> {
        let old = self.topic_info(number);
        let retention =
            change.applied_to(old.map_or(self.policy.retention(), |old| old.retention))?;
        let imported_at = old.and_then(|old| old.imported_at);
        let purpose = if old.is_some() { Purpose::Reclaim } else { Purpose::Grow };
        let record = TopicRecord::Topic { number, name, retention, imported_at };
        self.write(cx, Record::Topic(record), purpose)
    }

    /// Records the time of an import. Call it before the import appends to the topic's log. See
    /// [`TopicInfo::awaits_groups_until`].
    pub fn note_import(&mut self, cx: &mut Context, name: &str) -> Result<()> {
        let TopicInfo { number, retention, .. } =
            self.find_topic(name).ok_or_else(|| Topic::not_found(name))?;
        let record = TopicRecord::Topic { number, name, retention, imported_at: Some(cx.now) };
        self.write(cx, Record::Topic(record), Purpose::Grow)
    }

    pub fn delete_topic(&mut self, cx: &mut Context, number: TopicNumber) -> Result<()> {
        self.write(cx, Record::Topic(TopicRecord::TopicDeleted { number }), Purpose::Reclaim)
    }

    pub fn describe_topic(
        &self,
        number: TopicNumber,
        extent: Extent,
        now: Timestamp,
    ) -> Option<Topic> {
        let topic = self.topics.by_number.get(&number)?;
        let Range { start, end } = self.retained(number, extent);
        let describe = |(name, group): (&String, &GroupState)| {
            let unread_from = group.cursor().max(start);
            GroupFields {
                name: name.clone(),
                cursor: group.cursor(),
                lag: end.saturating_sub(unread_from),
                skipped: group.skipped.total + group.missed(start, now),
                overdue: extent.fresh.saturating_sub(unread_from),
                stuck: group.stuck(start, now),
                settings: group.retries().shown(&topic.name, name),
            }
            .build()
        };
        Some(
            TopicFields {
                name: topic.name.clone(),
                retention: topic.retention,
                start_offset: start,
                end_offset: end,
                fault: None,
                groups: topic.groups.iter().map(describe).collect(),
            }
            .build(),
        )
    }

    pub(crate) fn apply_topic_record(&mut self, record: TopicRecord, placement: Placement) {
        match record {
            TopicRecord::Topic { number, name, retention, imported_at } => {
                let topic = self.topics.get_or_unnamed(number);
                topic.name = name.into();
                topic.retention = retention;
                topic.imported_at = imported_at;
                self.usage.add(placement);
                self.usage.subtract(std::mem::replace(&mut topic.placement, placement));
                let same_name = self.topics.names.insert(name.into(), number);
                // Another topic can have this name only if a repair dropped the record of its
                // deletion.
                if let Some(deleted) = same_name.filter(|old| *old != number) {
                    self.apply_topic_record(
                        TopicRecord::TopicDeleted { number: deleted },
                        placement,
                    );
                }
            }
            TopicRecord::TopicDeleted { number } => {
                self.topics.get_or_unnamed(number);
                let topic = self.topics.by_number.remove(&number).expect("just made");
                if self.topics.names.get(&topic.name) == Some(&number) {
                    self.topics.names.remove(&topic.name);
                }
                self.usage.subtract(topic.placement);
                for group in topic.groups.values() {
                    self.usage.subtract(group.placement);
                }
            }
            TopicRecord::Group { topic, name, stored } => {
                let groups = &mut self.topics.get_or_unnamed(topic).groups;
                let is_new = !groups.contains_key(name);
                if is_new {
                    groups.insert(name.into(), GroupState::default());
                }
                let group = groups.get_mut(name).expect("just made");
                group.stored = *stored;
                if is_new {
                    group.resume(self.next_token);
                }
                self.usage.add(placement);
                self.usage.subtract(std::mem::replace(&mut group.placement, placement));
            }
            TopicRecord::GroupDeleted { topic, name } => {
                let groups = self.topics.by_number.get_mut(&topic).map(|topic| &mut topic.groups);
                if let Some(group) = groups.and_then(|groups| groups.remove(name)) {
                    self.usage.subtract(group.placement);
                }
            }
        }
    }
}
