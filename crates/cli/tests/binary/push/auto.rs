//! Subscriptions with `ack:auto`, and the headers that ask for a queue to be deleted automatically.

use std::net::TcpStream;

use super::*;

const JOBS: u64 = 10_000;

type Connect<'a> = &'a dyn Fn() -> TcpStream;

/// Subscribes and reads nothing, until the server has stopped sending.
fn stall(pond: &Pond, mut client: TcpStream, subscribe: &[u8]) -> TcpStream {
    client.write_all(subscribe).unwrap();
    let mut last = JOBS;
    let mut same_for = 0;
    eventually("the connection is backed up", || {
        let ready = pond.count("q", "ready");
        same_for = if ready < JOBS && ready == last { same_for + 1 } else { 0 };
        last = ready;
        same_for == 25
    });
    client
}

/// Returns how many messages have reached the client's own receive buffer, at least in part.
fn buffered(client: &TcpStream) -> u64 {
    let mut bytes = vec![0; 32 << 20];
    let count = client.peek(&mut bytes).unwrap();
    String::from_utf8_lossy(&bytes[..count]).matches("MESSAGE").count() as u64
}

on_each_engine! {
    fn a_subscriber_that_reads_nothing_loses_only_what_its_own_buffer_held(pond) {
        let stomp = "CONNECT\naccept-version:1.2\n\n\0SUBSCRIBE\nid:0\ndestination:/queue/q\n\n\0";
        let ttmp = "LOGIN /\nlogin: a\npasscode: b\0SUBSCRIBE /queue/q\nack: auto\nprefetch: 10\0";
        // This wraps the STOMP frames in a WebSocket text message, with a mask of zeros.
        let websocket = [&[0x81, 0x80 | stomp.len() as u8, 0, 0, 0, 0], stomp.as_bytes()].concat();
        let plain = || Client::open(&pond).0.into_inner();
        let upgraded = || {
            let stream = pond.begin("GET /ws", &UPGRADE, "");
            stream.peek(&mut [0]).unwrap();
            stream
        };
        let ways: [(Connect, &[u8], u64); 3] =
            [(&plain, stomp.as_bytes(), 64), (&plain, ttmp.as_bytes(), 10), (&upgraded, &websocket, 64)];
        let body = "x".repeat(100);
        let mut left = 0;
        for (connect, subscribe, prefetch) in ways {
            pond.put("q", &vec![&*body; (JOBS - left) as usize]);
            let client = stall(&pond, connect(), subscribe);
            eventually("it holds only its prefetch", || pond.count("q", "leased") <= prefetch);
            let had = buffered(&client);
            drop(client);
            eventually("the rest are given back", || pond.count("q", "leased") == 0);
            left = pond.count("q", "ready");
            assert!(JOBS - left <= had, "{} are gone, and the client had {had}", JOBS - left);
            assert_eq!(pond.api("GET /api/queues/q/messages?limit=1", "")["messages"][0]["attempt"], 0);
        }
    }

    fn a_subscriber_that_falls_behind_and_catches_up_gets_each_job_once(pond) {
        let bodies: Vec<_> = (0..JOBS).map(|n| format!("{n:0100}")).collect();
        pond.put("q", &bodies.iter().map(String::as_str).collect::<Vec<_>>());
        let mut client = Client::stomp(&pond);
        let subscribe = b"SUBSCRIBE\nid:0\ndestination:/queue/q\n\n\0";
        stall(&pond, client.0.get_ref().try_clone().unwrap(), subscribe);
        assert!(client.bodies(bodies.len()) == bodies);
        client.call("DISCONNECT");
        assert_eq!(pond.states("q"), [""; 0]);
    }
}

/// Spring's STOMP relay makes a queue for each browser, and relies on these headers to remove it.
#[test]
fn a_queue_or_group_that_is_to_go_away_by_itself_is_refused_and_not_made() {
    let pond = Pond::new(None);
    let asks = [
        ("/queue/q\nauto-delete:true", "`auto-delete`"),
        ("/queue/q\nexclusive:true", "`exclusive`"),
        ("/queue/q\nx-expires:60000", "/temp-queue/"),
        ("/topic/t\ndurable:true\nx-expires:60000", "`x-expires`"),
        ("/topic/t\ngroup:g\nauto-delete:true", "no group"),
    ];
    for (headers, naming) in asks {
        let mut client = Client::stomp(&pond);
        client.write(format!("SUBSCRIBE\nid:0\nreceipt:r\ndestination:{headers}\n\n\0"));
        client.refused(naming);
    }
    for path in ["queues/q", "topics/t"] {
        assert_eq!(pond.http(&format!("GET /api/{path}"), &[], "").status, 404);
    }
    let mut client = Client::stomp(&pond);
    client.call("SUBSCRIBE\nid:0\ndestination:/queue/q\nauto-delete:false\nexclusive:false");
    client.call("SUBSCRIBE\nid:1\ndestination:/topic/t\nauto-delete:true\nx-expires:60000");
    client.call("SUBSCRIBE\nid:2\ndestination:/temp-queue/mine\nauto-delete:true");
}
