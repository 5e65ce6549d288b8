//! One client's connection: its socket, and how far it has got with its requests.

use std::io::{self, IoSlice, Write};
use std::net::IpAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, Bytes};
use hatchway_api::headers;
use hatchway_tunnel::socket::Socket;
use http::{HeaderMap, StatusCode};
use ipnet::IpNet;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio_rustls::server::TlsStream;
use tokio_util::either::Either;

use crate::metrics::{self, CONNECTIONS, Counted};
use crate::refusal::{Form, Refusal};
use crate::{Core, h2c};

const LINGER_LIMIT: Duration = Duration::from_secs(2);

pub type Transport = Either<Socket, Box<TlsStream<Socket>>>;

pub struct Visit {
    pub core: Arc<Core>,
    client: Client,
    h2c: h2c::Connections,
    begun: AtomicU64,
    ended: AtomicU64,
    /// Bytes have come since the last response, and have not made a whole head yet.
    in_head: AtomicBool,
    /// A response has been asked of the proxy, and not all of it has been written.
    answering: AtomicBool,
    _open: Counted,
}

impl Visit {
    pub fn new(core: Arc<Core>, address: IpAddr, is_plain: bool) -> Arc<Self> {
        let address = address.to_canonical();
        let is_load_balancer = core.proxy.settings.is_load_balancer(address);
        let is_local = address.is_loopback() && !is_load_balancer;
        let client = Client { address: address.to_string(), is_plain, is_load_balancer, is_local };
        let (h2c, begun, ended, answering) = Default::default();
        Arc::new(Self {
            core,
            client,
            h2c,
            begun,
            ended,
            in_head: true.into(),
            answering,
            _open: Counted::new(&CONNECTIONS),
        })
    }

    pub fn serve(self: &Arc<Self>) -> Serving {
        self.begun.fetch_add(1, Relaxed);
        self.core.serving.fetch_add(1, Relaxed);
        self.in_head.store(false, Relaxed);
        self.answering.store(true, Relaxed);
        Serving(self.clone())
    }

    /// How many requests it has made, if all have been answered.
    pub fn at_rest(&self) -> Option<u64> {
        Some(self.ended.load(Relaxed)).filter(|ended| *ended == self.begun.load(Relaxed))
    }

    pub fn is_in_head(&self) -> bool {
        self.in_head.load(Relaxed)
    }
}

/// Who is at the other end.
pub struct Client {
    pub address: String,
    /// Whether it came without TLS.
    pub is_plain: bool,
    pub is_load_balancer: bool,
    /// Whether it is a program on this machine.
    pub is_local: bool,
}

impl Client {
    /// The one that the request's sender used.
    pub fn scheme(&self, fields: &HeaderMap) -> &'static str {
        let is_told =
            self.is_load_balancer && fields.get(headers::FORWARDED_PROTO).is_some_and(|scheme| scheme == "https");
        if self.is_plain && !is_told { "http" } else { "https" }
    }
}

impl crate::Settings {
    pub(crate) fn is_load_balancer(&self, address: IpAddr) -> bool {
        self.load_balancers.iter().any(|network| network.contains(&address.to_canonical()))
    }
}

pub fn parse_network(text: &str) -> Result<IpNet, &'static str> {
    let text = text.trim();
    text.parse()
        .or_else(|_| text.parse::<IpAddr>().map(IpNet::from))
        .map_err(|_| "it is no address, and no network such as 10.0.0.0/8")
}

/// Held from a request's head to the end of its response.
pub struct Serving(Arc<Visit>);

impl Serving {
    pub fn core(&self) -> &Arc<Core> {
        &self.0.core
    }

    pub fn client(&self) -> &Client {
        &self.0.client
    }

    pub fn h2c(&self) -> &h2c::Connections {
        &self.0.h2c
    }
}

impl Drop for Serving {
    fn drop(&mut self) {
        self.0.ended.fetch_add(1, Relaxed);
        self.0.core.serving.fetch_sub(1, Relaxed);
    }
}

/// The socket of an HTTP/1.1 client. hyper answers a head that it cannot parse by itself, with a bare status, so here
/// that answer is swapped for one of Hatchway's.
pub struct ClientIo {
    transport: Transport,
    visit: Arc<Visit>,
    upgraded: bool,
    own_answer: Bytes,
}

impl ClientIo {
    pub fn new(transport: Transport, visit: Arc<Visit>) -> Self {
        Self { transport, visit, upgraded: false, own_answer: Bytes::new() }
    }

    /// From here on it carries no HTTP.
    pub fn upgraded(self) -> Self {
        Self { upgraded: true, ..self }
    }

    /// To go out at the next flush.
    pub fn refuse(&mut self, status: StatusCode, detail: &'static str) {
        let refusal = Refusal { status, ..Refusal::bad_request(detail) };
        metrics::observe_request(None, Some(refusal.code), Duration::ZERO);
        let (head, body) = refusal.answer(Form::Json, None).into_parts();
        let mut bytes =
            format!("HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: {}\r\n", body.len()).into_bytes();
        for (name, value) in &head.headers {
            _ = write!(bytes, "{name}: {}\r\n", value.to_str().unwrap_or_default());
        }
        self.own_answer = [&bytes[..], b"\r\n", &body].concat().into();
    }
}

impl AsyncRead for ClientIo {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        ready!(Pin::new(&mut self.transport).poll_read(cx, buf))?;
        if !self.visit.answering.load(Relaxed) {
            self.visit.in_head.store(true, Relaxed);
        }
        Poll::Ready(Ok(()))
    }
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
        if self.upgraded || self.visit.answering.load(Relaxed) {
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
        if visit.at_rest().is_some() {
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
pub async fn linger(mut io: ClientIo) {
    _ = tokio::time::timeout(LINGER_LIMIT, tokio::io::copy(&mut io, &mut tokio::io::sink())).await;
}
