//! The orchestrator's calls: register, drain and retire an execution, and change its attempt or owner.

use std::time::Duration;

use hatchway_policy::record::Endpoint;
use hatchway_policy::{Activation, Execution, Name, SandboxId, Substrate, words};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Registration {
    /// The sandbox's `generation` as the caller last saw it. Of two registrations that name the same one, one wins.
    pub replaces: u64,
    pub worker: Name,
    pub substrate: Substrate,
    pub activation: Activation,
    pub endpoint: Endpoint,
    /// Which controller manages it. Not part of its identity.
    pub owner: Option<String>,
    /// The sandbox whose snapshot this execution was restored from, if that is another.
    pub forked_from: Option<SandboxId>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Registered {
    pub execution: Execution,
    /// False if the predecessor's worker did not acknowledge the retirement within a second.
    pub predecessor_confirmed: bool,
}

#[derive(Debug, Default, Clone, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct DrainRequest {
    /// How long to hold requests and parked streams for a successor. An hour at most.
    #[serde(with = "humantime_serde")]
    #[schema(value_type = Option<String>, example = "30s")]
    pub hold: Option<Duration>,
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Drained {
    /// False if the deadline passed before the guest and every proxy had confirmed.
    pub confirmed: bool,
    /// Tunnels that were still open at the deadline.
    pub reset: u64,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct RetireRequest {
    pub state: Rest,
}

words! {
    /// What a sandbox is once its execution is retired.
    pub enum Rest {
        /// A request may wake it.
        Paused = "paused",
        Stopped = "stopped",
    }
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Retired {
    /// False if the worker did not acknowledge within a second.
    pub confirmed: bool,
}

/// An absent field stays as it is.
#[derive(Debug, Default, Clone, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct ExecutionUpdate {
    pub owner: Option<String>,
    /// A higher one has the bridge verified and pinned again.
    pub attempt: Option<u32>,
    /// Where the new attempt's bridge listens.
    pub bridge_socket: Option<String>,
}
