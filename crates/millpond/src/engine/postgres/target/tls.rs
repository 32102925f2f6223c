//! `sslmode` and its files, with the meanings that libpq gives them.

use std::path::Path;

use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::PemObject;
use tokio_postgres::config::SslMode;
use tokio_postgres_rustls::MakeRustlsConnect;

use crate::tls::{self, Roots, certificates, unreadable};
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
        let verifies = self.mode_name().starts_with("verify") || self.roots.is_some();
        let file = self.roots.as_deref().filter(|roots| *roots != SYSTEM).map(Path::new);
        // Anybody can get a certificate from one of the system's roots, for a name of their own.
        let checks_name = self.mode_name() == "verify-full" || file.is_none();
        let builder = tls::client(verifies.then(|| Roots::load(file)).transpose()?, checks_name);
        let mut config = match (&self.certificate, &self.key) {
            (None, None) => builder.with_no_client_auth(),
            (Some(certificate), Some(key)) => {
                let (certificate, key) = (Path::new(certificate), Path::new(key));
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
}
