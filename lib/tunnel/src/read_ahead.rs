//! Reads many frames or records in one system call: h2 and rustls each ask for only a few kilobytes at a time.

use std::cell::Cell;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_util::io::poll_read_buf;

use crate::{BULK, CHUNK};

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

impl<T: AsyncRead + Unpin> AsyncRead for ReadAhead<T> {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let (Self { socket, ahead, given, is_behind }, mut polled) = (self.get_mut(), Poll::Ready(Ok(())));
        if ahead.is_empty() {
            if !*is_behind || buf.remaining() >= BULK {
                ready!(Pin::new(socket).poll_read(cx, buf))?;
                *is_behind |= buf.remaining() == 0;
                return polled;
            }
            (*ahead, *given) = (SPARE.take(), 0);
            ahead.reserve_exact(2 * CHUNK);
            polled = poll_read_buf(Pin::new(socket), cx, ahead).map_ok(|count| *is_behind = count >= buf.remaining());
        }
        let count = buf.remaining().min(ahead.len() - *given);
        buf.put_slice(&ahead[*given..][..count]);
        *given += count;
        if *given == ahead.len() {
            ahead.clear();
            SPARE.set(std::mem::take(ahead));
        }
        polled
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
        match bufs {
            // One TLS record, and `send` skips the file layer that tokio's `writev` goes through.
            [only] => Pin::new(&mut self.socket).poll_write(cx, only),
            _ => Pin::new(&mut self.socket).poll_write_vectored(cx, bufs),
        }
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
