//! TLS on every listener, with OpenSSL and curl as clients.

use std::process::Command;

use super::*;

/// Writes a self-signed certificate for `localhost`, as `NAME.pem` and `NAME.key`.
fn make_certificate(dir: &TempDir, name: &str) {
    let words = format!(
        "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost \
         -addext subjectAltName=DNS:localhost -out {name}.pem -keyout {name}.key"
    );
    run(Command::new("openssl").args(words.split(' ')).current_dir(dir), b"").ok();
}

#[test]
fn every_listener_and_client_speaks_tls_and_a_reload_changes_the_certificate() {
    let dir = scratch();
    let token = user(&dir, "add ada --role admin --token", "");
    for name in ["first", "second"] {
        make_certificate(&dir, name);
    }
    let install =
        |from: &str, to: &str| std::fs::copy(dir.path().join(from), dir.path().join(to)).unwrap();
    install("first.pem", "cert.pem");
    install("first.key", "key.pem");
    let server = serve(&dir, &["--tls-cert", "cert.pem", "--tls-key", "key.pem"], &[]);
    let url = format!("https://localhost:{}", server.port);
    let cli = |url: &str, words: &str, input: &[u8]| {
        run(
            millpond(dir.path())
                .args(words.split(' '))
                .envs([("MILLPOND_URL", url), ("MILLPOND_TOKEN", &token)]),
            input,
        )
    };
    // The body is larger than the buffers of TLS and of the socket.
    let large = "x".repeat(1 << 20);
    cli(&url, "send q --ca-cert first.pem", large.as_bytes()).ok();
    cli(&url, "send q x", b"").fails(1, "--ca-cert");
    cli(&url.replace("localhost", "127.0.0.1"), "send q x --ca-cert first.pem", b"")
        .fails(1, "a name that its certificate has");
    for version in ["1.1", "2"] {
        let mut curl = Command::new("curl");
        curl.args([
            "-sf",
            "--noproxy",
            "*",
            "--cacert",
            "first.pem",
            "-w",
            "%{http_version}",
            &format!("--http{version}"),
        ]);
        let said = run(
            curl.args(["-H", &bearer(&token), &format!("{url}/api/queues/q/messages")])
                .current_dir(&dir),
            b"",
        )
        .ok();
        assert!(said.contains(&large) && said.ends_with(version));
    }
    let typed = |frames: String| {
        let words = format!(
            "s_client -quiet -verify_return_error -CAfile first.pem -connect 127.0.0.1:{}",
            server.stomp_port()
        );
        run(Command::new("openssl").args(words.split(' ')).current_dir(&dir), frames.as_bytes()).out
    };
    assert!(
        typed(format!("CONNECT\npasscode:{token}\n\n\0DISCONNECT\nreceipt:bye\n\n\0"))
            .contains("receipt-id:bye")
    );
    assert_eq!(
        typed(format!("LOGIN /\nlogin: ada\npasscode: {token}\0SEND /queue/q\nx\0LOGOUT\0"))
            .matches("OK")
            .count(),
        3
    );
    assert_eq!(list_status(&server, &bearer(&token)), 200, "this machine may do without");

    install("second.pem", "cert.pem");
    assert!(server.reload().contains("not the key of"));
    cli(&url, "queue list --ca-cert first.pem", b"").ok();
    install("second.key", "key.pem");
    server.reload();
    cli(&url, "queue list --ca-cert second.pem", b"").ok();
    cli(&url, "queue list --ca-cert first.pem", b"").fails(1, "with TLS");

    let plain = serve(&dir, &[], &[]);
    cli(&format!("https://localhost:{}", plain.port), "queue list", b"").fails(1, "--tls-cert");
}
