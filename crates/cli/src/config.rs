//! The server's configuration. Flags beat `MILLPOND_*` variables, which beat the TOML file.
//!
//! The `config` crate is not used for the layers, since its errors do not name the variable at
//! fault, and quote a file's bad line even if that holds a password.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use millpond::{Durability, RetentionChange, SettingsChange};
use millpond_core::json::values::Span;
use millpond_core::json::{explain, nearest};
use millpond_server::sqs::PublicUrl;
use millpond_server::{Address, Role};
use millpond_text as text;
use serde::{Deserialize, Deserializer, de};
use toml::{Table, Value};

const PREFIX: &str = "MILLPOND_";
/// The `MILLPOND_*` variables that are flags of the command line, or its access token, and not keys
/// of the configuration.
const NOT_KEYS: [&str; 4] = ["url", "config", "token", "ca_cert"];
/// The top-level keys of the configuration, which are the fields of [`Config`].
#[rustfmt::skip]
const KEYS: [&str; 28] = [
    "data", "postgres", "memory", "durability", "http", "stomp", "log_level", "log_format", "defaults",
    "users", "anonymous", "anonymous_role", "tls_cert", "tls_key", "tls_optional", "allowed_queues",
    "max_message_size", "max_queues", "max_topics", "max_groups", "max_schedules", "max_schema_versions",
    "max_connections", "public_url",
    "max_waiting_receivers", "max_bytes_in_flight", "slow_client_timeout", "max_queues_in_metrics",
];

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub data: Option<PathBuf>,
    pub memory: Option<Text<bool>>,
    pub postgres: Option<String>,
    pub durability: Option<Text<Durability>>,
    pub http: Option<List<Address>>,
    pub stomp: Option<List<Address>>,
    pub public_url: Option<Text<PublicUrl>>,
    pub max_message_size: Option<Text<bytesize::ByteSize>>,
    pub allowed_queues: Option<List<String>>,
    pub log_level: Option<Text<tracing::Level>>,
    pub log_format: Option<Text<crate::commands::serve::logging::Format>>,
    pub users: BTreeMap<String, UserKeys>,
    pub anonymous: Option<List<String>>,
    pub anonymous_role: Option<Text<Role>>,
    pub tls_cert: Option<PathBuf>,
    pub tls_key: Option<PathBuf>,
    pub tls_optional: Option<Text<bool>>,
    pub max_queues: Option<Text<usize>>,
    pub max_topics: Option<Text<usize>>,
    pub max_groups: Option<Text<usize>>,
    pub max_schedules: Option<Text<usize>>,
    pub max_schema_versions: Option<Text<usize>>,
    pub max_connections: Option<Text<NonZeroUsize>>,
    pub max_waiting_receivers: Option<Text<NonZeroUsize>>,
    pub max_bytes_in_flight: Option<Text<bytesize::ByteSize>>,
    pub slow_client_timeout: Option<Span>,
    pub max_queues_in_metrics: Option<Text<NonZeroUsize>>,
    pub defaults: SettingsChange,
    /// The keys of `[defaults]` that are for topics.
    #[serde(skip)]
    pub topic_defaults: RetentionChange,
}

/// The keys of one user. Any can be missing, since each can come from a variable of its own.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct UserKeys {
    pub role: Option<Text<Role>>,
    pub queues: Option<List<String>>,
    pub password_hash: Option<Text<String>>,
    pub token_hashes: Option<List<String>>,
    pub access_keys: Option<List<String>>,
}

impl Config {
    pub fn durability(&self) -> Durability {
        self.durability.as_ref().map_or(Durability::Sync, |mode| mode.0)
    }

    pub fn is_memory(&self) -> bool {
        self.memory.as_ref().is_some_and(|memory| memory.0)
    }
}

/// Layers of configuration, each of which overrides those before it.
#[derive(Default)]
pub struct Layers {
    merged: Table,
    /// The `MILLPOND_*` variables that name no setting. The server warns of them.
    pub ignored_variables: Vec<String>,
}

impl Layers {
    pub fn file(&mut self, path: &Path) -> Result<(), String> {
        self.text(&read(path)?, path)
    }

    pub fn text(&mut self, text: &str, path: &Path) -> Result<(), String> {
        let source = path.display();
        let table = text.parse().map_err(|error: toml::de::Error| {
            let line = text[..error.span().map_or(0, |span| span.start)].split('\n').count();
            // The TOML parser's full error quotes the bad line. If the file may hold a password,
            // give only the line's number and the message.
            match ["postgres", "user", "password", "token"].iter().any(|word| text.contains(word)) {
                true => format!("{source}: line {line}: {}", error.message()),
                false => format!("{source}: {error}"),
            }
        })?;
        self.add(table, source)
    }

    /// Adds the `MILLPOND_*` variables as a layer. A double underscore nests, so
    /// `MILLPOND_DEFAULTS__LEASE` is `lease` under `[defaults]`.
    pub fn variables(&mut self, variables: &BTreeMap<String, String>) -> Result<(), String> {
        let mut layer = Self::default();
        for (name, value) in variables.iter().filter(|(_, value)| !value.is_empty()) {
            let Some(key) = name.strip_prefix(PREFIX).map(str::to_lowercase) else { continue };
            let mut path = key.split("__");
            let first = path.next().unwrap_or_default();
            if KEYS.contains(&first) {
                let path: Vec<_> = path.collect();
                let nest =
                    |value, key: &&str| Value::Table(Table::from_iter([((*key).into(), value)]));
                let value = path.iter().rev().fold(value.as_str().into(), nest);
                let table = Table::from_iter([(first.into(), value)]);
                check(&table, name)?;
                merge(&mut layer.merged, table);
            } else if !NOT_KEYS.contains(&first) {
                // An unknown variable is an error only if it looks like a typo of a key. Others are
                // ignored, since Kubernetes sets MILLPOND_POSTGRES_PORT and the like for its
                // services.
                let is_a_service = first.contains("_service_")
                    || first.contains("_port_")
                    || value.starts_with("tcp://");
                let Some(meant) = nearest(first, KEYS).filter(|_| !is_a_service) else {
                    self.ignored_variables.push(name.clone());
                    continue;
                };
                let nested = if meant == "defaults" { "__…" } else { "" };
                let meant = meant.to_uppercase();
                return Err(format!(
                    "unknown variable {name}; did you mean {PREFIX}{meant}{nested}?"
                ));
            }
        }
        self.add(layer.merged, "the MILLPOND_* variables")
    }

    /// Checks `table` and adds it as a layer. `source` names it in errors.
    pub fn add(&mut self, table: Table, source: impl Display) -> Result<(), String> {
        let layer = check(&table, &source)?;
        // `data`, `memory` and `postgres` are one choice, so a layer that sets one removes those of
        // earlier layers.
        let places = [
            ("data", layer.data.is_some()),
            ("memory", layer.is_memory()),
            ("postgres", layer.postgres.is_some()),
        ];
        match places.iter().filter(|(_, is_chosen)| *is_chosen).collect::<Vec<_>>()[..] {
            [] => {}
            [_] => {
                for (key, _) in &places {
                    self.merged.remove(*key);
                }
            }
            [(one, _), (other, _), ..] => {
                return Err(format!("{source}: give `{one}` or `{other}`, not both"));
            }
        }
        merge(&mut self.merged, table);
        Ok(())
    }

    pub fn config(&self) -> Result<Config, String> {
        check(&self.merged, "the configuration")
    }

    /// Returns the top-level keys whose values differ from those in `old`.
    pub fn changes_from(&self, old: &Self) -> impl Iterator<Item = &'static str> {
        KEYS.into_iter().filter(|key| self.merged.get(*key) != old.merged.get(*key))
    }
}

/// Returns a file's text, without a byte order mark and with LF for each line break.
pub fn read(path: &Path) -> Result<String, String> {
    let source = path.display();
    let bytes = std::fs::read(path).map_err(|error| format!("cannot read {source}: {error}"))?;
    let text = text::decode(&bytes).map_err(|fault| format!("{source}: {fault}"))?;
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

/// Parses a table as a [`Config`], splitting `[defaults]` into the keys for queues and those for
/// topics.
fn check(table: &Table, source: impl Display) -> Result<Config, String> {
    let mut table = table.clone();
    let mut retention = Table::new();
    if let Some(Value::Table(defaults)) = table.get_mut("defaults") {
        retention.extend(
            defaults
                .clone()
                .into_iter()
                .filter(|(key, _)| key.starts_with("retain") || key == "drop_unread"),
        );
        defaults.retain(|key, _| !retention.contains_key(key));
    }
    let config =
        parse(retention).and_then(|topic_defaults| Ok(Config { topic_defaults, ..parse(table)? }));
    config.map_err(|fault| format!("{source}: {fault}"))
}

/// Parses flags, whose values are text, with the code that reads the same values from JSON and
/// TOML.
pub fn parse_flags<T: de::DeserializeOwned>(flags: &impl serde::Serialize) -> Result<T, String> {
    parse(Table::try_from(flags).expect("the flags are text"))
}

/// Reads a table. An error names the key, and suggests the nearest one to an unknown key.
fn parse<T: de::DeserializeOwned>(table: Table) -> Result<T, String> {
    serde_path_to_error::deserialize(table).map_err(|error| {
        let complaint = explain(Some(&error.path().to_string()), error.inner().message());
        complaint.replacen("unknown field", "unknown key", 1)
    })
}

fn merge(base: &mut Table, layer: Table) {
    for (key, value) in layer {
        match (base.get_mut(&key), value) {
            (Some(Value::Table(base)), Value::Table(layer)) => merge(base, layer),
            (_, value) => drop(base.insert(key, value)),
        }
    }
}

/// A value that reads the same from TOML as from the text of a variable or a flag.
pub struct Text<T>(pub T);

/// A list, written as an array, as one value, or as text with commas between the values.
pub struct List<T>(pub Vec<T>);

fn scalar<T: FromStr<Err: Display>, E: de::Error>(value: &Value) -> Result<T, E> {
    let text = match value {
        Value::String(text) => text.trim().to_owned(),
        Value::Array(_) | Value::Table(_) => return Err(E::custom("expected a single value")),
        other => other.to_string(),
    };
    text.parse().map_err(E::custom)
}

impl<'de, T: FromStr<Err: Display>> Deserialize<'de> for Text<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        scalar(&Value::deserialize(deserializer)?).map(Self)
    }
}

impl<'de, T: FromStr<Err: Display>> Deserialize<'de> for List<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let values = match Value::deserialize(deserializer)? {
            Value::Array(values) => values,
            Value::String(text) => text.split(',').map(Into::into).collect(),
            value => vec![value],
        };
        values.iter().map(scalar).collect::<Result<_, _>>().map(Self)
    }
}
