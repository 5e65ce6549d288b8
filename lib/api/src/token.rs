//! Access tokens and capabilities.

use std::time::Duration;

use hatchway_policy::purpose::Scope;
use hatchway_policy::{Access, Execution, Protocol, Purpose, SandboxId, Time, Uid};
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::Secret;
use crate::headers::LINK_PARAMETER;

#[derive(Debug, Default, Clone, Serialize, Deserialize, ToSchema)]
#[serde(default, deny_unknown_fields)]
pub struct NewToken {
    /// Every port, if absent.
    pub ports: Option<Vec<u16>>,
    /// Every protocol, if absent.
    pub protocols: Option<Vec<Protocol>>,
    /// If absent: none when `ports` is given, and otherwise all.
    pub access: Option<Vec<Access>>,
    /// An hour, if absent.
    #[serde(with = "humantime_serde")]
    #[schema(value_type = Option<String>, example = "1h")]
    pub ttl: Option<Duration>,
}

impl NewToken {
    /// One that may go in a link.
    pub fn for_link(port: u16, ttl: Option<Duration>) -> Self {
        let protocols = Some(vec![Protocol::Http, Protocol::Websocket, Protocol::H2c]);
        Self { ports: Some(vec![port]), protocols, access: None, ttl }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct Token {
    pub id: Uid,
    pub sandbox: SandboxId,
    #[serde(flatten)]
    pub scope: Scope,
    pub created: Time,
    pub expires: Time,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct IssuedToken {
    #[serde(flatten)]
    pub about: Token,
    /// Shown this once.
    pub token: Secret,
}

impl IssuedToken {
    pub fn link(&self, scheme: &str, domain: &str, port: u16) -> Secret {
        format!("{scheme}://{port}-{}.{domain}/?{LINK_PARAMETER}={}", self.about.sandbox, self.token.expose())
            .as_str()
            .into()
    }
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Extension {
    /// Counted from now. It never shortens a token's life.
    #[serde(with = "humantime_serde")]
    #[schema(value_type = String, example = "1h")]
    pub ttl: Duration,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewCapability {
    pub purpose: Purpose,
}

#[derive(Debug, Clone, Serialize, Deserialize, ToSchema)]
pub struct IssuedCapability {
    pub capability: Secret,
    pub execution: Execution,
    pub expires: Time,
}
