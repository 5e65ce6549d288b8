//! What a capability is for, and what a token may ask for.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::{Reason, words};

/// Selects the purpose `control`. Never a port in the guest.
pub const CONTROL_PORT: u16 = 49983;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize, ToSchema)]
#[serde(tag = "kind", rename_all = "kebab-case")]
pub enum Purpose {
    ServicePort { port: u16, protocol: Protocol },
    Control { access: Access },
}

impl Purpose {
    pub fn port(self) -> Option<u16> {
        if let Self::ServicePort { port, .. } = self { Some(port) } else { None }
    }

    pub fn is_websocket(self) -> bool {
        matches!(self, Self::ServicePort { protocol: Protocol::Websocket, .. })
    }

    /// Whether a capability for `self` is good for `asked`.
    pub fn covers(self, asked: Self) -> Result<(), Reason> {
        use Purpose::{Control, ServicePort};
        match (self, asked) {
            _ if self == asked => Ok(()),
            (ServicePort { port, .. }, ServicePort { port: asked, .. }) if port != asked => Err(Reason::Port),
            (ServicePort { .. }, ServicePort { .. }) => Err(Reason::Protocol),
            (Control { .. }, Control { .. }) => Err(Reason::Access),
            _ => Err(Reason::Purpose),
        }
    }
}

words! {
    pub enum Protocol {
        Http = "http",
        Websocket = "websocket",
        H2c = "h2c",
        Tcp = "tcp",
    }
}

words! {
    /// A kind of control operation.
    pub enum Access {
        Exec = "exec",
        Read = "read",
        Write = "write",
    }
}

/// What an access token is narrowed to. An absent list allows everything.
#[derive(Debug, Default, Clone, PartialEq, Eq, Serialize, Deserialize, ToSchema)]
pub struct Scope {
    pub ports: Option<Vec<u16>>,
    pub protocols: Option<Vec<Protocol>>,
    /// If absent while `ports` is given, no control operation is allowed.
    pub access: Option<Vec<Access>>,
}

impl Scope {
    /// Whether a token may go in a link. A page's scripts can see its URL, so it must give them nothing more.
    pub fn is_one_port(&self) -> bool {
        self.ports.as_ref().is_some_and(|ports| ports.len() == 1) && self.access.as_ref().is_none_or(Vec::is_empty)
    }

    pub fn allows(&self, asked: Purpose) -> Result<(), Reason> {
        match asked {
            Purpose::ServicePort { port, .. } if !listed(&self.ports, &port) => Err(Reason::Port),
            Purpose::ServicePort { protocol, .. } if !listed(&self.protocols, &protocol) => Err(Reason::Protocol),
            Purpose::Control { .. } if self.access.is_none() && self.ports.is_some() => Err(Reason::Purpose),
            Purpose::Control { access } if !listed(&self.access, &access) => Err(Reason::Access),
            _ => Ok(()),
        }
    }
}

pub(crate) fn listed<T: PartialEq>(list: &Option<Vec<T>>, item: &T) -> bool {
    list.as_ref().is_none_or(|list| list.contains(item))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::examples::http;

    const READ: Purpose = Purpose::Control { access: Access::Read };

    #[test]
    fn a_purpose_covers_only_itself() {
        assert_eq!(http(80).covers(http(80)), Ok(()));
        assert_eq!(http(80).covers(http(81)), Err(Reason::Port));
        assert_eq!(http(80).covers(Purpose::ServicePort { port: 80, protocol: Protocol::Tcp }), Err(Reason::Protocol));
        assert_eq!(http(80).covers(READ), Err(Reason::Purpose));
        assert_eq!(READ.covers(http(80)), Err(Reason::Purpose));
        assert_eq!(READ.covers(Purpose::Control { access: Access::Write }), Err(Reason::Access));
    }

    #[test]
    fn a_token_for_ports_allows_no_control_operation_unless_it_says_so() {
        let ports = Scope { ports: Some(vec![80]), ..Scope::default() };
        assert_eq!(Scope::default().allows(READ), Ok(()));
        assert_eq!(ports.allows(READ), Err(Reason::Purpose));
        assert_eq!(Scope { access: Some(vec![Access::Read]), ..ports.clone() }.allows(READ), Ok(()));
        assert_eq!(Scope { access: Some(vec![Access::Exec]), ..ports }.allows(READ), Err(Reason::Access));
    }
}
