//! Tests of how much memory the machine uses. This is a program of its own, since it counts
//! allocations.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use millpond_core::*;
use millpond_machine::{Content, Context, Journal, Machine, Placement, Purpose, Record};

struct Counting(AtomicUsize);

#[global_allocator]
static HEAP: Counting = Counting(AtomicUsize::new(0));

#[allow(unsafe_code)]
// SAFETY: both calls go to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        self.0.fetch_add(layout.size(), Relaxed);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        self.0.fetch_sub(layout.size(), Relaxed);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.dealloc(pointer, layout) }
    }
}

struct Nowhere;

impl Journal for Nowhere {
    fn reserve(&mut self, _: usize, _: Purpose) -> Result<()> {
        Ok(())
    }

    fn append(&mut self, _: &Record, _: Content) -> Placement {
        Placement::default()
    }
}

/// Runs all the checks as one test, since two tests would count each other's allocations.
#[test]
fn memory_stays_small() {
    keys_without_messages_hold_no_memory_once_their_windows_have_passed();
    let waiting = bytes_each(|machine, cx, _| {
        machine.commit(cx, &Commit::new().send("q", "")).unwrap();
    });
    let waiting_with_a_key = bytes_each(|machine, cx, n| {
        let job = NewMessage::new("").key(format!("customer-{n}"));
        machine.commit(cx, &Commit::new().send("q", job)).unwrap();
    });
    let dead_with_an_error = bytes_each(|machine, cx, n| {
        machine.commit(cx, &Commit::new().send("q", "")).unwrap();
        let (_, receipt) =
            machine.receive(cx, "q", &Receive::new(), false).unwrap().messages.remove(0);
        let nack = Nack::new().error(format!("{n:4096}")).dead();
        machine.settle(cx, "q", &[receipt.to_text()].into(), &Settlement::Nack(nack)).unwrap();
    });
    assert!(waiting <= 64, "{waiting}");
    assert!(waiting_with_a_key < 280, "{waiting_with_a_key}");
    // A dead job also has 32 bytes that locate its failed attempt's record in the journal.
    assert!(dead_with_an_error < 100 + 32, "{dead_with_an_error}");
}

fn bytes_each(add: impl Fn(&mut Machine, &mut Context, usize)) -> usize {
    const JOBS: usize = 20_000;
    let mut machine = Machine::new(Policy::default(), 0);
    let cx = &mut Context { now: Timestamp::default(), journal: &mut Nowhere };
    let empty = HEAP.0.load(Relaxed);
    for n in 0..JOBS {
        add(&mut machine, cx, n);
        machine.take_queues_to_wake().for_each(drop);
    }
    (HEAP.0.load(Relaxed) - empty) / JOBS
}

fn keys_without_messages_hold_no_memory_once_their_windows_have_passed() {
    const KEYS: usize = 50_000;
    let mut machine = Machine::new(Policy::default(), 0);
    let per = Duration::from_secs(60);
    let cx = &mut Context { now: Timestamp::default(), journal: &mut Nowhere };
    let settings = SettingsChange::new().keep_last(0).key_rate(Rate::new(1, per));
    machine.configure(cx, "q", &settings).unwrap();
    let mut after_each_round = Vec::new();
    let empty = HEAP.0.load(Relaxed);
    for round in 0..3 {
        let jobs = (0..KEYS).map(|n| NewMessage::new("").key(format!("{round}-{n}")));
        machine.commit(cx, &Commit::new().send_batch("q", jobs)).unwrap();
        let leased = machine.receive(cx, "q", &Receive::new().max(KEYS), false).unwrap().messages;
        let receipts: Claims = leased.into_iter().map(|(_, receipt)| receipt.to_text()).into();
        assert_eq!(machine.settle(cx, "q", &receipts, &Settlement::ACK).unwrap().len(), KEYS);
        drop(receipts);
        assert!(HEAP.0.load(Relaxed) - empty > 50 * KEYS);

        cx.now = cx.now + per;
        while machine.next_deadline().is_some() {
            machine.tick(cx).unwrap();
        }
        machine.take_queues_to_wake().for_each(drop);
        after_each_round.push(HEAP.0.load(Relaxed) - empty);
    }
    // A spare page and the list of pages stay, however many keys have come and gone.
    assert!(after_each_round.iter().all(|bytes| *bytes < 4 * KEYS), "{after_each_round:?}");
}
