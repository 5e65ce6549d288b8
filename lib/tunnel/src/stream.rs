//! One end of a byte stream. It outlives the tunnels that carry it: parked, it has none.
//!
//! One task owns a stream, and calls [`Stream::pump`] each time it is polled, whether or not anything can be passed
//! on. Frames left unread in h2 would cost memory without bound, and would hide a park mark.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes};
use h2::{RecvStream, SendStream};
use http::{HeaderMap, HeaderName, HeaderValue};
use tokio::io::AsyncWrite;

use crate::inbox::Inbox;
use crate::memory::Charge;
use crate::open::{Resume, TunnelId};
use crate::{Broken, CHUNK, MAX_BACKLOG};

#[derive(Debug)]
pub struct Stream {
    id: TunnelId,
    wire: Option<Wire>,
    inbox: Inbox,
    /// What it takes is charged to the same account.
    charge: Option<Charge>,
    credit: Credit,
    sent: u64,
    taken: u64,
    own_end: Option<Ending>,
    peer_end: Option<Ending>,
}

/// How one half of a tunnel ends. Each is a trailer, and so comes after all the data. A half that stops without one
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
        let (inbox, credit) = (Inbox::default(), Credit::AsDelivered);
        Self { id, wire: Some(wire), inbox, charge: None, credit, sent: 0, taken: 0, own_end: None, peer_end: None }
    }

    /// One that is reset if what it takes would overdraw the account of `charge`.
    pub fn charged(id: TunnelId, wire: Wire, charge: Charge) -> Self {
        let mut stream = Self::new(id, wire);
        stream.charge = Some(charge);
        stream
    }

    /// Takes everything that has arrived into memory. After an error the tunnel is gone, and what was taken remains.
    pub fn pump(&mut self, cx: &mut Context<'_>) -> Result<(), Broken> {
        self.take_frames(cx).inspect_err(|_| self.reset())?;
        self.settle();
        Ok(())
    }

    fn take_frames(&mut self, cx: &mut Context<'_>) -> Result<(), Broken> {
        let Some(wire) = &mut self.wire else { return Ok(()) };
        while self.peer_end.is_none() {
            let Poll::Ready(frame) = wire.recv.poll_data(cx)? else { return Ok(()) };
            let Some(mut frame) = frame else {
                let Poll::Ready(trailers) = wire.recv.poll_trailers(cx)? else { return Ok(()) };
                self.peer_end = Some(trailers.as_ref().and_then(Ending::read).ok_or(Broken::Reset)?);
                break;
            };
            wire.uncredited += frame.len();
            let filler = wire.filler_due.min(frame.len());
            wire.filler_due -= filler;
            frame.advance(filler);
            self.taken += frame.len() as u64;
            self.inbox.push(frame, self.charge.as_ref().map(Charge::account))?;
            if self.inbox.len() > MAX_BACKLOG {
                return Err(Broken::Overflow);
            }
        }
        // With the peer's half ended, only this shows a reset.
        if self.own_end.is_none() && wire.send.poll_reset(cx).is_ready() { Err(Broken::Reset) } else { Ok(()) }
    }

    /// Gives credit where it is due, and lets go of a tunnel whose halves have both ended.
    fn settle(&mut self) {
        if self.own_end.is_some() && self.peer_end.is_some() {
            self.wire = None;
        }
        let Some(wire) = &mut self.wire else { return };
        let due = match self.credit {
            // h2 would not send so little anyway, and each call to it takes a lock.
            Credit::AsDelivered if wire.uncredited < CHUNK / 4 => 0,
            Credit::AsDelivered => wire.uncredited.saturating_sub(self.inbox.len()),
            Credit::AsTaken => wire.uncredited,
            Credit::Withheld => 0,
        };
        if due > 0 {
            wire.uncredited -= due;
            // It fails only on a stream that is gone, which the next pump reports.
            _ = wire.recv.flow_control().release_capacity(due);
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

    /// Waits until some of `wanted` bytes can be sent, and says how many. While parked it waits with no waker: the
    /// task that owns the stream is the one that resumes it.
    pub fn poll_room(&mut self, cx: &mut Context<'_>, wanted: usize) -> Poll<Result<usize, Broken>> {
        static FILLER: [u8; CHUNK] = [0; CHUNK];
        let Some(wire) = self.wire.as_mut().filter(|_| self.own_end.is_none()) else { return Poll::Pending };
        while wire.filler_owed > 0 {
            let room = ready!(wire.poll_room(cx, wire.filler_owed.min(CHUNK)))?;
            wire.send(Bytes::from_static(&FILLER[..room]))?;
            wire.filler_owed -= room;
        }
        wire.poll_room(cx, wanted)
    }

    /// Sends no more than [`Stream::poll_room`] allowed, so that a trailer never queues behind blocked data.
    pub fn send(&mut self, bytes: Bytes) -> Result<(), Broken> {
        self.sent += bytes.len() as u64;
        self.wire.as_mut().ok_or(Broken::Reset)?.send(bytes)
    }

    /// Ready when all of `bytes` has gone. If the tunnel fails, the stream is left reset and the task is woken.
    pub fn poll_send(&mut self, cx: &mut Context<'_>, bytes: &mut Bytes) -> Poll<()> {
        while !bytes.is_empty() {
            let room = ready!(self.poll_room(cx, bytes.len()));
            if room
                .and_then(|room| {
                    self.send(if room < bytes.len() { bytes.split_to(room) } else { std::mem::take(bytes) })
                })
                .is_err()
            {
                self.reset();
                cx.waker().wake_by_ref();
                return Poll::Pending;
            }
        }
        Poll::Ready(())
    }

    /// Ends this half, unless it has ended.
    pub fn end(&mut self, ending: Ending) {
        let Some(wire) = self.wire.as_mut().filter(|_| self.own_end.is_none()) else { return };
        // If the stream is gone, the next pump reports it.
        if wire.send.send_trailers(ending.trailers()).is_ok() {
            self.own_end = Some(ending);
            self.settle();
        }
    }

    /// Resets the tunnel, dropping whatever is still queued on it. What was taken remains, and is still whole if the
    /// peer had ended it.
    pub fn reset(&mut self) {
        if let Some(mut wire) = self.wire.take() {
            wire.send.send_reset(h2::Reason::CANCEL);
        }
        self.own_end = Some(Ending::Abort);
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
    pub fn resume(&mut self, id: TunnelId, mut wire: Wire, own_backlog: usize, peer_backlog: usize) {
        (wire.filler_due, wire.filler_owed) = (own_backlog, peer_backlog.min(MAX_BACKLOG));
        (self.id, self.wire, self.credit, self.peer_end) = (id, Some(wire), Credit::AsDelivered, None);
        if self.own_end.take() == Some(Ending::Eof) {
            self.end(Ending::Eof);
        }
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        self.reset();
    }
}

/// The HTTP/2 stream of one tunnel.
#[derive(Debug)]
pub struct Wire {
    send: SendStream<Bytes>,
    recv: RecvStream,
    /// Send capacity that h2 has given it, and that it has not used.
    room: usize,
    uncredited: usize,
    filler_due: usize,
    filler_owed: usize,
}

impl Wire {
    pub(crate) fn new(send: SendStream<Bytes>, recv: RecvStream) -> Self {
        Self { send, recv, room: 0, uncredited: 0, filler_due: 0, filler_owed: 0 }
    }

    fn poll_room(&mut self, cx: &mut Context<'_>, wanted: usize) -> Poll<Result<usize, Broken>> {
        if self.room < wanted {
            // A whole chunk, so that most small messages need not ask. All tunnels together can hold an eighth of the
            // connection's window in this way.
            self.send.reserve_capacity(wanted.max(CHUNK));
            self.room = self.send.capacity();
        }
        while self.room == 0 {
            ready!(self.send.poll_capacity(cx)).ok_or(Broken::Reset)??;
            self.room = self.send.capacity();
        }
        Poll::Ready(Ok(self.room.min(wanted)))
    }

    fn send(&mut self, bytes: Bytes) -> Result<(), Broken> {
        self.room = self.room.saturating_sub(bytes.len());
        Ok(self.send.send_data(bytes, false)?)
    }
}

impl Ending {
    const TRAILER: &str = "hatchway-end";

    fn word(self) -> &'static str {
        match self {
            Self::Eof => "eof",
            Self::Park => "park",
            Self::Close => "close",
            Self::Abort => "abort",
        }
    }

    fn trailers(self) -> HeaderMap {
        HeaderMap::from_iter([(HeaderName::from_static(Self::TRAILER), HeaderValue::from_static(self.word()))])
    }

    fn read(trailers: &HeaderMap) -> Option<Self> {
        let word = trailers.get(Self::TRAILER)?;
        [Self::Eof, Self::Park, Self::Close, Self::Abort].into_iter().find(|ending| word == ending.word())
    }
}
