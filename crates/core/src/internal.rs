//! What millpond's own crates need of the types that users see.
//!
//! `millpond` re-exports those types, so any public method or field of theirs is a promise. The
//! rest is in these traits and structs, which `millpond` does not re-export. Import them all with
//! `use millpond_core::internal::*`.

pub use crate::backoff::{BackoffFields, BackoffInternals};
pub use crate::bundle::{BundleCountsFields, BundleFields, BundleInternals, MemberFields};
pub use crate::commit::{CommitInternals, CommitParts};
pub use crate::error::ErrorInternals;
pub use crate::event::{EventFields, EventsFields};
pub use crate::exchange::{ExchangeInternals, ExchangeParts, SettledInternals};
pub use crate::group::{GroupChangeInternals, GroupFields, GroupSettingsInternals, StuckFields};
pub use crate::message::{
    DeliveryInternals, MessageFields, MessageInternals, SentFields, StateInternals,
};
pub use crate::new_message::{MessageParts, NewMessageInternals};
pub use crate::request::{
    ClaimsInternals, CountsFields, ErrorCountInternals, FilterInternals, FilterParts,
    NackInternals, NackParts, PageInternals, QueueFields, QueueInternals, ReceiveInternals,
    ReceiveParts,
};
pub use crate::schedule::{NewScheduleInternals, ScheduleParts, TimingInternals};
pub use crate::schema::SchemaFields;
pub use crate::settings::{SettingsChangeInternals, SettingsInternals};
pub use crate::story::{AttemptFields, JobAddressFields, JsonInternals};
pub use crate::timestamp::TimestampInternals;
pub use crate::topic::{
    PollInternals, PollParts, RetentionChangeInternals, RetentionFields, RetentionInternals,
    TopicFields, TopicInternals,
};
