//! Who is at the other end of a mutual TLS connection.

use hatchway_policy::{Invalid, Name, Uid, words};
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

/// The audience of the service-account token that a pod joins with.
pub const POD_AUDIENCE: &str = "hatchway";

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, utoipa::ToSchema)]
pub struct Pod {
    pub namespace: String,
    pub name: String,
    pub uid: Uid,
}

impl Pod {
    pub fn receiver(&self) -> Name {
        receiver_of(&self.uid)
    }
}

/// The one name that a pod may join under.
pub fn receiver_of(pod: &Uid) -> Name {
    format!("pod-{pod:.59}").trim_end_matches('-').parse().expect("a label")
}

/// A Kubernetes namespace, and the tenant whose sandboxes its pods are.
#[derive(Debug, Clone)]
pub struct NamespaceTenant {
    pub namespace: String,
    pub tenant: Name,
}

impl std::str::FromStr for NamespaceTenant {
    type Err = Invalid;

    fn from_str(text: &str) -> Result<Self, Invalid> {
        let (namespace, tenant) = text.split_once('=').ok_or_else(|| Invalid::new(text, "NAMESPACE=TENANT"))?;
        Ok(Self { namespace: namespace.parse::<Name>()?.to_string(), tenant: tenant.parse()? })
    }
}
