//! Translates between a queue's attributes and its settings. An attribute that is no setting is kept
//! as a label, whose name is the attribute's after `sqs:`. The queue's other labels are its tags.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use millpond::{Counts, Limit, Settings, SettingsChange, Timestamp};
use millpond_core::SchemaName;
use millpond_core::check::quote;
use serde::Deserialize;
use serde_json::json;

use super::MOST_BYTES;
use super::address::{Addresses, is_fifo, queue_in};
use super::parameters::{Scalar, number_in};
use super::refusal::{Answer, Kind, Refusal, invalid};

/// The longest that a message can be hidden, in seconds from its receive.
pub const LONGEST_VISIBILITY: u64 = 12 * 60 * 60;
pub const LONGEST_DELAY: u64 = 900;
pub const LONGEST_WAIT: u64 = 20;
const DAY: u64 = 24 * 60 * 60;
const LONGEST_RETENTION: u64 = 14 * DAY;
/// The `lease` that stands for a `VisibilityTimeout` of 0, since a queue's `lease` cannot be 0.
pub const NO_VISIBILITY: Duration = Duration::from_millis(1);
const LABEL_PREFIX: &str = "sqs:";
const MOST_TAGS: usize = 50;

const FIFO_ONLY: [&str; 3] =
    ["ContentBasedDeduplication", "DeduplicationScope", "FifoThroughputLimit"];
/// The attributes that are kept as labels, with the value of each that is not set.
const LABELLED: [(&str, &str); 11] = [
    ("MaximumMessageSize", "1048576"),
    ("ReceiveMessageWaitTimeSeconds", "0"),
    ("ContentBasedDeduplication", "false"),
    ("DeduplicationScope", "queue"),
    ("FifoThroughputLimit", "perQueue"),
    ("Policy", ""),
    ("RedriveAllowPolicy", ""),
    ("KmsMasterKeyId", ""),
    ("KmsDataKeyReusePeriodSeconds", ""),
    ("CreatedTimestamp", ""),
    ("LastModifiedTimestamp", ""),
];

/// Returns the value of an attribute that is kept as a label.
pub fn labelled<'a>(settings: &'a Settings, name: &str) -> &'a str {
    let usual = LABELLED.into_iter().find(|(known, _)| *known == name).unwrap_or_default().1;
    settings.labels.get(&format!("{LABEL_PREFIX}{name}")).map_or(usual, String::as_str)
}

pub fn tags(settings: Settings) -> impl Iterator<Item = (String, String)> {
    settings.labels.into_iter().filter(|(name, _)| !name.starts_with(LABEL_PREFIX))
}

/// Returns every attribute of a queue. One that the queue lacks is empty.
pub fn describe(
    queue: &str,
    settings: &Settings,
    counts: Counts,
    addresses: &Addresses,
) -> BTreeMap<&'static str, String> {
    let seconds = |length: Limit<Duration>, longest: u64| match length {
        Limit::Finite(NO_VISIBILITY) => "0".into(),
        Limit::Finite(length) => length.as_millis().div_ceil(1000).to_string(),
        Limit::Unlimited => longest.to_string(),
    };
    let redrive = settings.dead_letter_queue.as_ref().zip(settings.max_attempts.finite());
    let redrive = redrive.map(|(target, most)| {
        json!({"deadLetterTargetArn": addresses.arn(target), "maxReceiveCount": most}).to_string()
    });
    let mut all = BTreeMap::from([
        ("VisibilityTimeout", seconds(settings.lease, LONGEST_VISIBILITY)),
        ("DelaySeconds", seconds(settings.delay.into(), LONGEST_DELAY)),
        ("MessageRetentionPeriod", seconds(settings.ttl, LONGEST_RETENTION)),
        ("RedrivePolicy", redrive.unwrap_or_default()),
        ("FifoQueue", if is_fifo(queue) { "true" } else { "" }.into()),
        // millpond encrypts nothing, and so never says that it does.
        ("SqsManagedSseEnabled", "false".into()),
        ("QueueArn", addresses.arn(queue)),
        ("ApproximateNumberOfMessages", counts.ready.to_string()),
        ("ApproximateNumberOfMessagesNotVisible", counts.leased.to_string()),
        ("ApproximateNumberOfMessagesDelayed", counts.scheduled.to_string()),
    ]);
    for (name, _) in LABELLED {
        let applies = is_fifo(queue) || !FIFO_ONLY.contains(&name);
        all.insert(name, if applies { labelled(settings, name) } else { "" }.into());
    }
    all
}

pub fn unknown(name: &str) -> Refusal {
    Kind::InvalidAttributeName
        .because(format!("{} is not an attribute that this queue takes", quote(name)))
}

/// A change to one queue, as it is put together.
pub struct Draft<'a> {
    queue: &'a str,
    change: SettingsChange,
    labels: BTreeMap<String, String>,
    /// The dead-letter queue that the change names, which has to exist.
    pub dead_letter_queue: Option<String>,
}

impl<'a> Draft<'a> {
    pub fn over(queue: &'a str, settings: &Settings) -> Self {
        let labels = settings.labels.clone();
        Self { queue, change: SettingsChange::new(), labels, dead_letter_queue: None }
    }

    /// Returns the draft of a new queue, which behaves as SQS's do whatever the server's `[defaults]`.
    pub fn of_new(queue: &'a str) -> Self {
        let seconds = Duration::from_secs;
        let change = SettingsChange::new()
            .lease(seconds(30))
            .timeout(seconds(LONGEST_VISIBILITY))
            .max_attempts(Limit::Unlimited)
            .dead_letter_queue(None)
            .backoff(Duration::ZERO, Duration::ZERO)
            .delay(Duration::ZERO)
            .ttl(seconds(4 * DAY))
            .keep_dead(seconds(LONGEST_RETENTION))
            .keep_last(0);
        let change = match is_fifo(queue) {
            true => change.key_concurrency(1).dedupe_window(seconds(5 * 60)),
            // A share of ten lets a receive get a full batch from a single tenant.
            false => change.key_concurrency(Limit::Unlimited).key_share(10),
        };
        let mut draft = Self { queue, change, labels: BTreeMap::new(), dead_letter_queue: None };
        draft.set_to_now("CreatedTimestamp");
        draft.set_to_now("LastModifiedTimestamp");
        draft
    }

    pub fn to_change(&self) -> SettingsChange {
        self.change.clone().labels(self.labels.clone())
    }

    pub fn set_to_now(&mut self, name: &str) {
        self.label(name, (Timestamp::from(SystemTime::now()).unix_millis() / 1000).to_string());
    }

    pub fn set(&mut self, name: &str, value: &str) -> Answer<()> {
        let refuse = |message| Kind::InvalidAttributeValue.because(message);
        let number = |range| number_in(name, value, range).map_err(refuse);
        let seconds = |range| number(range).map(Duration::from_secs);
        let one_of = |choices: [&'static str; 2]| {
            let found = choices.into_iter().find(|choice| choice.eq_ignore_ascii_case(value));
            found.ok_or_else(|| {
                refuse(format!("`{name}` is {}; give {}", quote(value), choices.join(" or ")))
            })
        };
        let change = self.change.clone();
        match name {
            _ if FIFO_ONLY.contains(&name) && !is_fifo(self.queue) => return Err(unknown(name)),
            "VisibilityTimeout" => {
                self.change = change.lease(seconds(0..=LONGEST_VISIBILITY)?.max(NO_VISIBILITY));
            }
            "DelaySeconds" => self.change = change.delay(seconds(0..=LONGEST_DELAY)?),
            "MessageRetentionPeriod" => self.change = change.ttl(seconds(60..=LONGEST_RETENTION)?),
            "RedrivePolicy" if value.is_empty() => {
                self.change = change.dead_letter_queue(None).max_attempts(Limit::Unlimited);
            }
            "RedrivePolicy" => {
                let (target, most) = self.read_redrive_policy(value)?;
                self.change = change.dead_letter_queue(Some(&target)).max_attempts(most);
                self.dead_letter_queue = Some(target);
            }
            "FifoQueue" if (one_of(["true", "false"])? == "true") != is_fifo(self.queue) => {
                return Err(refuse("`FifoQueue` cannot change; create another queue".into()));
            }
            "FifoQueue" => {}
            "MaximumMessageSize" => self.label(name, number(1024..=MOST_BYTES as u64)?.to_string()),
            "ReceiveMessageWaitTimeSeconds" => {
                self.label(name, number(0..=LONGEST_WAIT)?.to_string())
            }
            "KmsDataKeyReusePeriodSeconds" => self.label(name, number(60..=DAY)?.to_string()),
            "ContentBasedDeduplication" | "SqsManagedSseEnabled" => {
                self.label(name, one_of(["true", "false"])?.into());
            }
            "DeduplicationScope" => self.label(name, one_of(["queue", "messageGroup"])?.into()),
            "FifoThroughputLimit" => {
                self.label(name, one_of(["perQueue", "perMessageGroupId"])?.into())
            }
            "Policy" | "RedriveAllowPolicy" if !value.is_empty() && !is_json_object(value) => {
                return Err(refuse(format!("`{name}` is not a JSON object")));
            }
            "Policy" | "RedriveAllowPolicy" | "KmsMasterKeyId" => self.label(name, value.into()),
            _ => return Err(unknown(name)),
        }
        Ok(())
    }

    /// Sets the label of an attribute, or removes it if `value` is empty.
    fn label(&mut self, name: &str, value: String) {
        let name = format!("{LABEL_PREFIX}{name}");
        match value.is_empty() {
            true => self.labels.remove(&name),
            false => self.labels.insert(name, value),
        };
    }

    fn read_redrive_policy(&self, json: &str) -> Answer<(String, u32)> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase", deny_unknown_fields)]
        struct Policy {
            dead_letter_target_arn: String,
            max_receive_count: Scalar,
        }
        let policy: Policy = serde_json::from_str(json).map_err(|_| {
            invalid("`RedrivePolicy` has to be JSON with just `deadLetterTargetArn` and `maxReceiveCount`")
        })?;
        let most =
            number_in("maxReceiveCount", &policy.max_receive_count.0, 1..=1000).map_err(invalid)?;
        let target = queue_in(&policy.dead_letter_target_arn)?;
        if is_fifo(&target) != is_fifo(self.queue) {
            return Err(invalid(
                "a queue and its dead-letter queue have to be both FIFO, or neither",
            ));
        } else if SchemaName::is_none(&target) {
            return Err(invalid("a dead-letter queue cannot be named \"none\"; choose another"));
        }
        Ok((target, most as u32))
    }

    pub fn tag(&mut self, tags: &BTreeMap<String, Scalar>) -> Answer<()> {
        for (key, Scalar(value)) in tags {
            if key.starts_with(LABEL_PREFIX)
                || key.chars().count() > 128
                || value.chars().count() > 256
            {
                return Err(invalid(format!(
                    "the tag {} needs a key of up to 128 characters that does not begin with \
                     `{LABEL_PREFIX}`, and a value of up to 256",
                    quote(key)
                )));
            }
            self.labels.insert(key.clone(), value.clone());
        }
        if self.labels.keys().filter(|name| !name.starts_with(LABEL_PREFIX)).count() > MOST_TAGS {
            return Err(invalid(format!("a queue takes at most {MOST_TAGS} tags; remove some")));
        }
        Ok(())
    }

    pub fn untag(&mut self, keys: &[String]) {
        self.labels.retain(|name, _| name.starts_with(LABEL_PREFIX) || !keys.contains(name));
    }
}

fn is_json_object(text: &str) -> bool {
    serde_json::from_str::<BTreeMap<String, serde::de::IgnoredAny>>(text).is_ok()
}

/// Logs those of the attributes that ask for protection which millpond does not give. They are accepted
/// all the same, since the tools that create queues set them as a matter of course.
pub fn warn_of_protections(queue: &str, attributes: &BTreeMap<String, Scalar>) {
    for name in [
        "Policy",
        "RedriveAllowPolicy",
        "KmsMasterKeyId",
        "KmsDataKeyReusePeriodSeconds",
        "SqsManagedSseEnabled",
    ] {
        if attributes.get(name).is_some_and(|value| !matches!(&*value.0, "" | "false")) {
            warn_of_no_effect(queue, name);
        }
    }
}

pub fn warn_of_no_effect(queue: &str, attribute: &str) {
    let reason = "millpond encrypts nothing, and only users' roles limit access";
    tracing::warn!(queue, "the SQS attribute {attribute} has no effect: {reason}");
}
