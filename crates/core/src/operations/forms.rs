//! The type that stands for each argument and each reply of an operation in the native API.

use serde::{Deserialize, Serialize};

use super::route::JsonForm;
use crate::export::{ImportRequest, Line};
use crate::internal::*;
use crate::json::api::{
    CountReply, ErrorsReply, ListQuery, MessagesReply, QueuesReply, ResultsReply, WaitQuery,
    requests,
};
use crate::json::schedules::{ScheduleRequest, SchedulesReply, SchemasReply};
use crate::json::topics::{SeekRequest, TopicsReply};
use crate::json::values::Batch;
use crate::{
    Bundle, Error, ErrorCount, Filter, Group, GroupChange, Member, Message, NewSchedule, Page,
    Purge, Queue, Redrive, Result, RetentionChange, Schedule, Schema, Seek, SettingsChange, State,
    Topic,
};

requests! {
    pub struct CancelRequest {
        #[cfg_attr(feature = "openapi", schema(value_type = Vec<String>))]
        ids: Batch<String>,
    }

    /// Give one of `ids`, `error` and `all`.
    #[cfg_attr(feature = "openapi", schema(example = json!({"error": "timed out"})))]
    pub struct RedriveRequest {
        #[cfg_attr(feature = "openapi", schema(value_type = Option<Vec<String>>))]
        ids: Option<Batch<String>>,
        /// Text that the last error contains.
        error: Option<String>,
        /// If true, `error` has to be the whole last error, or the line that names its cause.
        exact: Option<bool>,
        all: Option<bool>,
    }

    /// Give exactly one field.
    #[cfg_attr(feature = "openapi", schema(example = json!({"state": "dead"})))]
    pub struct PurgeRequest {
        #[serde(default, deserialize_with = "State::requested")]
        state: Option<State>,
        all: Option<bool>,
    }
}

/// Implements [`JsonForm`] for each type, with the conversions to its JSON and back.
macro_rules! forms {
    ($($type:ty as $json:ty: $into:expr, $from:expr;)*) => {$(
        impl JsonForm for $type {
            type Json = $json;

            fn into_json(self) -> $json {
                let convert: fn(Self) -> $json = $into;
                convert(self)
            }

            fn from_json(json: $json) -> Result<Self> {
                let convert: fn($json) -> Result<Self> = $from;
                convert(json)
            }
        }
    )*};
}

/// Implements [`JsonForm`] for types that are their own JSON.
macro_rules! plain {
    ($($type:ty),*) => {
        forms! { $($type as $type: |value| value, Ok;)* }
    };
}

/// Implements [`JsonForm`] for pages, whose JSON names the list of items.
macro_rules! pages {
    ($($item:ty as $json:ident { $list:ident }),* $(,)?) => {
        forms! {$(
            Page<$item> as $json:
                |page| $json { $list: page.items, next: page.next },
                |json| Ok(Page::new(json.$list, json.next));
        )*}
    };
}

plain!(ListQuery, WaitQuery, SettingsChange, RetentionChange, GroupChange);
plain!(Queue, Message, Bundle, Topic, Group, Schedule, Schema);

pages! {
    Queue as QueuesReply { queues },
    Message as MessagesReply { messages },
    Member as ResultsReply { results },
    Topic as TopicsReply { topics },
    Schedule as SchedulesReply { schedules },
    Schema as SchemasReply { schemas },
}

forms! {
    u64 as CountReply: |count| CountReply { count }, |json| Ok(json.count);
    Vec<ErrorCount> as ErrorsReply: |errors| ErrorsReply { errors }, |json| Ok(json.errors);
    Vec<String> as CancelRequest: |ids| CancelRequest { ids: Batch(ids) }, |json| Ok(json.ids.0);
    Vec<Line> as ImportRequest: ImportRequest::new, ImportRequest::into_lines;
    Seek as SeekRequest: |to| SeekRequest { to }, |json| Ok(json.to);
    Filter as FilterParts: Filter::into_parts, |json| Ok(Filter::from_parts(json));
    NewSchedule as ScheduleRequest: ScheduleRequest::new, ScheduleRequest::into_schedule;
}

impl JsonForm for Redrive {
    type Json = RedriveRequest;

    fn into_json(self) -> RedriveRequest {
        match self {
            Self::Ids(ids) => RedriveRequest { ids: Some(Batch(ids)), ..RedriveRequest::default() },
            Self::Error(error) => {
                RedriveRequest { error: Some(error), ..RedriveRequest::default() }
            }
            Self::ExactError(error) => RedriveRequest {
                error: Some(error),
                exact: Some(true),
                ..RedriveRequest::default()
            },
            Self::All => RedriveRequest { all: Some(true), ..RedriveRequest::default() },
        }
    }

    fn from_json(request: RedriveRequest) -> Result<Self> {
        match (request.ids, request.error, request.exact, request.all) {
            (Some(ids), None, None, None) => Ok(Self::Ids(ids.0)),
            (None, Some(error), Some(true), None) => Ok(Self::ExactError(error)),
            (None, Some(error), _, None) => Ok(Self::Error(error)),
            (None, None, None, Some(true)) => Ok(Self::All),
            _ => Err(Error::invalid(r#"give one of {"ids":[…]}, {"error":"…"} and {"all":true}"#)),
        }
    }
}

impl JsonForm for Purge {
    type Json = PurgeRequest;

    fn into_json(self) -> PurgeRequest {
        match self {
            Self::State(state) => PurgeRequest { state: Some(state), all: None },
            Self::All => PurgeRequest { state: None, all: Some(true) },
        }
    }

    fn from_json(request: PurgeRequest) -> Result<Self> {
        match (request.state, request.all) {
            (Some(state), None) => Ok(Self::State(state)),
            (None, Some(true)) => Ok(Self::All),
            _ => Err(Error::invalid(r#"give a state, as in {"state":"dead"}, or {"all":true}"#)),
        }
    }
}
