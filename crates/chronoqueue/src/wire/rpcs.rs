//! The table of ChronoQueue's calls and their REST routes. Most calls take several steps on the
//! broker, so each names the right that it needs, which is checked before the first step.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use millpond_core::check::cut;
use millpond_server::Right;
use prost::Message;

use crate::Service;
use crate::refusal::{Answer, Refusal};

/// One call of ChronoQueue's API. It takes the message `{name}Request`, and returns
/// `{name}Response`.
pub struct Rpc {
    pub name: &'static str,
    pub right: Right,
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
    ($($right:ident $name:ident $call:ident $method:ident $path:literal)*) => {&[$(Rpc {
        name: stringify!($name),
        right: Right::$right,
        method: stringify!($method),
        path: $path,
        run: |service, bytes| {
            Box::pin(async move {
                service.caller.require(Right::$right)?;
                Ok(service.$call(decode(bytes)?).await?.encode_to_vec())
            })
        },
    }),*]};
}

pub static RPCS: &[Rpc] = rpcs! {
    Manage CreateQueue create_queue POST "/v1/queues"
    Manage DeleteQueue delete_queue DELETE "/v1/queues/{name}"
    Read ListQueues list_queues GET "/v1/queues"
    Read GetQueueState get_queue_state GET "/v1/queues/{queue_name}/state"
    Send PostMessage post_message POST "/v1/queues/{queue_name}/messages"
    Send PostMessagesBulk post_messages_bulk POST "/v1/queues/{queue_name}/messages:bulk"
    Receive GetNextMessage get_next_message POST "/v1/queues/{queue_name}/messages:getNext"
    Receive AcknowledgeMessage acknowledge_message POST "/v1/queues/{queue_name}/messages/{message_id}:acknowledge"
    Manage CancelMessage cancel_message POST "/v1/queues/{queue_name}/messages/{message_id}:cancel"
    Receive RenewMessageLease renew_message_lease POST "/v1/queues/{queue_name}/messages/{message_id}:renewLease"
    Read PeekQueueMessages peek_queue_messages GET "/v1/queues/{queue_name}/messages:peek"
    Receive SendMessageHeartBeat send_message_heart_beat POST "/v1/queues/{queue_name}/messages:heartbeat"
    Manage CreateSchedule create_schedule POST "/v1/schedules"
    Manage DeleteSchedule delete_schedule DELETE "/v1/schedules/{schedule_id}"
    Read GetSchedule get_schedule GET "/v1/schedules/{schedule_id}"
    Read ListSchedules list_schedules GET "/v1/schedules"
    Read GetScheduleHistory get_schedule_history GET "/v1/schedules/{schedule_id}/history"
    Manage PauseSchedule pause_schedule POST "/v1/schedules/{schedule_id}:pause"
    Manage ResumeSchedule resume_schedule POST "/v1/schedules/{schedule_id}:resume"
    Read GetDLQMessages get_dlq_messages GET "/v1/dlq/{dlq_name}/messages"
    Manage RequeueFromDLQ requeue_from_dlq POST "/v1/dlq/{dlq_name}/messages/{message_id}:requeue"
    Purge DeleteFromDLQ delete_from_dlq DELETE "/v1/dlq/{dlq_name}/messages/{message_id}"
    Purge PurgeDLQ purge_dlq POST "/v1/dlq/{dlq_name}:purge"
    Read GetDLQStats get_dlq_stats GET "/v1/dlq/{dlq_name}/stats"
    Read ValidateCalendarSchedule validate_calendar_schedule POST "/v1/calendar-schedules:validate"
    Read PreviewCalendarSchedule preview_calendar_schedule POST "/v1/calendar-schedules:preview"
    Manage RegisterSchema register_schema POST "/v1/schemas"
    Read GetSchema get_schema GET "/v1/schemas/{schema_id}/versions/{version}"
    Read ListSchemas list_schemas GET "/v1/schemas"
    Manage DeleteSchema delete_schema DELETE "/v1/schemas/{schema_id}/versions/{version}"
    Read ValidatePayload validate_payload POST "/v1/schemas/{schema_id}/versions/{version}:validate"
};
