//! The actions that create, list, change and delete queues.

use std::collections::BTreeMap;

use millpond::{Counts, Purge, Queue, Settings};
use millpond_core::Amendment;
use millpond_core::check::quote;
use millpond_core::internal::*;
use millpond_core::operations::{
    AmendQueue, CreateQueue, DeleteQueue, PurgeMessages, ShowSettings,
};
use serde::Deserialize;
use serde_json::Value;

use super::Call;
use super::address::is_fifo;
use super::parameters::{Scalar, is_plain_name, missing, number, required};
use super::queue_attributes::{Draft, describe, tags, unknown, warn_of_protections};
use super::refusal::{Answer, Kind, Refusal, invalid};
use super::reply::Reply;
use crate::access::Right;

/// The most queues in a page of a listing.
const PAGE: u64 = 1000;

type Pairs = BTreeMap<String, Scalar>;

/// The parameters of all actions in this file.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Input {
    queue_url: Option<String>,
    queue_name: Option<String>,
    queue_name_prefix: Option<String>,
    attributes: Option<Pairs>,
    attribute_names: Option<Vec<String>>,
    #[serde(alias = "tags")]
    tags: Option<Pairs>,
    tag_keys: Option<Vec<String>>,
    max_results: Option<Scalar>,
    next_token: Option<String>,
}

impl Call<'_> {
    /// Reads the parameters of an action that takes a `QueueUrl`, and returns that queue's name too.
    fn queue_and_input(&self) -> Answer<(String, Input)> {
        let input: Input = self.read()?;
        Ok((self.queue(input.queue_url.as_deref())?, input))
    }

    fn url_reply(&self, queue: &str) -> Answer<Reply> {
        self.reply(|out| out.text("QueueUrl", &self.addresses.url(queue)))
    }

    pub(super) async fn create_queue(&self) -> Answer<Reply> {
        let Input { queue_name, attributes, tags, .. } = self.read()?;
        let queue = required("QueueName", queue_name)?;
        let (attributes, tags) = (attributes.unwrap_or_default(), tags.unwrap_or_default());
        check_new_name(&queue, &attributes)?;
        self.caller.require_on(Right::Send, &queue)?;
        let fill = |draft: &mut Draft| {
            attributes.iter().try_for_each(|(name, value)| draft.set(name, &value.0))?;
            draft.tag(&tags)
        };
        let mut new = Draft::of_new(&queue);
        fill(&mut new)?;
        self.check_dead_letter_queue(&new).await?;
        // A queue that exists can be deleted before it is read, and is then created after all.
        let present = loop {
            if self.caller.call(CreateQueue::new(&queue, new.to_change())).await? {
                self.app.profiles.forget(&queue);
                warn_of_protections(&queue, &attributes);
                return self.url_reply(&queue);
            }
            match self.caller.settings(&queue).await.map_err(Refusal::from) {
                Err(gone) if gone.kind == Kind::QueueDoesNotExist => {}
                settings => break settings?,
            }
        };
        let mut wanted = Draft::over(&queue, &present);
        fill(&mut wanted)?;
        match self.first_difference(&queue, wanted.to_change().applied_to(&present)?, present) {
            None => self.url_reply(&queue),
            Some(name) => Err(Kind::QueueNameExists.because(format!(
                "queue {queue:?} exists with a different value for {name}; give the same, or change it first"
            ))),
        }
    }

    /// Returns the first attribute in which two sets of settings differ, or else whether their tags do.
    fn first_difference(
        &self,
        queue: &str,
        one: Settings,
        other: Settings,
    ) -> Option<&'static str> {
        let [ours, theirs] =
            [&one, &other].map(|it| describe(queue, it, Counts::default(), &self.addresses));
        // Two policies that differ only in their spaces or their order are the same.
        let meaning = |text: &str| serde_json::from_str(text).unwrap_or_else(|_| Value::from(text));
        let differing = ours.iter().find(|(name, value)| meaning(value) != meaning(&theirs[*name]));
        differing.map(|(name, _)| *name).or((!tags(one).eq(tags(other))).then_some("a tag"))
    }

    async fn check_dead_letter_queue(&self, draft: &Draft<'_>) -> Answer<()> {
        let Some(target) = &draft.dead_letter_queue else { return Ok(()) };
        let found = self.caller.settings(target).await.map_err(Refusal::from);
        found.map(drop).map_err(|it| it.about("deadLetterTargetArn", Kind::InvalidParameterValue))
    }

    /// Makes the changes that `edit` drafts from a queue's settings. It starts again if another change
    /// comes in between, since a change replaces all labels.
    pub(super) async fn amend(
        &self,
        queue: &str,
        edit: impl Fn(&mut Draft, &Settings) -> Answer<()>,
    ) -> Answer<Reply> {
        self.caller.require_on(Right::Manage, queue)?;
        loop {
            let seen = self.caller.settings(queue).await?;
            let mut draft = Draft::over(queue, &seen);
            edit(&mut draft, &seen)?;
            self.check_dead_letter_queue(&draft).await?;
            let amendment = Amendment { seen, change: draft.to_change() };
            let is_done = self.caller.call(AmendQueue::new(queue, amendment)).await;
            self.app.profiles.forget(queue);
            if is_done? {
                return Ok(None);
            }
        }
    }

    pub(super) async fn get_url(&self) -> Answer<Reply> {
        let queue = required("QueueName", self.read::<Input>()?.queue_name)?;
        self.caller.settings(&queue).await?;
        self.url_reply(&queue)
    }

    pub(super) async fn delete_queue(&self) -> Answer<Reply> {
        let (queue, _) = self.queue_and_input()?;
        self.caller.call(DeleteQueue::new(&queue)).await?;
        self.app.profiles.forget(&queue);
        self.app.moves.forget(&queue);
        Ok(None)
    }

    pub(super) async fn purge(&self) -> Answer<Reply> {
        let (queue, _) = self.queue_and_input()?;
        self.caller.call(PurgeMessages::new(&queue, Purge::All)).await?;
        Ok(None)
    }

    pub(super) async fn get_attributes(&self) -> Answer<Reply> {
        let (name, input) = self.queue_and_input()?;
        let queue = self.caller.queue_to_send_to(&name).await?;
        let mut all = describe(&name, &queue.settings, queue.counts, &self.addresses);
        let asked = input.attribute_names.unwrap_or_default();
        if let Some(name) = asked.iter().find(|it| *it != "All" && !all.contains_key(it.as_str())) {
            return Err(unknown(name));
        }
        all.retain(|name, value| {
            !value.is_empty() && asked.iter().any(|it| it == name || it == "All")
        });
        self.reply(|out| out.attributes(all))
    }

    pub(super) async fn set_attributes(&self) -> Answer<Reply> {
        let (queue, input) = self.queue_and_input()?;
        let attributes =
            input.attributes.filter(|it| !it.is_empty()).ok_or_else(|| missing("Attributes"))?;
        let changed = self.amend(&queue, |draft, _| {
            draft.set_to_now("LastModifiedTimestamp");
            attributes.iter().try_for_each(|(name, value)| draft.set(name, &value.0))
        });
        changed.await.inspect(|_| warn_of_protections(&queue, &attributes))
    }

    pub(super) async fn tag(&self) -> Answer<Reply> {
        let (queue, input) = self.queue_and_input()?;
        let tags = input.tags.filter(|it| !it.is_empty()).ok_or_else(|| missing("Tags"))?;
        self.amend(&queue, |draft, _| draft.tag(&tags)).await
    }

    pub(super) async fn untag(&self) -> Answer<Reply> {
        let (queue, input) = self.queue_and_input()?;
        let keys = input.tag_keys.filter(|it| !it.is_empty()).ok_or_else(|| missing("TagKeys"))?;
        let untag = |draft: &mut Draft, _: &Settings| {
            draft.untag(&keys);
            Ok(())
        };
        self.amend(&queue, untag).await
    }

    pub(super) async fn list_tags(&self) -> Answer<Reply> {
        let (queue, _) = self.queue_and_input()?;
        let all = tags(self.caller.call(ShowSettings::new(&queue)).await?);
        self.reply(|out| out.map(["Tags", "Tag", "Key"], all, |out, value| out.string(&value)))
    }

    pub(super) async fn list_queues(&self) -> Answer<Reply> {
        let input: Input = self.read()?;
        let prefix = input.queue_name_prefix.as_deref().unwrap_or_default();
        self.list("QueueUrls", &input, prefix, |_| true).await
    }

    pub(super) async fn list_sources(&self) -> Answer<Reply> {
        let (target, input) = self.queue_and_input()?;
        self.caller.call(ShowSettings::new(&target)).await?;
        self.list("queueUrls", &input, "", |queue| is_source_of(&target, queue)).await
    }

    /// Replies with a page of queues' URLs, as the member `member`.
    async fn list(
        &self,
        member: &'static str,
        input: &Input,
        prefix: &str,
        is_wanted: impl Fn(&Queue) -> bool,
    ) -> Answer<Reply> {
        let most = number("MaxResults", &input.max_results, 1..=PAGE)?.unwrap_or(PAGE) as usize;
        let after = input.next_token.as_deref().unwrap_or_default();
        let mut names = self.find_queues(prefix, after, most + 1, is_wanted).await?;
        let next = names.get(most).map(|_| names[most - 1].clone());
        names.truncate(most);
        self.reply(|out| {
            out.list([member, "QueueUrl"], &names, |out, name| {
                out.string(&self.addresses.url(name))
            });
            out.text("NextToken", &next.unwrap_or_default());
        })
    }

    /// Returns the first `most` names after `after` that have this prefix, and whose queues are wanted.
    pub(super) async fn find_queues(
        &self,
        prefix: &str,
        after: &str,
        most: usize,
        is_wanted: impl Fn(&Queue) -> bool,
    ) -> Answer<Vec<String>> {
        let mut names = Vec::new();
        let mut next = Some(just_before(prefix).max(after.into()));
        while let Some(after) = next.take_if(|_| names.len() < most) {
            let page = self.caller.queues_to_send_to(&after, PAGE as usize).await?;
            next = page.next.filter(|last| last.starts_with(prefix) || **last < *prefix);
            let found =
                page.items.into_iter().filter(|it| it.name.starts_with(prefix) && is_wanted(it));
            names.extend(found.map(|queue| queue.name));
        }
        names.truncate(most);
        Ok(names)
    }
}

pub fn is_source_of(target: &str, queue: &Queue) -> bool {
    queue.settings.dead_letter_queue.as_deref() == Some(target) && queue.name != target
}

/// Returns a text that sorts before all names with this prefix, and after nearly all earlier ones.
fn just_before(prefix: &str) -> String {
    let mut before = prefix.to_owned();
    if let Some(last @ '!'..='~') = before.pop() {
        before.extend([char::from(last as u8 - 1), char::MAX]);
    }
    before
}

fn check_new_name(queue: &str, attributes: &Pairs) -> Answer<()> {
    let says_fifo = attributes.get("FifoQueue").is_some_and(|it| it.0.eq_ignore_ascii_case("true"));
    let rule = if queue.len() > 80 || !is_plain_name(queue.strip_suffix(".fifo").unwrap_or(queue)) {
        "use 1 to 80 letters, digits, hyphens and underscores"
    } else if says_fifo != is_fifo(queue) {
        "a name ends in .fifo if the attribute `FifoQueue` is true, and only then"
    } else {
        return Ok(());
    };
    Err(invalid(format!("`QueueName` is {}; {rule}", quote(queue))))
}
