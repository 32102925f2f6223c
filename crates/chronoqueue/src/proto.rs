//! The types generated from ChronoQueue's `.proto` files, and their conversion to and from JSON.

use std::sync::LazyLock;

use prost::Name;
use prost_reflect::{DescriptorPool, DynamicMessage, MessageDescriptor};

pub use generated::chronoqueue::api::common::v1::*;
pub use generated::chronoqueue::api::message::v1::Message;
pub use generated::chronoqueue::api::message::v1::message::Metadata;
pub use generated::chronoqueue::api::message::v1::message::metadata::{AttemptRuntime, State};
pub use generated::chronoqueue::api::queue::v1::*;
pub use generated::chronoqueue::api::queueservice::v1::*;
pub use generated::chronoqueue::api::schedule::v1::*;
pub use generated::chronoqueue::api::schema::v1::*;

#[allow(dead_code, clippy::all, reason = "it is generated")]
mod generated {
    include!("generated/chronoqueue.rs");
}

pub const PACKAGE: &str = "chronoqueue.api.queueservice.v1";
pub const SERVICE: &str = "chronoqueue.api.queueservice.v1.QueueService";
pub const DESCRIPTORS: &[u8] = include_bytes!("generated/chronoqueue.descriptors");

pub fn descriptor(full_name: &str) -> MessageDescriptor {
    static POOL: LazyLock<DescriptorPool> =
        LazyLock::new(|| DescriptorPool::decode(DESCRIPTORS).expect("they are generated"));
    POOL.get_message_by_name(full_name).expect("every type has a descriptor")
}

/// Serializes a message as JSON, to store it in a label or a header. Fails on a value that
/// protobuf's JSON cannot express, such as a time after the year 9999.
pub fn to_json<T: Name>(message: &T) -> Result<String, String> {
    fn transcode(name: &str, bytes: &[u8]) -> Result<String, String> {
        let message = DynamicMessage::decode(descriptor(name), bytes).map_err(|e| e.to_string())?;
        serde_json::to_string(&message).map_err(|error| error.to_string())
    }
    transcode(&T::full_name(), &message.encode_to_vec())
}

/// Parses JSON from a label or a header. Anybody can write those, so text that does not parse is
/// assumed to be somebody else's, and gives `None`.
pub fn from_json<T: Name + Default>(json: &str) -> Option<T> {
    fn transcode(name: &str, json: &str) -> Option<Vec<u8>> {
        let json: serde_json::Value = serde_json::from_str(json).ok()?;
        let message = DynamicMessage::deserialize(descriptor(name), json).ok()?;
        Some(prost::Message::encode_to_vec(&message))
    }
    T::decode(&*transcode(&T::full_name(), json)?).ok()
}
