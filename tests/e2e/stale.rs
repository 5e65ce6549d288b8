//! A proxy or a worker that has not heard the news.

use hatchway_api::execution::Rest;
use hatchway_api::peer::ReceiverRole;
use hatchway_api::sandbox::Action;
use hatchway_policy::{Mismatch, Protocol};
use hatchway_testkit::process::{Signal, is_alive, signal};
use hatchway_testkit::until;
use hatchway_testkit::web::{close_code, echo};
use hatchway_tunnel::open::Verdict;

use crate::bypass::{self, Worker};
use crate::switch::Switched;
use crate::up;
use hatchway_testkit::manual::{Launch, Manual};

#[tokio::test]
async fn with_its_feed_cut_a_proxy_is_refused_by_the_predecessors_worker_and_repairs_once() {
    let up = up().await;
    let manual = Manual::create(&up, "stale").await;
    let (app, predecessor) = (&manual.app, manual.launch(&up, "worker-1").await);
    let proxy = Switched::start(&up, ReceiverRole::Proxy, "deaf").await;
    let visitor = app.visitor.through(proxy.listening.0["https"]);
    assert_eq!(visitor.post("/dialler").await.generation(), 1);
    let mut socket = visitor.websocket().await;
    proxy.cut_feed();

    let successor = Launch::boot(&up, "stale", &[]).await;
    assert!(manual.register(&up, &successor, "worker-2").await.predecessor_confirmed);
    assert_eq!(close_code(&mut socket).await, Some(1012));
    for _ in 0..20 {
        assert_eq!(visitor.post("/dialler").await.generation(), 2);
    }
    assert!(is_alive(predecessor.guest.pid()));
    assert_eq!((manual.requests_through(&predecessor).await, manual.requests_through(&successor).await), (1, 20));
    assert_eq!(up.metric("worker-1", "hatchway_admissions_total", &["refresh_route", "retired"]).await, 1.0);
    assert_eq!(proxy.metric("hatchway_route_repairs_total", &["repaired"]).await, 1.0);
    assert_eq!(proxy.metric("hatchway_route_repairs_total", &["failed"]).await, 0.0);
}

#[tokio::test]
async fn with_its_feed_cut_a_proxy_still_follows_moves_and_wakes_what_was_paused() {
    let up = up().await;
    let app = up.app("roams").await;
    let proxy = Switched::start(&up, ReceiverRole::Proxy, "deaf").await;
    let visitor = app.visitor.through(proxy.listening.0["https"]);
    let mut socket = visitor.websocket().await;
    proxy.cut_feed();
    app.act(Action::Move).await;
    echo(&mut socket, "after a move").await.unwrap();
    app.act(Action::Pause).await;
    assert_eq!(visitor.post("/").await.generation(), 3);
    echo(&mut socket, "after a wake").await.unwrap();
}

#[tokio::test]
async fn a_proxy_ends_its_tunnels_to_a_worker_that_has_not_heard_of_the_retirement() {
    let up = up().await;
    let worker = Switched::start(&up, ReceiverRole::Netgtw, "deaf").await;
    let manual = Manual::create(&up, "orphan").await;
    let (app, predecessor) = (&manual.app, manual.launch(&up, "deaf").await);
    let mut socket = app.visitor.websocket().await;
    assert_eq!(app.visitor.get("/dialler").await.generation(), 1);
    worker.cut_off();

    let successor = Launch::boot(&up, "orphan", &[]).await;
    assert!(!manual.register(&up, &successor, "worker-1").await.predecessor_confirmed);
    assert_eq!(close_code(&mut socket).await, Some(1012));
    assert_eq!(app.visitor.post("/dialler").await.generation(), 2);
    assert_eq!(manual.requests_through(&predecessor).await, 1);

    worker.heal();
    until("it has heard", async || up.orchestrator.retire(&app.id, 1, Rest::Stopped).await.unwrap().confirmed).await;
    assert!(is_alive(worker.process.pid()));
    assert_eq!(app.visitor.get("/").await.generation(), 2, "retiring one generation affects no other");
}

#[tokio::test]
async fn a_worker_that_has_not_heard_cannot_take_the_guest_back_from_its_successor() {
    let up = up().await;
    let manual = Manual::create(&up, "contested").await;
    let (app, launch) = (&manual.app, manual.launch(&up, "worker-1").await);
    let (old, proxy) = (app.pinned(Protocol::Http).await, bypass::join(&up, ReceiverRole::Proxy, "bypass").await);
    let worker = Worker::find(&up, "worker-1").await;
    signal(up.part("worker-1").pid, Signal::SIGSTOP);
    manual.register(&up, &launch, "worker-2").await;
    let mut socket = app.visitor.websocket().await;

    // Killed before it could hear, it comes back with its old record and with control down.
    signal(up.part("control").pid, Signal::SIGSTOP);
    up.end_part("worker-1", Signal::SIGKILL).await;
    let direct = worker.as_proxy(&proxy).await;
    let verdict = async || direct.open(&app.id, &old.credential, app.purpose(Protocol::Http)).await;
    assert_eq!(verdict().await, Verdict::Unreachable);
    echo(&mut socket, "undisturbed").await.unwrap();
    signal(up.part("control").pid, Signal::SIGCONT);
    until("it has heard", async || verdict().await == Verdict::Rejected(Mismatch::Retired.into())).await;
}

#[tokio::test]
async fn warm_traffic_goes_on_while_control_is_down_and_a_new_token_gets_a_clear_error() {
    let up = up().await;
    let (warm, cold) = (up.app("warm").await, up.app("cold").await);
    let mut socket = warm.visitor.websocket().await;
    warm.visitor.get("/").await.generation();
    signal(up.part("control").pid, Signal::SIGSTOP);
    let refused = cold.visitor.get("/").await;
    assert_eq!((refused.outcome(), refused.header("retry-after")), ((503, "unavailable"), "1"));
    warm.visitor.get("/").await.generation();
    echo(&mut socket, "still here").await.unwrap();
    up.end_part("control", Signal::SIGKILL).await;
    until("it recovers", async || cold.visitor.get("/").await.status == 200).await;
}

#[tokio::test]
async fn concurrent_misses_share_one_call_and_a_grant_in_use_is_renewed_at_half_its_life() {
    let up = up().await;
    let app = up.app("renewed").await;
    let proxy = Switched::start(&up, ReceiverRole::Proxy, "deaf").await;
    let visitor = app.visitor.through(proxy.listening.0["https"]);
    signal(up.part("control").pid, Signal::SIGSTOP);
    let opening = futures_util::future::join_all((0..20).map(|_| visitor.websocket()));
    let (mut sockets, ()) = tokio::join!(opening, async {
        until("all have connected", async || proxy.metric("hatchway_connections_open", &[]).await == 20.0).await;
        until("one has asked", async || proxy.metric("hatchway_grants_cached", &[]).await > 0.0).await;
        signal(up.part("control").pid, Signal::SIGCONT);
    });
    assert_eq!(proxy.metric("hatchway_grants_cached", &[]).await, 1.0);

    // With no feed, only renewal can bring the revocation. Traffic must not put it off.
    proxy.cut_feed();
    let revoked = std::time::Instant::now();
    up.operator.revoke_token(&app.token.about.id).await.unwrap();
    while echo(&mut sockets[0], "busy").await.is_ok() && visitor.try_websocket("/").await.is_ok() {
        assert!(revoked.elapsed().as_secs() < 100, "the grant was not renewed");
        tokio::time::sleep(std::time::Duration::from_millis(200)).await;
    }
    assert!(revoked.elapsed().as_secs() > 20, "the feed was not cut, so this test has shown nothing");
    assert_eq!(close_code(&mut sockets[1]).await, Some(1008));
}
