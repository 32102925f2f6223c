//! Paging through listings that are ordered by name.

use millpond_core::internal::*;

use super::columns::storable;
use crate::Page;

/// Returns the name that a page starts after, and how many rows to fetch: one more than `limit`, to
/// learn whether there is a next page.
pub fn page_range(after: Option<&str>, limit: usize) -> (String, i64) {
    (storable(after.unwrap_or_default()), limit as i64 + 1)
}

/// Makes a page from the items that were fetched for [`page_range`].
pub fn page<T>(mut items: Vec<T>, limit: usize, name: impl Fn(&T) -> &String) -> Page<T> {
    let next = (items.len() > limit).then(|| name(&items[limit - 1]).clone());
    items.truncate(limit);
    Page::new(items, next)
}
