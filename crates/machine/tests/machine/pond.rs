//! The tests' fixture: a machine with a clock that tests move, and a journal in a vector.

use std::time::Duration;

use millpond_core::internal::*;
use millpond_core::*;
use millpond_machine::{
    BundleWalk, Content, Context, Journal, Listing, Location, Machine, Malformed, Placement,
    Purpose, RECORD_OVERHEAD, Receipt, Record, Records as _, Replay, Unread,
};

pub const QUEUE: &str = "jobs";
const RECORDS_PER_SEGMENT: usize = 50;

pub fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

/// A journal in a vector, which also checks that no batch outgrows its reservation.
#[derive(Default, Clone)]
pub struct Records {
    pub all: Vec<Vec<u8>>,
    /// The index of the first record whose segment has not been freed.
    first: usize,
    room: usize,
    pub is_full: bool,
    pub batches: usize,
}

impl Records {
    fn placement(&self, index: usize) -> Placement {
        let location = Location(((index / RECORDS_PER_SEGMENT + 1) << 32 | index) as u64);
        Placement { location, bytes: (self.all[index].len() + RECORD_OVERHEAD) as u32 }
    }

    fn at(&self, location: Location) -> &[u8] {
        let index = location.0 as u32 as usize;
        assert!(index >= self.first, "a live record was freed");
        &self.all[index]
    }

    fn read(&self, message: &Unread) -> Message {
        message.read(self).unwrap()
    }
}

impl millpond_machine::Records for Records {
    fn decode<T>(
        &self,
        at: Location,
        read: impl FnOnce(&[u8]) -> Result<T, Malformed>,
    ) -> Result<T> {
        Ok(read(self.at(at)).unwrap())
    }
}

impl Journal for Records {
    fn reserve(&mut self, bytes: usize, _: Purpose) -> Result<()> {
        self.batches += 1;
        self.room = if self.is_full { 0 } else { bytes };
        if self.is_full { Err(Error::new(ErrorCode::DiskFull, "full")) } else { Ok(()) }
    }

    fn append(&mut self, record: &Record, content: Content) -> Placement {
        self.all.push(Vec::new());
        record.encode(content, self.all.last_mut().unwrap());
        let placement = self.placement(self.all.len() - 1);
        self.room = self.room.checked_sub(placement.bytes as usize).expect("room was reserved");
        placement
    }
}

pub struct Pond {
    pub machine: Machine,
    pub journal: Records,
    pub now: Timestamp,
    opens: u64,
}

impl Pond {
    pub fn new(settings: SettingsChange) -> Self {
        let machine = Machine::new(Policy::default(), 0);
        let now = "2027-01-01T00:00:00Z".parse().unwrap();
        let mut pond = Self { machine, journal: Records::default(), now, opens: 0 };
        pond.configure(settings);
        pond
    }

    pub fn run<T>(&mut self, call: impl FnOnce(&mut Machine, &mut Context) -> T) -> T {
        let cx = &mut Context { now: self.now, journal: &mut self.journal };
        let result = call(&mut self.machine, cx);
        self.machine.follow_up(cx);
        self.journal.room = 0;
        result
    }

    pub fn configure(&mut self, change: SettingsChange) {
        self.run(|machine, cx| machine.configure(cx, QUEUE, &change)).unwrap();
    }

    /// Moves the clock, and lets the timer do all that is due.
    pub fn advance(&mut self, by: Duration) {
        self.now = self.now + by;
        while self.machine.next_deadline().is_some_and(|deadline| deadline <= self.now) {
            self.run(|machine, cx| machine.tick(cx)).unwrap();
            self.move_dead_letters().unwrap();
        }
    }

    pub fn move_dead_letters(&mut self) -> Result<()> {
        let jobs = self.machine.leaving_jobs().into_iter();
        let jobs = jobs.map(|(ticket, job)| (ticket, job.read(&self.journal).unwrap())).collect();
        self.run(|machine, cx| machine.move_dead_letters(cx, jobs))
    }

    pub fn step_back(&mut self, by: Duration) {
        self.now = Timestamp::from_unix_millis(self.now.unix_millis() - by.as_millis() as u64);
    }

    pub fn commit(&mut self, commit: Commit) -> Result<Vec<Sent>> {
        self.run(|machine, cx| machine.commit(cx, &commit))
    }

    pub fn send(&mut self, message: impl Into<NewMessage>) -> Sent {
        self.commit(Commit::new().send(QUEUE, message)).unwrap().remove(0)
    }

    pub fn receive_from(&mut self, queue: &str, request: Receive) -> Result<Vec<Delivery>> {
        loop {
            let leased = self.run(|machine, cx| machine.receive(cx, queue, &request, true))?;
            if !leased.try_again {
                let read = |(message, receipt): (_, Receipt)| {
                    Delivery::new(self.journal.read(&message), receipt.to_text())
                };
                return Ok(leased.messages.into_iter().map(read).collect());
            }
        }
    }

    pub fn receive_all(&mut self) -> Vec<Delivery> {
        self.receive_from(QUEUE, Receive::new().max(10_000)).unwrap()
    }

    pub fn receive(&mut self) -> Delivery {
        self.receive_from(QUEUE, Receive::new()).unwrap().pop().expect("a message is ready")
    }

    pub fn settle(&mut self, job: &Delivery, how: Settlement) -> Outcome {
        self.run(|machine, cx| machine.settle(cx, QUEUE, &[&job.receipt].into(), &how)).unwrap()[0]
            .outcome
    }

    pub fn counts(&mut self) -> Counts {
        self.run(|machine, cx| machine.queue(cx, QUEUE)).unwrap().counts
    }

    pub fn message(&mut self, id: &str) -> Option<Message> {
        self.message_in(QUEUE, id)
    }

    pub fn message_in(&mut self, queue: &str, id: &str) -> Option<Message> {
        let found = self.run(|machine, cx| machine.message(cx, queue, id));
        Some(found.ok()?.read(&self.journal).unwrap())
    }

    /// Returns a bundle with all its members, if it exists.
    pub fn bundle(&mut self, name: &str) -> Option<(Bundle, Vec<Member>)> {
        let bundle = self.machine.bundle(name).ok()?;
        let mut walk = BundleWalk::default();
        let mut members = Vec::new();
        while !walk.is_done {
            let step = self.machine.members_step(name, &mut walk, usize::MAX).unwrap();
            members.extend(step.iter().map(|member| member.read(&self.journal).unwrap()));
        }
        Some((bundle, members))
    }

    pub fn messages(&mut self, queue: &str) -> Vec<Message> {
        let mut listing = Listing::new(&Filter::new().limit(usize::MAX)).unwrap();
        let mut found = Vec::new();
        while !listing.is_done() {
            let step = self.run(|machine, cx| machine.list_step(cx, queue, &mut listing)).unwrap();
            found.extend(listing.choose(step, |at| self.journal.error(at)).unwrap());
        }
        found.into_iter().map(|message| self.journal.read(&message)).collect()
    }

    /// Copies the live records of the oldest segment forward, and with `free` drops it.
    pub fn compact(&mut self, free: bool) {
        let old = self.journal.first..self.journal.first + RECORDS_PER_SEGMENT;
        if old.end <= self.journal.all.len() && !self.machine.is_freeing() {
            let copy =
                |index| (self.journal.placement(index).location, self.journal.all[index].clone());
            let records: Vec<_> = old.clone().map(copy).collect();
            let live = records.iter().filter(|(_, bytes)| Record::can_be_live(bytes));
            let live: Vec<_> = live.map(|(at, bytes)| (*at, &bytes[..])).collect();
            self.run(|machine, cx| machine.copy_forward(cx, &live)).unwrap();
            assert_eq!(self.machine.usage().live_bytes_in(records[0].0.segment()), 0);
            self.journal.first = if free { old.end } else { old.start };
        }
    }

    /// Replaces the machine with one that is replayed from the journal.
    pub fn restart(&mut self) {
        self.opens += 1;
        let mut replay = Replay::new(Policy::default(), self.opens);
        for index in self.journal.first..self.journal.all.len() {
            let (record, _) = Record::decode(&self.journal.all[index]).unwrap();
            replay.apply(record, self.journal.placement(index));
        }
        self.machine = replay.finish();
    }
}
