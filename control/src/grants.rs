//! Turns tokens into capabilities, and tells proxies where sandboxes are.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use hatchway_api::internal::{GrantAnswer, GrantRequest, Granted, RouteRequest};
use hatchway_api::now;
use hatchway_api::token::IssuedCapability;
use hatchway_policy::route::{Route, State};
use hatchway_policy::{Capability, Execution, Purpose, Reason};

use crate::Control;
use crate::failure::Outcome;

const ROUTE_WAIT: Duration = Duration::from_secs(2);

impl Control {
    /// The port's profile is left to the proxy and the gateway, which hear of its changes.
    pub async fn grant(&self, request: &GrantRequest) -> Result<GrantAnswer> {
        let mut db = self.store.read().await?;
        let Some(token) = db.token(request.token).await? else { return Ok(GrantAnswer::Denied(Reason::Token)) };
        let row = db.sandbox(&token.sandbox.id).await?;
        drop(db);
        let allowed = match row.filter(|row| row.identity == token.sandbox && row.state != State::Deleted) {
            None => Err(Reason::Token),
            Some(_) if now() >= token.about.expires => Err(Reason::Expired),
            Some(_) if token.sandbox.id != request.sandbox => Err(Reason::Sandbox),
            Some(row) => token.about.scope.allows(request.purpose).map(|()| row.route()),
        };
        Ok(allowed.map_or_else(GrantAnswer::Denied, |route| {
            let capability = route.running().map(|placed| self.sign(&placed.execution, request.purpose).capability);
            let (token_id, token_expires) = (token.about.id, token.about.expires);
            GrantAnswer::Granted(Box::new(Granted { token_id, token_expires, route, capability }))
        }))
    }

    pub fn sign(&self, execution: &Execution, purpose: Purpose) -> IssuedCapability {
        let claims = Capability::new(execution.clone(), purpose, now());
        let capability = claims.sign(&self.keys.load().signing).as_str().into();
        IssuedCapability { capability, expires: claims.expires(), execution: claims.execution }
    }

    pub async fn route(self: &Arc<Self>, request: RouteRequest) -> Outcome<Option<Route>> {
        let RouteRequest { sandbox, after, wake } = request;
        if wake {
            self.wake(&sandbox).await?;
        }
        if let Some(after) = after {
            self.wait_on(&sandbox, ROUTE_WAIT, |row| (row.position > after).then_some(())).await?;
        }
        Ok(self.store.read().await?.sandbox(&sandbox).await?.map(|row| row.route()))
    }
}
