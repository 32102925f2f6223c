//! The operations on topics and their groups.

use super::Listing;
use super::access::Right;
use super::table::operations;
use crate::internal::*;
use crate::json::api::ListQuery;
use crate::{Group, GroupChange, Page, RetentionChange, Seek, Topic, check};

operations! {
    TopicOperations, tag "topics";

    /// List topics by name
    ListTopics(; page: ListQuery) -> Page<Topic> {
        route: list_topics, Get "/api/topics" with Query,
        access: Right::Read.on_all(),
        check: [check::count("limit", page.limit())],
    }

    /// Read a topic's retention, offsets and groups
    ShowTopic(topic) -> Topic {
        route: show_topic, Get "/api/topics/{topic}",
        access: Right::Read.on(topic),
        check: [check::topic(topic)],
    }

    /// Change a topic's retention
    ///
    /// The topic is created if need be.
    ConfigureTopic(topic; change: RetentionChange) -> Topic {
        route: configure_topic, Put "/api/topics/{topic}" with Body,
        access: Right::Manage.on(topic),
        check: [check::topic(topic)],
    }

    /// Remove a topic with its messages and groups
    DeleteTopic(topic) -> Topic {
        route: delete_topic, Delete "/api/topics/{topic}",
        access: Right::Manage.on(topic),
        check: [check::topic(topic)],
    }

    /// Read a group's cursor, lag and settings, and what it is stuck on
    ShowGroup(topic, group) -> Group {
        route: show_group, Get "/api/topics/{topic}/groups/{group}",
        access: Right::Read.on(topic),
        check: [check::group(topic, group)],
    }

    /// Change what a group does with a message that fails
    ///
    /// The group is created if need be, and then starts at the beginning.
    ConfigureGroup(topic, group; change: GroupChange) -> Group {
        route: configure_group, Put "/api/topics/{topic}/groups/{group}" with Body,
        access: Right::Manage.on(topic).sending_to(change.chosen_queue(topic, group)),
        check: [check::group(topic, group), change.check()],
    }

    /// Move a group's cursor
    ///
    /// This voids the group's receipts, and creates the group if need be.
    SeekGroup(topic, group; to: Seek) -> Group {
        route: seek, Post "/api/topics/{topic}/groups/{group}/seek" with Body,
        access: Right::Manage.on(topic),
        check: [check::group(topic, group)],
    }

    /// Forget a group
    DeleteGroup(topic, group) -> Group {
        route: delete_group, Delete "/api/topics/{topic}/groups/{group}",
        access: Right::Manage.on(topic),
        check: [check::group(topic, group)],
    }
}

impl Listing for ListTopics {
    type Item = Topic;

    fn page(after: Option<&str>, limit: usize) -> Self {
        Self::new(ListQuery::new(after, limit))
    }

    fn names(item: &Topic) -> (&str, &str) {
        (&item.name, &item.name)
    }
}
