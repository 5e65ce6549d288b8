//! What only an orchestrator may do.

use axum::Json;
use axum::extract::State;
use hatchway_api::event::EventKind;
use hatchway_api::execution::*;
use hatchway_api::operator::Role::{Operator, Orchestrator};
use hatchway_api::webhook::{NewWebhook, Webhook};
use hatchway_client::webhook::generate_secret;
use hatchway_policy::{Execution, SandboxId};
use http::StatusCode;
use utoipa_axum::routes;

use super::extract::{Body, Path};
use super::{Routes, Shared};
use crate::auth::Caller;
use crate::failure::{Outcome, bad_request};
use crate::orchestrator::{self, StoredWebhook};
use crate::store::Happening;

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(register_execution))
        .routes(routes!(update_execution))
        .routes(routes!(drain_execution))
        .routes(routes!(retire_execution))
        .routes(routes!(set_webhook, remove_webhook))
}

/// Register an execution
///
/// Returns when its worker has verified it and traffic goes to it. Repeating the call returns the same execution.
#[utoipa::path(
    post, path = "/v1/sandboxes/{id}/executions", params(("id" = SandboxId, Path)), request_body = Registration,
    responses((status = OK, body = Registered)),
)]
async fn register_execution(
    State(control): Shared,
    caller: Caller,
    Path(id): Path<SandboxId>,
    Body(registration): Body<Registration>,
) -> Outcome<Json<Registered>> {
    caller.must_be(&[Orchestrator])?;
    control.register(&caller, &id, registration).await.map(Json)
}

/// Change an execution's owner or attempt
#[utoipa::path(
    patch, path = "/v1/sandboxes/{id}/executions/{generation}",
    params(("id" = SandboxId, Path), ("generation" = u64, Path)), request_body = ExecutionUpdate,
    responses((status = OK, body = Execution)),
)]
async fn update_execution(
    State(control): Shared,
    caller: Caller,
    Path((id, generation)): Path<(SandboxId, u64)>,
    Body(update): Body<ExecutionUpdate>,
) -> Outcome<Json<Execution>> {
    caller.must_be(&[Orchestrator])?;
    control.update_execution(&caller, &id, generation, update).await.map(Json)
}

/// Drain an execution
///
/// Returns when its streams are parked and it can be snapshotted. Repeating the call lengthens the hold.
#[utoipa::path(
    post, path = "/v1/sandboxes/{id}/executions/{generation}/drain",
    params(("id" = SandboxId, Path), ("generation" = u64, Path)), request_body = DrainRequest,
    responses((status = OK, body = Drained)),
)]
async fn drain_execution(
    State(control): Shared,
    caller: Caller,
    Path((id, generation)): Path<(SandboxId, u64)>,
    Body(request): Body<DrainRequest>,
) -> Outcome<Json<Drained>> {
    caller.must_be(&[Orchestrator])?;
    control.drain(&caller, &id, generation, request.hold).await.map(Json)
}

/// Retire an execution
#[utoipa::path(
    post, path = "/v1/sandboxes/{id}/executions/{generation}/retire",
    params(("id" = SandboxId, Path), ("generation" = u64, Path)), request_body = RetireRequest,
    responses((status = OK, body = Retired)),
)]
async fn retire_execution(
    State(control): Shared,
    caller: Caller,
    Path((id, generation)): Path<(SandboxId, u64)>,
    Body(request): Body<RetireRequest>,
) -> Outcome<Json<Retired>> {
    caller.must_be(&[Orchestrator])?;
    control.retire(&caller, &id, generation, request.state).await.map(Json)
}

/// Set the orchestrator's webhook
///
/// Control posts a `WebhookCall` to it. Each setting makes a new secret.
#[utoipa::path(put, path = "/v1/webhook", request_body = NewWebhook, responses((status = OK, body = Webhook)))]
async fn set_webhook(State(control): Shared, caller: Caller, Body(new): Body<NewWebhook>) -> Outcome<Json<Webhook>> {
    caller.must_be(&[Orchestrator, Operator])?;
    let webhook = StoredWebhook { url: new.url.trim().into(), ca: new.ca, secret: generate_secret() };
    webhook.transport().map_err(|error| bad_request(error.to_string()))?;
    let mut tx = control.store.write().await?;
    tx.seal(orchestrator::SEALED, &webhook).await?;
    tx.note(caller.name(), Happening::new(EventKind::WebhookChanged).about("set")).await?;
    tx.commit().await?;
    Ok(Json(Webhook { url: webhook.url, secret: webhook.secret }))
}

/// Remove the orchestrator's webhook
#[utoipa::path(delete, path = "/v1/webhook", responses((status = NO_CONTENT)))]
async fn remove_webhook(State(control): Shared, caller: Caller) -> Outcome<StatusCode> {
    caller.must_be(&[Orchestrator, Operator])?;
    let mut tx = control.store.write().await?;
    tx.remove_sealed(orchestrator::SEALED).await?;
    tx.note(caller.name(), Happening::new(EventKind::WebhookChanged).about("removed")).await?;
    tx.commit().await?;
    Ok(StatusCode::NO_CONTENT)
}
