//! A statement's parameters, and what its failure means.

use tokio_postgres::error::SqlState;
use tokio_postgres::types::{ToSql, Type};
use tokio_postgres::{Client, Row};

use crate::{Error, ErrorCode, Result};

/// A value that knows its SQL type, so that a statement takes one round trip and needs no name.
pub trait Parameter: ToSql + Sync {
    fn typed(&self) -> (&(dyn ToSql + Sync), Type);
}

/// A Rust type's SQL type, and the SQL type of an array of it.
pub trait Typed {
    const TYPE: Type;
    const ARRAY: Type;
}

macro_rules! typed {
    ($($rust:ty: $one:ident, $many:ident;)*) => {$(
        impl Typed for $rust {
            const TYPE: Type = Type::$one;
            const ARRAY: Type = Type::$many;
        }
    )*};
}

typed! {
    bool: BOOL, BOOL_ARRAY;
    i32: INT4, INT4_ARRAY;
    i64: INT8, INT8_ARRAY;
    &str: TEXT, TEXT_ARRAY;
    String: TEXT, TEXT_ARRAY;
    &[u8]: BYTEA, BYTEA_ARRAY;
}

impl<T: Typed> Typed for Option<T> {
    const TYPE: Type = T::TYPE;
    const ARRAY: Type = T::ARRAY;
}

impl<T: Typed> Typed for Vec<T> {
    const TYPE: Type = T::ARRAY;
    const ARRAY: Type = T::ARRAY;
}

impl<T: Typed + ToSql + Sync> Parameter for T {
    fn typed(&self) -> (&(dyn ToSql + Sync), Type) {
        (self, T::TYPE)
    }
}

pub type Parameters<'a> = [&'a dyn Parameter];

pub async fn run(
    client: &Client,
    sql: &str,
    parameters: &Parameters<'_>,
) -> Result<Vec<Row>, Failure> {
    let typed: Vec<_> = parameters.iter().map(|parameter| parameter.typed()).collect();
    Ok(client.query_typed(sql, &typed).await?)
}

/// Returns the first column of the first row, for a statement that always returns a row.
pub fn value<'a, T: tokio_postgres::types::FromSql<'a>>(rows: &'a [Row]) -> Result<T> {
    let value = rows.first().and_then(|row| row.try_get(0).ok());
    value.ok_or_else(|| Error::new(ErrorCode::Storage, "the database gave an unexpected answer"))
}

/// A statement's error, with what it means for trying again.
pub struct Failure {
    pub error: Error,
    pub kind: Kind,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// The statement may or may not have taken effect. With every other kind, nothing changed.
    Unknown,
    /// The statement was refused, for a reason that no other kind covers.
    Refused,
    /// The statement lost a deadlock or a serialization conflict, and can be run again at once.
    Collided,
    /// The statement's lock timeout ran out.
    LockedOut,
    /// The statement needs read committed, and ran at a stricter level.
    Isolated,
    /// A body is over this limit.
    TooLarge(usize),
    /// A message would expire before it falls due, if it is sent at this time.
    CannotRun(i64),
    /// A queue's schema is not the one that the bodies were checked against.
    OtherSchema,
    /// A schedule has changed since it was read, or a commit's idempotency key or a moved
    /// message's id is taken.
    Changed,
}

impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        failure.error
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { kind: if error.is_in_doubt() { Kind::Unknown } else { Kind::Refused }, error }
    }
}

impl From<tokio_postgres::Error> for Failure {
    fn from(error: tokio_postgres::Error) -> Self {
        use ErrorCode::*;
        let Some(raised) = error.as_db_error() else {
            return no_answer(&cause(&error)).into();
        };
        // The error's detail is never shown, since it can quote a row.
        let state = raised.code();
        let message = raised.message();
        let ours = |code, kind| Self { error: Error::new(code, message), kind };
        let theirs = |code, kind, advice: &str| Self {
            error: Error::new(code, format!("PostgreSQL says: {message}{advice}")),
            kind,
        };
        match state.code() {
            "MP400" if raised.detail() == Some("isolation") => ours(InvalidRequest, Kind::Isolated),
            "MP400" => {
                let sent_at = raised.detail().and_then(|time| time.parse().ok());
                ours(InvalidRequest, sent_at.map_or(Kind::Refused, Kind::CannotRun))
            }
            "MP403" => ours(QueueNotAllowed, Kind::Refused),
            "MP404" => ours(NotFound, Kind::Refused),
            "MP409" => ours(LeaseLost, Kind::Refused),
            "MP412" => ours(Unavailable, Kind::OtherSchema),
            "MP413" => {
                let limit = raised.detail().and_then(|limit| limit.parse().ok());
                ours(TooLarge, limit.map_or(Kind::Refused, Kind::TooLarge))
            }
            "MP423" => ours(InUse, Kind::Refused),
            "MP428" => ours(Unavailable, Kind::Changed),
            "MP429" => ours(QueueFull, Kind::Refused),
            _ if *state == SqlState::LOCK_NOT_AVAILABLE => {
                let advice = "; an open transaction holds what this call needs, so try again";
                theirs(Unavailable, Kind::LockedOut, advice)
            }
            _ if *state == SqlState::DISK_FULL => theirs(DiskFull, Kind::Unknown, ""),
            _ if *state == SqlState::INVALID_SCHEMA_NAME => {
                theirs(Storage, Kind::Refused, "; run `millpond migrate`")
            }
            _ if [SqlState::UNDEFINED_FUNCTION, SqlState::UNDEFINED_COLUMN].contains(state) => {
                theirs(
                    Storage,
                    Kind::Refused,
                    "; if the schema millpond is older than this release, run `millpond migrate`",
                )
            }
            _ if *state == SqlState::UNDEFINED_TABLE && message.contains("millpond.serves_") => {
                let message = "the schema millpond does not serve this release; upgrade millpond if the \
                    schema has been migrated, or else run `millpond migrate`";
                Self { error: Error::new(Unavailable, message), kind: Kind::Refused }
            }
            _ if *state == SqlState::READ_ONLY_SQL_TRANSACTION => {
                theirs(Unavailable, Kind::Unknown, "; it is a standby now")
            }
            code if code.starts_with("40") => theirs(Unavailable, Kind::Collided, "; try again"),
            code if code.starts_with("22") => theirs(InvalidRequest, Kind::Refused, ""),
            code if ["08", "53", "57"].iter().any(|class| code.starts_with(class)) => {
                no_answer(message).into()
            }
            _ => theirs(Storage, Kind::Refused, ""),
        }
    }
}

/// Returns the error for a call that may or may not have taken effect.
pub fn no_answer(cause: &str) -> Error {
    let message =
        format!("no answer from PostgreSQL ({cause}); the call may or may not have taken effect");
    Error::new(ErrorCode::Unavailable, message)
}

/// Returns the server's message, or else the text of the error's innermost cause.
pub fn cause(error: &tokio_postgres::Error) -> String {
    let causes =
        std::iter::successors(Some(error as &dyn std::error::Error), |error| error.source());
    let last = || causes.last().map(ToString::to_string).unwrap_or_default();
    error.as_db_error().map_or_else(last, |raised| raised.message().into())
}
