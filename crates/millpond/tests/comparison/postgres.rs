//! A broker on PostgreSQL, whose clock and maintenance the test is in charge of.

use std::time::{Duration, SystemTime};

use millpond::{Broker, Options, Timestamp};
use millpond_testing::Database;
use tokio_postgres::{Client, NoTls};

pub struct Postgres {
    broker: Broker,
    /// The test's own session.
    client: Client,
    now: Timestamp,
    _database: Database,
}

impl Postgres {
    pub async fn open(options: Options) -> Self {
        let database = Database::new();
        millpond::postgres::migrate(&database.url).await.unwrap();
        let (client, connection) = tokio_postgres::connect(&database.url, NoTls).await.unwrap();
        tokio::spawn(connection);
        let now = Timestamp::from(SystemTime::now()) + Duration::from_hours(24);
        // While this session has the lock for maintenance, the broker's own does nothing.
        let set_up = format!(
            "create sequence millpond.test_clock; select setval('millpond.test_clock', {});
             create or replace function millpond._now() returns bigint language sql
                 return pg_sequence_last_value('millpond.test_clock');
             select pg_advisory_lock(millpond._lock_class('maintain'), 0)",
            now.unix_millis()
        );
        client.batch_execute(&set_up).await.unwrap();
        Self {
            broker: options.open(&database.url).await.unwrap(),
            client,
            now,
            _database: database,
        }
    }

    pub fn broker(&self) -> Broker {
        self.broker.clone()
    }

    pub fn now(&self) -> Timestamp {
        self.now
    }

    /// Moves the clock on, and does all that has fallen due. The brokers' pulse keeps up with the
    /// clock, or the gap would count as an outage.
    pub async fn advance(&mut self, length: Duration) {
        self.now = self.now + length;
        let now = self.now.unix_millis();
        let tick = format!(
            "select millpond.maintain(); update millpond.pulse set at = {now};
             select setval('millpond.test_clock', {now}); select millpond.maintain()"
        );
        self.client.batch_execute(&tick).await.unwrap();
    }

    /// Replaces some text in one of millpond's functions.
    pub async fn rewrite(&self, function: &str, old: &str, new: &str) {
        let sql = "select pg_get_functiondef(oid) from pg_proc where proname::text = $1";
        let source: String = self.client.query_one(sql, &[&function]).await.unwrap().get(0);
        assert!(source.contains(old), "{function} no longer has {old:?}");
        self.client.batch_execute(&source.replace(old, new)).await.unwrap();
    }
}
