//! API keys, receivers and the operator's policy.

use std::time::Duration;

use axum::Json;
use axum::extract::State;
use hatchway_api::event::EventKind;
use hatchway_api::operator::Role::{Operator, Orchestrator, Tenant};
use hatchway_api::operator::*;
use hatchway_api::peer::ReceiverRole;
use hatchway_api::secret::JOIN_PREFIX;
use hatchway_api::{Page, Paging, Secret, now};
use hatchway_policy::{Name, OperatorPolicy, Uid};
use http::StatusCode;
use utoipa_axum::routes;

use super::extract::{Body, Path, Query};
use super::{Routes, Shared, tokens};
use crate::auth::Caller;
use crate::failure::{Outcome, bad_request, conflict, not_found};
use crate::setup::issue_api_key;
use crate::store::{Happening, JoinTokenRow};

const JOIN_TOKEN_LIFE: Duration = Duration::from_secs(3600);

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(create_api_key, list_api_keys))
        .routes(routes!(revoke_api_key))
        .routes(routes!(create_join_token))
        .routes(routes!(list_receivers))
        .routes(routes!(revoke_receiver))
        .routes(routes!(show_ingress))
        .routes(routes!(show_policy, set_policy))
}

/// Create an API key
#[utoipa::path(post, path = "/v1/api-keys", request_body = NewApiKey, responses((status = CREATED, body = IssuedApiKey)))]
async fn create_api_key(
    State(control): Shared,
    caller: Caller,
    Body(new): Body<NewApiKey>,
) -> Outcome<(StatusCode, Json<IssuedApiKey>)> {
    caller.must_be(&[Operator])?;
    if (new.role == Tenant) != new.tenant.is_some() {
        return Err(bad_request("tenant: name one for the role tenant, and for no other"));
    }
    let mut tx = control.store.write().await?;
    caller.still_stands(&mut tx).await?;
    let issued = issue_api_key(&mut tx, caller.name(), new.role, new.tenant).await?;
    tx.commit().await?;
    Ok((StatusCode::CREATED, Json(issued)))
}

/// List API keys
#[utoipa::path(get, path = "/v1/api-keys", params(Paging), responses((status = OK, body = Page<ApiKey>)))]
async fn list_api_keys(State(control): Shared, caller: Caller, paging: Query<Paging>) -> Outcome<Json<Page<ApiKey>>> {
    caller.must_be(&[Operator])?;
    let keys = control.store.read().await?.api_keys(paging.after(), paging.limit()?).await?;
    Ok(paging.page(keys, |key| key.id.to_string()))
}

/// Revoke an API key, with the tokens and join tokens that it made
#[utoipa::path(delete, path = "/v1/api-keys/{id}", params(("id" = Uid, Path)), responses((status = NO_CONTENT)))]
async fn revoke_api_key(State(control): Shared, caller: Caller, Path(id): Path<Uid>) -> Outcome<StatusCode> {
    caller.must_be(&[Operator])?;
    // Which also means that an operator is always left.
    if caller.0.id == id {
        return Err(conflict("a key cannot revoke itself; create another operator key, and use that"));
    }
    let mut tx = control.store.write().await?;
    caller.still_stands(&mut tx).await?;
    tx.api_key_by_id(&id).await?.ok_or_else(|| not_found(format_args!("API key {id}")))?;
    tx.remove_api_key(&id).await?;
    for token in tx.tokens_made_by(&id).await? {
        tokens::revoke(&mut tx, &caller, &token).await?;
    }
    tx.note(caller.name(), Happening::new(EventKind::ApiKeyRevoked).about(id)).await?;
    tx.commit().await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Create a token for a proxy or a worker to join with
///
/// An orchestrator may make them for workers.
#[utoipa::path(
    post, path = "/v1/join-tokens", request_body = NewJoinToken, responses((status = CREATED, body = IssuedJoinToken)),
)]
async fn create_join_token(
    State(control): Shared,
    caller: Caller,
    Body(NewJoinToken { role, name, ttl }): Body<NewJoinToken>,
) -> Outcome<(StatusCode, Json<IssuedJoinToken>)> {
    caller.must_be(if role == ReceiverRole::Netgtw { &[Operator, Orchestrator] } else { &[Operator] })?;
    let (secret, expires) = (Secret::generate(JOIN_PREFIX), now() + ttl.unwrap_or(JOIN_TOKEN_LIFE));
    let mut tx = control.store.write().await?;
    tx.add_join_token(secret.digest(), &JoinTokenRow { role, name, expires, api_key: caller.0.id.clone() }).await?;
    tx.note(caller.name(), Happening::new(EventKind::JoinTokenCreated).about(role)).await?;
    tx.commit().await?;
    let token = JoinToken { secret, ca_der: control.authority.der.clone() }.encode();
    Ok((StatusCode::CREATED, Json(IssuedJoinToken { token, expires })))
}

/// List proxies and workers, with what each last reported
#[utoipa::path(get, path = "/v1/receivers", params(Paging), responses((status = OK, body = Page<Receiver>)))]
async fn list_receivers(
    State(control): Shared,
    caller: Caller,
    paging: Query<Paging>,
) -> Outcome<Json<Page<Receiver>>> {
    caller.must_be(&[Operator, Orchestrator])?;
    let rows = control.store.read().await?.receivers(paging.after(), paging.limit()?).await?;
    Ok(paging.page(rows.into_iter().map(|row| row.view()).collect(), |receiver: &Receiver| receiver.name.to_string()))
}

/// Revoke a proxy or a worker
///
/// An orchestrator may revoke workers. A worker's sandboxes are left paused.
#[utoipa::path(delete, path = "/v1/receivers/{name}", params(("name" = Name, Path)), responses((status = NO_CONTENT)))]
async fn revoke_receiver(State(control): Shared, caller: Caller, Path(name): Path<Name>) -> Outcome<StatusCode> {
    caller.must_be(&[Operator, Orchestrator])?;
    let receiver = control.store.read().await?.receiver(&name).await?;
    if receiver.is_some_and(|row| row.peer.role == ReceiverRole::Proxy) {
        caller.must_be(&[Operator])?;
    }
    control.revoke_receiver(caller.name(), &name).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Show the domain that sandboxes are reached at
#[utoipa::path(get, path = "/v1/ingress", responses((status = OK, body = Ingress)))]
async fn show_ingress(State(control): Shared, _: Caller) -> Outcome<Json<Ingress>> {
    let domain = control.store.read().await?.ingress().await?;
    Ok(Json(Ingress { domain: domain.ok_or_else(|| conflict("no proxy has joined yet"))? }))
}

/// Show the operator's policy
#[utoipa::path(get, path = "/v1/policy", responses((status = OK, body = OperatorPolicy)))]
async fn show_policy(State(control): Shared, _: Caller) -> Outcome<Json<OperatorPolicy>> {
    Ok(Json(control.store.read().await?.rules().await?.policy))
}

/// Replace the operator's policy
///
/// Streams on a port or protocol that it forbids end. Tokens keep the life that they were given.
#[utoipa::path(put, path = "/v1/policy", request_body = OperatorPolicy, responses((status = OK, body = OperatorPolicy)))]
async fn set_policy(
    State(control): Shared,
    caller: Caller,
    Body(fields): Body<serde_json::Map<String, serde_json::Value>>,
) -> Outcome<Json<OperatorPolicy>> {
    caller.must_be(&[Operator])?;
    // Receivers must pass over fields that they do not know, so the type does. A misspelt one here must not be.
    let known = serde_json::json!(OperatorPolicy::default());
    if let Some(unknown) = fields.keys().find(|field| known.get(field).is_none()) {
        return Err(bad_request(format!("{unknown:?} is not part of the policy")));
    }
    let mut policy: OperatorPolicy = serde_json::from_value(fields.into()).map_err(|e| bad_request(e.to_string()))?;
    policy.forbidden_ports.sort_unstable();
    policy.forbidden_ports.dedup();
    policy.forbidden_protocols.sort_unstable();
    policy.forbidden_protocols.dedup();
    let mut tx = control.store.write().await?;
    tx.change_rules(|rules| rules.policy = policy.clone()).await?;
    tx.note(caller.name(), Happening::new(EventKind::PolicyChanged)).await?;
    tx.commit().await?;
    Ok(Json(policy))
}
