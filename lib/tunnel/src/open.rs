//! The calls that travel on a connection. A call and its answer are JSON in frames of their own kinds, so that nothing in
//! a tunnel's bytes can be taken for either.

use std::future::poll_fn;
use std::time::Duration;

use hatchway_policy::process::Unverified;
use hatchway_policy::{Purpose, Rejection, SandboxId};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::wire::Shared;
use crate::{Broken, CHUNK, Wire};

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
pub struct Caller(Shared);

impl Caller {
    pub(crate) fn new(table: Shared) -> Self {
        Self(table)
    }

    /// Makes a call that goes on as a tunnel, if the answer allows. Calls arrive in the order of their first polls.
    pub async fn open<A: DeserializeOwned>(&self, call: &impl Serialize) -> Result<(A, Wire), Broken> {
        let wire = Wire::call(&self.0, &encode(call)?)?;
        match &poll_fn(|cx| wire.poll_answer(cx)).await?[..] {
            [] => Err(Broken::Version),
            answer => Ok((serde_json::from_slice(answer).map_err(|_| Broken::Garbled)?, wire)),
        }
    }

    pub async fn ask<A: DeserializeOwned>(&self, call: &impl Serialize) -> Result<A, Broken> {
        Ok(self.open(call).await?.0)
    }
}

/// A call that has arrived and awaits its answer.
#[derive(Debug)]
pub struct Incoming {
    wire: Wire,
    message: Vec<u8>,
}

impl Incoming {
    pub(crate) fn new(wire: Wire, message: Vec<u8>) -> Self {
        Self { wire, message }
    }

    /// Once. A call that a later release has added is refused as such.
    pub fn read<C: DeserializeOwned>(&mut self) -> Option<C> {
        serde_json::from_slice(&std::mem::take(&mut self.message)).inspect_err(|_| _ = self.wire.answer(&[])).ok()
    }

    /// Resolves when the caller gives up, or the connection ends.
    pub async fn abandoned(&mut self) {
        _ = poll_fn(|cx| self.wire.poll_answer(cx)).await;
    }

    /// Answers and ends the call. A caller that has gone needs no answer.
    pub fn answer(self, answer: &impl Serialize) {
        _ = self.accept(answer);
    }

    /// Answers and keeps the tunnel.
    pub fn accept(self, answer: &impl Serialize) -> Result<Wire, Broken> {
        self.wire.answer(&encode(answer)?).map(|()| self.wire)
    }
}

fn encode(message: &impl Serialize) -> Result<Vec<u8>, Broken> {
    serde_json::to_vec(message).ok().filter(|json| json.len() <= CHUNK).ok_or(Broken::Garbled)
}
