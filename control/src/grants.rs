//! Turns tokens into capabilities, and tells proxies where sandboxes are.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use hatchway_api::internal::{GrantAnswer, GrantRequest, Granted, GrantedToken, RouteRequest};
use hatchway_api::now;
use hatchway_api::token::IssuedCapability;
use hatchway_policy::route::{Route, State};
use hatchway_policy::{Capability, Execution, Purpose, Reason};

use crate::Control;
use crate::failure::Outcome;
use crate::store::{Db, TokenRow};

const ROUTE_WAIT: Duration = Duration::from_secs(2);

impl Control {
    /// The port's profile is left to the proxy and the gateway, which hear of its changes.
    pub async fn grant(&self, mut db: Db, request: &GrantRequest) -> Result<GrantAnswer> {
        let Some(digest) = request.token else {
            let row = db.sandbox(&request.sandbox).await?.filter(|row| row.state != State::Deleted);
            let Some(row) = row else { return Ok(GrantAnswer::Denied(Reason::NoCredential)) };
            let is_public = row.exposure.is_public(&db.rules().await?.policy, request.purpose);
            return Ok(self.granted(None, row.route(), is_public.then_some(request.purpose)));
        };
        let Some(TokenRow { about, sandbox, .. }) = db.token(digest).await? else {
            return Ok(GrantAnswer::Denied(Reason::Token));
        };
        let row = db.sandbox(&sandbox.id).await?;
        drop(db);
        let allowed = match row.filter(|row| row.is(&sandbox)) {
            None => Err(Reason::Gone),
            Some(_) if now() >= about.expires => Err(Reason::Expired),
            Some(_) if sandbox.id != request.sandbox => Err(Reason::Sandbox),
            Some(row) => about.scope.allows(request.purpose).map(|()| row.route()),
        };
        let token = GrantedToken { is_for_one_port: about.scope.is_one_port(), id: about.id, expires: about.expires };
        Ok(allowed.map_or_else(GrantAnswer::Denied, |route| self.granted(Some(token), route, Some(request.purpose))))
    }

    fn granted(&self, token: Option<GrantedToken>, route: Route, purpose: Option<Purpose>) -> GrantAnswer {
        let capability =
            route.running().zip(purpose).map(|(placed, purpose)| self.sign(&placed.execution, purpose).capability);
        GrantAnswer::Granted(Box::new(Granted { token, route, capability }))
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
