//! The `serve` command, which reads the configuration, opens the broker and runs the server until a
//! signal stops it.

mod limits;
pub mod logging;
pub mod security;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use clap::Args;
use millpond::internals::database::{Target, names_a_database};
use millpond::internals::*;
use millpond::internals::{QuickSyncs, open_with_retries};
use millpond::{Durability, Options};
use millpond_chronoqueue::ChronoQueue;
use millpond_core::check::{DEFAULT_MESSAGE_BYTES, MAX_BATCH_BYTES};
use millpond_server::{Address, Listeners, Port, Security, Server, tlq};
use millpond_text as text;
use serde::Serialize;
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::timeout;

use super::Done;
use crate::config::{Config, Layers};
use crate::failure::Failure;
use crate::output;

const DEFAULT_DATA: &str = "./millpond-data";
const DEFAULT_HTTP_PORT: u16 = 1337;
const DEFAULT_STOMP_PORT: u16 = 61613;
/// How long the server waits for its database at startup before it begins to answer requests. If
/// the database is still unreachable then, requests are told that it is not ready.
const START_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a shutdown waits for storage to close, after the five seconds that requests get.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(5);

/// Run the server
#[derive(Args, Serialize)]
#[command(after_help = "\
Flags beat MILLPOND_* variables, which beat the file. ADDR is IP:PORT, a bare port, or off.
SIGHUP reads users and the certificate again.

Examples:
  millpond serve
  millpond serve --data /var/lib/millpond --http 8080 --stomp off
  millpond serve --postgres postgres://app@db.example.org/shop
  MILLPOND_DEFAULTS__LEASE=5m millpond serve --config millpond.toml")]
pub struct Serve {
    /// Keep the queues in this directory [default: ./millpond-data]
    #[arg(long, value_name = "DIR")]
    data: Option<String>,
    /// Keep the queues in memory, and lose them on exit
    #[arg(long, conflicts_with = "data")]
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    memory: bool,
    /// Keep the queues in this database, which any number of servers can share
    #[arg(long, value_name = "URL", conflicts_with_all = ["data", "memory"])]
    postgres: Option<String>,
    /// What confirmed means: sync (on disk), async (soon on disk) or flush (with the OS) [default:
    /// sync]
    #[arg(long, value_name = "MODE")]
    durability: Option<String>,
    /// Listen for HTTP here; repeat it for several [default: 1337]
    #[arg(long, value_name = "ADDR")]
    http: Option<Vec<String>>,
    /// Listen for STOMP and TTMP here; repeat it for several [default: 61613]
    #[arg(long, value_name = "ADDR")]
    stomp: Option<Vec<String>>,
    /// Speak TLS on every listener, with the certificate and its chain in this PEM file
    #[arg(long, value_name = "FILE")]
    tls_cert: Option<String>,
    /// The certificate's private key, in PEM
    #[arg(long, value_name = "FILE")]
    tls_key: Option<String>,
    /// text or json [default: text]
    #[arg(long, value_name = "FORMAT")]
    log_format: Option<String>,
    /// Read settings from this TOML file
    #[arg(long, value_name = "FILE", env = "MILLPOND_CONFIG")]
    #[serde(skip)]
    config: Option<PathBuf>,
}

impl Serve {
    pub fn run(self) -> Done {
        let text = |text: std::ffi::OsString| text.to_string_lossy().into_owned();
        let variables: BTreeMap<_, _> =
            std::env::vars_os().map(|(k, v)| (text(k), text(v))).collect();
        let layers = self.layers(&variables).map_err(Failure::Usage)?;
        let config = layers.config().map_err(Failure::Usage)?;
        let tlq = tlq::Config::from_variables(|name| variables.get(name).cloned());

        let level = config.log_level.as_ref().map(|level| level.0).or(tlq.log_level);
        let format = config.log_format.as_ref().map(|format| format.0);
        logging::start(level.unwrap_or(tracing::Level::INFO), format.unwrap_or_default());
        for name in &layers.ignored_variables {
            tracing::warn!("{name:?} is not a setting of millpond's, and is ignored");
        }
        for name in &tlq.ignored {
            tracing::warn!("{name} has a value that makes no sense, and is ignored");
        }
        let security = security::load(&config).map_err(Failure::Usage)?;
        let waits_for_syncs = config.durability() == Durability::Sync
            && !config.is_memory()
            && config.postgres.is_none();
        let syncs = waits_for_syncs.then(Arc::<QuickSyncs>::default);
        let runtime = millpond_server::runtime::start(syncs.clone())?;
        let has_tls = security.tls.is_some();
        let reload = || self.reload(&variables, &layers, has_tls);
        // Blocking through the handle keeps this thread from running tasks, so signals and reloads
        // hold up no client.
        let done = runtime.handle().block_on(serve(config, tlq, security, syncs, reload));
        // The runtime is leaked, since dropping it would wait for tasks that are still running, and
        // the shutdown has already waited as long as it should.
        std::mem::forget(runtime);
        done
    }

    /// Reads the users and the certificate again, and warns of other settings that have changed
    /// since the start.
    fn reload(
        &self,
        variables: &BTreeMap<String, String>,
        first: &Layers,
        had_tls: bool,
    ) -> Result<Security, String> {
        let layers = self.layers(variables)?;
        let security = security::load(&layers.config()?)?;
        if had_tls && security.tls.is_none() {
            return Err("`tls_cert` is gone; turning TLS off takes a restart".into());
        }
        for key in layers.changes_from(first).filter(|key| !security::KEYS.contains(key)) {
            tracing::warn!("`{key}` has changed, which takes a restart");
        }
        Ok(security)
    }

    fn layers(&self, variables: &BTreeMap<String, String>) -> Result<Layers, String> {
        let mut layers = Layers::default();
        if let Some(path) = &self.config {
            layers.file(path)?;
        }
        layers.variables(variables)?;
        layers.add(toml::Table::try_from(self).expect("the flags are text"), "the flags")?;
        Ok(layers)
    }
}

async fn serve(
    mut config: Config,
    tlq: tlq::Config,
    security: Security,
    syncs: Option<Arc<QuickSyncs>>,
    reload: impl Fn() -> Result<Security, String>,
) -> Done {
    let mut terminate = signal(SignalKind::terminate())?;
    let mut interrupt = signal(SignalKind::interrupt())?;
    let mut hangup = signal(SignalKind::hangup())?;
    let limits = limits::of_server(&config)?;
    let ports = [
        (Port::Http, &config.http, tlq.port.unwrap_or(DEFAULT_HTTP_PORT)),
        (Port::Stomp, &config.stomp, DEFAULT_STOMP_PORT),
    ];
    let addresses = ports.into_iter().flat_map(|(port, given, usual)| {
        let all = given.as_ref().map_or(vec![Address::Loopbacks(usual)], |list| list.0.clone());
        all.into_iter().map(move |address| (port, address))
    });
    let addresses: Vec<_> = addresses.collect();
    security::check_exposure(&addresses, &security).map_err(Failure::Failed)?;
    // The ports are bound before the data directory is opened, so that a start that fails on a port
    // in use leaves the directory untouched.
    let listeners =
        Listeners::bind(addresses).map_err(|error| Failure::Failed(error.to_string()))?;

    let (location, storage) = location(&config)?;
    let is_database = config.postgres.is_some() && !config.is_memory();
    let public_url = config.public_url.take().map(|url| url.0);
    let options = options(config, &tlq);
    let options = syncs.into_iter().fold(options, Options::quick_syncs);
    let (broker, database_start) = if is_database {
        open_with_retries(options, &location.to_string_lossy())
            .map(|(broker, start)| (broker, Some(start)))?
    } else {
        (options.open(location).await?, None)
    };
    let banner = banner(&listeners, &storage, &security);
    let mut start = pin!(async {
        if let Some(start) = database_start {
            start.await?;
        }
        tlq.apply(&broker).await?;
        // A closed standard output is no reason not to serve.
        let _ = output::line(&banner);
        Done::Ok(())
    });
    let mut has_started = timeout(START_TIMEOUT, &mut start).await.ok().transpose()?.is_some();

    let chronoqueue = Box::new(ChronoQueue::default());
    let server = Server::start(
        listeners,
        broker.clone(),
        &tlq,
        public_url,
        vec![chronoqueue],
        limits,
        security,
    );
    loop {
        tokio::select! {
            started = &mut start, if !has_started => {
                started?;
                has_started = true;
                continue;
            }
            _ = terminate.recv() => break,
            _ = interrupt.recv() => break,
            _ = hangup.recv() => {}
        }
        match reload() {
            Ok(security) => {
                let users = security.users.count();
                let connections_closed = server.reload(security);
                tracing::info!(users, connections_closed, "reloaded the users and the certificate");
            }
            Err(fault) => {
                tracing::error!("the reload has failed, and the old settings stay: {fault}")
            }
        }
    }
    server.stop().await;
    let stuck = |_| {
        Failure::Failed("gave up waiting for storage to close; what was confirmed is safe".into())
    };
    Ok(timeout(CLOSE_TIMEOUT, broker.close()).await.map_err(stuck)??)
}

/// Returns the location to open the broker at, and its description for the banner.
fn location(config: &Config) -> Result<(PathBuf, String), Failure> {
    let durability = config.durability();
    if config.is_memory() {
        return Ok(("memory:".into(), "in memory only, and lost when the server stops".into()));
    } else if let Some(url) = &config.postgres {
        if durability != Durability::Sync {
            let fault =
                "`durability` is for a directory; PostgreSQL has its own `synchronous_commit`";
            return Err(Failure::Usage(fault.into()));
        }
        let target = Target::parse(url).map_err(|error| Failure::Usage(error.to_string()))?;
        return Ok((url.trim().into(), target.to_string()));
    }
    let data = config.data.clone().unwrap_or(DEFAULT_DATA.into());
    if data.to_string_lossy().contains("://") || names_a_database(&data.to_string_lossy()) {
        return Err(Failure::Usage("`data` is a URL or a connection string; give a directory, such as ./name, or use --postgres".into()));
    }
    // The path is made absolute, so that a directory named `memory:` is not mistaken for the
    // in-memory broker.
    let dir =
        std::path::absolute(&data).map_err(|error| Failure::Usage(format!("`data`: {error}")))?;
    let dir: PathBuf = dir.components().collect();
    let storage = match durability {
        Durability::Sync => format!("{} (sync: confirmed means on disk)", dir.display()),
        _ => format!("{} ({durability}: a power cut can lose confirmed jobs)", dir.display()),
    };
    Ok((dir, storage))
}

fn options(config: Config, tlq: &tlq::Config) -> Options {
    let for_tlq = tlq.max_message_size.filter(|size| *size > DEFAULT_MESSAGE_BYTES);
    let size = config
        .max_message_size
        .as_ref()
        .map(|size| size.0.as_u64().try_into().unwrap_or(usize::MAX));
    let size = size.or(for_tlq.map(|size| size.min(MAX_BATCH_BYTES)));
    let max_topics = limits::max_topics(&config);
    let options = Options::new()
        .for_a_server()
        .durability(config.durability())
        .defaults(config.defaults)
        .topic_defaults(config.topic_defaults)
        .queue_defaults(tlq::QUEUE, tlq.queue_defaults());
    let options = size.into_iter().fold(options, Options::max_message_size);
    let options =
        config.max_queues.into_iter().fold(options, |options, most| options.max_queues(most.0));
    let options = max_topics.into_iter().fold(options, Options::max_topics);
    let options =
        config.max_groups.into_iter().fold(options, |options, most| options.max_groups(most.0));
    let options =
        config.max_schedules.map(|most| most.0).into_iter().fold(options, Options::max_schedules);
    let max_versions = config.max_schema_versions.map(|most| most.0);
    let options = max_versions.into_iter().fold(options, Options::max_schema_versions);
    config.allowed_queues.into_iter().fold(options, |options, list| options.allowed_queues(list.0))
}

/// Returns the text that the server prints once it has started.
fn banner(listeners: &Listeners, storage: &str, security: &Security) -> String {
    let mut banner = format!("millpond {}", env!("CARGO_PKG_VERSION"));
    let http = if security.tls.is_some() { "https://" } else { "http://" };
    for (port, label, scheme) in [(Port::Http, "HTTP", http), (Port::Stomp, "STOMP, TTMP", "")] {
        let all: Vec<_> = listeners.addresses(port).map(|at| format!("{scheme}{at}")).collect();
        let all = if all.is_empty() { "off".into() } else { all.join(" and ") };
        banner += &format!("\n  {label:13}{all}");
    }
    let (access, login) = match security.users.count() {
        0 => ("no users, so anybody on this machine may do anything".into(), ""),
        count => (output::count(count as u64, "user"), "-u NAME "),
    };
    banner += &format!("\n  data         {}\n  access       {access}", text::sanitize(storage));
    let Some(mut first) = listeners.addresses(Port::Http).next() else { return banner };
    if first.ip().is_unspecified() {
        first.set_ip(std::net::Ipv4Addr::LOCALHOST.into());
    }
    let curl = format!("curl {login}{http}{first}/api/queues/jobs");
    let json = "-H 'Content-Type: application/json'";
    format!(
        "{banner}
  Dashboard    {http}{first}/
  API docs     {http}{first}/api/docs/

Try it:
  {curl}/send {json} -d '{{\"body\":\"hello\"}}'
  {curl}/receive {json} -d '{{}}'"
    )
}
