//! A [`Worker`] that the workers' scenarios can drive. `tests/workers/README.md` says what its jobs
//! have to do.

use millpond::{Broker, Job, JobError, Worker};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::signal::unix::{SignalKind, signal};

#[derive(serde::Deserialize)]
struct Arguments {
    port: u16,
    name: String,
}

async fn run(job: Job) -> Result<(), JobError> {
    let Arguments { port, name } = job.json()?;
    let mut harness = TcpStream::connect(("127.0.0.1", port)).await?;
    harness.write_all(format!("{name}\n").as_bytes()).await?;
    tokio::select! {
        order = harness.read_u8() => match order? {
            b's' => Ok(()),
            b'c' => std::process::abort(),
            _ => Err("told to fail".into()),
        },
        why = job.lost() => Err(why.into()),
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn std::error::Error>> {
    let broker = Broker::open(&std::env::var("MILLPOND_URL")?).await?;
    let mut terminate = signal(SignalKind::terminate())?;
    let worker = Worker::new(&broker, "scenarios").concurrency(2);
    Ok(worker.stop_on(async move { terminate.recv().await }).run(run).await?)
}
