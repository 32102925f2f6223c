//! How a client comes to trust a server, be it millpond or PostgreSQL.

use std::path::Path;
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{
    WantsClientCert, verify_server_cert_signed_by_trust_anchor, verify_server_name,
};
use rustls::crypto::{self, CryptoProvider, WebPkiSupportedAlgorithms};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{ClientConfig, ConfigBuilder, DigitallySignedStruct, RootCertStore, SignatureScheme};

use crate::{Error, Result};

pub fn provider() -> Arc<CryptoProvider> {
    #[allow(
        deprecated,
        reason = "ring lacks post-quantum key exchange, but needs only a C compiler"
    )]
    Arc::new(crypto::ring::default_provider())
}

pub fn client(
    roots: Option<Roots>,
    checks_name: bool,
) -> ConfigBuilder<ClientConfig, WantsClientCert> {
    let provider = provider();
    let verifier =
        Verifier { roots, checks_name, algorithms: provider.signature_verification_algorithms };
    let builder =
        ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
    let builder = builder.expect("ring has the default versions").dangerous();
    builder.with_custom_certificate_verifier(Arc::new(verifier))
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

#[derive(Debug)]
pub struct Roots {
    store: RootCertStore,
    given: Vec<CertificateDer<'static>>,
}

impl Roots {
    /// Without a file, those of the operating system.
    pub fn load(file: Option<&Path>) -> Result<Self> {
        let given = match file {
            None => rustls_native_certs::load_native_certs().certs,
            Some(path) => certificates(path)?,
        };
        let mut store = RootCertStore::empty();
        store.add_parsable_certificates(given.clone());
        Ok(Self { store, given })
    }
}

#[derive(Debug)]
struct Verifier {
    /// Without them the connection is encrypted, but the server is not identified.
    roots: Option<Roots>,
    checks_name: bool,
    algorithms: WebPkiSupportedAlgorithms,
}

type Verdict<T> = Result<T, rustls::Error>;

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> Verdict<ServerCertVerified> {
        if let Some(Roots { store, given }) = &self.roots {
            let parsed = ParsedCertificate::try_from(certificate)?;
            // A self-signed certificate that is its own root is common here, and has no chain.
            if !given.contains(certificate) {
                verify_server_cert_signed_by_trust_anchor(
                    &parsed,
                    store,
                    chain,
                    now,
                    self.algorithms.all,
                )?;
            }
            if self.checks_name {
                verify_server_name(&parsed, name)?;
            }
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Verdict<HandshakeSignatureValid> {
        crypto::verify_tls12_signature(message, certificate, signed, &self.algorithms)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Verdict<HandshakeSignatureValid> {
        crypto::verify_tls13_signature(message, certificate, signed, &self.algorithms)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}
