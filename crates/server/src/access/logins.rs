//! Checks credentials, so that guessing is slow and costs those who are logged in nothing.
//!
//! | what comes | what it takes |
//! |---|---|
//! | a token | one SHA-256. Nobody can guess one |
//! | a password, from a client that gave it before, and no wrong one lately | the same |
//! | a wrong password that has had its turn before | the same. It is no new guess, so a stale one holds nobody up |
//! | any other password | a turn of that address and user. After a wrong one, the next turn is late |
//! | and if that user has not logged in yet | Argon2 too, one at a time, and a rest after a wrong one |
//!
//! A client's logins stand in a line, and only the first waits for the turn. So however fast one client
//! guesses, another waits for one of its guesses.
//!
//! Every refusal is answered late. A guesser need not wait for that, since an answer that does not come
//! at once tells as much. So where somebody is guessing, the right password has to wait its turn too.

use std::collections::{HashMap, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::net::{IpAddr, Ipv6Addr};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use argon2::password_hash::phc::PasswordHash;
use millpond::{Error, ErrorCode, Result};
use subtle::ConstantTimeEq;
use tokio::sync::Mutex;
use tokio::time::{Instant, sleep_until, timeout};

use super::secrets::{self, Digest};
use super::{User, Users};

const PENALTY: Duration = Duration::from_millis(500);
const LONGEST_WAIT: Duration = Duration::from_secs(5);
/// After a wrong password, hashing rests this many times as long as it took.
const REST_FACTOR: u32 = 9;
/// Pairs of address and user share this many turns, so that they take no more memory however many come.
const TURNS: usize = 1024;
const MOST_CLIENTS: usize = 10_000;
const MOST_WRONG_PASSWORDS: usize = 16;
/// After a wrong password, its client needs a turn for this long.
const DISTRUST_PERIOD: Duration = Duration::from_secs(10);
const LOG_INTERVAL: Duration = Duration::from_secs(1);

pub struct Credentials {
    /// Empty with a token alone.
    pub name: String,
    /// A password or a token.
    pub secret: Vec<u8>,
    /// Whom a proxy says that it speaks for. Anybody can say that, so it earns no turns: it only keeps
    /// one client's guesses from holding up another's logins.
    pub forwarded_for: Option<IpAddr>,
}

/// The network that a login comes from, and the one that it was forwarded for.
type Client = (IpAddr, Option<IpAddr>);

/// Held by the one login of a client that waits for a turn. It has the password of the login before, if that was right.
type ClientLock = Mutex<Option<Digest>>;

pub struct Password {
    hash: PasswordHash,
    /// Of the password, once it has been given.
    known: OnceLock<Digest>,
    /// Those that have given it, and from when on each needs no turn.
    clients: parking_lot::Mutex<HashMap<Client, Instant>>,
    /// The latest that were found to be wrong in their turn.
    wrong: parking_lot::Mutex<VecDeque<Digest>>,
    /// A line ends with the last login in it.
    client_locks: parking_lot::Mutex<HashMap<Client, Weak<ClientLock>>>,
}

pub struct Logins {
    /// Each has the time before which it takes no guess.
    turns: Box<[Mutex<Instant>]>,
    turn_hasher: RandomState,
    hashing: Arc<Mutex<()>>,
    failures: AtomicU64,
    next_log: parking_lot::Mutex<Instant>,
}

impl Credentials {
    /// From the headers of a frame. `None` if both are missing or empty.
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

impl Password {
    pub fn new(hash: PasswordHash) -> Self {
        Self {
            hash,
            known: OnceLock::new(),
            clients: Default::default(),
            wrong: Default::default(),
            client_locks: Default::default(),
        }
    }

    fn is_known_wrong(&self, digest: &Digest) -> bool {
        self.wrong.lock().iter().any(|wrong| wrong.ct_eq(digest).into())
    }

    fn lock_of(&self, client: Client) -> Arc<ClientLock> {
        let mut client_locks = self.client_locks.lock();
        if let Some(client_lock) = client_locks.get(&client).and_then(Weak::upgrade) {
            return client_lock;
        }
        if client_locks.len() == client_locks.capacity() {
            client_locks.retain(|_, client_lock| client_lock.strong_count() > 0);
            // Room for as many again keeps these sweeps rare.
            let live = client_locks.len();
            client_locks.reserve(live);
        }
        let client_lock = Arc::default();
        client_locks.insert(client, Arc::downgrade(&client_lock));
        client_lock
    }

    fn matches(&self, digest: &Digest) -> Option<bool> {
        self.known.get().map(|known| known.ct_eq(digest).into())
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
            // Now, since a guesser need not stay for the answer.
            if password.matches(&digest) == Some(false) {
                self.record_failure(Some(user), from);
                is_recorded = true;
            }
            result =
                timeout(LONGEST_WAIT, self.check(password, given, digest, network_of(from))).await;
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
        // A client's connections share one turn. Any other password ends that, or guesses would be free.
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
        // First, so that hanging up does not dodge it.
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
        // The thread has the lock, since it goes on if this future is dropped.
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

    /// An unknown name is not logged, since it is often a password in the wrong field.
    fn record_failure(&self, user: Option<&Arc<User>>, from: IpAddr) {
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

/// One subscriber has a whole /64.
fn network_of(address: IpAddr) -> IpAddr {
    match address {
        IpAddr::V4(_) => address,
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
    }
}
