//! Imports the lines of an export into a directory or a database. Each step is safe to repeat.

use async_trait::async_trait;
use millpond_core::export::{
    self, BundleLine, EventLine, ExportedStatus, Line, MemberLine, MessageLine,
};
use millpond_core::internal::*;
use millpond_core::operations::*;
use millpond_core::{DEAD_LETTER_ENDING, Progress, SchemaName, check};
use millpond_schema::{NewSchema, Validator};

use super::{Engine, blocking};
use crate::{
    Error, ErrorCode, GroupChange, NewMessage, NewSchedule, Poll, Result, Schema, Seek, Timestamp,
};

/// The engine calls that an import needs beyond the ordinary ones.
#[async_trait]
pub trait Restore: Engine + LocalOperations {
    /// Stores the messages whose ids the queue does not know, and returns how many those are.
    async fn restore_messages(
        &self,
        queue: &str,
        messages: Vec<(NewMessage, ExportedStatus)>,
    ) -> Result<u64>;
    /// Stores a bundle unless it is here already, and holds its followers until
    /// [`Self::finish_bundle`]. It fails if another bundle has the name.
    async fn restore_bundle(&self, bundle: BundleLine) -> Result<()>;

    /// Stores those of a bundle's members that it does not have.
    async fn restore_members(&self, bundle: &str, members: Vec<MemberLine>) -> Result<()>;

    async fn finish_bundle(&self, bundle: &str) -> Result<()>;

    /// Appends events from `offset` on, which can leave a gap. It fails if the topic's end is
    /// already past `offset`.
    async fn restore_events(
        &self,
        topic: &str,
        offset: u64,
        events: Vec<(NewMessage, Timestamp)>,
    ) -> Result<()>;
    /// Creates a queue if need be, whatever `allowed_queues` says.
    async fn open_dead_letter_queue(&self, queue: &str) -> Result<()>;
    /// Raises a group's total of skipped messages to `total`.
    async fn restore_skipped(&self, topic: &str, group: &str, total: u64) -> Result<()>;
    /// Stores a version of a schema, unless that version exists.
    async fn restore_schema(&self, schema: Schema) -> Result<()>;
    /// Stores a schedule with its progress, unless a schedule of that name exists.
    async fn restore_schedule(
        &self,
        name: &str,
        plan: NewSchedule,
        progress: Progress,
    ) -> Result<()>;
}

/// Imports `lines`, and returns how many messages and events were new. After an error, all lines up
/// to some point are stored.
pub async fn import(engine: &dyn Restore, lines: Vec<Line>) -> Result<u64> {
    let mut lines = lines.into_iter().peekable();
    let mut added = 0;
    while let Some(line) = lines.next() {
        match line {
            Line::Message(first) => {
                let queue = first.queue.clone();
                let mut run = vec![*first];
                while let Some(Line::Message(next)) =
                    lines.next_if(|next| matches!(next, Line::Message(next) if next.queue == queue))
                {
                    run.push(*next);
                }
                check::queue(&queue)?;
                let run = run.into_iter().map(MessageLine::into_parts).collect::<Result<_>>()?;
                added += engine.restore_messages(&queue, run).await?;
            }
            Line::Member(first) => {
                let bundle = first.bundle.clone();
                let mut run = vec![first];
                while let Some(Line::Member(next)) = lines
                    .next_if(|next| matches!(next, Line::Member(next) if next.bundle == bundle))
                {
                    run.push(next);
                }
                run.iter().try_for_each(MemberLine::check)?;
                engine.restore_members(&bundle, run).await?;
            }
            Line::Event(first) => {
                let topic = first.topic.clone();
                let offset = first.offset;
                let mut run = vec![first];
                while let Some(Line::Event(next)) = lines.next_if(|next| {
                    matches!(next, Line::Event(next) if next.topic == topic && next.offset.checked_sub(offset) == Some(run.len() as u64))
                }) {
                    run.push(next);
                }
                added += import_events(engine, &topic, offset, run).await?;
            }
            other => import_one(engine, other).await?,
        }
    }
    Ok(added)
}

async fn import_one(engine: &dyn Restore, line: Line) -> Result<()> {
    match line {
        Line::MillpondExport { version } => export::check_version(version)?,
        Line::Schema { name, version, created_at, schema } => {
            import_schema(engine, Validator::new(&name, version, created_at, &schema).schema)
                .await?;
        }
        Line::Queue { name, paused, settings } => {
            check::queue(&name)?;
            if name.ends_with(DEAD_LETTER_ENDING) {
                engine.open_dead_letter_queue(&name).await?;
            }
            let mut settings = *settings;
            if let Some(queue) = if_found(engine.perform(ShowQueue::new(&name)).await)? {
                let has_finished = engine.perform(CountFinished::new(&name)).await? != [0, 0];
                settings = export::sparing_messages(
                    settings,
                    &queue.settings,
                    queue.counts,
                    has_finished,
                )?;
            }
            if engine.perform(ConfigureQueue::new(&name, settings)).await?.paused != paused {
                match paused {
                    true => engine.perform(PauseQueue::new(&name)).await?,
                    false => engine.perform(ResumeQueue::new(&name)).await?,
                };
            }
        }
        Line::Topic { name, retention, start_offset } => {
            check::topic(&name)?;
            let retention = retention.upgraded();
            let start_offset = checked_offset(start_offset)?;
            let present = engine.perform(ShowTopic::new(&name)).await;
            let retention = match if_found(present)?.filter(|it| it.start_offset < it.end_offset) {
                Some(topic) if topic.end_offset < start_offset => {
                    return Err(conflict(&format!("topic {name:?}")));
                }
                Some(topic) => export::sparing_events(retention, &topic)?,
                None => retention,
            };
            if engine.perform(ConfigureTopic::new(&name, retention)).await?.end_offset
                < start_offset
            {
                engine.restore_events(&name, start_offset, Vec::new()).await?;
            }
        }
        Line::Group { topic, name, cursor, skipped, settings } => {
            check::group(&topic, &name)?;
            settings.check()?;
            let present = engine.perform(ShowTopic::new(&topic)).await?;
            engine
                .perform(StartGroup::new(
                    &topic,
                    &name,
                    Seek::Offset(cursor.min(present.end_offset)),
                ))
                .await?;
            // An existing group keeps its settings, unless they are the defaults: an interrupted
            // import may have created the group without configuring it.
            let old = present.groups.iter().find(|group| group.name == name);
            let is_unset = old.is_none_or(|old| old.settings.are_default(&topic, &name));
            if is_unset && settings != GroupChange::new() {
                engine.perform(ConfigureGroup::new(&topic, &name, settings)).await?;
            }
            if skipped > 0 {
                engine.restore_skipped(&topic, &name, checked_offset(skipped)?).await?;
            }
        }
        Line::Schedule { name, plan, progress, both_days } => {
            let plan = if both_days { *plan } else { plan.with_either_day() };
            check::schedule(&name)?;
            plan.check()?;
            progress.check()?;
            let plan = blocking(move || plan.timing().check().map(|()| plan)).await?;
            engine.restore_schedule(&name, plan, progress).await?;
        }
        Line::Bundle(bundle) => {
            bundle.check()?;
            engine.restore_bundle(bundle).await?;
        }
        Line::BundleEnd { name } => {
            check::bundle(&name)?;
            engine.finish_bundle(&name).await?;
        }
        Line::Message(_) | Line::Member(_) | Line::Event(_) | Line::End(_) => {}
    }
    Ok(())
}

fn if_found<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.code() == ErrorCode::NotFound => Ok(None),
        found => found.map(Some),
    }
}

/// Refuses an offset that is too large for any topic to have reached.
fn checked_offset(offset: u64) -> Result<u64> {
    if offset > 1 << 53 {
        Err(Error::invalid(format!("no topic reaches the offset {offset}")))
    } else {
        Ok(offset)
    }
}

/// Stores a schema's version if it is the next one, and fails if the stored version differs.
async fn import_schema(engine: &dyn Restore, wanted: Schema) -> Result<()> {
    let name = wanted.name.clone();
    let version = wanted.version;
    let exported = wanted.clone();
    SchemaName::check_bare(&name)?;
    let json = blocking(move || NewSchema::restore(&exported)).await?;
    let latest =
        if_found(engine.perform(ShowSchema::new(&name)).await)?.map_or(0, |latest| latest.version);
    if version == latest + 1 {
        let mut wanted = wanted;
        wanted.schema = json.as_str().into();
        engine.restore_schema(wanted).await?;
    }
    if !json.repeats(&engine.perform(ShowSchema::new(&format!("{name}@{version}"))).await?) {
        return Err(conflict(&format!("version {version} of the schema {name:?}")));
    }
    Ok(())
}

/// Appends the events from `offset` on that the topic lacks, and returns how many those are. Any
/// that it already has must be the same, or skipping them would lose the exported ones.
async fn import_events(
    engine: &dyn Restore,
    topic: &str,
    offset: u64,
    lines: Vec<EventLine>,
) -> Result<u64> {
    check::topic(topic)?;
    let with_time = |line: EventLine| {
        Ok((line.created_at, line.into_message()?)).map(|(time, message)| (message, time))
    };
    let mut events = lines.into_iter().map(with_time).collect::<Result<Vec<_>>>()?;
    let known = engine
        .perform(ShowTopic::new(topic))
        .await?
        .end_offset
        .saturating_sub(checked_offset(offset)?)
        .min(events.len() as u64);
    let mut next = offset;
    let end = offset + known;
    while next < end {
        let stored =
            engine.read(topic, Seek::Offset(next), Poll::new().max((end - next) as usize)).await?;
        for event in stored.messages.iter().filter(|event| event.offset < end) {
            let (message, created_at) = &events[(event.offset - offset) as usize];
            if (message.content().0, *created_at) != (&event.body, event.created_at) {
                return Err(conflict(&format!(
                    "message at offset {} of the topic {topic:?}",
                    event.offset
                )));
            }
        }
        next = stored.next.filter(|after| *after > next).unwrap_or(end);
    }
    events.drain(..known as usize);
    let added = events.len() as u64;
    if added > 0 {
        engine.restore_events(topic, end, events).await?;
    }
    Ok(added)
}

fn conflict(what: &str) -> Error {
    Error::invalid(format!("there is a different {what} here; delete it, or import somewhere else"))
}
