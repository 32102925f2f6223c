//! The task of one STOMP or TTMP connection. It reads frames, writes answers and deliveries, and
//! checks timeouts, all in one poll loop so that none of these blocks the others.

use std::future::poll_fn;
use std::io::ErrorKind;
use std::ops::ControlFlow;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::stream::{FuturesUnordered, StreamExt};
use millpond::{Error, ErrorCode};
use millpond_core::time::Friendly;
use tokio::time::{Instant, Sleep, sleep, sleep_until, timeout};

use super::{HeartBeats, Hub, Output, Protocol, Session, Wire};
use crate::limits::{FREE_BYTES, Reservation, too_slow};
use crate::peers::Peer;
use crate::stream::LINGER;

pub const LOGIN_TIMEOUT: Duration = Duration::from_mins(2);
/// A client that leaves this much of its answers unread is not read from. Deliveries do not count,
/// or a worker that writes before it reads again could deadlock.
const UNREAD_ANSWER_BYTES: usize = 256 << 10;
/// Reads start small, so that an idle connection takes little, and grow while they come back full.
const READ_BYTES: std::ops::RangeInclusive<usize> = 1 << 10..=256 << 10;
/// The largest partial frame that is accepted before the login. No login needs this much.
const MOST_BEFORE_LOGIN: usize = 256 << 10;
/// The range of pauses between checks of what the client's TCP has acknowledged, since no event
/// reports that. The pause grows with the time since the last write.
const TRACKING: std::ops::RangeInclusive<Duration> =
    Duration::from_millis(1)..=Duration::from_millis(250);
/// How long to wait and check again before a silent client is dropped. After the server has
/// stalled, its timers can fire before it has read what arrived meanwhile.
const RECHECK_DELAY: Duration = Duration::from_millis(100);

struct Connection {
    peer: Arc<Peer>,
    wire: Box<dyn Wire>,
    protocol: Box<dyn Protocol>,
    session: Session,
    input: Vec<u8>,
    /// How many bytes of `input` the protocol has consumed.
    taken: usize,
    /// How much room to reserve for the next read.
    read_bytes: usize,
    output: Output,
    /// An upper bound on how many bytes of `output` are answers rather than deliveries.
    answer_bytes: usize,
    /// Whether a write has failed. The commands that the client sent before it left still run.
    has_write_failed: bool,
    /// Whether reading has paused because too many commands or unread answers are waiting.
    is_paused: bool,
    /// The error to write last, which tells the client why the connection ends.
    closing_error: Option<Error>,
    opened_at: Instant,
    /// When bytes last arrived, or reading resumed after a pause.
    heard_at: Instant,
    /// When the client was first found to have been silent for too long.
    timed_out_at: Option<Instant>,
    /// When the server last wrote, or a heart-beat last fell due. The next is timed from this.
    wrote_at: Instant,
    /// When the output last made progress towards the client.
    drained_at: Instant,
    /// This connection's share of the server's limit on bytes in flight.
    in_flight: Reservation,
    /// When the partial frame grew large enough to count as in flight, if it has.
    frame_began_at: Option<Instant>,
    /// The size of the partial frame at the last check.
    last_partial: usize,
    /// When the partial frame last changed in size.
    grew_at: Instant,
}

/// Serves a connection until it ends. `input` has the bytes already read since `opened_at`.
pub async fn serve(
    hub: Arc<Hub>,
    peer: Arc<Peer>,
    (wire, input, opened_at): (Box<dyn Wire>, Vec<u8>, Instant),
    protocol: Box<dyn Protocol>,
) {
    let mut connection = Connection {
        peer: peer.clone(),
        wire,
        protocol,
        session: Session::new(hub, peer.as_nobody()),
        input,
        taken: 0,
        read_bytes: *READ_BYTES.start(),
        output: Output::default(),
        answer_bytes: 0,
        has_write_failed: false,
        is_paused: false,
        closing_error: None,
        opened_at,
        heard_at: opened_at,
        timed_out_at: None,
        wrote_at: opened_at,
        drained_at: opened_at,
        in_flight: peer.server.bytes.empty_reservation(),
        frame_began_at: None,
        last_partial: 0,
        grew_at: opened_at,
    };
    // Each poll of the signal takes two locks. `FuturesUnordered` polls it only once it fires.
    let mut stop = FuturesUnordered::new();
    stop.push(peer.stopping.cancelled());
    let mut timer = pin!(sleep_until(opened_at));
    let mut was_stopped = false;
    let running = poll_fn(|cx| {
        if connection.session.is_reading() && stop.poll_next_unpin(cx).is_ready() {
            was_stopped = true;
            connection.end(match peer.is_revoked() {
                true => Error::new(
                    ErrorCode::Unauthorized,
                    "this login was changed or removed; connect again",
                ),
                false if peer.is_displaced() => peer.server.connections.refusal(),
                false => {
                    Error::new(ErrorCode::Unavailable, "the server is stopping; connect again")
                }
            });
        }
        connection.poll(cx, timer.as_mut())
    });
    running.await;
    Box::pin(connection.close(!was_stopped)).await;
}

impl Connection {
    /// Does all the work that is possible without waiting. Returns `Ready` once reading has stopped
    /// and the last command is answered, and once before that if only locked jobs are in the way.
    fn poll(&mut self, cx: &mut Context, mut timer: Pin<&mut Sleep>) -> Poll<()> {
        loop {
            let now = Instant::now();
            self.read(cx, now);
            // Update how much the socket has sent first, since a disconnect command acks only the
            // auto-ack deliveries that were sent.
            self.track();
            self.answer(cx);
            if self.is_done() {
                return Poll::Ready(());
            }
            let delivery = self.session.unacked.deliver(cx, &*self.protocol, &mut self.output, now);
            let deadline =
                [delivery, self.session.poll_renewal(cx, now), self.check_heart_beats(now)];
            self.write(cx, now);
            self.track();
            let deadline = deadline.into_iter().chain([self.check_slow_client(now)]);
            let has_more = self.session.note_written(&self.output)
                || (self.is_paused && self.has_room())
                || self.is_done();
            if has_more {
                // Continue after the other connections have had their turn.
                cx.waker().wake_by_ref();
                return Poll::Pending;
            }
            let is_tracking = self.session.unacked.transit.has_leases();
            let deadline = deadline.chain([is_tracking.then(|| now + self.tracking_pause(now))]);
            // Reset the timer only if it has fired or is set too late. Firing early only costs a
            // poll, which is cheaper than a reset each time.
            let Some(deadline) = deadline.flatten().min() else { return Poll::Pending };
            if timer.deadline() <= now || deadline < timer.deadline() {
                timer.as_mut().reset(deadline);
            }
            if timer.as_mut().poll(cx).is_pending() {
                return Poll::Pending;
            }
        }
    }

    fn is_done(&self) -> bool {
        self.session.is_over() || self.session.can_give_back_early()
    }

    fn has_room(&self) -> bool {
        self.session.has_room() && self.answer_bytes < UNREAD_ANSWER_BYTES
    }

    fn read(&mut self, cx: &mut Context, now: Instant) {
        if std::mem::take(&mut self.is_paused) {
            self.heard_at = now;
            self.frame_began_at = None;
        }
        while self.session.is_reading() {
            if !self.has_room() {
                self.is_paused = true;
                return;
            }
            let taken = self.protocol.read(&self.input[self.taken..], &mut self.session);
            self.taken += taken;
            if taken > 0 {
                self.frame_began_at = None;
                continue;
            } else if let Err(refusal) = self.check_room_to_read() {
                self.end(refusal);
            }
            if !self.session.is_reading() {
                return;
            }
            self.make_room();
            match self.wire.poll_read(cx, &mut self.input) {
                Poll::Pending if self.wire.kept_bytes() > FREE_BYTES => {
                    return self.check_room_to_read().unwrap_or_else(|refusal| self.end(refusal));
                }
                Poll::Pending => return,
                Poll::Ready(Ok(count @ 1..)) => {
                    self.heard_at = now;
                    self.read_bytes = (count * 2)
                        .max(self.read_bytes / 2)
                        .clamp(*READ_BYTES.start(), *READ_BYTES.end());
                }
                Poll::Ready(Err(error)) if error.kind() == ErrorKind::InvalidData => {
                    self.end(Error::invalid(error.to_string()));
                }
                Poll::Ready(_) if self.input.trim_ascii().is_empty() => self.session.stop(),
                Poll::Ready(_) => self.end(Error::invalid(
                    "the input ended within a frame, which was dropped; end each with NUL (Ctrl-@)",
                )),
            }
        }
    }

    /// Returns the size of the frame that has partly arrived.
    fn partial_bytes(&self) -> usize {
        self.input.len() - self.taken + self.wire.kept_bytes()
    }

    fn count_in_flight(&mut self) {
        let incoming =
            self.partial_bytes() + self.protocol.kept_bytes() + self.session.command_bytes();
        self.in_flight.set((incoming + self.output.len()).saturating_sub(FREE_BYTES));
    }

    /// Fails if the connection has buffered too much to read more. Only partial frames and open
    /// transactions can cause that, since they can only grow, while commands drain by themselves.
    fn check_room_to_read(&mut self) -> Result<(), Error> {
        self.count_in_flight();
        let partial = self.partial_bytes();
        let bytes = &self.peer.server.bytes;
        if partial > MOST_BEFORE_LOGIN && !self.protocol.is_logged_in() {
            Err(Error::invalid("too much has come before the login; send that first, by itself"))
        } else if partial + self.protocol.kept_bytes() > FREE_BYTES && !bytes.has_room_for(0) {
            Err(bytes.refuse())
        } else {
            Ok(())
        }
    }

    /// Ends the connection if the client is slow to send a large frame, or leaves much unread while
    /// the server has no room. Returns when to check again.
    fn check_slow_client(&mut self, now: Instant) -> Option<Instant> {
        self.count_in_flight();
        if !self.session.is_reading() {
            return None;
        }
        let partial = self.partial_bytes();
        let server = &self.peer.server;
        if std::mem::replace(&mut self.last_partial, partial) != partial
            || self.frame_began_at.is_none()
        {
            self.grew_at = now;
        }
        let write_timeout = server.limits.slow_client_timeout;
        let sending = (partial > FREE_BYTES && !self.is_paused).then(|| {
            server.limits.deadline_to_send(
                *self.frame_began_at.get_or_insert(now),
                self.grew_at,
                partial,
            )
        });
        let reading = (self.output.len() > FREE_BYTES).then(
            || if server.bytes.has_room_for(1) { now } else { self.drained_at } + write_timeout,
        );
        let deadline = sending.into_iter().chain(reading).min()?;
        if deadline <= now {
            self.end(too_slow());
        }
        Some(deadline).filter(|deadline| *deadline > now)
    }

    fn make_room(&mut self) {
        self.input.drain(..std::mem::take(&mut self.taken));
        if self.input.is_empty() && self.input.capacity() > 4 * self.read_bytes {
            self.input = Vec::new();
        }
        self.input.reserve(self.read_bytes);
    }

    fn answer(&mut self, cx: &mut Context) {
        let before = self.output.len();
        let write = |result: &_| self.output.frame(|out| self.protocol.answer(result, out));
        if let ControlFlow::Break(why) = self.session.run_commands(cx, write) {
            self.closing_error = why;
        }
        self.answer_bytes += self.output.len() - before;
    }

    fn write(&mut self, cx: &mut Context, now: Instant) {
        let before = self.output.written();
        if !self.has_write_failed
            && matches!(self.wire.poll_write(cx, &mut self.output), Poll::Ready(Err(_)))
        {
            self.has_write_failed = true;
            self.session.stop_deliveries();
        }
        if self.has_write_failed {
            self.output.discard();
        }
        if self.output.written() > before {
            self.wrote_at = now;
            self.drained_at = now;
        }
        self.answer_bytes = self.answer_bytes.min(self.output.len());
    }

    /// Asks the kernel how much output is sent and acknowledged, if any leased auto-ack deliveries
    /// are waiting for that.
    fn track(&mut self) {
        if self.session.unacked.transit.has_leases() {
            self.output.track(self.wire.stream());
            self.session.unacked.sent = self.output.sent();
        }
    }

    fn tracking_pause(&self, now: Instant) -> Duration {
        ((now - self.drained_at) / 4).clamp(*TRACKING.start(), *TRACKING.end())
    }

    /// Waits for the client's TCP to acknowledge the leased auto-ack deliveries. Gives up on a
    /// reset, or after `LINGER` with no progress.
    async fn wait_for_transit(&mut self) {
        while self.session.unacked.transit.has_leases() {
            // Check for a reset before reading the socket's byte counts, so that the loop ends on
            // counts that can no longer change.
            let is_reset = self.wire.stream().socket().peer_addr().is_err();
            let before = self.output.received();
            let now = Instant::now();
            self.track();
            if self.output.received() > before {
                self.drained_at = now;
            }
            let is_through = self.output.received() == self.output.written();
            if is_reset || is_through || self.drained_at + LINGER <= now {
                return;
            }
            sleep(self.tracking_pause(now)).await;
        }
    }

    /// Writes a heart-beat if one is due, and ends the connection if the client's heart-beat or
    /// login is overdue. Returns when to check again.
    fn check_heart_beats(&mut self, now: Instant) -> Option<Instant> {
        let HeartBeats { send_interval, read_timeout } = self.protocol.heart_beats();
        let (limit, since, fault) = match self.protocol.is_logged_in() {
            true => (read_timeout.filter(|_| !self.is_paused), self.heard_at, "no heart-beat came"),
            false => (Some(LOGIN_TIMEOUT), self.opened_at, "there was no login"),
        };
        let limit = limit.filter(|_| self.session.is_reading());
        let is_timed_out = limit.is_some_and(|limit| since + limit <= now);
        self.timed_out_at = is_timed_out.then(|| self.timed_out_at.unwrap_or(now));
        let recheck_at = self.timed_out_at.map(|timed_out_at| timed_out_at + RECHECK_DELAY);
        if let Some(limit) = limit.filter(|_| recheck_at.is_some_and(|at| at <= now)) {
            self.end(Error::invalid(format!("{fault} for {}; connect again", Friendly(limit))));
            return None;
        }
        if send_interval.is_some_and(|send_interval| self.wrote_at + send_interval <= now) {
            self.wrote_at = now;
            if self.output.is_empty() {
                self.output.frame(|out| out.push(b'\n'));
            }
        }
        let deadlines = [
            recheck_at.or(limit.map(|limit| since + limit)),
            send_interval.map(|send_interval| self.wrote_at + send_interval),
        ];
        deadlines.into_iter().flatten().min()
    }

    fn end(&mut self, why: Error) {
        self.closing_error = Some(why);
        self.session.stop();
    }

    /// Settles the unacked deliveries, flushes the output and closes the socket. `was_dropped` is
    /// false if the server ended the connection by stopping, displacing or revoking it.
    async fn close(mut self, was_dropped: bool) {
        self.session.stop();
        self.session.give_back(false, was_dropped, self.output.written()).await;
        if !self.session.is_over() {
            // Some commands or answers still wait for a locked job, which no other job should.
            self.flush(was_dropped).await;
            let mut timer = pin!(sleep(Duration::ZERO));
            poll_fn(|cx| self.poll(cx, timer.as_mut())).await;
        }
        if let Some(why) = self.closing_error.take() {
            self.output.frame(|out| self.protocol.write_closing_error(&why, out));
        }
        self.flush(was_dropped).await;
        // Dropping the session and the protocol closes the connection's inboxes.
        drop((self.session, self.protocol, self.input, self.output, self.in_flight));
        let _ = timeout(LINGER, poll_fn(|cx| self.wire.poll_close(cx))).await;
        self.wire.into_stream().linger(&self.peer).await;
    }

    /// Writes the output, and then settles the auto-ack deliveries by what has reached the client.
    async fn flush(&mut self, was_dropped: bool) {
        // Keep flushing for as long as the client goes on reading.
        while !self.has_write_failed {
            let before = self.output.written();
            let flush = poll_fn(|cx| self.wire.poll_write(cx, &mut self.output));
            if timeout(LINGER, flush).await.is_ok() || self.output.written() == before {
                break;
            }
        }
        self.drained_at = Instant::now();
        self.wait_for_transit().await;
        self.session.give_back(true, was_dropped, self.output.received()).await;
    }
}
