//! Users, their roles, and the queues that each may use.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::str::FromStr;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use Right::*;
use millpond::{Error, ErrorCode, Result};
use millpond_core::check::{self, quote};
use millpond_core::operations::Right;
use wildmatch::WildMatch;

use super::password::Password;
use super::secrets::{self, Digest};
use crate::limits::{FREE_BYTES, Meter, Reservation};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Admin,
    Worker,
    Producer,
    Viewer,
}

/// The rights of anonymous callers who are given no role. They are what TLQ's clients need.
const ANONYMOUS_RIGHTS: &[Right] = &[Send, Receive, Read, Purge];

impl Role {
    const ALL: [Self; 4] = [Self::Admin, Self::Worker, Self::Producer, Self::Viewer];

    fn rights(self) -> &'static [Right] {
        match self {
            Self::Admin => &[Send, Receive, Read, Purge, Manage],
            // A worker may read, since it could see any message by receiving it, and it has to know
            // when its queue is empty.
            Self::Worker => &[Send, Receive, Read],
            Self::Producer => &[Send],
            Self::Viewer => &[Read],
        }
    }
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["admin", "worker", "producer", "viewer"][*self as usize])
    }
}

impl FromStr for Role {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let found = Self::ALL.into_iter().find(|role| role.to_string().eq_ignore_ascii_case(text));
        found.ok_or_else(|| {
            format!("{} is not a role; use admin, worker, producer or viewer", quote(text))
        })
    }
}

/// A user's entry in the configuration.
#[derive(Clone, Default, PartialEq)]
pub struct UserConfig {
    pub role: Option<Role>,
    /// Patterns for the queues that the user may use. `None` allows every queue, and also whatever
    /// belongs to no queue.
    pub queues: Option<Vec<String>>,
    pub password_hash: Option<String>,
    pub token_hashes: Vec<String>,
    /// The keys that sign SQS's requests, each as `ID:SECRET`.
    pub access_keys: Vec<String>,
}

#[derive(Clone)]
pub struct AccessKey {
    pub(super) user: Arc<User>,
    pub(super) secret: Arc<str>,
    /// The bytes of the requests that name this key, and whose signatures are not verified yet.
    unverified: Arc<Meter>,
}

impl AccessKey {
    /// Counts a request until it has been read and verified. A key's id is no secret, so the requests
    /// that name one get only an eighth of the server's bytes `in_flight`, though always one request.
    pub fn count_unverified(&self, bytes: usize, in_flight: &Meter) -> Result<Reservation> {
        let bytes = if bytes > FREE_BYTES { bytes } else { 0 };
        let reservation = self.unverified.force(bytes);
        if bytes > 0 && self.unverified.used() > bytes.max(in_flight.most / 8) {
            return Err(in_flight.refuse());
        }
        Ok(reservation)
    }
}

/// A user and its rights. A `User` is immutable: a reload that changes its configuration revokes it
/// and makes a new one.
pub struct User {
    /// The user's name, or `None` for callers who have not logged in.
    pub name: Option<String>,
    config: UserConfig,
    pub rights: &'static [Right],
    /// The patterns of `config.queues`, or `None` if the user may use every queue.
    globs: Option<Vec<WildMatch>>,
    pub(super) password: Option<Password>,
    is_revoked: AtomicBool,
}

/// The most trusted identity that a caller can get if it gives no credentials.
#[derive(Clone, Copy, PartialEq)]
pub enum Fallback {
    /// The caller is on this machine, and is not another site's web page.
    Local,
    Anonymous,
    Nobody,
}

/// All users of the server, and the identities for callers without credentials.
pub struct Users {
    named: HashMap<String, Arc<User>>,
    by_token: HashMap<Digest, Arc<User>>,
    by_key_id: HashMap<String, AccessKey>,
    /// The admin that local callers act as. It is `None` once the server has had a named user, so
    /// that a reload cannot open the server by mistake.
    local: Option<Arc<User>>,
    anonymous: Option<Arc<User>>,
}

impl User {
    fn new(name: Option<String>, config: UserConfig) -> Self {
        let globs = config.queues.as_ref().filter(|globs| !globs.iter().any(|glob| glob == "*"));
        Self {
            name,
            rights: config.role.map_or(ANONYMOUS_RIGHTS, Role::rights),
            globs: globs.map(|globs| globs.iter().map(|glob| WildMatch::new(glob)).collect()),
            password: None,
            config,
            is_revoked: false.into(),
        }
    }

    /// Returns a user with no name that has `role` on every queue.
    pub fn unnamed(role: Role) -> Arc<Self> {
        Arc::new(Self::new(None, UserConfig { role: Some(role), ..Default::default() }))
    }

    /// Returns a user with no name and no rights.
    pub fn nobody() -> Arc<Self> {
        Arc::new(Self { rights: &[], ..Self::new(None, UserConfig::default()) })
    }

    pub fn is_revoked(&self) -> bool {
        self.is_revoked.load(SeqCst)
    }

    pub fn role(&self) -> Option<Role> {
        self.config.role
    }

    pub fn reaches_all(&self) -> bool {
        self.globs.is_none()
    }

    pub fn reaches(&self, name: &str) -> bool {
        self.globs.as_ref().is_none_or(|globs| globs.iter().any(|glob| glob.matches(name)))
    }

    pub fn check_right(&self, right: Right) -> Result<()> {
        if self.rights.contains(&right) {
            return Ok(());
        }
        let does = ["send", "receive or settle", "read", "purge", "manage queues"][right as usize];
        let role = self.config.role.map(|role| format!(", as a {role}")).unwrap_or_default();
        Err(self.refusal(&format!("{does}{role}"), "role"))
    }

    /// Fails unless the user may use the queue or topic `name`. `None` stands for whatever belongs
    /// to no queue, which needs access to all queues.
    pub fn check_reach(&self, name: Option<&str>) -> Result<()> {
        match name {
            Some(name) if !self.reaches(name) => {
                Err(self.refusal(&format!("use {}", quote(name)), "queues"))
            }
            None if !self.reaches_all() => {
                Err(self.refusal("do this, which takes all queues", "queues"))
            }
            _ => Ok(()),
        }
    }

    /// Returns the error that says that this user may not do `act`. `key` is the configuration key
    /// that would allow it. The error does not reveal whether the target exists.
    pub fn refusal(&self, act: &str, key: &str) -> Error {
        match &self.name {
            Some(name) => Error::new(
                ErrorCode::Forbidden,
                format!("user {name:?} may not {act}; log in as another, or change its `{key}`"),
            ),
            None if self.rights.is_empty() => no_credentials(),
            None => Error::new(
                ErrorCode::Unauthorized,
                format!("anonymous callers may not {act}; log in"),
            ),
        }
    }
}

pub fn no_credentials() -> Error {
    let message = "this server needs a login; give a user's name and password, or a token \
                   (`millpond user add` makes them)";
    Error::new(ErrorCode::Unauthorized, message)
}

/// By default there are no named users, and only local callers are served, as admins.
impl Default for Users {
    fn default() -> Self {
        let local = Some(User::unnamed(Role::Admin));
        let (named, by_token, by_key_id) = Default::default();
        Self { named, by_token, by_key_id, local, anonymous: None }
    }
}

impl Users {
    /// Builds the users from their configuration. No error quotes a hash, since somebody may have
    /// put the secret itself in its place.
    pub fn new(
        named: BTreeMap<String, UserConfig>,
        anonymous: Option<UserConfig>,
    ) -> Result<Self, String> {
        let mut users = Self::default();
        users.local.take_if(|_| !named.is_empty());
        users.anonymous = anonymous.map(|config| User::new(None, config).into());
        for (name, config) in named {
            Self::check_name(&name)?;
            users.add(&name, config).map_err(|fault| format!("user {name:?} {fault}"))?;
        }
        Ok(users)
    }

    pub fn check_name(name: &str) -> Result<(), String> {
        check::name("user name", name).map_err(|error| error.to_string())?;
        if name.contains(':') || name.trim() != name {
            return Err(format!(
                "the user name {name:?} has a colon, or a space at an end; choose another"
            ));
        }
        Ok(())
    }

    fn add(&mut self, name: &str, config: UserConfig) -> Result<(), &'static str> {
        config.role.ok_or("has no `role`; give admin, worker, producer or viewer")?;
        if config.password_hash.is_none()
            && config.token_hashes.is_empty()
            && config.access_keys.is_empty()
        {
            return Err(
                "has no password and no token or key; run `millpond user password`, `millpond user token` or `millpond user key`",
            );
        }
        let not_hash = "has a `password_hash` that is no Argon2 hash of up to 256 MiB; run `millpond user password`";
        let hash = config
            .password_hash
            .as_ref()
            .map(|text| secrets::read_password_hash(text).ok_or(not_hash));
        let password = hash.transpose()?.map(Password::new);
        let user = Arc::new(User { password, ..User::new(Some(name.into()), config) });
        for text in &user.config.token_hashes {
            let not_hash = "has one of its `token_hashes` that is no hash; run `millpond user token --replace`";
            let other =
                self.by_token.insert(secrets::read_token_hash(text).ok_or(not_hash)?, user.clone());
            if other.is_some_and(|other| other.name != user.name) {
                return Err("has the token of another user; run `millpond user token --replace`");
            }
        }
        for text in &user.config.access_keys {
            let not_key = "has one of its `access_keys` that is not ID:SECRET, with a secret of 20 characters or more; run `millpond user key --replace`";
            let (id, secret) = secrets::read_access_key(text).ok_or(not_key)?;
            let key = AccessKey {
                user: user.clone(),
                secret: secret.into(),
                unverified: Meter::new("", 0),
            };
            if self.by_key_id.insert(id.into(), key).is_some() {
                return Err(
                    "has an access key whose id is taken; run `millpond user key --replace`",
                );
            }
        }
        self.named.insert(name.into(), user);
        Ok(())
    }

    pub fn count(&self) -> usize {
        self.named.len()
    }

    /// Returns whether callers on other machines can be served, as named users or anonymously.
    pub fn admits_others(&self) -> bool {
        self.checks_logins() || self.anonymous.is_some()
    }

    pub(crate) fn checks_logins(&self) -> bool {
        self.local.is_none()
    }

    pub(super) fn by_name(&self, name: &str) -> Option<&Arc<User>> {
        self.named.get(name)
    }

    pub(super) fn by_token(&self, token: &Digest) -> Option<&Arc<User>> {
        self.by_token.get(token)
    }

    pub(crate) fn access_key(&self, id: &str) -> Option<&AccessKey> {
        self.by_key_id.get(id)
    }

    pub(crate) fn without_credentials(&self, fallback: Fallback) -> Result<Arc<User>> {
        let local = self.local.as_ref().filter(|_| fallback == Fallback::Local);
        let anonymous = self.anonymous.as_ref().filter(|_| fallback != Fallback::Nobody);
        local.or(anonymous).cloned().ok_or_else(no_credentials)
    }

    /// Reuses the users of `old` whose configuration is unchanged, so that their connections stay
    /// open, and revokes the others.
    pub(crate) fn take_over_from(&mut self, old: &Self) {
        self.local.take_if(|_| old.local.is_none());
        let carry = |new: Option<&mut Arc<User>>, old: &Arc<User>| match new {
            Some(new) if new.config == old.config => *new = old.clone(),
            _ => old.is_revoked.store(true, SeqCst),
        };
        for (name, user) in &old.named {
            carry(self.named.get_mut(name), user);
        }
        if let Some(user) = &old.local {
            carry(self.local.as_mut(), user);
        }
        if let Some(user) = &old.anonymous {
            carry(self.anonymous.as_mut(), user);
        }
        let key_holders = self.by_key_id.values_mut().map(|key| &mut key.user);
        for user in self.by_token.values_mut().chain(key_holders) {
            *user = self.named[user.name.as_ref().expect("it has credentials")].clone();
        }
    }
}
