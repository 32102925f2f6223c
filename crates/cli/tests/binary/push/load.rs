//! Clients that do not keep up, or outrun the server.

use super::*;

#[test]
fn a_consumer_that_stops_reading_is_given_little_and_delays_nobody() {
    let pond = Pond::new(None);
    let mut stuck = ["ack:client", "ack:auto"].map(|mode| {
        let mut client = Client::stomp(&pond);
        client.call(&format!("SUBSCRIBE\nid:0\ndestination:/queue/q\nprefetch:10000\n{mode}"));
        client
    });
    let mut producer = Client::stomp(&pond);
    let body = "x".repeat(256 << 10);
    for _ in 0..400 {
        producer.send("destination:/queue/q", &body);
    }
    producer.send("destination:/queue/q", "last");

    let mut healthy = Client::stomp(&pond);
    healthy.call("SUBSCRIBE\nid:0\ndestination:/queue/q");
    let taken =
        std::iter::repeat_with(|| healthy.message()).take_while(|it| it.body != b"last").count();
    // The jobs that went to the stuck consumers are mostly in the kernel's buffers.
    assert!(taken >= 300, "{taken}");

    healthy.call("DISCONNECT");
    producer.send("destination:/queue/q", "one");
    producer.send("destination:/queue/q", "two");
    stuck[0].write("SEND\ndestination:/queue/other\n\nit can still write\0");
    eventually("it is heard", || pond.http("GET /api/queues/other", &[], "").status == 200);
    while stuck[0].message().body != b"two" {}
}

/// Writes until the server has taken nothing for a second, and returns how many frames went out.
fn flood(client: &mut Client, frame: impl AsRef<[u8]>, most: usize) -> usize {
    let mut stream = client.0.get_ref();
    stream.set_write_timeout(Some(Duration::from_secs(1))).unwrap();
    (0..most).take_while(|_| stream.write_all(frame.as_ref()).is_ok()).count()
}

#[test]
fn a_client_that_reads_no_answers_is_slowed_by_tcp() {
    let pond = Pond::new(None);
    let (mut client, _) = Client::ttmp(&pond);
    let commands = format!("HELP{}\0", "\n".repeat(1000));
    assert!(flood(&mut client, &commands, 200_000) < 100_000);
    Client::ttmp(&pond).0.ok("HELP");
}

#[test]
fn a_producer_that_outruns_the_storage_is_slowed_by_tcp_and_loses_nothing() {
    let cluster = millpond_testing::Cluster::start(&[]);
    let server = Server::start_with(scratch(), &["--postgres", &cluster.url()], &[]);
    let mut client = Client::stomp(&server);
    let frame = format!("SEND\ndestination:/queue/q\nreceipt:r\n\n{}\0", "x".repeat(64 << 10));
    cluster.control("freeze");
    let written = flood(&mut client, &frame, 2000);
    cluster.control("thaw");
    assert!(written < 1000, "{written}");
    for _ in 0..written {
        client.expect("RECEIPT");
    }
    assert_eq!(server.api("GET /api/queues/q", "")["counts"]["ready"], written);
}

#[test]
fn many_subscriptions_of_one_connection_share_its_limit_and_miss_nothing() {
    let pond = Pond::new(None);
    let mut client = Client::stomp(&pond);
    for n in 0..60 {
        client.call(&format!("SUBSCRIBE\nid:q{n}\ndestination:/queue/{n}\nack:client"));
        client.call(&format!("SUBSCRIBE\nid:t{n}\ndestination:/topic/t"));
    }
    let mut producer = Client::stomp(&pond);
    let body = "x".repeat(1 << 20);
    producer.send("destination:/topic/t", &body);
    for n in 0..60 {
        producer.send(&format!("destination:/queue/{n}"), &body);
    }
    let leased = || (0..60).map(|n| pond.count(&n.to_string(), "leased")).sum::<u64>();
    eventually("most are left in their queues", || leased() < 30);
    let served = (0..120).map(|_| client.message()["subscription"].to_owned());
    assert_eq!(served.collect::<std::collections::BTreeSet<_>>().len(), 120);
}

#[test]
fn a_websocket_client_that_pings_and_never_reads_is_slowed_by_tcp() {
    let pond = Pond::new(None);
    let mut client = Client(BufReader::new(pond.begin("GET /ws", &UPGRADE, "")));
    // These are WebSocket pings of 125 bytes, with a mask of zeros.
    let pings = [&[0x89, 0x80 | 125][..], &[0; 4 + 125]].concat().repeat(500);
    assert!(flood(&mut client, pings, 2000) < 1000);
}
