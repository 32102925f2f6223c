//! Puts back the messages and schemas that an import brings.

use std::sync::Arc;

use millpond_core::export::{ExportedStatus, Following};
use millpond_core::internal::*;
use millpond_core::{NewMessage, Result, Schema, State, Timestamp};

use crate::journal::Purpose;
use crate::journal::links::{Follower, Links, Membership, Replaceable};
use crate::journal::numbers::Id;
use crate::journal::record::{
    Content, Expiry, Flags, Lease, Overrides, Record, SchemaRecord, Status, bound,
};
use crate::queues::replacing::subject_of;
use crate::{Context, Machine};

impl Machine {
    /// Stores the imported messages whose ids the queue does not know, behind those that it has,
    /// and counts them. Limits and schemas are for new messages, and do not apply.
    pub fn restore(
        &mut self,
        cx: &mut Context,
        name: &str,
        messages: &[(NewMessage, ExportedStatus)],
    ) -> Result<u64> {
        let queue = self.existing(name)?;
        self.catch_up(cx, queue)?;
        let bytes = messages.iter().map(|(message, exported)| {
            let worker = exported.lease.as_ref().and_then(|lease| lease.worker.as_ref());
            bound::stored(message)
                + bound::story(&exported.story)
                + worker.into_iter().chain(&exported.last_error).map(String::len).sum::<usize>()
        });
        cx.journal.reserve(bytes.sum(), Purpose::Grow)?;
        let mut count = 0;
        for (message, exported) in messages {
            let Some(id) =
                message.parts().id.as_deref().filter(|id| self.lookup(queue, id).is_none())
            else {
                continue;
            };
            let slot = self.entries.vacant();
            let mut status = self.status_for(exported, cx.now);
            let is_finished = matches!(status.state, State::Done | State::Canceled);
            let keeps_last = self.queues[&queue].settings.keep_last != 0.into();
            status.flags.set(Flags::RECENT, is_finished && keeps_last && !exported.is_remembered);
            let member = (message.options().bundle.as_deref())
                .map(|name| (self.membership_for(name, exported), name));
            let links = self.links_for(message, exported, status.ticket);
            let record = Record::Stored {
                slot,
                queue,
                id: Id::Chosen(id),
                key: message.parts().key.as_deref(),
                priority: message.parts().priority,
                overrides: Overrides {
                    max_attempts: message.parts().max_attempts,
                    lease: message.parts().lease,
                },
                status,
                member,
                links,
                is_copy: false,
            };
            self.emit_with(cx, record, Content::New { message, created_at: exported.created_at });
            if !exported.is_remembered {
                self.retell(cx, slot, &exported.story);
            }
            count += 1;
        }
        self.after_change(cx, queue);
        Ok(count)
    }

    fn status_for<'a>(&mut self, exported: &'a ExportedStatus, now: Timestamp) -> Status<'a> {
        let ticket = self.take_ticket();
        let mut flags = Flags::default();
        flags.set(Flags::REMEMBERED, exported.is_remembered);
        flags.set(Flags::HELD, exported.is_held);
        flags.set(Flags::UNANSWERED, exported.is_suspect);
        let lease = exported.lease.as_ref().map(|lease| {
            self.next_token = self.next_token.wrapping_add(1);
            let worker = lease.worker.as_deref().map(Into::into);
            let extensions = lease.extensions;
            Arc::new(Lease {
                token: self.next_token,
                leased_at: lease.at,
                length: lease.length.0,
                extensions,
                worker,
            })
        });
        let is_parked =
            exported.state == State::Scheduled && exported.links.following != Following::Released;
        Status {
            state: exported.state,
            flags,
            time: match exported.time {
                _ if is_parked => Timestamp::NEVER,
                None if lease.is_some() => Timestamp::NEVER,
                time => time.unwrap_or(now),
            },
            ticket,
            attempts: exported.attempt,
            place: exported.is_in_line.then_some(ticket),
            expiry: exported.expires_at.map(|at| Expiry { at, from: exported.ttl_from }),
            wait: None,
            lease,
            error: exported.last_error.as_deref().filter(|_| !exported.is_remembered),
        }
    }

    fn membership_for(&mut self, bundle: &str, exported: &ExportedStatus) -> Membership {
        let is_gone =
            exported.is_remembered || matches!(exported.state, State::Done | State::Canceled);
        let position = exported.links.position.unwrap_or_default();
        // A member has one job at most, and none once it is done.
        let bundle = self.imported_bundle(bundle, |machine, number| {
            let member =
                exported.links.position.and(machine.bundles.members.get(&(number, position)));
            member.is_some_and(|it| is_gone || (it.slot.is_none() && !it.is_done))
        });
        let is_dead_letter = exported.links.is_dead_letter;
        Membership { bundle: bundle.number, position, is_dead_letter }
    }

    fn links_for(
        &mut self,
        message: &NewMessage,
        exported: &ExportedStatus,
        ticket: u64,
    ) -> Option<Arc<Links>> {
        let (options, state) = (message.options(), exported.state);
        let follower = (!options.after.is_empty()).then(|| Follower {
            bundles: options
                .after
                .iter()
                .map(|name| self.imported_bundle(name, |_, _| true))
                .collect(),
            ticket,
            takes_any: options.after_any,
            stage: exported.links.following,
            delay: None,
            not_before: exported.time.filter(|_| state == State::Scheduled).unwrap_or_default(),
        });
        let replaceable = subject_of(message).zip(exported.links.replacing_since);
        Links {
            timeout: options.timeout,
            backoff: options.backoff,
            follower: follower.map(Box::new),
            replaceable: replaceable.map(|(subject, since)| Replaceable { subject, since }),
            first_sent: None,
        }
        .shared()
    }

    /// Stores an imported version of a schema, unless that version exists.
    pub fn restore_schema(&mut self, cx: &mut Context, schema: &Schema) -> Result<()> {
        let Schema { name, version, created_at, schema: json, .. } = schema;
        if self.schema(&format!("{name}@{version}")).is_ok() {
            return Ok(());
        }
        self.check_room_for_schema()?;
        let record =
            SchemaRecord::Version { name, version: *version, created_at: *created_at, json };
        self.write(cx, Record::Schema(record), Purpose::Grow)
    }
}
