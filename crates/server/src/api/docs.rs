//! The page at `/api/docs/`, which is Swagger UI on the server's OpenAPI document. Its links are
//! all relative, so that it works under a proxy's sub-path too.

use axum::Router;
use axum::http::header::CONTENT_TYPE;
use axum::response::{Html, Redirect};
use axum::routing::get;
use swagger_ui_redist::{SwaggerUi, SwaggerUiStaticFile};

const PAGE: &str = r#"<!doctype html>
<html lang="en">
  <meta charset="utf-8" />
  <title>millpond's API</title>
  <link rel="icon" href="../../dashboard/icon.svg" />
  <link rel="stylesheet" href="swagger-ui.css" />
  <div id="swagger-ui"></div>
  <script src="swagger-ui-bundle.js"></script>
  <script src="swagger-initializer.js"></script>
</html>
"#;

/// The script that starts the page. The validator is off, since it is a web service and the page
/// has to work offline.
const START: &str = r##"SwaggerUIBundle({
  "dom_id": "#swagger-ui",
  "url": "../openapi.json",
  "deepLinking": true,
  "validatorUrl": "none"
});
"##;

const JAVASCRIPT: &str = "text/javascript; charset=utf-8";

pub fn routes() -> Router {
    let mut router = Router::new()
        .route("/api/docs", get(Redirect::to("docs/")))
        .route("/api/docs/", get(Html(PAGE)))
        .route("/api/docs/index.html", get(Html(PAGE)))
        .route("/api/docs/swagger-initializer.js", get(([(CONTENT_TYPE, JAVASCRIPT)], START)));
    for (file, content) in SwaggerUi::static_files() {
        let kind = match file {
            SwaggerUiStaticFile::Css => "text/css; charset=utf-8",
            SwaggerUiStaticFile::Js => JAVASCRIPT,
            _ => continue,
        };
        let path = format!("/api/docs/{}", file.file_name());
        router = router.route(&path, get(([(CONTENT_TYPE, kind)], *content)));
    }
    router
}
