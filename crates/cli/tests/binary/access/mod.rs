//! Users, logins and TLS. The roles for ChronoQueue's calls are tested in `tests/chronoqueue`.

mod logins;
mod sqs;
mod table;
mod tls;

use std::process::Stdio;

use base64::prelude::{BASE64_STANDARD, Engine};
use tempfile::TempDir;

use crate::frames::*;
use crate::harness::*;

const FILE: &str = "millpond.toml";

/// Runs `millpond user`, and returns the token that it prints, if any.
#[track_caller]
fn user(dir: &TempDir, words: &str, password: &str) -> String {
    let mut command = millpond(dir.path());
    command.arg("user").args(words.split(' ')).args(["--config", FILE]);
    run(&mut command, password.as_bytes()).ok().trim().into()
}

/// Starts a server in memory with the users in [`FILE`], logging at its most detailed level.
fn serve(dir: &TempDir, flags: &[&str], variables: &[(&str, &str)]) -> Server {
    let mut command = millpond(dir.path());
    command.args(["serve", "--memory", "--http", "0", "--config", FILE]).args(flags);
    Server::spawn(
        command.env("MILLPOND_LOG_LEVEL", "trace").envs(variables.to_vec()).stderr(Stdio::piped()),
    )
}

fn bearer(token: &str) -> String {
    format!("Authorization: Bearer {token}")
}

fn basic(name: &str, password: &str) -> String {
    format!("Authorization: Basic {}", BASE64_STANDARD.encode(format!("{name}:{password}")))
}

fn list_status(server: &Server, header: &str) -> u16 {
    server.http("GET /api/queues", &[header], "").status
}
