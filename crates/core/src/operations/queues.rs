//! The operations on queues and their messages.

use super::Listing;
use super::access::Right;
use super::table::operations;
use crate::json::api::{ListQuery, WaitQuery};
use crate::{ErrorCount, Filter, Message, Page, Purge, Queue, Redrive, SettingsChange, check};

operations! {
    QueueOperations, tag "queues";

    /// List queues by name
    ListQueues(; page: ListQuery) -> Page<Queue> {
        route: list_queues, Get "/api/queues" with Query,
        access: Right::Read.on_all(),
        check: [check::count("limit", page.limit())],
    }

    /// Read a queue's settings and counts
    ShowQueue(queue) -> Queue {
        route: show_queue, Get "/api/queues/{queue}",
        access: Right::Read.on(queue),
        check: [check::queue(queue)],
    }

    /// Change a queue's settings
    ///
    /// Settings that are left out stay as they are. The queue is created if need be.
    ConfigureQueue(queue; change: SettingsChange) -> Queue {
        route: configure_queue, Put "/api/queues/{queue}" with Body,
        access: Right::Manage.on(queue).sending_to(change.new_dead_letter_queue()),
        check: [check::queue(queue)],
    }

    /// Remove a queue and its messages
    ///
    /// The reply is the queue as it was.
    DeleteQueue(queue) -> Queue {
        route: delete_queue, Delete "/api/queues/{queue}",
        access: Right::Manage.on(queue),
        check: [check::queue(queue)],
    }

    /// Stop deliveries
    PauseQueue(queue) -> Queue {
        route: pause, Post "/api/queues/{queue}/pause",
        access: Right::Manage.on(queue),
        check: [check::queue(queue)],
    }

    /// Let deliveries go on
    ResumeQueue(queue) -> Queue {
        route: resume, Post "/api/queues/{queue}/resume",
        access: Right::Manage.on(queue),
        check: [check::queue(queue)],
    }

    /// List messages without leasing them
    ListMessages(queue; filter: Filter) -> Page<Message> {
        route: list_messages, Get "/api/queues/{queue}/messages" with Query,
        access: Right::Read.on(queue).costly(),
        check: [check::queue(queue), check::filter(filter)],
    }

    /// Read a message and its story, without leasing it
    ///
    /// While it is ready or scheduled, `waiting` says what it waits for.
    ShowMessage(queue, id; query: WaitQuery) -> Message {
        route: show_message, Get "/api/queues/{queue}/messages/{id}" with Query,
        access: Right::Read.on(queue).waiting(query.wait()),
        check: [check::queue(queue), check::name("id", id), check::wait(query.wait())],
    }

    /// Make a scheduled or dead message ready now
    ///
    /// It keeps its id and its story. A dead one gets all its attempts again.
    RetryMessage(queue, id) -> Message {
        route: retry, Post "/api/queues/{queue}/messages/{id}/retry",
        access: Right::Manage.on(queue),
        check: [check::queue(queue), check::name("id", id)],
    }

    /// Count dead messages by their last error
    ListErrors(queue) -> Vec<ErrorCount> {
        route: list_errors, Get "/api/queues/{queue}/errors",
        access: Right::Read.on(queue),
        check: [check::queue(queue)],
    }

    /// Cancel scheduled, ready, leased or dead messages
    CancelMessages(queue; ids: Vec<String>) -> u64 {
        route: cancel, Post "/api/queues/{queue}/cancel" with Body,
        access: Right::Manage.on(queue),
        check: [check::queue(queue), check::ids(ids)],
    }

    /// Give dead messages a fresh start
    RedriveMessages(queue; which: Redrive) -> u64 {
        route: redrive, Post "/api/queues/{queue}/redrive" with Body,
        access: Right::Manage.on(queue),
        check: [check::queue(queue), check::redrive(which)],
    }

    /// Remove messages for good
    PurgeMessages(queue; which: Purge) -> u64 {
        route: purge, Post "/api/queues/{queue}/purge" with Body,
        access: Right::Purge.on(queue),
        check: [check::queue(queue), check::purge(which)],
    }
}

impl Listing for ListQueues {
    type Item = Queue;

    fn page(after: Option<&str>, limit: usize) -> Self {
        Self::new(ListQuery::new(after, limit))
    }

    fn names(item: &Queue) -> (&str, &str) {
        (&item.name, &item.name)
    }
}
