//! Who is at the other end of a mutual TLS connection.

use hatchway_policy::{Name, words};
use serde::{Deserialize, Serialize};

/// The name in control's certificate that proxies and workers verify, whatever address they reach it at.
pub const CONTROL_NAME: &str = "control.hatchway.internal";

words! {
    /// A part that follows control's feed.
    pub enum ReceiverRole {
        Proxy = "proxy",
        Netgtw = "netgtw",
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Peer {
    /// The feed position that it joined at. A name that joins again gets a higher one.
    pub id: u64,
    pub name: Name,
    pub role: ReceiverRole,
}

impl Peer {
    /// The one name in its certificate.
    pub fn dns_name(&self) -> String {
        format!("r{}.{}.{}.hatchway.internal", self.id, self.name, self.role)
    }

    pub fn from_dns_name(name: &str) -> Option<Self> {
        let mut labels = name.strip_prefix('r')?.strip_suffix(".hatchway.internal")?.splitn(3, '.');
        let (id, name, role) = (labels.next()?, labels.next()?, labels.next()?);
        Some(Self { id: id.parse().ok()?, name: name.parse().ok()?, role: role.parse().ok()? })
    }
}
