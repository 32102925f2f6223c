//! The operations on schedules and schemas, and the import that restores them with all else.

use super::Listing;
use super::access::Right;
use super::table::operations;
use crate::export::Line;
use crate::internal::*;
use crate::json::api::ListQuery;
use crate::{NewSchedule, Page, Schedule, Schema, SchemaName, check};

operations! {
    ScheduleOperations, tag "schedules";

    /// List schedules by name
    ListSchedules(; page: ListQuery) -> Page<Schedule> {
        route: list_schedules, Get "/api/schedules" with Query,
        access: Right::Read.on_all(),
        check: [check::count("limit", page.limit())],
    }

    /// Read a schedule, with its last and its coming runs
    ShowSchedule(name) -> Schedule {
        route: show_schedule, Get "/api/schedules/{name}",
        access: Right::Read.on_all(),
        check: [check::schedule(name)],
    }

    /// Create a schedule, or replace it
    ///
    /// One that is malformed, or would never run, is refused.
    SetSchedule(name; plan: NewSchedule) -> Schedule {
        route: set_schedule, Put "/api/schedules/{name}" with Body,
        access: Right::Manage.on_schedule(name).sending_to(Some(plan.queue())),
        check: [check::schedule(name), plan.check(), plan.check_can_run(), plan.timing().check()],
    }

    /// Remove a schedule
    ///
    /// The reply is the schedule as it was. The messages that it sent stay.
    DeleteSchedule(name) -> Schedule {
        route: delete_schedule, Delete "/api/schedules/{name}",
        access: Right::Manage.on_schedule(name),
        check: [check::schedule(name)],
    }

    /// Run a schedule now
    ///
    /// The schedule's next run does not move. The reply's `history` begins with the new job.
    RunSchedule(name) -> Schedule {
        route: run_schedule, Post "/api/schedules/{name}/run",
        access: Right::Manage.on_schedule(name),
        check: [check::schedule(name)],
    }

    /// Stop a schedule's runs
    PauseSchedule(name) -> Schedule {
        route: pause_schedule, Post "/api/schedules/{name}/pause",
        access: Right::Manage.on_schedule(name),
        check: [check::schedule(name)],
    }

    /// Let a schedule run again
    ///
    /// If it has had its `max_runs`, it starts a new count.
    ResumeSchedule(name) -> Schedule {
        route: resume_schedule, Post "/api/schedules/{name}/resume",
        access: Right::Manage.on_schedule(name),
        check: [check::schedule(name)],
    }
}

impl Listing for ListSchedules {
    type Item = Schedule;

    fn page(after: Option<&str>, limit: usize) -> Self {
        Self::new(ListQuery::new(after, limit))
    }

    fn names(item: &Schedule) -> (&str, &str) {
        (&item.name, &item.queue)
    }
}

operations! {
    SchemaOperations, tag "schemas";

    /// List the latest version of each schema
    ListSchemas(; page: ListQuery) -> Page<Schema> {
        route: list_schemas, Get "/api/schemas" with Query,
        access: Right::Read.on_all(),
        check: [check::count("limit", page.limit())],
    }

    /// Read a schema
    ///
    /// A name such as `order@2` gives that version, and a bare name the latest.
    ShowSchema(name) -> Schema {
        route: show_schema, Get "/api/schemas/{name}",
        access: Right::Read.on_all(),
        check: [SchemaName::parse(name)],
    }

    /// Add a version of a schema
    ///
    /// The request is the JSON Schema itself. If the latest version is the same, nothing is added.
    RegisterSchema(name; json: String) -> Schema {
        route: register_schema, Put "/api/schemas/{name}" with SchemaText,
        access: Right::Manage.on_all(),
        check: [SchemaName::check_bare(name)],
    }

    /// Remove all versions of a schema that no queue has
    DeleteSchema(name) -> Schema {
        route: delete_schema, Delete "/api/schemas/{name}",
        access: Right::Manage.on_all(),
        check: [SchemaName::check_bare(name)],
    }
}

operations! {
    ImportOperations, tag "server";

    /// Import some lines of an export
    ///
    /// What is there already is passed over. The count is of the messages and events that were new.
    Import(; lines: Vec<Line>) -> u64 {
        route: import, Post "/api/import" with Body,
        access: Right::Manage.on_all(),
        check: [check::batch("lines", lines.len())],
    }
}
