//! A broker on PostgreSQL, whose clock and maintenance the test is in charge of.

use std::time::{Duration, Instant, SystemTime};

use millpond::{Broker, NewSchedule, Options, Timestamp, Timing};
use millpond_testing::Database;
use tokio_postgres::{Client, NoTls};

/// Fails the commit of a transaction that has put a job or a turn where scans have to find it, and
/// has not noted a change of its queue. Floors that ignored such a transaction would pass the row.
const REQUIRE_NOTES: &str = "
    create function test_require_note() returns trigger language plpgsql set search_path = millpond as $$ begin
        assert exists (select from changes where xid = pg_current_xact_id() and id = new.queue_id)
            or exists (select from late_commits where xid = pg_current_xact_id()), 'no change was noted';
        return null;
    end $$;
    create constraint trigger of_turn after insert or update on turns initially deferred
        for each row execute function test_require_note();
    create constraint trigger of_new_job after insert on messages initially deferred
        for each row when (new.state < 'dead') execute function test_require_note();
    create constraint trigger of_moved_job after update on messages initially deferred for each row
        when (new.state < 'dead' and (new.state <> old.state or new.lane <> old.lane or new.at < old.at))
        execute function test_require_note()";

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
            "set search_path = millpond;
             create sequence millpond.test_clock; select setval('millpond.test_clock', {});
             create or replace function millpond._now() returns bigint language sql
                 return pg_sequence_last_value('millpond.test_clock');
             select pg_advisory_lock(millpond._lock_class('maintain'), 0)",
            now.unix_millis()
        );
        client.batch_execute(&set_up).await.unwrap();
        client.batch_execute(REQUIRE_NOTES).await.unwrap();
        let broker = options.open(&database.url).await.unwrap();
        Self { broker, client, now, _database: database }
    }

    pub fn broker(&self) -> Broker {
        self.broker.clone()
    }

    pub fn now(&self) -> Timestamp {
        self.now
    }

    /// Waits until the broker's calls have let go of their locks. PostgreSQL reports an error
    /// before it rolls back, and the next call would skip the rows that are still locked.
    pub async fn wait_for_rollback(&self) {
        let sql = "select from pg_locks where locktype = 'advisory' and pid <> pg_backend_pid()
                   and database = (select oid from pg_database where datname = current_database())";
        while !self.client.query_typed(sql, &[]).await.unwrap().is_empty() {}
    }

    /// Does the work that calls have left for later, as a broker soon would. It also raises the
    /// queues' floors, which a broker does only once a queue has been through many messages.
    pub async fn maintain(&self) {
        self.do_due_work().await;
        let sql = "select _raise_floors(_floors(id, _now()), array[_lane(1), _lane(2)],
                       array(select key from messages where queue_id = id)) from queues";
        self.execute(sql).await;
    }

    /// Calls `maintain()` until nothing more is due. It first checks that each queue's tally agrees
    /// with its rows, since a broker would quietly correct a tally that is below zero.
    async fn do_due_work(&self) {
        let sql = "do $$ declare wrong text; begin
            select string_agg(format('%s, not %s', t, r), '; ') into wrong
            from _tallied(array(select id from queues)) t, _count_rows(t.id) r
            where (t.scheduled, t.ready, t.leased, t.dead) <> (r.scheduled, r.ready, r.leased, r.dead);
            assert wrong is null, 'a tally is ' || wrong;
        end $$";
        self.execute(sql).await;
        let maintain =
            async || self.client.query_typed_one("select maintain()", &[]).await.unwrap();
        while maintain().await.get::<_, i64>(0) > 0 {}
    }

    /// Moves the clock on, and does all that has fallen due. The brokers' pulse keeps up with the
    /// clock, or the gap would count as an outage.
    pub async fn advance(&mut self, length: Duration) {
        self.now = self.now + length;
        let now = self.now.unix_millis();
        let tick = format!(
            "update millpond.pulse set at = {now};
             select setval('millpond.test_clock', {now})"
        );
        self.execute(&tick).await;
        self.do_due_work().await;
        self.wait_for_schedules().await;
    }

    /// Moves the clock on to an even second, so that schedules run at the same steps whenever a
    /// history is run.
    pub async fn align_clock(&mut self) {
        self.advance(Duration::from_millis(2000 - self.now.unix_millis() % 2000)).await;
    }

    /// Waits until the broker has run each schedule that is due. Its task sleeps by the real clock,
    /// but wakes when any schedule is set.
    async fn wait_for_schedules(&self) {
        let sql = "select from schedules where due_at <= _now()";
        let began = Instant::now();
        while !self.client.query_typed(sql, &[]).await.unwrap().is_empty() {
            assert!(began.elapsed() < Duration::from_mins(1), "a schedule is due, and never runs");
            let rare = NewSchedule::new(Timing::cron("0 0 29 2 *"), "alarm", "");
            self.broker.set_schedule("alarm", rare).await.unwrap();
        }
    }

    /// Returns the statement that defines one of millpond's functions.
    pub async fn definition(&self, function: &str) -> String {
        let sql = "select pg_get_functiondef(oid) from pg_proc where proname::text = $1";
        self.client.query_one(sql, &[&function]).await.unwrap().get(0)
    }

    pub async fn execute(&self, sql: &str) {
        self.client.batch_execute(sql).await.unwrap();
    }
}
