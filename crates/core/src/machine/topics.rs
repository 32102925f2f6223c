//! Topics' names, retention and groups. Their messages are in logs of their own, which the engine
//! keeps: it tells the machine which offsets there are, and reads those that the machine leases.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Unbounded};
use std::ops::Range;

use super::group::GroupState;
use super::record::{Location, Placement, bound};
use super::topic_record::TopicRecord;
use super::{Context, Machine, Purpose, Record};
use crate::{Caps, Group, NewMessage, Result, Retention, RetentionChange, Topic};

/// Records and the log's directory name a topic by this. It is not reused while either exists.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct TopicNumber(pub u32);

#[derive(Default)]
pub struct Topics {
    pub by_number: BTreeMap<TopicNumber, TopicState>,
    names: BTreeMap<String, TopicNumber>,
    next: u32,
    /// Those whose deletion was replayed. A crash may have left their logs.
    pub deleted: Vec<TopicNumber>,
}

pub struct TopicState {
    name: String,
    retention: Retention,
    placement: Placement,
    pub groups: BTreeMap<String, GroupState>,
}

/// What the engine needs to know of a topic.
#[derive(Clone, Copy)]
pub struct TopicInfo {
    pub number: TopicNumber,
    pub retention: Retention,
    /// Nothing in the topic is durable before this record is.
    pub location: Location,
}

impl Topics {
    /// As with queues, replay can meet a topic's groups first, and a repair can lose its name.
    fn get_or_unnamed(&mut self, number: TopicNumber) -> &mut TopicState {
        self.next = self.next.max(number.0.saturating_add(1));
        self.by_number.entry(number).or_insert_with(|| TopicState {
            name: format!("recovered-{}", number.0),
            retention: Retention { retain_for: crate::Limit::Unlimited, ..Retention::default() },
            placement: Placement::default(),
            groups: BTreeMap::new(),
        })
    }

    pub fn finish_replay(&mut self) {
        for (number, topic) in &mut self.by_number {
            self.names.entry(topic.name.clone()).or_insert(*number);
            topic.groups.values_mut().for_each(GroupState::resume);
        }
    }

    /// Whether the record at `location` is the latest of its topic or group.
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
        let topic = self.topics.by_number.get(&number)?;
        Some(TopicInfo { number, retention: topic.retention, location: topic.placement.location })
    }

    /// Topics in the order of their names.
    pub fn topic_names(&self, after: Option<&str>) -> impl Iterator<Item = (&str, TopicNumber)> {
        let names =
            self.topics.names.range::<str, _>((after.map_or(Unbounded, Excluded), Unbounded));
        names.map(|(name, number)| (&**name, *number))
    }

    pub fn was_topic_deleted(&self, number: TopicNumber) -> bool {
        self.topics.deleted.contains(&number)
    }

    /// Takes in a log that no record names, so that a repair of the journal loses no topic.
    pub fn adopt_topic(&mut self, number: TopicNumber) {
        self.topics.get_or_unnamed(number);
        self.topics.finish_replay();
    }

    pub fn check_publish(&self, name: &str, messages: &[NewMessage]) -> Result<()> {
        self.policy.allow(name)?;
        let sizes = messages.iter().map(|message| self.policy.check_size(message));
        sizes
            .enumerate()
            .try_for_each(|(index, size)| size.map_err(|e| e.at(index, messages.len())))
    }

    /// The number for a new topic's log, unless [`Self::configure_topic`] would refuse the topic.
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
        let old = self.topic_info(number).map(|topic| topic.retention);
        let retention = change.applied_to(old.unwrap_or(self.policy.retention()))?;
        let purpose = if old.is_some() { Purpose::Reclaim } else { Purpose::Grow };
        self.write_topic_record(cx, TopicRecord::Topic { number, name, retention }, purpose)
    }

    pub fn delete_topic(&mut self, cx: &mut Context, number: TopicNumber) -> Result<()> {
        self.write_topic_record(cx, TopicRecord::TopicDeleted { number }, Purpose::Reclaim)
    }

    /// `offsets` are those that the topic's log has.
    pub fn describe_topic(&self, number: TopicNumber, offsets: Range<u64>) -> Option<Topic> {
        let topic = self.topics.by_number.get(&number)?;
        let describe = |(name, group): (&String, &GroupState)| {
            let lag = offsets.end.saturating_sub(group.cursor.max(offsets.start));
            Group { name: name.clone(), cursor: group.cursor, lag }
        };
        Some(Topic {
            name: topic.name.clone(),
            retention: topic.retention,
            start_offset: offsets.start,
            end_offset: offsets.end,
            groups: topic.groups.iter().map(describe).collect(),
        })
    }

    pub(super) fn write_topic_record(
        &mut self,
        cx: &mut Context,
        record: TopicRecord,
        purpose: Purpose,
    ) -> Result<()> {
        if let TopicRecord::Group { topic, name, .. } = record
            && let Some(TopicState { groups, .. }) = self.topics.by_number.get(&topic)
            && !groups.contains_key(name)
        {
            Caps::check("groups", groups.len() + 1, self.policy.caps.groups)?;
        }
        cx.journal.reserve(bound::TOPIC_RECORD, purpose)?;
        self.emit(cx, Record::Topic(record));
        Ok(())
    }

    pub(super) fn apply_topic_record(&mut self, record: TopicRecord, placement: Placement) {
        match record {
            TopicRecord::Topic { number, name, retention } => {
                let topic = self.topics.get_or_unnamed(number);
                (topic.name, topic.retention) = (name.into(), retention);
                self.usage.add(placement);
                self.usage.subtract(std::mem::replace(&mut topic.placement, placement));
                let namesake = self.topics.names.insert(name.into(), number);
                // Only a repair that dropped its deletion can have left one.
                if let Some(deleted) = namesake.filter(|old| *old != number) {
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
                topic.groups.values().for_each(|group| self.usage.subtract(group.placement));
            }
            TopicRecord::Group { topic, name, cursor } => {
                let groups = &mut self.topics.get_or_unnamed(topic).groups;
                if !groups.contains_key(name) {
                    groups.insert(name.into(), GroupState::new(cursor, self.next_token));
                }
                let group = groups.get_mut(name).expect("just made");
                group.cursor = cursor;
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
