//! Gathers the frames of many tunnels into one write.
//!
//! h2 flushes after every DATA frame. Here a flush does nothing, and the connection's task writes everything out
//! once the other ready tasks have had their turn, and for as long as they add to it, a few turns more. There is no
//! timer, so a lone request does not wait.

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
const TURN_BYTES: usize = 4 * CHUNK;
/// A small frame costs as much as a large one, so each read counts for at least this much.
const LEAST_READ: usize = CHUNK / 2;

/// One clone goes to h2, and the connection's task keeps the other for [`Coalesced::poll_send`].
pub struct Coalesced<T>(Arc<Mutex<Gathered<T>>>);

struct Gathered<T> {
    io: T,
    bytes: Vec<u8>,
    written: usize,
    /// In this turn of the connection's task.
    read: usize,
    /// Writes since the last time that all went out.
    writes: u32,
    turn: Turn,
}

#[derive(Clone, Copy, PartialEq)]
enum Turn {
    Idle,
    /// With how often it has waited, and how many writes there had been before the last wait.
    Gathering {
        waits: u32,
        writes: u32,
    },
    Sending,
}

impl<T: AsyncWrite + Unpin> Coalesced<T> {
    pub fn new(io: T) -> Self {
        Self(Arc::new(Mutex::new(Gathered { io, bytes: Vec::new(), written: 0, read: 0, writes: 0, turn: Turn::Idle })))
    }

    /// To be called at the end of each poll of the connection.
    pub fn poll_send(&self, cx: &mut Context<'_>) -> io::Result<()> {
        let gathered = &mut *self.0.lock();
        gathered.read = 0;
        let is_worth_a_wait = |before: u32| gathered.writes > before.max(1) && gathered.bytes.len() < ENOUGH;
        match gathered.turn {
            Turn::Idle => {}
            Turn::Gathering { waits: 0, .. } => {
                gathered.turn = Turn::Gathering { waits: 1, writes: 0 };
                cx.waker().wake_by_ref();
            }
            Turn::Gathering { waits: waits @ ..=MOST_WAITS, writes } if is_worth_a_wait(writes) => {
                gathered.turn = Turn::Gathering { waits: waits + 1, writes: gathered.writes };
                come_back_after_other_sockets(cx);
            }
            Turn::Gathering { .. } | Turn::Sending => {
                gathered.turn = Turn::Sending;
                if gathered.poll_write_out(cx)?.is_ready() && Pin::new(&mut gathered.io).poll_flush(cx)?.is_ready() {
                    (gathered.turn, gathered.writes) = (Turn::Idle, 0);
                }
            }
        }
        Ok(())
    }
}

/// After a plain wake-up, the runtime would not look at its sockets first.
pub fn come_back_after_other_sockets(cx: &mut Context<'_>) {
    _ = pin!(tokio::task::yield_now()).poll(cx);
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
        if gathered.turn == Turn::Idle {
            gathered.turn = Turn::Gathering { waits: 0, writes: 0 };
        }
        if is_bulk {
            return Pin::new(&mut gathered.io).poll_write_vectored(cx, bufs);
        }
        gathered.writes = gathered.writes.saturating_add(1);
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
