//! Some types are serialized through others, so they take their OpenAPI schemas from those.

use utoipa::openapi::{RefOr, Schema};
use utoipa::{PartialSchema, ToSchema};

use super::MessageJson;
use super::schedules::ScheduleJson;
use crate::{Json, Message, Schedule};

/// Gives a type the OpenAPI schema of the type that it is written as.
macro_rules! described_as {
    ($type:ty, $json:ty) => {
        impl PartialSchema for $type {
            fn schema() -> RefOr<Schema> {
                <$json>::schema()
            }
        }

        impl ToSchema for $type {
            fn schemas(all: &mut Vec<(String, RefOr<Schema>)>) {
                <$json>::schemas(all);
            }
        }
    };
}

described_as!(Json, serde_json::Value);
described_as!(Message, MessageJson);
described_as!(Schedule, ScheduleJson);
