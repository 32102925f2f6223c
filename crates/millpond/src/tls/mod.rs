//! TLS for clients: how they verify a server, whether that is millpond or PostgreSQL.

mod verifier;

use std::path::Path;
use std::sync::Arc;

use rustls::client::{WantsClientCert, WebPkiServerVerifier};
use rustls::crypto::{self, CryptoProvider};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, CertificateRevocationListDer};
use rustls::{
    CertificateError, ClientConfig, ConfigBuilder, RootCertStore, SupportedProtocolVersion,
};

use crate::{Error, Result};
use verifier::Verifier;
pub use verifier::{NameCheck, advice};

pub fn provider() -> Arc<CryptoProvider> {
    #[allow(
        deprecated,
        reason = "ring lacks post-quantum key exchange, but needs only a C compiler"
    )]
    Arc::new(crypto::ring::default_provider())
}

/// Starts a client's TLS configuration. Without `roots` the connection is encrypted, but the server
/// is not identified.
pub fn client(
    roots: Option<Roots>,
    name_check: NameCheck,
    versions: &[&'static SupportedProtocolVersion],
) -> ConfigBuilder<ClientConfig, WantsClientCert> {
    let provider = provider();
    let verifier =
        Verifier { roots, name_check, algorithms: provider.signature_verification_algorithms };
    let builder = ClientConfig::builder_with_provider(provider).with_protocol_versions(versions);
    let builder = builder.expect("ring has each version").dangerous();
    builder.with_custom_certificate_verifier(Arc::new(verifier))
}

/// Returns whether the handshake failed because none of the roots has signed the certificate.
pub fn is_from_another_issuer(error: &rustls::Error) -> bool {
    use CertificateError::{BadSignature, UnknownIssuer};
    matches!(error, rustls::Error::InvalidCertificate(UnknownIssuer | BadSignature))
}

pub fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let all = CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    match all.map_err(|error| unreadable(path, error))? {
        none if none.is_empty() => Err(unreadable(path, "it has no certificate in PEM")),
        all => Ok(all),
    }
}

pub fn unreadable(path: &Path, error: impl std::fmt::Display) -> Error {
    Error::invalid(format!("cannot use {} for TLS: {error}", path.display()))
}

/// The root certificates that a client trusts.
#[derive(Debug)]
pub struct Roots {
    store: RootCertStore,
    /// The roots as they were loaded, to recognize a server that presents one of them as its own.
    given: Vec<CertificateDer<'static>>,
    /// The verifier that checks a chain against lists of revoked certificates, if any were given.
    revocations: Option<Arc<WebPkiServerVerifier>>,
}

impl Roots {
    /// Loads the roots in a PEM file, or those of the operating system if there is no file.
    pub fn load(file: Option<&Path>) -> Result<Self> {
        let given = match file {
            None => rustls_native_certs::load_native_certs().certs,
            Some(path) => certificates(path)?,
        };
        let mut store = RootCertStore::empty();
        store.add_parsable_certificates(given.clone());
        Ok(Self { store, given, revocations: None })
    }

    /// Adds the revocation lists in `file`, if there is one, so that revoked certificates are
    /// refused.
    pub fn revoking(self, file: Option<&Path>) -> Result<Self> {
        let Some(path) = file else { return Ok(self) };
        let lists = CertificateRevocationListDer::pem_file_iter(path)
            .and_then(Iterator::collect::<Result<Vec<_>, _>>);
        let lists = lists.map_err(|error| unreadable(path, error))?;
        if lists.is_empty() {
            return Err(unreadable(path, "it has no revocation list in PEM"));
        }
        let builder =
            WebPkiServerVerifier::builder_with_provider(self.store.clone().into(), provider());
        let verifier = builder.with_crls(lists).enforce_revocation_expiration().build();
        Ok(Self { revocations: Some(verifier.map_err(|error| unreadable(path, error))?), ..self })
    }
}
