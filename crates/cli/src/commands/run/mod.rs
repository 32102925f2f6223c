//! The `run` command, which runs a program for each item of a list, and ends.
//!
//! The items that are left become the jobs of a queue in memory, which does the retries and the
//! rate, and which the dashboard shows. Only the batch's [`record`] is on disk.

mod batch;
mod record;

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use clap::{Args, value_parser};
use millpond::{Broker, Limit, NewMessage, SettingsChange, Worker};
use millpond_core::time::parse_duration;
use millpond_server::{Address, Listeners, Port, Server};
use millpond_text as text;

use super::{Done, block_on};
use crate::failure::Failure;
use crate::program::template::{self, Template};
use crate::program::{self, Program};
use crate::{config, output, progress};
use batch::{Batch, id_of, shown};
use record::Record;

const QUEUE: &str = "items";
/// The longest list. All of it is read before any item starts, since it is part of what a batch is.
const MOST_BYTES: u64 = 256 << 20;
/// How many items one send takes. So many of the longest fit in a request.
const ITEMS_PER_SEND: usize = 500;
const FIRST_BACKOFF: Duration = Duration::from_millis(250);
const LONGEST_BACKOFF: Duration = Duration::from_secs(30);
const SYNC_INTERVAL: Duration = Duration::from_secs(1);
const BAR_INTERVAL: Duration = Duration::from_millis(250);

/// Run a command for each line of standard input, several at once
#[derive(Args)]
#[command(after_help = format!("\
If the command has no placeholder for the item, the item is its last argument.
After Ctrl-C, a crash or failed items, the same command with the same list does only what is left.
It prints only those items' output, so add that to a file with >>.
Ctrl-C lets the running commands finish, and a second one stops them.

{}

Examples:
  find . -name '*.log' -print0 | millpond run -0 -j4 -- gzip {{}}
  millpond run --retries 3 --rate 5/1s --timeout 1m -- curl -fsSO {{}} <urls.txt
  ls *.csv | millpond run -- sh -c 'sort \"$1\" >\"$2\"' sh {{}} {{.}}.sorted", template::HELP))]
pub struct Run {
    /// Items end with a NUL byte, as from `find -print0`, and not with a line break
    #[arg(short = '0', long)]
    null: bool,
    /// How many commands to run at once [default: the number of cores]
    #[arg(long, short = 'j', alias = "jobs", value_name = "N", value_parser = value_parser!(u16).range(1..))]
    concurrency: Option<u16>,
    /// How often an item that fails is tried again
    #[arg(long, value_name = "N", default_value_t = 0)]
    retries: u16,
    /// End a command that runs for longer, and count it as failed
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    timeout: Option<Duration>,
    /// The most commands to start in a stretch of time, such as 100/1m
    #[arg(long, value_name = "N/DURATION")]
    rate: Option<String>,
    /// Do every item, even those that an unfinished run of this batch has done
    #[arg(long)]
    from_scratch: bool,
    /// Show the dashboard on this port of localhost meanwhile
    #[arg(long, value_name = "PORT")]
    http: Option<u16>,
    /// The program and its arguments. No shell reads them
    #[arg(trailing_var_arg = true, required = true)]
    command: Vec<OsString>,
}

impl Run {
    pub fn run(self, is_json: bool) -> Done {
        self.check()?;
        let settings = self.settings()?;
        let template = Template::parse(&self.command).or_item_last();
        let items = self.read_items(&template)?;
        if items.is_empty() {
            output::note("millpond: the list has no items");
        }
        block_on(Box::pin(self.run_items(template, items, settings, is_json)))
    }

    fn check(&self) -> Done {
        let program = self.command[0].to_string_lossy();
        let fault = if self.timeout.is_some_and(|timeout| timeout.is_zero()) {
            "--timeout is 0; give a length such as 30s, or leave it out"
        } else if self.command.iter().any(|word| word.as_encoded_bytes().starts_with(b":::")) {
            "the items come from standard input: printf '%s\\n' a b c | millpond run -- COMMAND"
        } else if program.contains(' ') && !Path::new(&*program).exists() {
            "no shell reads the command, so give each of its words by itself. For pipes and \
             redirection, write: sh -c 'gzip <\"$1\" >\"$1.gz\"' sh {}"
        } else if io::stdin().is_terminal() {
            "pipe the items in, one to a line: ls *.log | millpond run -- gzip {}"
        } else {
            return Ok(());
        };
        Err(Failure::Usage(fault.into()))
    }

    fn settings(&self) -> Result<SettingsChange, Failure> {
        let rate = serde_json::json!({"rate": self.rate.as_deref().unwrap_or("none")});
        let rate: SettingsChange = config::parse_flags(&rate).map_err(|_| bad_rate())?;
        // The queue ends with this process, so no lease need ever lapse, not even after Ctrl-Z.
        Ok(rate
            .lease(Limit::Unlimited)
            .max_attempts(u32::from(self.retries) + 1)
            .backoff(FIRST_BACKOFF, LONGEST_BACKOFF))
    }

    /// Reads the list, and checks each item, so that a bad one is found before any has run.
    fn read_items(&self, template: &Template) -> Result<Vec<Vec<u8>>, Failure> {
        let bad_list = |fault: &str| Failure::Failed(format!("cannot read the list: {fault}"));
        let mut list = Vec::new();
        let read = io::stdin().take(MOST_BYTES + 1).read_to_end(&mut list);
        if read.map_err(|error| bad_list(&error.to_string()))? as u64 > MOST_BYTES {
            return Err(bad_list("it is over 256 MiB; split it, or use `send --lines` and `work`"));
        }
        let split = if self.null { text::nul_separated_items } else { text::lines_as_items };
        let items = split(&list).map_err(bad_list)?;
        for (index, item) in items.iter().enumerate() {
            if let Err(why) = template.fill(item, "1", 1) {
                let (number, item) = (id_of(index), text::sanitize(&shown(&text::body(item))));
                return Err(Failure::Failed(format!("item {number}, {item}: {why}")));
            }
        }
        Ok(items)
    }

    async fn run_items(
        self,
        template: Template,
        items: Vec<Vec<u8>>,
        settings: SettingsChange,
        is_json: bool,
    ) -> Done {
        let began = Instant::now();
        let broker = Broker::open("memory:").await?;
        let queue = broker.configure(QUEUE, settings).await.map_err(|_| bad_rate())?;
        let record = Record::open(&self.command, &items, self.from_scratch)?;
        let _dashboard = self.http.map(|port| show_dashboard(&broker, port)).transpose()?;
        let left: Vec<_> = (0..items.len()).filter(|index| record.is_left(*index)).collect();
        if record.done() > 0 {
            output::note(&format!(
                "millpond: an earlier run has done {} of {}, so this one does and prints only the \
                 other {}; --from-scratch does them all",
                record.done(),
                output::count(items.len() as u64, "item"),
                left.len()
            ));
        }
        for indexes in left.chunks(ITEMS_PER_SEND) {
            let jobs = indexes.iter().map(|at| NewMessage::new(items[*at].clone()).id(id_of(*at)));
            broker.send_batch(QUEUE, jobs).await?;
        }

        let cores = || std::thread::available_parallelism().map_or(1, usize::from);
        let concurrency = self.concurrency.map_or_else(cores, usize::from);
        let options = program::Options {
            concurrency,
            holds_output: true,
            holds_errors: true,
            timeout: self.timeout,
        };
        let shortest = queue.settings.rate.finite().map_or(Duration::ZERO, |rate| {
            rate.per.saturating_mul((left.len().saturating_sub(1) as u64 / rate.limit) as u32)
        });
        let bar = progress::items(left.len(), shortest);
        bar.enable_steady_tick(BAR_INTERVAL);
        let syncing = keep_syncing(record.handle()?);
        let batch =
            Arc::new(Batch::new(Program::start(template, options, &bar)?, items, record, bar));
        let worker = Worker::new(&broker, QUEUE).concurrency(concurrency).name("millpond run");
        let worker = worker.stop_on(batch.program.shutdown.draining.clone().cancelled_owned());
        let shared = batch.clone();
        tokio::select! {
            biased;
            watched = batch.program.watch_signals() => watched?,
            () = batch.is_over.cancelled() => {}
            // An item that is canceled in the dashboard is neither done nor failed.
            worked = worker.until_empty().run(move |job| shared.clone().handle(job)) => worked?,
            () = syncing => {}
        }
        batch.finish(began.elapsed(), is_json)
    }
}

fn bad_rate() -> Failure {
    Failure::Usage(
        "--rate takes a count from 1 and a length of time, such as 5/1s or 100/1m".into(),
    )
}

fn show_dashboard(broker: &Broker, port: u16) -> Result<Server, Failure> {
    let listeners = Listeners::bind([(Port::Http, Address::Loopbacks(port))])
        .map_err(|error| Failure::Failed(error.to_string().replace(", or off", "")))?;
    if let Some(address) = listeners.addresses(Port::Http).next() {
        output::note(&format!("millpond: the dashboard is at http://{address}/"));
    }
    let (tlq, limits, security) = Default::default();
    Ok(Server::start(listeners, broker.clone(), &tlq, None, Vec::new(), limits, security))
}

/// Syncs the record's file each second, and never returns.
async fn keep_syncing(file: File) {
    let file = Arc::new(file);
    loop {
        tokio::time::sleep(SYNC_INTERVAL).await;
        let file = file.clone();
        // A mark that fails to be synced can only make its item run again.
        let _ = tokio::task::spawn_blocking(move || file.sync_data()).await;
    }
}
