//! Reads a version of a JSON Schema from its row.

use millpond_schema::Validator;
use tokio_postgres::Row;

use super::columns;

/// The columns that [`schema_from`] reads.
pub const SCHEMA: &str = "name, version, created_at, json";

pub fn schema_from(row: &Row) -> Validator {
    Validator::new(row.get(0), row.get::<_, i32>(1) as u32, columns::time(row.get(2)), row.get(3))
}
