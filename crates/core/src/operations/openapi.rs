//! What the OpenAPI document needs to know of an operation's types. Only the server's tests turn on
//! the `openapi` feature. Without it, every type meets the bounds here.

#[cfg(feature = "openapi")]
pub use enabled::*;

#[cfg(not(feature = "openapi"))]
pub use disabled::*;

#[cfg(not(feature = "openapi"))]
mod disabled {
    pub trait ToSchema {}
    impl<T> ToSchema for T {}

    pub trait IntoParams {}
    impl<T> IntoParams for T {}
}

#[cfg(feature = "openapi")]
mod enabled {
    use utoipa::openapi::path::Parameter;
    use utoipa::openapi::{RefOr, Schema};
    pub use utoipa::{IntoParams, ToSchema};

    /// Where a request has its argument, and what that looks like.
    pub enum DescribedInput {
        Query(Vec<Parameter>),
        /// The body, if the method has one.
        Body(Schemas),
        /// The body is any JSON Schema.
        JsonSchema,
    }

    /// The name of a type's OpenAPI schema. `all` holds that schema and every one that it refers
    /// to, each with its name.
    pub struct Schemas {
        pub name: String,
        pub all: Vec<(String, RefOr<Schema>)>,
    }

    impl Schemas {
        pub fn of<T: ToSchema>() -> Self {
            let name = T::name().into_owned();
            let mut all = vec![(name.clone(), T::schema())];
            T::schemas(&mut all);
            Self { name, all }
        }
    }
}
