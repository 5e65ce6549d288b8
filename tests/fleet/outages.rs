//! What a fleet's clients see while its parts fail, are cut off and are replaced.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use futures_util::future::join_all;
use hatchway_api::Code;
use hatchway_api::event::EventKind;
use hatchway_api::execution::Rest;
use hatchway_api::token::NewToken;
use hatchway_api::webhook::NewWebhook;
use hatchway_policy::Protocol;
use hatchway_testkit::load::Load;
use hatchway_testkit::manual::{Launch, Manual};
use hatchway_testkit::process::{self, Signal};
use hatchway_testkit::web::{BOTH, close_code, echo};
use hatchway_testkit::{found, until};
use tokio::time::{Instant, sleep, sleep_until};

use crate::hosts::{CONTROLS, Fleet, PROXIES, WORKERS};

/// A sandbox on `worker`, with requests on their way to it through both proxies.
async fn busy(fleet: &Fleet, load: &Load, id: &str, worker: &str) -> (Manual, Launch) {
    let manual = Manual::create(&fleet.up, id).await;
    let launch = manual.launch(&fleet.up, worker).await;
    for version in BOTH {
        load.visits(&manual.app.visitor, version, id);
        for _ in PROXIES {
            manual.app.visitor.get("/").await.generation();
        }
    }
    load.progress().await;
    (manual, launch)
}

async fn finish(load: &Load, sandboxes: &[&Manual]) {
    load.progress().await;
    assert_eq!(load.finish().await, [""; 0]);
    let tallies = join_all(sandboxes.iter().map(|manual| manual.app.tally())).await;
    assert_eq!(tallies.iter().map(|tally| tally.posts).sum::<u64>(), load.counts.posts.load(Relaxed));
    assert!(tallies.iter().all(|tally| tally.strays == 0 && tally.repeated == 0));
}

#[tokio::test]
async fn warm_traffic_has_no_error_while_a_control_dies_postgresql_restarts_and_a_worker_is_cut_off_in_a_move() {
    let (fleet, load) = (Fleet::start().await, Load::default());
    let (beside, _beside) = busy(&fleet, &load, "beside", WORKERS[0]).await;
    let (apart, _apart) = busy(&fleet, &load, "apart", WORKERS[2]).await;
    load.websocket(&beside.app.visitor, 1000, Duration::from_millis(20)).await;
    let (up, moved) = (&fleet.up, Manual::create(&fleet.up, "moved").await);
    let old = moved.launch(up, WORKERS[0]).await;
    // The restore lifted it.
    let first = moved.app.show().await.generation;
    assert!(
        moved.app.visitor.get("/inspect").await.text().contains(r#"["x-forwarded-for","10.7.0.9"]"#),
        "HAProxy's client"
    );
    let doomed = up.operator.create_token(&apart.app.id, &NewToken::default()).await.unwrap();
    let mut sockets =
        [apart.app.visitor.holding(doomed.token.expose()).websocket().await, moved.app.visitor.websocket().await];

    fleet.end(CONTROLS[0], Signal::SIGKILL).await;
    load.progress().await;
    fleet.postgres.tell("restart");
    until("the token is revoked", async || up.operator.revoke_token(&doomed.about.id).await.is_ok()).await;
    let closed = tokio::time::timeout(Duration::from_secs(15), close_code(&mut sockets[0])).await;
    assert_eq!(closed, Ok(Some(1008)), "the feed goes on from the other replica");

    let (pinned, new) = (moved.app.pinned(Protocol::Http).await, Launch::boot(up, "moved", &[]).await);
    fleet.cut(WORKERS[0], "add");
    assert!(!up.orchestrator.drain(&moved.app.id, first, None).await.unwrap().confirmed);
    assert!(!moved.register(up, &new, WORKERS[1]).await.predecessor_confirmed);
    assert_eq!(close_code(&mut sockets[1]).await, Some(1012));
    for _ in 0..20 {
        assert_eq!(moved.app.visitor.post("/dialler").await.generation(), first + 1);
        assert_eq!(pinned.post("/dialler").await.outcome(), (409, "stale_execution"));
    }
    fleet.cut(WORKERS[0], "delete");
    until("it has heard", async || {
        up.orchestrator.retire(&moved.app.id, first, Rest::Stopped).await.unwrap().confirmed
    })
    .await;
    assert_eq!([moved.requests_through(&old).await, moved.requests_through(&new).await], [0, 20]);
    finish(&load, &[&beside, &apart]).await;
}

#[tokio::test]
async fn warm_traffic_outlasts_all_of_control_by_fifty_seconds_then_fails_closed_and_recovers() {
    let (mut fleet, load) = (Fleet::start().await, Load::default());
    let (manual, _launch) = busy(&fleet, &load, "warm", WORKERS[0]).await;
    let (visitor, mut socket) = (&manual.app.visitor, manual.app.visitor.websocket().await);
    for control in CONTROLS {
        fleet.end(control, Signal::SIGKILL).await;
    }
    let down = Instant::now();
    sleep(Duration::from_secs(50)).await;
    finish(&load, &[&manual]).await;

    sleep_until(down + Duration::from_secs(121)).await;
    let before = manual.app.tally().await.requests;
    for _ in PROXIES {
        let refused = visitor.post("/").await;
        assert!(
            refused.outcome() == (503, "unavailable") && refused.text().contains("control cannot be reached"),
            "{refused:?}"
        );
    }
    assert_eq!(manual.app.tally().await.requests, before);
    fleet.launch(CONTROLS[1], &[]).await;
    until("both have recovered", async || {
        visitor.post("/").await.status == 200 && visitor.post("/").await.status == 200
    })
    .await;
    echo(&mut socket, "a stream outlives its capability").await.unwrap();
}

#[tokio::test]
async fn restarting_each_part_in_turn_fails_no_request_and_a_handover_drops_no_websocket() {
    let (mut fleet, load) = (Fleet::start().await, Load::default());
    let (manual, _launch) = busy(&fleet, &load, "steady", WORKERS[0]).await;
    let visitor = &manual.app.visitor;
    for part in [CONTROLS, PROXIES].concat() {
        fleet.end(part, Signal::SIGTERM).await;
        let fresh = fleet.up.operator.create_token(&manual.app.id, &NewToken::default()).await.unwrap().token;
        visitor.holding(fresh.expose()).post("/").await.generation();
        fleet.launch(part, &[]).await;
        // HAProxy's next check.
        sleep(Duration::from_millis(500)).await;
        load.progress().await;
    }

    let streams = Load::default();
    let doomed = fleet.up.operator.create_token(&manual.app.id, &NewToken::default()).await.unwrap();
    let mut revoked = visitor.holding(doomed.token.expose()).websocket().await;
    for _ in 0..8 {
        streams.websocket(visitor, 20_000, Duration::from_millis(20)).await;
    }
    let failed = fleet.command(PROXIES[0]).args(["--take-over", "--http=192.0.2.1:80"]).output().unwrap();
    assert!(!failed.status.success(), "a successor that cannot start leaves the old one serving");
    let mut predecessors = Vec::new();
    for proxy in PROXIES {
        predecessors.extend(fleet.launch(proxy, &["--take-over"]).await);
        load.progress().await;
    }
    for worker in WORKERS {
        fleet.end(worker, Signal::SIGTERM).await;
        fleet.launch(worker, &[]).await;
        load.progress().await;
    }
    echo(&mut revoked, "on the old proxy").await.unwrap();
    fleet.up.operator.revoke_token(&doomed.about.id).await.unwrap();
    assert_eq!(close_code(&mut revoked).await, Some(1008), "it still follows the feed");
    assert!(predecessors.iter().all(|old| process::is_alive(old.pid())));
    assert_eq!(streams.finish().await, [""; 0]);
    until("they have finished", async || !predecessors.iter().any(|old| process::is_alive(old.pid()))).await;
    finish(&load, &[&manual]).await;
}

#[tokio::test]
async fn racing_registrations_rotations_and_wakes_on_two_replicas_each_have_one_winner() {
    let fleet = Fleet::start().await;
    let (up, manual) = (&fleet.up, Manual::create(&fleet.up, "raced").await);
    let (id, [first, second]) = (&manual.app.id, fleet.replicas(&fleet.orchestrator_key));
    let launches = [Launch::boot(up, "raced", &[]).await, Launch::boot(up, "raced", &[]).await];
    let mut generation = manual.app.show().await.generation;
    for _ in 0..20 {
        let [one, other] = [0, 1].map(|side| launches[side].registration(up, generation, WORKERS[side]));
        let outcomes = <[_; 2]>::from(tokio::join!(first.register(id, &one), second.register(id, &other)));
        let mut outcomes =
            outcomes.map(|outcome| outcome.map(|won| won.execution.generation).map_err(|lost| lost.code()));
        outcomes.sort();
        let [Ok(won), Err(Some(Code::Conflict))] = outcomes else { panic!("{outcomes:?}") };
        assert!(won > generation);
        generation = won;
    }

    // A silent worker keeps the rotation open, for all the calls to meet.
    let (operators, position) =
        (fleet.replicas(&fleet.operator_key), up.operator.events(0, false).await.unwrap().position);
    let rotated = async || {
        up.operator
            .events(position, false)
            .await
            .unwrap()
            .items
            .iter()
            .filter(|it| it.kind == EventKind::KeyRotated)
            .count()
    };
    fleet.signal(WORKERS[2], Signal::SIGSTOP);
    up.operator.replace_keys().await.unwrap();
    let begun = join_all((0..10).map(|call| operators[call % 2].rotate_keys())).await;
    let kid = begun[0].as_ref().unwrap().rotation.clone().unwrap().kid;
    fleet.signal(WORKERS[2], Signal::SIGCONT);
    for operator in &operators {
        until("it signs with the one new key", async || operator.bundle().await.unwrap().keys[0].kid == kid).await;
    }
    assert_eq!((up.operator.keys().await.unwrap().rotation.is_none(), rotated().await), (true, 1));

    let (wakes, listener) = (Arc::new(AtomicU32::new(0)), tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap());
    first
        .set_webhook(&NewWebhook { url: format!("http://{}/", listener.local_addr().unwrap()), ca: None })
        .await
        .unwrap();
    let counted = wakes.clone();
    let unending = async move || {
        counted.fetch_add(1, Relaxed);
        std::future::pending::<()>().await
    };
    tokio::spawn(axum::serve(listener, axum::Router::new().fallback(unending)).into_future());
    first.retire(id, generation, Rest::Paused).await.unwrap();
    // So that the proxies ask different replicas.
    let mut fleet = fleet;
    fleet.end(PROXIES[1], Signal::SIGINT).await;
    fleet.prefer_second_control(PROXIES[1]);
    fleet.launch(PROXIES[1], &[]).await;
    sleep(Duration::from_millis(500)).await;
    let waking = async {
        for host in [11, 12] {
            let url = format!("http://10.7.0.{host}:9090/metrics");
            until("it holds some", async || {
                hatchway_testkit::web::metric(&url, "hatchway_requests_held", &[]).await > 0.0
            })
            .await;
        }
        found("the wake", async || (wakes.load(Relaxed) > 0).then_some(())).await;
        // Past the claim's own life, which must be renewed.
        sleep(Duration::from_secs(7)).await;
        manual.register(&fleet.up, &launches[0], WORKERS[0]).await;
    };
    let (replies, ()) = tokio::join!(join_all((0..40).map(|_| manual.app.visitor.post("/"))), waking);
    assert!(replies.iter().all(|reply| reply.generation() == generation + 1) && wakes.load(Relaxed) == 1, "{wakes:?}");
}
