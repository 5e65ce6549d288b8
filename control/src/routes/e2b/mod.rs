//! E2B's lifecycle calls, as a translation onto sandboxes and the orchestrator's webhook.

mod messages;

use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Request, State};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use hatchway_api::event::EventKind;
use hatchway_api::sandbox::NewSandbox;
use hatchway_api::webhook::Ask;
use hatchway_api::{Code, Digest, Problem, headers, now};
use hatchway_policy::exposure::AppHost;
use hatchway_policy::route::{State as Phase, Wake};
use hatchway_policy::{SandboxId, Time};
use http::header::AUTHORIZATION;
use http::{HeaderMap, HeaderValue, StatusCode};
use percent_encoding::percent_decode_str;
use serde_json::json;

use self::messages::{Create, Described, Order, Search, Timed};
use super::extract::{Body, Path, Query};
use super::{Shared, sandboxes};
use crate::Control;
use crate::auth::Caller;
use crate::derived::{self, Use};
use crate::failure::{Outcome, bad_request, conflict, fail, not_found};
use crate::lifecycle::{Expiry, SandboxRow};

const USUAL_TIMEOUT: u32 = 300;
/// For the call that a repeated one stands for.
const CREATE_WAIT: Duration = Duration::from_secs(300);
const PAGE: u64 = 1000;

pub fn routes() -> Router<Arc<Control>> {
    // Not a 404, which the SDKs would take for a sandbox that is gone.
    let unserved = async || {
        let problem =
            Problem::new(Code::BadRequest, "Hatchway does not serve this call of E2B's; that is an orchestrator's job");
        problem.with_status(StatusCode::NOT_IMPLEMENTED).e2b_response().map(axum::body::Body::from)
    };
    let versioned =
        Router::new().route("/sandboxes", post(create).get(list)).route("/sandboxes/{id}/connect", post(connect));
    Router::new()
        .merge(versioned.clone())
        .nest("/v2", versioned)
        .route("/sandboxes/{id}", get(show).delete(kill))
        .route("/sandboxes/{id}/timeout", post(set_timeout))
        .route("/sandboxes/{id}/pause", post(pause))
        .fallback(unserved)
        .layer(middleware::from_fn(translate))
}

/// The key comes in another header, and a refusal goes in another form.
async fn translate(mut request: Request, next: Next) -> Response {
    let key = request.headers().get(headers::E2B_API_KEY).map(|key| [b"Bearer ", key.as_bytes()].concat());
    request.headers_mut().extend(key.and_then(|key| HeaderValue::try_from(key).ok()).map(|key| (AUTHORIZATION, key)));
    let response = next.run(request).await;
    response.extensions().get().map(|problem: &Problem| problem.e2b_response().map(Into::into)).unwrap_or(response)
}

/// No sandbox has an id that is not one.
async fn find(control: &Control, caller: &Caller, id: &str) -> Outcome<SandboxRow> {
    let id = id.parse().map_err(|_| not_found("such sandbox"))?;
    caller.sandbox(&mut control.store.read().await?, &id).await
}

fn expiry(timeout: Option<u32>, pauses: bool) -> Expiry {
    let life = Duration::from_secs(timeout.unwrap_or(USUAL_TIMEOUT).into());
    Expiry { at: now() + life, life, pauses, next_try: Time::default() }
}

async fn create(
    State(control): Shared,
    caller: Caller,
    fields: HeaderMap,
    Body(new): Body<Create>,
) -> Outcome<Response> {
    new.rest.refuse().and_then(|()| new.network.rest.refuse())?;
    let host = match new.network.mask_request_host.as_deref() {
        None => AppHost::Kept,
        Some("localhost:${PORT}") => AppHost::Localhost,
        Some(_) => return Err(bad_request("maskRequestHost: Hatchway can only make it localhost:${PORT}")),
    };
    // A repeat of the call comes to the same id.
    let id = fields.get(headers::IDEMPOTENCY_KEY).map(|key| {
        let digest = Digest::of(&[caller.name().as_bytes(), key.as_bytes()].concat()).to_text();
        format!("s{:.24}", digest.replace(['-', '_'], "")).parse::<SandboxId>().expect("an id")
    });
    let policy = control.store.read().await?.rules().await?.policy;
    let sandbox = NewSandbox {
        id: id.clone(),
        all_public: new.network.allow_public_traffic.unwrap_or(policy.e2b_public && !policy.forbid_public),
        host,
        env: new.env_vars,
        wake: if new.auto_resume.enabled { Wake::Any } else { Wake::Never },
        spec: [("template".into(), json!(new.template)), ("metadata".into(), json!(new.metadata))]
            .into_iter()
            .collect(),
        ..NewSandbox::default()
    };
    let id = match (sandboxes::create(&control, &caller, sandbox, Some(expiry(new.timeout, new.auto_pause))).await, id)
    {
        (Err(failure), Some(id)) if failure.0.code == Code::Conflict => {
            control.wait_on(&id, CREATE_WAIT, |row| (row.state != Phase::Created).then_some(())).await?;
            id
        }
        (created, _) => created?,
    };
    Ok((StatusCode::CREATED, with_tokens(&control, &caller, &id).await?).into_response())
}

async fn with_tokens(control: &Control, caller: &Caller, id: &SandboxId) -> Outcome<Json<Described>> {
    let mut tx = control.store.write().await?;
    caller.still_stands(&mut tx).await?;
    let row = caller.sandbox(&mut tx, id).await?;
    let mut described = Described::new(&row);
    described.envd_access_token = Some(derived::token(&mut tx, caller, &row.identity, Use::Control).await?);
    described.traffic_access_token = Some(derived::token(&mut tx, caller, &row.identity, Use::Traffic).await?);
    tx.commit().await?;
    described.domain = control.store.read().await?.ingress().await?;
    Ok(Json(described))
}

/// Resumes it if need be. It never shortens a sandbox's life, nor gives an end to one that has none.
async fn connect(
    State(control): Shared,
    caller: Caller,
    Path(id): Path<String>,
    Body(timed): Body<Timed>,
) -> Outcome<Json<Described>> {
    timed.rest.refuse()?;
    let row = find(&control, &caller, &id).await?;
    let later = |old: Expiry| Some(expiry(timed.timeout, old.pauses)).filter(|new| new.at > old.at).unwrap_or(old);
    let row = change_expiry(&control, &caller, row, |old| old.map(later)).await?;
    if matches!(row.state, Phase::Paused | Phase::Stopped) {
        control.demand(Ask::Wake, &row, None).await?;
    }
    with_tokens(&control, &caller, &row.identity.id).await
}

async fn set_timeout(
    State(control): Shared,
    caller: Caller,
    Path(id): Path<String>,
    Body(timed): Body<Timed>,
) -> Outcome<StatusCode> {
    timed.rest.refuse()?;
    let (row, timeout) =
        (find(&control, &caller, &id).await?, timed.timeout.ok_or_else(|| bad_request("timeout: give one"))?);
    change_expiry(&control, &caller, row, |old| Some(expiry(Some(timeout), old.is_some_and(|old| old.pauses)))).await?;
    Ok(StatusCode::NO_CONTENT)
}

async fn change_expiry(
    control: &Control,
    caller: &Caller,
    seen: SandboxRow,
    change: impl FnOnce(Option<Expiry>) -> Option<Expiry>,
) -> Outcome<SandboxRow> {
    let mut tx = control.store.write().await?;
    let mut row = caller.sandbox(&mut tx, &seen.identity.id).await?;
    row.expiry = change(row.expiry);
    tx.put_sandbox(&row).await?;
    tx.note(caller.name(), row.happening(EventKind::SandboxUpdated).about("timeout")).await?;
    tx.commit().await?;
    Ok(row)
}

async fn pause(
    State(control): Shared,
    caller: Caller,
    Path(id): Path<String>,
    Body(timed): Body<Timed>,
) -> Outcome<StatusCode> {
    timed.rest.refuse()?;
    match find(&control, &caller, &id).await? {
        row if matches!(row.state, Phase::Paused | Phase::Stopped) => Err(conflict("it is paused already")),
        row => match control.demand(Ask::Pause, &row, None).await {
            // To the SDKs a conflict means that it is paused.
            Err(failure) if failure.0.code == Code::Conflict => Err(fail(Code::OrchestratorFailed, failure.0.detail)),
            paused => paused.map(|()| StatusCode::NO_CONTENT),
        },
    }
}

async fn kill(State(control): Shared, caller: Caller, Path(id): Path<String>) -> Outcome<StatusCode> {
    let id = find(&control, &caller, &id).await?.identity.id;
    sandboxes::delete_sandbox(State(control), caller, Path(id)).await
}

async fn show(State(control): Shared, caller: Caller, Path(id): Path<String>) -> Outcome<Json<Described>> {
    let mut described = Described::new(&find(&control, &caller, &id).await?);
    described.domain = control.store.read().await?.ingress().await?;
    Ok(Json(described))
}

/// Newest first. Sandboxes are stored by id, so it reads all of the caller's and keeps one page.
async fn list(State(control): Shared, caller: Caller, Query(search): Query<Search>) -> Outcome<Response> {
    let pairs: Vec<(String, String)> =
        serde_urlencoded::from_str(search.metadata.as_deref().unwrap_or_default()).unwrap_or_default();
    // The SDKs escape each name and value once more.
    let plain = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let after = search.started_after.map(|time| jiff::Timestamp::from_str(&time)).transpose();
    let after = after
        .map_err(|error| bad_request(format!("startedAfter: {error}")))?
        .map(|it| Time::from_millis(it.as_millisecond().max(0) as u64));
    let place = |it: &Described| match search.order {
        Some(Order::Asc) => format!("{:020}-{}", it.started_at.millis(), it.id),
        Some(Order::Desc) | None => format!("{:020}-{}", u64::MAX - it.started_at.millis(), it.id),
    };
    let is_wanted = |it: &Described| {
        pairs.iter().all(|(name, value)| it.metadata.get(&plain(name)).is_some_and(|own| *own == plain(value)))
            && search.state.as_ref().is_none_or(|states| states.split(',').any(|state| state == it.state))
            && search.template.as_ref().is_none_or(|template| *template == it.template)
            && after.is_none_or(|after| it.started_at >= after)
            && Some(place(it)) > search.next_token
    };
    let (limit, mut found, mut last) = (search.limit.unwrap_or(100).clamp(1, 100), Vec::new(), Some(String::new()));
    while let Some(after) = last {
        let rows = control.store.read().await?.sandboxes(caller.tenant(), &after, PAGE).await?;
        found.extend(rows.iter().map(Described::new).filter(is_wanted));
        found.sort_by_cached_key(place);
        found.truncate(limit + 1);
        last = rows.last().filter(|_| rows.len() as u64 == PAGE).map(|row| row.identity.id.to_string());
    }
    let next = (found.len() > limit).then(|| [("x-next-token", place(&found[limit - 1]))]);
    found.truncate(limit);
    Ok((next, Json(found)).into_response())
}
