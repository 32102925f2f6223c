//! `sslmode` and its files, with the meanings that libpq gives them.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::PemObject;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::version::{TLS12, TLS13};
use tokio_postgres::config::SslMode;
use tokio_postgres_rustls::MakeRustlsConnect;

use super::options::{ConnectionOptions, in_home};
use crate::tls::{self, NameCheck, Roots, certificates, unreadable};
use crate::{Error, Result};

/// The value of `sslrootcert` that selects the operating system's roots in place of a file.
const SYSTEM: &str = "system";

/// The values of `sslmode`, from the least to the most demanding.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub enum Mode {
    Disable,
    Allow,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

impl Mode {
    pub fn of(options: &ConnectionOptions) -> Result<Self> {
        let modes = [
            ("disable", Self::Disable),
            ("allow", Self::Allow),
            ("prefer", Self::Prefer),
            ("require", Self::Require),
            ("verify-ca", Self::VerifyCa),
            ("verify-full", Self::VerifyFull),
        ];
        let default = if options.get("sslrootcert") == Some(SYSTEM) {
            Self::VerifyFull
        } else {
            Self::Prefer
        };
        match options.choice("sslmode", &modes)?.unwrap_or(default) {
            mode if mode < Self::Require && default == Self::VerifyFull => Err(Error::invalid(
                "`sslrootcert=system` would be pointless with this `sslmode`; use verify-full",
            )),
            mode => Ok(mode),
        }
    }

    /// Returns the mode that the driver tries first, and the one to try if the server turns that
    /// down.
    pub fn attempts(self) -> (SslMode, Option<SslMode>) {
        match self {
            Self::Disable => (SslMode::Disable, None),
            Self::Allow => (SslMode::Disable, Some(SslMode::Require)),
            Self::Prefer => (SslMode::Prefer, Some(SslMode::Disable)),
            _ => (SslMode::Require, None),
        }
    }
}

pub fn connector(options: &ConnectionOptions, mode: Mode) -> Result<MakeRustlsConnect> {
    // A missing file is skipped, unless an option names it and the connection must have TLS.
    let file = |option: &str, usual_name: &str| {
        let named = options.get(option).map(PathBuf::from);
        let is_needed = named.is_some() && mode >= Mode::Require;
        let path = named.or_else(|| in_home(&format!(".postgresql/{usual_name}")));
        path.filter(|path| mode != Mode::Disable && (is_needed || path.exists()))
    };

    let uses_system = options.get("sslrootcert") == Some(SYSTEM);
    let (roots, name_check) = match file("sslrootcert", "root.crt").filter(|_| !uses_system) {
        Some(path) => {
            let roots =
                Roots::load(Some(&path))?.revoking(file("sslcrl", "root.crl").as_deref())?;
            (Some(roots), if mode == Mode::VerifyFull { NameCheck::Libpq } else { NameCheck::None })
        }
        // The name is always checked here, since anybody can get a certificate from one of the
        // system's roots for a name of their own.
        None if uses_system || mode >= Mode::VerifyCa => (
            Some(Roots::load(None)?.revoking(options.get("sslcrl").map(Path::new))?),
            NameCheck::Libpq,
        ),
        None => (None, NameCheck::None),
    };
    let builder = tls::client(roots, name_check, &versions(options)?);

    let shows_certificate =
        options.choice("sslcertmode", &[("disable", false), ("allow", true)])?;
    let mut config =
        match file("sslcert", "postgresql.crt").filter(|_| shows_certificate != Some(false)) {
            Some(certificate) => {
                let key = file("sslkey", "postgresql.key").ok_or_else(|| {
                    Error::invalid(format!(
                        "{} has no key; give that in `sslkey`",
                        certificate.display()
                    ))
                })?;
                builder.with_client_cert_resolver(Arc::new(identity(&certificate, &key)?))
            }
            None => builder.with_no_client_auth(),
        };
    config.enable_sni = options.get("sslsni") != Some("0");
    config.alpn_protocols = vec![b"postgresql".into()];
    Ok(MakeRustlsConnect::new(config))
}

/// Loads a client certificate and its key. The usual way in rustls would refuse a certificate of
/// X.509 version 1, which the server accepts.
fn identity(certificate: &Path, key: &Path) -> Result<SingleCertAndKey> {
    let secret = PrivateKeyDer::from_pem_file(key).map_err(|error| unreadable(key, error))?;
    let signer = tls::provider().key_provider.load_private_key(secret);
    let signer = signer.map_err(|error| unreadable(key, error))?;
    Ok(CertifiedKey::new(certificates(certificate)?, signer).into())
}

fn versions(options: &ConnectionOptions) -> Result<Vec<&'static rustls::SupportedProtocolVersion>> {
    let minors = [("TLSv1", 0), ("TLSv1.1", 1), ("TLSv1.2", 2), ("TLSv1.3", 3)];
    let lowest = options.choice("ssl_min_protocol_version", &minors)?.unwrap_or(2);
    let highest = options.choice("ssl_max_protocol_version", &minors)?.unwrap_or(3);
    let allowed = [(3, &TLS13), (2, &TLS12)]
        .into_iter()
        .filter(|(minor, _)| (lowest..=highest).contains(minor));
    match allowed.map(|(_, version)| version).collect::<Vec<_>>() {
        none if none.is_empty() => Err(Error::invalid(
            "`ssl_max_protocol_version` is too low; use TLSv1.2 or TLSv1.3, and no less than the minimum",
        )),
        versions => Ok(versions),
    }
}
