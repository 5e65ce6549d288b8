//! What proxies and workers call. A worker can get no capability, and a proxy can acknowledge no record.

use std::sync::Arc;

use axum::extract::State;
use axum::routing::post;
use axum::{Json, Router};
use hatchway_api::event::EventKind;
use hatchway_api::internal::*;
use hatchway_api::peer::ReceiverRole::{Netgtw, Proxy};
use hatchway_policy::route::Route;

use super::Shared;
use super::extract::Body;
use crate::Control;
use crate::auth::{self, Member};
use crate::failure::Outcome;

pub fn routes() -> Router<Arc<Control>> {
    Router::new()
        .route(path::JOIN, post(join))
        .route(path::RENEW, post(renew))
        .route(path::WELCOME, post(async |_: Member| ()))
        .route(path::FEED, post(feed))
        .route(path::GRANT, post(grant))
        .route(path::SIGNER, post(signer))
        .route(path::ROUTE, post(route))
        .route(path::ACTIVITY, post(activity))
        .route(path::ACKNOWLEDGE, post(acknowledge))
        .route(path::INCIDENT, post(incident))
}

async fn join(State(control): Shared, Body(request): Body<JoinRequest>) -> Outcome<Json<Certified>> {
    control.join(request).await.map(Json)
}

async fn renew(State(control): Shared, member: Member, Body(renew): Body<RenewRequest>) -> Outcome<Json<Certified>> {
    control.renew(&member.0.peer, &renew.request).await.map(Json)
}

async fn feed(State(control): Shared, member: Member, Body(request): Body<FeedRequest>) -> Outcome<Json<Feed>> {
    control.feed(member, request).await.map(Json)
}

async fn grant(
    State(control): Shared,
    auth::Certified(peer): auth::Certified,
    Body(request): Body<GrantRequest>,
) -> Outcome<Json<GrantAnswer>> {
    let _turn = if request.first { control.token_lookups.acquire().await.ok() } else { None };
    let mut db = control.store.read().await?;
    Member::load(&mut db, &peer).await?.must_be(Proxy)?;
    Ok(Json(control.grant(db, &request).await?))
}

async fn signer(
    State(control): Shared,
    member: Member,
    Body(url): Body<SignedUrl>,
) -> Outcome<Json<Option<UrlSigner>>> {
    member.must_be(Proxy)?;
    let _turn = control.token_lookups.acquire().await;
    Ok(Json(control.signer(url).await?))
}

async fn route(
    State(control): Shared,
    member: Member,
    Body(request): Body<RouteRequest>,
) -> Outcome<Json<Option<Route>>> {
    member.must_be(Proxy)?;
    control.route(request).await.map(Json)
}

async fn activity(State(control): Shared, member: Member, Body(report): Body<ActivityReport>) -> Outcome<()> {
    let proxy = member.must_be(Proxy)?;
    let mut tx = control.store.write().await?;
    for (uid, activity) in report.sandboxes {
        tx.put_activity(&uid, &proxy.name, activity).await?;
    }
    Ok(tx.commit().await?)
}

async fn acknowledge(State(control): Shared, member: Member, Body(ack): Body<Acknowledgement>) -> Outcome<()> {
    control.acknowledge(member.must_be(Netgtw)?, ack).await
}

async fn incident(State(control): Shared, member: Member, Body(incident): Body<Incident>) -> Outcome<()> {
    let Incident { sandbox, generation, kind } = incident;
    let worker = &member.must_be(Netgtw)?.name;
    let mut tx = control.store.write().await?;
    if let Some(row) = tx.sandbox(&sandbox).await?
        && row.current.as_ref().is_some_and(|now| now.generation() == generation && now.execution().worker == *worker)
        && matches!(kind, EventKind::LinkLost | EventKind::VmmExited)
    {
        tx.note(worker.as_str(), row.happening(kind).generation(generation).about(worker)).await?;
    }
    Ok(tx.commit().await?)
}
