//! Checks the bodies that SQL has sent to a queue with a schema, before a worker sees them.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::Arc;

use millpond_schema::Validator;
use parking_lot::Mutex;

use super::Database;
use super::allowance::JOB_LOCK_TIMEOUT;
use super::columns::storable;
use super::schema_row::{SCHEMA, schema_from};
use crate::engine::checking;
use crate::{Delivery, Result};

/// The most schema versions that are cached. Few are in use at a time, and one that is forgotten
/// only has to be compiled again.
const MOST_KEPT: usize = 256;

/// A cache of compiled schema versions, by their serial numbers, which are never reused.
#[derive(Default)]
pub struct Versions(Mutex<HashMap<i64, Arc<Validator>>>);

impl Database {
    /// Checks each job against the schema version that its entry in `serials` names, if any. Makes
    /// those that fail dead, and removes them from `jobs`.
    pub(super) async fn refuse_mismatches(
        &self,
        queue: &str,
        jobs: &mut Vec<Delivery>,
        serials: &[Option<i64>],
    ) -> Result<()> {
        let mut versions = HashMap::new();
        let mut checks = Vec::new();
        for (job, serial) in jobs.iter().zip(serials) {
            let Some(serial) = *serial else { continue };
            if let Entry::Vacant(vacant) = versions.entry(serial) {
                vacant.insert(self.version(serial).await?);
            }
            let check = |version| (version, job.body.clone(), job.receipt.clone());
            checks.extend(versions[&serial].clone().map(check));
        }
        let mismatches = checking(move || {
            let mismatch = |(version, body, receipt): (Arc<Validator>, Vec<u8>, String)| {
                Some((receipt, storable(&version.check_body(&body).err()?.to_string())))
            };
            Ok(checks.into_iter().filter_map(mismatch).collect::<HashMap<_, _>>())
        });
        let mismatches = mismatches.await?;
        if mismatches.is_empty() {
            return Ok(());
        }
        let refused =
            jobs.iter().filter_map(|job| Some((&*job.receipt, &**mismatches.get(&job.receipt)?)));
        let (receipts, errors): (Vec<_>, Vec<_>) = refused.unzip();
        let sql = "select millpond._call_refuse($1, $2, $3, $4)";
        self.pool.run(sql, &[JOB_LOCK_TIMEOUT, &queue, &receipts, &errors]).await?;
        jobs.retain(|job| !mismatches.contains_key(&job.receipt));
        // The dead jobs have freed their keys, and their places under a limit.
        self.waiters.wake_queue(queue);
        Ok(())
    }

    /// Returns the schema version with this serial number, or `None` if it has been deleted. Only a
    /// schema that no queue names can be deleted.
    async fn version(&self, serial: i64) -> Result<Option<Arc<Validator>>> {
        if let Some(known) = self.versions.0.lock().get(&serial) {
            return Ok(Some(known.clone()));
        }
        let sql = format!("select {SCHEMA} from millpond._call_schema_by_serial($1)");
        let found = self.pool.run(&sql, &[&serial]).await?.first().map(schema_from).map(Arc::new);
        let mut known = self.versions.0.lock();
        if known.len() >= MOST_KEPT {
            known.clear();
        }
        known.extend(found.clone().map(|version| (serial, version)));
        Ok(found)
    }
}
