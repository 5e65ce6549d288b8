//! Gathers the frames of many streams into one write.
//!
//! A connection's task writes once the other ready tasks have had their turn, and for as long as they add to it, a few
//! turns more. There is no timer, so a lone request does not wait.

use std::io::{self, IoSlice};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::{BULK, CHUNK};

/// Past this, gathering more saves nothing and only adds delay.
const ENOUGH: usize = CHUNK;
/// While more keeps coming, how many more times the other sockets are looked at before it all goes out.
const MOST_WAITS: u32 = 12;
/// What is read in one turn, so that a peer which floods its connection cannot keep the thread from all the others.
pub(crate) const TURN_BYTES: usize = 4 * CHUNK;
/// A small frame costs as much as a large one, so each read counts for at least this much.
const LEAST_READ: usize = CHUNK / 2;

/// Says when to write. It starts afresh once all has gone out.
#[derive(Debug, Default)]
pub(crate) struct Gathering {
    writes: u32,
    /// How many there had been at the last wait.
    seen: u32,
    waits: u32,
    is_sending: bool,
}

impl Gathering {
    /// Counts a write. True of the first.
    pub fn add(&mut self) -> bool {
        self.writes = self.writes.saturating_add(1);
        self.writes == 1
    }

    /// True when it is time to write the `gathered` bytes, and false if there is nothing to do.
    pub fn poll_due(&mut self, cx: &mut Context<'_>, gathered: usize) -> Poll<bool> {
        let is_growing = self.writes > std::mem::replace(&mut self.seen, self.writes).max(1);
        if is_growing && gathered < ENOUGH && self.waits < MOST_WAITS && !self.is_sending {
            self.waits += 1;
            come_back_after_other_sockets(cx);
            return Poll::Pending;
        }
        self.is_sending = self.writes > 0;
        Poll::Ready(self.is_sending)
    }
}

/// After a plain wake-up, the runtime would not look at its sockets first.
pub fn come_back_after_other_sockets(cx: &mut Context<'_>) {
    _ = pin!(tokio::task::yield_now()).poll(cx);
}

/// For HTTP/2, since h2 flushes after every DATA frame. Here a flush does nothing.
///
/// One clone goes to h2, and the connection's task keeps the other for [`Coalesced::poll_send`].
pub struct Coalesced<T>(Arc<Mutex<Gathered<T>>>);

struct Gathered<T> {
    io: T,
    bytes: Vec<u8>,
    written: usize,
    /// In this turn of the connection's task.
    read: usize,
    gathering: Gathering,
    /// The first write came in this turn, so the other tasks have yet to have theirs.
    is_fresh: bool,
}

impl<T: AsyncWrite + Unpin> Coalesced<T> {
    pub fn new(io: T) -> Self {
        let (bytes, written, read, gathering, is_fresh) = Default::default();
        Self(Arc::new(Mutex::new(Gathered { io, bytes, written, read, gathering, is_fresh })))
    }

    /// To be called at the end of each poll of the connection.
    pub fn poll_send(&self, cx: &mut Context<'_>) -> io::Result<()> {
        let gathered = &mut *self.0.lock();
        gathered.read = 0;
        if std::mem::take(&mut gathered.is_fresh) {
            cx.waker().wake_by_ref();
        } else if gathered.gathering.poll_due(cx, gathered.bytes.len()) == Poll::Ready(true)
            && gathered.poll_write_out(cx)?.is_ready()
            && Pin::new(&mut gathered.io).poll_flush(cx)?.is_ready()
        {
            gathered.gathering = Gathering::default();
        }
        Ok(())
    }
}

impl<T: AsyncWrite + Unpin> Gathered<T> {
    fn poll_write_out(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while self.written < self.bytes.len() {
            match ready!(Pin::new(&mut self.io).poll_write(cx, &self.bytes[self.written..]))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                written => self.written += written,
            }
        }
        self.bytes.clear();
        self.written = 0;
        Poll::Ready(Ok(()))
    }
}

impl<T> Clone for Coalesced<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for Coalesced<T> {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let (mut gathered, before) = (self.0.lock(), buf.filled().len());
        if gathered.read >= TURN_BYTES {
            gathered.read = 0;
            come_back_after_other_sockets(cx);
            return Poll::Pending;
        }
        ready!(Pin::new(&mut gathered.io).poll_read(cx, buf))?;
        gathered.read += LEAST_READ.max(buf.filled().len() - before);
        Poll::Ready(Ok(()))
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for Coalesced<T> {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(buf)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let mut gathered = self.0.lock();
        let is_bulk = bufs.iter().any(|buf| buf.len() >= BULK);
        if is_bulk || gathered.bytes.len() >= ENOUGH {
            ready!(gathered.poll_write_out(cx))?;
        }
        gathered.is_fresh |= gathered.gathering.add();
        if is_bulk {
            return Pin::new(&mut gathered.io).poll_write_vectored(cx, bufs);
        }
        let before = gathered.bytes.len();
        for buf in bufs {
            gathered.bytes.extend_from_slice(buf);
        }
        Poll::Ready(Ok(gathered.bytes.len() - before))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut gathered = self.0.lock();
        ready!(gathered.poll_write_out(cx))?;
        Pin::new(&mut gathered.io).poll_shutdown(cx)
    }
}
