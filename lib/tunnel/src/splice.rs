//! Joins a stream to a socket, as the guest does for an app and the proxy for a WebSocket.

use std::cell::RefCell;
use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::{Sleep, sleep};
use tokio_util::io::{poll_read_buf, poll_write_buf};

use crate::{BULK, CHUNK, Ending, Stream, frame};

/// How long the last bytes of a socket that has failed are given to reach the other end.
const LINGER: Duration = Duration::from_secs(5);

thread_local! {
    /// Shared, so that an idle stream has no buffer of its own.
    static SCRATCH: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

#[derive(Debug)]
pub struct Splice<T> {
    socket: T,
    /// Read from the socket and not yet sent. It stays here across a park.
    outgoing: Bytes,
    /// Goes to the socket ahead of the stream's bytes.
    first: Bytes,
    writing: Writing,
    linger: Option<Pin<Box<Sleep>>>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Writing {
    Flushed,
    Unflushed,
    Shut,
    Failed,
}

/// How a splice ended.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Spliced {
    /// The socket has been given all that the peer sent, and end-of-file.
    Whole,
    /// The peer's socket failed or the tunnel broke. The socket has been given what arrived, and no end-of-file.
    CutShort,
    SocketFailed,
}

impl<T: AsyncRead + AsyncWrite + Unpin> Splice<T> {
    pub fn new(socket: T) -> Self {
        Self::with_read_ahead(socket, Bytes::new(), Bytes::new())
    }

    /// For a socket and a stream that were read past the point where the splice begins.
    pub fn with_read_ahead(socket: T, from_socket: Bytes, from_stream: Bytes) -> Self {
        Self { socket, outgoing: from_socket, first: from_stream, writing: Writing::Flushed, linger: None }
    }

    pub fn into_socket(self) -> T {
        self.socket
    }

    /// Moves what can be moved. The caller pumps the stream first. While the stream is parked this goes on delivering
    /// its backlog, and reads nothing.
    pub fn poll(&mut self, stream: &mut Stream, cx: &mut Context<'_>) -> Poll<Spliced> {
        match stream.peer_end() {
            Some(Ending::Park) => stream.park(),
            Some(ending @ (Ending::Close | Ending::Abort)) => stream.end(ending),
            Some(Ending::Eof) | None => {}
        }
        if let Poll::Ready(Err(_)) = self.poll_deliver(stream, cx) {
            self.writing = Writing::Failed;
        }
        // A socket that fails a write may still have something to say, such as why. Reading it ends this half.
        if self.writing == Writing::Failed {
            stream.discard();
            if self.linger.get_or_insert_with(|| Box::pin(sleep(LINGER))).as_mut().poll(cx).is_ready() {
                stream.reset();
            }
        }
        _ = self.poll_collect(stream, cx);

        if stream.has_tunnel() || stream.parked().is_some() {
            return Poll::Pending;
        }
        match (self.writing, stream.peer_end()) {
            (Writing::Failed, _) => Poll::Ready(Spliced::SocketFailed),
            (Writing::Shut, _) => Poll::Ready(Spliced::Whole),
            (Writing::Flushed, Some(Ending::Abort | Ending::Park)) if self.delivered(stream) => {
                Poll::Ready(Spliced::CutShort)
            }
            _ => Poll::Pending,
        }
    }

    fn delivered(&self, stream: &Stream) -> bool {
        self.first.is_empty() && stream.front().is_empty()
    }

    fn poll_deliver(&mut self, stream: &mut Stream, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while self.writing != Writing::Failed && !self.delivered(stream) {
            let written = match self.first.is_empty() {
                true => stream.poll_write_to(cx, Pin::new(&mut self.socket)),
                false => poll_write_buf(Pin::new(&mut self.socket), cx, &mut self.first),
            };
            if ready!(written)? == 0 {
                return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
            }
            self.writing = Writing::Unflushed;
        }
        if self.writing == Writing::Unflushed {
            ready!(Pin::new(&mut self.socket).poll_flush(cx))?;
            self.writing = Writing::Flushed;
        }
        if self.writing == Writing::Flushed && matches!(stream.peer_end(), Some(Ending::Eof | Ending::Close)) {
            ready!(Pin::new(&mut self.socket).poll_shutdown(cx))?;
            self.writing = Writing::Shut;
        }
        Poll::Ready(Ok(()))
    }

    fn poll_collect(&mut self, stream: &mut Stream, cx: &mut Context<'_>) -> Poll<()> {
        while stream.can_send() {
            ready!(stream.poll_send(cx, &mut self.outgoing));
            match ready!(self.poll_read(stream, cx)) {
                Ok(1..) => {}
                // A failed write has consumed the reset, after which a read shows a false end-of-file.
                Ok(0) if self.writing != Writing::Failed => stream.end(Ending::Eof),
                _ => stream.end(Ending::Abort),
            }
        }
        Poll::Ready(())
    }

    /// Sends what it reads, and leaves in `outgoing` what cannot go at once.
    fn poll_read(&mut self, stream: &mut Stream, cx: &mut Context<'_>) -> Poll<io::Result<usize>> {
        self.outgoing = Bytes::new();
        SCRATCH.with_borrow_mut(|scratch| {
            scratch.clear();
            // With its frame's header it then fits one VSOCK packet.
            scratch.reserve_exact(CHUNK - frame::HEADER);
            let length = ready!(poll_read_buf(Pin::new(&mut self.socket), cx, scratch))?;
            let mut rest = &scratch[..];
            if length >= BULK {
                self.outgoing = std::mem::take(scratch).into();
            } else if stream.poll_send(cx, &mut rest).is_pending() {
                self.outgoing = Bytes::copy_from_slice(rest);
            }
            Poll::Ready(Ok(length))
        })
    }
}
