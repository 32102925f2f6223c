//! Tests that connection strings, variables and files lead millpond where they lead psql.
//!
//! The servers' logs say who came in, and how.

use std::path::Path;
use std::process::Command;

use millpond_testing::{Cluster, free_port, psql_command};

use super::*;

/// Cases for a server whose certificate has an alternative name. Each row has any variables, then
/// the connection string, and then where it leads. `A` is a server with TLS, `B` is one without,
/// and `HOME` has the files of `FILES`. In `EQUIPPED`, the files have their usual names.
const WITH_A_MODERN_CERTIFICATE: &str = r"
    | postgres://app@127.0.0.1:PORT_A/app                                  | A app app TLSv1.3
    | postgresql://app@localhost:PORT_B                                    | B app app
    | postgres://%61pp@127.0.0.1:PORT_A/%61pp?                             | A app app TLSv1.3
    | postgres://app@127.0.0.1/app?port=PORT_B                             | B app app
    | postgres://app@127.0.0.1:PORT_A/app?port=PORT_B&dbname=postgres      | B app postgres
    | postgres://x@x.invalid:1/x?host=127.0.0.1&port=PORT_B&user=app&dbname=app | B app app
    | postgres://app@127.0.0.1:NO_PORT,127.0.0.1:PORT_B/app                | B app app
    | postgres://app@/app?host=127.0.0.1,127.0.0.1&port=NO_PORT,PORT_A     | A app app TLSv1.3
    | postgres://app@/app?host=127.0.0.1&port=PORT_A,PORT_B                | refused
    | postgres://app@[::ffff:127.0.0.1]:PORT_B/app                         | B app app
    | postgres://app@x.invalid:PORT_B/app?hostaddr=127.0.0.1               | B app app
    | postgres://127.0.0.1:PORT_A/app                                      | A ME app TLSv1.3
    | postgres://app@127.0.0.1:PORT_A/app?colour=blue                      | refused
    | host=127.0.0.1 port = PORT_B user='app' dbname=a\pp                  | B app app
    | hostaddr=127.0.0.1 port=PORT_A user=app sslmode=require              | A app app TLSv1.3
    | postgres://app@127.0.0.1:PORT_B/app?target_session_attrs=primary&gssencmode=disable&client_encoding=utf8 | B app app
    | postgres://app@127.0.0.1:PORT_B/app?keepalives=1&keepalives_idle=9&keepalives_count=2&connect_timeout=0 | B app app
    | postgres://app@127.0.0.1:PORT_B/app?options=-c%20work_mem%3D1MB&application_name=a%20b | B app app
    | postgres://app@127.0.0.1:PORT_B/app?gssencmode=require               | refused

    PGHOST=127.0.0.1 PGPORT=PORT_B PGUSER=app PGDATABASE=postgres | postgres://   | B app postgres
    PGPORT=PORT_B PGUSER=postgres   | postgres://127.0.0.1/app                    | B postgres app
    PGPORT=PORT_B PGUSER=postgres   | postgres://app@127.0.0.1:PORT_A/app         | A app app TLSv1.3
    PGSERVICEFILE=HOME/services     | service=b                                   | B app postgres
    PGSERVICEFILE=HOME/services PGSERVICE=b PGPORT=PORT_A | postgres:///app       | B app app
    PGSERVICEFILE=HOME/services     | postgres://?service=missing                 | refused
    HOME=EQUIPPED                   | postgres://?service=b                       | B app postgres

    | postgres://app@/app?host=SOCKETS&port=PORT_A&sslmode=require         | A app app local
    PGHOST=SOCKETS PGSSLMODE=verify-full | postgres://app@:PORT_A/app      | A app app local

    | postgres://secret:p%40ss%3Aword@127.0.0.1:PORT_A/app                 | A secret app TLSv1.3
    | postgres://127.0.0.1:PORT_A/app?user=secret&password=p@ss:word       | A secret app TLSv1.3
    | postgres://secret@127.0.0.1:PORT_A/app                               | refused
    PGPASSWORD=p@ss:word | postgres://secret@127.0.0.1:PORT_A/app?channel_binding=require | A secret app TLSv1.3
    PGPASSWORD=p@ss:word PGCHANNELBINDING=require | postgres://secret@127.0.0.1:PORT_A/app?sslmode=disable | refused
    PGPASSWORD=p@ss:word | postgres://secret:wrong@127.0.0.1:PORT_A/app    | refused
    PGPASSFILE=HOME/passwords | postgres://secret@127.0.0.1:PORT_A/app     | A secret app TLSv1.3
    PGPASSFILE=HOME/passwords | postgres://secret@localhost:PORT_A/app     | refused
    PGPASSFILE=HOME/readable  | postgres://secret@127.0.0.1:PORT_A/app     | refused
    HOME=EQUIPPED             | postgres://secret@127.0.0.1:PORT_A/app     | A secret app TLSv1.3

    | postgres://app@127.0.0.1:PORT_A/app?sslmode=disable                  | A app app
    | postgres://app@127.0.0.1:PORT_A/app?sslmode=allow                    | A app app
    | postgres://tls_only@127.0.0.1:PORT_A/app?sslmode=allow               | A tls_only app TLSv1.3
    | postgres://tls_only@127.0.0.1:PORT_A/app?sslmode=disable             | refused
    | postgres://plain_only@127.0.0.1:PORT_A/app                           | A plain_only app
    | postgres://plain_only@127.0.0.1:PORT_A/app?sslmode=require           | refused
    | postgres://app@127.0.0.1:PORT_B/app?ssl=true                         | refused
    | postgres://app@127.0.0.1:PORT_A/app?ssl_max_protocol_version=TLSv1.2 | A app app TLSv1.2
    | postgres://app@127.0.0.1:PORT_A/app?sslrootcert=HOME/other.crt       | A app app
    | postgres://app@127.0.0.1:PORT_A/app?sslrootcert=HOME/missing.crt     | A app app TLSv1.3
    PGSSLMODE=require     | postgres://app@127.0.0.1:PORT_B/app            | refused
    PGSSLMODE=require     | postgres://app@127.0.0.1:PORT_B/app?sslmode=prefer | B app app
    PGSSLMODE=verify-full | postgres://app@localhost:PORT_B/app            | refused
    PGSSLMODE=verify-full | postgres://app@localhost:PORT_A/app            | refused
    PGSSLMODE=verify-full PGSSLROOTCERT=HOME/ca.crt    | postgres://app@localhost:PORT_A/app | A app app TLSv1.3
    PGSSLMODE=verify-full PGSSLROOTCERT=HOME/ca.crt    | postgres://app@127.0.0.1:PORT_A/app | refused
    PGSSLMODE=verify-full PGSSLROOTCERT=HOME/ca.crt    | postgres://app@db:PORT_A/app?hostaddr=127.0.0.1 | refused
    PGSSLMODE=verify-ca   PGSSLROOTCERT=HOME/ca.crt    | postgres://app@127.0.0.1:PORT_A/app | A app app TLSv1.3
    PGSSLMODE=require     PGSSLROOTCERT=HOME/other.crt | postgres://app@127.0.0.1:PORT_A/app | refused
    PGSSLMODE=verify-ca PGSSLROOTCERT=HOME/ca.crt PGSSLCRL=HOME/empty.crl   | postgres://app@127.0.0.1:PORT_A/app | A app app TLSv1.3
    PGSSLMODE=verify-ca PGSSLROOTCERT=HOME/ca.crt PGSSLCRL=HOME/revoked.crl | postgres://app@127.0.0.1:PORT_A/app | refused
    HOME=EQUIPPED | postgres://app@localhost:PORT_A/app?sslmode=verify-full | A app app TLSv1.3

    | postgres://certified@127.0.0.1:PORT_A/app                            | refused
    PGSSLCERT=HOME/certified.crt PGSSLKEY=HOME/certified.key | postgres://certified@127.0.0.1:PORT_A/app | A certified app TLSv1.3
    HOME=EQUIPPED | postgres://certified@127.0.0.1:PORT_A/app              | A certified app TLSv1.3
";

const WITH_ONLY_A_COMMON_NAME: &str = "
    PGSSLMODE=verify-full PGSSLROOTCERT=HOME/ca.crt | postgres://app@localhost:PORT_A/app | A app app TLSv1.3
    PGSSLMODE=verify-full PGSSLROOTCERT=HOME/ca.crt | postgres://app@127.0.0.1:PORT_A/app | refused
";

const WITH_VERSION_1: &str = "
    | postgres://app@127.0.0.1:PORT_A/app                                  | A app app TLSv1.3
    | postgres://app@127.0.0.1:PORT_A/app?sslmode=require&ssl_max_protocol_version=TLSv1.2 | A app app TLSv1.2
    PGPASSWORD=p@ss:word | postgres://secret@127.0.0.1:PORT_A/app?channel_binding=require  | A secret app TLSv1.3
";

const WITH_ITS_OWN_ROOT: &str = "
    PGSSLMODE=verify-full PGSSLROOTCERT=HOME/own.crt | postgres://app@localhost:PORT_A/app | A app app TLSv1.3
    PGSSLMODE=verify-full PGSSLROOTCERT=HOME/own.crt | postgres://app@127.0.0.1:PORT_A/app | refused
    PGSSLMODE=verify-ca   PGSSLROOTCERT=HOME/ca.crt  | postgres://app@localhost:PORT_A/app | refused
    PGSSLROOTCERT=HOME/ca.crt                        | postgres://app@localhost:PORT_A/app | A app app
";

/// A script that makes the certificates, password files and service files. The certificates `old`
/// and `certified` are made as in PostgreSQL's manual, which gives X.509 version 1.
const FILES: &str = r#"set -e
    umask 077
    key='-newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc'
    for ca in ca other; do openssl req $key -x509 -subj /CN=$ca -keyout $ca.key -out $ca.crt; done
    openssl req $key -x509 -subj /CN=localhost -keyout own.key -out own.crt
    signed='-CA ca.crt -CAkey ca.key'
    leaf="openssl req $key -x509 $signed -addext basicConstraints=CA:FALSE"
    $leaf -subj /CN=db -addext subjectAltName=DNS:localhost -keyout modern.key -out modern.crt
    $leaf -subj /CN=localhost -keyout common.key -out common.crt
    for pair in old:localhost certified:certified; do
        name=${pair%:*}
        openssl req -new -newkey rsa:2048 -noenc -subj /CN=${pair#*:} -keyout $name.key -out $name.csr
        # Later versions of OpenSSL have to be asked for it.
        openssl req -x509v1 -config /dev/null -in $name.csr $signed -out $name.crt || openssl x509 -req -in $name.csr $signed -out $name.crt
        openssl x509 -in $name.crt -text | grep -q 'Version: 1'
    done
    printf '[ca]\ndefault_ca=a\n[a]\ndatabase=index\ncrlnumber=number\ndefault_md=sha256\ndefault_crl_days=2\n' >ca.conf
    : >index && echo 01 >number
    ca='openssl ca -config ca.conf -cert ca.crt -keyfile ca.key'
    $ca -gencrl -out empty.crl && $ca -revoke modern.crt && $ca -gencrl -out revoked.crl

    printf '# A comment.\r\n\r\n*:*:*:other:no\r\n127.0.0.1:%s:*:secret:p@ss\\:word\r\n*:*:*:*:no\r\n' $PORT_A >passwords
    install -m 644 passwords readable
    printf '[a]\nport=1\n\n[b]\r\n# A comment.\n  host=127.0.0.1\r\nport=%s\nport=1\nuser=app\ndbname=postgres\n[c]\nsslmode=require\n' $PORT_B >services
    mkdir -p equipped/.postgresql && cd equipped
    cp ../passwords .pgpass && cp ../services .pg_service.conf && cp ../ca.crt .postgresql/root.crt
    cp ../certified.crt .postgresql/postgresql.crt && cp ../certified.key .postgresql/postgresql.key"#;

const RULES: &str = "
    local     all all        trust
    host      all secret     all scram-sha-256
    hostssl   all certified  all cert
    hostssl   all tls_only   all trust
    hostnossl all plain_only all trust
    host      all certified,tls_only,plain_only all reject
    host      all all        all trust
";

/// Two servers, and a home directory with the clients' files.
struct Setup {
    a: Cluster,
    b: Cluster,
    home: tempfile::TempDir,
    /// The placeholders in the tables of cases, and their values.
    words: Vec<(&'static str, String)>,
}

impl Setup {
    fn new() -> Self {
        let settings = ["fsync = off", "log_connections = on", "log_line_prefix = '%h '"];
        let a = Cluster::start(&settings);
        let b = Cluster::start(&settings);
        let home = crate::harness::scratch();
        let me = run(Command::new("id").arg("-un"), b"").ok().trim().to_owned();
        let path = |path: &Path| path.to_str().unwrap().to_owned();
        let words = vec![
            ("PORT_A", a.port.to_string()),
            ("PORT_B", b.port.to_string()),
            ("NO_PORT", free_port().to_string()),
            ("SOCKETS", path(a.dir())),
            ("EQUIPPED", path(&home.path().join("equipped"))),
            ("HOME/", path(home.path()) + "/"),
            (" ME ", format!(" {me} ")),
        ];
        run(
            Command::new("bash").current_dir(&home).envs(words[..2].to_vec()).args(["-c", FILES]),
            b"",
        )
        .ok();
        a.admin(&[
            "create role tls_only login; create role plain_only login; create role certified login",
            &format!("create role secret login password 'p@ss:word'; create role \"{me}\" login"),
            &format!("alter system set unix_socket_directories = '{}'", a.dir().display()),
            "alter system set ssl = on",
            "alter system set ssl_ca_file = 'ca.crt'",
        ]);
        std::fs::write(a.dir().join("data/pg_hba.conf"), RULES).unwrap();
        Self { a, b, home, words }
    }

    fn serve_certificate(&self, name: &str) {
        let copy = r#"cp "$0.crt" "$1/server.crt" && cp "$0.key" "$1/server.key" && cp ca.crt "$1" &&
            cd "$1" && chown --reference=. server.crt server.key ca.crt"#;
        run(
            Command::new("bash")
                .current_dir(&self.home)
                .args(["-c", copy, name])
                .arg(self.a.dir().join("data")),
            b"",
        )
        .ok();
        self.a.control("stop");
        self.a.control("start");
    }

    fn expand(&self, text: &str) -> String {
        self.words.iter().fold(text.into(), |text, (word, meaning)| text.replace(word, meaning))
    }

    /// Runs a client. Returns the server, user, database and protocol of its login, and its stderr.
    fn follow(&self, client: &mut Command, variables: &str) -> (String, String) {
        let logs = || {
            [&self.a, &self.b]
                .map(|server| std::fs::read_to_string(server.dir().join("log")).unwrap())
        };
        client
            .env_clear()
            .env("PATH", std::env::var("PATH").unwrap())
            .env("HOME", self.home.path());
        let before = logs();
        let said = run(
            client.envs(variables.split_whitespace().map(|pair| pair.split_once('=').unwrap())),
            b"",
        )
        .err;
        let mut visits = ["A", "B"].into_iter().zip(before).zip(logs()).filter_map(
            |((server, before), after)| {
                let line = after[before.len()..]
                    .lines()
                    .find(|line| line.contains("connection authorized"))?;
                let field = |name| {
                    line.split_once(name).and_then(|(_, rest)| rest.split([' ', ',']).next())
                };
                let socket = line.starts_with("[local]").then_some("local");
                let parts =
                    [Some(server), field("user="), field("database="), field("protocol="), socket];
                Some(parts.into_iter().flatten().collect::<Vec<_>>().join(" "))
            },
        );
        (visits.next().unwrap_or("refused".into()), said)
    }

    fn follow_millpond(&self, variables: &str, string: &str) -> (String, String) {
        self.follow(millpond(self.home.path()).args(["migrate", "--postgres", string]), variables)
    }

    fn compare(&self, table: &str) {
        for row in self.expand(table).lines().filter(|row| !row.trim().is_empty()) {
            let [variables, string, expected] =
                row.split('|').map(str::trim).collect::<Vec<_>>()[..]
            else {
                panic!("{row}")
            };
            let (by_psql, said) = self.follow(
                psql_command().args([string, "--no-password", "--command", "select"]),
                variables,
            );
            assert_eq!(by_psql, expected, "psql: {row}\n{said}");
            let (by_us, said) = self.follow_millpond(variables, string);
            assert_eq!(by_us, by_psql, "{row}\n{said}");
        }
    }
}

#[test]
fn each_string_leads_to_the_same_server_user_and_tls() {
    let setup = Setup::new();
    for (certificate, table) in [
        ("modern", WITH_A_MODERN_CERTIFICATE),
        ("common", WITH_ONLY_A_COMMON_NAME),
        ("own", WITH_ITS_OWN_ROOT),
        ("old", WITH_VERSION_1),
    ] {
        setup.serve_certificate(certificate);
        setup.compare(table);
    }

    // Where millpond cannot do what psql does, it never does less, and says what to do.
    for (variables, user, advice) in [
        ("PGSSLMODE=verify-ca PGSSLROOTCERT=HOME/ca.crt", "app", "reissue it"),
        ("PGSSLROOTCERT=HOME/ca.crt", "app", "reissue it"),
        ("PGSSLMODE=require PGSSLROOTCERT=HOME/missing.crt", "app", "missing.crt"),
        ("PGSSLMODE=prefer PGSSLROOTCERT=system", "app", "verify-full"),
        ("PGREQUIREAUTH=scram-sha-256", "app", "channel_binding"),
        ("PGPASSFILE=HOME/readable", "secret", "chmod 600"),
    ] {
        let (visit, said) =
            setup.follow_millpond(&setup.expand(variables), &setup.a.url_of(user, "app"));
        assert!(visit == "refused" && said.contains(advice), "{variables}: {visit}: {said}");
    }
}
