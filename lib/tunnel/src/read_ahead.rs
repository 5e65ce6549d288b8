//! Reads many frames or records in one system call: rustls asks for only a few kilobytes at a time.

use std::cell::Cell;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncBufRead, AsyncRead, AsyncWrite, ReadBuf};
use tokio_util::io::poll_read_buf;

use crate::CHUNK;

thread_local! {
    /// Lent to whichever socket has bytes to hold, so that an idle one has no buffer.
    static SPARE: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

/// Goes directly on the socket, beneath any TLS.
pub struct ReadAhead<T> {
    socket: T,
    ahead: Vec<u8>,
    given: usize,
    /// The last read brought more than its caller had room for, or may have.
    is_behind: bool,
}

impl<T> ReadAhead<T> {
    pub fn new(socket: T) -> Self {
        Self { socket, ahead: Vec::new(), given: 0, is_behind: false }
    }

    /// The socket, unless some of what was read from it is still here.
    pub fn drained(&self) -> Option<&T> {
        self.ahead.is_empty().then_some(&self.socket)
    }
}

impl<T: AsyncRead + Unpin> AsyncBufRead for ReadAhead<T> {
    fn poll_fill_buf(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<&[u8]>> {
        let Self { socket, ahead, given, .. } = self.get_mut();
        if ahead.is_empty() {
            let mut spare = SPARE.take();
            spare.reserve_exact(2 * CHUNK);
            let polled = poll_read_buf(Pin::new(socket), cx, &mut spare);
            if spare.is_empty() {
                SPARE.set(spare);
                return polled.map_ok(|_| &[][..]);
            }
            (*ahead, *given) = (spare, 0);
        }
        Poll::Ready(Ok(&ahead[*given..]))
    }

    fn consume(mut self: Pin<&mut Self>, count: usize) {
        self.given += count;
        if count > 0 && self.given == self.ahead.len() {
            self.ahead.clear();
            SPARE.set(std::mem::take(&mut self.ahead));
        }
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for ReadAhead<T> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let was_drained = self.ahead.is_empty();
        if was_drained && !self.is_behind {
            ready!(Pin::new(&mut self.socket).poll_read(cx, buf))?;
            self.is_behind = buf.remaining() == 0;
            return Poll::Ready(Ok(()));
        }
        let ahead = ready!(self.as_mut().poll_fill_buf(cx))?;
        let count = buf.remaining().min(ahead.len());
        buf.put_slice(&ahead[..count]);
        self.is_behind &= !was_drained || buf.remaining() == 0;
        self.consume(count);
        Poll::Ready(Ok(()))
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for ReadAhead<T> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write(cx, buf)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write_vectored(cx, bufs)
    }

    fn is_write_vectored(&self) -> bool {
        self.socket.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}
