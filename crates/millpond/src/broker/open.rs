//! Opens a broker, on the engine that its path or URL calls for.

use std::path::Path;
use std::sync::Arc;

use futures_util::future::BoxFuture;

use super::Broker;
use crate::engine::Engine;
use crate::inbox::Inboxes;
use crate::{Error, Options, Result};

impl Broker {
    /// Opens a broker with the default [`Options`].
    ///
    /// | location | where the queues are |
    /// |---|---|
    /// | a path | in that directory, which is created if missing and has one owner at a time |
    /// | `memory:` | in this process alone, and gone when it is closed |
    /// | `postgres://user@host/database` | in that database, with the `postgres` feature |
    /// | `http://host:port`, `https://user:password@host:port` | on a millpond server |
    pub async fn open(location: impl AsRef<Path>) -> Result<Self> {
        Options::new().open(location).await
    }
}

impl Options {
    /// Opens a broker: see [`Broker::open`].
    pub async fn open(self, location: impl AsRef<Path>) -> Result<Broker> {
        self.open_boxed(location.as_ref()).await
    }

    /// An `async fn` is compiled again in each crate that awaits it. This one would bring much of
    /// every engine along, so it is boxed.
    fn open_boxed(self, location: &Path) -> BoxFuture<'_, Result<Broker>> {
        Box::pin(self.open_engine(location))
    }

    async fn open_engine(self, location: &Path) -> Result<Broker> {
        let text = location.to_string_lossy();
        let inboxes = Arc::<Inboxes>::default();
        let engine: Arc<dyn Engine> = match text.split_once("://") {
            #[cfg(feature = "remote")]
            Some(("http" | "https", _)) => {
                Arc::new(crate::engine::remote::Remote::new(&text, self.client)?)
            }
            #[cfg(feature = "postgres")]
            _ if crate::engine::postgres::names_a_database(&text) => {
                let engine = self.postgres(&text, inboxes.clone())?;
                engine.start(&self.policy).await?;
                engine
            }
            // The rest of the URL is not shown, since it may hold a password.
            Some((scheme, _)) => {
                return Err(Error::invalid(format!(
                    "this build cannot open {scheme}:// URLs; give a directory, \"memory:\", or with \
                     the `postgres` and `remote` features a postgres://, http:// or https:// URL"
                )));
            }
            None if text.is_empty() => return Err(Error::invalid("the directory's name is empty")),
            // Opened as a directory, a mistyped URL would confirm jobs that no server ever sees.
            // The error does not quote it, since it may hold a password.
            None if is_mistyped_url(&text) && !location.exists() => {
                return Err(Error::invalid(
                    "the location looks like a URL without its \"://\"; write it like \
                     http://host:port or postgres://user@host/database, or a directory as ./name",
                ));
            }
            #[cfg(feature = "embedded")]
            None if text == "memory:" => {
                let disk = Arc::new(millpond_log::disk::MemoryDisk::default());
                Self { disk, durability: crate::Durability::Flush, ..self }
                    .embedded(location)
                    .await?
            }
            #[cfg(feature = "embedded")]
            None => self.embedded(location).await?,
            #[cfg(not(feature = "embedded"))]
            None => {
                return Err(Error::invalid(
                    "this build opens only URLs; add the `embedded` feature",
                ));
            }
        };
        Ok(Broker::new(engine, inboxes))
    }

    #[cfg(feature = "postgres")]
    fn postgres(
        &self,
        url: &str,
        inboxes: Arc<Inboxes>,
    ) -> Result<Arc<crate::engine::postgres::Postgres>> {
        self.policy.over_defaults()?;
        Ok(Arc::new(crate::engine::postgres::Postgres::new(url, inboxes, self.is_server)?))
    }

    #[cfg(feature = "embedded")]
    async fn embedded(self, dir: &Path) -> Result<Arc<dyn Engine>> {
        use crate::engine::blocking;
        use crate::engine::embedded::{self, Embedded};
        let config = embedded::Config {
            policy: self.policy.over_defaults()?,
            disk: self.disk,
            dir: dir.to_owned(),
            durability: self.durability,
            segment_bytes: self.segment_bytes,
            clock: self.clock,
            quick_syncs: self.quick_syncs,
            is_server: self.is_server,
        };
        Ok(Arc::new(blocking(|| Embedded::open(config)).await?))
    }
}

/// Returns a broker at once, and a future that connects it to its database, so that a server
/// can answer while it waits. The broker refuses all calls until the future is done. The future
/// fails only where waiting cannot help.
#[cfg(feature = "postgres")]
pub fn open_with_retries(
    options: Options,
    url: &str,
) -> Result<(Broker, BoxFuture<'static, Result<()>>)> {
    let inboxes = Arc::<Inboxes>::default();
    let engine = options.postgres(url, inboxes.clone())?;
    let broker = Broker::new(engine.clone(), inboxes);
    Ok((broker, Box::pin(async move { engine.start_with_retries(&options.policy).await })))
}

/// Returns whether `text` looks like a URL without its `://`, such as `localhost:1337` or
/// `postgres:/host/database`.
fn is_mistyped_url(text: &str) -> bool {
    let start = text.split('/').next().unwrap_or_default();
    ["http:", "https:", "postgres:", "postgresql:"].iter().any(|scheme| start.starts_with(scheme))
        || start.rsplit_once(':').is_some_and(|(_, port)| port.parse::<u16>().is_ok())
}
