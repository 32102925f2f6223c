//! The dashboard: the files in `web`, as they are. It is a client of the native API, and has no route of its own.

use axum::Router;
use axum::http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS,
};
use axum::routing::get;

/// With trusted types and no policy for them, no text can become markup even by a slip of ours.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";

macro_rules! files {
    ($($name:literal),* $(,)?) => {
        &[("/", include_str!("web/index.html")), $((concat!("/dashboard/", $name), include_str!(concat!("web/", $name)))),*]
    };
}

/// Each with its path.
const FILES: &[(&str, &str)] = files![
    "actions.js",
    "api.js",
    "app.js",
    "body.js",
    "chart.js",
    "dialogs.js",
    "dom.js",
    "format.js",
    "icon.svg",
    "parts.js",
    "settings.js",
    "style.css",
    "vitals.js",
    "pages/job.js",
    "pages/overview.js",
    "pages/queue.js",
    "pages/schedules.js",
    "pages/sign-in.js",
    "pages/topics.js",
];

pub fn has(path: &str) -> bool {
    !path.starts_with("/api/") && FILES.iter().any(|(file_path, _)| *file_path == path)
}

pub fn routes() -> Router {
    FILES.iter().fold(Router::new(), |router, &(path, text)| {
        let kind = match path.rsplit('.').next() {
            Some("js") => "text/javascript; charset=utf-8",
            Some("css") => "text/css; charset=utf-8",
            Some("svg") => "image/svg+xml",
            _ => "text/html; charset=utf-8",
        };
        let headers = [
            (CONTENT_TYPE, kind),
            (CONTENT_SECURITY_POLICY, POLICY),
            (X_CONTENT_TYPE_OPTIONS, "nosniff"),
            (REFERRER_POLICY, "same-origin"),
            // They are small, and an upgrade must not mix old ones with new.
            (CACHE_CONTROL, "no-cache"),
        ];
        router.route(path, get(async move || (headers, text)))
    })
}
