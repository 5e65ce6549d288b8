//! Pausing, waking, and knowing when a sandbox is idle.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use hatchway_api::execution::Rest;
use hatchway_api::now;
use hatchway_api::sandbox::{Action, NewSandbox};
use hatchway_api::webhook::{Ask, NewWebhook, WebhookCall};
use hatchway_client::webhook;
use hatchway_policy::Protocol;
use hatchway_policy::route::{State, Wake};
use hatchway_testkit::web::{echo, full};
use hatchway_testkit::{Up, soon, until};
use http::{HeaderMap, StatusCode, Version};
use tokio::sync::{mpsc, oneshot};

use crate::{up, up_with};
use hatchway_testkit::manual::Manual;

/// Takes the place of `up`'s webhook. Each call comes with its id, and is answered when the test says.
async fn webhook(up: &Up) -> mpsc::UnboundedReceiver<(WebhookCall, String, oneshot::Sender<StatusCode>)> {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}/hook", listener.local_addr().unwrap());
    let secret = Arc::new(up.orchestrator.set_webhook(&NewWebhook { url, ca: None }).await.unwrap().secret);
    let (calls, called) = mpsc::unbounded_channel();
    let handler = async move |headers: HeaderMap, body: bytes::Bytes| {
        assert!(webhook::verify(&secret, &headers, &body, now()));
        let (answer, answered) = oneshot::channel();
        calls
            .send((serde_json::from_slice(&body).unwrap(), headers[webhook::ID].to_str().unwrap().into(), answer))
            .unwrap();
        answered.await.unwrap_or(StatusCode::OK)
    };
    tokio::spawn(axum::serve(listener, axum::Router::new().route("/hook", axum::routing::post(handler))).into_future());
    called
}

#[tokio::test]
async fn five_hundred_requests_cause_one_wake_and_an_unauthorised_one_causes_none() {
    let up = up().await;
    let other = up.app("other").await;
    let (_second, listening) = up.second_proxy().await;
    let manual = Manual::create(&up, "asleep").await;
    let (app, launch) = (&manual.app, manual.launch(&up, "worker-1").await);
    let pinned = app.pinned(Protocol::Http).await;
    let mut calls = webhook(&up).await;
    up.orchestrator.retire(&app.id, 1, Rest::Paused).await.unwrap();

    for (visitor, status) in [
        (app.visitor.holding(""), 401),
        (app.visitor.holding(&format!("hwt_{}", "A".repeat(43))), 401),
        (app.visitor.holding(&other.visitor.credential), 403),
        (app.visitor.to_port(app.second_port), 403),
        (pinned, 409),
    ] {
        assert_eq!(visitor.get("/").await.status, status);
    }
    assert!(calls.is_empty());

    let connections = join_all(
        [up.running.https, listening.0["https"]].map(async |it| app.visitor.through(it).connect(Version::HTTP_2).await),
    )
    .await;
    let requests = tokio::spawn(join_all((0..500).map(|number| {
        let mut connection = connections[number % 2].share();
        async move { connection.post(&format!("/once/asleep/{number}/1")).await.generation() }
    })));
    let (call, _, answer) = soon("a wake", calls.recv()).await.unwrap();
    assert_eq!((call.ask, call.sandbox.id, call.sandbox.generation), (Ask::Wake, app.id.clone(), 1));
    until("they are held", async || up.metric("proxy", "hatchway_requests_held", &[]).await == 250.0).await;
    // Longer than control's claim on a wake, and than the proxies take to ask again.
    assert!(tokio::time::timeout(Duration::from_secs(6), calls.recv()).await.is_err(), "a second wake came");
    manual.register(&up, &launch, "worker-1").await;
    answer.send(StatusCode::OK).unwrap();
    assert_eq!(requests.await.unwrap(), [2; 500]);
    assert_eq!((app.tally().await.posts, calls.len()), (500, 0));
}

#[tokio::test]
async fn a_wake_is_repeated_under_the_same_key_while_requests_wait_and_the_hold_has_limits() {
    let up = up_with(&[("HOLD", "8s"), ("MAX_HELD", "1")]).await;
    let manual = Manual::create(&up, "deep").await;
    let (app, _launch) = (&manual.app, manual.launch(&up, "worker-1").await);
    let mut calls = webhook(&up).await;
    up.orchestrator.retire(&app.id, 1, Rest::Paused).await.unwrap();
    let visitor = app.visitor.clone();
    let held = tokio::spawn(async move { visitor.post("/").await });

    let (_, first, answer) = soon("a wake", calls.recv()).await.unwrap();
    assert_eq!(app.visitor.get("/").await.outcome(), (429, "over_limit"));
    answer.send(StatusCode::INTERNAL_SERVER_ERROR).unwrap();
    assert_eq!(soon("another wake", calls.recv()).await.unwrap().1, first);
    assert_eq!(up.metric("control", "hatchway_webhook_failures_total", &["wake"]).await, 1.0);
    let reply = held.await.unwrap();
    assert_eq!((reply.outcome(), reply.header("retry-after")), ((503, "unavailable"), "1"));
    assert_eq!(app.tally().await.connections, 0);
}

#[tokio::test]
async fn a_forgotten_tab_does_not_wake_a_sandbox_that_only_a_navigation_may() {
    let up = up_with(&[("HOLD", "3s")]).await;
    let app = up.app_with("tabbed", NewSandbox { wake: Wake::Navigation, ..NewSandbox::default() }).await;
    let fetch = async |mode: &str| {
        let mut browser = app.visitor.connect(Version::HTTP_2).await;
        let request = browser.request("GET", "/").header("accept", "text/html").header("sec-fetch-mode", mode);
        browser.exchange(request, full("")).await.unwrap()
    };
    assert_eq!(up.json(&["sandbox", "pause", "tabbed"]).await["state"], "paused");
    assert_eq!(app.visitor.try_websocket("/").await.unwrap_err().outcome(), (503, "unavailable"));
    assert_eq!(fetch("cors").await.status, 503);
    assert_eq!(app.show().await.state, State::Paused);
    assert_eq!(fetch("navigate").await.generation(), 2);

    up.say(&["sandbox", "update", "tabbed", "--wake", "never"]).await;
    app.act(Action::Pause).await;
    assert_eq!(fetch("navigate").await.status, 503);
    assert_eq!(up.json(&["sandbox", "resume", "tabbed"]).await["generation"], 3);
    assert_eq!(app.tally().await.requests, 1, "its memory has survived");
}

#[tokio::test]
async fn a_sandbox_is_active_while_bytes_flow_and_is_paused_when_its_stream_falls_silent() {
    let up = up().await;
    let app = up.app_with("idler", NewSandbox { idle: Some(Duration::from_secs(4)), ..NewSandbox::default() }).await;
    let (mut socket, opened) = (app.visitor.websocket().await, now());
    until("it has been in use for twice its idle time", async || {
        echo(&mut socket, "busy").await.unwrap();
        app.show().await.activity.last_byte > Some(opened + Duration::from_secs(9))
    })
    .await;
    let shown = app.show().await;
    assert_eq!((shown.state, shown.generation, shown.activity.open_streams), (State::Running, 1, 1));
    assert!(shown.activity.last_request.unwrap() + Duration::from_secs(5) < shown.activity.last_byte.unwrap());

    until("it is paused", async || app.show().await.state == State::Paused).await;
    assert_eq!(app.visitor.get("/").await.generation(), 2);
    echo(&mut socket, "still here").await.unwrap();
}
