//! Writes a request to a stream as HTTP/1.1, with its body as that arrives.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use hatchway_tunnel::{CHUNK, Stream};
use http_body::Body;
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use tokio::time::timeout;

use crate::refusal::Refusal;
use crate::rewrite;

#[derive(Default)]
pub struct Upload {
    outgoing: Bytes,
    /// Absent if there is none, or no more. It is not read until the head has gone.
    body: Option<Incoming>,
    chunked: bool,
}

/// The client's body failed.
pub struct Cut;

impl Upload {
    pub fn new(head: Bytes, body: Incoming) -> Self {
        let length = body.size_hint().exact();
        Self { outgoing: head, chunked: length.is_none(), body: (length != Some(0)).then_some(body) }
    }

    /// With its small body in memory, so that it can be sent again. `head` is given the body's length.
    pub async fn gathered(head: impl FnOnce(u64) -> Bytes, body: Incoming, limit: Duration) -> Result<Self, Refusal> {
        let body = timeout(limit, Limited::new(body, CHUNK).collect()).await.ok().and_then(Result::ok);
        let body = body.ok_or(Refusal::bad_request("the body is over 64 KiB, or did not arrive in time"))?.to_bytes();
        Ok(Self { outgoing: [head(body.len() as u64), body].concat().into(), ..Self::default() })
    }

    /// The same request again, if it has no body.
    pub fn copy(&self) -> Option<Self> {
        self.body.is_none().then(|| Self { outgoing: self.outgoing.clone(), ..Self::default() })
    }

    pub fn has_body(&self) -> bool {
        self.body.is_some()
    }

    pub fn is_done(&self) -> bool {
        self.outgoing.is_empty() && self.body.is_none()
    }

    /// A tunnel that takes no more is no error here: the app may have answered, and reading shows how it ended.
    pub fn poll(&mut self, stream: &mut Stream, cx: &mut Context<'_>) -> Poll<Result<(), Cut>> {
        loop {
            ready!(stream.poll_send(cx, &mut self.outgoing));
            let Some(body) = &mut self.body else { return Poll::Ready(Ok(())) };
            let frame = ready!(Pin::new(&mut *body).poll_frame(cx)).transpose().map_err(|_| Cut)?;
            match frame.map(|frame| frame.into_data()) {
                Some(Ok(data)) if !self.chunked => {
                    self.body.take_if(|body| body.size_hint().exact() == Some(0));
                    self.outgoing = data;
                }
                Some(Ok(data)) if data.is_empty() => {}
                Some(Ok(data)) => {
                    self.outgoing = [format!("{:x}\r\n", data.len()).as_bytes(), &data, b"\r\n"].concat().into()
                }
                _ if !self.chunked => return Poll::Ready(Err(Cut)),
                last => {
                    let trailers = last.and_then(|frame| frame.err()?.into_trailers().ok());
                    (self.outgoing, self.body) = (rewrite::last_chunk(trailers.unwrap_or_default()), None);
                }
            }
        }
    }
}
