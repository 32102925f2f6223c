//! Passwords, access tokens and access keys, and what the configuration stores of them.

use argon2::password_hash::phc::PasswordHash;
use argon2::password_hash::{PasswordHasher, PasswordVerifier};
use argon2::{Algorithm, Argon2, Params};
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use ring::digest::{SHA256, digest};

const TOKEN_START: &str = "millpond_";
const TOKEN_HASH_START: &str = "sha256:";
/// The largest memory cost accepted in a password hash. Anybody who tries to log in can make the
/// server allocate this much.
const MOST_HASH_KIB: u32 = 256 << 10;

/// The SHA-256 of a password or an access token.
pub type Digest = [u8; 32];

/// Hashes a password with Argon2id at its recommended cost: 19 MiB and two passes.
pub fn hash_password(password: &str) -> String {
    let hash = Argon2::default().hash_password(password.as_bytes());
    hash.expect("the system has random numbers").to_string()
}

/// Returns a new access token and its hash. The token has 256 random bits, so it needs no salt and
/// no slow hash.
pub fn new_token() -> (String, String) {
    let mut random = [0; 32];
    getrandom::fill(&mut random).expect("the system has random numbers");
    let token = format!("{TOKEN_START}{}", BASE64_URL_SAFE_NO_PAD.encode(random));
    let hash = format!("{TOKEN_HASH_START}{}", hex(&digest_of(token.as_bytes())));
    (token, hash)
}

/// Returns the id and the secret of a new access key. Both are letters and digits, since some clients
/// take them in a URL. The secret is stored as it is: no hash of it could verify a signature.
pub fn new_access_key() -> (String, String) {
    let mut random = [0; 29];
    getrandom::fill(&mut random).expect("the system has random numbers");
    let (id, secret) = random.split_at(9);
    (format!("MP{}", hex(id).to_uppercase()), hex(secret))
}

/// Splits an access key as the configuration has it, `ID:SECRET`.
pub(crate) fn read_access_key(text: &str) -> Option<(&str, &str)> {
    text.trim().split_once(':').filter(|(id, secret)| {
        !id.is_empty() && id.bytes().all(|byte| byte.is_ascii_alphanumeric()) && secret.len() >= 20
    })
}

pub(crate) fn hex(bytes: &[u8]) -> String {
    let digit = |half: u8| char::from(b"0123456789abcdef"[usize::from(half)]);
    let mut text = String::with_capacity(2 * bytes.len());
    text.extend(bytes.iter().flat_map(|byte| [digit(byte >> 4), digit(byte & 15)]));
    text
}

pub(crate) fn digest_of(secret: &[u8]) -> Digest {
    digest(&SHA256, secret).as_ref().try_into().expect("that is its length")
}

pub(crate) fn read_token_hash(text: &str) -> Option<Digest> {
    let digits = text.trim().strip_prefix(TOKEN_HASH_START).filter(|digits| digits.len() == 64)?;
    let byte = |at: usize| u8::from_str_radix(digits.get(2 * at..2 * at + 2)?, 16).ok();
    (0..32).map(byte).collect::<Option<Vec<_>>>()?.try_into().ok()
}

pub(crate) fn read_password_hash(text: &str) -> Option<PasswordHash> {
    let hash = PasswordHash::new(text.trim()).ok().filter(|hash| hash.hash.is_some())?;
    hash.algorithm.as_str().parse::<Algorithm>().ok()?;
    (Params::try_from(&hash).ok()?.m_cost() <= MOST_HASH_KIB).then_some(hash)
}

/// Returns whether `password` matches `hash`. This takes tens of milliseconds.
pub(crate) fn is_password(password: &[u8], hash: &PasswordHash) -> bool {
    Argon2::default().verify_password(password, hash).is_ok()
}
