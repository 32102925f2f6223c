use millpond_core::columns::storable;

use crate::Page;

/// The name that a page starts after, and how many to fetch to know whether there is a next.
pub fn page_range(after: Option<&str>, limit: usize) -> (String, i64) {
    (storable(after.unwrap_or_default()), limit as i64 + 1)
}

pub fn page<T>(mut items: Vec<T>, limit: usize, name: impl Fn(&T) -> &String) -> Page<T> {
    let next = (items.len() > limit).then(|| name(&items[limit - 1]).clone());
    items.truncate(limit);
    Page::new(items, next)
}
