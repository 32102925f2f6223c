//! Where the server listens.

use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::str::FromStr;

use tokio::net::{TcpListener, TcpSocket};

const BACKLOG: u32 = 4096;

/// `HOST:PORT`, a bare port, or `off`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Address {
    Off,
    /// On 127.0.0.1 and ::1, since `localhost` can mean either.
    Loopbacks(u16),
    One(SocketAddr),
}

impl FromStr for Address {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let lower = text.trim().to_ascii_lowercase();
        if lower == "off" {
            return Ok(Self::Off);
        }
        if let Ok(port) = lower.strip_prefix("localhost:").unwrap_or(&lower).parse() {
            return Ok(Self::Loopbacks(port));
        }
        lower.parse().map(Self::One).map_err(|_| {
            format!("{text:?} is not an address; write it like 1337, 127.0.0.1:1337 or off")
        })
    }
}

#[derive(Debug, thiserror::Error)]
pub enum ListenError {
    #[error(
        "will not listen on {0}, because anybody who can reach it could read and delete every job; \
         use a loopback address, such as --http {port}", port = .0.port()
    )]
    NotLoopback(SocketAddr),
    #[error("{0} is already in use; stop what listens there, or choose another port with --http")]
    InUse(SocketAddr),
    #[error("cannot listen on {0}: {1}")]
    Other(SocketAddr, io::Error),
}

/// Bound sockets. Connections wait in their backlogs until the server runs.
pub struct Listeners(Vec<(TcpListener, SocketAddr)>);

impl Listeners {
    /// Call this inside a Tokio runtime.
    pub fn bind(addresses: &[Address]) -> Result<Self, ListenError> {
        let mut bound = Vec::new();
        for address in addresses {
            match *address {
                Address::Off => {}
                Address::One(address) => bound.push(bind(address)?),
                Address::Loopbacks(port) => bound.extend(bind_loopbacks(port)?),
            }
        }
        Ok(Self(bound))
    }

    pub fn addresses(&self) -> impl Iterator<Item = SocketAddr> {
        self.0.iter().map(|(_, address)| *address)
    }

    pub(crate) fn into_sockets(self) -> impl Iterator<Item = TcpListener> {
        self.0.into_iter().map(|(listener, _)| listener)
    }
}

fn bind_loopbacks(port: u16) -> Result<Vec<(TcpListener, SocketAddr)>, ListenError> {
    let v4 = bind((Ipv4Addr::LOCALHOST, port).into())?;
    match bind((Ipv6Addr::LOCALHOST, v4.1.port()).into()) {
        Ok(v6) => Ok(vec![v4, v6]),
        Err(in_use @ ListenError::InUse(_)) if port != 0 => Err(in_use),
        // Many containers have no IPv6.
        Err(_) => Ok(vec![v4]),
    }
}

fn bind(address: SocketAddr) -> Result<(TcpListener, SocketAddr), ListenError> {
    if !address.ip().is_loopback() {
        return Err(ListenError::NotLoopback(address));
    }
    let listen = || {
        let socket = match address.ip() {
            IpAddr::V4(_) => TcpSocket::new_v4()?,
            IpAddr::V6(_) => TcpSocket::new_v6()?,
        };
        // A restart must not have to wait for the last run's connections to time out.
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        let listener = socket.listen(BACKLOG)?;
        let bound = listener.local_addr()?;
        Ok((listener, bound))
    };
    listen().map_err(|error: io::Error| match error.kind() {
        ErrorKind::AddrInUse => ListenError::InUse(address),
        _ => ListenError::Other(address, error),
    })
}
