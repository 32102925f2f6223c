//! Every call, with its REST route.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use millpond_core::check::cut;
use prost::Message;

use crate::chronoqueue::Service;
use crate::chronoqueue::refusal::{Answer, Refusal};

/// It takes the message `{name}Request`, and returns `{name}Response`.
pub struct Rpc {
    pub name: &'static str,
    pub method: &'static str,
    pub path: &'static str,
    pub run: fn(Arc<Service>, Bytes) -> Running,
}

type Running = BoxFuture<'static, Answer<Vec<u8>>>;

fn decode<T: Message + Default>(bytes: Bytes) -> Answer<T> {
    let refuse =
        |error: String| Refusal::invalid(format!("the request does not decode: {}", cut(&error)));
    T::decode(bytes).map_err(|error| refuse(error.to_string()))
}

macro_rules! rpcs {
    ($($name:ident $call:ident $method:ident $path:literal)*) => {&[$(Rpc {
        name: stringify!($name),
        method: stringify!($method),
        path: $path,
        run: |service, bytes| {
            Box::pin(async move { Ok(service.$call(decode(bytes)?).await?.encode_to_vec()) })
        },
    }),*]};
}

pub static RPCS: &[Rpc] = rpcs! {
    CreateQueue create_queue POST "/v1/queues"
    DeleteQueue delete_queue DELETE "/v1/queues/{name}"
    ListQueues list_queues GET "/v1/queues"
    GetQueueState get_queue_state GET "/v1/queues/{queue_name}/state"
    PostMessage post_message POST "/v1/queues/{queue_name}/messages"
    PostMessagesBulk post_messages_bulk POST "/v1/queues/{queue_name}/messages:bulk"
    GetNextMessage get_next_message POST "/v1/queues/{queue_name}/messages:getNext"
    AcknowledgeMessage acknowledge_message POST "/v1/queues/{queue_name}/messages/{message_id}:acknowledge"
    CancelMessage cancel_message POST "/v1/queues/{queue_name}/messages/{message_id}:cancel"
    RenewMessageLease renew_message_lease POST "/v1/queues/{queue_name}/messages/{message_id}:renewLease"
    PeekQueueMessages peek_queue_messages GET "/v1/queues/{queue_name}/messages:peek"
    SendMessageHeartBeat send_message_heart_beat POST "/v1/queues/{queue_name}/messages:heartbeat"
    CreateSchedule create_schedule POST "/v1/schedules"
    DeleteSchedule delete_schedule DELETE "/v1/schedules/{schedule_id}"
    GetSchedule get_schedule GET "/v1/schedules/{schedule_id}"
    ListSchedules list_schedules GET "/v1/schedules"
    GetScheduleHistory get_schedule_history GET "/v1/schedules/{schedule_id}/history"
    PauseSchedule pause_schedule POST "/v1/schedules/{schedule_id}:pause"
    ResumeSchedule resume_schedule POST "/v1/schedules/{schedule_id}:resume"
    GetDLQMessages get_dlq_messages GET "/v1/dlq/{dlq_name}/messages"
    RequeueFromDLQ requeue_from_dlq POST "/v1/dlq/{dlq_name}/messages/{message_id}:requeue"
    DeleteFromDLQ delete_from_dlq DELETE "/v1/dlq/{dlq_name}/messages/{message_id}"
    PurgeDLQ purge_dlq POST "/v1/dlq/{dlq_name}:purge"
    GetDLQStats get_dlq_stats GET "/v1/dlq/{dlq_name}/stats"
    ValidateCalendarSchedule validate_calendar_schedule POST "/v1/calendar-schedules:validate"
    PreviewCalendarSchedule preview_calendar_schedule POST "/v1/calendar-schedules:preview"
    RegisterSchema register_schema POST "/v1/schemas"
    GetSchema get_schema GET "/v1/schemas/{schema_id}/versions/{version}"
    ListSchemas list_schemas GET "/v1/schemas"
    DeleteSchema delete_schema DELETE "/v1/schemas/{schema_id}/versions/{version}"
    ValidatePayload validate_payload POST "/v1/schemas/{schema_id}/versions/{version}:validate"
};
