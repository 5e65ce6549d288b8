//! What passes between control and its receivers, under mutual TLS. Messages only gain optional fields.

use std::time::Duration;

use hatchway_policy::bundle::JwkSet;
use hatchway_policy::process::Unverified;
use hatchway_policy::record::RecordState;
use hatchway_policy::route::Route;
use hatchway_policy::{Access, Name, OperatorPolicy, Purpose, Reason, SandboxId, Time, Uid};
use serde::{Deserialize, Serialize};

use crate::event::EventKind;
use crate::execution::Drained;
use crate::operator::Report;
use crate::peer::{Peer, ReceiverRole};
use crate::sandbox::Activity;
use crate::{Digest, Secret};

/// The paths. Each begins with the version.
pub mod path {
    pub const JOIN: &str = "/internal/1/join";
    pub const RENEW: &str = "/internal/1/renew";
    /// Answers whether the caller is still a receiver.
    pub const WELCOME: &str = "/internal/1/welcome";
    pub const FEED: &str = "/internal/1/feed";
    pub const GRANT: &str = "/internal/1/grant";
    pub const SIGNER: &str = "/internal/1/signer";
    pub const ROUTE: &str = "/internal/1/route";
    pub const ACTIVITY: &str = "/internal/1/activity";
    pub const ACKNOWLEDGE: &str = "/internal/1/acknowledge";
    pub const INCIDENT: &str = "/internal/1/incident";
    /// What a proxy puts before the path of a request to `api.<domain>`.
    pub const E2B: &str = "/e2b";
    pub const BUNDLE: &str = "/.well-known/jwks.json";
}

#[derive(Debug, Serialize, Deserialize)]
pub struct JoinRequest {
    pub token: Secret,
    pub role: ReceiverRole,
    pub name: Name,
    /// A certificate signing request, in PEM.
    pub request: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct RenewRequest {
    pub request: String,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Certified {
    pub peer: Peer,
    /// In PEM.
    pub certificate: String,
    pub renew_at: Time,
    pub expires: Time,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct FeedRequest {
    /// Absent on the first call after a start, which gets the bundle, the rules and the position to go on from.
    pub after: Option<u64>,
    pub report: Report,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Feed {
    pub position: u64,
    pub clock: Time,
    pub entries: Vec<FeedEntry>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct FeedEntry {
    pub written: Time,
    /// A [`Change`]. Read one at a time, so that a bad one does not hold up the rest.
    pub change: serde_json::Value,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Change {
    Bundle(JwkSet),
    Rules(Rules),
    Route(Route),
    TokenRevoked(Digest),
    TokenExtended(Digest),
    Record(hatchway_policy::record::Record),
}

/// What the operator has decided, for every receiver.
#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize)]
pub struct Rules {
    pub position: u64,
    pub policy: OperatorPolicy,
    /// With the time that the last certificate of each expires.
    pub revoked_receivers: Vec<(u64, Time)>,
    /// The position of the last restore. Receivers from before it are revoked, and generations go on from it.
    pub restored_at: u64,
}

impl Rules {
    pub fn revokes(&self, peer: &Peer) -> bool {
        peer.id < self.restored_at || self.revoked_receivers.iter().any(|(id, _)| *id == peer.id)
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct GrantRequest {
    /// The token itself never leaves the proxy. With none, there is a capability only for a public port.
    pub token: Option<Digest>,
    pub sandbox: SandboxId,
    pub purpose: Purpose,
    /// The proxy has no grant for it yet, so anyone may have made it up.
    #[serde(default)]
    pub first: bool,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum GrantAnswer {
    Granted(Box<Granted>),
    Denied(Reason),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Granted {
    pub token: Option<GrantedToken>,
    pub route: Route,
    pub capability: Option<Secret>,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct GrantedToken {
    pub id: Uid,
    pub expires: Time,
    pub is_for_one_port: bool,
}

/// Answered with its [`UrlSigner`], or `null`.
#[derive(Debug, Serialize, Deserialize)]
pub struct SignedUrl {
    pub sandbox: Option<SandboxId>,
    pub access: Access,
    pub query: crate::guest::files::Query,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct UrlSigner {
    pub token: Digest,
    pub sandbox: SandboxId,
}

/// Answered with the route, or `null` if there has never been such a sandbox.
#[derive(Debug, Serialize, Deserialize)]
pub struct RouteRequest {
    pub sandbox: SandboxId,
    /// Wait up to two seconds for a route that is newer than this position.
    pub after: Option<u64>,
    /// An authorised request that may wake it is waiting.
    pub wake: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ActivityReport {
    pub sandboxes: Vec<(Uid, Activity)>,
}

/// How long a proxy may keep a sandbox's activity to itself, given the sandbox's idle time.
pub fn report_interval(idle: Option<Duration>) -> Duration {
    idle.map_or(Duration::MAX, |idle| idle / 4).clamp(Duration::from_secs(1), Duration::from_secs(10))
}

/// A worker has saved and applied a record, or has refused it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Acknowledgement {
    pub sandbox: SandboxId,
    pub generation: u64,
    pub attempt: u32,
    pub serial: u64,
    pub state: RecordState,
    pub drained: Option<Drained>,
    pub refused: Option<Refused>,
}

#[derive(Debug, Clone, Serialize, Deserialize, thiserror::Error)]
#[error("{reason}: {detail}")]
pub struct Refused {
    pub reason: Unverified,
    pub detail: String,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Incident {
    pub sandbox: SandboxId,
    pub generation: u64,
    /// `link_lost` or `vmm_exited`.
    pub kind: EventKind,
}
