//! Finds and ends the *process tree* of a job's command: every process that it has started, even
//! one that has detached itself.
//!
//! Most of the tree is in the command's process group. But `timeout`, `setsid` and daemons leave
//! that group, so on Linux the rest is found in `/proc`: by their parents, and by the
//! [mark](super::mark), a random number that they inherit. Nothing is looked up until a tree has to
//! be ended, so a job that ends by itself pays nothing.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Instant;

use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use super::mark::Mark;

/// One command and all the processes that it has started.
pub struct ProcessTree {
    mark: Mark,
    /// The command's process group. It is `None` until the command has started.
    pub group: Option<Pid>,
    /// The processes that have been found so far. They stay members when their parents die.
    members: HashSet<Identity>,
}

/// A process's id and start time. The id alone could have been reused by another process.
type Identity = (Pid, u64);

impl ProcessTree {
    pub fn new(mark: Mark, group: Option<Pid>) -> Self {
        Self { mark, group, members: HashSet::new() }
    }

    /// Sends one SIGTERM to each process of the tree.
    pub fn terminate(&mut self) {
        for process in self.find_new(&process_snapshot()) {
            if process.group != self.group {
                let _ = kill_process(process.identity.0, Signal::TERM);
            }
        }
        self.signal_group(Signal::TERM);
    }

    /// Kills every process of these trees.
    ///
    /// All get SIGSTOP before any gets SIGKILL, so that none can start another unseen. A tree's
    /// members are listed before any is stopped: if the worker has died, the kernel sends SIGHUP to
    /// a stopped group, and children of the processes that this kills could no longer be found by
    /// their parents.
    pub fn kill(trees: &mut [Self]) {
        let mut stopped = HashSet::new();
        while !trees.is_empty() {
            let processes = process_snapshot();
            let before = stopped.len();
            for tree in trees.iter_mut() {
                tree.find_new(&processes);
                let alive = processes.iter().map(|process| process.identity);
                // A process that cannot be stopped is another user's. It is left out of `stopped`,
                // or it could keep this loop going for ever by starting new processes.
                stopped.extend(
                    alive
                        .filter(|identity| tree.members.contains(identity))
                        .filter(|(id, _)| kill_process(*id, Signal::STOP).is_ok()),
                );
            }
            if stopped.len() == before {
                break;
            }
        }
        for (id, _) in stopped {
            let _ = kill_process(id, Signal::KILL);
        }
        for tree in trees.iter() {
            tree.signal_group(Signal::KILL);
        }
    }

    fn signal_group(&self, signal: Signal) {
        if let Some(group) = self.group {
            // Signaling fails only if every process of the group has ended.
            let _ = kill_process_group(group, signal);
        }
    }

    /// Adds the tree's processes among `processes` to its members, and returns the new ones.
    fn find_new<'a>(&mut self, processes: &'a [Process]) -> Vec<&'a Process> {
        let mut children: HashMap<Option<Pid>, Vec<_>> = HashMap::new();
        let mut found = Vec::new();
        for process in processes {
            let is_member = self.members.contains(&process.identity)
                || process.mark == Some(self.mark)
                || (self.group.is_some() && process.group == self.group);
            let list =
                if is_member { &mut found } else { children.entry(process.parent).or_default() };
            list.push(process);
        }
        let mut new = Vec::new();
        while let Some(process) = found.pop() {
            found.extend(children.remove(&Some(process.identity.0)).unwrap_or_default());
            if self.members.insert(process.identity) {
                new.push(process);
            }
        }
        new
    }
}

struct Process {
    identity: Identity,
    parent: Option<Pid>,
    group: Option<Pid>,
    mark: Option<Mark>,
}

/// Returns all processes, as read at some time after this call began. Concurrent callers share one
/// reading of `/proc`, or ending a thousand commands would take a thousand readings.
fn process_snapshot() -> Arc<[Process]> {
    static LAST: Mutex<Option<(Instant, Arc<[Process]>)>> = Mutex::new(None);
    let asked_at = Instant::now();
    let mut last = LAST.lock().unwrap_or_else(PoisonError::into_inner);
    last.take_if(|(began_at, _)| *began_at <= asked_at);
    last.get_or_insert_with(|| (Instant::now(), read_processes())).1.clone()
}

#[cfg(target_os = "linux")]
fn read_processes() -> Arc<[Process]> {
    let read = |process: procfs::process::Process| {
        let stat = process.stat().ok()?;
        Some(Process {
            identity: (Pid::from_raw(stat.pid)?, stat.starttime),
            parent: Pid::from_raw(stat.ppid),
            group: Pid::from_raw(stat.pgrp.max(0)),
            mark: super::mark::of(&process),
        })
    };
    procfs::process::all_processes().into_iter().flatten().flatten().filter_map(read).collect()
}

#[cfg(not(target_os = "linux"))]
fn read_processes() -> Arc<[Process]> {
    Arc::default()
}
