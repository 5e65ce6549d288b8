//! What ends a stream, and what does not.

use std::task::{Context, Waker};
use std::time::Duration;

use hatchway_api::execution::ExecutionUpdate;
use hatchway_api::operator::{NewApiKey, Role};
use hatchway_api::peer::ReceiverRole;
use hatchway_api::token::NewToken;
use hatchway_policy::{Mismatch, Protocol};
use hatchway_testkit::process::{Signal, signal};
use hatchway_testkit::web::{close_code, echo};
use hatchway_testkit::witness::Tally;
use hatchway_testkit::{found, soon, until};
use hatchway_tunnel::open::Verdict;
use http::Version;
use http_body_util::BodyExt;

use crate::bypass::{self, OPENED, Worker};
use crate::up;
use hatchway_testkit::manual::Manual;

#[tokio::test]
async fn a_retirement_ends_tunnels_at_the_gateway_whatever_the_proxy_does() {
    let up = up().await;
    let manual = Manual::create(&up, "leased").await;
    let (app, _launch) = (&manual.app, manual.launch(&up, "worker-1").await);
    let proxy = bypass::join(&up, ReceiverRole::Proxy, "bypass").await;
    let direct = Worker::find(&up, "worker-1").await.as_proxy(&proxy).await;
    let capability = app.pinned(Protocol::Http).await.credential;
    let (verdict, mut stream) = direct.tunnel(&app.id, &capability, app.purpose(Protocol::Http), None).await.unwrap();
    assert_eq!(verdict, OPENED);

    let _successor = manual.launch(&up, "worker-1").await;
    assert_eq!(up.metric("worker-1", "hatchway_tunnels_open", &[]).await, 0.0);
    _ = stream.poll_send(&Context::from_waker(Waker::noop()), &mut &b"GET / HTTP/1.1\r\nHost: late\r\n\r\n"[..]);
    until("the app's connection is reset", async || matches!(app.tally().await, Tally { connections: 1, open: 0, .. }))
        .await;
    assert_eq!(app.tally().await.requests, 0);
}

#[tokio::test]
async fn a_change_of_owner_disturbs_nothing_and_a_change_of_attempt_keeps_only_streams() {
    let up = up().await;
    let manual = Manual::create(&up, "handed").await;
    let (app, mut launch) = (&manual.app, manual.launch(&up, "worker-1").await);
    let (old, old_websocket) = (app.pinned(Protocol::Http).await, app.pinned(Protocol::Websocket).await);
    let mut sockets = [app.visitor.websocket().await, old_websocket.websocket().await];
    let mut kept_alive = old.connect(Version::HTTP_11).await;
    kept_alive.get("/").await.generation();
    let update = async |update: ExecutionUpdate| up.orchestrator.update_execution(&app.id, 1, &update).await;

    update(ExecutionUpdate { owner: Some("controller-b".into()), ..ExecutionUpdate::default() }).await.unwrap();
    assert_eq!(app.show().await.owner.as_deref(), Some("controller-b"));
    assert_eq!(kept_alive.get("/").await.generation(), 1);
    assert_eq!(app.tally().await.connections, 3, "not even an idle tunnel closes");

    launch.restart_bridge(&up, "handed").await;
    assert_eq!(update(ExecutionUpdate { attempt: Some(2), ..ExecutionUpdate::default() }).await.unwrap().attempt, 2);
    until("the idle tunnel has closed", async || app.tally().await.open == 2).await;
    for socket in &mut sockets {
        echo(socket, "still here").await.unwrap();
    }
    assert_eq!(kept_alive.get("/").await.outcome(), (409, "stale_execution"));
    let proxy = bypass::join(&up, ReceiverRole::Proxy, "bypass").await;
    let direct = Worker::find(&up, "worker-1").await.as_proxy(&proxy).await;
    let verdict = direct.open(&app.id, &old.credential, app.purpose(Protocol::Http)).await;
    assert_eq!(verdict, Verdict::Rejected(Mismatch::Attempt.into()));
    assert_eq!(app.visitor.get("/").await.generation(), 1);
    assert!(update(ExecutionUpdate { attempt: Some(1), ..ExecutionUpdate::default() }).await.is_err());

    // The new bridge serves the next link, and a stream from the first attempt is still carried over.
    up.end_part("worker-1", Signal::SIGTERM).await;
    echo(&mut sockets[0], "and still").await.unwrap();
}

#[tokio::test]
async fn revoking_a_token_ends_its_streams_and_no_others() {
    let up = up().await;
    let app = up.app("shared").await;
    let issued = up.json(&["token", "create", "shared"]).await;
    let doomed = app.visitor.holding(issued["token"].as_str().unwrap());
    let (mut socket, mut other) = (doomed.websocket().await, app.visitor.websocket().await);
    // The tunnel is opened under the other token. Authorisation belongs to the request on it.
    let mut connection = doomed.connect(Version::HTTP_2).await;
    let mut request = connection.request("GET", "/");
    request.headers_mut().unwrap().insert("hatchway-token", app.visitor.credential.parse().unwrap());
    connection.exchange(request, hatchway_testkit::web::full("")).await.unwrap().generation();
    let mut events = connection.open("/one-event").await;
    events.frame().await.unwrap().unwrap();
    assert_eq!(app.tally().await.connections, 3);

    up.say(&["token", "revoke", issued["id"].as_str().unwrap()]).await;
    assert_eq!(crate::at_once(close_code(&mut socket)).await, Some(1008));
    assert!(soon("an error", events.frame()).await.unwrap().is_err());
    assert_eq!(connection.get("/").await.outcome(), (401, "unauthorized"));
    echo(&mut other, "still here").await.unwrap();
}

#[tokio::test]
async fn a_stream_ends_when_its_token_expires_unless_that_is_extended() {
    let up = up().await;
    let app = up.app("brief").await;
    let brief = async || {
        up.operator.create_token(&app.id, &NewToken { ttl: Some(Duration::from_secs(6)), ..NewToken::default() }).await
    };
    let (extended, expiring) = (brief().await.unwrap(), brief().await.unwrap());
    let mut lasting = app.visitor.holding(extended.token.expose()).websocket().await;
    let mut ending = app.visitor.holding(expiring.token.expose()).websocket().await;
    up.say(&["token", "extend", extended.about.id.as_str(), "--ttl", "1h"]).await;
    assert_eq!(crate::at_once(close_code(&mut ending)).await, Some(1008));
    assert!(hatchway_api::now() >= expiring.about.expires);
    echo(&mut lasting, "still here").await.unwrap();
    assert_eq!(app.visitor.holding(expiring.token.expose()).get("/").await.outcome(), (401, "unauthorized"));
    assert_eq!(up.json(&["token", "list", "brief"]).await.as_array().unwrap().len(), 2);
}

#[tokio::test]
async fn closing_a_port_ends_its_streams_and_no_others() {
    let up = up().await;
    let app = up.app("ports").await;
    let second = app.visitor.to_port(app.second_port);
    let (first_port, second_port) = (app.port.to_string(), app.second_port.to_string());
    let mut other = app.visitor.websocket().await;
    let changes: [[&[&str]; 2]; 2] = [
        [
            &["sandbox", "update", "ports", "--port", &first_port, "--port", &format!("{second_port}:http")],
            &["sandbox", "update", "ports", "--port", &first_port, "--port", &second_port],
        ],
        [&["policy", "set", "--forbid-port", &second_port], &["policy", "set", "--allow-port", &second_port]],
    ];
    for [close, open] in changes {
        let mut socket = found("the port is open", async || second.try_websocket("/").await.ok()).await;
        up.say(close).await;
        assert!(matches!(crate::at_once(close_code(&mut socket)).await, Some(1008 | 1012)));
        until("it is refused", async || second.try_websocket("/").await.unwrap_err().status == 403).await;
        echo(&mut other, "still here").await.unwrap();
        up.say(open).await;
    }
}

#[tokio::test]
async fn revoking_an_api_key_revokes_the_tokens_that_it_made() {
    let up = up().await;
    let app = up.app("keyed").await;
    let key =
        up.operator.create_api_key(&NewApiKey { role: Role::Tenant, tenant: "default".parse().ok() }).await.unwrap();
    let tenant = up.client(&key.key);
    let token = tenant.create_token(&app.id, &NewToken::default()).await.unwrap().token;
    let (mut socket, mut other) =
        (app.visitor.holding(token.expose()).websocket().await, app.visitor.websocket().await);
    up.say(&["api-key", "revoke", key.about.id.as_str()]).await;
    assert_eq!(crate::at_once(close_code(&mut socket)).await, Some(1008));
    assert_eq!(tenant.sandboxes().await.unwrap_err().code(), Some(hatchway_api::Code::Unauthorized));
    echo(&mut other, "still here").await.unwrap();
}

#[tokio::test]
async fn up_mends_a_bridge_by_attempt_and_a_guest_by_generation() {
    let up = up().await;
    let app = up.app("mended").await;
    let mut socket = app.visitor.websocket().await;
    let kill = async |role: &str| {
        let find = async || up.processes().into_iter().find(|part| part.role == role && part.name == "mended");
        signal(found("it is listed", find).await.pid, Signal::SIGKILL);
    };
    kill("bridge").await;
    until("there is a second attempt", async || app.show().await.execution.unwrap().attempt == 2).await;
    echo(&mut socket, "still here").await.unwrap();
    kill("guest").await;
    assert_eq!(close_code(&mut socket).await, Some(1012));
    assert_eq!(app.visitor.post("/").await.generation(), 2);
}
