//! The `millpond` binary: arguments, configuration and terminal output.

mod commands;
mod config;
mod failure;
mod lines;
mod output;

use std::process::ExitCode;

use clap::{Parser, Subcommand};

use commands::{Client, check, jobs, postgres, queue, schedule, schema, serve, topic};
use failure::Failure;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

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
  millpond queue list"
)]
struct Arguments {
    #[command(subcommand)]
    command: Command,

    /// A server, a PostgreSQL database, or a data directory that no server has open
    #[arg(long, global = true, env = "MILLPOND_URL", default_value = "http://localhost:1337")]
    #[arg(hide_env_values = true, help_heading = "Client options")]
    url: String,

    /// Print JSON, as the HTTP API gives it
    #[arg(long, global = true, help_heading = "Client options")]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    Serve(serve::Serve),
    Send(jobs::Send),
    Receive(jobs::Receive),
    Ack(jobs::Ack),
    Nack(jobs::Nack),
    Cancel(jobs::Cancel),
    Why(jobs::Why),
    /// Look at queues and look after them
    #[command(subcommand)]
    Queue(queue::Command),
    /// Send messages at set times
    #[command(subcommand)]
    Schedule(schedule::Command),
    /// Keep the JSON Schemas that bodies must match
    #[command(subcommand)]
    Schema(schema::Command),
    Publish(topic::Publish),
    Tail(topic::Tail),
    /// Look at topics and look after them
    #[command(subcommand)]
    Topic(topic::Command),
    Check(check::Check),
    Migrate(postgres::Migrate),
}

fn main() -> ExitCode {
    match run(Arguments::parse()) {
        Ok(()) | Err(Failure::PipeClosed) => ExitCode::SUCCESS,
        Err(Failure::Failed(message)) => report(&message, 1),
        Err(Failure::Usage(message)) => report(&message, 2),
    }
}

fn run(Arguments { command, url, json }: Arguments) -> Result<(), Failure> {
    let client = Client { url, json };
    match command {
        Command::Serve(command) => command.run(),
        Command::Send(command) => client.run_or_create(async |session| command.run(session).await),
        Command::Receive(command) => client.run(async |session| command.run(session).await),
        Command::Ack(command) => client.run(async |session| command.run(session).await),
        Command::Nack(command) => client.run(async |session| command.run(session).await),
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
        Command::Migrate(command) => command.run(client),
        Command::Check(command) => command.run(json),
    }
}

fn report(message: &str, status: u8) -> ExitCode {
    output::note(&format!("millpond: {message}"));
    ExitCode::from(status)
}
