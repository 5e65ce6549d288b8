//! Responses, and the bodies of requests.

use std::io;
use std::pin::Pin;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use hatchway_api::guest::rpc::{self, Fault, FaultCode, Opened};
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue, Response};
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, Limited, StreamBody};
use hyper::body::{Frame, Incoming};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::{sleep, timeout};

pub type Reply = Response<UnsyncBoxBody<Bytes, io::Error>>;
pub type Answer = Result<Reply, Fault>;

fn with(content_type: &'static str, body: UnsyncBoxBody<Bytes, io::Error>) -> Reply {
    let mut response = Response::new(body);
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

pub fn whole(content_type: &'static str, body: impl Into<Bytes>) -> Reply {
    with(content_type, Full::new(body.into()).map_err(|never| match never {}).boxed_unsync())
}

pub fn streamed(content_type: &'static str, body: impl Stream<Item = io::Result<Bytes>> + Send + 'static) -> Reply {
    with(content_type, StreamBody::new(body.map_ok(Frame::data)).boxed_unsync())
}

pub fn json(message: &impl Serialize) -> Reply {
    whole(rpc::UNARY, serde_json::to_vec(message).expect("plain data serialises"))
}

/// A streaming call fails in its last envelope, and any other by its status.
pub fn failure(fault: Fault, headers: &HeaderMap) -> Reply {
    if headers.get(CONTENT_TYPE).is_some_and(|kind| kind == rpc::STREAMING) {
        return whole(rpc::STREAMING, rpc::last_envelope(Err(fault)));
    }
    let mut response = json(&fault);
    *response.status_mut() = fault.code.status();
    response
}

pub fn number(headers: &HeaderMap, name: &str) -> Option<u64> {
    headers.get(name)?.to_str().ok()?.parse().ok().filter(|number| *number > 0)
}

pub fn deadline(headers: &HeaderMap) -> Option<Duration> {
    number(headers, "connect-timeout-ms").map(Duration::from_millis)
}

/// A stream of messages, with `keepalive` in its silences, up to the caller's deadline.
pub fn messages<T: Serialize + Send + 'static>(
    headers: &HeaderMap,
    keepalive: &T,
    messages: impl Stream<Item = Result<T, Fault>> + Send + 'static,
) -> Reply {
    let silence = number(headers, "keepalive-ping-interval").map_or(Duration::MAX, Duration::from_secs);
    let (keepalive, deadline) = (rpc::envelope(keepalive), Box::pin(sleep(deadline(headers).unwrap_or(Duration::MAX))));
    let envelopes = stream::unfold(Some((messages.boxed(), deadline, keepalive)), move |state| async move {
        let (mut messages, mut deadline, keepalive) = state?;
        let next = tokio::select! {
            biased;
            () = &mut deadline => Ok(Some(Err(FaultCode::DeadlineExceeded.saying("the call's time ran out")))),
            next = timeout(silence, messages.next()) => next,
        };
        let envelope = match next.map(Option::transpose) {
            Ok(Ok(Some(message))) => rpc::envelope(&message),
            Ok(ended) => return Some((Ok(rpc::last_envelope(ended.map(drop))), None)),
            Err(_) => keepalive.clone(),
        };
        Some((Ok(envelope), Some((messages, deadline, keepalive))))
    });
    streamed(rpc::STREAMING, envelopes)
}

pub fn pieces(body: Incoming) -> impl Stream<Item = io::Result<Bytes>> + Send + Unpin + 'static {
    body.into_data_stream().map_err(io::Error::other)
}

pub async fn message<T: DeserializeOwned>(body: Incoming) -> Result<T, Fault> {
    let json = Limited::new(body, rpc::LARGEST_MESSAGE).collect().await;
    rpc::parse(
        &json
            .map_err(|error| FaultCode::InvalidArgument.saying(format!("{error}; a message is 32 MiB at most")))?
            .to_bytes(),
    )
}

/// The messages of a streaming call's request.
pub struct Envelopes {
    body: Pin<Box<dyn Stream<Item = io::Result<Bytes>> + Send>>,
    arrived: BytesMut,
}

impl Envelopes {
    pub fn new(body: Incoming) -> Self {
        Self { body: Box::pin(pieces(body).fuse()), arrived: BytesMut::new() }
    }

    pub async fn next<T: DeserializeOwned>(&mut self) -> Result<Option<T>, Fault> {
        loop {
            match rpc::open(&mut self.arrived)? {
                Opened::Message(message) => return Ok(Some(message)),
                Opened::End => return Ok(None),
                Opened::Incomplete => match self.body.try_next().await? {
                    Some(piece) => self.arrived.extend_from_slice(&piece),
                    None if self.arrived.is_empty() => return Ok(None),
                    None => return Err(FaultCode::InvalidArgument.saying("the last message is cut short")),
                },
            }
        }
    }

    /// Reads to the body's end, so that the tunnel can serve another call.
    pub async fn only<T: DeserializeOwned>(mut self) -> Result<T, Fault> {
        let message = self.next().await?;
        let is_alone = self.next::<rpc::Empty>().await?.is_none();
        message.filter(|_| is_alone).ok_or_else(|| FaultCode::InvalidArgument.saying("this call takes one message"))
    }
}
