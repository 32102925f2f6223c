//! Checks credentials, making password guessing slow without delaying users who are logged in.
//!
//! Each pair of address and user has a *turn*: a lock under which one password is checked at a
//! time. After a wrong password, the next turn starts late. A login takes one of these paths:
//!
//! - An access token takes one SHA-256, since nobody can guess one.
//! - The right password takes one SHA-256 if the client has given it before, and no wrong one
//!   lately.
//! - A wrong password that was already checked in a turn takes one SHA-256. It is not a new guess,
//!   so a client with a stale password delays nobody.
//! - Any other password waits for a turn.
//! - Until the user's first login, a turn also runs Argon2: one hash at a time, with a pause after
//!   a wrong password.
//!
//! Of one client's logins, only one at a time waits for the turn. So however fast a client guesses,
//! another client waits for only one of those guesses.
//!
//! Every refusal is answered after a delay. A guesser need not wait for it, since the lack of a
//! prompt answer already shows that the guess was wrong. So while a client is guessing, its right
//! password has to wait for a turn too.

use std::hash::{BuildHasher, RandomState};
use std::net::{IpAddr, Ipv6Addr};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use millpond::{Error, ErrorCode, Result};
use subtle::ConstantTimeEq;
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep_until, timeout};

use super::password::Password;
use super::secrets::{self, Digest};
use super::{User, Users};

/// How long a refusal is delayed, and how long a wrong password delays the next check for the same
/// address and user.
const PENALTY: Duration = Duration::from_millis(500);
/// How long a password check may take, waiting included, before it fails as `Overloaded`.
const LONGEST_WAIT: Duration = Duration::from_secs(5);
/// After a wrong password, no other hash starts for this many times as long as that hash took.
const REST_FACTOR: u32 = 9;
/// The number of turns, the locks under which passwords are checked. Pairs of address and user are
/// hashed onto them, so their memory is fixed.
const TURNS: usize = 1024;
/// The most clients remembered for one password. At this number, all are forgotten.
const MOST_CLIENTS: usize = 10_000;
const MOST_WRONG_PASSWORDS: usize = 16;
/// After a wrong password, how long even the client's right one has to wait in line for a check.
const DISTRUST_PERIOD: Duration = Duration::from_secs(10);
const LOG_INTERVAL: Duration = Duration::from_secs(1);

pub struct Credentials {
    /// The user's name, or empty if only an access token was given.
    pub name: String,
    /// A password or an access token.
    pub secret: Vec<u8>,
    /// The client address that a proxy reports. Anybody can forge it, so changing it does not allow
    /// faster guessing. It only keeps one client's guesses from delaying another's logins.
    pub forwarded_for: Option<IpAddr>,
}

/// The state that all logins share: the turns, the hashing lock and the count of failures.
pub struct Logins {
    /// The turns. Each lock contains the time before which it checks no password.
    turns: Box<[Mutex<Instant>]>,
    turn_hasher: RandomState,
    /// The lock that lets only one Argon2 hash run at a time.
    hashing: Arc<Mutex<()>>,
    failures: AtomicU64,
    next_log: parking_lot::Mutex<Instant>,
}

impl Credentials {
    /// Makes credentials from a frame's login headers. Returns `None` if both are missing or empty.
    pub fn of(name: Option<&str>, secret: Option<&str>) -> Option<Self> {
        let name = name.unwrap_or_default();
        let secret = secret.unwrap_or_default();
        (name.len() + secret.len() > 0).then(|| Self {
            name: name.into(),
            secret: secret.into(),
            forwarded_for: None,
        })
    }
}

impl Logins {
    pub fn new() -> Self {
        Self {
            turns: (0..TURNS).map(|_| Instant::now().into()).collect(),
            turn_hasher: RandomState::new(),
            hashing: Arc::default(),
            failures: 0.into(),
            next_log: Instant::now().into(),
        }
    }

    pub fn failures(&self) -> u64 {
        self.failures.load(Relaxed)
    }

    /// Returns the user whom the credentials identify. A refusal takes at least `PENALTY`.
    pub async fn verify(
        &self,
        users: &Users,
        given: &Credentials,
        from: IpAddr,
    ) -> Result<Arc<User>> {
        let began = Instant::now();
        let digest = secrets::digest_of(&given.secret);
        let is_named =
            |user: &&Arc<User>| given.name.is_empty() || user.name.as_ref() == Some(&given.name);
        if let Some(user) = users.by_token(&digest).filter(is_named) {
            return Ok(user.clone());
        }
        let user = users.by_name(&given.name);
        let mut result = Ok(false);
        let mut is_recorded = false;
        if let Some((user, password)) = user.and_then(|user| Some((user, user.password.as_ref()?)))
        {
            is_recorded = password.matches(&digest) == Some(false);
            let check = self.check(password, given, digest, network_of(from));
            // A wrong guess is counted once the first poll of `check` has made it wait for its
            // turn. Any later, and a guesser could hang up uncounted. Any earlier, and a counted
            // guess could still be overtaken.
            let count = async {
                if is_recorded {
                    self.record_failure(Some(user), from);
                }
            };
            (result, ()) = tokio::join!(biased; timeout(LONGEST_WAIT, check), count);
            if result == Ok(true) {
                return Ok(user.clone());
            }
        }
        if !is_recorded {
            self.record_failure(user, from);
        }
        sleep_until(began + PENALTY).await;
        Err(match result {
            Ok(_) => Error::new(ErrorCode::Unauthorized, "the name, password or token is wrong"),
            Err(_) => Error::new(
                ErrorCode::Overloaded,
                "too many logins are failing; try again later, or use a token",
            ),
        })
    }

    /// Returns whether the given password is right, after waiting for a turn if the client needs
    /// one.
    async fn check(
        &self,
        password: &Password,
        given: &Credentials,
        digest: Digest,
        from: IpAddr,
    ) -> bool {
        if password.is_known_wrong(&digest) {
            return false;
        }
        let client = (from, given.forwarded_for.map(network_of));
        if let Some(trusted_from) = password.clients.lock().get_mut(&client) {
            if password.matches(&digest) != Some(true) {
                *trusted_from = Instant::now() + DISTRUST_PERIOD;
            } else if *trusted_from <= Instant::now() {
                return true;
            }
        }
        let client_lock = password.lock_of(client);
        let mut just_proved = client_lock.lock().await;
        if password.is_known_wrong(&digest) {
            return false;
        }
        // Logins that wait together with the right password share one turn. Any other password ends
        // the sharing, or a client could guess without taking turns.
        if just_proved.take().is_some_and(|proved| proved.ct_eq(&digest).into()) {
            *just_proved = Some(digest);
            return true;
        }
        let turn = self.turn_hasher.hash_one((from, &given.name)) as usize % TURNS;
        let mut not_before = self.turns[turn].lock().await;
        // Another client may have had its turn with the same stale password meanwhile.
        if password.is_known_wrong(&digest) {
            return false;
        }
        if *not_before > Instant::now() {
            sleep_until(*not_before).await;
        }
        // Set the penalty before checking, so that a guesser cannot avoid it by hanging up.
        *not_before = Instant::now() + PENALTY;
        if !self.is_right(password, &given.secret, digest).await {
            let mut wrong = password.wrong.lock();
            wrong.push_front(digest);
            wrong.truncate(MOST_WRONG_PASSWORDS);
            return false;
        }
        *not_before = Instant::now();
        *just_proved = Some(digest);
        let mut clients = password.clients.lock();
        if clients.len() == MOST_CLIENTS {
            clients.clear();
        }
        clients.entry(client).or_insert_with(Instant::now);
        true
    }

    /// Checks a password against the known digest, or with Argon2 if no digest is known yet.
    async fn is_right(&self, password: &Password, secret: &[u8], digest: Digest) -> bool {
        if let Some(is_right) = password.matches(&digest) {
            return is_right;
        }
        let hashing_guard = self.hashing.clone().lock_owned().await;
        if let Some(is_right) = password.matches(&digest) {
            return is_right;
        }
        let secret = secret.to_vec();
        let hash = password.hash.clone();
        let (sender, answer) = tokio::sync::oneshot::channel();
        // The thread owns the lock, since it keeps hashing even if this future is dropped.
        tokio::task::spawn_blocking(move || {
            let began = Instant::now();
            let is_right = secrets::is_password(&secret, &hash);
            let _ = sender.send(is_right);
            if !is_right {
                std::thread::sleep(began.elapsed() * REST_FACTOR);
            }
            drop(hashing_guard);
        });
        let is_right = answer.await.unwrap_or(false);
        if is_right {
            password.known.get_or_init(|| digest);
        }
        is_right
    }

    /// Counts a failed login, and logs at most one in each `LOG_INTERVAL`. An unknown name is not
    /// logged, since it is often a password typed into the wrong field.
    pub(super) fn record_failure(&self, user: Option<&Arc<User>>, from: IpAddr) {
        let count = self.failures.fetch_add(1, Relaxed) + 1;
        let now = Instant::now();
        let mut next_log = self.next_log.lock();
        if *next_log <= now {
            *next_log = now + LOG_INTERVAL;
            let user = user.and_then(|user| user.name.as_deref());
            tracing::warn!(%from, user, failures_so_far = count, "a login has failed");
        }
    }
}

/// Returns an IPv4 address unchanged, or the /64 of an IPv6 address, since one customer of an ISP
/// has a whole /64.
fn network_of(address: IpAddr) -> IpAddr {
    match address {
        IpAddr::V4(_) => address,
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
    }
}
