//! Checks a server's certificate.
//!
//! The recipes in PostgreSQL's manual make certificates of X.509 version 1, with the host's name
//! only as the common name. The web's rules refuse both, so this reads those parts of a certificate
//! itself.

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{verify_server_cert_signed_by_trust_anchor, verify_server_name};
use rustls::crypto::{self, WebPkiSupportedAlgorithms};
use rustls::pki_types::{CertificateDer, ServerName, SubjectPublicKeyInfoDer, UnixTime};
use rustls::server::ParsedCertificate;
use rustls::{CertificateError, DigitallySignedStruct, OtherError, SignatureScheme};
use x509_cert::Certificate;
use x509_cert::der::oid::db::rfc4519::COMMON_NAME;
use x509_cert::der::{Decode, Encode};
use x509_cert::ext::pkix::SubjectAltName;
use x509_cert::ext::pkix::name::GeneralName;

use super::Roots;

type TlsResult<T> = Result<T, rustls::Error>;

/// How the host's name is checked against a certificate.
#[derive(Debug, PartialEq)]
pub enum NameCheck {
    None,
    /// The host has to be among the certificate's alternative names.
    Web,
    /// If there is no alternative name of the host's kind, the common name will do.
    Libpq,
}

#[derive(Debug)]
pub struct Verifier {
    pub roots: Option<Roots>,
    pub name_check: NameCheck,
    pub algorithms: WebPkiSupportedAlgorithms,
}

/// Returns advice for a certificate that other clients accept, but that cannot be verified here.
pub fn advice(error: &rustls::Error) -> Option<&'static str> {
    let rustls::Error::InvalidCertificate(CertificateError::Other(OtherError(cause))) = error
    else {
        return None;
    };
    matches!(cause.downcast_ref()?, webpki::Error::UnsupportedCertVersion | webpki::Error::CaUsedAsEndEntity).then_some(
        "its certificate cannot be verified, since it is of X.509 version 1 or is marked as a CA; reissue it \
         with `openssl x509 -req ... -extfile <(echo subjectAltName=DNS:HOST)`",
    )
}

impl Verifier {
    fn check_chain(
        &self,
        roots: &Roots,
        certificate: &CertificateDer,
        chain: &[CertificateDer],
        name: &ServerName,
        now: UnixTime,
    ) -> TlsResult<()> {
        use CertificateError::{NotValidForName, NotValidForNameContext};
        let Some(verifier) = &roots.revocations else {
            let parsed = ParsedCertificate::try_from(certificate)?;
            return verify_server_cert_signed_by_trust_anchor(
                &parsed,
                &roots.store,
                chain,
                now,
                self.algorithms.all,
            );
        };
        match verifier.verify_server_cert(certificate, chain, name, &[], now) {
            // The verifier checks the name last, so the chain is good. Our caller checks the name.
            Ok(_)
            | Err(rustls::Error::InvalidCertificate(
                NotValidForName | NotValidForNameContext { .. },
            )) => Ok(()),
            Err(error) => Err(error),
        }
    }
}

impl ServerCertVerifier for Verifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer<'_>,
        chain: &[CertificateDer<'_>],
        name: &ServerName<'_>,
        _: &[u8],
        now: UnixTime,
    ) -> TlsResult<ServerCertVerified> {
        let Some(roots) = &self.roots else {
            return Ok(ServerCertVerified::assertion());
        };
        if roots.given.contains(certificate) {
            // A self-signed certificate that is its own root is common here, and has no chain.
            check_dates(&decode(certificate)?, now)?;
        } else if let Err(error) = self.check_chain(roots, certificate, chain, name, now) {
            // If the certificate's issuer is unknown, that is the error to return, since the advice
            // to reissue the certificate would not help.
            let is_foreign = advice(&error).is_some()
                && !has_issuer_among(certificate, roots.given.iter().chain(chain));
            return Err(if is_foreign { CertificateError::UnknownIssuer.into() } else { error });
        }
        match (&self.name_check, ParsedCertificate::try_from(certificate)) {
            (NameCheck::None, _) => {}
            (NameCheck::Libpq, _) if has_common_name(certificate, name) => {}
            (NameCheck::Libpq, Err(_)) => return Err(CertificateError::NotValidForName.into()),
            (_, parsed) => verify_server_name(&parsed?, name)?,
        }
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> TlsResult<HandshakeSignatureValid> {
        let key = public_key(certificate)?;
        let key =
            webpki::RawPublicKeyEntity::try_from(&key).or(Err(CertificateError::BadEncoding))?;
        // In TLS 1.2, a scheme does not fix the key's curve, so each of its algorithms is tried.
        let schemes = self.algorithms.mapping.iter().filter(|(scheme, _)| *scheme == signed.scheme);
        let mut algorithms = schemes.flat_map(|(_, algorithms)| *algorithms);
        match algorithms
            .any(|algorithm| key.verify_signature(*algorithm, message, signed.signature()).is_ok())
        {
            true => Ok(HandshakeSignatureValid::assertion()),
            false => Err(CertificateError::BadSignature.into()),
        }
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> TlsResult<HandshakeSignatureValid> {
        crypto::verify_tls13_signature_with_raw_key(
            message,
            &public_key(certificate)?,
            signed,
            &self.algorithms,
        )
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.algorithms.supported_schemes()
    }
}

fn decode(certificate: &CertificateDer) -> TlsResult<Certificate> {
    Certificate::from_der(certificate).or(Err(CertificateError::BadEncoding.into()))
}

/// Returns whether the certificate names one of `others` as its issuer. No signature is checked, so
/// this proves nothing.
fn has_issuer_among<'a>(
    certificate: &CertificateDer,
    others: impl Iterator<Item = &'a CertificateDer<'a>>,
) -> bool {
    let mut subjects = others.filter_map(|other| Some(decode(other).ok()?.tbs_certificate.subject));
    decode(certificate)
        .is_ok_and(|decoded| subjects.any(|subject| subject == decoded.tbs_certificate.issuer))
}

/// Returns a certificate's public key. It uses rustls's parser where it can, so that the key is the
/// one that the check of the chain has seen.
fn public_key(certificate: &CertificateDer) -> TlsResult<SubjectPublicKeyInfoDer<'static>> {
    if let Ok(parsed) = ParsedCertificate::try_from(certificate) {
        return Ok(parsed.subject_public_key_info());
    }
    let key = decode(certificate)?.tbs_certificate.subject_public_key_info.to_der();
    Ok(key.or(Err(CertificateError::BadEncoding))?.into())
}

fn check_dates(certificate: &Certificate, now: UnixTime) -> TlsResult<()> {
    let validity = certificate.tbs_certificate.validity;
    if now.as_secs() < validity.not_before.to_unix_duration().as_secs() {
        Err(CertificateError::NotValidYet.into())
    } else if now.as_secs() > validity.not_after.to_unix_duration().as_secs() {
        Err(CertificateError::Expired.into())
    } else {
        Ok(())
    }
}

/// Returns whether the common name matches `host`, and no alternative name of the host's kind
/// overrules it.
fn has_common_name(certificate: &CertificateDer, host: &ServerName) -> bool {
    let Ok(Certificate { tbs_certificate: fields, .. }) = decode(certificate) else { return false };
    let Ok(alternatives) = fields.get::<SubjectAltName>() else { return false };
    let is_overruled = alternatives.iter().flat_map(|(_, names)| &names.0).any(|name| {
        matches!(
            (name, host),
            (GeneralName::DnsName(_), ServerName::DnsName(_))
                | (GeneralName::IpAddress(_), ServerName::IpAddress(_))
        )
    });
    let mut attributes = fields.subject.0.iter().flat_map(|part| part.0.iter());
    let Some(common) = attributes.find(|attribute| attribute.oid == COMMON_NAME) else {
        return false;
    };
    let common = common.value.value();
    let host = host.to_str();
    let is_match = match common.strip_prefix(b"*.") {
        Some(domain) => host
            .split_once('.')
            .is_some_and(|(_, rest)| domain.eq_ignore_ascii_case(rest.as_bytes())),
        None => common.eq_ignore_ascii_case(host.as_bytes()),
    };
    is_match && !is_overruled
}
