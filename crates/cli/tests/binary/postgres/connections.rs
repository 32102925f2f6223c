//! Tests of connecting, of losing the database, and of `millpond check`.

use std::process::{Command, Stdio};

use millpond::*;
use millpond_testing::Cluster;

use super::*;
use crate::harness::{JSON, Server, scratch};

#[tokio::test]
async fn a_server_refuses_while_the_database_is_away_and_recovers_by_itself() {
    let cluster = Cluster::start(&[]);
    let dir = scratch();
    let url = cluster.url_of("app:hunter2", "app");
    let mut command = millpond(dir.path());
    let command = command.args(["serve", "--http", "0"]).env("MILLPOND_POSTGRES", &url);
    let mut server =
        Server::spawn(command.env("MILLPOND_LOG_LEVEL", "trace").stderr(Stdio::piped()));
    let status = |route| server.http(route, &[JSON], r#"{"body":"hunter2"}"#).status;
    let mut said = server.banner.clone();

    for (leave, come_back) in [("stop", "start"), ("freeze", "thaw")] {
        assert_eq!([status("GET /readyz"), status("POST /api/queues/q/send")], [200; 2]);
        cluster.control(leave);
        let requests = [
            ("GET /readyz", ""),
            ("POST /api/queues/q/send", r#"{"body":""}"#),
            ("POST /api/queues/idle/receive", r#"{"wait":"1h"}"#),
        ];
        for request in requests.map(|(route, body)| server.begin(route, &[JSON], body)) {
            request.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
            let reply = crate::harness::Reply::read(request);
            assert_eq!(
                (reply.status, &reply.json()["error"]["code"]),
                (503, &"unavailable".into())
            );
            said += &reply.body;
        }
        assert_eq!(status("GET /healthz"), 200);
        cluster.control(come_back);
        eventually("it is ready again", async || (status("GET /readyz") == 200).then_some(()))
            .await;
    }
    assert_eq!(server.terminate(), 0);
    said += &server.log.lock().unwrap().iter().collect::<String>();

    let config = dir.path().join("bad.toml");
    std::fs::write(&config, format!("postgres = \"{url}\n")).unwrap();
    let mistakes = [
        format!("{url}?sslmode=on"),
        format!("{url}?x=1"),
        url.replace("2@", "2@hunter2@"),
        url.clone() + "-missing",
    ];
    for mistake in &mistakes {
        for arguments in [
            &["check", mistake][..],
            &["--url", mistake, "queue", "list"],
            &["serve", "--http", "0", "--data", mistake],
        ] {
            let output = cli(arguments);
            assert_ne!(output.status, 0);
            said += &(output.out + &output.err);
        }
    }
    let mistakes = [
        format!("host=127.0.0.1 port={} user=nobody password=hunter2", cluster.port),
        "host=db password=a hunter2 user=app".into(),
        "host=db password='hunter2".into(),
        "postgres:/app:hunter2@db".into(),
        "postgres://db?password=a@hunter2".into(),
        "postgres://app:hunter2/app".into(),
        "postgres://app:pa@ss?hunter2@db/a?sslmode=disable".into(),
        "postgres://app:12/pa?hunter2=x@db/a".into(),
    ];
    for mistake in &mistakes {
        said += &(cli(&["check", mistake]).err + &cli(&["--url", mistake, "queue", "list"]).err);
    }
    said += &cli(&["serve", "--config", config.to_str().unwrap()]).err;
    assert!(
        said.contains("line 1") && !said.contains("hunter2") && !said.contains("104, 117, 110"),
        "{said}"
    );
}

#[tokio::test]
async fn each_sslmode_checks_what_it_should() {
    let cluster = Cluster::start(&[]);
    let dir = cluster.dir();
    let make = "set -e
        new='openssl req -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -x509 -days 2'
        for ca in ca other; do $new -subj /CN=$ca -keyout $ca.key -out $ca.crt; done
        signed='-CA ca.crt -CAkey ca.key -addext basicConstraints=CA:FALSE'
        $new $signed -subj /CN=db -addext subjectAltName=DNS:localhost -keyout data/server.key -out data/server.crt
        $new $signed -subj /CN=app -keyout app.key -out app.crt
        cp ca.crt data/ca.crt && chmod 600 data/server.key && chown --reference=data data/server.key";
    let open = async |host: &str, options: &str| {
        let options = options.replace("DIR", dir.to_str().unwrap());
        Broker::open(format!("postgres://app@{host}:{}/app?{options}", cluster.port))
            .await
            .map(drop)
    };
    assert!(open("localhost", "sslmode=prefer").await.is_ok());
    assert!(open("localhost", "sslmode=require").await.is_err());

    run(Command::new("bash").current_dir(dir).args(["-c", make]), b"").ok();
    let admit = async |method: &str| {
        let rules = format!(
            "host all postgres 127.0.0.1/32 trust\nhostssl all app 127.0.0.1/32 {method}\n"
        );
        std::fs::write(dir.join("data/pg_hba.conf"), rules).unwrap();
        cluster.admin(&["alter system set ssl = on", "alter system set ssl_ca_file = 'ca.crt'"]);
        cluster.control("stop");
        cluster.control("start");
    };
    admit("trust").await;
    let cases = [
        ("localhost", "sslmode=disable", false),
        ("localhost", "", true),
        ("127.0.0.1", "sslmode=require", true),
        ("127.0.0.1", "sslmode=require&sslrootcert=DIR/other.crt", false),
        ("127.0.0.1", "sslmode=verify-ca&sslrootcert=DIR/ca.crt", true),
        ("127.0.0.1", "sslmode=verify-ca&sslrootcert=DIR/other.crt", false),
        ("127.0.0.1", "sslmode=verify-full&sslrootcert=DIR/ca.crt", false),
        ("localhost", "sslmode=verify-full&sslrootcert=DIR/ca.crt", true),
        ("localhost", "sslmode=verify-full", false),
    ];
    for (host, options, connects) in cases {
        let opened = open(host, options).await;
        assert_eq!(opened.is_ok(), connects, "{host} {options}: {opened:?}");
    }
    admit("cert").await;
    assert!(open("localhost", "sslmode=require").await.is_err());
    open("localhost", "sslcert=DIR/app.crt&sslkey=DIR/app.key").await.unwrap();
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn brokers_work_through_pgbouncer_in_transaction_mode() {
    let cluster = Cluster::start(&[]);
    let pooler = cluster.start_pooler();
    let (one, two) = tokio::join!(Broker::open(pooler.url()), Broker::open(pooler.url()));
    let one = one.unwrap();
    let two = two.unwrap();
    one.configure(Q, SettingsChange::new().concurrency(2)).await.unwrap();
    let mut workers = tokio::task::JoinSet::new();
    for _ in 0..20 {
        let broker = one.clone();
        workers.spawn(async move {
            let job = broker.receive(Q, Receive::new().wait(TEST_TIMEOUT)).await.unwrap().remove(0);
            assert_eq!(broker.ack(Q, [&job.receipt]).await.unwrap(), [Outcome::Ok]);
            job.body[0]
        });
    }
    two.send_batch(Q, (0..20).map(|n| NewMessage::new([n]).key("k"))).await.unwrap();
    assert_eq!(workers.join_all().await.into_iter().map(u32::from).sum::<u32>(), 190);

    let report = cli(&["check", &pooler.url()]);
    assert!(report.status == 1 && report.out.contains("notifications: DANGER"), "{}", report.out);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn check_names_each_danger_and_an_unreplicated_commit_is_not_confirmed() {
    let primary = Cluster::start(&[]);
    let url = primary.url();
    let broker = Broker::open(primary.url()).await.unwrap();
    assert!(!cli(&["check", &url]).ok().contains("DANGER"));

    let standby = primary.start_standby();
    let holder = connect(&url).await;
    sql(&holder, "set application_name = report; begin isolation level repeatable read; select 1")
        .await;
    primary.admin(&[
        "alter system set fsync = off",
        "alter role app set synchronous_commit = off",
        "select pg_reload_conf()",
        "do $$ begin for n in 1..11000 loop perform pg_current_xact_id(); commit; end loop; end $$",
    ]);
    let report = cli(&["check", &url]);
    for danger in
        ["`fsync` is off", "`synchronous_commit` is off", "standby 'standby'", "(report) holds"]
    {
        assert!(report.status == 1 && report.out.contains(danger), "{danger}: {}", report.out);
    }
    primary.admin(&["alter role app reset all", "grant pg_monitor to app"]);
    assert!(cli(&["check", &url]).out.contains("standby 'standby' is asynchronous"));
    make_synchronous(&primary).await;
    assert!(cli(&["check", &url]).out.contains("replication: ok"));

    // PostgreSQL reports success for a commit whose wait for its standby is canceled.
    broker.close().await.unwrap();
    let broker = Broker::open(&url).await.unwrap();
    standby.control("stop");
    let sending = tokio::spawn(async move { broker.send(Q, "job").await });
    let cancel = "select pg_cancel_backend(pid) from pg_stat_activity where wait_event = 'SyncRep'";
    eventually("it waits", async || (primary.admin(&[cancel]) == "t").then_some(())).await;
    let unknown = sending.await.unwrap().unwrap_err();
    assert!(unknown.is_retryable() && unknown.to_string().contains("standby"), "{unknown}");
}

#[tokio::test]
async fn a_large_send_or_publish_outlasts_a_wait_that_fails_a_small_one() {
    let database = migrated().await;
    let broker = Broker::open(&database.url).await.unwrap();
    broker.send(Q, "first").await.unwrap();
    let client = connect(&database.url).await;
    let hold_up_writes = "create table gate (is_open boolean);
        create function wait_for_gate() returns trigger language plpgsql as $$ begin
            while not exists (table public.gate) loop perform pg_sleep(0.1); end loop;
            return null;
        end $$;
        create trigger slow before insert on millpond.messages execute function wait_for_gate();
        create trigger slow before insert on millpond.events execute function wait_for_gate()";
    sql(&client, hold_up_writes).await;

    let large = || vec![vec![0; 1 << 20]; 5];
    let small_then_open = async {
        let held_up = "select count(*) from pg_stat_activity
            where datname = current_database() and wait_event = 'PgSleep'";
        let until_held_up = async |count| {
            let is_reached = async || (sql(&client, held_up).await == [count]).then_some(());
            eventually("the calls reach the database", is_reached).await
        };
        until_held_up("2").await;
        // The small send reaches the database too, so it did not queue behind the large one.
        let (small, ()) = tokio::join!(broker.send(Q, "small"), until_held_up("3"));
        let error = small.unwrap_err();
        assert!(error.to_string().contains("it took over 10 s"), "{error}");
        sql(&client, "insert into gate values (true)").await;
    };
    let (sent, published, ()) = tokio::join!(
        broker.send_batch(Q, large()),
        broker.publish_batch("news", large()),
        small_then_open
    );
    assert_eq!((sent.unwrap().len(), published.unwrap()), (5, 0..5));
}
