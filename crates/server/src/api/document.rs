//! Generates the OpenAPI document, and checks that `openapi.json` is the same.
//!
//! That file is kept in the repository because the code that generates it would be a twentieth of
//! every build. After a change to a route or its types, run this test with `REGENERATE=1`.

use std::fs;

use millpond_core::json::api::ErrorReply;
use millpond_core::operations::openapi::{DescribedInput, Schemas};
use millpond_core::operations::{self, Input, JsonForm, Method, Route, RouteVisitor, Routed};
use utoipa::openapi::path::{OperationBuilder, ParameterBuilder, ParameterIn};
use utoipa::openapi::request_body::RequestBodyBuilder;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityRequirement, SecurityScheme};
use utoipa::openapi::{
    Content, ContentBuilder, HttpMethod, Object, Ref, Required, ResponseBuilder,
};
use utoipa::{OpenApi, PartialSchema};

use super::{jobs, schedules, status, topics, transfer};

const FILE: &str = "src/api/openapi.json";
const JSON: &str = "application/json";

#[test]
fn the_openapi_file_matches_the_routes() {
    let fresh = generate();
    if std::env::var_os("REGENERATE").is_some() {
        fs::write(FILE, &fresh).unwrap();
    }
    assert!(
        fs::read_to_string(FILE).unwrap() == fresh,
        "{FILE} is out of date; run `REGENERATE=1 scripts/test unit openapi`"
    );
}

#[derive(OpenApi)]
#[openapi(
    info(
        title = "millpond",
        description = "A job queue that confirms a message only once it is on disk. \
                       A request with an unknown field is refused."
    ),
    // The URL is relative to the document, so that it also works under a proxy's sub-path.
    servers((url = "..")),
    tags(
        (name = "jobs", description = "Sending, receiving and settling"),
        (name = "queues", description = "Looking after queues"),
        (name = "bundles", description = "Named sets of jobs that other jobs can follow"),
        (name = "topics", description = "Retained logs that every group reads in full"),
        (name = "schedules", description = "Messages that are sent at set times"),
        (name = "schemas", description = "JSON Schemas that bodies must match"),
        (name = "server", description = "The server itself")
    ),
    components(schemas(ErrorReply))
)]
struct Heading;

struct Document(utoipa::openapi::OpenApi);

fn generate() -> String {
    let mut document = Document(
        Heading::openapi()
            .merge_from(jobs::Described::openapi())
            .merge_from(topics::Described::openapi())
            .merge_from(schedules::Described::openapi())
            .merge_from(transfer::Described::openapi())
            .merge_from(status::Described::openapi()),
    );
    operations::visit_routes(&mut document);
    document.describe_errors();
    document.describe_logins();
    // An optional field is described as `oneOf` null and its type. Some types accept null too,
    // which `oneOf` would forbid, so `anyOf` replaces it.
    document.0.to_pretty_json().unwrap().replace("\"oneOf\"", "\"anyOf\"") + "\n"
}

impl RouteVisitor for Document {
    fn visit<O: Routed>(&mut self) {
        let reply = Schemas::of::<<O::Reply as JsonForm>::Json>();
        self.describe_operation(&O::ROUTE, O::Input::describe(), reply);
    }
}

impl Document {
    fn describe_operation(&mut self, route: &Route, input: DescribedInput, reply: Schemas) {
        let method = match route.method {
            Method::Get => HttpMethod::Get,
            Method::Put => HttpMethod::Put,
            Method::Post => HttpMethod::Post,
            Method::Delete => HttpMethod::Delete,
        };
        let reply = ResponseBuilder::new().content(JSON, self.refer_to(reply));
        let mut operation = describe(route).response("200", reply);
        let body = match input {
            DescribedInput::Query(parameters) => {
                operation = parameters.into_iter().fold(operation, OperationBuilder::parameter);
                None
            }
            DescribedInput::Body(_) if !route.method.has_body() => None,
            DescribedInput::Body(body) => Some(self.refer_to(body)),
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
        self.0.paths.add_path_operation(route.path, vec![method], operation.request_body(body));
    }

    /// Adds a type's schemas to the document, and returns a reference to the type.
    fn refer_to(&mut self, schemas: Schemas) -> Content {
        self.0.components.get_or_insert_default().schemas.extend(schemas.all);
        Content::new(Some(Ref::from_schema_name(schemas.name)))
    }

    fn describe_errors(&mut self) {
        let response = ResponseBuilder::new()
            .description("Refused or failed. The message gives the cause and the fix.")
            .content(JSON, Content::new(Some(Ref::from_schema_name("ErrorReply"))))
            .build();
        for path in self.0.paths.paths.values_mut() {
            let operations = [&mut path.get, &mut path.put, &mut path.post, &mut path.delete];
            for operation in operations.into_iter().flatten() {
                operation.responses.responses.insert("default".into(), response.clone().into());
            }
        }
    }

    fn describe_logins(&mut self) {
        // The empty requirement makes logging in optional, as it is on a server with no users.
        let mut ways = vec![SecurityRequirement::default()];
        for (name, scheme) in
            [("password", HttpAuthScheme::Basic), ("token", HttpAuthScheme::Bearer)]
        {
            let components = self.0.components.get_or_insert_default();
            components.add_security_scheme(name, SecurityScheme::Http(Http::new(scheme)));
            ways.push(SecurityRequirement::new(name, [""; 0]));
        }
        self.0.security = Some(ways);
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
