//! Tracks the open connections and their users, and enforces the limit on connections.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use millpond::{Broker, Error, ErrorCode, Result};
use parking_lot::{Mutex, RwLock};
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use crate::access::{AccessKey, Credentials, Fallback, Guarded, Logins, User, Users};
use crate::limits::{Limits, Meter, Reservation};
use crate::metrics::counters::Scraped;
use crate::tls::Tls;

/// How many connections beyond `max_connections` are accepted briefly, to be told of the limit.
pub const MOST_SURPLUS: usize = 64;
/// How long a connection has to log in. After that, a new one can displace it if the server is at
/// `max_connections`.
const LOGIN_GRACE: Duration = Duration::from_secs(1);
/// The most message listings and metrics scrapes that run at once. A listing can build a page of 64
/// MiB before that page counts as in flight.
const LISTINGS_AT_ONCE: usize = 4;

/// The users and the TLS certificate, which a reload replaces together.
#[derive(Default)]
pub struct Security {
    pub users: Users,
    pub tls: Option<Tls>,
}

/// The state that all connections share: the broker, the limits, the users and the open
/// connections.
pub struct ServerState {
    pub broker: Guarded,
    pub limits: Limits,
    pub connections: Arc<Meter>,
    pub receivers: Arc<Meter>,
    pub bytes: Arc<Meter>,
    /// The permits for message listings and metrics scrapes. See `LISTINGS_AT_ONCE`.
    pub listings: Semaphore,
    pub logins: Logins,
    pub scraped: Scraped,
    pub stopping: CancellationToken,
    surplus: Arc<Meter>,
    security: RwLock<Arc<Security>>,
    /// The user of a connection that has not logged in, who has no rights.
    pub nobody: Arc<User>,
    peers: Mutex<HashMap<u64, Weak<Peer>>>,
    /// The connections that have not logged in, oldest first, each with the time when it opened.
    not_logged_in: Mutex<BTreeMap<u64, (Instant, Weak<Peer>)>>,
    last_number: AtomicU64,
}

/// The client at the other end of one connection.
pub struct Peer {
    pub server: Arc<ServerState>,
    pub address: IpAddr,
    /// A signal that is cancelled when the server stops, this connection is displaced, or one of
    /// its users is revoked. Each connection has its own, so that polling it takes no shared lock.
    pub stopping: CancellationToken,
    /// Whether the connection is beyond `max_connections`, and was accepted only to be told so.
    pub is_surplus: bool,
    pub is_encrypted: AtomicBool,
    is_displaced: AtomicBool,
    /// The users who have logged in on this connection. Behind a proxy there can be several.
    users: Mutex<Vec<Arc<User>>>,
    number: u64,
    _place: Reservation,
}

impl ServerState {
    pub fn new(broker: Broker, limits: Limits, security: Security) -> Arc<Self> {
        Arc::new(Self {
            broker: broker.into(),
            limits,
            connections: Meter::new("connections", limits.connections),
            receivers: Meter::new("waiting_receivers", limits.waiting_receivers),
            bytes: Meter::new("bytes_in_flight", limits.bytes_in_flight),
            listings: Semaphore::new(LISTINGS_AT_ONCE),
            logins: Logins::new(),
            scraped: Scraped::default(),
            stopping: CancellationToken::new(),
            surplus: Meter::new("", MOST_SURPLUS),
            security: Arc::new(security).into(),
            nobody: User::nobody(),
            peers: Mutex::default(),
            not_logged_in: Mutex::default(),
            last_number: 0.into(),
        })
    }

    pub fn security(&self) -> Arc<Security> {
        self.security.read().clone()
    }

    /// Registers a new connection. Returns `None` if there is not even room to tell it of the
    /// limit.
    pub fn admit(self: &Arc<Self>, address: IpAddr) -> Option<Arc<Peer>> {
        let place = match !self.connections.has_room_for(1) && self.displace_oldest_not_logged_in()
        {
            true => Ok(self.connections.force(1)),
            false => self.connections.take(1),
        };
        let is_surplus = place.is_err();
        let peer = Arc::new(Peer {
            _place: place.or_else(|_| self.surplus.take(1)).ok()?,
            server: self.clone(),
            address: address.to_canonical(),
            stopping: self.stopping.child_token(),
            is_surplus,
            is_encrypted: false.into(),
            is_displaced: false.into(),
            users: Mutex::default(),
            number: self.last_number.fetch_add(1, Relaxed),
        });
        self.peers.lock().insert(peer.number, Arc::downgrade(&peer));
        if !is_surplus {
            self.not_logged_in.lock().insert(peer.number, (Instant::now(), Arc::downgrade(&peer)));
        }
        Some(peer)
    }

    /// Closes the oldest connection that has not logged in, if it is older than `LOGIN_GRACE`.
    /// Returns whether it closed one.
    fn displace_oldest_not_logged_in(&self) -> bool {
        let oldest = self
            .not_logged_in
            .lock()
            .first_entry()
            .filter(|entry| entry.get().0.elapsed() >= LOGIN_GRACE)
            .map(|entry| entry.remove().1);
        let Some(peer) = oldest.as_ref().and_then(Weak::upgrade) else { return false };
        peer.is_displaced.store(true, Relaxed);
        peer.stopping.cancel();
        true
    }

    /// Installs `security`, closes the connections of users who were removed or changed, and
    /// returns their number.
    pub fn reload(&self, mut security: Security) -> usize {
        {
            let mut current = self.security.write();
            security.users.take_over_from(&current.users);
            *current = security.into();
        }
        // Copy the list and release its lock first, since dropping a peer takes that lock.
        let peers: Vec<_> = self.peers.lock().values().cloned().collect();
        let revoked = peers.iter().filter_map(Weak::upgrade).filter(|peer| peer.is_revoked());
        let mut closed = 0;
        for peer in revoked {
            peer.stopping.cancel();
            closed += 1;
        }
        closed
    }
}

impl Peer {
    pub fn fallback(&self) -> Fallback {
        if self.address.is_loopback() { Fallback::Local } else { Fallback::Anonymous }
    }

    pub fn is_displaced(&self) -> bool {
        self.is_displaced.load(Relaxed)
    }

    pub fn is_revoked(&self) -> bool {
        self.users.lock().iter().any(|user| user.is_revoked())
    }

    /// Returns the user with the given credentials, or as `fallback` allows if there are none. On a
    /// server with no users, credentials are ignored, right or wrong.
    pub async fn identify(
        &self,
        given: Option<Credentials>,
        fallback: Fallback,
    ) -> Result<Arc<User>> {
        loop {
            let security = self.server.security();
            self.check_may_log_in(&security)?;
            let user = match given.as_ref().filter(|_| security.users.checks_logins()) {
                Some(given) => {
                    self.server.logins.verify(&security.users, given, self.address).await?
                }
                None => security.users.without_credentials(fallback)?,
            };
            if self.add_user(&user) {
                return Ok(user);
            }
        }
    }

    /// Notes that `user` has logged in on this connection. Returns false if a reload has revoked it.
    pub fn add_user(&self, user: &Arc<User>) -> bool {
        // A reload revokes users and then takes this lock. So either the reload finds this user in
        // the list, or the check below sees the revocation.
        let mut users = self.users.lock();
        if user.is_revoked() {
            return false;
        }
        if !users.iter().any(|other| Arc::ptr_eq(other, user)) {
            users.push(user.clone());
            self.server.not_logged_in.lock().remove(&self.number);
        }
        true
    }

    /// Returns the access key with this id, if some user has it.
    pub fn access_key(&self, id: &str) -> Result<Option<AccessKey>> {
        let security = self.server.security();
        self.check_may_log_in(&security)?;
        Ok(security.users.access_key(id).cloned())
    }

    /// Fails if the connection is beyond `max_connections`, or needs TLS and does not use it.
    fn check_may_log_in(&self, security: &Security) -> Result<()> {
        let needs_tls = security.tls.as_ref().is_some_and(|tls| !tls.is_optional);
        if self.is_surplus {
            Err(self.server.connections.refusal())
        } else if needs_tls && !self.is_encrypted.load(Relaxed) && !self.address.is_loopback() {
            let message =
                "this server needs TLS from other machines; connect to this same port with it";
            Err(Error::new(ErrorCode::Forbidden, message))
        } else {
            Ok(())
        }
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        self.server.peers.lock().remove(&self.number);
        self.server.not_logged_in.lock().remove(&self.number);
    }
}
