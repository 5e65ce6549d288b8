//! The proxy's check of every request, and of every stream for as long as it is open.

use std::sync::Arc;
use std::time::Duration;

use crate::capability::LIFE;
use crate::route::{Placement, Route, State};
use crate::{Bundle, Mismatch, OperatorPolicy, Purpose, Reason, Rejection, Sandbox, Signed, Time};

/// How long a stream outlives the first failure to renew its grant.
pub const OUTAGE: Duration = Duration::from_secs(600);

/// What the proxy holds for one credential and one purpose.
#[derive(Debug, Clone)]
pub struct Grant {
    pub sandbox: Sandbox,
    pub holder: Holder,
    /// Absent while the sandbox has no running execution, or the port is not open.
    pub capability: Option<Arc<Signed>>,
    /// When control last vouched for the caller. Only renewal moves it.
    pub authorised: Time,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Holder {
    /// Follows the sandbox from one execution to the next.
    Token { expires: Time },
    /// Presented a capability, and so wants that execution and no other.
    Pinned,
    /// Presented nothing. Follows the sandbox for as long as the port is public.
    Public,
}

/// What a request is checked against.
#[derive(Debug, Clone, Copy)]
pub struct Facts<'a> {
    pub route: &'a Route,
    pub bundle: &'a Bundle,
    pub policy: &'a OperatorPolicy,
    pub now: Time,
}

/// Leave to send one request down a tunnel to one execution. Only [`Grant::admit`] makes one.
#[derive(Debug, Clone, Copy)]
pub struct Pass<'a> {
    capability: &'a Arc<Signed>,
    placement: &'a Placement,
}

impl<'a> Pass<'a> {
    pub fn capability(self) -> &'a Arc<Signed> {
        self.capability
    }

    pub fn placement(self) -> &'a Placement {
        self.placement
    }
}

/// Why a request cannot go now.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Obstacle {
    /// Final. For a pinned capability that includes `RefreshRoute`.
    Rejected(Rejection),
    /// The caller's authorisation must be checked again.
    Renew,
    /// The caller is authorised, but the grant has no good capability for the route.
    Reissue,
    /// The caller is authorised, but no execution is running.
    Wait,
}

/// Why an open stream must end.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Lapse {
    Rejected(Rejection),
    Unrenewed,
}

impl Grant {
    pub fn admit<'a>(&'a self, asked: Purpose, facts: Facts<'a>) -> Result<Pass<'a>, Obstacle> {
        let Facts { route, bundle, now, .. } = facts;
        let pinned = self.holder == Holder::Pinned;
        let rejected = |rejection| match rejection {
            _ if pinned => Obstacle::Rejected(rejection),
            Rejection::RefreshRoute(_) | Rejection::KeyRevoked => Obstacle::Reissue,
            Rejection::Deny(Reason::Expired | Reason::UnknownKey) => Obstacle::Reissue,
            Rejection::Deny(_) => Obstacle::Rejected(rejection),
        };
        let capability = self.capability.as_ref().ok_or(Obstacle::Reissue).and_then(|capability| {
            let claims = capability.check(bundle, now).map_err(rejected)?.claims();
            claims.purpose.covers(asked).map_err(|reason| rejected(reason.into()))?;
            Ok(capability)
        });
        if pinned {
            capability?;
        }
        if now >= self.authorised + LIFE {
            return Err(Obstacle::Renew);
        }
        self.entitled(asked, facts).map_err(Obstacle::Rejected)?;
        let placement = route.running().ok_or(match route.state {
            _ if !pinned => Obstacle::Wait,
            State::Draining => rejected(Mismatch::Draining.into()),
            _ => rejected(Mismatch::Retired.into()),
        })?;
        let capability = capability?;
        capability.claims().execution.compare(&placement.execution).map_err(rejected)?;
        Ok(Pass { capability, placement })
    }

    /// Whether a stream that this grant authorised may go on. It outlives its capability.
    pub fn sustain(&self, asked: Purpose, facts: Facts<'_>) -> Result<(), Lapse> {
        self.entitled(asked, facts).map_err(Lapse::Rejected)?;
        if let (Holder::Pinned, Some(capability)) = (self.holder, &self.capability)
            && facts.bundle.key(capability.kid()) == Err(Rejection::KeyRevoked)
        {
            return Err(Lapse::Rejected(Rejection::KeyRevoked));
        }
        if facts.now >= self.lapses_at() { Err(Lapse::Unrenewed) } else { Ok(()) }
    }

    fn entitled(&self, asked: Purpose, Facts { route, policy, now, .. }: Facts<'_>) -> Result<(), Rejection> {
        match self.holder {
            Holder::Token { expires } if now >= expires => Err(Reason::Expired.into()),
            Holder::Token { .. } if route.state == State::Deleted || route.sandbox != self.sandbox => {
                Err(Reason::Gone.into())
            }
            Holder::Public if route.state == State::Deleted || !route.exposure.is_public(policy, asked) => {
                Err(Reason::NoCredential.into())
            }
            Holder::Pinned if route.sandbox != self.sandbox => Err(Reason::Sandbox.into()),
            _ => Ok(route.profile.allows(policy, asked)?),
        }
    }

    /// Half its life.
    pub fn renews_at(&self) -> Time {
        self.authorised + LIFE / 2
    }

    /// When its streams end, unless it is renewed.
    pub fn lapses_at(&self) -> Time {
        let outage = self.renews_at() + OUTAGE;
        match self.holder {
            Holder::Token { expires } => outage.min(expires),
            Holder::Pinned | Holder::Public => outage,
        }
    }

    /// Takes the capability of `fresh` and keeps its own authorisation: repair is not renewal.
    pub fn repaired(&self, fresh: Self) -> Self {
        Self { authorised: self.authorised, ..fresh }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::examples::{bundle, execution, http, now, one_field_wrong, route, signed};
    use crate::{Execution, Profile};

    const TOKEN: Holder = Holder::Token { expires: Time::NEVER };

    fn grant(holder: Holder, named: Execution) -> Grant {
        let capability = Some(Arc::new(signed(named, http(80))));
        Grant { sandbox: execution(7).sandbox, holder, capability, authorised: now() }
    }

    fn admit(grant: &Grant, route: &Route, now: Time) -> Result<(), Obstacle> {
        grant.admit(http(80), Facts { route, bundle: &bundle(), policy: &OperatorPolicy::default(), now }).map(drop)
    }

    fn sustain(grant: &Grant, route: &Route, now: Time) -> Result<(), Lapse> {
        grant.sustain(http(80), Facts { route, bundle: &bundle(), policy: &OperatorPolicy::default(), now })
    }

    #[test]
    fn a_pinned_capability_is_never_repaired() {
        assert_eq!(admit(&grant(Holder::Pinned, execution(7)), &route(1, 7), now()), Ok(()));
        for (wrong, rejection) in one_field_wrong(&execution(7)) {
            assert_eq!(admit(&grant(Holder::Pinned, wrong), &route(1, 7), now()), Err(Obstacle::Rejected(rejection)));
        }
    }

    #[test]
    fn a_token_follows_the_route_but_never_to_another_sandbox() {
        for (wrong, rejection) in one_field_wrong(&execution(7)) {
            let repairable = matches!(rejection, Rejection::RefreshRoute(_));
            let expected = if repairable { Obstacle::Reissue } else { Obstacle::Rejected(rejection) };
            assert_eq!(admit(&grant(TOKEN, wrong), &route(1, 7), now()), Err(expected));
        }
    }

    #[test]
    fn a_wrong_port_is_final_even_with_a_stale_route() {
        let grant = Grant { capability: Some(Arc::new(signed(execution(6), http(81)))), ..grant(TOKEN, execution(6)) };
        assert_eq!(admit(&grant, &route(1, 7), now()), Err(Obstacle::Rejected(Reason::Port.into())));
    }

    #[test]
    fn repair_keeps_the_original_authorisation() {
        let later = now() + LIFE - Duration::from_secs(1);
        let repaired = grant(TOKEN, execution(7)).repaired(Grant { authorised: later, ..grant(TOKEN, execution(8)) });
        assert_eq!(admit(&repaired, &route(2, 8), later), Ok(()));
        assert_eq!(admit(&repaired, &route(2, 8), now() + LIFE), Err(Obstacle::Renew));
    }

    #[test]
    fn a_stream_outlives_its_capability_but_not_ten_minutes_without_renewal() {
        for holder in [TOKEN, Holder::Pinned] {
            let grant = grant(holder, execution(7));
            let limit = now() + LIFE / 2 + OUTAGE;
            assert_eq!(sustain(&grant, &route(1, 7), limit - Duration::from_millis(1)), Ok(()));
            assert_eq!(sustain(&grant, &route(1, 7), limit), Err(Lapse::Unrenewed));
        }
    }

    #[test]
    fn a_closed_port_or_a_reused_name_ends_a_stream() {
        let grant = grant(TOKEN, execution(7));
        let closed = Route { profile: Profile(Some(Vec::new())), ..route(2, 7) };
        assert_eq!(sustain(&grant, &closed, now()), Err(Lapse::Rejected(Reason::Profile.into())));
        let mut reused = route(2, 8);
        reused.sandbox.uid = "another".parse().unwrap();
        assert_eq!(sustain(&grant, &reused, now()), Err(Lapse::Rejected(Reason::Gone.into())));
    }
}
