//! The routes of the broker's management operations, which follow from the operations' definitions
//! in `millpond_core::operations`.

use axum::Router;
use axum::extract::{FromRequestParts, Request};
use axum::routing::{MethodFilter, on};
use futures_util::future::BoxFuture;
use millpond::{Message, Page, Result};
use millpond_core::json;
use millpond_core::json::api::ListQuery;
use millpond_core::operations::{
    self, CancelBundle, Input, JsonForm, ListMessages, ListQueues, ListSchedules, ListTopics,
    Listing, Method, RetryMessage, Route, RouteVisitor, Routed, ShowMessage, ShowSchedule,
};

use super::Reply;
use super::extract::{Path, read_json};
use crate::access::Caller;
use crate::reply;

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
    handler: Handler,
}

#[derive(Default)]
struct Endpoints(Vec<Endpoint>);

pub fn routes() -> Router {
    let mut endpoints = Endpoints::default();
    operations::visit_routes(&mut endpoints);
    // As defined, these operations need access to every queue. The replacements also serve users
    // who are limited to some queues, and show or cancel only what is in those.
    endpoints.replace::<ListQueues>(list::<ListQueues>);
    endpoints.replace::<ListTopics>(list::<ListTopics>);
    endpoints.replace::<ListSchedules>(list::<ListSchedules>);
    endpoints.replace::<ShowSchedule>(|caller, given| {
        Box::pin(async move { caller.schedule(&given.names[0]).await.map(to_json) })
    });
    endpoints.replace::<CancelBundle>(|caller, given| {
        let cancel = operation::<CancelBundle>(given);
        Box::pin(async move { caller.cancel_bundle(&cancel?.name).await.map(to_json) })
    });
    // These explain a wait for a bundle, which such a user may not be allowed to see.
    endpoints.replace::<ShowMessage>(job::<ShowMessage>);
    endpoints.replace::<RetryMessage>(job::<RetryMessage>);
    endpoints.replace::<ListMessages>(|caller, given| {
        let listing = operation(given);
        Box::pin(async move { caller.jobs(listing?).await.map(to_json) })
    });
    endpoints.0.into_iter().fold(Router::new(), |router, endpoint| endpoint.add_to(router))
}

impl RouteVisitor for Endpoints {
    fn visit<O: Routed>(&mut self) {
        self.0.push(Endpoint { route: O::ROUTE, handler: call::<O> });
    }
}

impl Endpoints {
    fn replace<O: Routed>(&mut self, handler: Handler) {
        let endpoint = self.0.iter_mut().find(|endpoint| endpoint.route.id == O::ROUTE.id);
        endpoint.expect("every route has been visited").handler = handler;
    }
}

fn operation<O: Routed>(given: Given) -> Result<O> {
    Ok(O::from_parts(given.names, O::Input::read(&given.query, &given.body)?))
}

fn call<O: Routed>(caller: Caller, given: Given) -> BoxFuture<'static, Result<Vec<u8>>> {
    let operation = operation::<O>(given);
    Box::pin(async move { caller.call(operation?).await.map(to_json) })
}

fn job<O: Routed<Reply = Message>>(
    caller: Caller,
    given: Given,
) -> BoxFuture<'static, Result<Vec<u8>>> {
    let operation = operation::<O>(given);
    Box::pin(async move { caller.job(operation?).await.map(to_json) })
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
    fn add_to(self, router: Router) -> Router {
        let Self { route: Route { method, path, .. }, handler } = self;
        let filter = match method {
            Method::Get => MethodFilter::GET,
            Method::Put => MethodFilter::PUT,
            Method::Post => MethodFilter::POST,
            Method::Delete => MethodFilter::DELETE,
        };
        router.route(
            path,
            on(filter, move |caller, request| answer(handler, method, caller, request)),
        )
    }
}
