//! An operation's route in the native API, and how its argument travels in a request.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::Operation;
#[cfg(feature = "openapi")]
use super::openapi::{DescribedInput, Schemas};
use super::openapi::{IntoParams, ToSchema};
use crate::json::api::Empty;
use crate::{Error, Result, json};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Method {
    Get,
    Put,
    Post,
    Delete,
}

impl Method {
    pub fn has_body(self) -> bool {
        matches!(self, Self::Put | Self::Post)
    }
}

pub struct Route {
    /// The operation's id in the OpenAPI document, from which generated clients take its name.
    pub id: &'static str,
    pub method: Method,
    /// The path, with a placeholder such as `{queue}` for each of the operation's names.
    pub path: &'static str,
    /// The heading under which the OpenAPI document lists the route.
    pub tag: &'static str,
    /// A line of summary, and perhaps a description after it.
    pub doc: &'static str,
}

/// An operation that has a route.
pub trait Routed: Operation<Reply: JsonForm<Json: ToSchema>> {
    const ROUTE: Route;
    type Argument;
    type Input: Input<Self::Argument>;

    /// Builds the operation from the names in its path, in order, and its other argument.
    fn from_parts(names: Vec<String>, argument: Self::Argument) -> Self;
    fn into_parts(self) -> (Vec<String>, Self::Argument);
}

pub trait RouteVisitor {
    fn visit<O: Routed>(&mut self);
}

/// An argument or a reply, and the type that stands for it in the native API.
pub trait JsonForm: Sized {
    type Json: Serialize + DeserializeOwned;

    fn into_json(self) -> Self::Json;
    fn from_json(json: Self::Json) -> Result<Self>;
}

/// The query and the body of a request. An operation's argument goes in one, and the other is
/// empty.
#[derive(Default)]
pub struct HttpInput {
    pub query: String,
    pub body: Vec<u8>,
}

/// A way for an argument of type `A` to travel in a request.
pub trait Input<A> {
    fn write(argument: A) -> HttpInput;
    fn read(query: &str, body: &[u8]) -> Result<A>;
    #[cfg(feature = "openapi")]
    fn describe() -> DescribedInput;
}

/// The request has no argument. If its method has a body, that is an empty object.
pub struct Nothing;
/// The argument is the request's query.
pub struct Query;
/// The argument is the request's body, as JSON.
pub struct Body;
/// The argument is the text of a JSON Schema, which is the request's body just as it was written.
pub struct SchemaText;

impl Input<()> for Nothing {
    fn write((): ()) -> HttpInput {
        HttpInput { body: b"{}".into(), ..HttpInput::default() }
    }

    fn read(_: &str, body: &[u8]) -> Result<()> {
        json::parse::<Empty>(body).map(drop)
    }

    #[cfg(feature = "openapi")]
    fn describe() -> DescribedInput {
        DescribedInput::Body(Schemas::of::<Empty>())
    }
}

impl<A: JsonForm<Json: IntoParams>> Input<A> for Query {
    fn write(argument: A) -> HttpInput {
        HttpInput { query: json::write_query(&argument.into_json()), ..HttpInput::default() }
    }

    fn read(query: &str, _: &[u8]) -> Result<A> {
        A::from_json(json::parse_query(query)?)
    }

    #[cfg(feature = "openapi")]
    fn describe() -> DescribedInput {
        DescribedInput::Query(A::Json::into_params(|| None))
    }
}

impl<A: JsonForm<Json: ToSchema>> Input<A> for Body {
    fn write(argument: A) -> HttpInput {
        HttpInput { body: json::write(&argument.into_json()), ..HttpInput::default() }
    }

    fn read(_: &str, body: &[u8]) -> Result<A> {
        A::from_json(json::parse(body)?)
    }

    #[cfg(feature = "openapi")]
    fn describe() -> DescribedInput {
        DescribedInput::Body(Schemas::of::<A::Json>())
    }
}

impl Input<String> for SchemaText {
    fn write(json: String) -> HttpInput {
        HttpInput { body: json.into(), ..HttpInput::default() }
    }

    fn read(_: &str, body: &[u8]) -> Result<String> {
        let text = String::from_utf8(body.into());
        text.map_err(|_| Error::invalid("the request is not UTF-8; save it as that"))
    }

    #[cfg(feature = "openapi")]
    fn describe() -> DescribedInput {
        DescribedInput::JsonSchema
    }
}
