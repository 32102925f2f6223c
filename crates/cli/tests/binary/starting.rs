//! Configuration, and what keeps the server from starting.

use std::fs;

use serde_json::json;

use crate::harness::*;

#[test]
fn start_up_says_where_it_listens_and_where_the_data_is() {
    let dir = scratch();
    let server = Server::start(&dir);
    let data = dir.path().canonicalize().unwrap().join("millpond-data");
    assert!(server.banner.contains(&format!("{} (sync", data.display())), "{}", server.banner);
    assert!(server.banner.contains(&format!("curl {}/api/queues/jobs/send", server.url())));
    assert!(data.join("journal/manifest").exists());
}

#[test]
fn flags_beat_variables_which_beat_the_file() {
    let dir = scratch();
    let file = "\u{feff}memory = true\r\ndurability = 'flush'\r\nmax_message_size = '1KiB'\r\n\
                allowed_queues = ['a*']\r\n\r\n[defaults]\r\nlease = 5\r\nmax_attempts = 2\r\n\
                backoff = { min = '2s', max = '4s' }\r\n";
    fs::write(dir.path().join("millpond.toml"), file).unwrap();
    let variables = [
        ("MILLPOND_CONFIG", "millpond.toml"),
        ("MILLPOND_DATA", "from-variable"),
        ("MILLPOND_DURABILITY", "ASYNC"),
        ("MILLPOND_DEFAULTS__MAX_ATTEMPTS", "None"),
        ("MILLPOND_DEFAULTS__BACKOFF__MAX", "1m"),
        ("MILLPOND_SERVICE_HOST", "set by Kubernetes"),
        ("MILLPOND_POSTGRES_SERVICE_HOST", "likewise"),
        ("MILLPOND_POSTGRES_PORT", "tcp://db.example:5432"),
    ];
    let server = Server::start_with(&dir, &["--data", "from-flag", "--stomp", "off"], &variables);
    assert!(server.banner.contains("from-flag (async"), "{}", server.banner);

    let settings = &server.api("PUT /api/queues/abc", "{}")["settings"];
    assert_eq!((&settings["lease"], &settings["max_attempts"]), (&json!("5s"), &json!(-1)));
    assert_eq!(settings["backoff"], json!({"min": "2s", "max": "1m"}));
    server.cli(&["send", "b", "x"]).fails(1, "allowed_queues");
    server.cli(&["send", "a", &"x".repeat(1025)]).fails(1, "limit is 1024");
}

#[test]
fn the_manuals_example_configuration_works() {
    let dir = scratch();
    let manual = include_str!("../../../../docs/configuration.md");
    let example = manual.split("```").find_map(|block| block.strip_prefix("toml")).unwrap();
    fs::write(dir.path().join("millpond.toml"), example).unwrap();
    let server = Server::start_with(&dir, &["--config", "millpond.toml", "--memory"], &[]);
    assert_eq!(server.api("PUT /api/queues/emails", "{}")["settings"]["max_attempts"], 5);
    assert_eq!(fs::read_dir(&dir).unwrap().count(), 1, "memory mode writes nothing");
}

#[test]
fn bad_configuration_is_named_and_changes_nothing() {
    let dir = scratch();
    let serve = || {
        let mut command = millpond(dir.path());
        command.args(["serve", "--http", "0"]);
        command
    };
    let files: [(&[u8], &str); 9] = [
        (b"durabilty = 'sync'", "did you mean `durability`"),
        (b"[defaults]\nmax_attemps = 3", "did you mean `max_attempts`"),
        (b"[defaults]\nlease = 'soon'", "defaults.lease"),
        (b"data = 'a'\nmemory = true", "not both"),
        (b"http = 99999", "not an address"),
        (b"\n\ndata = ", "line 3"),
        (b"\xff\xfed\0a\0t\0o\0=\x001\0", "did you mean `data`"),
        (b"d\0a\0", "NUL byte"),
        (b"data = '\xe9'", "save the file as UTF-8"),
    ];
    for (text, naming) in files {
        run(serve().args(["--config", "/dev/stdin"]), text).fails(2, naming);
    }
    run(serve().args(["--config", "missing.toml"]), b"").fails(2, "missing.toml");
    run(serve().args(["--url", "postgres://db.example"]), b"").fails(2, "--postgres");
    run(serve().env("MILLPOND_DURABILTY", "flush"), b"").fails(2, "MILLPOND_DURABILITY?");
    run(serve().env("MILLPOND_DURABILITY", "fast"), b"").fails(2, "sync, async or flush");
    run(serve().env("MILLPOND_MAX_MESSAGE_SIZE", "1GiB"), b"").fails(1, "64 MiB");
    run(serve().args(["--http", "0.0.0.0:0"]), b"").fails(1, "millpond user add");
    assert_eq!(fs::read_dir(&dir).unwrap().count(), 0);
}

#[test]
fn a_port_or_a_directory_in_use_is_refused_and_the_first_server_goes_on() {
    let dir = scratch();
    let other = scratch();
    let server = Server::start(&dir);
    server.cli(&["send", "q", "kept"]).ok();

    let port = server.port.to_string();
    run(millpond(other.path()).args(["serve", "--http", &port]), b"").fails(1, "already in use");
    run(millpond(other.path()).arg("serve").env("TLQ_PORT", &port), b"").fails(1, &port);
    assert_eq!(fs::read_dir(&other).unwrap().count(), 0);
    run(millpond(dir.path()).args(["serve", "--http", "0"]), b"")
        .fails(1, "in use by another millpond");
    assert!(server.cli(&["receive", "q"]).ok().contains("kept"));
}

#[test]
fn damage_keeps_the_server_from_starting_and_is_named() {
    let dir = scratch();
    let mut server = Server::start(&dir);
    server.cli(&["send", "q", "precious"]).ok();
    assert_eq!(server.terminate(), 0);

    let path = dir.path().join("millpond-data/journal/0000000001.seg");
    let mut bytes = fs::read(&path).unwrap();
    let at = bytes.windows(8).position(|window| window == b"precious").unwrap();
    bytes[at] ^= 1;
    fs::write(&path, &bytes).unwrap();
    let refusal = run(millpond(dir.path()).args(["serve", "--http", "0"]), b"");
    refusal.fails(1, "0000000001.seg is damaged at byte offset");
    assert_eq!(fs::read(&path).unwrap(), bytes);
}
