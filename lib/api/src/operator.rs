//! What operators manage: API keys, receivers and signing keys.

use std::collections::BTreeMap;
use std::str::FromStr;
use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use hatchway_policy::bundle::KeyState;
use hatchway_policy::{KeyId, Name, Purpose, Time, Uid, words};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::peer::{Pod, ReceiverRole};
use crate::secret::{JOIN_PREFIX, Secret};

words! {
    pub enum Role {
        Operator = "operator",
        /// The only one that registers executions.
        Orchestrator = "orchestrator",
        /// Sees only its own sandboxes.
        Tenant = "tenant",
    }
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewApiKey {
    pub role: Role,
    /// For the role `tenant`, and only for it. A tenant exists once a key or a sandbox names it.
    pub tenant: Option<Name>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct ApiKey {
    pub id: Uid,
    pub role: Role,
    pub tenant: Option<Name>,
    pub created: Time,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct IssuedApiKey {
    #[serde(flatten)]
    pub about: ApiKey,
    /// Shown this once.
    pub key: Secret,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewJoinToken {
    pub role: ReceiverRole,
    /// Only this name may join with it, and it replaces any receiver of that name. Otherwise any free name may.
    pub name: Option<Name>,
    /// An hour, if absent.
    #[serde(default, with = "humantime_serde")]
    #[schema(value_type = Option<String>, example = "1h")]
    pub ttl: Option<Duration>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct IssuedJoinToken {
    pub token: Secret,
    pub expires: Time,
}

/// A secret, and the certificate that control must prove itself against before it is shown that secret.
#[derive(Debug, Clone)]
pub struct JoinToken {
    pub secret: Secret,
    pub ca_der: Vec<u8>,
}

impl JoinToken {
    pub fn encode(&self) -> Secret {
        format!("{}.{}", self.secret.expose(), URL_SAFE_NO_PAD.encode(&self.ca_der)).as_str().into()
    }
}

#[derive(Debug, thiserror::Error)]
#[error("this is not a join token; make one with `hatchway join-token`")]
pub struct NotAJoinToken;

impl FromStr for JoinToken {
    type Err = NotAJoinToken;

    fn from_str(text: &str) -> Result<Self, NotAJoinToken> {
        let (secret, ca) = text.split_once('.').filter(|_| text.starts_with(JOIN_PREFIX)).ok_or(NotAJoinToken)?;
        Ok(Self { secret: secret.into(), ca_der: URL_SAFE_NO_PAD.decode(ca).map_err(|_| NotAJoinToken)? })
    }
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Receiver {
    pub name: Name,
    pub role: ReceiverRole,
    /// Whether it has asked for the feed in the last 15 seconds.
    pub connected: bool,
    pub last_seen: Time,
    pub certificate_expires: Time,
    /// If it joined with a service-account token.
    pub pod: Option<Pod>,
    #[serde(flatten)]
    pub report: Report,
}

/// What a receiver says of itself each time it asks for the feed.
#[derive(Debug, Default, Clone, PartialEq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct Report {
    /// Where proxies reach a worker, or the domain and port that clients reach a proxy at.
    pub address: Option<String>,
    /// The bundle that it has saved and uses.
    pub bundle_serial: u64,
    /// Its clock less control's.
    pub clock_offset_ms: i64,
    /// How long the last change took to reach it.
    pub feed_lag_ms: u64,
    /// Since it started.
    pub stages: BTreeMap<String, Quantiles>,
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Serialize, Deserialize, ToSchema)]
pub struct Quantiles {
    pub count: u64,
    pub p50_seconds: f64,
    pub p99_seconds: f64,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Ingress {
    /// Sandboxes are at `https://<port>-<id>.<domain>`. It ends in a port, unless that is 443.
    pub domain: String,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Keys {
    /// The serial of the bundle that control publishes.
    pub serial: u64,
    pub keys: Vec<Key>,
    /// Present while a rotation waits for receivers.
    pub rotation: Option<Rotation>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Key {
    pub kid: KeyId,
    pub state: KeyState,
    /// When it entered that state.
    pub since: Time,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Rotation {
    /// The key that will sign.
    pub kid: KeyId,
    /// When it goes ahead without those that are still silent.
    pub deadline: Time,
    pub acknowledged: Vec<Name>,
    pub silent: Vec<Name>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ExplainRequest {
    /// A token or a capability.
    pub credential: Secret,
    pub purpose: Purpose,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Explanation {
    pub admitted: bool,
    /// In order, up to the first that fails.
    pub checks: Vec<Check>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Check {
    pub check: String,
    /// `admit`, `deny`, `refresh_route` or `hold`.
    pub verdict: String,
    pub reason: Option<String>,
    pub detail: String,
}
