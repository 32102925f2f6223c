//! Reading queues and messages without changing them.

use std::collections::HashMap;
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;

use super::line::Order;
use super::queue::{QueueNumber, QueueState};
use super::slab::Slot;
use super::unread::Unread;
use super::{Context, Machine, STEP};
use crate::check::{MAX_BATCH_BYTES, pairs_bytes, quote};
use crate::{Error, Filter, Page, Queue, Result, State};

/// The progress of a walk through a queue's messages, state by state.
pub struct Listing {
    /// Where it goes on. `None` at the end.
    cursor: Option<(State, Order)>,
    last_state: State,
    key: Option<String>,
    error: String,
    room: usize,
    bytes: usize,
    is_full: bool,
}

impl Listing {
    pub fn new(filter: &Filter) -> Result<Self> {
        let start = (filter.state.unwrap_or(State::ALL[0]), Order::default());
        let cursor = filter.after.as_deref().map_or(Ok(start), |text| {
            let cursor = parse_cursor(text).filter(|(at, _)| filter.state.is_none_or(|s| s == *at));
            cursor.ok_or_else(|| {
                let text = quote(text);
                Error::invalid(format!("`after` is {text}; give the `next` of the page before"))
            })
        })?;
        Ok(Self {
            cursor: Some(cursor),
            last_state: filter.state.unwrap_or(State::ALL[State::ALL.len() - 1]),
            key: filter.key.clone(),
            error: filter.error.clone().unwrap_or_default(),
            room: filter.limit,
            bytes: 0,
            is_full: false,
        })
    }

    pub fn is_done(&self) -> bool {
        self.is_full || self.cursor.is_none()
    }

    /// Where the next page starts.
    pub fn next(&self) -> Option<String> {
        self.cursor.map(|(state, (rank, ticket))| format!("{state}-{rank:x}-{ticket:x}"))
    }
}

fn parse_cursor(text: &str) -> Option<(State, Order)> {
    let (state, order) = text.split_once('-')?;
    let (rank, ticket) = order.split_once('-')?;
    let hex = |text| u64::from_str_radix(text, 16).ok();
    Some((state.parse().ok()?, (hex(rank)?, hex(ticket)?)))
}

impl Machine {
    pub fn queue(&mut self, cx: &mut Context, name: &str) -> Result<Queue> {
        let number = self.look_at(cx, name)?;
        Ok(self.queues[&number].describe())
    }

    /// How many done and how many canceled messages a queue keeps.
    pub fn count_finished(&mut self, cx: &mut Context, name: &str) -> Result<[u64; 2]> {
        let number = self.look_at(cx, name)?;
        Ok([State::Done, State::Canceled]
            .map(|state| self.queues[&number].line(state).len() as u64))
    }

    /// In the order of their names. That of `answers` comes before any.
    pub(super) fn users_queues(&self, after: Option<&str>) -> impl Iterator<Item = &QueueState> {
        let names = self.names.range::<str, _>((Excluded(after.unwrap_or_default()), Unbounded));
        names.map(|(_, number)| &self.queues[number])
    }

    pub fn queues(&self, after: Option<&str>, limit: usize) -> Page<Queue> {
        let all = self.users_queues(after).map(QueueState::describe);
        Page::fill(
            all,
            limit,
            |queue| pairs_bytes(&queue.settings.labels),
            |queue| queue.name.clone(),
        )
    }

    /// The next few messages of a listing. There can be none although it is not done.
    pub fn list_step(
        &mut self,
        cx: &mut Context,
        name: &str,
        listing: &mut Listing,
    ) -> Result<Vec<Unread>> {
        let number = self.look_at(cx, name)?;
        let mut found = Vec::new();
        let key = listing.key.as_deref().map(|key| self.queues[&number].keys.find(key));
        if key == Some(None) {
            listing.cursor = None;
        }
        self.visit(number, listing, |listing, slot| {
            if key.is_none_or(|key| self.entries[slot].key() == key)
                && self.error_contains(slot, &listing.error)
            {
                let is_first = listing.bytes == 0;
                listing.bytes += self.entries[slot].bytes as usize;
                listing.is_full =
                    listing.room == 0 || (listing.bytes > MAX_BATCH_BYTES && !is_first);
                if !listing.is_full {
                    listing.room -= 1;
                    found.push(self.unread(slot));
                }
            }
        });
        Ok(found)
    }

    /// The errors of the next few messages of a listing, and how often each occurs.
    pub fn errors_step(
        &mut self,
        cx: &mut Context,
        name: &str,
        listing: &mut Listing,
    ) -> Result<HashMap<Arc<str>, u64>> {
        let number = self.look_at(cx, name)?;
        let mut counts = HashMap::new();
        self.visit(number, listing, |_, slot| {
            *counts.entry(self.entries[slot].error().cloned().unwrap_or_default()).or_default() +=
                1;
        });
        Ok(counts)
    }

    /// Takes a listing one step on, or until `visit` finds it full.
    fn visit(
        &self,
        number: QueueNumber,
        listing: &mut Listing,
        mut visit: impl FnMut(&mut Listing, Slot),
    ) {
        let Some((first, from)) = listing.cursor.take() else { return };
        let states = &State::ALL[first as usize..=listing.last_state as usize];
        let start = |state| if state == first { from } else { Order::default() };
        let slots = states.iter().flat_map(|&state| self.walk(number, state, start(state)));
        for (visited, slot) in slots.enumerate() {
            if visited < STEP {
                visit(listing, slot);
            }
            if visited == STEP || listing.is_full {
                listing.cursor = Some((self.entries[slot].state, self.entries[slot].order()));
                return;
            }
        }
    }

    pub(super) fn walk(
        &self,
        number: QueueNumber,
        state: State,
        from: Order,
    ) -> impl Iterator<Item = Slot> {
        self.queues[&number].line(state).iter_from(from, |slot| self.entries[slot].order())
    }

    pub(super) fn error_contains(&self, slot: Slot, text: &str) -> bool {
        self.entries[slot].error().map_or("", |error| error).contains(text)
    }

    pub(super) fn look_at(&mut self, cx: &mut Context, name: &str) -> Result<QueueNumber> {
        let number = self.existing(name)?;
        // A full disk must not keep an operator from looking.
        let _ = self.catch_up(cx, number);
        Ok(number)
    }

    pub(super) fn unread(&self, slot: Slot) -> Unread {
        Unread::of(&self.entries[slot], self.settings_of(slot))
    }
}
