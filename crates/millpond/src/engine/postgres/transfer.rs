//! Export and import.

use std::collections::HashMap;
use std::pin::pin;

use async_trait::async_trait;
use futures_util::TryStreamExt;
use millpond_core::Progress;
use millpond_core::export::{
    BundleLine, ExportedStatus, Line, MemberLine, Output, bundle_conflict,
};
use millpond_core::stored::StoredSchedule;
use tokio_postgres::types::Type;
use tokio_postgres::{Client, Row};

use super::Postgres;
use super::allowance::LOCK_TIMEOUT;
use super::columns::{self, MessageColumns, QueueRow, stored};
use super::schema_row::{SCHEMA, schema_from};
use super::script::VERSION;
use super::statement::{self, Failure, value};
use crate::engine::import::Restore;
use crate::engine::{Chunks, reader_left};
use crate::{NewMessage, NewSchedule, Result, Schema, Timestamp, Topic};

/// Begins the export's transaction. All its statements see one snapshot, however long the export's
/// reader takes.
const BEGIN: &str = "begin isolation level repeatable read read only;
    set local search_path = millpond, pg_temp; set local statement_timeout = 0;
    set local max_parallel_workers_per_gather = 0";

impl Postgres {
    pub(super) async fn export_to(&self, chunks: Chunks) -> Result<()> {
        let connection = self.database.pool.connect().await?;
        let written =
            Writer { client: &connection.client, output: Output::start(), chunks }.write().await;
        connection.close().await;
        Ok(written?)
    }
}

struct Writer<'a> {
    client: &'a Client,
    output: Output,
    chunks: Chunks,
}

impl Writer<'_> {
    async fn write(mut self) -> Result<(), Failure> {
        self.client.batch_execute(&format!("{BEGIN}; table millpond.serves_{VERSION}")).await?;
        let mut schemas = HashMap::new();
        let all =
            format!("select {SCHEMA}, serial from schemas where name > $1 order by name, version");
        self.each(&all, "", |output, row| {
            let version = schema_from(row);
            output.schema(version.schema.clone());
            schemas.insert(row.get(4), version);
            Ok(())
        })
        .await?;

        let bundles = self.bundles().await?;
        for row in statement::run(self.client, "select _export_settings()", &[]).await? {
            let queue = stored::<QueueRow>(row.get(0))?.into_queue()?;
            let name = &queue.name.clone();
            self.output.queue(queue);
            let write = |output: &mut Output, row: &Row| {
                let line = columns::message_line(
                    name,
                    row.get(0),
                    row.get::<_, Option<_>>(1).unwrap_or_default(),
                    &schemas,
                )?;
                output.line(Line::Message(line.into()));
                Ok(())
            };
            self.each("select * from _export_messages($1)", name, write).await?;
        }

        for name in bundles {
            self.output.line(Line::BundleEnd { name });
        }
        for row in statement::run(self.client, "select _export_topics()", &[]).await? {
            let topic: Topic = stored(row.get(0))?;
            self.output.topic(&topic);
            let write = |output: &mut Output, row: &Row| {
                let event = columns::event(
                    (row.get(0), row.get(1)),
                    row.get(2),
                    row.get(3),
                    row.get(4),
                    String::new(),
                )?;
                if event.offset >= topic.start_offset {
                    output.event(&topic.name, event);
                }
                Ok(())
            };
            self.each("select * from _export_events($1)", &topic.name, write).await?;
            self.output.end_topic();
        }

        let write = |output: &mut Output, row: &Row| {
            StoredSchedule::read(row.get(0), row.get(1), row.get(2)).export(output);
            Ok(())
        };
        self.each(
            "select name, plan, progress from schedules where name > $1 order by name",
            "",
            write,
        )
        .await?;
        self.client.batch_execute("commit").await?;
        Ok(self.chunks.send(self.output.finish()).await.map_err(reader_left)?)
    }

    /// Writes the bundles with their members, and returns their names.
    async fn bundles(&mut self) -> Result<Vec<String>, Failure> {
        let mut names = Vec::new();
        for row in statement::run(self.client, "select * from _export_bundles()", &[]).await? {
            let name: String = row.get(0);
            self.output.line(Line::Bundle(BundleLine {
                name: name.clone(),
                created_at: columns::time(row.get(1)),
                queues: row.get(2),
                followed: row.get(3),
                ended_at: row.get::<_, Option<_>>(4).map(columns::time),
            }));
            let write = |output: &mut Output, row: &Row| {
                output.line(Line::Member(MemberLine {
                    bundle: name.clone(),
                    position: row.get::<_, i64>(0) as u64,
                    queue: row.get(1),
                    id: row.get(2),
                    done: row.get(3),
                    result: columns::json(row.get(4))?,
                }));
                Ok(())
            };
            self.each("select * from _export_members($1)", &name, write).await?;
            names.push(name);
        }
        Ok(names)
    }

    /// Passes each row of a query to `write`. Rows are fetched as the output is sent, so the
    /// export's reader sets the pace.
    async fn each(
        &mut self,
        sql: &str,
        name: &str,
        mut write: impl FnMut(&mut Output, &Row) -> Result<()>,
    ) -> Result<(), Failure> {
        let mut rows = pin!(self.client.query_typed_raw(sql, [(name, Type::TEXT)]).await?);
        while let Some(row) = rows.try_next().await? {
            write(&mut self.output, &row)?;
            if let Some(chunk) = self.output.chunk() {
                self.chunks.send(chunk).await.map_err(reader_left)?;
            }
        }
        Ok(())
    }
}

#[async_trait]
impl Restore for Postgres {
    async fn restore_messages(
        &self,
        queue: &str,
        messages: Vec<(NewMessage, ExportedStatus)>,
    ) -> Result<u64> {
        let statuses = columns::statuses(&messages);
        let new =
            MessageColumns::new(&messages.iter().map(|(message, _)| message).collect::<Vec<_>>());
        let sql =
            "select millpond._call_restore($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12)";
        #[rustfmt::skip]
        let parameters: &statement::Parameters = &[
            LOCK_TIMEOUT, &queue, &statuses, &new.bodies, &new.are_text, &new.ids, &new.keys,
            &new.content_types, &new.headers, &new.priorities, &new.max_attempts, &new.leases,
        ];
        self.run_counted(queue, sql, parameters).await
    }

    async fn restore_bundle(&self, bundle: BundleLine) -> Result<()> {
        let BundleLine { name, created_at, queues, followed, ended_at } = bundle;
        let millis = |time: Timestamp| time.unix_millis() as i64;
        let sql = "select millpond._call_restore_bundle($1, $2, $3, $4, $5)";
        let parameters: &statement::Parameters =
            &[&name, &millis(created_at), &queues, &followed, &ended_at.map(millis)];
        let is_ours: bool = value(&self.run_long(sql, parameters).await?)?;
        if is_ours { Ok(()) } else { Err(bundle_conflict(&name)) }
    }

    async fn restore_members(&self, bundle: &str, members: Vec<MemberLine>) -> Result<()> {
        let rows = members.iter().map(|it| {
            (
                it.position as i64,
                &*it.queue,
                &*it.id,
                it.done,
                it.result.as_ref().map(|it| it.as_str()),
            )
        });
        let (positions, queues, ids, are_done, results): (Vec<_>, Vec<_>, Vec<_>, Vec<_>, Vec<_>) =
            rows.collect();
        let sql = "select millpond._call_restore_members($1, $2, $3, $4, $5, $6)";
        self.run_long(sql, &[&bundle, &positions, &queues, &ids, &are_done, &results])
            .await
            .map(drop)
    }

    async fn finish_bundle(&self, bundle: &str) -> Result<()> {
        self.run("select millpond._call_finish_bundle($1, $2)", &[LOCK_TIMEOUT, &bundle])
            .await
            .map(drop)
    }

    async fn restore_events(
        &self,
        topic: &str,
        offset: u64,
        events: Vec<(NewMessage, Timestamp)>,
    ) -> Result<()> {
        let times: Vec<_> = events.iter().map(|(_, time)| time.unix_millis() as i64).collect();
        let new =
            MessageColumns::new(&events.iter().map(|(message, _)| message).collect::<Vec<_>>());
        let sql = "select millpond._call_restore_events($1, $2, $3, $4, $5, $6, $7)";
        self.run_long(
            sql,
            &[
                LOCK_TIMEOUT,
                &topic,
                &(offset as i64),
                &times,
                &new.bodies,
                &new.content_types,
                &new.headers,
            ],
        )
        .await?;
        self.database.waiters.wake_topic(topic);
        Ok(())
    }

    async fn open_dead_letter_queue(&self, queue: &str) -> Result<()> {
        self.run("select millpond._call_open_dead_letter_queue($1)", &[&queue]).await.map(drop)
    }

    async fn restore_skipped(&self, topic: &str, group: &str, total: u64) -> Result<()> {
        let sql = "select millpond._call_restore_skipped($1, $2, $3, $4)";
        self.run(sql, &[LOCK_TIMEOUT, &topic, &group, &(total as i64)]).await.map(drop)
    }

    async fn restore_schema(
        &self,
        Schema { name, version, created_at, schema, .. }: Schema,
    ) -> Result<()> {
        let sql = "select version from millpond._call_add_schema($1, $2, $3, $4)";
        self.run(sql, &[&name, &(version as i32), &(created_at.unix_millis() as i64), &schema])
            .await
            .map(drop)
    }

    async fn restore_schedule(
        &self,
        name: &str,
        plan: NewSchedule,
        progress: Progress,
    ) -> Result<()> {
        self.database.save(name, None, progress.next_run, Some(&plan), &progress, None).await?;
        self.database.schedule_changed.notify_one();
        Ok(())
    }
}
