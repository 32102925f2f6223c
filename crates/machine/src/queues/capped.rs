//! Lease calls for protocols that name a job by its id and cap how long or how often its lease can
//! be extended: finding the receipt for an id, and extending within such caps.

use millpond_core::extension::{CappedExtension, Extended, ExtensionKind, RequestedLength};
use millpond_core::internal::*;
use millpond_core::{Limit, Message, Outcome, Result, Settlement};

use super::memory::ids::Receipt;
use super::reading::unread::Unread;
use super::settle::settlement_bound;
use crate::journal::Purpose;
use crate::journal::numbers::Slot;
use crate::journal::record::{Lease, Record, Status};
use crate::{Context, Machine};

impl Machine {
    /// Returns a message, and the receipt of its lease if it is leased.
    pub fn message_and_receipt(
        &mut self,
        cx: &mut Context,
        name: &str,
        id: &str,
    ) -> Result<(Unread, Option<String>)> {
        let number = self.look_at(cx, name)?;
        let slot = self.lookup(number, id).filter(|slot| !self.entries[*slot].is_remembered());
        let slot = slot.ok_or_else(|| Message::not_found(name, id))?;
        let entry = &self.entries[slot];
        let receipt =
            |lease: &Lease| Receipt { slot, tag: entry.id_prefix.tag(), token: lease.token };
        Ok((self.unread(slot), entry.lease().map(|lease| receipt(lease).to_text())))
    }

    pub fn extend_capped(
        &mut self,
        cx: &mut Context,
        name: &str,
        receipt: &str,
        extension: CappedExtension,
    ) -> Result<Extended> {
        let receipt = Receipt::parse(receipt)?;
        let Some(number) = self.find(name) else { return Ok(Extended::NotLeased(Outcome::Gone)) };
        self.catch_up(cx, number)?;
        cx.journal.reserve(settlement_bound(&Settlement::Extend(None, None)), Purpose::Drain)?;
        let claimed = self.claim(cx, number, receipt, false);
        let extended =
            claimed.map_or_else(Extended::NotLeased, |slot| self.grant(cx, slot, extension));
        self.after_change(cx, number);
        Ok(extended)
    }

    /// Extends the lease of the message in `slot` as far as the extension's caps allow.
    fn grant(&mut self, cx: &mut Context, slot: Slot, extension: CappedExtension) -> Extended {
        let entry = &self.entries[slot];
        let mut lease = Lease::clone(entry.lease().expect("it was claimed"));
        // If the clock was set back, the lease's start may lie in the future. `step` is how far, or
        // else zero, and the lease's times move back by that much.
        let step = lease.leased_at.since(cx.now);
        lease.leased_at =
            self.lease_goes_on_from(slot, cx.now).unwrap_or(lease.leased_at.before(step));
        let granted = lease.leased_at.after(lease.length).max(entry.time().before(step));
        let ceiling = lease.leased_at.after(extension.longest).max(granted);
        let wanted = match extension.requested {
            RequestedLength::More(length) => granted + length,
            RequestedLength::FromNow(length) => cx.now + length,
        };
        let granted = match extension.kind {
            ExtensionKind::Heartbeat => wanted.clamp(granted, ceiling),
            ExtensionKind::Renewal { most } => {
                if Limit::Finite(lease.extensions) >= most
                    || (wanted > ceiling && granted == ceiling)
                {
                    return Extended::AtCap;
                }
                lease.extensions = lease.extensions.saturating_add(1);
                wanted.min(ceiling)
            }
        };
        let length = granted.unless_never().map(|end| end.since(lease.leased_at));
        lease.length = length.map_or(Limit::Unlimited, Limit::Finite);
        let latest = lease.leased_at.after(self.timeout_of(slot));
        let time = granted.min(cx.now.after(extension.gap)).min(latest).max(cx.now);
        let status = Status { time, lease: Some(lease.into()), ..entry.status() };
        self.emit(cx, Record::Moved { slot, status });
        Extended::By(time.since(cx.now))
    }
}
