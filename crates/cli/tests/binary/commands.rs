//! The client commands, such as `send`, `receive` and `queue`, as a shell runs them.

use serde_json::Value;

use crate::harness::*;

fn bodies(server: &Server, queue: &str) -> Vec<String> {
    let listed = server.api(&format!("GET /api/queues/{queue}/messages?limit=10000"), "");
    let messages = listed["messages"].as_array().unwrap();
    messages.iter().map(|message| message["body"].as_str().unwrap().into()).collect()
}

#[test]
fn a_job_goes_through_its_whole_life_from_a_shell() {
    let dir = scratch();
    let server = Server::start(&dir);
    let cli = |line: &str| server.cli(&line.split(' ').collect::<Vec<_>>());
    let receipt = || cli("receive q").ok().split('\t').nth(1).unwrap().to_owned();

    let shown =
        cli("queue set q --max-attempts -1 --backoff-min 0 --backoff-max 0 --label a=b").ok();
    assert!(shown.contains("max_attempts\t-1\n") && shown.contains("labels.a\tb\n"), "{shown}");
    assert_eq!(cli("send q hello --id one --priority 3").ok(), "one\n");
    assert!(cli("send q again --id one").err.contains("duplicate"));
    let later = cli("send q later --delay 1h").ok();
    assert_eq!(cli("queue list").ok(), "q\t1\t1\t0\t0\tno\n");

    let stale = receipt();
    assert_eq!(cli(&format!("nack q {stale} --error boom --dead")).ok(), "ok\n");
    cli(&format!("ack q {stale}")).fails(1, "changed nothing");
    assert_eq!(cli("queue errors q").ok(), "1\tboom\n");
    assert_eq!(cli("queue peek q --state dead").ok(), "one\tdead\t1\t\tboom\thello\n");
    assert_eq!(cli("queue redrive q --error boom").ok(), "redrove 1 message\n");
    cli("queue pause q").ok();
    assert_eq!(cli("receive q").ok(), "");
    cli("queue resume q").ok();
    assert_eq!(cli(&format!("ack q {} --json", receipt())).ok(), "{\"results\":[\"ok\"]}\n");
    assert_eq!(cli(&format!("cancel q {}", later.trim())).ok(), "canceled 1 message\n");

    server.cli_with(&["send", "q"], b"from\nstdin").ok();
    let got: Value = serde_json::from_str(&cli("receive q --ack --json --max 5").ok()).unwrap();
    assert_eq!(got["messages"][0]["body"], "from\nstdin");
    // The queue has kept its two done jobs and the canceled one.
    assert_eq!(cli("queue purge q --all").ok(), "purged 3 messages\n");
    cli("queue delete q").ok();
    cli("queue show q").fails(1, "no queue");
}

#[test]
fn wrong_usage_exits_with_2_and_a_missing_server_with_1() {
    let dir = scratch();
    let mut server = Server::start(&dir);
    server.cli(&["send", "q", "x", "--delay", "soon"]).fails(2, "not a duration");
    server.cli(&["queue", "set", "q", "--lease", "soon"]).fails(2, "not a duration");
    server.cli(&["queue", "purge", "q"]).fails(2, "--all");
    server.cli(&["queue", "list", "--url", "localhost:1337"]).fails(2, "http://localhost:1337");
    server.terminate();
    server.cli(&["queue", "list"]).fails(1, "is the server running?");
}

#[test]
fn a_directory_works_without_a_server() {
    let dir = scratch();
    let cli = |arguments: &[&str]| {
        run(millpond(dir.path()).args(["--url", "millpond-data"]).args(arguments), b"")
    };
    cli(&["queue", "list"]).fails(1, "not a millpond data directory");
    cli(&["send", "q", "offline"]).ok();
    cli(&["queue", "pause", "slip"]).fails(1, "no queue");
    let server = Server::start(&dir);
    assert_eq!(bodies(&server, "q"), ["offline"]);
    cli(&["queue", "list"]).fails(1, "in use");
}

#[test]
fn lines_read_the_same_however_the_file_was_saved() {
    let dir = scratch();
    let server = Server::start(&dir);
    let files = [
        "a\n é \nc\n",
        "\u{feff}a\r\n\r\n é \r\nc",
        "a\r é \rc\r",
        "\n\na\n \t\n é \n\u{feff}c\n\n",
    ];
    for (index, file) in files.into_iter().enumerate() {
        let queue = index.to_string();
        let sent = server.cli_with(&["send", &queue, "--lines", "-"], file.as_bytes());
        assert_eq!(sent.ok(), "sent 3 messages\n");
        assert_eq!(bodies(&server, &queue), ["a", " é ", "c"]);
    }
    let many = "x\r\n".repeat(400_000);
    assert_eq!(
        server.cli_with(&["send", "many", "--lines", "-"], many.as_bytes()).ok(),
        "sent 400000 messages\n"
    );
}

#[test]
fn a_bad_line_is_named_and_only_those_before_it_are_sent() {
    let dir = scratch();
    let server = Server::start_with(&dir, &[], &[("MILLPOND_MAX_MESSAGE_SIZE", "10")]);
    let files: [(&[u8], &str); 2] = [
        (b"a\r\n\r\nb\r\ncaf\xe9\r\nd\r\n", "not UTF-8"),
        (b"a\n\nb\nfar too long\nd\n", "limit is 10"),
    ];
    for (index, (file, naming)) in files.into_iter().enumerate() {
        let refused = server.cli_with(&["send", &index.to_string(), "--lines", "-"], file);
        assert!(
            refused.err.contains("line 4") && refused.err.contains("sent 2 messages"),
            "{}",
            refused.err
        );
        refused.fails(1, naming);
        assert_eq!(bodies(&server, &index.to_string()), ["a", "b"]);
    }
    // UTF-16, as PowerShell writes it, is known by its byte order mark.
    let send = ["send", "wide", "--lines", "-"];
    server.cli_with(&send, b"\xff\xfea\0\r\0\n\0\xe9\0").ok();
    assert_eq!(bodies(&server, "wide"), ["a", "é"]);
    server.cli_with(&send, b"a\0\n\0").fails(1, "NUL byte");
    server.cli_with(&send, b"\xff\xfea\0\0\xd8").fails(1, "save the file as UTF-8");
}

#[test]
fn control_characters_in_a_body_never_reach_the_terminal() {
    let dir = scratch();
    let server = Server::start(&dir);
    server.cli(&["send", "q", "\x1b[2J\u{9b}\tforged\nrow"]).ok();
    let plain = server.cli(&["queue", "peek", "q"]).ok();
    assert!(plain.ends_with("\\u{1b}[2J\\u{9b}\\tforged\\nrow\n"), "{plain}");
    let json = server.cli(&["queue", "peek", "q", "--json"]).ok();
    assert!(json.contains(r"\u001b[2J\u009b\tforged\nrow"), "{json}");
}

#[test]
fn a_slip_in_the_name_of_a_topic_or_a_group_shows() {
    let dir = scratch();
    let server = Server::start(&dir);
    for flags in [&[][..], &["--group", "g"], &["--group", "g", "--from", "start"]] {
        server.cli(&[&["tail", "typo", "--until-end"], flags].concat()).fails(1, "no topic");
    }
    server.cli(&["publish", "t", "x"]).ok();
    let seek = || server.cli(&["topic", "seek", "t", "g", "end"]).err;
    assert_eq!([seek(), seek()], ["there was no group \"g\"; created it\n", ""]);
}

#[test]
fn the_sub_path_of_a_url_is_encoded_once() {
    use std::io::BufRead;

    let proxy = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/größe 1/%20/", proxy.local_addr().unwrap());
    let dir = scratch();
    let mut client = millpond(dir.path()).args(["--url", &url, "queue", "list"]).spawn().unwrap();
    let mut request = String::new();
    std::io::BufReader::new(proxy.accept().unwrap().0).read_line(&mut request).unwrap();
    client.kill().unwrap();
    client.wait().unwrap();
    assert!(request.starts_with("GET /gr%C3%B6%C3%9Fe%201/%20/api/queues"), "{request}");
}
