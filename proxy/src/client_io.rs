//! A client's socket. It paces a client that is being slowed, and makes up for what hyper does not tell.

use std::io::{self, IoSlice, Write};
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, Bytes};
use futures_util::FutureExt;
use hatchway_node::metrics::limit_reached;
use hatchway_tunnel::read_ahead::ReadAhead;
use hatchway_tunnel::socket::Socket;
use http::StatusCode;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, ReadBuf};
use tokio::time::{Sleep, sleep, timeout};
use tokio_rustls::server::TlsStream;
use tokio_util::either::Either;

use crate::accept::CONNECTION_WINDOW;
use crate::metrics;
use crate::refusal::{Form, Refusal};
use crate::visit::Visit;

const LINGER_LIMIT: Duration = Duration::from_secs(2);
/// More than a client can have had in flight.
const LINGER_BYTES: u64 = 16 << 20;
/// What a client that is being slowed is read for, between its waits.
const SLOWED_READ: usize = 1024;

pub type Transport = Either<Socket, Box<TlsStream<ReadAhead<Socket>>>>;

pub struct ClientIo {
    transport: Transport,
    visit: Arc<Visit>,
    is_http1: bool,
    /// hyper answers a head that it cannot parse by itself, with a bare status. This is sent in that answer's place.
    own_answer: Bytes,
    penalty: Option<Pin<Box<Sleep>>>,
    /// The last read found nothing, so no layer above the socket holds anything.
    is_drained: bool,
}

impl ClientIo {
    pub fn new(transport: Transport, visit: Arc<Visit>, is_http1: bool) -> Self {
        Self { transport, visit, is_http1, own_answer: Bytes::new(), penalty: None, is_drained: false }
    }

    /// From here on it carries no HTTP, and is never idle.
    pub fn upgraded(self) -> Self {
        self.visit.place.keep();
        self.visit.conduct.acquit();
        Self { is_http1: false, ..self }
    }

    /// To go out at the next flush.
    pub fn refuse(&mut self, status: StatusCode, detail: &'static str) {
        let refusal = Refusal { status, ..Refusal::bad_request(detail) };
        metrics::observe_request(None, Some(refusal.code), Duration::ZERO);
        self.visit.conduct.strike();
        let (head, body) = refusal.answer(Form::Json, None).into_parts();
        let mut bytes =
            format!("HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: {}\r\n", body.len()).into_bytes();
        for (name, value) in &head.headers {
            _ = write!(bytes, "{name}: {}\r\n", value.to_str().unwrap_or_default());
        }
        self.own_answer = [&bytes[..], b"\r\n", &body].concat().into();
    }

    /// hyper reads several times for each request, to see whether the client has gone.
    fn poll_freely(&mut self, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        if let (true, Either::Right(tls)) = (self.is_drained, &self.transport)
            && let Some(socket) = tls.get_ref().0.drained()
        {
            ready!(socket.poll_readable(cx))?;
        }
        let polled = Pin::new(&mut self.transport).poll_read(cx, buf);
        self.is_drained = polled.is_pending();
        polled
    }

    fn poll_slowly(&mut self, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>, wait: Duration) -> Poll<io::Result<()>> {
        ready!(self.penalty.get_or_insert_with(|| Box::pin(sleep(wait))).poll_unpin(cx));
        let mut little = ReadBuf::new(buf.initialize_unfilled_to(buf.remaining().min(SLOWED_READ)));
        ready!(Pin::new(&mut self.transport).poll_read(cx, &mut little))?;
        let count = little.filled().len();
        buf.advance(count);
        (self.penalty, self.is_drained) = (None, false);
        limit_reached("refused_requests");
        Poll::Ready(Ok(()))
    }
}

impl AsyncRead for ClientIo {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let before = buf.filled().len();
        ready!(match self.visit.conduct.penalty() {
            Some(wait) => self.poll_slowly(cx, buf, wait),
            None => self.poll_freely(cx, buf),
        })?;
        let (visit, arrived) = (&self.visit, &buf.filled()[before..]);
        if self.is_http1 && !visit.answering.load(Relaxed) {
            if !visit.in_head.swap(true, Relaxed) || visit.place.at_rest() == Some(0) {
                visit.is_ambiguous.store(states_two_lengths(arrived), Relaxed);
            }
        } else if !self.is_http1 && visit.unread.read(arrived.len()) > 2 * CONNECTION_WINDOW as usize {
            limit_reached("unread_bodies");
            return Poll::Ready(Err(io::ErrorKind::QuotaExceeded.into()));
        }
        Poll::Ready(Ok(()))
    }
}

/// hyper takes `Content-Length` out of such a head, so only the bytes show it. If the head is pipelined or comes in
/// pieces it is missed here: its body is then read as chunked and framed afresh, and its connection closed.
fn states_two_lengths(bytes: &[u8]) -> bool {
    let lines = memchr::memchr_iter(b'\n', bytes).map(|end| &bytes[end + 1..]);
    let (mut length, mut coding) = (false, false);
    for line in lines.take_while(|line| !line.starts_with(b"\r") && !line.starts_with(b"\n")) {
        let is = |name: &[u8]| line.get(..name.len()).is_some_and(|start| start.eq_ignore_ascii_case(name));
        (length, coding) = (length || is(b"content-length:"), coding || is(b"transfer-encoding:"));
    }
    length && coding
}

impl AsyncWrite for ClientIo {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(buf)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        if !self.is_http1 || self.visit.answering.load(Relaxed) {
            return Pin::new(&mut self.transport).poll_write_vectored(cx, bufs);
        }
        match bufs.first().and_then(|head| head.get(9..12)) {
            Some(b"414") => self.refuse(StatusCode::URI_TOO_LONG, "the request's target is over 64 KiB"),
            Some(b"431") => self.refuse(
                StatusCode::REQUEST_HEADER_FIELDS_TOO_LARGE,
                "the request's head is too large (--max-head), or has over 100 fields",
            ),
            _ => self.refuse(StatusCode::BAD_REQUEST, "the request is not valid HTTP, or its length is ambiguous"),
        }
        Poll::Ready(Ok(bufs.iter().map(|buf| buf.len()).sum()))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Self { transport, own_answer, visit, .. } = self.get_mut();
        while own_answer.has_remaining() {
            if ready!(tokio_util::io::poll_write_buf(Pin::new(&mut *transport), cx, own_answer))? == 0 {
                return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
            }
        }
        ready!(Pin::new(transport).poll_flush(cx))?;
        if visit.place.at_rest().is_some() {
            visit.answering.store(false, Relaxed);
        }
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        ready!(self.as_mut().poll_flush(cx))?;
        Pin::new(&mut self.transport).poll_shutdown(cx)
    }
}

/// Reads for a moment after the last answer. Closing with bytes unread would reset the connection, and the client
/// might never see that answer.
pub async fn linger(io: impl AsyncRead + Unpin) {
    _ = timeout(LINGER_LIMIT, tokio::io::copy(&mut io.take(LINGER_BYTES), &mut tokio::io::sink())).await;
}
