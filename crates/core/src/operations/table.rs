//! The macro that turns a table of operations into code. `queues.rs` shows how it is used.

/// Defines a struct for each row, and a trait `$group` for an engine that performs them all.
///
/// A row's fields are its names, in the order of its route's path, and after a semicolon at most
/// one other argument. `access` and `check` can use the fields. The doc comment also describes the
/// route to users: the first line is its summary.
macro_rules! operations {
    ($group:ident, tag $tag:literal; $(
        $(#[doc = $doc:literal])*
        $operation:ident($($name:ident),* $(; $argument:ident: $type:ty)?) -> $reply:ty {
            route: $id:ident, $method:ident $path:literal $(with $input:ident)?,
            access: $access:expr,
            check: [$($check:expr),* $(,)?],
        }
    )*) => {
        operations!(@define $group, |engine| Ok(engine); $(
            $(#[doc = $doc])*
            $operation($($name),* $(; $argument: $type)?) -> $reply {
                access: $access,
                check: [$($check),*],
            }
        )*);

        impl dyn $group {
            pub(super) fn visit_routes(visitor: &mut impl super::RouteVisitor) {
                $(visitor.visit::<$operation>();)*
            }
        }

        $(impl super::Routed for $operation {
            const ROUTE: super::Route = super::Route {
                id: stringify!($id),
                method: super::Method::$method,
                path: $path,
                tag: $tag,
                doc: concat!($($doc, "\n"),*),
            };
            type Argument = operations!(@either [$($type)?] [()]);
            type Input = operations!(@either [$(super::route::$input)?] [super::route::Nothing]);

            fn from_parts(names: Vec<String>, _argument: Self::Argument) -> Self {
                let [$($name),*] = names.try_into().expect("the path has each name");
                Self { $($name,)* $($argument: _argument)? }
            }

            fn into_parts(self) -> (Vec<String>, Self::Argument) {
                (vec![$(self.$name),*], { $(self.$argument)? })
            }
        })*
    };
    ($group:ident, without routes; $($rows:tt)*) => {
        operations!(@define $group, |engine| engine.local().map(|local| local as _); $($rows)*);
    };
    (@define $group:ident, |$engine:ident| $performer:expr; $(
        $(#[doc = $doc:literal])*
        $operation:ident($($name:ident),* $(; $argument:ident: $type:ty)?) -> $reply:ty {
            access: $access:expr,
            check: [$($check:expr),* $(,)?],
        }
    )*) => {
        pub trait $group: $(super::Perform<$operation> +)* Sync {}
        impl<Engine: $(super::Perform<$operation> +)* Sync> $group for Engine {}

        $(
            $(#[doc = $doc])*
            pub struct $operation {
                $(pub $name: String,)*
                $(pub $argument: $type,)?
            }

            #[allow(clippy::new_without_default, reason = "only some rows have no fields")]
            impl $operation {
                pub fn new($($name: &str,)* $($argument: $type)?) -> Self {
                    Self { $($name: $name.into(),)* $($argument)? }
                }
            }

            #[allow(unused_variables, reason = "not every field is checked, or limits access")]
            impl super::Operation for $operation {
                type Reply = $reply;

                fn check(&self) -> crate::Result<()> {
                    let Self { $($name,)* $($argument)? } = self;
                    $($check?;)*
                    Ok(())
                }

                fn access(&self) -> super::Access<'_> {
                    let Self { $($name,)* $($argument)? } = self;
                    $access
                }

                fn performer(
                    $engine: &dyn super::Operations,
                ) -> crate::Result<&dyn super::Perform<Self>> {
                    $performer
                }
            }
        )*
    };
    (@either [$given:ty] [$default:ty]) => { $given };
    (@either [] [$default:ty]) => { $default };
}

pub(super) use operations;
