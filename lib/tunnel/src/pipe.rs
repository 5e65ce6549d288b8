//! A socket within one process, for a stream that ends at a protocol of Hatchway's own.

use std::io::{self, ErrorKind, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};

use bytes::{Buf, BytesMut};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::WINDOW;

/// Dropped without having been shut down, it gives its peer an error and not end-of-file, as a reset would.
#[derive(Debug)]
pub struct Pipe {
    incoming: Arc<Mutex<Half>>,
    outgoing: Arc<Mutex<Half>>,
}

#[derive(Debug, Default)]
struct Half {
    bytes: BytesMut,
    shut: bool,
    abandoned: bool,
    reader: Option<Waker>,
    writer: Option<Waker>,
}

impl Pipe {
    pub fn pair() -> (Self, Self) {
        let [one, other]: [Arc<Mutex<Half>>; 2] = Default::default();
        (Self { incoming: one.clone(), outgoing: other.clone() }, Self { incoming: other, outgoing: one })
    }
}

fn wake(waker: &mut Option<Waker>) {
    waker.take().into_iter().for_each(Waker::wake);
}

impl Drop for Pipe {
    fn drop(&mut self) {
        for half in [&self.incoming, &self.outgoing] {
            let half = &mut *half.lock();
            half.abandoned = true;
            [&mut half.reader, &mut half.writer].into_iter().for_each(wake);
        }
    }
}

impl AsyncRead for Pipe {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let turn = ready!(tokio::task::coop::poll_proceed(cx));
        let mut half = self.incoming.lock();
        if half.bytes.is_empty() && !half.shut {
            if half.abandoned {
                return Poll::Ready(Err(ErrorKind::ConnectionReset.into()));
            }
            // An idle pipe keeps no buffer.
            (half.reader, half.bytes) = (Some(cx.waker().clone()), BytesMut::new());
            return Poll::Pending;
        }
        let count = half.bytes.len().min(buf.remaining());
        buf.put_slice(&half.bytes[..count]);
        half.bytes.advance(count);
        wake(&mut half.writer);
        turn.made_progress();
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Pipe {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(buf)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let mut half = self.outgoing.lock();
        let before = half.bytes.len();
        if half.abandoned || half.shut {
            return Poll::Ready(Err(ErrorKind::BrokenPipe.into()));
        }
        // Topping it up a little at a time would move what is in it over and over.
        if before >= WINDOW / 4 {
            half.writer = Some(cx.waker().clone());
            return Poll::Pending;
        }
        let count = bufs.iter().map(|buf| buf.len()).sum::<usize>().min(WINDOW - before);
        half.bytes.reserve(count);
        for buf in bufs {
            let room = before + count - half.bytes.len();
            half.bytes.extend_from_slice(&buf[..buf.len().min(room)]);
        }
        wake(&mut half.reader);
        Poll::Ready(Ok(count))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut half = self.outgoing.lock();
        half.shut = true;
        wake(&mut half.reader);
        Poll::Ready(Ok(()))
    }
}
