//! The HTTP responses of the two protocols: to an action that has succeeded, and to one that is refused.

use axum::body::Body;
use axum::http::header::CONTENT_TYPE;
use axum::http::{HeaderName, HeaderValue};
use axum::response::Response;

use super::output::{Output, Protocol};
use super::refusal::Refusal;

const REQUEST_ID: HeaderName = HeaderName::from_static("x-amzn-requestid");
const QUERY_ERROR: HeaderName = HeaderName::from_static("x-amzn-query-error");

/// The response with an action's output, or `None` for an action that never has any.
pub type Reply = Option<Response>;

/// Returns a random UUID, which need not be secret.
pub fn new_id() -> String {
    uuid::Builder::from_random_bytes(fastrand::u128(..).to_le_bytes()).into_uuid().to_string()
}

impl Protocol {
    /// Returns the response to an action, with the members that `output` writes if it has any.
    pub(super) fn reply(self, action: &str, output: Option<impl FnOnce(&mut Output)>) -> Response {
        let id = new_id();
        let body = Output::document(self, action, |out| {
            match (self, output) {
                (_, None) => {}
                (Self::Json, Some(members)) => members(out),
                (Self::Query, Some(members)) => out.member(&format!("{action}Result"), members),
            }
            if self == Self::Query {
                out.member("ResponseMetadata", |out| out.text("RequestId", &id));
            }
        });
        self.response(id, body)
    }

    pub fn refuse(self, Refusal { kind, message }: Refusal) -> Response {
        let id = new_id();
        let fault = if kind.is_senders_fault() { "Sender" } else { "Receiver" };
        let body = Output::document(self, "Error", |out| match self {
            Self::Json => {
                out.text("__type", &kind.type_name());
                out.text("message", &message);
            }
            Self::Query => {
                out.member("Error", |out| {
                    out.text("Type", fault);
                    out.text("Code", &kind.code());
                    out.text("Message", &message);
                });
                out.text("RequestId", &id);
            }
        });
        let mut response = self.response(id, body);
        *response.status_mut() = kind.status();
        if self == Self::Json {
            let code = format!("{};{fault}", kind.code()).try_into().expect("it is ASCII");
            response.headers_mut().insert(QUERY_ERROR, code);
        }
        response
    }

    fn response(self, id: String, body: Vec<u8>) -> Response {
        let content_type = match self {
            Self::Json => "application/x-amz-json-1.0",
            Self::Query => "text/xml",
        };
        let mut response = Response::new(Body::from(body));
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
        response.headers_mut().insert(REQUEST_ID, id.try_into().expect("it is ASCII"));
        response
    }
}
