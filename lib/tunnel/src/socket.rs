//! A socket at the end of a stream, or under a connection that carries many.
//!
//! It makes its own system calls. tokio's streams ask the runtime before each write, and go through the C library's
//! points of cancellation. They also always listen for room to write, which a Unix socket or VSOCK announces each time
//! that its peer reads, and that would wake a process for nothing after each write.

#![expect(unsafe_code, reason = "the kernel reads into memory that is not initialised, and tokio is given descriptors")]

use std::io::{self, ErrorKind, IoSlice};
use std::os::fd::{AsFd, OwnedFd};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use rustix::net::{self, RecvFlags, SendAncillaryBuffer, SendFlags, Shutdown, sockopt};
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::net::TcpStream;

use crate::{BULK, WINDOW};

#[derive(Debug)]
pub struct Socket {
    socket: AsyncFd<OwnedFd>,
    kind: Kind,
    is_blocked: bool,
}

#[derive(Debug)]
enum Kind {
    Tcp {
        resets: bool,
    },
    /// With a second descriptor to listen for room on, for as long as writes are being blocked.
    Link(Option<AsyncFd<OwnedFd>>),
}

impl Socket {
    /// Dropped without having been shut down, it resets its connection, so that nothing cut short looks whole.
    pub fn tcp(tcp: TcpStream) -> io::Result<Self> {
        Self::of_tcp(tcp, true)
    }

    /// Between a proxy and a netgtw.
    pub fn trunk(tcp: TcpStream) -> io::Result<Self> {
        if tcp.peer_addr()?.ip().is_loopback() {
            leave_unpaced(&tcp);
        }
        Self::of_tcp(tcp, false)
    }

    fn of_tcp(tcp: TcpStream, resets: bool) -> io::Result<Self> {
        tcp.set_nodelay(true)?;
        let socket = register(tcp.into_std()?.into(), Interest::READABLE | Interest::WRITABLE)?;
        Ok(Self { socket, kind: Kind::Tcp { resets }, is_blocked: false })
    }

    /// A Unix socket or VSOCK, which does not block.
    pub fn link(socket: impl Into<OwnedFd>) -> io::Result<Self> {
        let socket = socket.into();
        // By default a Unix socket holds less than one tunnel's window, and the two ends take many short turns.
        sockopt::set_socket_send_buffer_size(&socket, 2 * WINDOW)?;
        Ok(Self { socket: register(socket, Interest::READABLE)?, kind: Kind::Link(None), is_blocked: false })
    }

    pub fn poll_readable(&self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.socket.poll_read_ready(cx).map_ok(drop)
    }
}

/// For loopback, which is never congested. A default such as BBR would model it, and set a timer for every large write.
pub fn leave_unpaced(tcp: impl AsFd) {
    // Every kernel has Reno.
    _ = sockopt::set_tcp_congestion(tcp, "reno");
}

fn register(socket: OwnedFd, interest: Interest) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: it is owned, and nothing here takes it out or replaces it.
    Ok(unsafe { AsyncFd::register_with_interest(socket, interest) }?)
}

impl Drop for Socket {
    fn drop(&mut self) {
        if let Kind::Tcp { resets: true } = self.kind {
            _ = sockopt::set_socket_linger(&self.socket, Some(Duration::ZERO));
        }
    }
}

impl AsyncRead for Socket {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        loop {
            let mut readable = ready!(self.socket.poll_read_ready(cx))?;
            // SAFETY: `recv` only writes to it.
            let receive = |socket: &_| Ok(net::recv(socket, unsafe { buf.unfilled_mut() }, RecvFlags::empty())?.1);
            let Ok(count) = readable.try_io(receive) else { continue };
            let count = count?;
            // It has been drained, which saves the call that would find that out.
            if (1..buf.remaining()).contains(&count) {
                readable.clear_ready();
            }
            // SAFETY: that many have just been written.
            unsafe { buf.assume_init(count) };
            buf.advance(count);
            return Poll::Ready(Ok(()));
        }
    }
}

impl AsyncWrite for Socket {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(buf)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let Self { socket, kind, is_blocked } = self.get_mut();
        let send = |socket: &AsyncFd<OwnedFd>| -> io::Result<usize> {
            Ok(match bufs {
                [only] => net::send(socket, only, SendFlags::NOSIGNAL),
                _ => net::sendmsg(socket, bufs, &mut SendAncillaryBuffer::default(), SendFlags::NOSIGNAL),
            }?)
        };
        let mut sent = if *is_blocked { Err(ErrorKind::WouldBlock.into()) } else { send(socket) };
        while sent.as_ref().is_err_and(|error| error.kind() == ErrorKind::WouldBlock) {
            *is_blocked = true;
            let waiting = match kind {
                Kind::Tcp { .. } => &*socket,
                Kind::Link(Some(second)) => second,
                Kind::Link(none) => none.insert(register(socket.get_ref().try_clone()?, Interest::WRITABLE)?),
            };
            sent = ready!(waiting.poll_write_ready(cx))?.try_io(send).unwrap_or(sent);
        }
        *is_blocked = false;
        // In a bulk transfer it would soon be blocked again.
        if let (Kind::Link(second), Ok(..BULK)) = (kind, &sent) {
            *second = None;
        }
        Poll::Ready(sent)
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        net::shutdown(&self.socket, Shutdown::Write)?;
        if let Kind::Tcp { resets } = &mut self.kind {
            *resets = false;
        }
        Poll::Ready(Ok(()))
    }
}
