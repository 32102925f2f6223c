//! Parses the addresses to listen on, and binds their sockets.

use std::fmt;
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::str::FromStr;

use tokio::net::{TcpListener, TcpSocket};

const BACKLOG: u32 = 4096;

/// An address to listen on, written as `IP:PORT`, a bare port, or `off`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Address {
    Off,
    /// A port on both 127.0.0.1 and ::1, since `localhost` can mean either.
    Loopbacks(u16),
    One(SocketAddr),
}

impl Address {
    /// Returns the socket address, if other machines can reach it.
    pub fn exposed(self) -> Option<SocketAddr> {
        match self {
            Self::One(address) if !address.ip().to_canonical().is_loopback() => Some(address),
            _ => None,
        }
    }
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
            format!("{text:?} is not an address; write it like 1337, 127.0.0.1:1337, 0.0.0.0:1337 or off")
        })
    }
}

/// The protocols that a listener serves. It is displayed as its command-line flag.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Port {
    Http,
    /// STOMP and TTMP, which share a port.
    Stomp,
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(["--http", "--stomp"][*self as usize])
    }
}

#[derive(Debug, thiserror::Error)]
pub enum ListenError {
    #[error("{1} is already in use; stop what listens there, or give {0} another port, or off")]
    InUse(Port, SocketAddr),
    #[error("cannot listen on {0}: {1}")]
    Other(SocketAddr, io::Error),
}

/// The server's bound sockets. Connections wait in their backlogs until the server starts.
pub struct Listeners(Vec<Bound>);

struct Bound {
    port: Port,
    listener: TcpListener,
    address: SocketAddr,
}

impl Listeners {
    /// Binds a socket for each address. Call this inside a Tokio runtime.
    pub fn bind(addresses: impl IntoIterator<Item = (Port, Address)>) -> Result<Self, ListenError> {
        let mut bound = Vec::new();
        let addresses = Vec::from_iter(addresses);
        let has_ipv4 = |number| {
            let mut all = addresses.iter();
            // Port 0 never clashes, since each such socket gets a free port of its own.
            number != 0
                && all.any(
                    |(_, it)| matches!(it, Address::One(SocketAddr::V4(it)) if it.port() == number),
                )
        };
        for &(port, address) in &addresses {
            match address {
                Address::Off => {}
                Address::One(address) => bound.push(bind(port, address, has_ipv4(address.port()))?),
                Address::Loopbacks(number) => bound.extend(bind_loopbacks(port, number)?),
            }
        }
        Ok(Self(bound))
    }

    pub fn addresses(&self, port: Port) -> impl Iterator<Item = SocketAddr> {
        self.0.iter().filter(move |bound| bound.port == port).map(|bound| bound.address)
    }

    pub(crate) fn into_sockets(self) -> impl Iterator<Item = (Port, TcpListener)> {
        self.0.into_iter().map(|bound| (bound.port, bound.listener))
    }
}

fn bind_loopbacks(port: Port, number: u16) -> Result<Vec<Bound>, ListenError> {
    let v4 = bind(port, (Ipv4Addr::LOCALHOST, number).into(), true)?;
    match bind(port, (Ipv6Addr::LOCALHOST, v4.address.port()).into(), true) {
        Ok(v6) => Ok(vec![v4, v6]),
        Err(in_use @ ListenError::InUse(..)) if number != 0 => Err(in_use),
        // Many containers have no IPv6.
        Err(_) => Ok(vec![v4]),
    }
}

/// Binds one socket. `[::]` accepts IPv4 too, unless `is_ipv4_taken` says that another socket does.
fn bind(port: Port, address: SocketAddr, is_ipv4_taken: bool) -> Result<Bound, ListenError> {
    let listen = || {
        let socket = match address.ip() {
            IpAddr::V4(_) => TcpSocket::new_v4()?,
            IpAddr::V6(_) => TcpSocket::new_v6()?,
        };
        if address.is_ipv6() {
            rustix::net::sockopt::set_ipv6_v6only(&socket, is_ipv4_taken)?;
        }
        // A restart must not have to wait for the last run's connections to time out.
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        let listener = socket.listen(BACKLOG)?;
        Ok(Bound { port, address: listener.local_addr()?, listener })
    };
    listen().map_err(|error: io::Error| match error.kind() {
        ErrorKind::AddrInUse => ListenError::InUse(port, address),
        _ => ListenError::Other(address, error),
    })
}
