//! Where feeds leave parcels for a connection.

use std::task::{Context, Waker};

use parking_lot::Mutex;

use super::Parcel;

/// No more is fetched for a connection that has this much to write.
pub const BACKED_UP_BYTES: usize = 256 << 10;
/// With this much, it is not even given what its other subscriptions have fetched meanwhile.
pub const OVERFULL_BYTES: usize = 8 << 20;

#[derive(Default)]
pub struct Mailbox(Mutex<Contents>);

#[derive(Default)]
struct Contents {
    /// By the number of their subscription.
    parcels: Vec<(u64, Vec<Parcel>)>,
    parcel_bytes: usize,
    /// What the connection has taken out and not written.
    unwritten_bytes: usize,
    /// The subscriptions that wait for it to write.
    put_off: Vec<u64>,
    door: Door,
    waker: Option<Waker>,
}

/// Whether parcels that the client has to answer are let in. See [`super::ledger`]'s suspects.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Door {
    /// Until a suspect has passed.
    #[default]
    Open,
    Closed,
    /// Even a suspect does not close it.
    HeldOpen,
}

impl Mailbox {
    /// Returns the parcels if the door is closed. The connection grants again when it opens that.
    pub fn post(
        &self,
        subscription: u64,
        parcels: Vec<Parcel>,
        needs_answers: bool,
    ) -> Vec<Parcel> {
        let mut contents = self.0.lock();
        match contents.door {
            Door::Closed if needs_answers => return parcels,
            Door::Open if needs_answers && parcels.iter().any(Parcel::is_suspect) => {
                contents.door = Door::Closed;
            }
            _ => {}
        }
        contents.parcel_bytes += bytes(&parcels);
        contents.parcels.push((subscription, parcels));
        let waker = contents.waker.take();
        drop(contents);
        waker.into_iter().for_each(Waker::wake);
        Vec::new()
    }

    pub fn door(&self) -> Door {
        self.0.lock().door
    }

    pub fn set_door(&self, door: Door) {
        self.0.lock().door = door;
    }

    /// True if the connection has `bytes` to write. It then grants again once it has written them.
    pub fn puts_off(&self, subscription: u64, bytes: usize) -> bool {
        let mut contents = self.0.lock();
        let is_full = contents.parcel_bytes + contents.unwritten_bytes >= bytes;
        contents.put_off.extend(is_full.then_some(subscription));
        is_full
    }

    /// Also returns the door as these have left it. The next post wakes the caller.
    pub fn take(&self, cx: &Context) -> (Vec<(u64, Vec<Parcel>)>, Door) {
        let mut contents = self.0.lock();
        contents.waker.get_or_insert_with(|| cx.waker().clone());
        contents.unwritten_bytes += std::mem::take(&mut contents.parcel_bytes);
        (std::mem::take(&mut contents.parcels), contents.door)
    }

    pub fn withdraw(&self, subscription: u64) -> Vec<Parcel> {
        let Contents { parcels, parcel_bytes, put_off, .. } = &mut *self.0.lock();
        put_off.retain(|number| *number != subscription);
        let its = parcels.extract_if(.., |(number, _)| *number == subscription);
        let its: Vec<_> = its.flat_map(|(_, parcels)| parcels).collect();
        *parcel_bytes -= bytes(&its);
        its
    }

    /// If there is room again, returns the subscriptions that were put off.
    pub fn note_unwritten(&self, bytes: usize) -> Option<Vec<u64>> {
        let mut contents = self.0.lock();
        contents.unwritten_bytes = bytes;
        let has_room = contents.parcel_bytes + bytes < BACKED_UP_BYTES;
        has_room.then(|| std::mem::take(&mut contents.put_off))
    }
}

fn bytes(parcels: &[Parcel]) -> usize {
    parcels.iter().map(Parcel::bytes).sum()
}
