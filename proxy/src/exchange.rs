//! HTTP/1.1 to the app, on one tunnel. Requests take turns with its handle, and read their responses straight off its
//! stream. A task watches over the stream, sends what cannot go at once, and wakes the reader.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::Bytes;
use hatchway_policy::{Signed, Time};
use hatchway_tunnel::alarm::Alarm;
use hatchway_tunnel::{Ending, Stream};
use http::HeaderValue;
use hyper::upgrade::OnUpgrade;
use parking_lot::Mutex;
use tokio::time::{Instant, timeout};

use crate::decode::{Decoder, Fault};
use crate::grants::Entry;
use crate::inflow::Cut;
use crate::journey::Opened;
use crate::tether::{Tether, Use};
use crate::upload::Upload;
use crate::{Core, upgrade};

const IDLE_LIMIT: Duration = Duration::from_secs(60);
/// How long a tunnel's last bytes are given to reach the app.
const CLOSE_LIMIT: Duration = Duration::from_secs(30);

/// Dropping it closes the tunnel.
pub struct Tunnel(Arc<Shared>);

struct Shared {
    capability: Arc<Signed>,
    /// As `Hatchway-Generation` gives it.
    generation: HeaderValue,
    /// Only one core ever takes it.
    state: Mutex<State>,
}

struct State {
    /// Absent once the task has taken it, to close it or to relay a WebSocket.
    stream: Option<Stream>,
    /// Whose exchange is on the tunnel.
    user: Option<Arc<Entry>>,
    upload: Upload,
    /// What the stream had sent before this exchange.
    sent_before: u64,
    response: Progress,
    /// When the exchange began, its upload ended, or its response began.
    since: Instant,
    timed_out: bool,
    cut: Option<Cut>,
    /// It takes no further request. From then on its task must hear of every change.
    closing: bool,
    task: Option<Waker>,
    reader: Option<Waker>,
}

enum Progress {
    Awaited,
    Begun,
    Complete,
    Abandoned,
    /// With the client's side, and what the app sent behind its 101.
    Switched(Box<(OnUpgrade, Bytes)>),
}

/// Why a request got no response.
pub enum Unanswered {
    /// Not a byte of it went.
    Unsent(Upload),
    TimedOut,
    /// Its own body failed.
    Cut(Cut),
    Lost,
}

impl Tunnel {
    pub fn start(core: &Arc<Core>, entry: &Entry, opened: Opened) -> Self {
        let capability = opened.capability.clone();
        let (tether, stream) = Tether::new(core.clone(), entry.sandbox.clone(), opened);
        let (user, upload, sent_before, timed_out, cut, closing, task, reader) = Default::default();
        let (stream, response, since) = (Some(stream), Progress::Complete, Instant::now());
        let state = State { stream, user, upload, sent_before, response, since, timed_out, cut, closing, task, reader };
        let generation = capability.claims().execution.generation.into();
        let shared = Arc::new(Shared { capability, generation, state: state.into() });
        tokio::spawn(Task { tether, shared: shared.clone(), uploaded: 0 }.run());
        Self(shared)
    }

    pub fn capability(&self) -> &Arc<Signed> {
        &self.0.capability
    }

    pub fn generation(&self) -> HeaderValue {
        self.0.generation.clone()
    }

    pub fn is_closed(&self) -> bool {
        self.0.state.lock().closing
    }

    pub fn takes_request(&self, now: Time) -> bool {
        now < self.capability().claims().expires() && !self.is_closed()
    }

    /// On a new tunnel, time has passed since the request was checked. There the task sends it, once it has looked at
    /// the grant again.
    pub fn send(&self, user: Arc<Entry>, upload: Upload, now: Instant) {
        let state = &mut *self.0.state.lock();
        (state.user, state.upload, state.response, state.since) = (Some(user), upload, Progress::Awaited, now);
        let (Some(stream), Some(task)) = (&mut state.stream, &state.task) else { return };
        state.sent_before = stream.counts().0;
        if state.upload.has_body() || state.upload.poll(stream, &mut Context::from_waker(task)).is_pending() {
            task.wake_by_ref();
        }
    }

    /// Takes one step of reading the response.
    pub fn poll_read<T>(
        &self,
        cx: &Context<'_>,
        step: impl FnOnce(&mut Stream) -> Poll<Result<T, Fault>>,
    ) -> Poll<Result<T, Fault>> {
        let mut state = self.0.state.lock();
        let read = step(state.stream.as_mut().ok_or(Fault::Lost)?);
        if read.is_pending() {
            state.reader = Some(cx.waker().clone());
        }
        read
    }

    pub fn unanswered(self) -> Unanswered {
        let mut state = self.0.state.lock();
        if let Some(cut) = state.cut {
            return Unanswered::Cut(cut);
        }
        match state.stream.as_ref().map(Stream::counts) {
            _ if state.timed_out => Unanswered::TimedOut,
            Some((sent, _)) if sent == state.sent_before => Unanswered::Unsent(std::mem::take(&mut state.upload)),
            _ => Unanswered::Lost,
        }
    }

    pub fn responding(&self) {
        let mut state = self.0.state.lock();
        state.response = Progress::Begun;
        state.task.iter().filter(|_| state.closing).for_each(Waker::wake_by_ref);
    }

    /// From here on the tunnel is a WebSocket's.
    pub fn switch(self, client: OnUpgrade, decoder: &Decoder) {
        self.0.state.lock().response = Progress::Switched(Box::new((client, decoder.read_ahead())));
    }

    /// For a tunnel whose response is complete. It goes back to the pool if the whole exchange ended cleanly.
    pub fn finish(self, core: &Core, reusable: bool, now: Instant) {
        let mut state = self.0.state.lock();
        (state.response, state.since) = (Progress::Complete, now);
        if reusable && !state.closing && state.upload.is_done() && state.stream.as_ref().is_some_and(is_quiet) {
            state.user = None;
            drop(state);
            core.pool.put(self);
        }
    }
}

impl Drop for Tunnel {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        if matches!(state.response, Progress::Awaited | Progress::Begun) {
            state.response = Progress::Abandoned;
        }
        state.closing = true;
        state.task.iter().for_each(Waker::wake_by_ref);
    }
}

/// Whether the app has neither said anything nor closed.
fn is_quiet(stream: &Stream) -> bool {
    stream.front().is_empty() && stream.peer_end().is_none()
}

struct Task {
    tether: Tether,
    shared: Arc<Shared>,
    /// What had been sent when the clock last struck.
    uploaded: u64,
}

impl Task {
    async fn run(mut self) {
        let shared = self.shared.clone();
        let mut clock = Alarm::at(Instant::now() + self.tick());
        let ending = poll_fn(|cx| self.poll(&mut shared.state.lock(), cx, &mut clock)).await;
        let (stream, user, response) = {
            let mut state = shared.state.lock();
            (state.closing, state.upload) = (true, Upload::default());
            state.reader.take().into_iter().for_each(Waker::wake);
            (state.stream.take(), state.user.take(), std::mem::replace(&mut state.response, Progress::Abandoned))
        };
        self.tether.core.pool.prune(&shared.capability);
        let Some((mut stream, ending)) = stream.zip(ending) else { return };
        match (response, user) {
            (Progress::Switched(switch), Some(user)) => {
                tokio::spawn(upgrade::relay(self.tether, stream, user, switch.0, switch.1));
            }
            _ => Box::pin(close(&mut self.tether, &mut stream, ending)).await,
        }
    }

    /// Ready with how to end the tunnel, or with `None` to reset it.
    fn poll(&mut self, state: &mut State, cx: &mut Context<'_>, clock: &mut Alarm) -> Poll<Option<Ending>> {
        state.task.get_or_insert_with(|| cx.waker().clone());
        if self.is_overdue(state, cx, clock) {
            state.timed_out = true;
            return Poll::Ready(state.user.is_none().then_some(Ending::Close));
        }
        let Some(stream) = &mut state.stream else { return Poll::Ready(None) };
        let using = match (&state.user, &state.response) {
            (None, _) | (_, Progress::Abandoned) => Use::None,
            (_, Progress::Complete) if state.upload.is_done() => Use::None,
            (Some(user), Progress::Awaited) if !state.upload.has_body() => Use::Awaiting(user),
            (Some(user), _) => Use::Streaming(user),
        };
        if self.tether.before(stream, cx, using).is_err() {
            return Poll::Ready(None);
        }
        let has_ended = !matches!(stream.peer_end(), None | Some(Ending::Park));
        // An app that has already closed is sent nothing, so that the request can go on another tunnel.
        let is_too_late = has_ended && stream.counts().0 == state.sent_before;
        if !state.upload.is_done() && !is_too_late && !matches!(state.response, Progress::Abandoned) {
            match state.upload.poll(stream, cx) {
                Poll::Ready(Err(cut)) => {
                    state.cut = Some(cut);
                    return Poll::Ready(Some(Ending::Abort));
                }
                Poll::Ready(Ok(())) => state.since = Instant::now(),
                Poll::Pending => {}
            }
        }
        self.tether.after(stream, cx);
        if !is_quiet(stream) {
            state.reader.take().into_iter().for_each(Waker::wake);
        }

        state.closing |= self.tether.is_outdated() || (state.user.is_none() && !is_quiet(stream));
        match state.response {
            Progress::Awaited | Progress::Begun => Poll::Pending,
            Progress::Complete if !state.closing => Poll::Pending,
            // An app may answer first, and read the body afterwards.
            Progress::Complete if !state.upload.is_done() && !has_ended => Poll::Pending,
            _ => Poll::Ready(Some(if state.upload.is_done() { Ending::Close } else { Ending::Abort })),
        }
    }

    /// One timer that is set again only when it strikes, so that a request pays for none.
    fn is_overdue(&mut self, state: &mut State, cx: &mut Context<'_>, clock: &mut Alarm) -> bool {
        while clock.has_struck(cx) {
            let (now, (sent, _)) = (Instant::now(), state.stream.as_ref().map(Stream::counts).unwrap_or_default());
            let is_uploading = std::mem::replace(&mut self.uploaded, sent) != sent && !state.upload.is_done();
            if is_uploading || matches!(state.response, Progress::Begun) {
                state.since = now;
            }
            let limit =
                if state.user.is_some() { self.tether.core.proxy.settings.response_timeout } else { IDLE_LIMIT };
            if now >= state.since + limit {
                return true;
            }
            clock.reset((state.since + limit).min(now + self.tick()));
        }
        false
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
