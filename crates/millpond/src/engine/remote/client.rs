//! The HTTP client: where it connects, how it logs in, and whom it trusts.

use std::error::Error as StdError;
use std::task::{Context, Poll};
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::future::BoxFuture;
use http_body_util::Full;
use hyper::body::Bytes;
use hyper::header::{AUTHORIZATION, CONTENT_TYPE, HeaderValue};
use hyper::{Method, Request, Uri};
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::{self, ResponseFuture};
use hyper_util::rt::{TokioExecutor, TokioTimer};
use percent_encoding::{
    AsciiSet, CONTROLS, NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode,
};
use tokio::time::timeout;
use tower_service::Service;

use crate::options::ClientOptions;
use crate::tls::{self, NameCheck, Roots};
use crate::{Error, Result};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a connection is silent before TCP checks that the server is still there, and the time
/// between such checks. Three that fail end the connection.
const KEEPALIVE: Duration = Duration::from_secs(15);

/// The characters that are encoded in the path of a server's URL, besides all that are not ASCII.
const NOT_IN_A_PATH: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>').add(b'`');

pub type HttpRequest = Request<Full<Bytes>>;

pub struct Client {
    pool: legacy::Client<Connector, Full<Bytes>>,
    /// The server's scheme, host and port. It has no credentials, so errors can show it.
    pub origin: String,
    /// The path under which a proxy serves the server, without a trailing slash.
    prefix: String,
    authorization: Option<HeaderValue>,
}

impl Client {
    pub fn new(url: &str, options: &ClientOptions) -> Result<Self> {
        let (login, uri) = parse(url.trim())?;
        let authorization = match (login, &options.token) {
            (Some(login), _) => Some(format!("Basic {}", BASE64_STANDARD.encode(login))),
            (None, token) => token.as_ref().map(|token| format!("Bearer {}", token.trim())),
        };
        let not_token = |_| Error::invalid("the token has a character that no token has");
        let mut authorization =
            authorization.map(HeaderValue::try_from).transpose().map_err(not_token)?;
        if let Some(value) = &mut authorization {
            value.set_sensitive(true);
        }
        let scheme = uri.scheme_str().unwrap_or_default();
        // Reading the system's roots takes a while, and a plain URL never needs them.
        let roots = (scheme == "https").then(|| Roots::load(options.ca_cert.as_deref()));
        let tls = tls::client(roots.transpose()?, NameCheck::Web, rustls::DEFAULT_VERSIONS);
        let connector = HttpsConnectorBuilder::new()
            .with_tls_config(tls.with_no_client_auth())
            .https_or_http()
            .enable_http1()
            .wrap_connector(tcp_connector());
        Ok(Self {
            pool: legacy::Client::builder(TokioExecutor::new())
                .pool_timer(TokioTimer::new())
                .build(Connector(connector)),
            origin: format!("{scheme}://{}", uri.authority().expect("it has a host")),
            prefix: uri.path().trim_end_matches('/').into(),
            authorization,
        })
    }

    /// Returns a request for `path`, with `names` in place of its placeholders such as `{queue}`.
    /// `body` is JSON, or empty.
    pub fn request(
        &self,
        method: Method,
        (path, names): (&str, &[impl AsRef<str>]),
        query: &str,
        body: Vec<u8>,
    ) -> Result<HttpRequest> {
        let mut url = format!("{}{}", self.origin, self.prefix);
        let mut names = names.iter();
        for segment in path.split('/').skip(1) {
            url.push('/');
            match segment.starts_with('{').then(|| names.next()).flatten() {
                Some(name) => url.extend(utf8_percent_encode(name.as_ref(), NON_ALPHANUMERIC)),
                None => url.push_str(segment),
            }
        }
        if !query.is_empty() {
            url = format!("{url}?{query}");
        }
        let mut request = Request::builder().uri(url);
        if let Some(authorization) = &self.authorization {
            request = request.header(AUTHORIZATION, authorization);
        }
        if matches!(method, Method::POST | Method::PUT) {
            request = request.header(CONTENT_TYPE, "application/json");
        }
        let too_long = |_| Error::invalid("the request's URL is too long; give shorter texts");
        request.method(method).body(body.into()).map_err(too_long)
    }

    pub fn send(&self, request: HttpRequest) -> ResponseFuture {
        self.pool.request(request)
    }
}

/// Makes connections, each within `CONNECT_TIMEOUT` for its name's lookup, TCP and TLS together.
#[derive(Clone)]
struct Connector(HttpsConnector<HttpConnector>);

impl Service<Uri> for Connector {
    type Response = <HttpsConnector<HttpConnector> as Service<Uri>>::Response;
    type Error = Box<dyn StdError + Send + Sync>;
    type Future = BoxFuture<'static, Result<Self::Response, Self::Error>>;

    fn poll_ready(&mut self, cx: &mut Context) -> Poll<Result<(), Self::Error>> {
        self.0.poll_ready(cx)
    }

    fn call(&mut self, server: Uri) -> Self::Future {
        let connecting = timeout(CONNECT_TIMEOUT, self.0.call(server));
        Box::pin(async { connecting.await.unwrap_or_else(|_| Err("it timed out".into())) })
    }
}

fn tcp_connector() -> HttpConnector {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    // This is shared out among a host's addresses, so that one which hangs leaves time for the
    // others.
    tcp.set_connect_timeout(Some(CONNECT_TIMEOUT));
    tcp.set_keepalive(Some(KEEPALIVE));
    tcp.set_keepalive_interval(Some(KEEPALIVE));
    tcp.set_keepalive_retries(Some(3));
    #[cfg(target_os = "linux")]
    tcp.set_tcp_user_timeout(Some(2 * KEEPALIVE));
    tcp
}

/// Splits a server's URL into its decoded `name:password`, if it has one, and the rest. An error
/// quotes no part of the URL, since that may be the password.
fn parse(url: &str) -> Result<(Option<Vec<u8>>, Uri)> {
    let bad = |cause: &str| {
        Error::invalid(format!("bad server URL ({cause}); write it like http://localhost:1337"))
    };
    let (scheme, rest) = url.split_once("://").ok_or_else(|| bad("it has no scheme"))?;
    let (authority, path) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
    let (login, address) = authority.rsplit_once('@').unwrap_or(("", authority));
    let path = utf8_percent_encode(path, NOT_IN_A_PATH);
    let uri = Uri::try_from(format!("{scheme}://{address}{path}"));
    let uri = uri.map_err(|error| bad(&error.to_string()))?;
    let host = uri.host().filter(|host| !host.is_empty()).ok_or_else(|| bad("it has no host"))?;
    // `Uri` reads a port that is not a number as no port, which would lead to port 80. So such a
    // URL is refused here.
    if uri.port().is_none() && address.trim_end_matches(':') != host {
        return Err(bad("invalid port number"));
    }
    let colon = if login.contains(':') { "" } else { ":" };
    let pair = format!("{login}{colon}");
    Ok(((pair != ":").then(|| percent_decode_str(&pair).collect()), uri))
}

/// Returns what the user can do about a connection that failed in its TLS handshake.
pub fn tls_advice(error: &legacy::Error) -> Option<&'static str> {
    let mut cause: &(dyn StdError + 'static) = error;
    while !cause.is::<rustls::Error>() {
        // An I/O error does not give what it wraps as its source.
        cause = match cause.downcast_ref::<std::io::Error>() {
            Some(wrapper) => wrapper.get_ref()?,
            None => cause.source()?,
        };
    }
    error.is_connect().then_some(match cause.downcast_ref() {
        Some(rustls::Error::InvalidCertificate(_)) => {
            "use a name that its certificate has, and give its issuer's as `ca_cert` (--ca-cert)"
        }
        _ => "start the server with --tls-cert and --tls-key, or use http://",
    })
}
