//! The HTTP client: how it logs in, and whom it trusts.

use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use percent_encoding::percent_decode_str;
use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderValue};
use reqwest::redirect::Policy;
use reqwest::{Client, Url};

use crate::options::ClientOptions;
use crate::tls::{self, NameCheck, Roots};
use crate::{Error, ErrorCode, Result};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);

/// It takes the name and the password out of `url`, so that no error can show them.
pub fn build(url: &mut Url, options: &ClientOptions) -> Result<Client> {
    let authorization = match (url.username(), url.password(), &options.token) {
        ("", None, token) => token.as_ref().map(|token| format!("Bearer {}", token.trim())),
        (name, password, _) => {
            let pair = format!("{name}:{}", password.unwrap_or_default());
            let pair: Vec<_> = percent_decode_str(&pair).collect();
            Some(format!("Basic {}", BASE64_STANDARD.encode(pair)))
        }
    };
    // They fail only for a URL without a host.
    let _ = url.set_username("").and(url.set_password(None));
    let mut headers = HeaderMap::new();
    if let Some(text) = authorization {
        let not_token = |_| Error::invalid("the token has a character that no token has");
        let mut value = HeaderValue::try_from(text).map_err(not_token)?;
        value.set_sensitive(true);
        headers.insert(AUTHORIZATION, value);
    }
    // Reading the system's roots takes a while, and with no redirects a plain URL never needs them.
    let is_tls = url.scheme() == "https";
    let roots = is_tls.then(|| Roots::load(options.ca_cert.as_deref())).transpose()?;
    Client::builder()
        // Proxy variables are meant for the web, and would send jobs for localhost elsewhere.
        .no_proxy()
        .redirect(Policy::none())
        .connect_timeout(CONNECT_TIMEOUT)
        .default_headers(headers)
        .tls_backend_preconfigured(
            tls::client(roots, NameCheck::Web, rustls::DEFAULT_VERSIONS).with_no_client_auth(),
        )
        .build()
        .map_err(|error| Error::new(ErrorCode::Unavailable, error.to_string()))
}

/// What to do, if it is the handshake that failed.
pub fn tls_advice(error: &reqwest::Error) -> Option<&'static str> {
    let mut cause: &(dyn std::error::Error + 'static) = error;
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
