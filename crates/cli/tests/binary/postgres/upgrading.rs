//! Installing and migrating the schema, and releases that share one database.

use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};

use millpond::*;
use millpond_testing::{dump_schema, psql};

use super::*;
use crate::harness::{JSON, Server};
use crate::old_data::{restore, samples};

/// Returns a database with the sample data and schema of version 1.
pub fn version_1() -> Database {
    restore(samples().iter().find(|sample| sample.ends_with("format-1")).unwrap())
}

fn migrate(url: &str) -> String {
    cli(&["migrate", "--postgres", url]).ok()
}

/// Starts `millpond migrate`. Returns the process, and the lines of its log as they are written.
fn start_migrating(database: &Database) -> (Child, impl Iterator<Item = String> + use<>) {
    let mut command = millpond(&std::env::temp_dir());
    command.args(["migrate", "--postgres", &database.url]).stdout(Stdio::null());
    let mut migrator = command.stderr(Stdio::piped()).spawn().unwrap();
    let log = BufReader::new(migrator.stderr.take().unwrap()).lines().map(|line| line.unwrap());
    (migrator, log)
}

fn serve(database: &Database) -> Server {
    let mut command = millpond(&std::env::temp_dir());
    Server::spawn(
        command.args(["serve", "--http", "0", "--postgres", &database.url]).stderr(Stdio::piped()),
    )
}

#[tokio::test]
async fn an_application_that_is_deployed_before_the_migration_is_told_so() {
    let database = version_1();
    let client = connect(&database.url).await;
    sql(&client, "select millpond.send('early', 'job'::text)").await;
    let sent = postgres::send(&client, "early", "job").await.map(drop);
    let received = postgres::receive(&client, "early", Receive::new()).await.map(drop);
    for refusal in [sent.unwrap_err(), received.unwrap_err()] {
        assert!(refusal.to_string().contains("run `millpond migrate`"), "{refusal}");
    }
    assert_eq!(sql(&client, "select attempt from millpond.receive('early')").await, ["1"]);
}

#[test]
fn migrating_is_safe_at_once_and_a_newer_schema_is_refused() {
    for (database, verb) in [(Database::new(), "installed"), (version_1(), "migrated")] {
        let url = &*database.url;
        assert!(cli(&["check", url]).out.contains("run `millpond migrate`"));
        let said: Vec<_> = std::thread::scope(|scope| {
            let all = [(); 4].map(|()| scope.spawn(|| migrate(url)));
            all.into_iter().map(|migrator| migrator.join().unwrap()).collect()
        });
        assert_eq!(said.iter().filter(|said| said.starts_with(verb)).count(), 1, "{said:?}");
        assert!(cli(&["check", url]).out.contains("schema: ok"));
        cli(&["--url", url, "send", "new", "hello"]).ok();
        assert!(cli(&["--url", url, "receive", "new", "--ack"]).ok().ends_with("hello\n"));

        psql(url, &["insert into millpond.version values (99)"]).unwrap();
        cli(&["migrate", "--postgres", url]).fails(1, "upgrade millpond");
        let mut typed = millpond(&std::env::temp_dir());
        typed.env("MILLPOND_POSTGRES", "postgres://bad:port:").args(["migrate", "--url", url]);
        run(&mut typed, b"").fails(1, "upgrade millpond");
        cli(&["serve", "--http", "0", "--postgres", url]).fails(1, "upgrade millpond");
        assert!(cli(&["check", url]).out.contains("has version 99"));
    }
}

#[tokio::test]
async fn every_way_to_this_version_gives_the_same_definition() {
    let fresh = migrated().await;
    let expected = dump_schema(&fresh.url);
    assert!(expected.contains("CREATE FUNCTION millpond.send("));
    let check = |database: &Database| {
        let found = dump_schema(&database.url);
        let difference =
            found.lines().zip(expected.lines()).find(|(found, expected)| found != expected);
        assert!(found == expected, "the first difference is {difference:?}");
        assert!(migrate(&database.url).contains("up to date"));
    };
    let printed = |from: &str| cli(&["migrate", "--print", "--from", from]).ok();

    for sample in samples() {
        let by_us = restore(&sample);
        let by_hand = restore(&sample);
        let without_rows = Database::new();
        // The sample is a dump without grants, so it does not record that they were revoked.
        for database in [&by_us, &by_hand] {
            psql(&database.url, &["revoke all on all functions in schema millpond from public"])
                .unwrap();
        }
        apply(&without_rows.url, &dump_schema(&by_us.url)).unwrap();
        let version = psql(&by_hand.url, &["select max(version) from millpond.version"]).unwrap();
        migrate(&by_us.url);
        migrate(&without_rows.url);
        apply(&by_hand.url, &printed(&version)).unwrap();
        for database in &[by_us, by_hand, without_rows] {
            check(database);
        }
    }

    let by_hand = Database::new();
    assert!(apply(&by_hand.url, &printed("1")).unwrap_err().contains("--from 0"));
    apply(&by_hand.url, &cli(&["migrate", "--print"]).ok()).unwrap();
    assert!(apply(&by_hand.url, &printed("1")).unwrap_err().contains("--from 2"));
    apply(&by_hand.url, &printed("2")).unwrap();
    check(&by_hand);
    cli(&["migrate", "--print", "--from", "99"]).fails(2, "--from");
}

#[test]
fn a_migration_keeps_the_owner_the_grants_and_a_users_own_functions() {
    let database = version_1();
    let admin = |statement: &str| psql(&database.url_as("postgres"), &[statement]).unwrap();
    admin(
        "create role sender login; create role server login; create role stranger login; set role app;
         revoke all on all functions in schema millpond from public;
         grant usage on schema millpond to sender, server, stranger;
         grant execute on function millpond.send, millpond._call_configure to sender;
         grant all on all functions in schema millpond to server;
         grant all on all tables in schema millpond to server;
         grant all on all sequences in schema millpond to server;
         create function millpond.send(order_id int) returns int language sql return order_id",
    );
    cli(&["migrate", "--postgres", &database.url_as("server")]).fails(1, "belongs to the role app");
    migrate(&database.url_as("postgres"));

    let owners =
        "select proowner::regrole from pg_proc where pronamespace = 'millpond'::regnamespace
        union select relowner::regrole from pg_class where relnamespace = 'millpond'::regnamespace";
    assert_eq!(admin(owners), "app");
    let callable = |role: &str| {
        admin(&format!(
            "select string_agg(proname || pronargs, ' ' order by proname, pronargs) from pg_proc
             where pronamespace = 'millpond'::regnamespace and has_function_privilege('{role}', oid, 'execute')"
        ))
    };
    assert_eq!(
        (&*callable("sender"), &*callable("stranger")),
        ("_call_configure4 send1 send22", "send1")
    );
    psql(&database.url_as("sender"), &["select millpond.send('new', 'hello')"]).unwrap();
    assert!(
        cli(&["--url", &database.url_as("server"), "receive", "new", "--ack"])
            .ok()
            .ends_with("hello\n")
    );
}

#[tokio::test]
async fn functions_are_written_again_when_their_text_differs_but_not_by_an_earlier_release() {
    let database = migrated().await;
    let client = connect(&database.url).await;
    sql(&client, "grant execute on function millpond.send to public").await;
    let expected = dump_schema(&database.url);
    let write_as = async |release: &str| {
        let changes = format!(
            "create or replace function millpond._most_outstanding() returns integer language sql return 1;
             create or replace function millpond._dropped_since() returns integer language sql return 1;
             comment on function millpond.maintain is 'millpond {release} 0123456789abcdef'"
        );
        sql(&client, &changes).await;
    };
    for release in ["0.0.1", env!("CARGO_PKG_VERSION")] {
        write_as(release).await;
        assert!(cli(&["check", &database.url]).out.contains("this release's functions"));
        Broker::open(&database.url).await.unwrap();
        assert!(dump_schema(&database.url) == expected);
    }
    write_as("99.0.0").await;
    assert!(migrate(&database.url).contains("up to date"));
    assert_eq!(sql(&client, "select millpond._most_outstanding()").await, ["1"]);
}

#[tokio::test]
async fn an_open_transaction_delays_the_migration_and_not_the_workers() {
    let database = version_1();
    let application = connect(&database.url).await;
    let worker = connect(&database.url).await;
    let process =
        sql(&application, "begin; select pg_backend_pid() from millpond.send('new', 'slow')").await;

    let launch = || {
        let (migrator, mut log) = start_migrating(&database);
        let said = log.next().unwrap();
        let expected = format!("waits for an open transaction to end (process {})", process[0]);
        assert!(said.contains(&expected), "{said}");
        migrator
    };
    // Migrators take turns, so the second reports its wait only if killing the first one's process
    // has ended that migration.
    let mut abandoned = launch();
    abandoned.kill().unwrap();
    abandoned.wait().unwrap();
    let mut migrator = launch();

    // Any wait for a lock would now be an error.
    sql(&worker, "set lock_timeout = 1").await;
    for _ in 0..200 {
        sql(&worker, "select millpond.send('quick', 'job'), millpond.publish('events', 'job'), pg_sleep(0.005)").await;
        assert_eq!(
            sql(&worker, "select millpond.ack('quick', receipt) from millpond.receive('quick')")
                .await
                .len(),
            1
        );
    }
    assert!(migrator.try_wait().unwrap().is_none());

    sql(&application, "select millpond.send('new', 'slower'); commit").await;
    assert!(migrator.wait().unwrap().success());
    assert_eq!(
        sql(&worker, "select body from millpond.receive('new', 9)").await,
        ["slow", "slower"]
    );
}

/// A migration locks `queues` before `messages`. Calls that locked them the other way round would
/// keep the next release's migration out.
#[tokio::test]
async fn the_calls_of_a_job_lock_queues_before_messages() {
    let database = Database::new();
    migrate(&database.url);
    let migrator = connect(&database.url).await;
    let worker = connect(&database.url).await;
    let pid = sql(&worker, "select pg_backend_pid()").await.remove(0);
    let locks = format!(
        "select relation::regclass || ' ' || granted from pg_locks where pid = {pid}
            and relation in ('millpond.queues'::regclass, 'millpond.messages'::regclass)"
    );
    sql(&worker, "select millpond.send_batch('q', array_fill(''::text, '{9}'))").await;
    let receipts = sql(&worker, "select receipt from millpond.receive('q', 5)").await;
    for call in [
        "send('q', ''::text)".to_owned(),
        "receive('q')".to_owned(),
        format!("ack('q', '{}')", receipts[0]),
        format!("ack_batch('q', array['{}', '{}'])", receipts[1], receipts[2]),
        format!("nack('q', '{}')", receipts[3]),
        format!("extend('q', '{}')", receipts[4]),
    ] {
        sql(&migrator, "begin; lock table millpond.queues").await;
        let look = async {
            let held = eventually("the call waits", async || {
                let held = sql(&migrator, &locks).await;
                held.iter().any(|lock| lock.ends_with("false")).then_some(held)
            });
            assert_eq!(held.await, ["millpond.queues false"], "{call}");
            sql(&migrator, "rollback").await;
        };
        let statement = format!("select millpond.{call}");
        tokio::join!(sql(&worker, &statement), look);
    }
}

#[tokio::test]
async fn transactions_that_always_overlap_do_not_keep_the_migration_out() {
    let database = version_1();
    let application = async |start: f32| {
        let client = connect(&database.url).await;
        let mut sent = 0;
        sql(&client, &format!("select pg_sleep({start})")).await;
        while sql(&client, "select max(version) from millpond.version").await == ["1"] {
            sql(&client, "select millpond.send('new', ''); select millpond.publish('events', ''), pg_sleep(0.2)").await;
            sent += 1;
        }
        sent
    };
    let migration = async {
        let client = connect(&database.url).await;
        let holders = "select count(*) from pg_locks where relation = 'millpond.inbox'::regclass
            and database = (select oid from pg_database where datname = current_database())";
        eventually("they overlap", async || (sql(&client, holders).await == ["3"]).then_some(()))
            .await;
        millpond::postgres::migrate(&database.url).await.unwrap()
    };
    let (a, b, c, _) =
        tokio::join!(application(0.0), application(0.07), application(0.14), migration);
    let broker = Broker::open(&database.url).await.unwrap();
    assert_eq!(broker.queue("new").await.unwrap().counts.ready, a + b + c);
}

/// Whichever table the migration locks first, one of these transactions has locked the other table
/// and waits for the first.
#[tokio::test]
async fn transactions_that_lock_in_both_orders_are_reported_and_none_of_them_fails() {
    let database = version_1();
    let operator = connect(&database.url).await;
    sql(&operator, "create table pause (); create table orders ()").await;
    let send = "millpond.send('new', '')";
    let publish = "millpond.publish('events', '')";
    let application = async |first: &str, seconds: f32, last: &str| {
        let without_a_break = format!(
            "do $$ begin while not exists (table pause) and now() < statement_timestamp() + '1 min' loop
                perform {first}; perform pg_sleep({seconds}); perform {last};
                insert into orders default values; commit;
            end loop; end $$"
        );
        sql(&connect(&database.url).await, &without_a_break).await;
    };
    let migration = async {
        let running = "select count(*) from pg_stat_activity
            where datname = current_database() and wait_event = 'PgSleep'";
        eventually("they overlap", async || (sql(&operator, running).await == ["4"]).then_some(()))
            .await;
        let (mut migrator, mut log) = start_migrating(&database);
        let advised = tokio::task::spawn_blocking(move || {
            (log.any(|line| line.contains("pause the applications")), log)
        });
        let (was_advised, _still_open) = advised.await.unwrap();
        sql(&operator, "insert into pause default values").await;
        assert!(was_advised && migrator.wait().unwrap().success());
    };
    tokio::join!(
        application(send, 0.07, publish),
        application(send, 0.11, publish),
        application(publish, 0.08, send),
        application(publish, 0.13, send),
        migration
    );
    let broker = Broker::open(&database.url).await.unwrap();
    let sent = broker.queue("new").await.unwrap().counts.ready;
    assert_eq!(sql(&operator, "select count(*) from orders").await, [sent.to_string()]);
}

/// The statements in this test are those that a server of version 1 sends.
#[tokio::test]
async fn a_server_of_version_1_is_drained_and_its_applications_go_on() {
    let database = version_1();
    let client = connect(&database.url).await;
    let receive = |lock_timeout| {
        format!(
            "select receipt from millpond._call_receive({lock_timeout}, 'new', true, 1, null, '{{1}}', '{{null}}')"
        )
    };
    let send = |lock_timeout| {
        format!(
            "select state from millpond._call_commit({lock_timeout}, '{{new}}', '{{1}}', '{{0}}', '{{job}}', '{{t}}'{})",
            ", null".repeat(16)
        )
    };
    let refused_later = [
        "delete from millpond.uncreated where false",
        &receive("1000"),
        "select millpond._call_configure(5000, millpond._call_settings('new'))",
        "select millpond._call_save_defaults((select to_jsonb(d)::text from millpond.defaults d where name = ''))",
        "select millpond._call_save_schedule(gen_random_uuid()::text, null, null, '{}', '{}')",
        "set search_path = millpond; select _export_queues(); reset search_path",
    ];
    sql(&client, &send("100")).await;
    let receipt = sql(&client, &receive("1000")).await.remove(0);
    for statement in refused_later {
        sql(&client, statement).await;
    }

    migrate(&database.url);
    for statement in refused_later {
        assert!(try_sql(&client, statement).await.is_err(), "{statement}");
    }
    assert_eq!(sql(&client, "select max(version) from millpond.version").await, ["2"]);
    sql(&client, &format!("select millpond.ack('new', '{receipt}')")).await;
    for lock_timeout in ["100", "null"] {
        assert_eq!(sql(&client, &send(lock_timeout)).await, ["ready"]);
        assert_eq!(sql(&client, &receive("null")).await.len(), 1);
    }
}

#[test]
fn a_running_server_works_for_as_long_as_the_schema_serves_it() {
    let database = Database::new();
    let server = serve(&database);
    let statuses = || {
        [
            ("GET /readyz", ""),
            ("POST /api/queues/q/send", r#"{"body":""}"#),
            ("POST /api/queues/q/receive", "{}"),
        ]
        .map(|(route, body)| server.http(route, &[JSON], body).status)
    };
    let later = "create view millpond.serves_3 as select 3 as version; insert into millpond.version values (3)";
    psql(&database.url, &[later]).unwrap();
    assert_eq!(statuses(), [200; 3]);
    assert!(migrate(&database.url).contains("up to date"));

    psql(&database.url, &["drop view millpond.serves_2"]).unwrap();
    assert_eq!(statuses(), [503; 3]);
    server.cli(&["export"]).fails(1, "upgrade millpond");
    assert!(server.log.lock().unwrap().iter().any(|line| line.contains("upgrade millpond")));
    assert_eq!(psql(&database.url, &["select count(*) from millpond.messages"]).unwrap(), "1");
    cli(&["migrate", "--postgres", &database.url]).fails(1, "has version 3");
}

#[tokio::test]
async fn what_a_later_release_has_added_is_kept() {
    let database = migrated().await;
    let client = connect(&database.url).await;
    let later = "alter table millpond.queues add colour text; alter table millpond.defaults add colour text;
        update millpond.defaults set colour = 'blue'; select millpond.send('jobs', 'job'), millpond.publish('news', 'event');
        commit; update millpond.queues set colour = 'red';
        update millpond.messages set extra = '{\"a\":1}'; update millpond.inbox set extra = '{\"b\":2}'";
    sql(&client, later).await;

    let options = Options::new().defaults(SettingsChange::new().max_attempts(3));
    let broker = options
        .queue_defaults("own", SettingsChange::new().max_attempts(4))
        .open(&database.url)
        .await
        .unwrap();
    let job = broker.receive(Q, Receive::new()).await.unwrap().remove(0);
    broker.nack(Q, [&job.receipt], Nack::new()).await.unwrap();
    broker.pause(Q).await.unwrap();
    for queue in [Q, "new", "own"] {
        broker.configure(queue, SettingsChange::new().concurrency(5)).await.unwrap();
    }
    assert_eq!(broker.topic("news").await.unwrap().end_offset, 1);

    let queues = sql(
        &client,
        "select name, colour, max_attempts, concurrency from millpond.queues order by name",
    )
    .await;
    assert_eq!(queues, ["jobs|red|20|5", "new|blue|3|5", "own|blue|4|5"]);
    let extras =
        sql(&client, "select m.extra, e.extra from millpond.messages m, millpond.events e").await;
    assert_eq!(extras, [r#"{"a": 1}|{"b": 2}"#]);
}

#[test]
fn unreadable_schedules_are_reported_and_stop_no_other() {
    let database = Database::new();
    let server = serve(&database);
    let set = |name| {
        server
            .cli(&["schedule", "set", name, Q, name, "--cron", "* * * * * *", "--max-runs", "1"])
            .ok()
    };
    // The unreadable schedules are more than one round of the runner takes, and all are due first.
    let plan = r#"{"cron":"* * * * *","timezone":"UTC","queue":"jobs","message":{"body":""},"overlap":"skip"}"#;
    let progress = r#"{"next_run":"2020-01-01T00:00:00Z","paused":false,"runs":0,"history":[],"last_error":null}"#;
    let insert = format!(
        "insert into millpond.schedules select 'later ' || n, n, 0, '{plan}', '{progress}' from generate_series(10, 59) n"
    );
    psql(&database.url, &[&insert]).unwrap();
    set("readable");
    assert!(server.cli(&["receive", Q, "--wait", "30s", "--ack"]).ok().ends_with("\treadable\n"));
    assert!(
        server
            .log
            .lock()
            .unwrap()
            .iter()
            .any(|line| line.contains("later") && line.contains("`overlap`"))
    );

    let listed = &server.api("GET /api/schedules", "")["schedules"];
    assert_eq!((listed.as_array().unwrap().len(), &listed[0]["queue"]), (51, &Q.into()));
    assert!(listed[0]["last_error"].as_str().unwrap().contains("`overlap`"));
    server.cli(&["schedule", "pause", "later 10"]).fails(1, "set the schedule again");
    assert_eq!(server.cli(&["export"]).ok().matches(r#""overlap":"skip""#).count(), 50);
    let untouched = format!(
        "select count(*) from millpond.schedules where plan = '{plan}' and progress = '{progress}'"
    );
    assert_eq!(psql(&database.url, &[&untouched]).unwrap(), "50");

    server.cli(&["schedule", "delete", "later 11"]).ok();
    set("later 10");
    assert!(server.cli(&["receive", Q, "--wait", "30s", "--ack"]).ok().ends_with("\tlater 10\n"));
}
