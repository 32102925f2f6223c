//! Fuzzes imports: the broker must be able to list, deliver and export whatever an import stores,
//! and to import that export again.

#![no_main]

use millpond::internals::BrokerInternals;
use millpond::{Broker, Filter, Poll, Receive};
use millpond_core::export::Line;
use millpond_core::operations::Import;

async fn export(broker: &Broker) -> String {
    let mut export = broker.export();
    let mut text = Vec::new();
    while let Some(chunk) = export.next().await.unwrap() {
        text.extend(chunk);
    }
    String::from_utf8(text).unwrap()
}

async fn import_and_use(lines: Vec<Line>) {
    let broker = Broker::open("memory:").await.unwrap();
    for line in lines {
        let _ = broker.call(Import::new(vec![line])).await;
    }
    for queue in broker.queues(None, 100).await.unwrap().items {
        broker.messages(&queue.name, Filter::new()).await.unwrap();
        for job in broker.receive(&queue.name, Receive::new().max(3)).await.unwrap() {
            broker.nack(&queue.name, [job.receipt], Default::default()).await.unwrap();
        }
    }
    for topic in broker.topics(None, 100).await.unwrap().items {
        for group in topic.groups {
            broker.poll(&topic.name, &group.name, Poll::new()).await.unwrap();
        }
    }
    broker.schedules(None, 100).await.unwrap();
    let lines = export(&broker).await.lines().map(|line| Line::parse(line).unwrap()).collect();
    Broker::open("memory:").await.unwrap().call(Import::new(lines)).await.unwrap();
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let text = String::from_utf8_lossy(bytes);
    let lines: Vec<_> = text.lines().filter_map(|line| Line::parse(line).ok()).collect();
    if !lines.is_empty() {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build();
        runtime.unwrap().block_on(import_and_use(lines));
    }
});
