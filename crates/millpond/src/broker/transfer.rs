//! Export and import, for millpond's own command line and server.

use millpond_core::check;
use millpond_core::export::Line;
use tokio::sync::mpsc;
use tokio::task::JoinHandle;

use super::Broker;
use crate::{Error, ErrorCode, Result};

/// An export that is being written. Dropping it ends that.
#[doc(hidden)]
pub struct Export {
    chunks: mpsc::Receiver<Vec<u8>>,
    writer: Option<JoinHandle<Result<()>>>,
}

impl Export {
    /// The next piece of its text. `None` at the end.
    pub async fn next(&mut self) -> Result<Option<Vec<u8>>> {
        let chunk = self.chunks.recv().await;
        if let Some(writer) = self.writer.take_if(|_| chunk.is_none()) {
            writer.await.map_err(|error| Error::new(ErrorCode::Storage, error.to_string()))??;
        }
        Ok(chunk)
    }
}

impl Broker {
    #[doc(hidden)]
    pub fn export(&self) -> Export {
        let (broker, (sender, chunks)) = (self.clone(), mpsc::channel(2));
        Export { chunks, writer: Some(tokio::spawn(async move { broker.export_to(sender).await })) }
    }

    /// The same, on the caller's task.
    #[doc(hidden)]
    pub async fn export_to(&self, chunks: mpsc::Sender<Vec<u8>>) -> Result<()> {
        self.engine.export(chunks).await
    }

    /// Returns how many messages and events were new. After an error, all lines up to some point are stored.
    #[doc(hidden)]
    pub async fn import(&self, lines: Vec<Line>) -> Result<u64> {
        check::batch("lines", lines.len())?;
        self.engine.import(lines).await
    }
}
