//! Which ports a sandbox opens, and the operator's cap on all of them.

use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::purpose::{CONTROL_PORT, listed};
use crate::{Invalid, Protocol, Purpose, Reason};

/// A sandbox's ports. `null` opens every port and protocol to token holders, and `[]` opens none.
#[derive(Debug, Default, Clone, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
pub struct Profile(pub Option<Vec<OpenPort>>);

impl Profile {
    pub fn allows(&self, policy: &OperatorPolicy, asked: Purpose) -> Result<(), Reason> {
        let Purpose::ServicePort { port, protocol } = asked else { return Ok(()) };
        if !is_service_port(port) {
            return Err(Reason::Port);
        }
        if policy.forbidden_ports.contains(&port) || policy.forbidden_protocols.contains(&protocol) {
            return Err(Reason::OperatorPolicy);
        }
        let open = match &self.0 {
            None => !policy.shared_network,
            Some(ports) => ports.iter().any(|open| open.port == port && listed(&open.protocols, &protocol)),
        };
        if open { Ok(()) } else { Err(Reason::Profile) }
    }

    pub fn only_h2c(&self, port: u16) -> bool {
        let mut named = self.0.iter().flatten().filter(|open| open.port == port).peekable();
        named.peek().is_some() && named.all(|open| open.protocols.as_deref() == Some(&[Protocol::H2c]))
    }

    /// The ports that are named.
    pub fn ports(&self) -> impl Iterator<Item = u16> + '_ {
        self.0.iter().flatten().map(|open| open.port)
    }
}

pub fn is_service_port(port: u16) -> bool {
    port != 0 && port != CONTROL_PORT
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
// A misspelt `protocols` would otherwise open them all.
#[serde(deny_unknown_fields)]
pub struct OpenPort {
    pub port: u16,
    /// Every protocol, if absent.
    pub protocols: Option<Vec<Protocol>>,
}

impl FromStr for OpenPort {
    type Err = Invalid;

    /// Reads `8000` or `8000:http,websocket`.
    fn from_str(text: &str) -> Result<Self, Invalid> {
        let (port, protocols) = text.split_once(':').map_or((text, None), |(port, rest)| (port, Some(rest)));
        let protocols = protocols.map(|list| list.split(',').map(str::parse).collect()).transpose()?;
        Ok(Self { port: parse_service_port(port)?, protocols })
    }
}

pub fn parse_service_port(text: &str) -> Result<u16, Invalid> {
    let port = text.trim().parse().ok().filter(|port| is_service_port(*port));
    port.ok_or_else(|| Invalid::new(text, "a port from 1 to 65535, other than the reserved 49983"))
}

/// Caps every profile and token.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
#[serde(default)]
pub struct OperatorPolicy {
    pub forbidden_ports: Vec<u16>,
    pub forbidden_protocols: Vec<Protocol>,
    /// No port is public, whatever its sandbox says.
    pub forbid_public: bool,
    /// The ports of a sandbox that an E2B SDK creates are public unless the call says otherwise, as they are on E2B.
    pub e2b_public: bool,
    /// The longest life that a token can be given or extended to.
    #[serde(with = "humantime_serde")]
    #[schema(value_type = String, example = "30d")]
    pub longest_token_life: Duration,
    /// Sandboxes share one loopback, so only listed ports are open and no two sandboxes may list the same one.
    pub shared_network: bool,
}

impl Default for OperatorPolicy {
    fn default() -> Self {
        Self {
            forbidden_ports: Vec::new(),
            forbidden_protocols: Vec::new(),
            forbid_public: false,
            e2b_public: false,
            longest_token_life: Duration::from_secs(30 * 24 * 3600),
            shared_network: false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::examples::http;

    #[test]
    fn the_operator_caps_every_profile() {
        let open = Profile::default();
        let policy = OperatorPolicy::default();
        assert_eq!(open.allows(&policy, http(22)), Ok(()));
        assert_eq!(open.allows(&policy, http(CONTROL_PORT)), Err(Reason::Port));
        let by_port = OperatorPolicy { forbidden_ports: vec![22], ..policy.clone() };
        assert_eq!(open.allows(&by_port, http(22)), Err(Reason::OperatorPolicy));
        let by_protocol = OperatorPolicy { forbidden_protocols: vec![Protocol::Http], ..policy.clone() };
        assert_eq!(open.allows(&by_protocol, http(22)), Err(Reason::OperatorPolicy));
        assert_eq!(open.allows(&OperatorPolicy { shared_network: true, ..policy }, http(22)), Err(Reason::Profile));
    }

    #[test]
    fn a_profile_opens_only_what_it_lists() {
        let profile = Profile(Some(vec!["80".parse().unwrap(), "81:WebSocket, tcp".parse().unwrap()]));
        let policy = OperatorPolicy::default();
        assert_eq!(profile.allows(&policy, http(80)), Ok(()));
        assert_eq!(profile.allows(&policy, http(81)), Err(Reason::Profile));
        assert_eq!(profile.allows(&policy, http(82)), Err(Reason::Profile));
        assert_eq!(Profile(Some(Vec::new())).allows(&policy, http(80)), Err(Reason::Profile));
    }
}
