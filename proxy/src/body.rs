//! A response's body, streamed through as it arrives.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body::{Body, Frame, SizeHint};
use tokio::time::Instant;

use crate::decode::Decoder;
use crate::exchange::Tunnel;
use crate::inflow::{Cut, Inflow};
use crate::rewrite;
use crate::sandboxes::Sandbox;
use crate::visit::Serving;

pub struct ResponseBody {
    pub source: Source,
    pub serving: Serving,
}

pub enum Source {
    /// All of it, or all that is left.
    Whole(Bytes),
    Arriving(Box<Arriving>),
    /// From an app that speaks HTTP/2.
    Relayed(Box<Inflow>),
}

pub struct Arriving {
    tunnel: Tunnel,
    decoder: Decoder,
    _open: OpenStream,
}

impl Source {
    pub fn arriving(tunnel: Tunnel, decoder: Decoder, sandbox: &Arc<Sandbox>) -> Self {
        tunnel.responding();
        Self::Arriving(Box::new(Arriving { tunnel, decoder, _open: OpenStream::new(sandbox) }))
    }
}

impl Body for ResponseBody {
    type Data = Bytes;
    type Error = Cut;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Cut>>> {
        let Self { source, serving } = self.get_mut();
        let Arriving { tunnel, decoder, .. } = match source {
            Source::Whole(bytes) => {
                return Poll::Ready((!bytes.is_empty()).then(|| Ok(Frame::data(std::mem::take(bytes)))));
            }
            Source::Arriving(arriving) => &mut **arriving,
            Source::Relayed(body) => {
                let mut frame = ready!(Pin::new(body).poll_frame(cx)).transpose()?;
                frame.as_mut().and_then(Frame::trailers_mut).map(rewrite::trailers);
                return Poll::Ready(frame.map(Ok));
            }
        };
        let mut frame = ready!(tunnel.poll_read(cx, |stream| decoder.frame(stream))).map_err(|_| Cut::Failed)?;
        frame.as_mut().and_then(Frame::trailers_mut).map(rewrite::trailers);
        if decoder.left() == Some(0)
            && let Source::Arriving(done) = std::mem::replace(source, Source::Whole(Bytes::new()))
        {
            done.tunnel.finish(serving.core(), done.decoder.allows_reuse(), Instant::now());
        }
        Poll::Ready(frame.map(Ok))
    }

    fn is_end_stream(&self) -> bool {
        match &self.source {
            Source::Whole(bytes) => bytes.is_empty(),
            Source::Arriving(_) => false,
            Source::Relayed(body) => body.is_end_stream(),
        }
    }

    fn size_hint(&self) -> SizeHint {
        match &self.source {
            Source::Whole(bytes) => SizeHint::with_exact(bytes.len() as u64),
            Source::Arriving(arriving) => arriving.decoder.left().map(SizeHint::with_exact).unwrap_or_default(),
            Source::Relayed(_) => SizeHint::default(),
        }
    }
}

/// Counts among its sandbox's open streams: a WebSocket, or a body that is still arriving.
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
