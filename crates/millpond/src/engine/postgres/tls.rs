//! `sslmode` and its files, with the meanings that libpq gives them.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{self, WebPkiSupportedAlgorithms};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{ClientConfig, DigitallySignedStruct, RootCertStore, SignatureScheme};
use tokio_postgres::config::SslMode;
use tokio_postgres_rustls::MakeRustlsConnect;

use crate::{Error, Result};

/// In place of a file of roots: those of the operating system.
const SYSTEM: &str = "system";

#[derive(Default)]
pub struct Tls {
    mode: Option<String>,
    roots: Option<String>,
    certificate: Option<String>,
    key: Option<String>,
}

impl Tls {
    /// Takes an option of the URL, if it is one of these.
    pub fn take(&mut self, name: &str, value: &str) -> bool {
        let option = match name {
            "sslmode" => &mut self.mode,
            "sslrootcert" => &mut self.roots,
            "sslcert" => &mut self.certificate,
            "sslkey" => &mut self.key,
            _ => return false,
        };
        *option = Some(value.into());
        true
    }

    pub fn mode(&self) -> Result<SslMode> {
        match self.mode_name() {
            "disable" => Ok(SslMode::Disable),
            "allow" | "prefer" => Ok(SslMode::Prefer),
            "require" | "verify-ca" | "verify-full" => Ok(SslMode::Require),
            other => Err(Error::invalid(format!(
                "`sslmode` is {other:?}; use disable, allow, prefer, require, verify-ca or verify-full"
            ))),
        }
    }

    pub fn connector(&self) -> Result<MakeRustlsConnect> {
        #[allow(
            deprecated,
            reason = "ring lacks post-quantum key exchange, but needs only a C compiler"
        )]
        let provider = Arc::new(crypto::ring::default_provider());
        let verifies = self.mode_name().starts_with("verify") || self.roots.is_some();
        let verifier = Verifier {
            roots: verifies.then(|| self.roots()).transpose()?,
            // Anybody can get a certificate from one of the system's roots, for a name of their own.
            checks_name: self.mode_name() == "verify-full"
                || self.roots.as_deref().is_none_or(|r| r == SYSTEM),
            algorithms: provider.signature_verification_algorithms,
        };
        let builder =
            ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
        let builder = builder.expect("ring has the default versions").dangerous();
        let builder = builder.with_custom_certificate_verifier(Arc::new(verifier));
        let mut config = match (&self.certificate, &self.key) {
            (None, None) => builder.with_no_client_auth(),
            (Some(certificate), Some(key)) => {
                let secret = PrivateKeyDer::from_pem_file(key).map_err(|e| unreadable(key, e))?;
                let config = builder.with_client_auth_cert(certificates(certificate)?, secret);
                config.map_err(|error| unreadable(key, error))?
            }
            _ => return Err(Error::invalid("give both `sslcert` and `sslkey`, or neither")),
        };
        config.alpn_protocols = vec![b"postgresql".into()];
        Ok(MakeRustlsConnect::new(config))
    }

    fn mode_name(&self) -> &str {
        let default = if self.roots.as_deref() == Some(SYSTEM) { "verify-full" } else { "prefer" };
        self.mode.as_deref().unwrap_or(default)
    }

    fn roots(&self) -> Result<Roots> {
        let given = match self.roots.as_deref() {
            None | Some(SYSTEM) => rustls_native_certs::load_native_certs().certs,
            Some(path) => certificates(path)?,
        };
        let mut store = RootCertStore::empty();
        store.add_parsable_certificates(given.clone());
        Ok(Roots { store, given })
    }
}

fn certificates(path: &str) -> Result<Vec<CertificateDer<'static>>> {
    let all = CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    match all.map_err(|error| unreadable(path, error))? {
        none if none.is_empty() => Err(unreadable(path, "it has no certificate in PEM")),
        all => Ok(all),
    }
}

fn unreadable(path: &str, error: impl std::fmt::Display) -> Error {
    Error::invalid(format!("cannot use {path} for TLS: {error}"))
}

#[derive(Debug)]
struct Roots {
    store: RootCertStore,
    given: Vec<CertificateDer<'static>>,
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
