//! What ties a message to bundles and to other jobs, and its rarer overrides. Few messages have any
//! of this, so it is a tagged field each, on disk, and in side tables in memory. Members come by the
//! million, so a membership stands apart from the other links, and needs no allocation.

use std::sync::Arc;
use std::time::Duration;

use millpond_core::export::Following;
use millpond_core::internal::*;
use millpond_core::time::millis;
use millpond_core::{Backoff, Limit, Timestamp};

use super::fields::{Decoded, Malformed, Reader, Writer};
use super::numbers::{BundleNumber, Identity, TICKETS};

#[derive(Clone, Default)]
pub struct Links {
    pub timeout: Option<Limit<Duration>>,
    pub backoff: Option<Backoff>,
    pub follower: Option<Box<Follower>>,
    pub replaceable: Option<Replaceable>,
    /// On the mark of a deduplication key, the id of the message that was stored with that key.
    pub first_sent: Option<Identity>,
}

/// A bundle as a follower names it. The name is kept too, since the job can outlive the bundle.
#[derive(Clone)]
pub struct BundleName {
    pub number: BundleNumber,
    pub name: Arc<str>,
}

#[derive(Clone, Copy)]
pub struct Membership {
    pub bundle: BundleNumber,
    /// The number that orders the bundle's members, as they were sent.
    pub position: u64,
    /// Whether the job has moved to a dead-letter queue. It is then dead to its bundle, whatever
    /// happens to it there.
    pub is_dead_letter: bool,
}

#[derive(Clone)]
pub struct Follower {
    pub bundles: Vec<BundleName>,
    /// The ticket that the job was sent with, which orders the followers of a bundle.
    pub ticket: u64,
    pub takes_any: bool,
    pub stage: Following,
    /// When the job's own delay ends.
    pub not_before: Timestamp,
    /// The length of that delay, unless the sender named its end. It lets the delay be rewound.
    pub delay: Option<Duration>,
}

#[derive(Clone, Copy)]
pub struct Replaceable {
    /// The hash of the job's key and task.
    pub subject: Identity,
    /// When the first of the jobs that this one has replaced was sent, or else this one.
    pub since: Timestamp,
}

const TIMEOUT: u8 = 1;
const BACKOFF: u8 = 2;
const MEMBER: u8 = 3;
const FOLLOWER: u8 = 4;
const REPLACEABLE: u8 = 5;
const FIRST_SENT: u8 = 6;

/// The stages of a follower, in the order of their numbers in the journal.
const STAGES: [Following; 3] = [Following::Released, Following::Waiting, Following::Forgiving];

impl Links {
    /// Returns the bundles that the job follows.
    pub fn followed(&self) -> &[BundleName] {
        self.follower.as_ref().map_or(&[], |follower| &follower.bundles)
    }

    /// Returns the links as a job keeps them: `None` if there are none.
    #[inline]
    pub fn shared(self) -> Option<Arc<Self>> {
        let is_empty = matches!(
            self,
            Self {
                timeout: None,
                backoff: None,
                follower: None,
                replaceable: None,
                first_sent: None
            }
        );
        (!is_empty).then(|| self.into())
    }

    /// Returns the most bytes that links with the bundles of these names add to a record.
    pub fn bound<'a>(names: impl Iterator<Item = &'a str>) -> usize {
        128 + names.map(|name| name.len() + 12).sum::<usize>()
    }
}

impl Writer<'_> {
    pub(super) fn links(&mut self, member: Option<(Membership, &str)>, links: Option<&Links>) {
        if let Some((Membership { bundle, position, is_dead_letter }, name)) = member {
            self.field(MEMBER, |out| {
                out.number(bundle.0).text(name).number(position).byte(is_dead_letter.into());
            });
        }
        if let Some(links) = links {
            self.other_links(links);
        }
        self.end_fields();
    }

    fn other_links(&mut self, links: &Links) {
        if links.timeout.is_some() {
            self.field(TIMEOUT, |out| _ = out.limit(links.timeout, millis));
        }
        if let Some(Backoff { min, max, .. }) = links.backoff {
            self.field(BACKOFF, |out| _ = out.number(millis(min)).number(millis(max)));
        }
        if let Some(follower) = &links.follower {
            self.field(FOLLOWER, |out| {
                out.number(follower.ticket).byte(follower.takes_any.into());
                out.stage(follower.stage).time(follower.not_before);
                out.number(follower.delay.map_or(0, |delay| millis(delay) + 1));
                for bundle in &follower.bundles {
                    out.number(bundle.number.0).text(&bundle.name);
                }
            });
        }
        if let Some(Replaceable { subject, since }) = links.replaceable {
            self.field(REPLACEABLE, |out| _ = out.bytes(&subject.0).time(since));
        }
        if let Some(id) = links.first_sent {
            self.field(FIRST_SENT, |out| _ = out.bytes(&id.0));
        }
    }

    pub(super) fn stage(&mut self, stage: Following) -> &mut Self {
        self.byte(STAGES.iter().position(|known| *known == stage).expect("all are listed") as u8)
    }
}

/// A job's membership, with the name of its bundle, and its other links.
type Linked<'a> = (Option<(Membership, &'a str)>, Option<Arc<Links>>);

impl<'a> Reader<'a> {
    pub(super) fn links(&mut self) -> Decoded<Linked<'a>> {
        let (mut member, mut links) = (None, Links::default());
        self.fields(|tag, mut value| {
            match tag {
                TIMEOUT => links.timeout = value.limit(Duration::from_millis)?,
                BACKOFF => {
                    let min = Duration::from_millis(value.number()?);
                    let max = Duration::from_millis(value.number()?).max(min);
                    links.backoff = Some(BackoffFields { min, max }.build());
                }
                MEMBER => {
                    let (bundle, name) = (BundleNumber(value.ticket()?), value.text()?);
                    let (position, is_dead_letter) = (value.number()?, value.byte()? != 0);
                    member = Some((Membership { bundle, position, is_dead_letter }, name));
                }
                FOLLOWER => links.follower = Some(value.follower()?.into()),
                REPLACEABLE => {
                    let subject = Identity(value.array()?);
                    links.replaceable = Some(Replaceable { subject, since: value.time()? });
                }
                FIRST_SENT => links.first_sent = Some(Identity(value.array()?)),
                _ => return Err(Malformed),
            }
            Ok(())
        })?;
        Ok((member, links.shared()))
    }

    pub(super) fn stage(&mut self) -> Decoded<Following> {
        STAGES.get(usize::from(self.byte()?)).copied().ok_or(Malformed)
    }

    #[inline(always)]
    pub(super) fn ticket(&mut self) -> Decoded<u64> {
        Some(self.number()?).filter(|ticket| *ticket < TICKETS).ok_or(Malformed)
    }

    fn follower(&mut self) -> Decoded<Follower> {
        Ok(Follower {
            ticket: self.ticket()?,
            takes_any: self.byte()? != 0,
            stage: self.stage()?,
            not_before: self.time()?,
            delay: self.number()?.checked_sub(1).map(Duration::from_millis),
            bundles: std::iter::from_fn(|| (!self.0.is_empty()).then(|| self.bundle_name()))
                .collect::<Decoded<_>>()?,
        })
    }

    fn bundle_name(&mut self) -> Decoded<BundleName> {
        Ok(BundleName { number: BundleNumber(self.ticket()?), name: self.text()?.into() })
    }
}
