//! Asks the kernel how many of the bytes written to a socket are still in its send buffer.

use std::os::fd::AsRawFd;

use tokio::net::TcpStream;

#[derive(Clone, Copy)]
pub struct Backlog {
    /// The bytes that the client's TCP has not acknowledged.
    pub unreceived: u64,
    /// The part of `unreceived` that has not been sent even once.
    pub unsent: u64,
}

impl Backlog {
    /// Returns the socket's backlog. Linux keeps the counts after the connection is reset.
    #[cfg(target_os = "linux")]
    #[allow(unsafe_code, reason = "no library has these two requests")]
    pub fn of(socket: &TcpStream) -> Option<Self> {
        let ask = |request| {
            let mut bytes: libc::c_int = 0;
            // SAFETY: the socket is open while it is borrowed, and both requests write one int.
            let result = unsafe { libc::ioctl(socket.as_raw_fd(), request, &raw mut bytes) };
            u64::try_from(bytes).ok().filter(|_| result == 0)
        };
        let unreceived = ask(libc::TIOCOUTQ)?;
        let unsent = if unreceived == 0 { 0 } else { ask(libc::SIOCOUTQNSD as _)? };
        Some(Self { unreceived, unsent })
    }

    /// Returns the socket's backlog, all counted as unsent, since macOS reports only the total.
    /// Returns `None` after a reset, which may have emptied the buffer.
    #[cfg(target_os = "macos")]
    #[allow(unsafe_code, reason = "no library has this option")]
    pub fn of(socket: &TcpStream) -> Option<Self> {
        let mut bytes: libc::c_int = 0;
        let mut size = size_of_val(&bytes) as libc::socklen_t;
        let socket_fd = socket.as_raw_fd();
        let value = (&raw mut bytes).cast();
        // SAFETY: the socket is open while it is borrowed, and `value` points to `size` bytes.
        let result = unsafe {
            libc::getsockopt(socket_fd, libc::SOL_SOCKET, libc::SO_NWRITE, value, &raw mut size)
        };
        let bytes =
            u64::try_from(bytes).ok().filter(|_| result == 0 && socket.peer_addr().is_ok())?;
        Some(Self { unreceived: bytes, unsent: bytes })
    }
}
