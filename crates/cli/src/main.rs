//! The `millpond` binary: arguments, configuration and terminal output.

mod commands;
mod config;
mod failure;
mod interrupt;
mod output;
mod program;
mod progress;

use std::process::ExitCode;

use clap::parser::ValueSource;
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use tracing::level_filters::LevelFilter;

use commands::{
    Client, bundle, check, job, jobs, postgres, queue, run, schedule, schema, send, serve, topic,
    transfer, user, work,
};
use failure::Failure;

/// A job queue that confirms a message only once it is on disk
#[derive(Parser)]
#[command(
    name = "millpond",
    version,
    after_help = "\
Examples:
  millpond serve
  millpond send emails hello
  millpond receive emails --ack
  millpond work emails -- ./send-email.py
  millpond queue list
  ls *.log | millpond run -- gzip {}"
)]
struct Arguments {
    #[command(subcommand)]
    command: Command,

    /// A server, a PostgreSQL database, or a data directory that nothing else has open.
    /// To log in, put NAME:PASSWORD@ in the URL, or set MILLPOND_TOKEN
    #[arg(long, global = true, env = "MILLPOND_URL", default_value = "http://localhost:1337")]
    #[arg(hide_env_values = true, help_heading = "Client options")]
    url: String,

    /// For an https:// URL: trust the certificates in this PEM file, in place of the system's
    #[arg(
        long,
        global = true,
        env = "MILLPOND_CA_CERT",
        value_name = "FILE",
        help_heading = "Client options"
    )]
    ca_cert: Option<std::path::PathBuf>,

    /// Print JSON, as the HTTP API gives it
    #[arg(long, global = true, help_heading = "Client options")]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    Serve(serve::Serve),
    Send(send::Send),
    Receive(jobs::Receive),
    Ack(jobs::Ack),
    Nack(jobs::Nack),
    Extend(jobs::Extend),
    Cancel(jobs::Cancel),
    Why(jobs::Why),
    Work(work::Work),
    Run(run::Run),
    /// Read a job's story, wait for its result, or retry it now
    #[command(subcommand, after_help = "Example:\n  millpond job show reports monthly-2027-01")]
    Job(job::Command),
    /// Look at a set of jobs that was sent with --bundle, or cancel it
    #[command(subcommand, after_help = "Example:\n  millpond bundle results album-7")]
    Bundle(bundle::Command),
    /// Look at queues and look after them
    #[command(
        subcommand,
        after_help = "\
Examples:
  millpond queue list
  millpond queue peek emails --state dead
  millpond queue redrive emails --error timeout"
    )]
    Queue(queue::Command),
    /// Send messages at set times
    #[command(
        subcommand,
        after_help = "\
Examples:
  millpond schedule set weekly reports sales --cron '0 9 * * MON'
  millpond schedule list"
    )]
    Schedule(schedule::Command),
    /// Keep the JSON Schemas that bodies must match
    #[command(
        subcommand,
        after_help = "\
Examples:
  millpond schema set email email.schema.json
  millpond queue set emails --schema email"
    )]
    Schema(schema::Command),
    Publish(topic::Publish),
    Tail(topic::Tail),
    /// Look at topics and look after them
    #[command(
        subcommand,
        after_help = "\
Examples:
  millpond topic show orders
  millpond topic seek orders billing start"
    )]
    Topic(topic::Command),
    User(user::User),
    Export(transfer::Export),
    Import(transfer::Import),
    Check(check::Check),
    Migrate(postgres::Migrate),
    /// Print the script that completes commands in a shell
    #[command(after_help = "\
Examples:
  source <(millpond completions bash)
  millpond completions fish > ~/.config/fish/completions/millpond.fish")]
    Completions {
        shell: clap_complete::Shell,
    },
}

fn main() -> ExitCode {
    if std::env::args_os().next().is_some_and(|name| name == program::keeper::NAME) {
        return program::keeper::run().map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS);
    }
    let matches = Arguments::command().get_matches();
    let arguments = Arguments::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    match run(arguments, matches.value_source("url") == Some(ValueSource::CommandLine)) {
        Ok(()) | Err(Failure::PipeClosed) => ExitCode::SUCCESS,
        Err(Failure::Failed(message)) => report(&message, 1),
        Err(Failure::Usage(message)) => report(&message, 2),
    }
}

fn run(arguments: Arguments, is_url_typed: bool) -> Result<(), Failure> {
    let Arguments { command, url, ca_cert, json } = arguments;
    let client = Client { url, ca_cert, json };
    match command {
        // `serve` sets up a log of its own.
        Command::Serve(_) => {}
        // `work` keeps running through errors such as an unreachable server, so it logs warnings to
        // tell the user of them.
        Command::Work(_) => output::start_log(LevelFilter::WARN),
        _ => output::start_log(LevelFilter::OFF),
    }
    match command {
        Command::Serve(_) if is_url_typed => Err(Failure::Usage(
            "--url is for clients; `serve` takes --data, --postgres and --http".into(),
        )),
        Command::Serve(command) => command.run(),
        Command::Send(command) => client.run_or_create(async |session| command.run(session).await),
        Command::Receive(command) => client.run(async |session| command.run(session).await),
        Command::Ack(command) => client.run(async |session| command.run(session).await),
        Command::Nack(command) => client.run(async |session| command.run(session).await),
        Command::Extend(command) => client.run(async |session| command.run(session).await),
        Command::Job(command) => client.run(async |session| command.run(session).await),
        Command::Bundle(command) => client.run(async |session| command.run(session).await),
        Command::Cancel(command) => client.run(async |session| command.run(session).await),
        Command::Queue(command @ queue::Command::Set { .. }) => {
            client.run_or_create(async |session| command.run(session).await)
        }
        Command::Queue(command) => client.run(async |session| command.run(session).await),
        Command::Why(command) => client.run(async |session| command.run(session).await),
        Command::Schedule(schedule::Command::Preview(command)) => command.run(json),
        Command::Schedule(command @ schedule::Command::Set(_)) => {
            client.run_or_create(async |session| command.run(session).await)
        }
        Command::Schedule(command) => client.run(async |session| command.run(session).await),
        Command::Schema(command @ schema::Command::Set { .. }) => {
            client.run_or_create(async |session| command.run(session).await)
        }
        Command::Schema(command) => client.run(async |session| command.run(session).await),
        Command::Publish(command) => {
            client.run_or_create(async |session| command.run(session).await)
        }
        Command::Tail(command) => client.run(async |session| command.run(session).await),
        Command::Topic(command @ topic::Command::Set { .. }) => {
            client.run_or_create(async |session| command.run(session).await)
        }
        Command::Topic(command) => client.run(async |session| command.run(session).await),
        Command::Work(command) => client.run(async |session| command.run(session).await),
        Command::Run(_) if is_url_typed => Err(Failure::Usage(
            "`run` needs no --url; for a queue's jobs, use `millpond work`".into(),
        )),
        Command::Run(command) => command.run(json),
        Command::Export(command) => client.run(async |session| command.run(session).await),
        Command::Import(command) => {
            client.run_or_create(async |session| command.run(session).await)
        }
        Command::Completions { shell } => {
            // The script goes to a buffer, since the generator panics if it cannot write.
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Arguments::command(), "millpond", &mut script);
            Ok(output::line(String::from_utf8_lossy(&script).trim_end())?)
        }
        Command::User(command) => command.run(json),
        Command::Migrate(command) => command.run(client, is_url_typed),
        Command::Check(command) => command.run(json),
    }
}

fn report(message: &str, status: u8) -> ExitCode {
    output::note(&format!("millpond: {message}"));
    ExitCode::from(status)
}
