//! The defaults and `allowed_queues` live in the database, where SQL's own sends can see them.

use millpond_core::columns::{self, QueueRow, storable, stored};

use super::pool::Pool;
use super::statement::value;
use crate::Result;
use crate::options::PolicyChange;

impl PolicyChange {
    pub(super) async fn store(&self, pool: &Pool) -> Result<()> {
        let [age, bytes] = columns::retention_change(&self.topic_defaults)?;
        let globs = self.allowed_queues.as_ref();
        let globs = globs.map(|globs| globs.iter().map(|glob| storable(glob)).collect::<Vec<_>>());
        let size = self.max_message_bytes.map(|size| size as i64);
        let [queues, topics, groups] = [self.max_queues, self.max_topics, self.max_groups]
            .map(|cap| cap.map(|cap| cap.try_into().unwrap_or(i64::MAX)));
        if globs.is_some() || size.or(age).or(bytes).or(queues).or(topics).or(groups).is_some() {
            let sql = "update millpond.policy set allowed_queues = coalesce($1, allowed_queues),
                max_message_size = coalesce($2, max_message_size),
                retain_for = millpond._limit($3, retain_for), retain_bytes = millpond._limit($4, retain_bytes),
                max_queues = coalesce($5, max_queues), max_topics = coalesce($6, max_topics),
                max_groups = coalesce($7, max_groups)";
            pool.run(sql, &[&globs, &size, &age, &bytes, &queues, &topics, &groups]).await?;
        }

        let sql = "select to_jsonb(d)::text from millpond.defaults d where name = ''";
        let old: QueueRow = stored(value(&pool.run(sql, &[]).await?)?)?;
        let mut general = old.clone();
        general.change(&self.defaults)?;
        let mut changed = Vec::from_iter((general != old).then(|| general.clone()));
        for (name, change) in self.queue_defaults.iter().rev() {
            let mut own = general.clone();
            own.name = storable(name);
            own.change(change)?;
            changed.push(own);
        }
        for row in changed {
            pool.run(
                "select millpond._call_save_defaults($1)",
                &[&serde_json::json!(row).to_string()],
            )
            .await?;
        }
        Ok(())
    }
}

pub async fn max_message_bytes(pool: &Pool) -> Result<usize> {
    let rows = pool.run("select max_message_size from millpond.policy", &[]).await?;
    Ok(value::<i64>(&rows)? as usize)
}
