//! A fresh broker on any engine, with shorthands for the calls that most tests make.

use std::time::Duration;

use millpond::internals::Clock;
use millpond::internals::*;
use millpond::*;
use millpond_server::{Address, Listeners, Port, Server};
use millpond_testing::Database;
use tokio::sync::OnceCell;

pub const Q: &str = "jobs";
pub const ZERO: Duration = Duration::ZERO;
/// A short time, for waits that a test lets pass.
pub const BRIEF: Duration = Duration::from_millis(50);
/// A long time, for waits that must not end during a test.
pub const HOUR: Duration = Duration::from_hours(1);
/// How long a test waits for something that should happen, before it fails.
pub const TEST_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, PartialEq)]
pub enum Engine {
    Embedded,
    Memory,
    Postgres,
    /// A client of a server on a directory.
    Remote,
}

/// A fresh broker, to which it dereferences.
pub struct Fixture {
    engine: Engine,
    place: Place,
    clock: Clock,
    broker: Broker,
    /// The broker that stores the queues: the server's for a remote engine, and otherwise `broker`
    /// itself.
    owner: Broker,
}

impl std::ops::Deref for Fixture {
    type Target = Broker;

    fn deref(&self) -> &Broker {
        &self.broker
    }
}

impl Fixture {
    pub async fn new(engine: Engine) -> Self {
        let place = Place::new(engine).await;
        let clock = Clock::default();
        let (broker, owner) = open(engine, &place, Options::new().clock(clock.clone())).await;
        Self { engine, place, clock, broker, owner }
    }

    /// Replaces the broker with an empty one that has these options.
    pub async fn reset(&mut self, options: Options) {
        self.owner.close().await.unwrap();
        self.place = Place::new(self.engine).await;
        self.clock = Clock::default();
        self.reopen(options).await;
    }

    /// Closes the broker and opens it again. A broker in memory would forget its queues, so it
    /// stays open.
    pub async fn restart(&mut self) {
        self.restart_around(|_| ()).await;
    }

    /// Restarts the broker, and calls `meanwhile` while it is closed.
    pub async fn restart_around(&mut self, meanwhile: impl FnOnce(&Self)) {
        if self.engine == Engine::Memory {
            return meanwhile(self);
        }
        self.owner.close().await.unwrap();
        meanwhile(self);
        self.reopen(Options::new()).await;
    }

    /// Opens the broker again, after [`Self::owner`] was closed.
    pub async fn reopen(&mut self, options: Options) {
        let options = options.clock(self.clock.clone());
        (self.broker, self.owner) = open(self.engine, &self.place, options).await;
    }

    /// Sets the broker's clock so many hours ahead of the right time, or behind if the number is
    /// negative.
    pub fn set_clock(&self, hours_ahead: i64) {
        let millis = hours_ahead * 3_600_000;
        self.clock.set_ahead_by(millis);
        if let Place::Database(database) = &self.place {
            database.set_clock_ahead_by(millis);
        }
    }

    /// Returns the time by the broker's clock.
    pub fn now(&self) -> Timestamp {
        self.clock.now()
    }

    /// Returns the broker that stores the queues, for calls that a remote client cannot make.
    pub fn owner(&self) -> &Broker {
        &self.owner
    }

    pub async fn set(&self, change: SettingsChange) {
        self.configure(Q, change).await.unwrap();
    }

    pub async fn put(&self, message: impl Into<NewMessage>) -> String {
        self.send(Q, message).await.unwrap().id
    }

    /// Waits for the next message, and leases it.
    pub async fn take(&self) -> Delivery {
        self.take_with(Receive::new()).await
    }

    pub async fn take_with(&self, request: Receive) -> Delivery {
        self.receive(Q, request.wait(TEST_TIMEOUT)).await.unwrap().pop().expect("no message came")
    }

    /// Leases all the messages that are ready now.
    pub async fn take_all(&self) -> Vec<Delivery> {
        self.receive(Q, Receive::new().max(10_000)).await.unwrap()
    }

    /// Takes and finishes one message at a time until none is left, and returns their bodies.
    pub async fn drain(&self) -> Vec<String> {
        let mut bodies = Vec::new();
        while let Some(job) = self.receive(Q, Receive::new()).await.unwrap().pop() {
            self.finish(&job).await;
            bodies.push(String::from_utf8(job.message.body).unwrap());
        }
        bodies
    }

    pub async fn finish(&self, job: &Delivery) {
        assert_eq!(self.ack(Q, [&job.receipt]).await.unwrap(), [Outcome::Ok]);
    }

    pub async fn fail(&self, job: &Delivery, nack: Nack) {
        assert_eq!(self.nack(Q, [&job.receipt], nack).await.unwrap(), [Outcome::Ok]);
    }

    /// Sends a message and makes it dead. Nothing else may be ready.
    pub async fn put_dead(&self, message: impl Into<NewMessage>, error: &str) -> String {
        self.put(message).await;
        let job = self.take().await;
        self.fail(&job, Nack::new().error(error).dead()).await;
        job.message.id
    }

    /// Reads one of the queue's jobs by its id.
    pub async fn job(&self, id: &str) -> Message {
        self.message(Q, id).await.unwrap()
    }

    /// Waits for one of the queue's jobs to end, and returns it.
    pub async fn ended(&self, id: &str) -> Message {
        let job = self.wait_for(Q, id, TEST_TIMEOUT).await.unwrap();
        assert!(job.state.is_finished(), "{job:?}");
        job
    }

    /// Returns the queue's counts of scheduled, ready, leased and dead messages.
    pub async fn counts(&self) -> [u64; 4] {
        let counts = self.queue(Q).await.unwrap().counts;
        [counts.scheduled, counts.ready, counts.leased, counts.dead]
    }

    /// Returns once `length` has passed on the broker's own clock.
    pub async fn let_pass(&self, length: Duration) {
        // The broker's clock counts whole milliseconds, so a delay can end up to one early. The
        // extra millisecond makes sure that all of `length` passes.
        let delay = length + Duration::from_millis(1);
        self.send("clock", NewMessage::new("").delay(delay)).await.unwrap();
        let rung = self.receive("clock", Receive::new().wait(TEST_TIMEOUT)).await.unwrap();
        self.ack("clock", [&rung[0].receipt]).await.unwrap();
    }

    /// Returns once the broker has run its background maintenance under the present clock.
    pub async fn let_upkeep_run(&self) {
        if let Place::Database(database) = &self.place {
            // `maintain` does nothing while another call of it runs, so this waits for its turn.
            let upkeep =
                "set search_path = millpond; select _lock('maintain', 0); select maintain()";
            millpond_testing::psql(&database.url, &[upkeep]).unwrap();
        }
        self.let_pass(BRIEF).await;
    }
}

/// Where a fixture's queues are stored.
enum Place {
    Directory(tempfile::TempDir),
    Memory,
    Database(Database),
}

impl Place {
    async fn new(engine: Engine) -> Self {
        match engine {
            Engine::Embedded | Engine::Remote => Self::Directory(tempfile::tempdir().unwrap()),
            Engine::Memory => Self::Memory,
            Engine::Postgres => Self::Database(migrated().await.copy()),
        }
    }
}

/// Returns a database that has the schema. Copying it is quicker than installing the schema again.
async fn migrated() -> &'static Database {
    static MIGRATED: OnceCell<Database> = OnceCell::const_new();
    let install = async || {
        let database = Database::new();
        millpond::postgres::migrate(&database.url).await.unwrap();
        database
    };
    MIGRATED.get_or_init(install).await
}

/// Returns the broker that tests call, and the broker that stores the queues. They differ only for
/// a remote engine.
async fn open(engine: Engine, place: &Place, options: Options) -> (Broker, Broker) {
    let location = match place {
        Place::Directory(dir) => dir.path(),
        Place::Memory => "memory:".as_ref(),
        Place::Database(database) => database.url.as_ref(),
    };
    let owner = options.open(location).await.unwrap();
    if engine != Engine::Remote {
        return (owner.clone(), owner);
    }
    let listeners =
        Listeners::bind([(Port::Http, Address::One(([127, 0, 0, 1], 0).into()))]).unwrap();
    let url = format!("http://{}", listeners.addresses(Port::Http).next().unwrap());
    Server::start(
        listeners,
        owner.clone(),
        &Default::default(),
        None,
        Vec::new(),
        Default::default(),
        Default::default(),
    );
    (Broker::open(url).await.unwrap(), owner)
}

/// Returns a message's JSON without what only a read by its id has, to compare it with other reads.
pub fn without_story(message: &Message) -> serde_json::Value {
    let mut json = serde_json::json!(message);
    json.as_object_mut()
        .unwrap()
        .retain(|name, _| !["attempts", "progress", "result"].contains(&&**name));
    json
}

pub fn json(text: &str) -> Json {
    text.parse().unwrap()
}

pub fn keyed(key: &str, body: impl Into<Vec<u8>>) -> NewMessage {
    NewMessage::new(body).key(key)
}

pub fn no_backoff() -> SettingsChange {
    SettingsChange::new().backoff(ZERO, ZERO)
}

pub fn bodies<'a>(jobs: impl IntoIterator<Item = &'a Delivery>) -> Vec<&'a str> {
    jobs.into_iter().map(|job| std::str::from_utf8(&job.body).unwrap()).collect()
}

/// Asserts that `result` is an error with `code`, whose text contains `naming`.
#[track_caller]
pub fn refused<T: std::fmt::Debug>(result: Result<T>, code: ErrorCode, naming: &str) {
    let error = result.unwrap_err();
    assert_eq!(error.code(), code, "{error}");
    assert!(error.to_string().contains(naming), "{error}");
}
