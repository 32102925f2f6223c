//! What is kept of an error, and how errors are grouped.

use millpond::*;

use crate::conformance;
use crate::fixture::*;

fn traceback(order: usize, cause: &str) -> String {
    let frame = format!("  File \"shop/é.py\", line {order}, in charge\n    charge(order)\n");
    format!("Traceback (most recent call last):\n{}{cause}\n", frame.repeat(200))
}

/// Pairs of an error as some language's runtime prints it, and the line that names its cause.
const ERRORS: [(&str, &str); 9] = [
    ("  plain, and all of it ", "  plain, and all of it "),
    (
        "ERROR: retrying\r\nTraceback:\r\n  File \"a.py\", line 1\r\n    f()\r\nshop.Declined: card\r\nsee the docs\r\n",
        "shop.Declined: card",
    ),
    (
        "java.lang.RuntimeException: a\n\tat A.b(A.java:1)\nCaused by: java.io.IOException: b\n\t... 3 more",
        "Caused by: java.io.IOException: b",
    ),
    (
        "/a.js:1\nnull.x\n     ^\n\nTypeError: of null\n    at a.js:1:6\n\nNode.js v20.20.2\n",
        "TypeError: of null",
    ),
    (
        "thread 'main' panicked at a.rs:2:5:\nno such order\nnote: run with `RUST_BACKTRACE=1`\n",
        "no such order",
    ),
    (
        "panic: nil map\n\ngoroutine 1 [running]:\nmain.main()\n\t/a.go:4\nexit status 2",
        "panic: nil map",
    ),
    ("a.rb:1:in `/': divided by 0\n\tfrom a.rb:1", "a.rb:1:in `/': divided by 0"),
    ("copying 100%\ncp: no space left", "cp: no space left"),
    ("\n \n", "\n \n"),
];

conformance! {
    async fn long_errors_keep_their_ends_and_are_grouped_by_their_causes(pond) {
        for (order, cause) in ["KeyError: 'sku'", "OSError: disk", "KeyError: 'sku'"].into_iter().enumerate() {
            pond.put_dead(cause, &traceback(order, cause)).await;
        }
        pond.restart().await;
        let groups = pond.errors(Q).await.unwrap();
        let groups: Vec<_> = groups.iter().map(|group| (&*group.error, group.count)).collect();
        assert_eq!(groups, [("KeyError: 'sku'", 2), ("OSError: disk", 1)]);

        let found = pond.messages(Q, Filter::new().error("OSError")).await.unwrap().items;
        let error = found[0].last_error.as_deref().unwrap();
        assert!(error.starts_with("Traceback") && error.ends_with("OSError: disk\n"), "{error}");
        assert!(found.len() == 1 && (4090..=4096).contains(&error.len()));

        for (text, count) in [("KeyError", 0), ("KeyError: 'sku'", 2), (error, 1)] {
            assert_eq!(pond.redrive(Q, Redrive::ExactError(text.into())).await.unwrap(), count);
        }
    }

    async fn a_long_message_does_not_push_out_the_name_of_its_cause(pond) {
        for name in ["KeyError", "OSError"] {
            pond.put_dead(name, &traceback(1, &format!("{name}: {}!", "é".repeat(5000)))).await;
        }
        let groups = pond.errors(Q).await.unwrap();
        let names: Vec<_> = groups.iter().map(|group| group.error.split_once(": é").unwrap().0).collect();
        assert_eq!(names, ["KeyError", "OSError"]);
        let found = pond.messages(Q, Filter::new()).await.unwrap().items;
        let error = found[0].last_error.as_deref().unwrap();
        assert!(error.starts_with("Traceback") && error.ends_with("é!\n") && error.len() <= 4096, "{error}");
    }

    async fn the_cause_is_found_whichever_runtime_wrote_the_error(pond) {
        for (error, cause) in ERRORS {
            pond.put_dead("job", error).await;
            assert_eq!(pond.errors(Q).await.unwrap()[0].error, cause);
            pond.purge(Q, Purge::All).await.unwrap();
        }
    }
}
