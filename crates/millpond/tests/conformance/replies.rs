//! Replies to a connection that waits for them.

use millpond::internals::*;
use millpond::*;

use crate::conformance;
use crate::fixture::*;

const TO: &str = "/session/0123456789abcdef0123456789abcdef";

conformance! {
    async fn a_reply_reaches_an_open_inbox_and_is_otherwise_dropped(pond) {
        let inbox = pond.owner().open_inbox(TO.parse().unwrap());
        let answer = NewMessage::new([0, 255]).header("correlation-id", "7").header("body-encoding", "x");
        pond.reply(&format!("ttmp://anywhere:1{TO}"), answer).await.unwrap();
        let reply = inbox.take(10).await.remove(0);
        assert_eq!(reply.body, [0, 255]);
        assert_eq!(Vec::from_iter(reply.headers), [("correlation-id".into(), "7".into())]);

        refused(pond.reply("jobs", "").await, ErrorCode::InvalidRequest, "reply-to");
        refused(pond.reply(TO, NewMessage::new("").delay(HOUR)).await, ErrorCode::InvalidRequest, "`delay`");
        refused(pond.reply(TO, vec![0; 2 << 20]).await, ErrorCode::TooLarge, "max_message_size");
        drop(inbox);
        pond.reply(TO, "too late").await.unwrap();
        assert_eq!(pond.queues(None, 10).await.unwrap().items, []);
    }
}
