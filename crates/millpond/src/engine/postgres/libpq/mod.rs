//! Works out where to connect, and how, as psql would. Nothing that is displayed has the password.
//!
//! The driver's own parser knows only some of libpq's options, and none of its variables or files.

mod options;
mod passwords;
mod syntax;
mod tls;

use std::path::Path;
use std::time::Duration;

use tokio_postgres::Config;
use tokio_postgres::config::{ChannelBinding, SslMode, SslNegotiation, TargetSessionAttrs};
use tokio_postgres_rustls::MakeRustlsConnect;

use crate::{Error, Result};
use options::ConnectionOptions;
use passwords::Passwords;
pub use syntax::names_a_database;
use tls::Mode;

const DEFAULT_PORT: u16 = 5432;
/// Where builds of libpq look for the server's socket: those of Linux distributions, and all
/// others.
const SOCKET_DIRS: [&str; 2] = ["/var/run/postgresql", "/tmp"];
/// The default time allowed for connecting to each host.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// About how long a connection can go silent before it is given up, by default.
const SILENCE: Duration = Duration::from_secs(10);

/// Where to connect, and how.
pub struct Target {
    /// The hosts. The engine tries them one by one itself, since the driver would wait for ever on
    /// one that accepts and then hangs.
    pub(super) hosts: Vec<Host>,
    pub(super) connect_timeout: Duration,
    pub(super) tls: MakeRustlsConnect,
    /// A note on the password file, which may explain a failure to log in.
    pub(super) hint: Option<String>,
    database: String,
}

pub(super) struct Host {
    /// The host and its port, for display.
    pub name: String,
    pub config: Config,
    /// The TLS mode to try if the server turns down the mode in `config`.
    pub second_mode: Option<SslMode>,
}

impl Target {
    /// Parses a connection string. It also reads libpq's environment variables, and the files of
    /// services, passwords and certificates.
    pub fn parse(text: &str) -> Result<Self> {
        let options = syntax::parse(text)?.complete()?;
        let user = match options.get("user") {
            Some(user) => user.into(),
            None => whoami::username().map_err(|_| syntax::malformed("it has no user"))?,
        };
        let database = options.get("dbname").unwrap_or(&user);
        let mut shared = shared_config(&options)?;
        shared.user(&user).dbname(database);
        let passwords = match options.get("password") {
            Some(_) => Passwords::default(),
            None => Passwords::load(&options),
        };

        let mode = Mode::of(&options)?;
        let mut hosts = Vec::new();
        let mut uses_tls = false;
        for Address { host, ip, port } in addresses(&options)? {
            let is_socket = host.starts_with('/') && ip.is_none();
            let (first_mode, second_mode) = if is_socket { Mode::Disable } else { mode }.attempts();
            uses_tls |= first_mode != SslMode::Disable || second_mode.is_some();
            let mut config = shared.clone();
            config.host(host).port(port).ssl_mode(first_mode);
            if let Some(ip) = ip {
                config.hostaddr(ip);
            }
            let listed_as = if host == socket_dir() { "localhost" } else { host };
            let listed = || passwords.find([listed_as, &port.to_string(), database, &user]);
            if let Some(password) = options.get("password").or_else(listed) {
                config.password(password);
            }
            hosts.push(Host { name: format!("{host}:{port}"), config, second_mode });
        }
        Ok(Self {
            hosts,
            connect_timeout: duration(&options, "connect_timeout", Duration::from_secs)?
                .unwrap_or(CONNECT_TIMEOUT),
            tls: tls::connector(&options, if uses_tls { mode } else { Mode::Disable })?,
            hint: passwords.hint,
            database: database.into(),
        })
    }
}

impl std::fmt::Display for Target {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let hosts: Vec<_> = self.hosts.iter().map(|host| &*host.name).collect();
        write!(f, "postgres://{}/{}", hosts.join(","), self.database)
    }
}

struct Address<'a> {
    /// A name, an IP address, or the directory of a socket.
    host: &'a str,
    /// The address to connect to. If there is one, `host` is not looked up.
    ip: Option<std::net::IpAddr>,
    port: u16,
}

fn addresses(options: &ConnectionOptions) -> Result<Vec<Address<'_>>> {
    let [hosts, ips, ports] = ["host", "hostaddr", "port"].map(|name| options.list(name));
    let count = hosts.len().max(ips.len()).max(1);
    if ![0, count].contains(&hosts.len()) || ![0, count].contains(&ips.len()) {
        return Err(Error::invalid("give one `hostaddr` for each `host`, or none"));
    } else if ![0, 1, count].contains(&ports.len()) {
        return Err(Error::invalid("give one `port` for each `host`, or one for all"));
    }
    let address = |index: usize| {
        let [host, ip, port] =
            [hosts.get(index), ips.get(index), ports.get(index).or(ports.first())]
                .map(|given| given.copied().filter(|given| !given.is_empty()));
        let bad_ip =
            |_| Error::invalid("`hostaddr` has to be an IP address; give a name as `host`");
        let bad_port = |_| syntax::malformed("a port is not a number up to 65535");
        Ok(Address {
            host: host.or(ip).unwrap_or_else(|| socket_dir()),
            ip: ip.map(str::parse).transpose().map_err(bad_ip)?,
            port: port.map_or(Ok(DEFAULT_PORT), |port| port.trim().parse()).map_err(bad_port)?,
        })
    };
    (0..count).map(address).collect()
}

fn socket_dir() -> &'static str {
    SOCKET_DIRS.into_iter().find(|dir| Path::new(dir).is_dir()).unwrap_or(SOCKET_DIRS[0])
}

/// Returns the part of the configuration that is the same for all hosts.
fn shared_config(options: &ConnectionOptions) -> Result<Config> {
    let mut config = Config::new();
    // A broker has to write, so it accepts these values but always picks the host that takes
    // writes.
    let writable = ["any", "read-write", "primary", "prefer-standby"].map(|word| (word, ()));
    options.choice("target_session_attrs", &writable)?;
    config.target_session_attrs(TargetSessionAttrs::ReadWrite);
    options.choice("gssencmode", &[("disable", ()), ("prefer", ())])?;

    let negotiations = [("postgres", SslNegotiation::Postgres), ("direct", SslNegotiation::Direct)];
    config.ssl_negotiation(options.choice("sslnegotiation", &negotiations)?.unwrap_or_default());
    let bindings = [
        ("disable", ChannelBinding::Disable),
        ("prefer", ChannelBinding::Prefer),
        ("require", ChannelBinding::Require),
    ];
    config.channel_binding(
        options.choice("channel_binding", &bindings)?.unwrap_or(ChannelBinding::Prefer),
    );

    let name = options.get("application_name").or(options.get("fallback_application_name"));
    config.application_name(name.unwrap_or("millpond"));
    if let Some(settings) = options.get("options") {
        config.options(settings);
    }

    let seconds = |name| duration(options, name, Duration::from_secs);
    config.keepalives(options.number::<i32>("keepalives")? != Some(0));
    config.keepalives_idle(seconds("keepalives_idle")?.unwrap_or(SILENCE / 2));
    config.keepalives_interval(seconds("keepalives_interval")?.unwrap_or(SILENCE / 10));
    config.keepalives_retries(
        options.number("keepalives_count")?.filter(|count| *count > 0).unwrap_or(5),
    );
    config.tcp_user_timeout(
        duration(options, "tcp_user_timeout", Duration::from_millis)?.unwrap_or(SILENCE),
    );
    Ok(config)
}

/// Reads an option that is a number of `unit`s. Zero or less stands for the default, and gives
/// `None`.
fn duration(
    options: &ConnectionOptions,
    name: &str,
    unit: fn(u64) -> Duration,
) -> Result<Option<Duration>> {
    Ok(options.number::<i32>(name)?.filter(|count| *count > 0).map(|count| unit(count as u64)))
}
