//! AWS's Signature Version 4, by which a request proves that its sender has an access key's secret.

use std::borrow::Cow;

use axum::http::header::AUTHORIZATION;
use axum::http::request::Parts;
use jiff::{SignedDuration, Timestamp};
use percent_encoding::{AsciiSet, utf8_percent_encode};
use ring::hmac;
use subtle::ConstantTimeEq;

use super::address::{RESERVED, host_of};
use super::refusal::{Answer, Kind};
use super::{TARGET, query};
use crate::access::secrets::{digest_of, hex};

const ALGORITHM: &str = "AWS4-HMAC-SHA256";
/// How far a client's clock can be from the server's. A signed request can be repeated for so long.
const SKEW: SignedDuration = SignedDuration::from_mins(15);
/// The longest that a signed URL can last.
const LONGEST_LIFE: SignedDuration = SignedDuration::from_hours(7 * 24);
const RESERVED_IN_PATHS: &AsciiSet = &RESERVED.remove(b'/');

/// What a request claims of its signature. A part that it lacks is empty, and fails verification.
#[derive(Default)]
pub struct Signature<'a> {
    /// The access key's id, a slash, and the scope: `DATE/REGION/sqs/aws4_request`.
    credential: Cow<'a, str>,
    signed_headers: Cow<'a, str>,
    value: Cow<'a, str>,
    date: Cow<'a, str>,
    /// For a signed URL, how many seconds it lasts.
    expires: Cow<'a, str>,
    /// Whether the signature is in the URL, and not in the `Authorization` header.
    pub is_in_url: bool,
}

impl<'a> Signature<'a> {
    pub fn of(head: &'a Parts) -> Option<Self> {
        let header = |name| head.headers.get(name).and_then(|value| value.to_str().ok());
        let mut found = Self::default();
        if let Some(fields) =
            header(AUTHORIZATION.as_str()).and_then(|it| it.strip_prefix(ALGORITHM))
        {
            for (name, value) in fields.split(',').filter_map(|field| field.trim().split_once('='))
            {
                found.set(name, value);
            }
            found.set("Date", header("x-amz-date").unwrap_or_default());
            return Some(found);
        }
        for (name, value) in query::pairs(head.uri.query()?.as_bytes()).flatten() {
            found.set(name.strip_prefix("X-Amz-").unwrap_or_default(), value);
        }
        (!found.credential.is_empty()).then_some(Self { is_in_url: true, ..found })
    }

    fn set(&mut self, name: &str, value: impl Into<Cow<'a, str>>) {
        let field = match name {
            "Credential" => &mut self.credential,
            "SignedHeaders" => &mut self.signed_headers,
            "Signature" => &mut self.value,
            "Date" => &mut self.date,
            "Expires" => &mut self.expires,
            _ => return,
        };
        *field = value.into();
    }

    pub fn key_id(&self) -> &str {
        self.credential.split('/').next().unwrap_or_default()
    }

    fn scope(&self) -> &str {
        self.credential.split_once('/').unwrap_or_default().1
    }

    /// Returns the region that the request was signed for, if that can be part of an ARN.
    pub fn region(&self) -> Option<&str> {
        let region = self.scope().split('/').nth(1)?;
        let is_fit = |byte: u8| byte.is_ascii_alphanumeric() || byte == b'-';
        ((1..=64).contains(&region.len()) && region.bytes().all(is_fit)).then_some(region)
    }

    /// Checks that the holder of `secret` has signed this very request for SQS, and lately.
    pub fn verify(&self, secret: &str, head: &Parts, body: &[u8]) -> Answer<()> {
        let refuse = |message: String| Kind::SignatureDoesNotMatch.because(message);
        self.check_time(Timestamp::now()).and_then(|()| self.check_cover(head)).map_err(refuse)?;
        let request = self.canonical_request(head, body).map_err(refuse)?;
        let signed = [ALGORITHM, &self.date, self.scope(), &hex(&digest_of(&request))].join("\n");
        let mut key = format!("AWS4{secret}").into_bytes();
        for part in self.scope().split('/').chain([&*signed]) {
            key = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key), part.as_bytes())
                .as_ref()
                .into();
        }
        if bool::from(hex(&key).as_bytes().ct_eq(self.value.as_bytes())) {
            return Ok(());
        }
        Err(refuse(
            "the signature does not match; check the secret access key, and that no proxy changes \
             the request or its Host header"
                .into(),
        ))
    }

    fn check_time(&self, now: Timestamp) -> Result<(), String> {
        let signed_at = self.date.parse::<Timestamp>();
        let age = now.duration_since(signed_at.map_err(|_| "`X-Amz-Date` is missing or no time")?);
        let life = match self.expires.parse() {
            Ok(seconds) if self.is_in_url => SignedDuration::from_secs(seconds).min(LONGEST_LIFE),
            _ => SKEW,
        };
        // SDKs correct their clocks when they find these first words.
        let fault = match age {
            _ if age > life => "Signature expired",
            _ if age < -SKEW => "Signature not yet current",
            _ => return Ok(()),
        };
        Err(format!(
            "{fault}: it is from {}, and now is {now:.0}; check the client's clock",
            self.date
        ))
    }

    /// Checks that the signature is for SQS, and covers all that decides what the request does.
    fn check_cover(&self, head: &Parts) -> Result<(), String> {
        let is_signed = |name: &str| self.signed_headers.split(';').any(|signed| signed == name);
        let scope: Vec<_> = self.scope().split('/').collect();
        if !matches!(scope[..], [day, _, "sqs", "aws4_request"] if self.date.get(..8) == Some(day))
        {
            Err("the credential's scope has to be DATE/REGION/sqs/aws4_request, with the day of `X-Amz-Date`".into())
        } else if !is_signed("host")
            || head.headers.contains_key(TARGET) && !is_signed(TARGET.as_str())
        {
            Err("`SignedHeaders` has to have `host`, and `x-amz-target` if that is sent".into())
        } else {
            Ok(())
        }
    }

    /// Returns the request in the one spelling that its client has hashed too.
    fn canonical_request(&self, head: &Parts, body: &[u8]) -> Result<Vec<u8>, String> {
        let encode = |text: &str| utf8_percent_encode(text, RESERVED).to_string();
        let mut pairs = Vec::new();
        for pair in query::pairs(head.uri.query().unwrap_or_default().as_bytes()) {
            let (name, value) = pair?;
            if name != "X-Amz-Signature" {
                pairs.push([encode(&name), encode(&value)]);
            }
        }
        pairs.sort();
        let query = pairs.iter().map(|pair| pair.join("=")).collect::<Vec<_>>().join("&");
        let path = utf8_percent_encode(head.uri.path(), RESERVED_IN_PATHS);
        let mut request = format!("{}\n{path}\n{query}\n", head.method).into_bytes();
        let names: Vec<_> = self.signed_headers.split(';').collect();
        // A name that came many times would have its header hashed as often.
        if !names.is_sorted_by(|a, b| a < b) || self.signed_headers.contains(char::is_uppercase) {
            return Err("`SignedHeaders` has to be in lower case and in order".into());
        }
        for name in names {
            let values: Vec<_> = match name {
                "host" => vec![host_of(head).unwrap_or_default().into()],
                _ => head.headers.get_all(name).iter().map(|it| collapsed(it.as_bytes())).collect(),
            };
            request.extend([name.as_bytes(), b":", &values.join(&b','), b"\n"].concat());
        }
        request.extend(format!("\n{}\n{}", self.signed_headers, hex(&digest_of(body))).bytes());
        Ok(request)
    }
}

/// Returns a header's value with one space between its words, and none around them.
fn collapsed(value: &[u8]) -> Vec<u8> {
    let words = value.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
    words.collect::<Vec<_>>().join(&b' ')
}
