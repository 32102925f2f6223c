//! The deliveries of [`super::Mode::Auto`] that are on their way to the client.
//!
//! | a leased message is | and then |
//! |---|---|
//! | in the output or the socket's buffer | it takes a place in the prefetch |
//! | sent | its place is free, since TCP may put off its acknowledgement for 40 ms |
//! | acknowledged by the client's TCP | it is acked |
//!
//! A message without a lease could not be given back, so it is through once it is written.

use std::collections::VecDeque;

use super::Output;

/// Each list has the deliveries' numbers and where they end in the output, oldest first.
#[derive(Default)]
pub struct Transit {
    unwritten: VecDeque<(u64, u64)>,
    unsent: VecDeque<(u64, u64)>,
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

    /// Takes out those that are to be acked.
    pub fn take_arrived(&mut self, output: &Output) -> Vec<u64> {
        let arrived = take(&mut self.unreceived, output.received())
            .chain(take(&mut self.unsent, output.received()))
            .chain(take(&mut self.unwritten, output.written()));
        arrived.map(|(number, _)| number).collect()
    }

    /// The next that is sent and has not arrived. Each is given once.
    pub fn next_sent(&mut self, output: &Output) -> Option<u64> {
        let (number, end) = self.unsent.pop_front_if(|(_, end)| *end <= output.sent())?;
        self.unreceived.push_back((number, end));
        Some(number)
    }
}

fn take(list: &mut VecDeque<(u64, u64)>, up_to: u64) -> impl Iterator<Item = (u64, u64)> {
    list.drain(..list.partition_point(|(_, end)| *end <= up_to))
}
