//! Loads the server's TLS certificate and key.

use std::path::Path;
use std::sync::Arc;

use millpond::Result;
use millpond::internals::tls::{certificates, provider, unreadable};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::pki_types::PrivateKeyDer;
use tokio_rustls::rustls::pki_types::pem::{self, PemObject};
use tokio_rustls::rustls::{self, ServerConfig};

use crate::Port;

pub struct Tls {
    /// An acceptor for each [`Port`], indexed by it. Only HTTP's offers ALPN.
    acceptors: [TlsAcceptor; 2],
    /// Whether other machines may also connect without TLS.
    pub(crate) is_optional: bool,
}

impl Tls {
    /// Loads a certificate and its key from PEM files. `certificate` has the server's certificate,
    /// followed by its chain.
    pub fn load(certificate: &Path, key: &Path, is_optional: bool) -> Result<Self> {
        let chain = certificates(certificate)?;
        // Only I/O errors are passed on, since the parser's other errors can quote a line of the
        // key.
        let secret = PrivateKeyDer::from_pem_file(key).map_err(|error| match error {
            pem::Error::Io(error) => unreadable(key, error),
            _ => unreadable(key, "it has no private key in PEM, or that is encrypted"),
        })?;
        let builder =
            ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions();
        let builder = builder.expect("ring has the default versions").with_no_client_auth();
        let stomp = builder.with_single_cert(chain, secret).map_err(|error| match error {
            rustls::Error::InconsistentKeys(_) => unreadable(
                key,
                format!("it is not the key of the first certificate in {}", certificate.display()),
            ),
            rustls::Error::InvalidCertificate(_) => unreadable(certificate, error),
            _ => unreadable(key, error),
        })?;
        let mut http = stomp.clone();
        http.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        Ok(Self { acceptors: [http, stomp].map(|config| Arc::new(config).into()), is_optional })
    }

    pub(crate) fn acceptor(&self, port: Port) -> &TlsAcceptor {
        &self.acceptors[port as usize]
    }
}
