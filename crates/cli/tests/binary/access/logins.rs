//! Passwords, tokens, `millpond user`, and reloads.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::time::{Duration, Instant};

use super::*;

const PASSWORD: &str = r"c:\orréct horse";

/// Returns the server's count of failed logins.
fn failures(server: &Server, token: &str) -> u32 {
    let metrics = server.http("GET /metrics", &[&bearer(token)], "").body;
    let line = metrics.lines().find(|line| line.starts_with("millpond_failed_logins"));
    line.unwrap().rsplit(' ').next().unwrap().parse().unwrap()
}

/// Starts a login as ada, as a proxy would forward it from the address 192.0.2.`client`.
fn forwarded_login(server: &Server, client: u32, password: &str) -> std::net::TcpStream {
    let from = format!("X-Forwarded-For: 192.0.2.{client}");
    server.begin("GET /api/queues", &[&from, &basic("ada", password)], "")
}

#[test]
fn a_password_or_a_token_logs_in_everywhere_and_reaches_no_file_or_log() {
    let dir = scratch();
    user(&dir, "add ada --role ADMIN", &format!("\u{feff}{PASSWORD}\r\n"));
    let token = user(&dir, "token ada", "");
    let mut server = serve(&dir, &["--log-format", "json"], &[]);
    for header in
        [basic("ada", PASSWORD), bearer(&token), basic("ada", &token), format!("api-key: {token}")]
    {
        assert_eq!(list_status(&server, &header), 200, "{header}");
    }
    Client::stomp_with(&server, &format!("accept-version:1.2\nlogin:ada\npasscode:{PASSWORD}"))
        .send("destination:/queue/q", "private body");
    let mut ttmp_client = Client::open(&server);
    ttmp_client.error("LOGIN /\nlogin: ada\npasscode: almost-the-password", "wrong");
    ttmp_client.error("SUBSCRIBE /queue/q", "log in first");
    ttmp_client.ok(&format!("LOGIN /\nlogin: ada\npasscode: {PASSWORD}"));
    let with_password = server.url().replace("://", "://ada:c%3A%5Corr%C3%A9ct%20horse@");
    assert!(server.cli(&["receive", "q", "--url", &with_password]).ok().contains("private body"));
    run(
        millpond(dir.path())
            .args(["queue", "list", "--url", &server.url()])
            .env("MILLPOND_TOKEN", &token),
        b"",
    )
    .ok();
    server.cli(&["queue", "list"]).fails(1, "needs a login");

    std::thread::scope(|scope| {
        let wrong = [
            basic(PASSWORD, "ada"),
            basic("bob", &token),
            bearer(PASSWORD),
            "Authorization: Basic !".into(),
        ];
        for header in wrong {
            let server = &server;
            scope.spawn(move || assert_eq!(list_status(server, &header), 401, "{header}"));
        }
        let mut client = Client::open(&server);
        client.write("LOGIN /\nlogin: x\npasscode: 1\0".repeat(4));
        let errors: Vec<_> = std::iter::from_fn(|| client.next()).collect();
        assert!(errors.len() == 3 && errors[2].first_line.contains("last try"), "{errors:?}");
    });
    assert_eq!(server.terminate(), 0);
    let log: Vec<_> = server.log.lock().unwrap().iter().collect();
    let events: Vec<serde_json::Value> =
        log.iter().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(
        events
            .iter()
            .any(|event| event["message"] == "a login has failed" && event["user"] == "ada"),
        "{log:?}"
    );
    let written = log.concat() + &fs::read_to_string(dir.path().join(FILE)).unwrap();
    for secret in ["horse", &token, "almost", "private body"] {
        assert!(!written.contains(secret), "{secret} is in {written}");
    }
    assert_eq!(fs::metadata(dir.path().join(FILE)).unwrap().permissions().mode() & 0o777, 0o600);
}

#[test]
fn guesses_take_turns_while_those_who_have_logged_in_go_on() {
    let dir = scratch();
    user(&dir, "add ada --role admin", PASSWORD);
    let server = serve(&dir, &[], &[]);
    let forwarded = ["X-Forwarded-For: 192.0.2.1", &basic("ada", PASSWORD)];
    let log_in = || server.http("GET /api/queues", &forwarded, "").status;
    assert_eq!(log_in(), 200);
    let began = Instant::now();
    // The guesser claims its victim's address, and the proxy adds the true one. Changing address
    // must not get the guesser more tries.
    let guess = |number: u32| {
        let from = format!("X-Forwarded-For: 192.0.2.1, 198.51.100.{number}");
        server.begin("GET /api/queues", &[&from, &basic("ada", &number.to_string())], "")
    };
    let guesses: Vec<_> = (0..200).map(guess).collect();
    for _ in 0..100 {
        assert_eq!(log_in(), 200);
    }
    let statuses: Vec<_> = guesses.into_iter().map(|guess| Reply::read(guess).status).collect();
    let judged = statuses.iter().filter(|status| **status == 401).count() as u32;
    assert!(statuses.iter().all(|status| [401, 429].contains(status)) && judged > 1);
    assert!(began.elapsed() >= Duration::from_millis(500) * (judged - 1), "{judged} were judged");
}

/// If the right password were answered at once from an address or a connection that had given it
/// before, a guesser behind the same proxy could try any number of passwords without waiting.
#[test]
fn a_right_guess_from_its_victims_address_waits_behind_the_wrong_ones() {
    let dir = scratch();
    user(&dir, "add ada --role admin", PASSWORD);
    let token = user(&dir, "token ada", "");
    let server = serve(&dir, &[], &[]);
    let right = basic("ada", PASSWORD);
    let mut proxy_connection =
        server.begin("GET /api/queues", &[&right, "Connection: keep-alive"], "");
    let mut first_reply = Vec::new();
    while !first_reply.ends_with(b"}") {
        let mut byte = [0];
        proxy_connection.read_exact(&mut byte).unwrap();
        first_reply.extend(byte);
    }
    let again = format!(
        "GET /api/queues HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n{right}\r\n\r\n"
    );

    let began = Instant::now();
    let guess =
        |number: u32| server.begin("GET /api/queues", &[&basic("ada", &number.to_string())], "");
    let wrong: Vec<_> = (0..3).map(guess).collect();
    eventually("the guesses have come", || failures(&server, &token) == 3);
    proxy_connection.write_all(again.as_bytes()).unwrap();
    assert_eq!(Reply::read(proxy_connection).status, 200);
    assert!(began.elapsed() >= Duration::from_millis(1500), "{:?}", began.elapsed());
    assert!(wrong.into_iter().all(|guess| Reply::read(guess).status == 401));

    // A program that repeats a stale password is not guessing. If each repeat waited for a turn of
    // its own, most would be refused with 429.
    let stale: Vec<_> = (0..50).map(|_| guess(0)).collect();
    assert_eq!(list_status(&server, &right), 200);
    assert!(stale.into_iter().all(|guess| Reply::read(guess).status == 401));
}

#[test]
fn one_guesser_behind_a_proxy_does_not_lock_out_new_clients() {
    let dir = scratch();
    user(&dir, "add ada --role admin", PASSWORD);
    let token = user(&dir, "token ada", "");
    let server = serve(&dir, &[], &[]);
    assert_eq!(list_status(&server, &basic("ada", PASSWORD)), 200);
    let guesses: Vec<_> = (0..30).map(|at| forwarded_login(&server, 1, &at.to_string())).collect();
    eventually("the guesses have come", || failures(&server, &token) == 30);
    // Eight clients have one connection each, and a ninth has many.
    let clients = (2..10).chain([10; 30]);
    let logins: Vec<_> = clients.map(|client| forwarded_login(&server, client, PASSWORD)).collect();
    let statuses: Vec<_> = logins.into_iter().map(|login| Reply::read(login).status).collect();
    assert_eq!(statuses, [200; 38]);
    // A guess is answered within five seconds, so one that is unanswered has been overtaken.
    let is_waiting = |guess: &std::net::TcpStream| {
        guess.set_nonblocking(true).unwrap();
        guess.peek(&mut [0]).is_err()
    };
    assert!(guesses.iter().any(is_waiting));
}

#[test]
fn a_stale_password_that_many_give_at_once_takes_one_turn() {
    let dir = scratch();
    user(&dir, "add ada --role admin", PASSWORD);
    let token = user(&dir, "token ada", "");
    let server = serve(&dir, &[], &[]);
    assert_eq!(list_status(&server, &basic("ada", PASSWORD)), 200);
    // A wrong password delays the next turn, so that all the stale logins arrive before the first
    // is checked.
    let _typo = forwarded_login(&server, 1, "typo");
    eventually("the typo has come", || failures(&server, &token) == 1);
    let clients = (1..17).chain([1; 16]);
    let stale: Vec<_> = clients.map(|client| forwarded_login(&server, client, "stale")).collect();
    eventually("the stale ones have come", || failures(&server, &token) == 33);
    assert_eq!(Reply::read(forwarded_login(&server, 1, PASSWORD)).status, 200);
    assert!(stale.into_iter().all(|login| Reply::read(login).status == 401));
}

#[test]
fn a_reload_closes_a_removed_users_connections_and_a_bad_one_changes_nothing() {
    let dir = scratch();
    fs::write(dir.path().join(FILE), "").unwrap();
    let server = serve(&dir, &[], &[]);
    let trusted = Client::stomp(&server);
    let [ada, bob] =
        ["ada", "bob"].map(|name| user(&dir, &format!("add {name} --role admin --token"), ""));
    assert!(server.reload().contains("users=2"));
    trusted.refused("changed or removed");
    assert_eq!(list_status(&server, JSON), 401);

    let connect =
        |token| Client::stomp_with(&server, &format!("accept-version:1.2\npasscode:{token}"));
    let mut staying = connect(&ada);
    let mut leaving = connect(&bob);
    staying.send("destination:/queue/q", "job");
    leaving.call("SUBSCRIBE\ndestination:/queue/q\nid:0\nack:client");
    leaving.message();
    let mut waiting =
        server.begin("POST /api/queues/empty/receive", &[JSON, &bearer(&bob)], r#"{"wait":600}"#);
    eventually("the receive waits", || {
        server.http("GET /api/queues/empty", &[&bearer(&ada)], "").status == 200
    });
    user(&dir, "delete bob", "");
    server.reload();
    assert_eq!(&leaving.refused("changed or removed")["code"], "unauthorized");
    assert_eq!(waiting.read(&mut [0]).unwrap(), 0);
    assert_eq!(list_status(&server, &bearer(&bob)), 401);
    staying.call("SUBSCRIBE\ndestination:/queue/q\nid:0");
    assert_eq!(staying.message().get("x-delivery-count"), None, "it has cost no attempt");

    fs::write(dir.path().join(FILE), "[users.ada]\npassword_hash = my-secret").unwrap();
    let refusal = server.reload();
    assert!(
        refusal.contains("old settings stay")
            && refusal.contains("line 2")
            && !refusal.contains("my-secret"),
        "{refusal}"
    );
    staying.send("destination:/queue/other", "still here");
    // The file is empty, as it can be while an editor saves it.
    fs::write(dir.path().join(FILE), "").unwrap();
    server.reload();
    assert_eq!([list_status(&server, JSON), list_status(&server, &bearer(&ada))], [401, 401]);
}

#[test]
fn the_user_command_keeps_the_rest_of_the_file_and_names_what_is_wrong() {
    let dir = scratch();
    fs::write(
        dir.path().join(FILE),
        "\u{feff}# ours\r\nhttp = 0 # any\r\n\r\n[defaults]\r\nlease = 5\r\n",
    )
    .unwrap();
    let old = user(&dir, "add a.b\"c --role viewer --queues x* --queues y --token", "");
    let second = user(&dir, "token a.b\"c", "");
    let new = user(&dir, "add d --role viewer --token", "");
    assert_eq!(user(&dir, "list", ""), "a.b\"c\tviewer\tx*, y\tno\t2\t0\nd\tviewer\t*\tno\t1\t0");
    let newer = user(&dir, "token d --replace", "");
    assert!(
        fs::read_to_string(dir.path().join(FILE))
            .unwrap()
            .starts_with("# ours\nhttp = 0 # any\n\n[defaults]\nlease = 5\n")
    );
    let server = serve(&dir, &[], &[]);
    assert_eq!(
        [old, second, new, newer].map(|token| list_status(&server, &bearer(&token))),
        [200, 200, 401, 200]
    );

    let command = |words: &str, input: &[u8]| {
        run(millpond(dir.path()).args(words.split(' ')).env("MILLPOND_CONFIG", FILE), input)
    };
    command("user add d --role admin", b"x").fails(1, "already");
    command("user add e:f --role admin", b"x").fails(2, "colon");
    command("user add e --role boss", b"x").fails(2, "not a role");
    command("user add e --role admin", b"\n").fails(2, "give a password");
    command("user delete e", b"").fails(1, "no user");
    for (text, naming) in [
        ("[users.e]\nrole = 'admin'\npassword = 'hunter2'", "password_hash"),
        ("[users.e]\nrole = 'admin'\npassword_hash = 'hunter2'", "no Argon2 hash"),
        ("[users.e]\nrole = 'admin'\ntoken_hashes = ['hunter2']", "no hash"),
        ("[users.e]\nrole = 'admin'", "no password and no token"),
        ("[users.e]\ntoken_hashes = []", "no `role`"),
        ("anonymous = true", "names of queues"),
        ("tls_cert = 'cert.pem'", "tls_key"),
    ] {
        fs::write(dir.path().join(FILE), text).unwrap();
        let refusal = command("serve --http 0", b"");
        assert!(!refusal.err.contains("hunter2"), "{}", refusal.err);
        refusal.fails(2, naming);
    }
}
