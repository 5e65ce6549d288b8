//! What happened, for orchestrators to follow and operators to audit.

use hatchway_policy::{SandboxId, Time, words};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Event {
    pub position: u64,
    pub time: Time,
    pub kind: EventKind,
    /// An API key's id, a receiver's name, or `control`.
    pub actor: String,
    pub sandbox: Option<SandboxId>,
    pub generation: Option<u64>,
    /// The worker, token, key or cause that it is about.
    pub subject: Option<String>,
}

words! {
    pub enum EventKind {
        SandboxCreated = "sandbox_created",
        SandboxUpdated = "sandbox_updated",
        SandboxDeleted = "sandbox_deleted",
        Registered = "execution_registered",
        Refused = "execution_refused",
        Changed = "execution_changed",
        Draining = "execution_draining",
        Retired = "execution_retired",
        LinkLost = "link_lost",
        VmmExited = "vmm_exited",
        ReceiverJoined = "receiver_joined",
        ReceiverRevoked = "receiver_revoked",
        WorkerLost = "worker_lost",
        WorkerBack = "worker_back",
        TokenCreated = "token_created",
        TokenExtended = "token_extended",
        TokenRevoked = "token_revoked",
        ApiKeyCreated = "api_key_created",
        ApiKeyRevoked = "api_key_revoked",
        JoinTokenCreated = "join_token_created",
        RotationBegan = "rotation_began",
        KeyRotated = "key_rotated",
        KeyRevoked = "key_revoked",
        KeyDropped = "key_dropped",
        PolicyChanged = "policy_changed",
        WebhookChanged = "webhook_changed",
        SecretChanged = "secret_changed",
        BackedUp = "backed_up",
        Restored = "restored",
    }
}

#[derive(Debug, Default, Clone, Serialize, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct EventQuery {
    /// The `position` of the last answer. From the oldest event kept, if absent.
    pub after: Option<u64>,
    /// If there is none yet, wait up to 25 seconds for one.
    pub wait: Option<bool>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Events {
    /// 1,000 at most.
    pub items: Vec<Event>,
    pub position: u64,
}
