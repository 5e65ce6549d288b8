//! What the E2B SDKs send and expect. An option that Hatchway cannot honour is refused by name.

use std::collections::BTreeMap;

use hatchway_api::Secret;
use hatchway_api::guest::ENVD_VERSION;
use hatchway_policy::record::Environment;
use hatchway_policy::route::{State, Wake};
use hatchway_policy::{SandboxId, Time};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::failure::{Outcome, bad_request};
use crate::lifecycle::SandboxRow;

const CLIENT_ID: &str = "hatchway";

/// The fields of a request that Hatchway has no part in.
#[derive(Debug, Default, Deserialize)]
pub struct Rest(Map<String, Value>);

impl Rest {
    /// One that is empty, or asks only for what is so anyway, is no request.
    pub fn refuse(&self) -> Outcome<()> {
        let is_usual = |name: &str, value: &Value| match name {
            "secure" | "allow_internet_access" | "autoPauseMemory" | "memory" => *value == true,
            _ => [json!([]), json!({})].contains(value),
        };
        match self.0.iter().find(|(name, value)| !value.is_null() && !is_usual(name, value)) {
            Some((name, _)) => Err(bad_request(format!(
                "{name:.80}: Hatchway cannot honour this option; that is an orchestrator's job"
            ))),
            None => Ok(()),
        }
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Create {
    #[serde(rename = "templateID")]
    pub template: String,
    pub timeout: Option<u32>,
    pub auto_pause: bool,
    pub auto_resume: AutoResume,
    pub metadata: BTreeMap<String, String>,
    pub env_vars: Environment,
    pub network: Network,
    #[serde(flatten)]
    pub rest: Rest,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct AutoResume {
    pub enabled: bool,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Network {
    pub allow_public_traffic: Option<bool>,
    pub mask_request_host: Option<String>,
    #[serde(flatten)]
    pub rest: Rest,
}

/// The body of `connect`, `timeout` and `pause`.
#[derive(Debug, Deserialize)]
pub struct Timed {
    pub timeout: Option<u32>,
    #[serde(flatten)]
    pub rest: Rest,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
pub struct Search {
    /// Pairs, in the form of a query within this one.
    pub metadata: Option<String>,
    pub state: Option<String>,
    pub template: Option<String>,
    pub started_after: Option<String>,
    pub order: Option<Order>,
    pub next_token: Option<String>,
    pub limit: Option<usize>,
}

#[derive(Debug, Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Order {
    Asc,
    Desc,
}

#[derive(Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Described {
    #[serde(rename = "sandboxID")]
    pub id: SandboxId,
    #[serde(rename = "templateID")]
    pub template: String,
    #[serde(rename = "clientID")]
    client: &'static str,
    envd_version: &'static str,
    pub domain: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub envd_access_token: Option<Secret>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub traffic_access_token: Option<Secret>,
    pub state: &'static str,
    pub started_at: Time,
    end_at: Time,
    pub metadata: Map<String, Value>,
    lifecycle: Value,
    /// What the SDKs demand, and only an orchestrator knows.
    #[serde(flatten)]
    unknown: Value,
}

impl Described {
    pub fn new(row: &SandboxRow) -> Self {
        let is_paused = matches!(row.state, State::Paused | State::Stopped);
        let on_timeout = if row.expiry.is_some_and(|expiry| expiry.pauses) { "pause" } else { "kill" };
        Self {
            id: row.identity.id.clone(),
            template: row.spec.get("template").and_then(Value::as_str).unwrap_or_default().into(),
            client: CLIENT_ID,
            envd_version: ENVD_VERSION,
            domain: None,
            envd_access_token: None,
            traffic_access_token: None,
            state: if is_paused { "paused" } else { "running" },
            started_at: row.created,
            end_at: row.expiry.map_or(Time::NEVER, |expiry| expiry.at),
            metadata: row.spec.get("metadata").and_then(Value::as_object).cloned().unwrap_or_default(),
            lifecycle: json!({ "autoResume": row.wake != Wake::Never, "onTimeout": on_timeout }),
            unknown: json!({ "cpuCount": 0, "memoryMB": 0, "diskSizeMB": 0, "pausedRetentionSeconds": null, "expiresAt": null }),
        }
    }
}
