//! Lists a queue's messages, a step at a time.

use millpond_core::check::{MAX_BATCH_BYTES, quote};
use millpond_core::internal::*;
use millpond_core::{Error, Filter, Result, State};

use super::unread::Unread;
use crate::journal::record::Location;
use crate::queues::memory::index::SortKey;
use crate::{Context, Machine, STEP};

/// The progress of a walk through a queue's messages, state by state.
pub struct Listing {
    /// The position at which the walk goes on, or `None` at the end.
    cursor: Option<(State, SortKey)>,
    last_state: State,
    key: Option<String>,
    /// The text that a message's error has to contain. It is empty if any message will do.
    error: String,
    /// How many more messages fit on the page.
    room: usize,
    bytes: usize,
    is_full: bool,
}

/// A message that a listing has come to, and that may fit its filter.
pub struct Candidate {
    pub message: Unread,
    cursor: (State, SortKey),
    bytes: usize,
}

impl Listing {
    pub fn new(filter: &Filter) -> Result<Self> {
        let start = (filter.parts().state.unwrap_or(State::ALL[0]), SortKey::default());
        let cursor = filter.parts().after.as_deref().map_or(Ok(start), |text| {
            let cursor =
                parse_cursor(text).filter(|(at, _)| filter.parts().state.is_none_or(|s| s == *at));
            cursor.ok_or_else(|| {
                let text = quote(text);
                Error::invalid(format!("`after` is {text}; give the `next` of the page before"))
            })
        })?;
        Ok(Self {
            cursor: Some(cursor),
            last_state: filter.parts().state.unwrap_or(State::ALL[State::ALL.len() - 1]),
            key: filter.parts().key.clone(),
            error: filter.parts().error.clone().unwrap_or_default(),
            room: filter.parts().limit,
            bytes: 0,
            is_full: false,
        })
    }

    pub fn is_done(&self) -> bool {
        self.is_full || self.cursor.is_none()
    }

    /// Returns those of a step's candidates that belong on the page. It needs no lock, so reading
    /// their errors from the disk delays no other call.
    pub fn choose(
        &mut self,
        candidates: Vec<Candidate>,
        read_error: impl Fn(Option<Location>) -> Result<Option<String>>,
    ) -> Result<Vec<Unread>> {
        let mut chosen = Vec::new();
        for Candidate { message, cursor, bytes } in candidates {
            let error_at = message.error_at.filter(|_| !self.error.is_empty());
            if !read_error(error_at)?.unwrap_or_default().contains(&self.error) {
                continue;
            }
            let is_first = self.bytes == 0;
            self.bytes += bytes;
            if self.room == 0 || (self.bytes > MAX_BATCH_BYTES && !is_first) {
                self.is_full = true;
                self.cursor = Some(cursor);
                break;
            }
            self.room -= 1;
            chosen.push(message);
        }
        Ok(chosen)
    }

    /// Returns the cursor at which the next page starts.
    pub fn next(&self) -> Option<String> {
        self.cursor.map(|(state, (rank, ticket))| format!("{state}-{rank:x}-{ticket:x}"))
    }
}

fn parse_cursor(text: &str) -> Option<(State, SortKey)> {
    let (state, sort_key) = text.split_once('-')?;
    let (rank, ticket) = sort_key.split_once('-')?;
    let hex = |text| u64::from_str_radix(text, 16).ok();
    Some((state.parse().ok()?, (hex(rank)?, hex(ticket)?)))
}

impl Machine {
    /// Returns the next few candidates for [`Listing::choose`]. There can be none even though the
    /// listing is not done.
    pub fn list_step(
        &mut self,
        cx: &mut Context,
        name: &str,
        listing: &mut Listing,
    ) -> Result<Vec<Candidate>> {
        let number = self.look_at(cx, name)?;
        let key = listing.key.as_deref().map(|key| self.queues[&number].keys.find(key));
        let Some((first, from)) = listing.cursor.take().filter(|_| key != Some(None)) else {
            return Ok(Vec::new());
        };
        let states = &State::ALL[first as usize..=listing.last_state as usize];
        let start = |state| if state == first { from } else { SortKey::default() };
        let slots = states.iter().flat_map(|&state| self.walk(number, state, start(state)));
        let mut candidates = Vec::new();
        for (visited, slot) in slots.enumerate() {
            let entry = &self.entries[slot];
            let cursor = (entry.state, entry.sort_key());
            // One candidate more than the page holds shows whether another page follows.
            if visited == STEP || (listing.error.is_empty() && candidates.len() > listing.room) {
                listing.cursor = Some(cursor);
                break;
            } else if key.is_none_or(|key| entry.key() == key) {
                candidates.push(Candidate {
                    message: self.unread(slot),
                    cursor,
                    bytes: entry.bytes as usize,
                });
            }
        }
        Ok(candidates)
    }
}
