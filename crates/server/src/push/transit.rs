//! Tracks the deliveries of [`super::Mode::Auto`] until they reach the client. The server acks them
//! only then, so that a broken connection does not lose those still in its buffers.
//!
//! | a leased message is | and then |
//! |---|---|
//! | in the output or the socket's buffer | it counts against the prefetch |
//! | sent | it stops counting, since TCP may delay its acknowledgement for 40 ms |
//! | acknowledged by the client's TCP | it is acked |
//!
//! A message without a lease cannot be given back, so it counts as arrived once it is written.

use std::collections::VecDeque;

use super::Output;

/// The deliveries in transit. Each list has pairs of a delivery's number and the position in the
/// output where it ends, oldest first.
#[derive(Default)]
pub struct Transit {
    /// Deliveries without a lease that are not yet written.
    unwritten: VecDeque<(u64, u64)>,
    /// Leased deliveries that still count against the prefetch.
    unsent: VecDeque<(u64, u64)>,
    /// Leased deliveries that are sent, but not yet acknowledged by the client's TCP.
    unreceived: VecDeque<(u64, u64)>,
}

impl Transit {
    pub fn add(&mut self, number: u64, end: u64, is_leased: bool) {
        let list = if is_leased { &mut self.unsent } else { &mut self.unwritten };
        list.push_back((number, end));
    }

    pub fn has_leases(&self) -> bool {
        !self.unsent.is_empty() || !self.unreceived.is_empty()
    }

    /// Removes the deliveries that have arrived, and returns their numbers so that they are acked.
    pub fn take_arrived(&mut self, output: &Output) -> Vec<u64> {
        if !self.has_leases() && self.unwritten.is_empty() {
            return Vec::new();
        }
        let arrived = take(&mut self.unreceived, output.received())
            .chain(take(&mut self.unsent, output.received()))
            .chain(take(&mut self.unwritten, output.written()));
        arrived.map(|(number, _)| number).collect()
    }

    /// Returns the next leased delivery that is sent but has not arrived. Each is returned once.
    pub fn next_sent(&mut self, output: &Output) -> Option<u64> {
        let (number, end) = self.unsent.pop_front_if(|(_, end)| *end <= output.sent())?;
        self.unreceived.push_back((number, end));
        Some(number)
    }
}

fn take(list: &mut VecDeque<(u64, u64)>, up_to: u64) -> impl Iterator<Item = (u64, u64)> {
    list.drain(..list.partition_point(|(_, end)| *end <= up_to))
}
