//! One end of a byte stream. It outlives the tunnels that carry it: parked, it has none.
//!
//! One task owns a stream, and calls [`Stream::pump`] each time it is polled, whether or not anything can be passed
//! on. Frames left with the connection would be charged to nobody, and would hide a park mark.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use tokio::io::AsyncWrite;

use crate::inbox::Inbox;
use crate::memory::Charge;
use crate::open::{Resume, TunnelId};
use crate::{Broken, CHUNK, MAX_BACKLOG, WINDOW, Wire};

/// Less is not worth waking the peer for, and it still has the rest of its window.
const LEAST_CREDIT: usize = WINDOW / 2;

#[derive(Debug)]
pub struct Stream {
    id: TunnelId,
    wire: Option<Wire>,
    inbox: Inbox,
    /// What it takes is charged to the same account.
    charge: Option<Charge>,
    credit: Credit,
    /// Taken from this tunnel, and not yet given credit for.
    uncredited: usize,
    /// What is still to come, and still to be sent. [`Stream::resume`] says why.
    filler_due: usize,
    filler_owed: usize,
    sent: u64,
    taken: u64,
    own_end: Option<Ending>,
    peer_end: Option<Ending>,
}

/// How one half of a tunnel ends, in the order of their codes. It comes after all the data. A half that stops without one
/// is broken, so nothing cut short looks whole.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Ending {
    /// The socket sent end-of-file. The other half goes on.
    Eof,
    /// To be continued on another tunnel.
    Park,
    /// Both halves are finished with, in good order.
    Close,
    /// The socket failed.
    Abort,
}

/// When the peer is allowed to send more.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Credit {
    /// As bytes are passed on.
    AsDelivered,
    /// At once: an end that is parking must take all that is in flight.
    AsTaken,
    /// Never: a draining gateway lets no more into flight, which is what bounds the ends' backlogs.
    Withheld,
}

impl Stream {
    pub fn new(id: TunnelId, wire: Wire) -> Self {
        let (inbox, charge, uncredited, filler_due, filler_owed, sent, taken, own_end, peer_end) = Default::default();
        let (wire, credit) = (Some(wire), Credit::AsDelivered);
        Self { id, wire, inbox, charge, credit, uncredited, filler_due, filler_owed, sent, taken, own_end, peer_end }
    }

    /// One that is reset if what it takes would overdraw the account of `charge`.
    pub fn charged(id: TunnelId, wire: Wire, charge: Charge) -> Self {
        let mut stream = Self::new(id, wire);
        stream.charge = Some(charge);
        stream
    }

    /// Takes everything that has arrived into memory. After an error the tunnel is gone, and what was taken remains.
    pub fn pump(&mut self, cx: &Context<'_>) -> Result<(), Broken> {
        self.take_frames(cx).inspect_err(|_| self.reset())?;
        self.settle();
        Ok(())
    }

    fn take_frames(&mut self, cx: &Context<'_>) -> Result<(), Broken> {
        let Some(wire) = &self.wire else { return Ok(()) };
        let heard = wire.receive(cx, |mut frame| {
            self.uncredited += frame.len();
            let filler = self.filler_due.min(frame.len());
            self.filler_due -= filler;
            frame.advance(filler);
            self.taken += frame.len() as u64;
            self.inbox.push(frame, self.charge.as_ref().map(Charge::account))?;
            if self.inbox.len() > MAX_BACKLOG { Err(Broken::Overflow) } else { Ok(()) }
        })?;
        self.peer_end = heard.end;
        if heard.is_reset && self.own_end.and(self.peer_end).is_none() { Err(Broken::Reset) } else { Ok(()) }
    }

    /// Gives credit where it is due, and lets go of a tunnel whose halves have both ended.
    fn settle(&mut self) {
        if self.own_end.is_some() && self.peer_end.is_some() {
            self.wire = None;
        }
        let due = match self.credit {
            Credit::AsDelivered => self.uncredited.saturating_sub(self.inbox.len()),
            Credit::AsTaken => self.uncredited,
            Credit::Withheld => 0,
        };
        if let Some(wire) = self.wire.as_ref().filter(|_| due >= LEAST_CREDIT) {
            self.uncredited -= due;
            wire.give_credit(due);
        }
    }

    pub fn set_credit(&mut self, credit: Credit) {
        self.credit = credit;
        self.settle();
    }

    /// The next bytes to pass on. Empty only if there are none.
    pub fn front(&self) -> &[u8] {
        self.inbox.front()
    }

    /// Takes the first `count` bytes of [`Stream::front`], as passed on.
    pub fn take(&mut self, count: usize) -> Bytes {
        let bytes = self.inbox.take(count);
        self.settle();
        bytes
    }

    /// Passes on as much as `socket` takes in one write.
    pub fn poll_write_to(
        &mut self,
        cx: &mut Context<'_>,
        socket: Pin<&mut impl AsyncWrite>,
    ) -> Poll<io::Result<usize>> {
        let mut pieces = [IoSlice::new(&[]); 16];
        let count =
            pieces.iter_mut().zip(self.inbox.pieces()).map(|(place, piece)| *place = IoSlice::new(piece)).count();
        let written = ready!(socket.poll_write_vectored(cx, &pieces[..count]))?;
        let mut left = written;
        while left > 0 {
            left -= self.inbox.take(left.min(self.inbox.front().len())).len();
        }
        self.settle();
        Poll::Ready(Ok(written))
    }

    /// Drops what has arrived, for a socket that takes no more.
    pub fn discard(&mut self) {
        self.inbox = Inbox::default();
        self.settle();
    }

    /// Whether this half is open and on a tunnel.
    pub fn can_send(&self) -> bool {
        self.wire.is_some() && self.own_end.is_none()
    }

    /// Ready when all of `bytes` has gone. While parked it waits with no waker: the task that owns the stream is the one
    /// that resumes it.
    pub fn poll_send(&mut self, cx: &Context<'_>, bytes: &mut impl Buf) -> Poll<()> {
        static FILLER: [u8; CHUNK] = [0; CHUNK];
        let before = bytes.remaining();
        if before == 0 {
            return Poll::Ready(());
        }
        let Some(wire) = self.wire.as_ref().filter(|_| self.own_end.is_none()) else { return Poll::Pending };
        while self.filler_owed > 0 {
            let mut filler = Bytes::from_static(&FILLER[..self.filler_owed.min(CHUNK)]);
            self.filler_owed -= filler.len();
            let sent = wire.poll_send(cx, &mut filler);
            self.filler_owed += filler.len();
            ready!(sent);
        }
        let sent = wire.poll_send(cx, bytes);
        self.sent += (before - bytes.remaining()) as u64;
        sent
    }

    /// Passes on what has arrived to another stream. Ready when none is left.
    pub fn poll_pass_to(&mut self, cx: &Context<'_>, other: &mut Self) -> Poll<()> {
        let passed = self.inbox.poll_pass(|piece| other.poll_send(cx, piece));
        self.settle();
        passed
    }

    /// Ends this half, unless it has ended.
    pub fn end(&mut self, ending: Ending) {
        let Some(wire) = self.wire.as_ref().filter(|_| self.own_end.is_none()) else { return };
        wire.end(ending);
        self.own_end = Some(ending);
        self.settle();
    }

    /// Resets the tunnel. What was taken remains, and is still whole if the peer had ended it.
    pub fn reset(&mut self) {
        (self.wire, self.own_end) = (None, Some(Ending::Abort));
        self.peer_end = self.peer_end.filter(|ending| *ending != Ending::Park).or(self.own_end);
    }

    pub fn own_end(&self) -> Option<Ending> {
        self.own_end
    }

    pub fn peer_end(&self) -> Option<Ending> {
        self.peer_end
    }

    pub fn has_tunnel(&self) -> bool {
        self.wire.is_some()
    }

    /// Bytes sent and bytes taken, over all its tunnels.
    pub fn counts(&self) -> (u64, u64) {
        (self.sent, self.taken)
    }

    /// Ends this half with a park mark, and takes what is in flight whether or not the socket accepts it.
    pub fn park(&mut self) {
        self.set_credit(Credit::AsTaken);
        self.end(Ending::Park);
    }

    /// This end's account, once both halves have ended and one of them is to be continued.
    pub fn parked(&self) -> Option<Resume> {
        use Ending::{Eof, Park};
        matches!((self.own_end?, self.peer_end?), (Park, Park | Eof) | (Eof, Park)).then(|| Resume {
            park: self.id,
            sent: self.sent,
            taken: self.taken,
            backlog: self.inbox.len(),
        })
    }

    /// Continues on a new tunnel. The backlogs are those that the two ends stated when it was opened.
    ///
    /// A new tunnel comes with empty windows, which would let a stalled stream's backlog grow with every move. So
    /// each end first sends as much filler as its peer has backlog. The peer drops the filler, but gives credit for it
    /// only as the backlog drains.
    pub fn resume(&mut self, id: TunnelId, wire: Wire, own_backlog: usize, peer_backlog: usize) {
        (self.uncredited, self.filler_due, self.filler_owed) = (0, own_backlog, peer_backlog.min(MAX_BACKLOG));
        (self.id, self.wire, self.credit, self.peer_end) = (id, Some(wire), Credit::AsDelivered, None);
        if self.own_end.take() == Some(Ending::Eof) {
            self.end(Ending::Eof);
        }
    }
}

impl Ending {
    pub(crate) fn of(code: u8) -> Option<Self> {
        [Self::Eof, Self::Park, Self::Close, Self::Abort].get(usize::from(code)).copied()
    }
}
