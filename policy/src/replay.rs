//! What may be tried again, and how often.

use crate::route::Route;
use crate::{Execution, Mismatch, Rejection};

/// The second tries that one request has left. Each kind is given once.
#[derive(Debug, Default, Clone, PartialEq, Eq, Hash)]
pub struct Tries {
    repaired: bool,
    rekeyed: bool,
    reconnected: bool,
    replayed: bool,
}

/// What follows a worker's rejection of a token holder's tunnel.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Next {
    /// The sandbox is moving: wait for its successor. This uses up no try.
    Follow,
    /// The cached route was wrong: wait for a newer one, and try once more.
    Repair,
    /// Get a capability under another key, and try once more.
    Rekey,
    GiveUp,
}

/// What went unanswered.
#[derive(Debug, Clone, Copy)]
pub enum Sent<'a> {
    Request {
        method: &'a str,
        has_body: bool,
    },
    /// A control operation that changes nothing, such as a stat.
    Look,
}

impl Tries {
    /// `cached` is the route that the proxy holds now, which may have changed since it chose `rejected`.
    pub fn after_rejection(&mut self, rejection: Rejection, rejected: &Execution, cached: &Route) -> Next {
        match rejection {
            Rejection::RefreshRoute(Mismatch::Draining) => Next::Follow,
            Rejection::RefreshRoute(_) if cached.running().is_none_or(|now| now.execution != *rejected) => Next::Follow,
            Rejection::RefreshRoute(_) if spend(&mut self.repaired) => Next::Repair,
            Rejection::KeyRevoked if spend(&mut self.rekeyed) => Next::Rekey,
            _ => Next::GiveUp,
        }
    }

    /// After a transport failure that came before any request byte was sent. Safe for every operation.
    pub fn may_reconnect(&mut self) -> bool {
        spend(&mut self.reconnected)
    }

    /// After a request was sent and no response came.
    pub fn may_replay(&mut self, sent: Sent<'_>) -> bool {
        matches!(sent, Sent::Look | Sent::Request { method: "GET" | "HEAD" | "OPTIONS", has_body: false })
            && spend(&mut self.replayed)
    }
}

fn spend(spent: &mut bool) -> bool {
    !std::mem::replace(spent, true)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Reason;
    use crate::examples::{execution, route};

    #[test]
    fn only_refresh_route_leads_to_repair_and_only_once() {
        let mut tries = Tries::default();
        let mut after = |rejection: Rejection| tries.after_rejection(rejection, &execution(7), &route(1, 7));
        for reason in Reason::ALL {
            assert_eq!(after((*reason).into()), Next::GiveUp);
        }
        assert_eq!(after(Mismatch::Draining.into()), Next::Follow);
        assert_eq!(after(Mismatch::Generation.into()), Next::Repair);
        assert_eq!(after(Mismatch::Generation.into()), Next::GiveUp);
        assert_eq!(after(Rejection::KeyRevoked), Next::Rekey);
        assert_eq!(after(Rejection::KeyRevoked), Next::GiveUp);
    }

    #[test]
    fn late_rejection_keeps_the_newer_route() {
        let next = Tries::default().after_rejection(Mismatch::Retired.into(), &execution(7), &route(2, 8));
        assert_eq!(next, Next::Follow);
        assert!(!route(1, 7).supersedes(&route(2, 8)));
    }

    #[test]
    fn only_a_safe_request_without_a_body_is_replayed_and_only_once() {
        let mut tries = Tries::default();
        for method in ["POST", "PUT", "PATCH", "DELETE"] {
            assert!(!tries.may_replay(Sent::Request { method, has_body: false }));
        }
        assert!(!tries.may_replay(Sent::Request { method: "GET", has_body: true }));
        assert!(tries.may_replay(Sent::Request { method: "GET", has_body: false }));
        assert!(!tries.may_replay(Sent::Look) && Tries::default().may_replay(Sent::Look));
    }
}
