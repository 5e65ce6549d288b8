//! Access tokens and capabilities.

use std::time::Duration;

use axum::Json;
use axum::extract::State;
use hatchway_api::event::EventKind;
use hatchway_api::internal::Change;
use hatchway_api::secret::{TOKEN_PREFIX, fresh_uid};
use hatchway_api::token::*;
use hatchway_api::{Code, Page, Paging, Secret, now};
use hatchway_policy::purpose::Scope;
use hatchway_policy::{SandboxId, Time, Uid};
use http::StatusCode;
use utoipa_axum::routes;

use super::extract::{Body, Path, Query};
use super::{Routes, Shared};
use crate::auth::Caller;
use crate::failure::{Outcome, bad_request, conflict, fail, not_found};
use crate::store::{Db, Happening, TokenRow, Tx};

const USUAL_LIFE: Duration = Duration::from_secs(3600);
const LONGEST_LIST: usize = 1024;

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(create_token, list_tokens))
        .routes(routes!(extend_token, revoke_token))
        .routes(routes!(create_capability))
}

/// Create an access token
#[utoipa::path(
    post, path = "/v1/sandboxes/{id}/tokens", params(("id" = SandboxId, Path)), request_body = NewToken,
    responses((status = CREATED, body = IssuedToken)),
)]
async fn create_token(
    State(control): Shared,
    caller: Caller,
    Path(id): Path<SandboxId>,
    Body(new): Body<NewToken>,
) -> Outcome<(StatusCode, Json<IssuedToken>)> {
    let NewToken { ports, protocols, access, ttl } = new;
    let lengths = [ports.as_ref().map(Vec::len), protocols.as_ref().map(Vec::len), access.as_ref().map(Vec::len)];
    if lengths.iter().any(|length| *length > Some(LONGEST_LIST)) {
        return Err(bad_request(format!("a list holds {LONGEST_LIST} entries at most")));
    }
    let mut tx = control.store.write().await?;
    caller.still_stands(&mut tx).await?;
    let sandbox = caller.sandbox(&mut tx, &id).await?.identity;
    let (scope, expires) = (Scope { ports, protocols, access }, expiry(&mut tx, ttl).await?);
    let about = Token { id: fresh_uid("tok-"), sandbox: id, scope, created: now(), expires };
    let token = Secret::generate(TOKEN_PREFIX);
    let row = TokenRow { about, digest: token.digest(), sandbox, api_key: caller.0.id.clone(), salt: String::new() };
    tx.put_token(&row).await?;
    tx.note(caller.name(), happening(EventKind::TokenCreated, &row)).await?;
    tx.commit().await?;
    Ok((StatusCode::CREATED, Json(IssuedToken { about: row.about, token })))
}

async fn expiry(db: &mut Db, ttl: Option<Duration>) -> Outcome<Time> {
    let longest = db.rules().await?.policy.longest_token_life;
    match ttl.unwrap_or(USUAL_LIFE.min(longest)) {
        Duration::ZERO => Err(bad_request("ttl: it must be above zero")),
        ttl if ttl > longest => {
            Err(bad_request(format!("ttl: the operator allows {} at most", humantime::format_duration(longest))))
        }
        ttl => Ok(now() + ttl),
    }
}

fn happening(kind: EventKind, row: &TokenRow) -> Happening<'_> {
    Happening::new(kind).to(&row.sandbox).about(&row.about.id)
}

/// List a sandbox's tokens
#[utoipa::path(
    get, path = "/v1/sandboxes/{id}/tokens", params(("id" = SandboxId, Path), Paging),
    responses((status = OK, body = Page<Token>)),
)]
async fn list_tokens(
    State(control): Shared,
    caller: Caller,
    Path(id): Path<SandboxId>,
    paging: Query<Paging>,
) -> Outcome<Json<Page<Token>>> {
    let mut db = control.store.read().await?;
    caller.sandbox(&mut db, &id).await?;
    let rows = db.tokens(&id, paging.after(), paging.limit()?, now()).await?;
    Ok(paging.page(rows.into_iter().map(|row| row.about).collect(), |token: &Token| token.id.to_string()))
}

async fn find(db: &mut Db, caller: &Caller, id: &Uid) -> Outcome<TokenRow> {
    let row = db.token_by_id(id).await?.filter(|row| caller.sees(&row.sandbox.tenant));
    let absent = || not_found(format_args!("token {id}"));
    let row = row.ok_or_else(absent)?;
    db.sandbox(&row.sandbox.id).await?.filter(|sandbox| sandbox.is(&row.sandbox)).map(|_| row).ok_or_else(absent)
}

/// Extend a token
#[utoipa::path(
    patch, path = "/v1/tokens/{id}", params(("id" = Uid, Path)), request_body = Extension,
    responses((status = OK, body = Token)),
)]
async fn extend_token(
    State(control): Shared,
    caller: Caller,
    Path(id): Path<Uid>,
    Body(extension): Body<Extension>,
) -> Outcome<Json<Token>> {
    let mut tx = control.store.write().await?;
    let mut row = find(&mut tx, &caller, &id).await?;
    if row.about.expires <= now() {
        return Err(conflict(format!("the token {id} has expired; create another")));
    }
    row.about.expires = row.about.expires.max(expiry(&mut tx, Some(extension.ttl)).await?);
    tx.put_token(&row).await?;
    tx.publish(|_| Change::TokenExtended(row.digest)).await?;
    tx.note(caller.name(), happening(EventKind::TokenExtended, &row)).await?;
    tx.commit().await?;
    Ok(Json(row.about))
}

/// Revoke a token, and end its streams
#[utoipa::path(delete, path = "/v1/tokens/{id}", params(("id" = Uid, Path)), responses((status = NO_CONTENT)))]
async fn revoke_token(State(control): Shared, caller: Caller, Path(id): Path<Uid>) -> Outcome<StatusCode> {
    let mut tx = control.store.write().await?;
    let row = find(&mut tx, &caller, &id).await?;
    revoke(&mut tx, &caller, &row).await?;
    tx.commit().await?;
    Ok(StatusCode::NO_CONTENT)
}

pub async fn revoke(tx: &mut Tx<'_>, caller: &Caller, row: &TokenRow) -> anyhow::Result<()> {
    tx.remove_token(row.digest).await?;
    tx.publish(|_| Change::TokenRevoked(row.digest)).await?;
    tx.note(caller.name(), happening(EventKind::TokenRevoked, row)).await
}

/// Sign a capability for the current execution
///
/// It lives for two minutes, and reaches that execution and no other.
#[utoipa::path(
    post, path = "/v1/sandboxes/{id}/capabilities", params(("id" = SandboxId, Path)), request_body = NewCapability,
    responses((status = CREATED, body = IssuedCapability)),
)]
async fn create_capability(
    State(control): Shared,
    caller: Caller,
    Path(id): Path<SandboxId>,
    Body(new): Body<NewCapability>,
) -> Outcome<(StatusCode, Json<IssuedCapability>)> {
    let mut db = control.store.read().await?;
    let route = caller.sandbox(&mut db, &id).await?.route();
    if let Err(reason) = route.profile.allows(&db.rules().await?.policy, new.purpose) {
        return Err(fail(Code::Forbidden, reason.explanation()));
    }
    let placed = route.running().ok_or_else(|| conflict(format!("{id} is {}, and not running", route.state)))?;
    Ok((StatusCode::CREATED, Json(control.sign(&placed.execution, new.purpose))))
}
