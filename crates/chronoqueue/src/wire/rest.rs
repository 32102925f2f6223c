//! Serves ChronoQueue's calls as REST routes under `/v1`, in protobuf's standard JSON mapping.

use axum::extract::Request;
use axum::http::{HeaderValue, StatusCode};
use axum::response::Response;
use http_body_util::BodyExt;
use millpond_core::check::{cut, quote};
use millpond_core::text::bytes_without_bom;
use millpond_server::reply;
use percent_encoding::percent_decode_str;
use prost::Message;
use prost_reflect::{DynamicMessage, Kind, MessageDescriptor};
use serde_json::{Map, Value, json};
use serde_path_to_error::Track;
use tonic::Code;

use super::rpcs::{RPCS, Rpc};
use crate::refusal::{Answer, Refusal};
use crate::{Service, payload, proto};

type Object = Map<String, Value>;

/// The names of the field that identified a lease before ChronoQueue 1.2. Old clients send back the
/// value that `GetNextMessage` gave them, so the field carries the attempt id.
const OLD_ATTEMPT_ID: [&str; 2] = ["streamEntryId", "stream_entry_id"];

pub async fn answer(service: Service, request: Request) -> Answer<Response> {
    let (request, body) = request.into_parts();
    let (rpc, in_path) = route(request.method.as_str(), request.uri.path())?;
    service.caller.require(rpc.right)?;
    let [input, output] = ["Request", "Response"]
        .map(|end| proto::descriptor(&format!("{}.{}{end}", proto::PACKAGE, rpc.name)));

    let mut fields = if rpc.method == "POST" { read_object(body).await? } else { Object::new() };
    match rpc.name {
        "PostMessage" => fields = Object::from_iter([("message".into(), fields.into())]),
        "AcknowledgeMessage" | "SendMessageHeartBeat" => rename_old_attempt_id(&mut fields),
        _ => {}
    }
    let in_query = request.uri.query().filter(|_| rpc.method != "POST").unwrap_or_default();
    for (name, text) in
        form_urlencoded::parse(in_query.as_bytes()).filter(|(_, text)| !text.is_empty())
    {
        set(&mut fields, &input, &name, &text);
    }
    for (name, text) in in_path {
        let text = percent_decode_str(text).decode_utf8();
        set(
            &mut fields,
            &input,
            name,
            &text.map_err(|_| Refusal::invalid("the path is not percent-encoded UTF-8"))?,
        );
    }
    let answer = (rpc.run)(service.into(), encode(fields, input)?.into()).await?;
    respond(&answer, output).map_err(|error| Refusal::new(Code::Internal, error.to_string()))
}

pub fn refuse(refusal: Refusal) -> Response {
    let mut response =
        reply::json(&json!({"code": refusal.code as i32, "message": refusal.message}));
    *response.status_mut() = match refusal.code {
        Code::InvalidArgument | Code::FailedPrecondition => StatusCode::BAD_REQUEST,
        Code::Unauthenticated => StatusCode::UNAUTHORIZED,
        Code::PermissionDenied => StatusCode::FORBIDDEN,
        Code::NotFound => StatusCode::NOT_FOUND,
        Code::AlreadyExists => StatusCode::CONFLICT,
        Code::ResourceExhausted => StatusCode::TOO_MANY_REQUESTS,
        Code::Unimplemented => StatusCode::NOT_IMPLEMENTED,
        Code::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
        Code::DeadlineExceeded => StatusCode::GATEWAY_TIMEOUT,
        _ => StatusCode::INTERNAL_SERVER_ERROR,
    };
    response
}

/// Returns the call for a method and path, and the request fields that the path contains.
fn route<'a>(method: &str, path: &'a str) -> Answer<(&'static Rpc, Vec<(&'static str, &'a str)>)> {
    let mut refusal = Refusal::new(Code::NotFound, format!("there is no route {}", quote(path)));
    for rpc in RPCS {
        match match_path(rpc.path, path) {
            Some(fields) if rpc.method == method => return Ok((rpc, fields)),
            Some(_) => {
                refusal = Refusal::new(
                    Code::Unimplemented,
                    format!("{} does not take this method; try {}", quote(path), rpc.method),
                )
            }
            None => {}
        }
    }
    Err(refusal)
}

/// Matches a path against a route's pattern, and returns the values of its `{field}` parts. A value
/// can contain a colon, even before a `:verb`.
fn match_path<'a>(pattern: &'static str, path: &'a str) -> Option<Vec<(&'static str, &'a str)>> {
    let mut segments = path.split('/');
    let mut fields = Vec::new();
    for wanted in pattern.split('/') {
        let segment = segments.next()?;
        match wanted.strip_prefix('{').and_then(|rest| rest.split_once('}')) {
            Some((field, verb)) => {
                fields.push((field, segment.strip_suffix(verb).filter(|text| !text.is_empty())?))
            }
            None if wanted == segment => {}
            None => return None,
        }
    }
    segments.next().is_none().then_some(fields)
}

async fn read_object(body: axum::body::Body) -> Answer<Object> {
    let bytes = body.collect().await.expect("it has been read").to_bytes();
    match bytes_without_bom(&bytes) {
        json if json.trim_ascii().is_empty() => Ok(Object::new()),
        json => serde_json::from_slice(json).map_err(|error| {
            Refusal::invalid(format!(
                "the request is not a JSON object: {}",
                cut(&error.to_string())
            ))
        }),
    }
}

fn rename_old_attempt_id(fields: &mut Object) {
    let is_set = |value: &Value| !value.is_null() && value != "";
    for name in OLD_ATTEMPT_ID {
        let is_named =
            ["attemptId", "attempt_id"].iter().any(|name| fields.get(*name).is_some_and(is_set));
        if let Some(id) = fields.remove(name).filter(|id| is_set(id) && !is_named) {
            fields.remove("attempt_id");
            fields.insert("attemptId".into(), id);
        }
    }
}

/// Sets the field at a path such as `priorityRange.min`, if there is one.
fn set(fields: &mut Object, message: &MessageDescriptor, path: &str, text: &str) {
    let (name, rest) = path.split_once('.').unwrap_or((path, ""));
    let Some(field) =
        message.get_field_by_name(name).or_else(|| message.get_field_by_json_name(name))
    else {
        return;
    };
    let old =
        fields.remove(field.name()).into_iter().chain(fields.remove(field.json_name())).next();
    let value = match (field.kind(), old) {
        (Kind::Message(inner), old) => {
            let mut fields =
                if let Some(Value::Object(fields)) = old { fields } else { Object::new() };
            set(&mut fields, &inner, rest, text);
            fields.into()
        }
        (Kind::Bool, _) if text == "1" || text.eq_ignore_ascii_case("true") => true.into(),
        (Kind::Bool, _) if text == "0" || text.eq_ignore_ascii_case("false") => false.into(),
        // Protobuf's JSON accepts numbers as strings, so they need no conversion.
        _ => text.into(),
    };
    fields.insert(field.json_name().into(), value);
}

fn encode(fields: Object, input: MessageDescriptor) -> Answer<Vec<u8>> {
    let mut track = Track::new();
    let json = serde_path_to_error::Deserializer::new(Value::from(fields), &mut track);
    DynamicMessage::deserialize(input, json).map(|message| message.encode_to_vec()).map_err(
        |error| {
            let place = quote(&track.path().to_string());
            let complaint = cut(&error.to_string());
            Refusal::invalid(format!("in the request, at {place}: {complaint}"))
        },
    )
}

/// Turns a call's protobuf reply into a JSON response, with any worker and attempt ids also in
/// headers.
fn respond(
    answer: &[u8],
    output: MessageDescriptor,
) -> Result<Response, Box<dyn std::error::Error>> {
    let mut json = serde_json::to_value(DynamicMessage::decode(output, answer)?)?;
    write_whole_numbers_plainly(&mut json);
    let ids =
        [("x-worker-id", "workerId"), ("x-attempt-id", "attemptId")].map(|(header, field)| {
            Some((header, HeaderValue::from_str(json.get(field)?.as_str()?).ok()?))
        });
    if let Some(attempt) = json.get("attemptId").cloned() {
        json[OLD_ATTEMPT_ID[0]] = attempt;
    }
    let mut response = reply::json(&json);
    for (header, id) in ids.into_iter().flatten() {
        response.headers_mut().insert(header, id);
    }
    Ok(response)
}

/// Rewrites whole numbers such as `1.0` as `1`. A payload's numbers are all floats, and a typed
/// client would refuse `1.0` for an integer.
fn write_whole_numbers_plainly(json: &mut Value) {
    match json {
        Value::Number(number) => {
            *number = number.as_f64().and_then(payload::number).unwrap_or(number.clone())
        }
        Value::Array(items) => {
            for item in items {
                write_whole_numbers_plainly(item);
            }
        }
        Value::Object(fields) => {
            for value in fields.values_mut() {
                write_whole_numbers_plainly(value);
            }
        }
        _ => {}
    }
}
