//! A database's URL. Nothing that is shown of it has the password.

use std::time::Duration;

use percent_encoding::percent_decode_str;
use tokio_postgres::Config;
use tokio_postgres::config::{Host, TargetSessionAttrs};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::statement::cause;
use super::tls::Tls;
use crate::{Error, Result};

const DEFAULT_PORT: u16 = 5432;
/// For each host. A connection that goes silent is given up after about `SILENCE`.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
const SILENCE: Duration = Duration::from_secs(10);

/// Where to connect, and how.
pub struct Target {
    /// One for each host, since the driver would wait for ever on one that accepts and then hangs.
    pub(super) hosts: Vec<(String, Config)>,
    pub(super) connect_timeout: Duration,
    pub(super) tls: MakeRustlsConnect,
    database: String,
}

impl Target {
    /// It also reads the files that the URL names for TLS.
    pub fn parse(url: &str) -> Result<Self> {
        let refuse = |fault: &str| {
            Error::invalid(format!(
                "bad PostgreSQL URL ({fault}); write it like postgres://user:password@host:5432/database"
            ))
        };
        let url = url.trim();
        if !url.starts_with("postgres://") && !url.starts_with("postgresql://") {
            return Err(refuse("it has another scheme, or none"));
        } else if url.matches('@').count() > 1
            || url.split_once('@').is_some_and(|(login, _)| login.contains("password="))
        {
            // The rest of the password would be taken for the host, and shown.
            return Err(refuse("it has a stray @; in a password, write %40"));
        }
        let after_login = url.find('@').unwrap_or(0);
        let query_at = url[after_login..].find('?').map_or(url.len(), |at| after_login + at);
        let mut tls = Tls::default();
        let options = url[query_at..].trim_start_matches('?').split('&').filter(|option| {
            let (name, value) = option.split_once('=').unwrap_or((option, ""));
            !option.is_empty() && !tls.take(name, &percent_decode_str(value).decode_utf8_lossy())
        });
        let options = options.collect::<Vec<_>>().join("&");
        let mark = if options.is_empty() { "" } else { "?" };
        let config = format!("{}{mark}{options}", &url[..query_at]).parse::<Config>();
        let mut config = config.map_err(|error| refuse(&cause(&error)))?;

        config.ssl_mode(tls.mode()?);
        if let (None, Ok(password)) = (config.get_password(), std::env::var("PGPASSWORD")) {
            config.password(password);
        }
        let count = config.get_hosts().len().max(config.get_hostaddrs().len());
        if count == 0 {
            return Err(refuse("it has no host"));
        }
        Ok(Self {
            hosts: (0..count).map(|index| for_host(&config, index)).collect(),
            connect_timeout: config.get_connect_timeout().copied().unwrap_or(CONNECT_TIMEOUT),
            tls: tls.connector()?,
            database: config.get_dbname().or(config.get_user()).unwrap_or_default().into(),
        })
    }
}

impl std::fmt::Display for Target {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let hosts: Vec<_> = self.hosts.iter().map(|(name, _)| &**name).collect();
        write!(f, "postgres://{}/{}", hosts.join(","), self.database)
    }
}

fn for_host(all: &Config, index: usize) -> (String, Config) {
    let mut one = Config::new();
    let ports = all.get_ports();
    let port = ports.get(index).or(ports.first()).copied().unwrap_or(DEFAULT_PORT);
    let address = all.get_hostaddrs().get(index).inspect(|address| _ = one.hostaddr(**address));
    let name = match all.get_hosts().get(index) {
        Some(Host::Tcp(name)) => name.clone(),
        Some(Host::Unix(path)) => path.to_string_lossy().into(),
        None => address.map(ToString::to_string).unwrap_or_default(),
    };
    one.host(&name).port(port).target_session_attrs(TargetSessionAttrs::ReadWrite);
    one.ssl_mode(all.get_ssl_mode()).ssl_negotiation(all.get_ssl_negotiation());
    one.channel_binding(all.get_channel_binding());
    one.application_name(all.get_application_name().unwrap_or("millpond"));
    one.keepalives_idle(SILENCE / 2).keepalives_interval(SILENCE / 10).keepalives_retries(5);
    one.tcp_user_timeout(all.get_tcp_user_timeout().copied().unwrap_or(SILENCE));
    all.get_user().map(|user| one.user(user));
    all.get_password().map(|password| one.password(password));
    all.get_dbname().map(|name| one.dbname(name));
    all.get_options().map(|options| one.options(options));
    (format!("{name}:{port}"), one)
}
