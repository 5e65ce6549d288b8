//! HTTP/1.1 to the app, on one tunnel. A task owns the tunnel's stream, and requests take turns with its handle.

use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use bytes::{BufMut, Bytes, BytesMut};
use futures_util::FutureExt;
use hatchway_policy::{Signed, Time};
use hatchway_tunnel::{CHUNK, Ending, Stream};
use http::HeaderValue;
use hyper::client::conn::http1::{self, Connection, SendRequest};
use hyper::rt::{Read, ReadBufCursor, Write};
use hyper::upgrade::OnUpgrade;
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::{Instant, Sleep, sleep_until, timeout};

use crate::body::RequestBody;
use crate::grants::Entry;
use crate::journey::Opened;
use crate::tether::{Tether, Use};
use crate::{Core, upgrade};

const IDLE_LIMIT: Duration = Duration::from_secs(60);
/// How long a tunnel's last bytes are given to reach the app.
const CLOSE_LIMIT: Duration = Duration::from_secs(30);

/// Dropping it closes the tunnel, once the exchange on it is over.
pub struct Tunnel {
    pub sender: SendRequest<RequestBody>,
    pub shared: Arc<Shared>,
}

pub struct Shared {
    capability: Arc<Signed>,
    /// As `Hatchway-Generation` gives it.
    pub generation: HeaderValue,
    state: Mutex<State>,
}

struct State {
    /// Whose exchange is on the tunnel.
    user: Option<Arc<Entry>>,
    uploading: bool,
    responding: bool,
    /// When the exchange began, its upload ended, or the exchange before it did.
    since: Instant,
    timed_out: bool,
    /// Present once the tunnel may take no further request. From then on its task must hear of every change.
    closing: Option<Waker>,
}

impl Tunnel {
    /// With `upgrade`, a 101 turns the tunnel into a WebSocket's.
    pub fn start(
        core: &Arc<Core>,
        entry: &Entry,
        opened: Opened,
        upgrade: Option<oneshot::Receiver<OnUpgrade>>,
    ) -> Self {
        let capability = opened.capability.clone();
        let (tether, stream) = Tether::new(core.clone(), entry.sandbox.clone(), opened);
        let stream = Arc::new(Mutex::new(stream));
        let max_head = core.proxy.settings.max_head as usize;
        let mut http = http1::Builder::new();
        http.max_header_size(max_head).max_buf_size(max_head.max(CHUNK) + 4096);
        let handshake = http.handshake(TunnelIo(stream.clone())).now_or_never().and_then(Result::ok);
        let (sender, connection) = handshake.expect("an HTTP/1.1 handshake does no I/O");

        let since = Instant::now();
        let state = State { user: None, uploading: false, responding: false, since, timed_out: false, closing: None };
        let generation = capability.claims().execution.generation.into();
        let shared = Arc::new(Shared { capability, generation, state: state.into() });
        tokio::spawn(Task { tether, stream, shared: shared.clone(), uploaded: 0 }.run(connection, upgrade));
        Self { sender, shared }
    }

    pub fn capability(&self) -> &Arc<Signed> {
        &self.shared.capability
    }

    pub fn is_closed(&self) -> bool {
        self.shared.state.lock().closing.is_some()
    }

    pub fn takes_request(&self, now: Time) -> bool {
        now < self.capability().claims().expires() && !self.is_closed()
    }

    /// For a tunnel whose response has ended cleanly. The request's body may still be going.
    pub fn release(mut self, core: &Arc<Core>) {
        let finish = |tunnel: Self, core: &Core| {
            tunnel.shared.change(|state| (state.user, state.responding) = (None, false));
            if !tunnel.is_closed() {
                core.pool.put(tunnel);
            }
        };
        if self.sender.is_ready() || self.sender.is_closed() {
            return finish(self, core);
        }
        let core = core.clone();
        tokio::spawn(async move {
            _ = self.sender.ready().await;
            finish(self, &core);
        });
    }
}

impl Shared {
    pub fn begin(&self, user: Arc<Entry>, uploading: bool, now: Instant) {
        self.change(|state| (state.user, state.uploading, state.since) = (Some(user), uploading, now));
    }

    pub fn uploaded(&self) {
        self.change(|state| (state.uploading, state.since) = (false, Instant::now()));
    }

    pub fn responding(&self, now: Instant) {
        self.change(|state| (state.responding, state.since) = (true, now));
    }

    pub fn timed_out(&self) -> bool {
        self.state.lock().timed_out
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        let mut state = self.state.lock();
        change(&mut state);
        state.closing.iter().for_each(Waker::wake_by_ref);
    }
}

struct Task {
    tether: Tether,
    stream: Arc<Mutex<Stream>>,
    shared: Arc<Shared>,
    /// What had been sent when the clock last struck.
    uploaded: u64,
}

impl Task {
    async fn run(mut self, mut http: Connection<TunnelIo, RequestBody>, upgrade: Option<oneshot::Receiver<OnUpgrade>>) {
        let mut clock = pin!(sleep_until(Instant::now() + self.tick()));
        let ending = poll_fn(|cx| self.poll(cx, &mut http, clock.as_mut())).await;
        let user = {
            let mut state = self.shared.state.lock();
            state.closing = Some(Waker::noop().clone());
            state.user.take()
        };
        self.tether.core.pool.prune(&self.shared.capability);
        let read_ahead = Bytes::copy_from_slice(&http.into_parts().read_buf);
        let (Some(ending), Some(stream)) = (ending, Arc::into_inner(self.stream)) else { return };

        let (mut tether, mut stream) = (self.tether, stream.into_inner());
        if let (Some(upgrade), Some(user), Ending::Close) = (upgrade, user, ending) {
            tokio::spawn(upgrade::relay(tether, stream, user, upgrade, read_ahead));
        } else {
            Box::pin(close(&mut tether, &mut stream, ending)).await;
        }
    }

    /// Ready with how to end the tunnel, or with `None` to reset it.
    fn poll(
        &mut self,
        cx: &mut Context<'_>,
        http: &mut Connection<TunnelIo, RequestBody>,
        mut clock: Pin<&mut Sleep>,
    ) -> Poll<Option<Ending>> {
        let shared = &*self.shared;
        let tick = self.tick();
        let mut state = shared.state.lock();
        let using = match &state.user {
            None => Use::None,
            Some(user) if state.uploading || state.responding => Use::Streaming(user),
            Some(user) => Use::Awaiting(user),
        };
        if self.tether.before(&mut self.stream.lock(), cx, using).is_err() {
            return Poll::Ready(None);
        }
        // One timer that is set again only when it strikes, so that a request pays for none.
        while clock.as_mut().poll(cx).is_ready() {
            let (now, (sent, _)) = (Instant::now(), self.stream.lock().counts());
            if std::mem::replace(&mut self.uploaded, sent) != sent && state.uploading {
                state.since = now;
            }
            let limit =
                if state.user.is_some() { self.tether.core.proxy.settings.response_timeout } else { IDLE_LIMIT };
            let due = if state.responding { now + tick } else { state.since + limit };
            if now >= due {
                state.timed_out = true;
                return Poll::Ready(state.user.is_none().then_some(Ending::Close));
            }
            clock.as_mut().reset(due.min(now + tick));
        }
        if self.tether.is_outdated() {
            if state.user.is_none() {
                return Poll::Ready(Some(Ending::Close));
            }
            state.closing.get_or_insert_with(|| cx.waker().clone());
        }
        drop(state);

        let finished = http.poll_without_shutdown(cx);
        self.tether.after(&mut self.stream.lock(), cx);
        let whole = ready!(finished).is_ok() && !shared.state.lock().uploading;
        Poll::Ready(Some(if whole { Ending::Close } else { Ending::Abort }))
    }

    fn tick(&self) -> Duration {
        self.tether.core.proxy.settings.response_timeout.clamp(Duration::from_millis(10), IDLE_LIMIT)
    }
}

/// A parked stream is resumed first, so that the app is not left with a socket that nobody will claim.
pub async fn close(tether: &mut Tether, stream: &mut Stream, ending: Ending) {
    let closing = poll_fn(|cx| {
        _ = tether.before(stream, cx, Use::None);
        stream.discard();
        stream.end(ending);
        tether.after(stream, cx);
        if stream.has_tunnel() || stream.parked().is_some() { Poll::Pending } else { Poll::Ready(()) }
    });
    _ = timeout(CLOSE_LIMIT, closing).await;
}

/// Only the tunnel's own task polls this, and that task has already pumped the stream and left its waker there.
struct TunnelIo(Arc<Mutex<Stream>>);

impl Read for TunnelIo {
    fn poll_read(self: Pin<&mut Self>, _: &mut Context<'_>, mut buf: ReadBufCursor<'_>) -> Poll<io::Result<()>> {
        let mut stream = self.0.lock();
        if stream.front().is_empty() {
            return match stream.peer_end() {
                None | Some(Ending::Park) => Poll::Pending,
                Some(Ending::Eof) => Poll::Ready(Ok(())),
                Some(Ending::Close | Ending::Abort) => Poll::Ready(Err(io::ErrorKind::ConnectionReset.into())),
            };
        }
        while let count @ 1.. = stream.front().len().min(buf.remaining()) {
            buf.put_slice(&stream.take(count));
        }
        Poll::Ready(Ok(()))
    }
}

impl Write for TunnelIo {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(buf)])
    }

    /// Never fails: an app that stops reading may have answered, and reading shows how the stream ended.
    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bufs: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let mut stream = self.0.lock();
        let wanted = bufs.iter().map(|buf| buf.len()).sum::<usize>().min(CHUNK);
        let sent = ready!(stream.poll_room(cx, wanted)).and_then(|room| {
            let mut frame = BytesMut::with_capacity(room).limit(room);
            bufs.iter().for_each(|buf| frame.put_slice(&buf[..buf.len().min(frame.remaining_mut())]));
            stream.send(frame.into_inner().freeze()).map(|()| room)
        });
        sent.map(|count| Poll::Ready(Ok(count))).unwrap_or_else(|_| {
            stream.reset();
            cx.waker().wake_by_ref();
            Poll::Pending
        })
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
