//! Lets engines build the structs that users can only read.

/// Defines a `#[non_exhaustive]` struct, which no other crate can build, and a twin with the same
/// fields, which an engine can. So a new field breaks no user, and every engine has to fill it.
macro_rules! with_fields {
    ($twin:ident, $($definition:tt)*) => {
        $($definition)*
        with_fields!(@twin $twin, $($definition)*);
    };
    (@twin $twin:ident, $(#[$_meta:meta])* pub struct $name:ident {
        $($(#[$_field_meta:meta])* $_visibility:vis $field:ident: $type:ty,)*
    }) => {
        pub struct $twin {
            $(pub $field: $type,)*
        }

        impl $twin {
            #[inline]
            pub fn build(self) -> $name {
                $name { $($field: self.$field,)* }
            }
        }
    };
}

pub(crate) use with_fields;
