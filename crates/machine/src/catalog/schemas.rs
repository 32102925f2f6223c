//! The schema registry. Checking bodies is slow, so the machine only says which schemas to check
//! them against, and the engine does that outside the lock.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::{Arc, OnceLock};

use millpond_core::internal::*;
use millpond_core::{Caps, Commit, NewSchedule, Page, Result, Schema, SchemaName};
use millpond_schema::{Checks, NewSchema, Validator};

use crate::journal::Purpose;
use crate::journal::record::{Location, Placement, Record, SchemaRecord};
use crate::{Context, Machine};

/// The versions of each schema, by its name. Every schema here has at least one version.
#[derive(Default)]
pub struct Schemas(BTreeMap<String, BTreeMap<u32, (Arc<Validator>, Placement)>>);

/// The check of a schedule's message against one version of a schema. Its result is kept for all
/// runs, so that the engine can work it out once, outside the lock.
pub struct ScheduleCheck {
    plan: Arc<NewSchedule>,
    validator: Arc<Validator>,
    result: OnceLock<Result<()>>,
}

impl ScheduleCheck {
    /// Returns the result of the check. The first call works it out, and can take long.
    pub fn run(&self) -> Result<()> {
        self.result
            .get_or_init(|| self.validator.check_body(&self.plan.parts().message.parts().body))
            .clone()
    }

    pub(crate) fn has_run(&self) -> bool {
        self.result.get().is_some()
    }
}

impl Schemas {
    pub fn is_live(&self, record: &SchemaRecord, at: Location) -> bool {
        let SchemaRecord::Version { name, version, .. } = record else { return false };
        let found = self.0.get(*name).and_then(|versions| versions.get(version));
        found.is_some_and(|(_, placement)| placement.location == at)
    }

    /// Returns every version of every schema, ordered by name and version.
    pub fn all(&self) -> impl Iterator<Item = &Arc<Validator>> {
        self.0.values().flat_map(BTreeMap::values).map(|(validator, _)| validator)
    }

    pub fn find(&self, name: &str) -> Result<&Arc<Validator>> {
        let wanted = SchemaName::parse(name)?;
        let found = self.0.get(wanted.name).and_then(|versions| match wanted.version {
            Some(version) => versions.get(&version),
            None => versions.values().next_back(),
        });
        found.map(|(validator, _)| validator).ok_or_else(|| wanted.not_found())
    }
}

impl Machine {
    pub fn schema(&self, name: &str) -> Result<Schema> {
        Ok(self.schemas.find(name)?.schema.clone())
    }

    /// Returns a page with the latest version of each schema, in the order of their names.
    pub fn schemas(&self, after: Option<&str>, limit: usize) -> Page<Schema> {
        let all = self.schemas.0.range::<str, _>((after.map_or(Unbounded, Excluded), Unbounded));
        let latest = all.filter_map(|(_, versions)| versions.values().next_back());
        let latest = latest.map(|(validator, _)| validator.schema.clone());
        Page::fill(latest, limit, |found| found.schema.len(), |s| s.name.clone())
    }

    /// Adds a version, unless the latest is the same.
    pub fn register_schema(
        &mut self,
        cx: &mut Context,
        name: &str,
        new: &NewSchema,
    ) -> Result<Schema> {
        let latest = self.schema(name).ok();
        if !latest.as_ref().is_some_and(|latest| new.repeats(latest)) {
            self.check_room_for_schema()?;
            let version = latest.map_or(1, |latest| latest.version + 1);
            let record =
                SchemaRecord::Version { name, version, created_at: cx.now, json: new.as_str() };
            self.write(cx, Record::Schema(record), Purpose::Grow)?;
        }
        self.schema(name)
    }

    pub(crate) fn check_room_for_schema(&self) -> Result<()> {
        let count: usize = self.schemas.0.values().map(BTreeMap::len).sum();
        Caps::check("schema_versions", count + 1, self.policy.caps.schema_versions)
    }

    /// Removes all versions, and returns the latest.
    pub fn delete_schema(&mut self, cx: &mut Context, name: &str) -> Result<Schema> {
        let latest = self.schema(name)?;
        for queue in self.names.in_order().values().map(|number| &self.queues[number]) {
            let used = queue.settings.schema.as_deref().map(SchemaName::parse).transpose()?;
            if let Some(used) = used.filter(|used| used.name == name) {
                return Err(used.in_use(&queue.name));
            }
        }
        self.write(cx, Record::Schema(SchemaRecord::Deleted { name }), Purpose::Reclaim)?;
        Ok(latest)
    }

    /// Returns the checks that have to pass before `commit` is given to [`Machine::commit`].
    pub fn checks_for(&self, commit: &Commit) -> Result<Checks> {
        let mut checks = Checks::default();
        for (queue, _) in &commit.parts().sends {
            if let Some(name) = &self.settings_for(queue).schema {
                checks.insert(queue, self.schemas.find(name)?.clone());
            }
        }
        Ok(checks)
    }

    /// Returns the check that a run of `plan` has to pass. That is `last` if neither the plan nor
    /// the schema has changed.
    pub(crate) fn check_for(
        &self,
        plan: &Arc<NewSchedule>,
        last: Option<Arc<ScheduleCheck>>,
    ) -> Result<Option<Arc<ScheduleCheck>>> {
        let Some(name) = &self.settings_for(&plan.parts().queue).schema else { return Ok(None) };
        let plan = plan.clone();
        let validator = self.schemas.find(name)?.clone();
        let last = last.filter(|last| {
            Arc::ptr_eq(&last.plan, &plan) && Arc::ptr_eq(&last.validator, &validator)
        });
        let new = || ScheduleCheck { plan, validator, result: OnceLock::new() }.into();
        Ok(Some(last.unwrap_or_else(new)))
    }

    pub(crate) fn apply_schema_record(&mut self, record: SchemaRecord, placement: Placement) {
        match record {
            SchemaRecord::Version { name, version, created_at, json } => {
                let new = || Arc::new(Validator::new(name, version, created_at, json));
                let versions = self.schemas.0.entry(name.into()).or_default();
                let (_, old) =
                    versions.entry(version).or_insert_with(|| (new(), Placement::default()));
                self.usage.add(placement);
                self.usage.subtract(std::mem::replace(old, placement));
            }
            SchemaRecord::Deleted { name } => {
                let versions = self.schemas.0.remove(name).unwrap_or_default();
                for (_, placement) in versions.values() {
                    self.usage.subtract(*placement);
                }
            }
        }
    }
}
