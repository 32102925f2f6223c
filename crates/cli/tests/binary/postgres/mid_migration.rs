//! Statements that begin under version 1 of the schema, and end after its migration.

use std::process::Stdio;

use futures_util::future::join_all;
use millpond_testing::free_port;

use super::upgrading::version_1;
use super::*;
use crate::harness::Server;

const SUPERSEDED: &str = "select from pg_proc where obj_description(oid, 'pg_proc') = 'superseded'";

/// Each statement, and the states of its queue's jobs afterwards. `$q` is the queue, which starts
/// with two jobs: the first is leased under the receipt `$r`, and the second is ready.
const STATEMENTS: [(&str, &str); 23] = [
    ("send($q, 'job')", "leased ready ready"),
    ("send($q, 'job', id => 'id', key => 'key', delay => '1h')", "leased ready scheduled"),
    ("send($q || ' too', 'job')", "leased ready"),
    ("send_batch($q, array['a', 'b'])", "leased ready ready ready"),
    ("send_batch($q, array['a'::bytea], ids => '{a}')", "leased ready ready"),
    ("receive($q)", "leased leased"),
    ("receive($q || ' too', 5, '1h', 'worker')", "leased ready"),
    ("ack($q, $r)", "ready"),
    ("ack_batch($q, array[$r])", "ready"),
    ("nack($q, $r, 'broken', '1h')", "ready scheduled"),
    ("nack($q, $r, dead => true)", "dead ready"),
    ("release($q, $r)", "ready ready"),
    ("extend($q, $r, '1h')", "leased ready"),
    ("ack($q, receipt) from receive($q)", "leased"),
    ("nack($q, receipt, delay => '1h') from receive($q)", "leased scheduled"),
    ("release($q, receipt) from receive($q)", "leased ready"),
    ("extend($q, receipt) from receive($q)", "leased leased"),
    ("cancel($q, 'unknown')", "leased ready"),
    ("publish($q, 'event')", "leased ready"),
    // These are what a server and a Rust application of version 1 call.
    ("_call_receive(null, $q, true, 1, null, '{1}', '{null}')", "leased leased"),
    ("_call_settle(60000, $q, array[$r], false, 'ack', null, null, null)", "ready"),
    ("_call_settle(60000, $q, array[$r], false, 'nack', null, 'broken', true)", "dead ready"),
    ("_call_publish(60000, $q, '{event}', '{null}', '{null}')", "leased ready"),
];

/// Sends two jobs to the queue and leases one. Returns `statement` with `$q` and `$r` filled in.
async fn prepare(operator: &Client, statement: &str, queue: &str) -> String {
    let fill = "select send_batch($q, array['a', 'b']); select receipt from receive($q, 1, '1h')";
    let queue = format!("'{queue}'");
    let receipt = sql(operator, &fill.replace("$q", &queue)).await.pop().unwrap();
    sql(operator, "select maintain()").await;
    format!("select {statement}").replace("$q", &queue).replace("$r", &format!("'{receipt}'"))
}

async fn wait_for_blocked(operator: &Client, statements: usize) {
    let blocked = "select from pg_stat_activity where datname = current_database() and wait_event_type = 'Lock'";
    let all_are = async || (sql(operator, blocked).await.len() == statements).then_some(());
    eventually("all statements wait", all_are).await;
}

fn script_from(version: &str) -> String {
    cli(&["migrate", "--print", "--from", version]).ok()
}

#[tokio::test]
async fn a_statement_that_waits_for_the_migration_does_its_work() {
    // A session that has run a statement before has compiled its functions, and so waits at a later
    // point.
    for has_run_before in [false, true] {
        let database = version_1();
        let operator = connect_in_schema(&database).await;
        let mut calls = Vec::new();
        for (number, (statement, _)) in STATEMENTS.iter().enumerate() {
            let client = connect_in_schema(&database).await;
            if has_run_before {
                sql(&client, &prepare(&operator, statement, &format!("before {number}")).await)
                    .await;
            }
            calls.push((client, prepare(&operator, statement, &format!("during {number}")).await));
        }

        let migrator = connect(&database.url).await;
        let script = script_from("1");
        let (changes, rest) = script.split_at(script.find("\ncommit;\n").unwrap());
        sql(&migrator, changes).await;
        let migration = async {
            wait_for_blocked(&operator, calls.len()).await;
            sql(&migrator, rest).await;
        };
        let all = join_all(calls.iter().map(|(client, statement)| try_sql(client, statement)));
        let (results, ()) = tokio::join!(all, migration);

        let failures: Vec<_> =
            STATEMENTS.iter().zip(results).filter(|(_, result)| result.is_err()).collect();
        assert!(failures.is_empty(), "has run before: {has_run_before}, {failures:#?}");
        for (number, (statement, expected)) in STATEMENTS.iter().enumerate() {
            let states = format!(
                "select state::text from messages where queue_id = _id_of('during {number}') order by 1"
            );
            assert_eq!(sql(&operator, &states).await.join(" "), *expected, "{statement}");
        }
    }
}

#[tokio::test]
async fn earlier_functions_stay_for_as_long_as_something_needs_them() {
    let database = version_1();
    let operator = connect_in_schema(&database).await;
    let worker = connect_in_schema(&database).await;
    let migrate = || {
        let output = cli(&["migrate", "--postgres", &database.url]);
        let log = output.err.clone();
        output.ok();
        log
    };
    let own = "create function public.give_back(text, text) returns void begin atomic select release($1, $2); end";
    sql(&operator, own).await;
    let bound = prepare(&operator, "public.give_back($q, $r)", "bound").await;
    let nack = "nack($q, $r)";
    sql(&worker, &prepare(&operator, nack, "before").await).await;
    let nack = prepare(&operator, nack, "after").await;

    // This transaction is idle, and has not used the queue.
    let process = sql(&worker, "begin; select pg_backend_pid()").await.remove(0);
    let log = migrate();
    assert!(log.contains("stay for an open transaction") && log.contains(&process), "{log}");
    sql(&worker, &format!("{nack}; commit")).await;

    let log = migrate();
    assert!(log.contains("give_back"), "{log}");
    assert_eq!(sql(&operator, SUPERSEDED).await.len(), 1);
    sql(&operator, &format!("{bound}; drop function public.give_back")).await;
    sql(&operator, &script_from("2")).await;
    assert_eq!(sql(&operator, SUPERSEDED).await.len(), 0);
}

#[tokio::test]
async fn a_server_is_ready_while_earlier_functions_wait_for_an_open_transaction() {
    let database = version_1();
    let operator = connect(&database.url).await;
    let idle = connect(&database.url).await;
    sql(&idle, "begin; select 1").await;
    // The banner comes only after the wait, so the port has to be known beforehand.
    let port = free_port();
    let mut command = millpond(&std::env::temp_dir());
    command.args(["serve", "--http", &port.to_string(), "--postgres", &database.url]);
    let child = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
    let server =
        Server { child, port, banner: String::new(), log: std::sync::mpsc::channel().1.into() };
    let waiting = "select from pg_stat_activity where datname = current_database() and wait_event = 'PgSleep'";
    eventually("the wait", async || sql(&operator, waiting).await.pop().map(drop)).await;
    assert_eq!(server.http("GET /readyz", &[], "").status, 200);
    assert!(!sql(&operator, SUPERSEDED).await.is_empty());

    sql(&idle, "commit").await;
    eventually("the drop", async || sql(&operator, SUPERSEDED).await.is_empty().then_some(()))
        .await;
}
