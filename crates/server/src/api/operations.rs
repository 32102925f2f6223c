//! The routes of the broker's management operations, and their part of the OpenAPI document. Both
//! are generated from the operations' definitions in `millpond_core::operations`.

use axum::extract::{FromRequestParts, Request};
use axum::routing::{MethodFilter, on};
use futures_util::future::BoxFuture;
use millpond::{Page, Result};
use millpond_core::json;
use millpond_core::json::api::ListQuery;
use millpond_core::operations::openapi::{DescribedInput, Schemas};
use millpond_core::operations::{
    self, Input, JsonForm, ListQueues, ListSchedules, ListTopics, Listing, Method, Route,
    RouteVisitor, Routed, ShowSchedule,
};
use utoipa::PartialSchema;
use utoipa::openapi::path::{OperationBuilder, ParameterBuilder, ParameterIn};
use utoipa::openapi::request_body::RequestBodyBuilder;
use utoipa::openapi::{
    Content, ContentBuilder, HttpMethod, Object, Paths, Ref, Required, ResponseBuilder,
};
use utoipa_axum::router::OpenApiRouter;

use super::Reply;
use super::extract::{Path, read_json};
use crate::access::Caller;
use crate::reply;

const JSON: &str = "application/json";

/// The parts of a request from which an operation is built.
struct Given {
    /// The names in the path, in order.
    names: Vec<String>,
    query: String,
    body: axum::body::Bytes,
}

/// A function that answers a request with the JSON of its reply.
type Handler = fn(Caller, Given) -> BoxFuture<'static, Result<Vec<u8>>>;

struct Endpoint {
    route: Route,
    input: DescribedInput,
    reply: Schemas,
    handler: Handler,
}

#[derive(Default)]
struct Endpoints(Vec<Endpoint>);

pub fn routes() -> OpenApiRouter {
    let mut endpoints = Endpoints::default();
    operations::visit_routes(&mut endpoints);
    // As defined, these operations need access to every queue. The replacements also serve users
    // who are limited to some queues, and show them only those.
    endpoints.replace::<ListQueues>(list::<ListQueues>);
    endpoints.replace::<ListTopics>(list::<ListTopics>);
    endpoints.replace::<ListSchedules>(list::<ListSchedules>);
    endpoints.replace::<ShowSchedule>(|caller, given| {
        Box::pin(async move { caller.schedule(&given.names[0]).await.map(to_json) })
    });
    endpoints.0.into_iter().fold(OpenApiRouter::new(), |router, endpoint| endpoint.add_to(router))
}

impl RouteVisitor for Endpoints {
    fn visit<O: Routed>(&mut self) {
        let reply = Schemas::of::<<O::Reply as JsonForm>::Json>();
        self.0.push(Endpoint {
            route: O::ROUTE,
            input: O::Input::describe(),
            reply,
            handler: call::<O>,
        });
    }
}

impl Endpoints {
    fn replace<O: Routed>(&mut self, handler: Handler) {
        let endpoint = self.0.iter_mut().find(|endpoint| endpoint.route.id == O::ROUTE.id);
        endpoint.expect("every route has been visited").handler = handler;
    }
}

fn call<O: Routed>(caller: Caller, given: Given) -> BoxFuture<'static, Result<Vec<u8>>> {
    let argument = O::Input::read(&given.query, &given.body);
    let operation = argument.map(|argument| O::from_parts(given.names, argument));
    Box::pin(async move { caller.call(operation?).await.map(to_json) })
}

fn list<L: Listing>(caller: Caller, given: Given) -> BoxFuture<'static, Result<Vec<u8>>>
where
    Page<L::Item>: JsonForm,
{
    Box::pin(async move {
        let query: ListQuery = json::parse_query(&given.query)?;
        caller.list::<L>(query.after.as_deref(), query.limit()).await.map(to_json)
    })
}

fn to_json(reply: impl JsonForm) -> Vec<u8> {
    json::write(&reply.into_json())
}

async fn answer(handler: Handler, method: Method, caller: Caller, request: Request) -> Reply {
    let (mut head, body) = request.into_parts();
    let Path(names) = Path::from_request_parts(&mut head, &()).await?;
    let query = head.uri.query().unwrap_or_default().into();
    let body = match method.has_body() {
        true => read_json(Request::from_parts(head, body)).await?,
        false => Default::default(),
    };
    Ok(reply::written(handler(caller, Given { names, query, body }).await?))
}

impl Endpoint {
    fn add_to(self, router: OpenApiRouter) -> OpenApiRouter {
        let Self { route, input, reply, handler } = self;
        let (filter, http_method) = match route.method {
            Method::Get => (MethodFilter::GET, HttpMethod::Get),
            Method::Put => (MethodFilter::PUT, HttpMethod::Put),
            Method::Post => (MethodFilter::POST, HttpMethod::Post),
            Method::Delete => (MethodFilter::DELETE, HttpMethod::Delete),
        };
        let mut schemas = reply.all;
        let content = Content::new(Some(Ref::from_schema_name(reply.name)));
        let mut operation =
            describe(&route).response("200", ResponseBuilder::new().content(JSON, content));
        let body = match input {
            DescribedInput::Query(parameters) => {
                operation = parameters.into_iter().fold(operation, OperationBuilder::parameter);
                None
            }
            DescribedInput::Body(_) if !route.method.has_body() => None,
            DescribedInput::Body(body) => {
                schemas.extend(body.all);
                Some(Content::new(Some(Ref::from_schema_name(body.name))))
            }
            DescribedInput::JsonSchema => {
                let example = serde_json::json!({"type": "object", "required": ["to"]});
                Some(
                    ContentBuilder::new()
                        .schema(Some(Object::new()))
                        .example(Some(example))
                        .build(),
                )
            }
        };
        let body = body.map(|content| {
            RequestBodyBuilder::new().required(Some(Required::True)).content(JSON, content).build()
        });
        let mut paths = Paths::new();
        paths.add_path_operation(route.path, vec![http_method], operation.request_body(body));
        let method = route.method;
        let serve = move |caller, request| answer(handler, method, caller, request);
        router.routes((schemas, paths, on(filter, serve)))
    }
}

/// Begins a route's entry in the document, with its texts and the names in its path.
fn describe(route: &Route) -> OperationBuilder {
    let doc = route.doc.lines().map(str::trim).collect::<Vec<_>>().join("\n");
    let (summary, description) =
        doc.split_once("\n\n").map_or((&*doc, None), |(a, b)| (a, Some(b)));
    let operation = OperationBuilder::new().operation_id(Some(route.id)).tag(route.tag);
    let names = route.path.split('/').filter_map(|part| part.strip_prefix('{')?.strip_suffix('}'));
    names.fold(operation.summary(Some(summary)).description(description), |operation, name| {
        let parameter = ParameterBuilder::new().name(name).parameter_in(ParameterIn::Path);
        operation.parameter(parameter.required(Required::True).schema(Some(String::schema())))
    })
}
