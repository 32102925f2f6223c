//! The macros that turn the table of settings into code.

/// Defines `Settings` and `SettingsChange`, with a field in each for each row.
macro_rules! settings {
    ($(
        $(#[$doc:meta])*
        $name:ident: $type:ty as $json:ident $(<$inner:ident>)? = $default:expr,
            tag $tag:literal $(, check $check:ident)?;
    )*) => {
        /// How a queue treats its messages. A change applies to those that it holds already.
        #[derive(Clone, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct Settings {
            $($(#[$doc])* pub $name: $type,)*
        }

        impl Default for Settings {
            fn default() -> Self {
                Self { $($name: $default,)* }
            }
        }

        #[easy_ext::ext(SettingsInternals)]
        pub impl Settings {
            /// Returns every setting, for an engine to store or to load.
            fn fields(&mut self) -> Vec<SettingField<'_>> {
                vec![$(SettingField {
                    name: stringify!($name),
                    tag: $tag,
                    value: (&mut self.$name).into(),
                }),*]
            }
        }

        /// The settings to change. All others stay as they are.
        #[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
        #[cfg_attr(feature = "openapi", derive(utoipa::ToSchema), schema(as = Settings))]
        #[serde(default, deny_unknown_fields, expecting = "queue settings")]
        #[must_use]
        pub struct SettingsChange {
            $(
                $(#[$doc])*
                #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "Kind::read")]
                $name: Option<$json $(<$inner>)?>,
            )*
        }

        impl SettingsChange {
            /// Returns a change that changes nothing.
            pub fn new() -> Self {
                Self::default()
            }

            $(setter!($name: $type as $json $(<$inner>)?);)*

            fn applied_unchecked(&self, mut settings: Settings) -> Settings {
                $(if let Some(new) = &self.$name {
                    new.clone().apply(&mut settings.$name);
                })*
                settings
            }
        }

        #[easy_ext::ext(SettingsChangeInternals)]
        pub impl SettingsChange {
            /// Returns `settings` with this change made, or the reason why it makes no sense. Only
            /// what changes is checked, since an earlier release may have allowed more.
            fn applied_to(&self, settings: &Settings) -> Result<Settings> {
                let new = self.applied_unchecked(settings.clone());
                $($(if self.$name.is_some() {
                    checks::$check(stringify!($name), &new.$name)?;
                })?)*
                Ok(new)
            }

            /// Returns whether the change gives a `ttl`, which an engine then has to pass on to the
            /// queue's messages.
            fn has_ttl(&self) -> bool {
                self.ttl.is_some()
            }
        }

        impl From<&Settings> for SettingsChange {
            fn from(settings: &Settings) -> Self {
                Self { $($name: Some(Kind::of(settings.$name.clone())),)* }
            }
        }
    };
}

/// Defines a setting's method on `SettingsChange`. Its arguments depend on the type in JSON.
macro_rules! setter {
    ($name:ident: $type:ty as BackoffChange) => {
        setter!($name(min: Duration, max: Duration) = Backoff { min, max });
    };
    ($name:ident: $type:ty as Span) => {
        setter!($name(length: Duration) = length);
    };
    ($name:ident: $type:ty as Option<String>) => {
        setter!($name(name: Option<&str>) = name.map(String::from));
    };
    ($name:ident: $type:ty as Pairs) => {
        setter!($name(pairs: $type) = pairs);
    };
    ($name:ident: $type:ty as $json:ty) => {
        setter!($name(value: impl Into<$type>) = value.into());
    };
    ($name:ident($($argument:ident: $type:ty),*) = $value:expr) => {
        #[doc = concat!("Sets [`Settings::", stringify!($name), "`].")]
        pub fn $name(self, $($argument: $type),*) -> Self {
            Self { $name: Some(Kind::of($value)), ..self }
        }
    };
}

pub(super) use {setter, settings};
