//! Bodies, streamed through as they arrive.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use hyper::body::Incoming;

use crate::exchange::{Shared, Tunnel};
use crate::rewrite;
use crate::sandboxes::Sandbox;
use crate::visit::Serving;

/// Has no source, so that hyper cannot pass a reason such as `NO_ERROR` on to the client.
#[derive(Debug, thiserror::Error)]
#[error("the body was cut short")]
pub struct CutShort;

type Next = Poll<Option<Result<Frame<Bytes>, CutShort>>>;

/// The next frame, and whether the body is now complete.
type Step = (Option<Frame<Bytes>>, bool);

fn poll_next(body: &mut Incoming, cx: &mut Context<'_>) -> Poll<Result<Step, CutShort>> {
    let mut frame = ready!(Pin::new(&mut *body).poll_frame(cx)).transpose().map_err(|_| CutShort)?;
    frame.as_mut().and_then(Frame::trailers_mut).map(rewrite::trailers);
    let complete = frame.as_ref().is_none_or(Frame::is_trailers) || body.is_end_stream();
    Poll::Ready(Ok((frame, complete)))
}

#[derive(Default)]
pub struct RequestBody {
    /// Absent if there is none, or no more.
    body: Option<Incoming>,
    /// The tunnel to tell when all of it has gone.
    pub tunnel: Option<Arc<Shared>>,
}

impl RequestBody {
    pub fn new(body: Incoming) -> Self {
        Self { body: Some(body).filter(|body| !body.is_end_stream()), tunnel: None }
    }
}

impl Body for RequestBody {
    type Data = Bytes;
    type Error = CutShort;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Next {
        let Some(body) = &mut self.body else { return Poll::Ready(None) };
        let (frame, complete) = ready!(poll_next(body, cx))?;
        // hyper stops reading at the stated length, which on HTTP/2 can come before the end of the stream.
        if complete || body.size_hint().exact() == Some(0) {
            self.body = None;
            self.tunnel.take().inspect(|tunnel| tunnel.uploaded());
        }
        Poll::Ready(frame.map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_none()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.as_ref().map_or(SizeHint::with_exact(0), Body::size_hint)
    }
}

pub struct ResponseBody {
    source: Source,
    serving: Serving,
}

enum Source {
    Own(Option<Bytes>),
    App { body: Incoming, tunnel: Option<Tunnel>, stream: Option<OpenStream> },
}

impl ResponseBody {
    pub fn own(bytes: Bytes, serving: Serving) -> Self {
        Self { source: Source::Own(Some(bytes).filter(|bytes| !bytes.is_empty())), serving }
    }

    /// `tunnel` goes back to the pool if the body ends cleanly.
    pub fn of_app(body: Incoming, mut tunnel: Option<Tunnel>, sandbox: &Arc<Sandbox>, serving: Serving) -> Self {
        if let Some(tunnel) = tunnel.take_if(|_| body.is_end_stream()) {
            tunnel.release(serving.core());
        }
        let is_stream = body.size_hint().exact().is_none_or(|length| length > hatchway_tunnel::WINDOW as u64);
        Self { source: Source::App { body, tunnel, stream: is_stream.then(|| OpenStream::new(sandbox)) }, serving }
    }
}

impl Body for ResponseBody {
    type Data = Bytes;
    type Error = CutShort;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Next {
        let Self { source, serving } = self.get_mut();
        let (body, tunnel, stream) = match source {
            Source::Own(bytes) => return Poll::Ready(bytes.take().map(|bytes| Ok(Frame::data(bytes)))),
            Source::App { body, tunnel, stream } => (body, tunnel, stream),
        };
        let (frame, complete) = ready!(poll_next(body, cx))?;
        if complete {
            *stream = None;
            tunnel.take().into_iter().for_each(|tunnel| tunnel.release(serving.core()));
        }
        Poll::Ready(frame.map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        match &self.source {
            Source::Own(bytes) => bytes.is_none(),
            Source::App { body, .. } => body.is_end_stream(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.source {
            Source::Own(bytes) => SizeHint::with_exact(bytes.as_ref().map_or(0, Bytes::len) as u64),
            Source::App { body, .. } => body.size_hint(),
        }
    }
}

/// Counts among its sandbox's open streams: a WebSocket, or a response of unknown or great length.
pub struct OpenStream(Arc<Sandbox>);

impl OpenStream {
    pub fn new(sandbox: &Arc<Sandbox>) -> Self {
        sandbox.usage.stream_began();
        Self(sandbox.clone())
    }
}

impl Drop for OpenStream {
    fn drop(&mut self) {
        self.0.usage.stream_ended();
    }
}
