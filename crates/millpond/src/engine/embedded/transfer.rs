//! The embedded engine's side of export and import.

use std::ops::Range;
use std::sync::Arc;

use async_trait::async_trait;
use millpond_core::Progress;
use millpond_core::export::{BundleLine, ExportedStatus, Line, MemberLine, Output};
use millpond_core::internal::*;
use millpond_machine::{Snapshot, SnapshotEntry};

use super::bodies::Bodies;
use super::topics::TopicLog;
use super::{Embedded, blocking};
use crate::engine::import::Restore;
use crate::engine::stage::Clock;
use crate::engine::{Chunks, reader_left};
use crate::{NewMessage, NewSchedule, Result, Schema, Timestamp, Topic};

const EVENTS_AT_ONCE: u64 = 1000;

impl Embedded {
    pub(super) async fn export_to(&self, chunks: Chunks) -> Result<()> {
        let taken = self.shared().durably(|state| {
            let snapshot = state.machine.snapshot();
            let logs = snapshot.topics.iter().map(|(number, _)| state.topic_logs[number].clone());
            let logs: Vec<_> = logs.map(|log| (log.end(), log)).collect();
            Ok((snapshot, Bodies::pin_all(state), logs))
        });
        let (snapshot, bodies, logs) = taken.await?;
        let exporter =
            Exporter { output: Output::start(), chunks, clock: self.shared().clock.clone() };
        blocking(move || exporter.write(snapshot, bodies, logs)).await
    }
}

struct Exporter {
    output: Output,
    chunks: Chunks,
    clock: Clock,
}

impl Exporter {
    fn write(
        mut self,
        snapshot: Snapshot,
        bodies: Bodies,
        logs: Vec<(u64, Arc<TopicLog>)>,
    ) -> Result<()> {
        for validator in snapshot.schemas {
            self.add(|output| output.schema(validator.schema.clone()))?;
        }
        let bundles: Vec<_> = snapshot.bundles.iter().map(|(line, _)| line.name.clone()).collect();
        for (bundle, members) in snapshot.bundles {
            self.add(|output| output.line(Line::Bundle(bundle.clone())))?;
            for member in members {
                let line = MemberLine::new(&bundle.name, member.position, member.read(&bodies)?);
                self.add(|output| output.line(Line::Member(line)))?;
            }
        }
        for (queue, mut messages) in snapshot.queues {
            let name = queue.name.clone();
            self.add(|output| output.queue(queue))?;
            SnapshotEntry::sort(&mut messages);
            for message in messages {
                let line = message.read(&name, &bodies)?;
                self.add(|output| output.line(Line::Message(line.into())))?;
            }
        }
        drop(bodies);
        for name in bundles {
            self.add(|output| output.line(Line::BundleEnd { name }))?;
        }
        for ((_, mut topic), (end, log)) in snapshot.topics.into_iter().zip(logs) {
            let lowest = topic.groups.iter().map(|group| group.cursor).min().unwrap_or(u64::MAX);
            let extent = log.extent(topic.retention, self.clock.now());
            let start = extent.start_for(topic.retention, lowest).min(end);
            topic.start_offset = start;
            for group in &mut topic.groups {
                group.skipped += start.saturating_sub(group.cursor);
            }
            self.add(|output| output.topic(&topic))?;
            self.events(&topic, &log, topic.start_offset..end)?;
            self.add(Output::end_topic)?;
        }
        for schedule in snapshot.schedules {
            self.add(|output| schedule.export(output))?;
        }
        self.chunks.blocking_send(self.output.finish()).map_err(reader_left)
    }

    fn events(&mut self, topic: &Topic, log: &TopicLog, mut offsets: Range<u64>) -> Result<()> {
        while !offsets.is_empty() {
            let end = offsets.end.min(offsets.start + EVENTS_AT_ONCE);
            let fetched = log.fetch(std::iter::once(offsets.start..end))?;
            for event in fetched.events {
                self.add(|output| output.event(&topic.name, event))?;
            }
            offsets.start = end.min(fetched.stopped_at);
        }
        Ok(())
    }

    fn add(&mut self, write: impl FnOnce(&mut Output)) -> Result<()> {
        write(&mut self.output);
        self.output
            .chunk()
            .map_or(Ok(()), |chunk| self.chunks.blocking_send(chunk).map_err(reader_left))
    }
}

#[async_trait]
impl Restore for Embedded {
    async fn restore_messages(
        &self,
        queue: &str,
        messages: Vec<(NewMessage, ExportedStatus)>,
    ) -> Result<u64> {
        self.shared().call(|machine, cx| machine.restore(cx, queue, &messages)).await
    }

    async fn restore_bundle(&self, bundle: BundleLine) -> Result<()> {
        self.shared().call(|machine, cx| machine.restore_bundle(cx, bundle)).await
    }

    async fn restore_members(&self, bundle: &str, members: Vec<MemberLine>) -> Result<()> {
        self.shared().call(|machine, cx| machine.restore_members(cx, bundle, &members)).await
    }

    async fn finish_bundle(&self, bundle: &str) -> Result<()> {
        self.shared().call(|machine, cx| machine.finish_bundle_import(cx, bundle)).await
    }

    async fn restore_events(
        &self,
        topic: &str,
        offset: u64,
        events: Vec<(NewMessage, Timestamp)>,
    ) -> Result<()> {
        let found = self.shared().locked(|state| {
            state.run(|machine, cx| machine.note_import(cx, topic))?;
            state.find_topic(topic).ok_or_else(|| Topic::not_found(topic))
        })?;
        self.shared().record_durable(found.info.location).await?;
        let events = events.iter().map(|(message, created_at)| (message, *created_at));
        found.log.append(events, Some(offset))?.ok_or_else(|| Topic::not_found(topic))?;
        found.note_write(self.shared());
        found.log.durable().await
    }

    async fn open_dead_letter_queue(&self, queue: &str) -> Result<()> {
        self.shared().call(|machine, cx| machine.open_dead_letter_queue(cx, queue)).await
    }

    async fn restore_skipped(&self, topic: &str, group: &str, total: u64) -> Result<()> {
        let restored = self.shared().call(|machine, cx| {
            let found = machine.find_topic(topic).ok_or_else(|| Topic::not_found(topic))?;
            machine.restore_skipped(cx, (found.number, group), total)
        });
        restored.await
    }

    async fn restore_schema(&self, schema: Schema) -> Result<()> {
        self.shared().call(|machine, cx| machine.restore_schema(cx, &schema)).await
    }

    async fn restore_schedule(
        &self,
        name: &str,
        plan: NewSchedule,
        progress: Progress,
    ) -> Result<()> {
        self.shared().call(|machine, cx| machine.restore_schedule(cx, name, plan, progress)).await
    }
}
