//! The simulation's scheduler, which decides what runs next, what goes wrong, and how each *life*
//! of the broker (from a start to a stop) ends.

use std::cell::{Cell, RefCell, RefMut};
use std::collections::VecDeque;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::pin::{Pin, pin};
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use fastrand::Rng;
use millpond::internals::simulation::{self, Director};
use millpond::internals::*;
use millpond::{Broker, Durability, ErrorCode, Result, Timestamp};
use millpond_log::disk::{Fault, UnreliableDisk};
use tokio::time::Instant;

use crate::clock::Clock;
use crate::deduped::{self, Deduped};
use crate::flows::Flows;
use crate::jobs::Jobs;
use crate::kept::{self, Kept};
use crate::latest::{self, Latest};
use crate::moves::{self, Moves};
use crate::overlaps::{self, Overlaps};
use crate::plan::Plan;
use crate::results::{self, Results};
use crate::settings::{self, Settings};
use crate::topics::{self, Topics};
use crate::waiting::{self, Source};
use crate::{Counters, flow_audit, flow_calls, queues, transfer, upgrade};

const LIVES: usize = 20;
const UPGRADES: usize = 6;
const CLIENTS: usize = 6;
const DEEPEST_INTERLUDE: u32 = 3;

/// The counters that the default seeds must each raise to 100, to show that they reach these cases.
pub const MUST_REACH: [&str; 51] = [
    "power cuts in an upgrade",
    "power cuts",
    "kills",
    "clean closes",
    "faults in recovery",
    "calls in doubt",
    "calls refused by a full disk",
    "clock steps back",
    "clock jumps",
    "waits checked after a step back",
    "topics checked after a jump back",
    "jobs that finished in the future",
    "leases held through a jump back",
    "leases held through a return in steps",
    "delays kept through a jump back",
    "jobs kept through a jump back",
    "ids kept through a jump back",
    "tokens kept through a jump back",
    "things kept through a return in steps",
    "restarts with acks out of order",
    "dead-letter queues allowed",
    "dead-letter queues refused",
    "void receipts tried",
    "repeated ids",
    "reused tokens",
    "late settlements",
    "suspects",
    "moves",
    "deduplication keys checked",
    "runs checked",
    "changed ttls checked",
    "sleepers checked",
    "exports",
    "imports",
    "followers let go",
    "added members awaited",
    "waiting followers checked",
    "members' results checked",
    "bundles canceled",
    "dead letters in one queue",
    "retries",
    "exchanges",
    "progress checked",
    "failed attempts checked",
    "results checked",
    "last jobs checked",
    "ends waited for",
    "jobs replaced",
    "runs by request",
    "overlaps refused",
    "schedules that have skipped",
];

/// A logical time, which orders what callers do and see whatever the clock says.
pub type Moment = u64;
pub type Task = Pin<Box<dyn Future<Output = ()>>>;
/// A kind of call: its weight in the random choice, and the function that starts it.
pub type Call = (u32, fn(Client) -> Task);
type Thread = Rc<RefCell<Box<dyn FnMut()>>>;

/// What a caller can conclude from the result of a call.
pub enum Answer<T> {
    Done(T),
    /// The call has changed nothing.
    Refused,
    /// The call may or may not have taken effect.
    InDoubt,
}

#[derive(Clone)]
pub struct Client {
    pub world: Rc<World>,
    pub broker: Broker,
}

pub struct World {
    pub plan: Plan,
    pub jobs: RefCell<Jobs>,
    pub kept: RefCell<Kept>,
    pub moves: RefCell<Moves>,
    pub deduped: RefCell<Deduped>,
    pub flows: RefCell<Flows>,
    pub results: RefCell<Results>,
    pub latest: RefCell<Latest>,
    pub overlaps: RefCell<Overlaps>,
    pub topics: RefCell<Topics>,
    pub settings: RefCell<Settings>,
    /// The queue or group of each call that is waiting for a message.
    pub sleepers: RefCell<Vec<Source>>,
    pub clock: RefCell<Clock>,
    me: Weak<Self>,
    random: RefCell<Rng>,
    moment: Cell<Moment>,
    disk: RefCell<UnreliableDisk>,
    /// Whether another program has filled the disk since the broker last started.
    was_squeezed: Cell<bool>,
    /// The moment since which no broker can have found the disk full, if there is one.
    roomy_since: Cell<Option<Moment>>,
    /// The broker, while callers are making random calls on it.
    serving: RefCell<Option<Broker>>,
    /// Each client's unfinished call. A client or a thread whose cell is borrowed is running,
    /// further up the stack.
    clients: [RefCell<Option<Task>>; CLIENTS],
    threads: RefCell<Vec<Thread>>,
    deferred: RefCell<VecDeque<Box<dyn FnOnce()>>>,
    depth: Cell<u32>,
    counters: RefCell<Counters>,
    fingerprint: RefCell<DefaultHasher>,
    traces: bool,
}

/// Runs the simulation for one seed. Returns its counters, and a hash of all that callers saw.
pub fn run(seed: u64) -> (Counters, u64) {
    let world = World::new(seed);
    simulation::direct(Some(world.clone()));
    world.note(format_args!("{:?}", world.plan));
    if world.plan.upgrades {
        world.try_upgrades();
    }
    for _ in 0..LIVES {
        let client = world.start();
        world.serve(&client);
        world.stop(Some(client.broker));
    }
    let client = world.start();
    queues::drain(&client);
    flow_audit::drain(&client);
    latest::drain(&client);
    topics::drain(&client);
    overlaps::drain(&client);
    if world.plan.upgrades {
        upgrade::audit(&client);
        upgrade::finish_the_old_job(&client);
    }
    world.stop(Some(client.broker));
    world.stop(Some(world.start().broker));
    simulation::direct(None);
    (world.counters.take(), world.fingerprint.borrow().finish())
}

impl World {
    fn new(seed: u64) -> Rc<Self> {
        // The logs take their salts from the thread's own generator, so that is seeded too.
        fastrand::seed(seed);
        let mut random = Rng::with_seed(seed).fork();
        let plan = Plan::new(&mut random);
        Rc::new_cyclic(|me| Self {
            disk: UnreliableDisk::new(plan.capacity).into(),
            plan,
            jobs: Default::default(),
            kept: Default::default(),
            moves: Default::default(),
            deduped: Default::default(),
            flows: Default::default(),
            results: Default::default(),
            latest: Default::default(),
            overlaps: Default::default(),
            was_squeezed: false.into(),
            roomy_since: None.into(),
            topics: Default::default(),
            settings: Default::default(),
            sleepers: Default::default(),
            clock: Clock::new().into(),
            me: me.clone(),
            random: random.into(),
            moment: 0.into(),
            serving: None.into(),
            clients: Default::default(),
            threads: Default::default(),
            deferred: Default::default(),
            depth: 0.into(),
            counters: Default::default(),
            fingerprint: Default::default(),
            traces: std::env::var_os("TRACE").is_some(),
        })
    }

    pub fn random(&self) -> RefMut<'_, Rng> {
        self.random.borrow_mut()
    }

    pub fn below(&self, end: usize) -> usize {
        self.random().usize(..end)
    }

    pub fn one_in(&self, times: usize) -> bool {
        self.below(times) == 0
    }

    pub fn pick<T: Clone>(&self, among: &[T]) -> T {
        among[self.below(among.len())].clone()
    }

    fn by_weight(&self, weights: &[u32]) -> usize {
        let mut left = self.below(weights.iter().sum::<u32>() as usize) as u32;
        weights
            .iter()
            .position(|weight| left.checked_sub(*weight).map(|rest| left = rest).is_none())
            .unwrap()
    }

    /// Returns a new moment, later than all before it.
    pub fn moment(&self) -> Moment {
        self.moment.update(|moment| moment + 1);
        self.moment.get()
    }

    pub fn count(&self, what: &'static str) {
        *self.counters.borrow_mut().entry(what).or_default() += 1;
    }

    /// Adds a line to the run's hash, and prints it if `TRACE` is set.
    pub fn note(&self, what: std::fmt::Arguments) {
        let line = format!("{} {what}", self.moment.get());
        line.hash(&mut *self.fingerprint.borrow_mut());
        if self.traces {
            println!("{line}");
        }
    }

    /// Classifies a call's result, and panics at an error that no injected fault explains.
    pub fn answer<T>(&self, result: Result<T>) -> Answer<T> {
        self.count("calls");
        let error = match result {
            Ok(value) => return Answer::Done(value),
            Err(error) => error,
        };
        self.note(format_args!("error: {error}"));
        match error.code() {
            ErrorCode::Storage if self.disk.borrow().last_fault().is_some() => {
                self.count("calls in doubt");
                return Answer::InDoubt;
            }
            ErrorCode::DiskFull => self.count("calls refused by a full disk"),
            ErrorCode::NotFound | ErrorCode::LeaseLost | ErrorCode::QueueFull => {}
            _ => panic!("nothing explains this error: {error}"),
        }
        Answer::Refused
    }

    fn open(&self) -> Result<Broker> {
        let disk = Arc::new(self.disk.borrow().clone());
        let options = self.plan.options().disk(disk, self.plan.segment_bytes);
        if !self.plan.has_quick_syncs {
            return self.finish(options.open("data"));
        }
        let syncs = Arc::<millpond::internals::QuickSyncs>::default();
        let broker = self.finish(options.quick_syncs(syncs.clone()).open("data"))?;
        // A fifth thread stands for the server's runtime.
        let mut runtime = Box::pin(async move {
            loop {
                syncs.next().await.run();
            }
        });
        self.add_thread(Box::new(move || {
            _ = runtime.as_mut().poll(&mut Context::from_waker(Waker::noop()))
        }));
        Ok(broker)
    }

    /// Upgrades the sample several times over, through faults. The run goes on from the last of
    /// those.
    fn try_upgrades(self: &Rc<Self>) {
        for _ in 0..UPGRADES {
            self.disk.replace(upgrade::disk_with_the_sample());
            for _ in 0..self.pick(&[1, 2, 3]) {
                self.plan_fault(upgrade::CHANGES);
                let broker = self.open().ok();
                if let Some(broker) = &broker {
                    let _ = self.finish(broker.pause(upgrade::NEW_QUEUE));
                }
                let was_interrupted = self.disk.borrow().last_fault().is_some();
                if self.stop(broker) && was_interrupted {
                    self.count("power cuts in an upgrade");
                }
                upgrade::check_format(&self.disk.borrow());
            }
            let client = Client { world: self.clone(), broker: self.open().unwrap() };
            upgrade::audit(&client);
            self.stop(Some(client.broker));
        }
    }

    /// Opens the broker, through any faults, and checks all that it has stored against the model.
    fn start(self: &Rc<Self>) -> Client {
        loop {
            let disk = self.disk.borrow().clone();
            if self.one_in(4) {
                self.plan_fault(self.pick(&[10, 60]));
            }
            let opened = self.open();
            if disk.last_fault().is_some() {
                self.count("faults in recovery");
                self.stop(opened.ok());
                continue;
            }
            let broker = opened.unwrap_or_else(|error| panic!("it does not open: {error}"));
            self.note(format_args!("opened"));
            disk.clear_faults();
            disk.set_capacity(self.plan.capacity);
            // A broker that was opened on a full disk may go on taking it for full.
            if !self.was_squeezed.take() && self.plan.capacity == usize::MAX {
                self.roomy_since.update(|since| since.or(Some(self.moment())));
            }
            self.let_threads_finish();
            let client = Client { world: self.clone(), broker };
            queues::audit(&client);
            kept::audit(&client);
            moves::audit(&client);
            deduped::audit(&client);
            flow_audit::audit(&client);
            results::audit(&client);
            latest::audit(&client);
            overlaps::audit(&client);
            if self.clock.borrow().latest_since(0) > self.now() {
                self.count("waits checked after a step back");
                queues::audit_waits(&client);
                queues::audit_retention(&client);
            }
            topics::audit(&client);
            settings::audit(&client);
            return client;
        }
    }

    fn plan_fault(&self, within_changes: usize) {
        let fault = self.pick(&[Fault::Crash, Fault::Error, Fault::ErrorAndCrash]);
        let changes = self.below(within_changes);
        self.note(format_args!("{fault:?} after {changes} changes"));
        self.disk.borrow().plan(fault, changes as u32);
    }

    fn serve(&self, client: &Client) {
        let mut steps = self.below(self.plan.longest_life);
        if !self.one_in(4) {
            self.plan_fault(steps / 8 + 1);
        }
        *self.serving.borrow_mut() = Some(client.broker.clone());
        while steps > 0 {
            self.step();
            if self.one_in(300) {
                self.check_sleepers(client);
            }
            steps = match self.disk.borrow().last_fault() {
                None => steps - 1,
                Some(Fault::Error) => (steps - 1).min(100),
                Some(_) => 0,
            };
        }
        *self.serving.borrow_mut() = None;
    }

    fn check_sleepers(&self, client: &Client) {
        let broker = self.serving.take();
        // These rounds are enough for each caller to be woken in turn, and for one to linger before
        // its sync.
        for _ in 0..4 * CLIENTS + 40 {
            self.run_each_thread();
            for client in 0..CLIENTS {
                self.resume(client);
            }
        }
        results::audit_waiters(self);
        waiting::audit(client);
        self.serving.replace(broker);
    }

    /// Ends the broker's life by a clean close or a kill, and often cuts the power too. Returns
    /// whether the power was cut.
    fn stop(&self, broker: Option<Broker>) -> bool {
        let disk = self.disk.borrow().clone();
        let mut is_all_synced = self.plan.durability == Durability::Sync;
        let mut was_closed = false;
        if let Some(broker) = broker.as_ref().filter(|_| self.one_in(8)) {
            was_closed = matches!(self.answer(self.finish(broker.close())), Answer::Done(()));
            is_all_synced |= was_closed;
        }
        disk.plan(Fault::Crash, 0);
        for client in &self.clients {
            drop(client.take());
        }
        drop((broker, self.threads.take(), self.deferred.take()));
        disk.clear_faults();
        let is_power_cut = !self.one_in(3);
        self.note(format_args!("stopped: closed {was_closed}, power cut {is_power_cut}"));
        if was_closed {
            self.count("clean closes");
        } else if !is_power_cut {
            self.count("kills");
        }
        if is_power_cut {
            self.count("power cuts");
            *self.disk.borrow_mut() = disk.after_power_cut(self.seed()).unwrap();
            self.jobs.borrow_mut().lose_power(is_all_synced);
            if !is_all_synced {
                self.kept.borrow_mut().forget_unsynced();
                self.moves.take();
                self.deduped.take();
                self.flows.borrow_mut().forget_unsynced();
                self.results.borrow_mut().forget_unsynced();
                self.latest.borrow_mut().forget_unsynced();
                self.overlaps.take();
                self.topics.borrow_mut().forget_unsynced();
                self.settings.borrow_mut().forget_unsynced();
            }
        }
        self.move_clock();
        is_power_cut
    }

    fn step(&self) {
        match self.by_weight(&[300, 300, 120, 30, 15, 3, 1]) {
            0 => self.begin_call(),
            1 => self.resume(self.below(CLIENTS)),
            2 => self.run_thread(self.by_weight(&self.plan.thread_weights)),
            3 => self.run_deferred(),
            4 => self.move_clock(),
            // A caller drops its unfinished call.
            5 => {
                drop(self.clients[self.below(CLIENTS)].try_borrow_mut().map(|mut task| task.take()))
            }
            // Another program fills the disk, or makes room again.
            _ => {
                let disk = self.disk.borrow();
                let squeezed = (disk.used_bytes() + self.below(100_000)).min(self.plan.capacity);
                let capacity = self.pick(&[squeezed, self.plan.capacity]);
                disk.set_capacity(capacity);
                if capacity < usize::MAX {
                    self.was_squeezed.set(true);
                    self.roomy_since.set(None);
                }
            }
        }
    }

    fn begin_call(&self) {
        let is_idle =
            |client: &RefCell<Option<Task>>| client.try_borrow().is_ok_and(|task| task.is_none());
        let Some(idle) = self.clients.iter().position(is_idle) else { return };
        let calls = [
            queues::CALLS,
            kept::CALLS,
            moves::CALLS,
            topics::CALLS,
            settings::CALLS,
            transfer::CALLS,
            flow_calls::CALLS,
            results::CALLS,
            latest::CALLS,
            overlaps::CALLS,
            deduped::CALLS,
        ]
        .concat();
        assert!(calls.len() <= self.plan.call_factors.len(), "each call needs a factor");
        let weights: Vec<_> = calls
            .iter()
            .zip(self.plan.call_factors)
            .map(|(call, factor)| call.0 * factor)
            .collect();
        let world = self.me.upgrade().unwrap();
        let broker = self.serving.borrow().clone().unwrap();
        self.clients[idle]
            .replace(Some(calls[self.by_weight(&weights)].1(Client { world, broker })));
        self.resume(idle);
    }

    fn resume(&self, client: usize) {
        if let Ok(mut task) = self.clients[client].try_borrow_mut() {
            task.take_if(|task| poll(task.as_mut()).is_ready());
        }
    }

    fn run_thread(&self, index: usize) {
        let thread = self.threads.borrow().get(index).cloned();
        if let Some(Ok(mut step)) = thread.as_ref().map(|thread| thread.try_borrow_mut()) {
            step();
        }
    }

    fn run_deferred(&self) {
        let work = self.deferred.borrow_mut().pop_front();
        if let Some(work) = work {
            work();
        }
    }

    fn run_each_thread(&self) {
        for index in 0..self.plan.thread_weights.len() {
            self.run_thread(index);
        }
        self.run_deferred();
    }

    pub fn let_threads_finish(&self) {
        for _ in 0..8 {
            self.run_each_thread();
        }
    }

    /// Runs one call with no other caller.
    pub fn finish<T>(&self, call: impl Future<Output = T>) -> T {
        let mut call = pin!(call);
        for _ in 0..1000 {
            match poll(call.as_mut()) {
                Poll::Ready(answer) => return answer,
                Poll::Pending => self.run_each_thread(),
            }
        }
        panic!("a call is never answered");
    }

    /// Runs one call like [`Self::finish`], and retries it while compaction frees a full disk. The
    /// call has to succeed. Returns `None` if what it asks for is not found.
    pub fn finish_retrying<T>(&self, call: impl AsyncFn() -> Result<T>) -> Option<T> {
        for _ in 0..10 {
            match self.finish(call()) {
                Ok(answer) => return Some(answer),
                Err(error) if error.code() == ErrorCode::NotFound => return None,
                Err(error) if error.code() == ErrorCode::DiskFull => self.let_threads_finish(),
                Err(error) => panic!("with no fault: {error}"),
            }
        }
        panic!("the full disk cannot be drained");
    }

    pub fn has_had_room_since(&self, moment: Moment) -> bool {
        self.roomy_since.get().is_some_and(|since| since <= moment)
    }

    pub fn make_room(&self) {
        self.disk.borrow().set_capacity(usize::MAX);
    }
}

fn poll<T>(task: Pin<&mut (impl Future<Output = T> + ?Sized)>) -> Poll<T> {
    task.poll(&mut Context::from_waker(Waker::noop()))
}

impl Director for World {
    fn now(&self) -> Timestamp {
        self.clock.borrow().now()
    }

    fn instant(&self) -> Instant {
        self.clock.borrow().instant
    }

    fn seed(&self) -> u64 {
        self.random().u64(..)
    }

    fn add_thread(&self, step: Box<dyn FnMut()>) {
        self.threads.borrow_mut().push(Rc::new(step.into()));
    }

    fn defer(&self, work: Box<dyn FnOnce()>) {
        self.deferred.borrow_mut().push_back(work);
    }

    fn interlude(&self) {
        let depth = self.depth.get();
        if self.serving.borrow().is_none() || depth == DEEPEST_INTERLUDE || std::thread::panicking()
        {
            return;
        }
        self.depth.set(depth + 1);
        while self.seed() < (self.plan.interludes * u64::MAX as f64) as u64 {
            self.step();
        }
        self.depth.set(depth);
    }
}
