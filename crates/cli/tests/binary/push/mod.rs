//! STOMP and TTMP, byte by byte. Real client libraries are in `tests/clients`.

mod auto;
mod grammar;
mod leases;
mod leaving;
mod load;
mod replies;
mod stomp;
mod suspects;
mod topics;
mod ttmp;

use std::io::{BufRead, BufReader, Read, Write};
use std::time::Duration;

use millpond_testing::Database;
use serde_json::Value;
use tempfile::TempDir;

use crate::frames::*;
use crate::harness::{Server, TEST_TIMEOUT, eventually, scratch};

/// Defines each test once on a directory and once on PostgreSQL.
macro_rules! on_each_engine {
    ($(fn $name:ident($pond:ident) $body:block)*) => {$(
        #[allow(unused_mut, reason = "only tests that restart need it")]
        fn $name(mut $pond: Pond) $body

        mod $name {
            #[test]
            fn embedded() {
                super::$name(super::Pond::new(None))
            }

            #[test]
            fn postgres() {
                super::$name(super::Pond::new(Some(millpond_testing::Database::new())))
            }
        }
    )*};
}
use on_each_engine;

/// A server and its data, so that it can be restarted. It dereferences to the server.
struct Pond {
    server: Server,
    dir: TempDir,
    database: Option<Database>,
}

impl std::ops::Deref for Pond {
    type Target = Server;

    fn deref(&self) -> &Server {
        &self.server
    }
}

impl Pond {
    fn new(database: Option<Database>) -> Self {
        let dir = scratch();
        Self { server: Self::start(&dir, &database), dir, database }
    }

    fn start(dir: &TempDir, database: &Option<Database>) -> Server {
        let flags = database.iter().flat_map(|database| ["--postgres", &database.url]);
        Server::start_with(dir, &flags.collect::<Vec<_>>(), &[])
    }

    /// Kills the server, if it still runs, and starts another.
    fn restart(&mut self) {
        self.server.child.kill().unwrap();
        self.server.child.wait().unwrap();
        self.server = Self::start(&self.dir, &self.database);
    }

    fn set(&self, queue: &str, settings: &str) {
        self.api(&format!("PUT /api/queues/{queue}"), settings);
    }

    fn put(&self, queue: &str, bodies: &[&str]) {
        self.post(&format!("queues/{queue}/send"), bodies);
    }

    fn publish(&self, topic: &str, bodies: &[&str]) {
        self.post(&format!("topics/{topic}/publish"), bodies);
    }

    fn post(&self, path: &str, bodies: &[&str]) {
        let messages: Vec<_> =
            bodies.iter().map(|body| serde_json::json!({"body": body})).collect();
        self.api(
            &format!("POST /api/{path}"),
            &serde_json::json!({"messages": messages}).to_string(),
        );
    }

    /// Returns the messages of the queue that are not done or canceled.
    fn messages(&self, queue: &str) -> Vec<Value> {
        let listed = self.api(&format!("GET /api/queues/{queue}/messages?limit=10000"), "");
        let is_unfinished = |job: &&Value| job["state"] != "done" && job["state"] != "canceled";
        listed["messages"].as_array().unwrap().iter().filter(is_unfinished).cloned().collect()
    }

    /// Returns each of those messages as `body:state`.
    fn states(&self, queue: &str) -> Vec<String> {
        let text = |value: &Value| value.as_str().unwrap().to_owned();
        self.messages(queue)
            .iter()
            .map(|it| text(&it["body"]) + ":" + &text(&it["state"]))
            .collect()
    }

    fn count(&self, queue: &str, state: &str) -> u64 {
        self.api(&format!("GET /api/queues/{queue}"), "")["counts"][state].as_u64().unwrap()
    }
}
