//! Who is calling: the holder of an API key, or a receiver with a certificate.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::FromRequestParts;
use hatchway_api::operator::{ApiKey, Role};
use hatchway_api::peer::{Peer, ReceiverRole};
use hatchway_api::{Code, Secret};
use hatchway_policy::route::State;
use hatchway_policy::{Name, SandboxId};
use http::header::AUTHORIZATION;
use http::request::Parts;
use tokio::time::timeout;

use crate::Control;
use crate::failure::{Failure, Outcome, fail, not_found};
use crate::lifecycle::SandboxRow;
use crate::store::{Db, ReceiverRow};

const LOOKUP_WAIT: Duration = Duration::from_secs(5);

#[derive(Debug, Clone)]
pub struct Caller(pub ApiKey);

impl Caller {
    /// For the audit log.
    pub fn name(&self) -> &str {
        self.0.id.as_str()
    }

    /// The one tenant that it is confined to, if it is.
    pub fn tenant(&self) -> Option<&Name> {
        self.0.tenant.as_ref()
    }

    pub fn is(&self, role: Role) -> bool {
        self.0.role == role
    }

    pub fn must_be(&self, roles: &[Role]) -> Outcome<()> {
        if roles.contains(&self.0.role) {
            return Ok(());
        }
        let roles: Vec<_> = roles.iter().map(|role| role.as_str()).collect();
        Err(fail(Code::Forbidden, format!("this needs an API key with the role {}", roles.join(" or "))))
    }

    pub fn sees(&self, tenant: &Name) -> bool {
        self.tenant().is_none_or(|own| own == tenant)
    }

    /// Another tenant's sandbox looks like none.
    pub async fn sandbox(&self, db: &mut Db, id: &SandboxId) -> Outcome<SandboxRow> {
        let row = db.sandbox(id).await?.filter(|row| row.state != State::Deleted && self.sees(&row.identity.tenant));
        row.ok_or_else(|| not_found(format_args!("sandbox {id}")))
    }

    /// For a write that makes a credential: the key may have been revoked since it was looked up.
    pub async fn still_stands(&self, db: &mut Db) -> Outcome<()> {
        db.api_key_by_id(&self.0.id).await?.map(drop).ok_or_else(bad_key)
    }
}

fn bad_key() -> Failure {
    fail(Code::Unauthorized, "this needs a good API key, sent as `Authorization: Bearer KEY`, or by an E2B SDK")
}

impl FromRequestParts<Arc<Control>> for Caller {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, control: &Arc<Control>) -> Outcome<Self> {
        let field = parts.headers.get(AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
        let (_, key) = field.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).ok_or_else(bad_key)?;
        let busy = |_| fail(Code::OverLimit, "too many API keys are waiting to be checked");
        let _turn = timeout(LOOKUP_WAIT, control.key_lookups.acquire()).await.map_err(busy)?;
        control.store.read().await?.api_key(Secret::from(key).digest()).await?.map(Self).ok_or_else(bad_key)
    }
}

/// A receiver that has not been revoked or replaced.
#[derive(Debug, Clone)]
pub struct Member(pub ReceiverRow);

impl Member {
    pub fn must_be(&self, role: ReceiverRole) -> Outcome<&Peer> {
        let forbidden = || fail(Code::Forbidden, format!("only a {role} may do this"));
        Some(&self.0.peer).filter(|peer| peer.role == role).ok_or_else(forbidden)
    }

    pub async fn load(db: &mut Db, peer: &Peer) -> Outcome<Self> {
        let row = db.receiver(&peer.name).await?.filter(|row| row.peer == *peer);
        let revoked = || format!("the {} {} was revoked or replaced; it must join again", peer.role, peer.name);
        row.map(Self).ok_or_else(|| fail(Code::Unauthorized, revoked()))
    }
}

impl FromRequestParts<Arc<Control>> for Member {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, control: &Arc<Control>) -> Outcome<Self> {
        let Certified(peer) = Certified::from_request_parts(parts, control).await?;
        Self::load(&mut control.store.read().await?, &peer).await
    }
}

/// What a connection's certificate says. It may have been revoked since.
pub struct Certified(pub Peer);

impl FromRequestParts<Arc<Control>> for Certified {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, _: &Arc<Control>) -> Outcome<Self> {
        let peer = parts.extensions.remove().map(Self);
        peer.ok_or_else(|| fail(Code::Unauthorized, "this needs a proxy's or a worker's certificate"))
    }
}
