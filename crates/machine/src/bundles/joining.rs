//! Checks the members and followers of a commit, and ties them to their bundles.

use std::collections::{BTreeMap, BTreeSet};
use std::iter::repeat;

use hashbrown::HashMap;
use millpond_core::check::MAX_BUNDLE_QUEUES;
use millpond_core::internal::*;
use millpond_core::{Bundle, Commit, NewMessage, Result};

use super::state::{BundleState, Phase};
use crate::journal::bundle_record::{BundleHead, BundleRecord};
use crate::journal::links::BundleName;
use crate::journal::numbers::BundleNumber;
use crate::journal::record::{Record, bound};
use crate::queues::fates::{Fate, Foresight};
use crate::{Context, Machine};

/// What a commit that has passed its checks does to bundles.
#[derive(Default)]
pub struct BundlePlan<'a> {
    /// The names under which a new bundle begins.
    new: BTreeSet<&'a str>,
    /// The bytes to reserve for the bundles' heads.
    pub bytes: usize,
}

impl Machine {
    /// Refuses a commit that breaks a rule of bundles, and otherwise says what it does to them.
    pub(crate) fn plan_bundles<'a>(
        &self,
        commit: &'a Commit,
        foresight: &Foresight,
    ) -> Result<BundlePlan<'a>> {
        // A batch's jobs mostly have the same ties, and then one of them stands for all.
        let mut sends = Vec::<(&str, &NewMessage, Fate)>::new();
        for ((queue, job), &fate) in commit.addressed().zip(&foresight.fates) {
            let is_like_last = sends.last().is_some_and(|&(last_queue, last, last_fate)| {
                let (own, other) = (job.options(), last.options());
                (fate.is_stored() && last_fate.is_stored() && queue == last_queue)
                    && (own.bundle == other.bundle && own.after == other.after)
            });
            sends.extend((!is_like_last).then_some((queue, job, fate)));
        }
        let mut plan = BundlePlan::default();
        let closing = self.open_jobs_that_end(foresight);
        // A bundle is over once it has had a follower, and all its jobs have ended.
        let is_over = |(number, bundle): (_, &BundleState)| {
            let open = bundle.counts.open() as i64 - closing.get(&number).unwrap_or(&0);
            open == 0 && bundle.head.is_followed && !bundle.head.is_importing
        };
        let new_jobs = || sends.iter().filter(|(.., fate)| fate.is_stored()).map(|(_, job, _)| job);
        let joined = new_jobs().filter_map(|job| job.options().bundle.as_deref());
        plan.new.extend(joined.filter(|name| self.bundles.find(name).is_none_or(is_over)));
        // Returns the bundle that a name will stand for, unless that is a new one.
        let existing = |name: &str| self.bundles.find(name).filter(|_| !plan.new.contains(name));

        for (_, message, fate) in &sends {
            let Some(name) = &message.options().bundle else { continue };
            let is_member = match *fate {
                Fate::New | Fate::Replacing => true,
                Fate::Repeat(first) => first.options().bundle.as_ref() == Some(name),
                Fate::Known(slot) => (self.memberships.get(slot).zip(existing(name)))
                    .is_some_and(|(member, (number, _))| member.bundle == number),
            };
            if !is_member {
                let id = message.parts().id.as_deref().unwrap_or_default();
                return Err(Bundle::foreign_duplicate(id, name));
            }
        }
        let is_unknown = |name: &&str| existing(name).is_none() && !plan.new.contains(name);
        let ties =
            || sends.iter().flat_map(|(queue, job, _)| job.options().bundles().zip(repeat(*queue)));
        if let Some(name) = ties().map(|(name, _)| name).find(is_unknown) {
            return Err(Bundle::not_found(name));
        }

        let mut queues = BTreeMap::<&str, BTreeSet<&str>>::new();
        for (name, queue) in ties() {
            queues.entry(name).or_default().insert(queue);
        }
        let mut bytes = 0;
        for (name, mut all) in queues {
            // The head is written for each new queue, for its first follower, and when it begins.
            let writes = all.len() + 2;
            all.extend(
                existing(name).iter().flat_map(|(_, it)| &it.head.queues).map(String::as_str),
            );
            if all.len() > MAX_BUNDLE_QUEUES {
                return Err(Bundle::too_many_queues(name));
            }
            bytes += bound::MOVE + writes * bound::bundle(name, all.into_iter());
        }

        let mut waits = BTreeMap::<&str, BTreeSet<&str>>::new();
        for options in new_jobs().map(|job| job.options()) {
            for (awaited, own) in options.after.iter().zip(options.bundle.iter().cycle()) {
                waits.entry(awaited).or_default().insert(own);
            }
        }
        self.refuse_circles(&waits, |name| existing(name).map(|(number, _)| number))?;
        Ok(BundlePlan { bytes, ..plan })
    }

    /// Returns by how many the commit's settlements lower each bundle's count of open jobs.
    fn open_jobs_that_end(&self, foresight: &Foresight) -> HashMap<BundleNumber, i64> {
        let mut closing = HashMap::new();
        for (&slot, &ends) in &foresight.endings {
            let was_open = Phase::of(&self.entries[slot]).is_open();
            let own = self.memberships.get(slot).filter(|member| !member.is_dead_letter);
            let followed = self.links.get(slot).into_iter().flat_map(|links| links.followed());
            for number in followed.map(|it| it.number).chain(own.map(|member| member.bundle)) {
                *closing.entry(number).or_default() += i64::from(was_open) - i64::from(!ends);
            }
        }
        closing
    }

    /// Refuses new waits that would make a job wait for itself. `new` has, for a bundle's name, the
    /// bundles that are to get a member which waits for it.
    ///
    /// The search goes from a bundle to those that wait for it. So adding a step to the end of a
    /// chain costs the same however long the chain is.
    fn refuse_circles<'a>(
        &'a self,
        new: &BTreeMap<&'a str, BTreeSet<&'a str>>,
        number_of: impl Fn(&str) -> Option<BundleNumber>,
    ) -> Result<()> {
        let waiting_for = |name: &str| {
            let pairs = number_of(name).into_iter().flat_map(|number| {
                self.bundles
                    .waits
                    .range((number, BundleNumber(0))..=(number, BundleNumber(u64::MAX)))
            });
            let old = pairs.filter_map(|((_, own), _)| {
                let name = &*self.bundles.by_number.get(own)?.head.name;
                number_of(name).map(|_| name)
            });
            old.chain(new.get(name).into_iter().flatten().copied()).collect::<Vec<_>>()
        };
        // Each bundle that the search has reached, and whether it is on the present path.
        let mut reached = HashMap::new();
        let mut path = vec![(None, new.values().flatten().copied().collect::<Vec<_>>())];
        while let Some((current, next)) = path.last_mut() {
            let Some(name) = next.pop() else {
                reached.extend(current.map(|name| (name, false)));
                path.pop();
                continue;
            };
            match reached.get(name) {
                Some(true) => return Err(Bundle::circular()),
                Some(false) => {}
                None => {
                    reached.insert(name, true);
                    path.push((Some(name), waiting_for(name)));
                }
            }
        }
        Ok(())
    }

    /// Begins the plan's new bundles, in place of any that have had their names.
    pub(crate) fn begin_bundles(&mut self, cx: &mut Context, plan: BundlePlan) {
        for name in plan.new {
            if let Some((number, _)) = self.bundles.find(name) {
                self.emit(cx, Record::Bundle(BundleRecord::Deleted { number }));
            }
            let head = BundleHead {
                name: name.into(),
                created_at: cx.now,
                queues: Vec::new(),
                is_followed: false,
                is_importing: false,
                ended_at: None,
            };
            let number = BundleNumber(self.take_ticket());
            self.save_bundle(cx, number, head);
        }
    }

    /// Notes that a job of `queue` is about to join or follow a bundle, which has to exist.
    pub(crate) fn enter_bundle(
        &mut self,
        cx: &mut Context,
        name: &str,
        queue: &str,
        follows: bool,
    ) -> BundleName {
        let (number, bundle) = self.bundles.find(name).expect("the commit's plan has checked it");
        let name = bundle.head.name.clone();
        let listed = bundle.head.queues.binary_search_by(|other| other.as_str().cmp(queue));
        if listed.is_err()
            || (follows && !bundle.head.is_followed)
            || bundle.head.ended_at.is_some()
        {
            let mut head = BundleHead { ended_at: None, ..bundle.head.clone() };
            head.is_followed |= follows;
            if let Err(index) = listed {
                head.queues.insert(index, queue.into());
            }
            self.save_bundle(cx, number, head);
        }
        BundleName { number, name }
    }
}
