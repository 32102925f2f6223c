//! Stores a broker's policy and defaults in the database, where sends from SQL can see them too.

use super::columns::{self, QueueRow, storable, stored};
use super::connection::Connection;
use super::statement::{Failure, value};
use crate::Result;
use crate::options::PolicyChange;

impl PolicyChange {
    /// Writes the change to the database, and returns the `max_message_size` that is then in force.
    pub(super) async fn store(&self, connection: &mut Connection) -> Result<usize, Failure> {
        connection.run("select millpond._call_repair()", &[]).await?;
        let ([age, bytes], drop_unread) = columns::retention_change(&self.topic_defaults)?;
        let globs = self.allowed_queues.as_ref();
        let globs = globs.map(|globs| globs.iter().map(|glob| storable(glob)).collect::<Vec<_>>());
        let size = self.max_message_bytes.map(|size| size as i64);
        let caps = [
            self.max_queues,
            self.max_topics,
            self.max_groups,
            self.max_schedules,
            self.max_schema_versions,
        ];
        let [queues, topics, groups, schedules, versions] =
            caps.map(|cap| cap.map(|cap| cap.try_into().unwrap_or(i64::MAX)));
        if globs.is_some()
            || drop_unread.is_some()
            || size.or(age).or(bytes).is_some()
            || caps.iter().any(Option::is_some)
        {
            let sql = "update millpond.policy set allowed_queues = coalesce($1, allowed_queues),
                max_message_size = coalesce($2, max_message_size),
                retain_for = millpond._limit($3, retain_for), retain_bytes = millpond._limit($4, retain_bytes),
                max_queues = coalesce($5, max_queues), max_topics = coalesce($6, max_topics),
                max_groups = coalesce($7, max_groups), drop_unread = coalesce($8, drop_unread),
                max_schedules = coalesce($9, max_schedules), max_schema_versions = coalesce($10, max_schema_versions)";
            connection
                .run(
                    sql,
                    &[
                        &globs,
                        &size,
                        &age,
                        &bytes,
                        &queues,
                        &topics,
                        &groups,
                        &drop_unread,
                        &schedules,
                        &versions,
                    ],
                )
                .await?;
        }

        let general = save_defaults(connection, "", |row| row.change(&self.defaults)).await?;
        for (name, change) in self.queue_defaults.iter().rev() {
            let own = |row: &mut QueueRow| {
                row.set_settings(general.settings()?);
                row.change(change)
            };
            save_defaults(connection, &storable(name), own).await?;
        }
        let rows = connection.run("select millpond._call_max_message_size()", &[]).await?;
        Ok(value::<i64>(&rows)? as usize)
    }
}

/// Changes the settings that the queue `name` starts with, and returns them. The empty name stands
/// for all queues that have no defaults of their own.
async fn save_defaults(
    connection: &mut Connection,
    name: &str,
    change: impl FnOnce(&mut QueueRow) -> Result<()>,
) -> Result<QueueRow, Failure> {
    let old: QueueRow =
        stored(value(&connection.run("select millpond._call_defaults($1)", &[&name]).await?)?)?;
    let mut new = old.clone();
    change(&mut new)?;
    // A queue that has no row of its own yet gets one, even if that equals the general defaults.
    if new != old || old.name != name {
        connection
            .run("select millpond._call_save_defaults($1, $2)", &[&name, &new.patch_over(&old)])
            .await?;
    }
    Ok(new)
}
