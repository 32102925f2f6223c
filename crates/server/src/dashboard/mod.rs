//! Serves the dashboard: the files in `web`, unchanged. The dashboard is a client of the native
//! API, and has no API routes of its own.

use axum::Router;
use axum::http::header::{
    CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, REFERRER_POLICY, X_CONTENT_TYPE_OPTIONS,
};
use axum::routing::get;

/// The Content Security Policy. It requires trusted types and allows no policy to create them, so
/// even a bug in the dashboard cannot turn text into markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'; trusted-types 'none'";

macro_rules! files {
    ($($name:literal),* $(,)?) => {
        &[("/", include_str!("web/index.html")), $((concat!("/dashboard/", $name), include_str!(concat!("web/", $name)))),*]
    };
}

/// The URL path and the content of each file.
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

/// Returns whether `path` is one of the dashboard's files.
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
            // The files are small, and after an upgrade a browser must not mix old ones with new.
            (CACHE_CONTROL, "no-cache"),
        ];
        router.route(path, get(async move || (headers, text)))
    })
}
