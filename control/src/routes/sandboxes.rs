//! Sandboxes and their events.

use std::time::Duration;

use axum::Json;
use axum::extract::State;
use hatchway_api::event::{EventKind, EventQuery, Events};
use hatchway_api::operator::Role;
use hatchway_api::sandbox::{ActionRequest, NewSandbox, Sandbox, SandboxUpdate};
use hatchway_api::secret::{fresh_uid, random_hex};
use hatchway_api::webhook::Ask;
use hatchway_api::{Code, Page, Paging, now};
use hatchway_policy::exposure::Exposure;
use hatchway_policy::profile::is_service_port;
use hatchway_policy::{SandboxId, Time, route};
use http::StatusCode;
use utoipa_axum::routes;

use super::extract::{Body, Path, Query};
use super::{Routes, Shared};
use crate::Control;
use crate::auth::Caller;
use crate::executions::CONFIRM_WAIT;
use crate::failure::{Outcome, bad_request, conflict, fail};
use crate::lifecycle::{Expiry, SandboxRow};
use crate::store::{Db, EVENTS};

const MOST_PORTS: usize = 1024;
const MOST_ORIGINS: usize = 64;
const LARGEST_ENVIRONMENT: usize = 32 * 1024;
const LARGEST_SPEC: usize = 64 * 1024;
const EVENT_WAIT: Duration = Duration::from_secs(25);

pub fn routes() -> Routes {
    Routes::new()
        .routes(routes!(create_sandbox, list_sandboxes))
        .routes(routes!(show_sandbox, update_sandbox, delete_sandbox))
        .routes(routes!(act_on_sandbox))
        .routes(routes!(list_events))
}

/// Create a sandbox
///
/// Unless the caller is the orchestrator, this returns when the orchestrator has started it.
#[utoipa::path(post, path = "/v1/sandboxes", request_body = NewSandbox, responses((status = CREATED, body = Sandbox)))]
async fn create_sandbox(
    State(control): Shared,
    caller: Caller,
    Body(new): Body<NewSandbox>,
) -> Outcome<(StatusCode, Json<Sandbox>)> {
    let id = create(&control, &caller, new, None).await?;
    Ok((StatusCode::CREATED, view(&control, &caller, &id).await?))
}

pub async fn create(control: &Control, caller: &Caller, new: NewSandbox, expiry: Option<Expiry>) -> Outcome<SandboxId> {
    let tenant = new.tenant.or(caller.tenant().cloned()).unwrap_or_else(|| "default".parse().expect("a name"));
    if !caller.sees(&tenant) {
        return Err(fail(Code::Forbidden, format!("this key is not the tenant {tenant}'s")));
    }
    let id = new.id.unwrap_or_else(|| format!("s{}", random_hex(10)).parse().expect("an id"));
    let mut tx = control.store.write().await?;
    let before = tx.sandbox(&id).await?;
    // Browsers keep state by host name, so an id never passes to another tenant.
    if before.as_ref().is_some_and(|row| row.state != route::State::Deleted || row.identity.tenant != tenant) {
        return Err(conflict(format!("the id {id} is taken; choose another")));
    }
    let mut row = SandboxRow {
        identity: hatchway_policy::Sandbox { tenant, id: id.clone(), uid: fresh_uid("") },
        created: now(),
        state: route::State::Created,
        profile: new.ports,
        exposure: Exposure { public: new.public, all_public: new.all_public, origins: new.origins, host: new.host },
        environment: new.env,
        expiry,
        wake: new.wake,
        idle: new.idle.filter(|idle| !idle.is_zero()),
        spec: new.spec,
        position: 0,
        generation: 0,
        issued: before.map_or(0, |row| row.issued),
        current: None,
        pending: None,
        refused: None,
        hold_until: Time::default(),
        next_idle_check: Time::default(),
        waking: None,
    };
    check(&mut tx, &row, &Exposure::default()).await?;
    tx.note(caller.name(), row.happening(EventKind::SandboxCreated)).await?;
    row.reroute(&mut tx).await?;
    tx.commit().await?;

    if !caller.is(Role::Orchestrator)
        && let Err(failure) = control.ask(Ask::Create, &row, None).await
    {
        control.delete(caller.name(), &row).await?;
        return Err(failure);
    }
    Ok(id)
}

async fn check(db: &mut Db, row: &SandboxRow, before: &Exposure) -> Outcome<()> {
    if let Some(port) =
        row.profile.ports().chain(row.exposure.public.iter().copied()).find(|port| !is_service_port(*port))
    {
        return Err(bad_request(format!("ports: {port} is reserved")));
    }
    if row.profile.ports().count().max(row.exposure.public.len()) > MOST_PORTS {
        return Err(bad_request(format!("ports: {MOST_PORTS} is the most that can be listed")));
    }
    if serde_json::json!(row.spec).to_string().len() > LARGEST_SPEC {
        return Err(bad_request("spec: 64 KiB is the largest"));
    }
    if row.exposure.origins.len() > MOST_ORIGINS {
        return Err(bad_request(format!("origins: {MOST_ORIGINS} is the most that can be listed")));
    }
    if serde_json::json!(row.environment).to_string().len() > LARGEST_ENVIRONMENT {
        return Err(bad_request("env: 32 KiB is the largest"));
    }
    if row.environment.iter().any(|(name, value)| name.is_empty() || name.contains(['=', '\0']) || value.contains('\0'))
    {
        return Err(bad_request("env: a name may not be empty or hold =, and nothing may hold a NUL"));
    }
    let is_closed = |port: &&u16| row.profile.0.is_some() && row.profile.ports().all(|open| open != **port);
    if let Some(port) = row.exposure.public.iter().find(is_closed) {
        return Err(bad_request(format!("public: {port} is not among the sandbox's ports")));
    }
    let policy = db.rules().await?.policy;
    let is_wider = (row.exposure.all_public && !before.all_public)
        || row.exposure.public.iter().any(|port| !before.public.contains(port));
    if policy.forbid_public && is_wider {
        return Err(fail(Code::Forbidden, "the operator forbids public ports"));
    }
    if policy.shared_network {
        for other in db.sandboxes(None, "", u64::MAX).await?.iter().filter(|other| other.identity != row.identity) {
            if let Some(port) = other.profile.ports().find(|port| row.profile.ports().any(|own| own == *port)) {
                return Err(conflict(format!("sandboxes share one network here, and another lists port {port}")));
            }
        }
    }
    Ok(())
}

async fn view(control: &Control, caller: &Caller, id: &SandboxId) -> Outcome<Json<Sandbox>> {
    let mut db = control.store.read().await?;
    let row = caller.sandbox(&mut db, id).await?;
    Ok(Json(row.view(db.activity(&row.identity.uid).await?)))
}

/// List sandboxes
#[utoipa::path(get, path = "/v1/sandboxes", params(Paging), responses((status = OK, body = Page<Sandbox>)))]
async fn list_sandboxes(State(control): Shared, caller: Caller, paging: Query<Paging>) -> Outcome<Json<Page<Sandbox>>> {
    let mut db = control.store.read().await?;
    let mut sandboxes = Vec::new();
    for row in db.sandboxes(caller.tenant(), paging.after(), paging.limit()?).await? {
        sandboxes.push(row.view(db.activity(&row.identity.uid).await?));
    }
    Ok(paging.page(sandboxes, |sandbox| sandbox.id.to_string()))
}

/// Show a sandbox
#[utoipa::path(get, path = "/v1/sandboxes/{id}", params(("id" = SandboxId, Path)), responses((status = OK, body = Sandbox)))]
async fn show_sandbox(State(control): Shared, caller: Caller, Path(id): Path<SandboxId>) -> Outcome<Json<Sandbox>> {
    view(&control, &caller, &id).await
}

/// Change a sandbox's ports, who may reach them, its waking, idle time or spec
///
/// Closing a port ends its streams.
#[utoipa::path(
    patch, path = "/v1/sandboxes/{id}", params(("id" = SandboxId, Path)), request_body = SandboxUpdate,
    responses((status = OK, body = Sandbox)),
)]
async fn update_sandbox(
    State(control): Shared,
    caller: Caller,
    Path(id): Path<SandboxId>,
    Body(update): Body<SandboxUpdate>,
) -> Outcome<Json<Sandbox>> {
    let mut tx = control.store.write().await?;
    let mut row = caller.sandbox(&mut tx, &id).await?;
    row.profile = update.ports.unwrap_or(row.profile);
    let before = row.exposure.clone();
    // A port that is closed stops being public, so that it is private if it is opened again.
    row.exposure.public.retain(|port| row.profile.0.is_none() || row.profile.ports().any(|open| open == *port));
    row.exposure = Exposure {
        public: update.public.unwrap_or(row.exposure.public),
        all_public: update.all_public.unwrap_or(row.exposure.all_public),
        origins: update.origins.unwrap_or(row.exposure.origins),
        host: update.host.unwrap_or(row.exposure.host),
    };
    row.wake = update.wake.unwrap_or(row.wake);
    row.idle = update.idle.or(row.idle).filter(|idle| !idle.is_zero());
    row.spec = update.spec.unwrap_or(row.spec);
    row.next_idle_check = now();
    check(&mut tx, &row, &before).await?;
    let serial = row.publish_records(&mut tx).await?;
    tx.note(caller.name(), row.happening(EventKind::SandboxUpdated)).await?;
    row.reroute(&mut tx).await?;
    tx.commit().await?;
    // So that a port that was just opened is open at the gateway too.
    let applied = |row: SandboxRow| row.current.is_none_or(|launch| launch.acknowledged >= serial).then_some(());
    control.wait_on(&id, CONFIRM_WAIT, applied).await?;
    view(&control, &caller, &id).await
}

/// Delete a sandbox and its tokens
#[utoipa::path(delete, path = "/v1/sandboxes/{id}", params(("id" = SandboxId, Path)), responses((status = NO_CONTENT)))]
pub async fn delete_sandbox(State(control): Shared, caller: Caller, Path(id): Path<SandboxId>) -> Outcome<StatusCode> {
    let row = caller.sandbox(&mut control.store.read().await?, &id).await?;
    if !caller.is(Role::Orchestrator) {
        control.ask(Ask::Delete, &row, None).await?;
    }
    control.delete(caller.name(), &row).await?;
    control.confirmed(&id, row.generation).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Have the orchestrator pause, resume, move or restart a sandbox
///
/// Returns when it has.
#[utoipa::path(
    post, path = "/v1/sandboxes/{id}/actions", params(("id" = SandboxId, Path)), request_body = ActionRequest,
    responses((status = OK, body = Sandbox)),
)]
async fn act_on_sandbox(
    State(control): Shared,
    caller: Caller,
    Path(id): Path<SandboxId>,
    Body(request): Body<ActionRequest>,
) -> Outcome<Json<Sandbox>> {
    let row = caller.sandbox(&mut control.store.read().await?, &id).await?;
    if request.worker.is_some() {
        caller.must_be(&[Role::Operator, Role::Orchestrator])?;
    }
    control.demand(request.action.into(), &row, request.worker).await?;
    view(&control, &caller, &id).await
}

/// Follow what happens
///
/// Events are kept for 30 days. A tenant sees those of its own sandboxes.
#[utoipa::path(get, path = "/v1/events", params(EventQuery), responses((status = OK, body = Events)))]
async fn list_events(State(control): Shared, caller: Caller, Query(query): Query<EventQuery>) -> Outcome<Json<Events>> {
    let (after, tenant) = (query.after.unwrap_or_default(), caller.tenant());
    let look =
        |mut db: Db| async move { Ok(Some(db.events(tenant, after).await?).filter(|events| !events.is_empty())) };
    let limit = if query.wait == Some(true) { EVENT_WAIT } else { Duration::ZERO };
    let items = control.store.wait_for([EVENTS; 2], limit, look).await?.unwrap_or_default();
    Ok(Json(Events { position: items.last().map_or(after, |event| event.position), items }))
}
