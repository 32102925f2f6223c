//! One user's password, and what earlier logins have shown about it.

use std::collections::{HashMap, VecDeque};
use std::net::IpAddr;
use std::sync::{Arc, OnceLock, Weak};

use argon2::password_hash::phc::PasswordHash;
use subtle::ConstantTimeEq;
use tokio::sync::Mutex;
use tokio::time::Instant;

use super::secrets::Digest;

/// The network that a login comes from, and the network that a proxy forwarded it for, if any.
pub type Client = (IpAddr, Option<IpAddr>);

/// A lock that lets only one of a client's logins wait in line for a password check. It contains
/// the digest of the previous login's password, if that password was right.
pub type ClientLock = Mutex<Option<Digest>>;

/// One user's password hash, and what earlier logins have shown about the password.
pub struct Password {
    pub hash: PasswordHash,
    /// The SHA-256 of the right password, once somebody has given it. Later checks then skip
    /// Argon2.
    pub known: OnceLock<Digest>,
    /// The clients that have given the right password, each with the time from which that password
    /// is accepted without waiting in line. A wrong password moves that time into the future.
    pub clients: parking_lot::Mutex<HashMap<Client, Instant>>,
    /// The digests of the latest passwords that were found wrong. Repeating one is not a new guess,
    /// so it delays no other login.
    pub wrong: parking_lot::Mutex<VecDeque<Digest>>,
    /// The lock of each client that has a login in progress. A lock is freed with its last login.
    pub client_locks: parking_lot::Mutex<HashMap<Client, Weak<ClientLock>>>,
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

    pub fn is_known_wrong(&self, digest: &Digest) -> bool {
        self.wrong.lock().iter().any(|wrong| wrong.ct_eq(digest).into())
    }

    pub fn lock_of(&self, client: Client) -> Arc<ClientLock> {
        let mut client_locks = self.client_locks.lock();
        if let Some(client_lock) = client_locks.get(&client).and_then(Weak::upgrade) {
            return client_lock;
        }
        if client_locks.len() == client_locks.capacity() {
            client_locks.retain(|_, client_lock| client_lock.strong_count() > 0);
            // Reserving room for twice the live entries keeps these sweeps rare.
            let live = client_locks.len();
            client_locks.reserve(live);
        }
        let client_lock = Arc::default();
        client_locks.insert(client, Arc::downgrade(&client_lock));
        client_lock
    }

    /// Returns whether `digest` is that of the right password, or `None` if nobody has given the
    /// right password yet.
    pub fn matches(&self, digest: &Digest) -> Option<bool> {
        self.known.get().map(|known| known.ct_eq(digest).into())
    }
}
