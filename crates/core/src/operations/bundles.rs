//! The operations on bundles.

use super::access::Right;
use super::table::operations;
use crate::json::api::ListQuery;
use crate::{Bundle, Member, Page, check};

operations! {
    BundleOperations, tag "bundles";

    /// Count a bundle's members by state
    ShowBundle(name) -> Bundle {
        route: show_bundle, Get "/api/bundles/{name}",
        access: Right::Read.on_bundle(name),
        check: [check::bundle(name)],
    }

    /// List a bundle's members with their results, in the order of sending
    ListMembers(name; page: ListQuery) -> Page<Member> {
        route: list_results, Get "/api/bundles/{name}/results" with Query,
        access: Right::Read.on_bundle(name).costly(),
        check: [check::bundle(name), check::count("limit", page.limit()), page.position()],
    }

    /// Cancel a bundle's members and followers
    ///
    /// The count is of those that were scheduled, ready, leased or dead.
    CancelBundle(name) -> u64 {
        route: cancel_bundle, Post "/api/bundles/{name}/cancel",
        access: Right::Manage.on_all(),
        check: [check::bundle(name)],
    }
}
