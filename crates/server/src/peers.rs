//! The open connections: who is on each, and how many there may be.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use millpond::{Broker, Error, ErrorCode, Result};
use parking_lot::{Mutex, RwLock};
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

use crate::access::{Caller, Credentials, Fallback, Guarded, Logins, User, Users};
use crate::limits::{Hold, Limits, Meter};
use crate::metrics::Scraped;
use crate::tls::Tls;

/// Past the limit, this many more connections are let in for long enough to be told so.
pub const MOST_SURPLUS: usize = 64;
/// At the limit, a connection that has not logged in for this long gives its place to a new one.
const LOGIN_GRACE: Duration = Duration::from_secs(1);
/// Each can build a page of 64 MiB before that counts as in flight.
const LISTINGS_AT_ONCE: usize = 4;

/// What a reload replaces.
#[derive(Default)]
pub struct Security {
    pub users: Users,
    pub tls: Option<Tls>,
}

/// What all connections share.
pub struct Gate {
    pub broker: Guarded,
    pub limits: Limits,
    pub connections: Arc<Meter>,
    pub receivers: Arc<Meter>,
    pub bytes: Arc<Meter>,
    pub listings: Semaphore,
    pub logins: Logins,
    pub scraped: Scraped,
    pub stopping: CancellationToken,
    surplus: Arc<Meter>,
    security: RwLock<Arc<Security>>,
    nobody: Arc<User>,
    peers: Mutex<HashMap<u64, Weak<Peer>>>,
    /// Those that have not logged in, oldest first.
    not_logged_in: Mutex<BTreeMap<u64, (Instant, Weak<Peer>)>>,
    last_number: AtomicU64,
}

/// The other end of one connection.
pub struct Peer {
    pub gate: Arc<Gate>,
    pub address: IpAddr,
    /// The server is stopping, or this connection is displaced, or a user of it is revoked. Each has its own, so that
    /// connections do not share a lock each time that they are polled.
    pub stopping: CancellationToken,
    pub is_surplus: bool,
    pub is_encrypted: AtomicBool,
    is_displaced: AtomicBool,
    /// Behind a proxy there can be several.
    users: Mutex<Vec<Arc<User>>>,
    number: u64,
    _place: Hold,
}

impl Gate {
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

    /// `None` if there is not even room to refuse it.
    pub fn admit(self: &Arc<Self>, address: IpAddr) -> Option<Arc<Peer>> {
        let place = match !self.connections.has_room_for(1) && self.displace_oldest_not_logged_in()
        {
            true => Ok(self.connections.force(1)),
            false => self.connections.take(1),
        };
        let is_surplus = place.is_err();
        let peer = Arc::new(Peer {
            _place: place.or_else(|_| self.surplus.take(1)).ok()?,
            gate: self.clone(),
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

    /// Closes the connections of the users who are gone or changed, and counts them.
    pub fn reload(&self, mut security: Security) -> usize {
        {
            let mut current = self.security.write();
            security.users.take_over_from(&current.users);
            *current = security.into();
        }
        // Not under the lock, which a peer takes when it is dropped.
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

    pub fn as_caller(self: &Arc<Self>, user: Arc<User>) -> Caller {
        Caller { peer: self.clone(), user, trace: None }
    }

    pub fn as_nobody(self: &Arc<Self>) -> Caller {
        self.as_caller(self.gate.nobody.clone())
    }

    /// While there are no users, credentials count for nothing, right or wrong.
    pub async fn log_in(
        self: Arc<Self>,
        given: Option<Credentials>,
        fallback: Fallback,
    ) -> Result<Caller> {
        loop {
            let security = self.gate.security();
            self.check_may_log_in(&security)?;
            let user = match given.as_ref().filter(|_| security.users.checks_logins()) {
                Some(given) => {
                    self.gate.logins.verify(&security.users, given, self.address).await?
                }
                None => security.users.without_credentials(fallback)?,
            };
            // A reload revokes, and then takes this lock. So it finds the user here, or is seen to be first.
            let mut users = self.users.lock();
            if !user.is_revoked() {
                if !users.iter().any(|other| Arc::ptr_eq(other, &user)) {
                    users.push(user.clone());
                    self.gate.not_logged_in.lock().remove(&self.number);
                }
                return Ok(self.as_caller(user));
            }
        }
    }

    fn check_may_log_in(&self, security: &Security) -> Result<()> {
        let needs_tls = security.tls.as_ref().is_some_and(|tls| !tls.is_optional);
        if self.is_surplus {
            Err(self.gate.connections.refusal())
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
        self.gate.peers.lock().remove(&self.number);
        self.gate.not_logged_in.lock().remove(&self.number);
    }
}
