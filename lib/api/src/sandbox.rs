//! Sandboxes, as control's API shows and takes them.

use std::time::Duration;

use hatchway_policy::exposure::{AppHost, Origin};
use hatchway_policy::record::Environment;
use hatchway_policy::route::{State, Wake};
use hatchway_policy::{Execution, Name, Profile, SandboxId, Time, Uid, words};
use serde::{Deserialize, Deserializer, Serialize};
use utoipa::ToSchema;

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Sandbox {
    pub id: SandboxId,
    pub uid: Uid,
    pub tenant: Name,
    pub state: State,
    /// What the next registration must name as `replaces`. 0 before the first.
    pub generation: u64,
    pub worker: Option<Name>,
    /// The execution that is running or draining.
    pub execution: Option<Execution>,
    pub owner: Option<String>,
    pub ports: Profile,
    /// The ports that need no credential.
    pub public: Vec<u16>,
    /// Whether every open port is public.
    pub all_public: bool,
    /// The sites that may frame it, and use a browser's cookie for it.
    pub origins: Vec<Origin>,
    pub host: AppHost,
    /// For every process that its guest starts. 32 KiB at most.
    #[schema(value_type = std::collections::BTreeMap<String, String>)]
    pub env: Environment,
    pub wake: Wake,
    #[serde(with = "humantime_serde")]
    #[schema(value_type = Option<String>, example = "5m")]
    pub idle: Option<Duration>,
    #[schema(value_type = Object)]
    pub spec: Spec,
    pub created: Time,
    /// When it is deleted or paused, if it was given a timeout through the E2B routes.
    pub expires: Option<Time>,
    pub activity: Activity,
}

/// For the orchestrator, to which Hatchway passes it unread. 64 KiB at most.
pub type Spec = serde_json::Map<String, serde_json::Value>;

/// Kept apart, so that an open but silent stream need not count as use.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Activity {
    pub last_request: Option<Time>,
    pub last_byte: Option<Time>,
    pub open_streams: u64,
}

#[derive(Debug, Default, Clone, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct NewSandbox {
    /// Made up if absent.
    pub id: Option<SandboxId>,
    /// A tenant's key implies its own. Otherwise `default`, if absent.
    pub tenant: Option<Name>,
    pub ports: Profile,
    /// The ports that need no credential.
    pub public: Vec<u16>,
    /// Whether every open port is public.
    pub all_public: bool,
    /// The sites that may frame it, and use a browser's cookie for it.
    pub origins: Vec<Origin>,
    pub host: AppHost,
    /// For every process that its guest starts. 32 KiB at most.
    #[schema(value_type = std::collections::BTreeMap<String, String>)]
    pub env: Environment,
    pub wake: Wake,
    /// Ask the orchestrator to pause it after this long without a request or a byte.
    #[serde(with = "humantime_serde")]
    #[schema(value_type = Option<String>, example = "5m")]
    pub idle: Option<Duration>,
    #[schema(value_type = Object)]
    pub spec: Spec,
}

/// An absent field stays as it is.
#[derive(Debug, Default, Clone, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct SandboxUpdate {
    /// `null` opens every port.
    #[serde(deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    // A profile can itself be null, and a null that matches both sides of a `oneOf` is invalid.
    #[schema(value_type = Profile)]
    pub ports: Option<Profile>,
    /// The ports that need no credential.
    pub public: Option<Vec<u16>>,
    /// Whether every open port is public.
    pub all_public: Option<bool>,
    /// The sites that may frame it, and use a browser's cookie for it.
    pub origins: Option<Vec<Origin>>,
    pub host: Option<AppHost>,
    pub wake: Option<Wake>,
    /// `0s` turns pausing off.
    #[serde(with = "humantime_serde")]
    #[schema(value_type = Option<String>, example = "5m")]
    pub idle: Option<Duration>,
    #[schema(value_type = Option<Object>)]
    pub spec: Option<Spec>,
}

fn present<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Profile>, D::Error> {
    Profile::deserialize(deserializer).map(Some)
}

/// Passed on to the orchestrator.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct ActionRequest {
    pub action: Action,
    /// Where to move it. The orchestrator chooses, if absent.
    pub worker: Option<Name>,
}

words! {
    pub enum Action {
        Pause = "pause",
        Resume = "resume",
        Move = "move",
        Restart = "restart",
    }
}
