//! Tries each of SQS's actions as each role and without a login. A token logs in here as a signature
//! does, and `tests/sqs` has the signatures.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use super::table::{ADMIN, READERS, SENDERS, WORKERS, populated};
use super::*;

/// The callers that may send to a queue or read it, and so may find it.
const FINDERS: &str = "awpv";

/// Each action, with its parameters besides the `QueueUrl`, and the letters of the callers that may use
/// it. `HANDLE` and `TASK` stand for a message's and a move task's handles.
#[rustfmt::skip]
const ACTIONS: &[(&str, &str, &str)] = &[
    ("CreateQueue", r#""QueueName":"new""#, SENDERS),
    ("GetQueueUrl", r#""QueueName":"tlq""#, FINDERS),
    ("ListQueues", "", "awpvo"),
    ("GetQueueAttributes", r#""AttributeNames":["All"]"#, FINDERS),
    ("SetQueueAttributes", r#""Attributes":{"VisibilityTimeout":"60"}"#, ADMIN),
    ("TagQueue", r#""Tags":{"a":"b"}"#, ADMIN),
    ("UntagQueue", r#""TagKeys":["a"]"#, ADMIN),
    ("ListQueueTags", "", READERS),
    ("AddPermission", r#""Label":"a","AWSAccountIds":["1"],"Actions":["*"]"#, ADMIN),
    ("RemovePermission", r#""Label":"a""#, ADMIN),
    ("SendMessage", r#""MessageBody":"x""#, SENDERS),
    ("SendMessageBatch", r#""Entries":[{"Id":"a","MessageBody":"x"}]"#, SENDERS),
    ("ReceiveMessage", "", WORKERS),
    ("ChangeMessageVisibility", r#""ReceiptHandle":HANDLE,"VisibilityTimeout":600"#, WORKERS),
    ("ChangeMessageVisibilityBatch", r#""Entries":[{"Id":"a","ReceiptHandle":HANDLE,"VisibilityTimeout":600}]"#, WORKERS),
    ("DeleteMessage", r#""ReceiptHandle":HANDLE"#, WORKERS),
    ("DeleteMessageBatch", r#""Entries":[{"Id":"a","ReceiptHandle":HANDLE}]"#, WORKERS),
    ("ListDeadLetterSourceQueues", "", READERS),
    ("StartMessageMoveTask", r#""SourceArn":"idle""#, ADMIN),
    ("CancelMessageMoveTask", r#""TaskHandle":TASK"#, ADMIN),
    ("ListMessageMoveTasks", r#""SourceArn":"busy""#, READERS),
    ("PurgeQueue", "", ADMIN),
    ("DeleteQueue", "", ADMIN),
];

fn act(server: &Server, token: &str, action: &str, parameters: &str) -> Reply {
    let mut input: Value = format!("{{{parameters}}}").parse().unwrap();
    input.as_object_mut().unwrap().entry("QueueUrl").or_insert("tlq".into());
    let headers = [&*format!("X-Amz-Target: AmazonSQS.{action}"), &bearer(token)];
    server.http("POST /", &headers[..2 - usize::from(token.is_empty())], input.to_string())
}

fn redrive_to(target: &str) -> String {
    let policy = json!({"deadLetterTargetArn": target, "maxReceiveCount": 1});
    format!(r#""Attributes":{}"#, json!({"RedrivePolicy": policy.to_string()}))
}

#[test]
fn each_action_is_for_the_roles_that_its_row_names() {
    let names = BTreeSet::from_iter(ACTIONS.iter().map(|row| row.0));
    assert_eq!(names, millpond_server::sqs::actions().collect());
    let (_dir, server, callers) = populated();
    let admin = |action, parameters: &str| act(&server, &callers[0].1, action, parameters).json();
    let native = |request| server.http(request, &[JSON, &bearer(&callers[0].1)], "").body;
    for dead in ["idle", "busy"] {
        admin("CreateQueue", &format!(r#""QueueName":"{dead}""#));
        admin("CreateQueue", &format!(r#""QueueName":"to-{dead}",{}"#, redrive_to(dead)));
    }
    // A task on a paused queue runs until it is cancelled.
    admin("SendMessage", r#""QueueUrl":"busy","MessageBody":"x""#);
    native("POST /api/queues/busy/pause");
    let task = admin("StartMessageMoveTask", r#""SourceArn":"busy""#)["TaskHandle"].to_string();
    let handle =
        admin("ReceiveMessage", r#""VisibilityTimeout":600"#)["Messages"][0]["ReceiptHandle"]
            .to_string();

    let before = native("GET /api/export");
    for is_allowed in [false, true] {
        assert_eq!(native("GET /api/export"), before);
        for (action, parameters, allowed) in ACTIONS {
            let parameters = parameters.replace("HANDLE", &handle).replace("TASK", &task);
            for (who, token) in
                callers.iter().filter(|(who, _)| allowed.contains(*who) == is_allowed)
            {
                let reply = act(&server, token, action, &parameters);
                assert_eq!(
                    reply.status,
                    if is_allowed { 200 } else { 403 },
                    "{who} {action}: {}",
                    reply.body
                );
            }
        }
    }
}

#[test]
fn no_action_leads_around_a_users_queues() {
    let (_dir, server, callers) = populated();
    let other = |action, parameters: &str| act(&server, &callers[4].1, action, parameters);
    other("CreateQueue", r#""QueueName":"oth-dead""#);
    other("CreateQueue", &format!(r#""QueueName":"oth",{}"#, redrive_to("oth-dead")));
    assert_eq!(other("ListQueues", "").json()["QueueUrls"].as_array().unwrap().len(), 2);
    for (action, parameters) in [
        ("CreateQueue", format!(r#""QueueName":"oth2",{}"#, redrive_to("tlq"))),
        ("SetQueueAttributes", format!(r#""QueueUrl":"oth",{}"#, redrive_to("tlq"))),
        ("StartMessageMoveTask", r#""SourceArn":"oth-dead","DestinationArn":"tlq""#.into()),
    ] {
        assert_eq!(other(action, &parameters).status, 403, "{action}");
    }

    // A dead letter's source is just a header, which its sender can forge.
    let forged = r#"{"body":"x","headers":{"x-source-queue":"tlq"}}"#;
    server.http("POST /api/queues/oth-dead/send", &[JSON, &bearer(&callers[4].1)], forged);
    other("StartMessageMoveTask", r#""SourceArn":"oth-dead""#);
    let tasks = || other("ListMessageMoveTasks", r#""SourceArn":"oth-dead""#).body;
    eventually("the task fails", || tasks().contains("may not use"));
}
