//! The calls that travel on a connection. Each is one HTTP/2 stream, with the call and its answer as JSON in a
//! header, so that nothing in a tunnel's bytes can be taken for either.

use std::time::Duration;

use bytes::Bytes;
use h2::RecvStream;
use h2::client::SendRequest;
use h2::server::SendResponse;
use hatchway_policy::process::Unverified;
use hatchway_policy::{Purpose, Rejection, SandboxId};
use http::{HeaderMap, HeaderName, HeaderValue, Method, Request, Response, StatusCode, Uri};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Broken;
use crate::stream::Wire;

const MESSAGE: HeaderName = HeaderName::from_static("hatchway-message");
/// The path is the version.
const TARGET: &str = "https://hatchway/1";

/// What a proxy asks of netgtw.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ProxyCall {
    /// Answered with a [`Verdict`].
    Open { sandbox: SandboxId, capability: String, open: Open },
    /// Answered with the next [`Notice`]s, when there are any.
    Notices,
    /// This connection has no tunnel left to a draining execution.
    Parked { sandbox: SandboxId, generation: u64 },
}

/// What a gateway asks of its guest.
#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum GatewayCall {
    /// Answered with a [`GuestAnswer`].
    Open(Open),
    /// Answered when no tunnel is left on the link.
    Drain,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Open {
    pub purpose: Purpose,
    pub id: TunnelId,
    pub resume: Option<Resume>,
}

/// Random for each tunnel. A tunnel is parked at most once, so this also names the park.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct TunnelId([u64; 2]);

impl TunnelId {
    pub fn fresh() -> Self {
        Self([(); 2].map(|()| getrandom::u64().expect("the kernel gives random bytes")))
    }
}

/// One end's account of a parked stream.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Resume {
    pub park: TunnelId,
    pub sent: u64,
    pub taken: u64,
    /// How much of what it took its socket has yet to accept.
    pub backlog: usize,
}

impl Resume {
    /// Whether two ends hold the two halves of one history.
    pub fn matches(&self, other: &Self) -> bool {
        self.park == other.park && self.sent == other.taken && self.taken == other.sent
    }
}

/// netgtw's answer to an open. The guest has a say only inside `Admitted`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    Admitted(GuestAnswer),
    Rejected(Rejection),
    Unverified(Unverified),
    /// Of tunnels, or of memory.
    OverLimit,
    /// The link is down or the guest does not answer.
    Unreachable,
    /// netgtw is about to be restarted.
    Stopping,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum GuestAnswer {
    Opened {
        backlog: usize,
    },
    PortClosed,
    NoSuchPark,
    /// Out of descriptors, or asked for something that it does not serve.
    Unable,
}

/// News of an execution that the proxy has tunnels to.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Notice {
    pub sandbox: SandboxId,
    pub generation: u64,
    pub news: News,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum News {
    Drain(Drain),
    /// Tunnels that were opened under another attempt take no new request.
    Attempt(u32),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Drain {
    /// How long a request may go on waiting for its response before it is parked.
    pub grace: Duration,
    /// How long a parked stream waits to be resumed.
    pub hold: Duration,
    /// The execution stays, and netgtw is what goes away for a moment.
    pub restart: bool,
}

/// Makes calls on one connection.
#[derive(Debug, Clone)]
pub struct Caller(SendRequest<Bytes>);

impl Caller {
    pub(crate) fn new(sender: SendRequest<Bytes>) -> Self {
        Self(sender)
    }

    /// Makes a call whose stream goes on as a tunnel, if the answer allows.
    pub async fn open<A: DeserializeOwned>(&self, call: &impl Serialize) -> Result<(A, Wire), Broken> {
        self.call(call, false).await
    }

    pub async fn ask<A: DeserializeOwned>(&self, call: &impl Serialize) -> Result<A, Broken> {
        Ok(self.call(call, true).await?.0)
    }

    async fn call<A: DeserializeOwned>(&self, call: &impl Serialize, end: bool) -> Result<(A, Wire), Broken> {
        let mut request = Request::new(());
        *request.method_mut() = Method::POST;
        *request.uri_mut() = Uri::from_static(TARGET);
        request.headers_mut().insert(MESSAGE, encode(call)?);
        let (response, send) = self.0.clone().ready().await?.send_request(request, end)?;
        let (head, recv) = response.await?.into_parts();
        if head.status == StatusCode::NOT_IMPLEMENTED {
            return Err(Broken::Version);
        }
        Ok((decode(&head.headers)?, Wire::new(send, recv)))
    }
}

/// A call that has arrived and awaits its answer.
#[derive(Debug)]
pub struct Incoming {
    request: Request<RecvStream>,
    respond: SendResponse<Bytes>,
}

impl Incoming {
    pub(crate) fn new(request: Request<RecvStream>, respond: SendResponse<Bytes>) -> Self {
        Self { request, respond }
    }

    /// A call from another version is refused as such.
    pub fn read<C: DeserializeOwned>(&mut self) -> Option<C> {
        let call = decode(self.request.headers()).ok().filter(|_| *self.request.uri() == *TARGET);
        if call.is_none() {
            let mut refusal = Response::new(());
            *refusal.status_mut() = StatusCode::NOT_IMPLEMENTED;
            _ = self.respond.send_response(refusal, true);
        }
        call
    }

    /// Resolves when the caller gives up, or the connection ends.
    pub async fn abandoned(&mut self) {
        _ = std::future::poll_fn(|cx| self.respond.poll_reset(cx)).await;
    }

    /// Answers and ends the call. A caller that has gone needs no answer.
    pub fn answer(self, answer: &impl Serialize) {
        _ = self.respond(answer, true);
    }

    /// Answers and keeps the stream as a tunnel.
    pub fn accept(self, answer: &impl Serialize) -> Result<Wire, Broken> {
        self.respond(answer, false)
    }

    fn respond(mut self, answer: &impl Serialize, end: bool) -> Result<Wire, Broken> {
        let mut response = Response::new(());
        response.headers_mut().insert(MESSAGE, encode(answer)?);
        let send = self.respond.send_response(response, end)?;
        Ok(Wire::new(send, self.request.into_body()))
    }
}

fn encode(message: &impl Serialize) -> Result<HeaderValue, Broken> {
    let json = serde_json::to_vec(message).map_err(|_| Broken::Garbled)?;
    let mut value = HeaderValue::from_maybe_shared(Bytes::from(json)).map_err(|_| Broken::Garbled)?;
    // Keeps it out of the compression table, where no later message would match it.
    value.set_sensitive(true);
    Ok(value)
}

fn decode<T: DeserializeOwned>(headers: &HeaderMap) -> Result<T, Broken> {
    headers.get(MESSAGE).and_then(|value| serde_json::from_slice(value.as_bytes()).ok()).ok_or(Broken::Garbled)
}
