//! Writes an export, and counts its lines.

use std::cmp::Reverse;
use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::message::is_default;
use super::{EventLine, Line, VERSION};
use crate::internal::*;
use crate::{Event, Group, NewSchedule, Progress, Queue, RetentionChange, Schema, Topic};

const CHUNK_BYTES: usize = 256 << 10;

/// How many lines there are of each kind.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Totals {
    schemas: u64,
    queues: u64,
    messages: u64,
    remembered_ids: u64,
    topics: u64,
    events: u64,
    groups: u64,
    schedules: u64,
    // The command line of version 1 checks this line of a server's export, and refuses counts that
    // it does not know. So these two are written only if there are any.
    #[serde(default, skip_serializing_if = "is_default")]
    bundles: u64,
    #[serde(default, skip_serializing_if = "is_default")]
    members: u64,
}

impl Totals {
    pub fn count(&mut self, line: &Line) {
        *match line {
            Line::Schema { .. } => &mut self.schemas,
            Line::Queue { .. } => &mut self.queues,
            Line::Message(message) if message.remembered => &mut self.remembered_ids,
            Line::Message(_) => &mut self.messages,
            Line::Topic { .. } => &mut self.topics,
            Line::Event(_) => &mut self.events,
            Line::Group { .. } => &mut self.groups,
            Line::Schedule { .. } => &mut self.schedules,
            // A bundle counts at its end, since an import that lacks that line holds its followers.
            Line::BundleEnd { .. } => &mut self.bundles,
            Line::Member(_) => &mut self.members,
            Line::MillpondExport { .. } | Line::Bundle(_) | Line::End(_) => return,
        } += 1;
    }

    /// Returns the number of messages, ids kept only to detect duplicates, and events. An import
    /// skips any of these that the destination already has.
    pub fn messages_and_events(&self) -> u64 {
        self.messages + self.remembered_ids + self.events
    }
}

impl fmt::Display for Totals {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let all = [
            (self.queues, "queue"),
            (self.messages, "message"),
            (self.remembered_ids, "remembered id"),
            (self.bundles, "bundle"),
            (self.members, "member"),
            (self.topics, "topic"),
            (self.events, "event"),
            (self.groups, "group"),
            (self.schedules, "schedule"),
            (self.schemas, "schema version"),
        ];
        let words = |&(count, noun)| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
        let some: Vec<_> = all.iter().filter(|(count, _)| *count > 0).map(words).collect();
        f.write_str(&if some.is_empty() { "nothing".into() } else { some.join(", ") })
    }
}

/// A writer of an export. It hands out the text in chunks of whole lines.
pub struct Output {
    text: Vec<u8>,
    totals: Totals,
    /// The lines of schedules that this release cannot read. They are written last, so that an
    /// import stores everything else before it fails on them.
    unreadable: String,
    /// The current topic's groups that are not written yet, with their cursors. The lowest cursor
    /// is last.
    groups: Vec<(u64, Line)>,
}

impl Output {
    pub fn start() -> Self {
        let mut output = Self {
            text: Vec::new(),
            totals: Totals::default(),
            unreadable: String::new(),
            groups: Vec::new(),
        };
        output.line(Line::MillpondExport { version: VERSION });
        output
    }

    pub fn line(&mut self, line: Line) {
        self.totals.count(&line);
        serde_json::to_writer(&mut self.text, &line).expect("lines have only text keys");
        self.text.push(b'\n');
    }

    pub fn schema(&mut self, Schema { name, version, created_at, schema }: Schema) {
        self.line(Line::Schema { name, version, created_at, schema });
    }

    pub fn queue(&mut self, Queue { name, paused, settings, .. }: Queue) {
        self.line(Line::Queue { name, paused, settings: Box::new((&settings).into()) });
    }

    /// Begins a topic. Call [`Self::event`] for each of its events, and then [`Self::end_topic`].
    pub fn topic(&mut self, topic: &Topic) {
        let retention = RetentionChange::new().retain_for(topic.retention.retain_for);
        let retention = retention.retain_bytes(topic.retention.retain_bytes);
        let retention = retention.drop_unread(topic.retention.drop_unread);
        self.line(Line::Topic {
            name: topic.name.clone(),
            retention,
            start_offset: topic.start_offset,
        });
        for Group { name, cursor, skipped, settings, .. } in topic.groups.iter().rev().cloned() {
            // If the cursor is before the topic's start, the importing broker will count the
            // messages between the two as skipped. Subtract them here, so that they are not counted
            // twice.
            let skipped = skipped.saturating_sub(topic.start_offset.saturating_sub(cursor));
            let topic = topic.name.clone();
            let settings = settings.into();
            self.groups.push((cursor, Line::Group { topic, name, cursor, skipped, settings }));
        }
        self.groups.sort_by_key(|(cursor, _)| Reverse(*cursor));
    }

    /// Writes an event, after any group whose first unread event it is. If a group came earlier,
    /// its cursor would be past the importing topic's end. If it came later, retention could drop
    /// the event before the group was there to keep it.
    pub fn event(&mut self, topic: &str, event: Event) {
        self.groups_up_to(event.offset);
        self.line(Line::Event(EventLine::new(topic, event)));
    }

    pub fn end_topic(&mut self) {
        self.groups_up_to(u64::MAX);
    }

    fn groups_up_to(&mut self, offset: u64) {
        while let Some((_, group)) = self.groups.pop_if(|(cursor, _)| *cursor <= offset) {
            self.line(group);
        }
    }

    pub fn schedule(&mut self, name: String, plan: NewSchedule, progress: Progress) {
        let both_days = plan.parts().timing.needs_both_days();
        self.line(Line::Schedule { name, plan: Box::new(plan), progress, both_days });
    }

    pub fn unreadable_schedule(&mut self, name: &str, plan: Value, progress: Value) {
        self.totals.schedules += 1;
        let line = json!({"schedule": {"name": name, "plan": plan, "progress": progress}});
        self.unreadable += &format!("{line}\n");
    }

    /// Takes the text written so far, if there is enough of it for a chunk.
    pub fn chunk(&mut self) -> Option<Vec<u8>> {
        let next = || Vec::with_capacity(CHUNK_BYTES + CHUNK_BYTES / 8);
        (self.text.len() >= CHUNK_BYTES).then(|| std::mem::replace(&mut self.text, next()))
    }

    pub fn finish(mut self) -> Vec<u8> {
        self.text.extend_from_slice(self.unreadable.as_bytes());
        self.line(Line::End(self.totals));
        self.text
    }
}
