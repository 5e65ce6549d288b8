//! What control asks of the orchestrator.

use hatchway_policy::{Name, words};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::Secret;
use crate::sandbox::{Action, Sandbox};

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewWebhook {
    /// `https://`, or `http://` on loopback.
    pub url: String,
    /// PEM certificates to trust in place of the system's.
    pub ca: Option<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Webhook {
    pub url: String,
    /// Signs every call, as the Standard Webhooks specification lays out. Shown this once.
    pub secret: Secret,
}

/// The body of a call. The orchestrator answers 2xx when it has done what is asked.
#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct WebhookCall {
    pub ask: Ask,
    pub sandbox: Sandbox,
    /// Where the caller wants it moved.
    pub worker: Option<Name>,
}

words! {
    pub enum Ask {
        Create = "create",
        /// A request is waiting, or a user asked to resume it.
        Wake = "wake",
        Pause = "pause",
        Move = "move",
        Restart = "restart",
        Delete = "delete",
    }
}

impl From<Action> for Ask {
    fn from(action: Action) -> Self {
        match action {
            Action::Pause => Self::Pause,
            Action::Resume => Self::Wake,
            Action::Move => Self::Move,
            Action::Restart => Self::Restart,
        }
    }
}
