//! Where feeds leave parcels for a connection.

use std::task::{Context, Waker};

use parking_lot::Mutex;

use super::Parcel;

/// A connection that has this much to write is given no more.
const BACKLOG_BYTES: usize = 256 << 10;

#[derive(Default)]
pub struct Mailbox(Mutex<Contents>);

#[derive(Default)]
struct Contents {
    /// Each with the number of its subscription.
    parcels: Vec<(u64, Parcel)>,
    parcel_bytes: usize,
    /// What the connection has taken out and not written.
    unwritten_bytes: usize,
    waker: Option<Waker>,
}

impl Mailbox {
    pub fn post(&self, subscription: u64, parcel: Parcel) {
        let mut contents = self.0.lock();
        contents.parcel_bytes += parcel.bytes();
        contents.parcels.push((subscription, parcel));
        let waker = contents.waker.take();
        drop(contents);
        waker.into_iter().for_each(Waker::wake);
    }

    pub fn is_full(&self) -> bool {
        let contents = self.0.lock();
        contents.parcel_bytes + contents.unwritten_bytes >= BACKLOG_BYTES
    }

    /// The next post wakes the caller.
    pub fn take(&self, cx: &Context) -> Vec<(u64, Parcel)> {
        let mut contents = self.0.lock();
        contents.waker.get_or_insert_with(|| cx.waker().clone());
        contents.unwritten_bytes += std::mem::take(&mut contents.parcel_bytes);
        std::mem::take(&mut contents.parcels)
    }

    pub fn withdraw(&self, subscription: u64) -> Vec<Parcel> {
        let Contents { parcels, parcel_bytes, .. } = &mut *self.0.lock();
        let its = parcels.extract_if(.., |(number, _)| *number == subscription);
        its.map(|(_, parcel)| parcel).inspect(|parcel| *parcel_bytes -= parcel.bytes()).collect()
    }

    pub fn set_unwritten(&self, bytes: usize) {
        self.0.lock().unwritten_bytes = bytes;
    }
}
