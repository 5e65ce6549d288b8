//! HTTP/2 to the app, raw TCP, and what the proxy's pool must get right.

use hatchway_api::execution::Rest;
use hatchway_api::sandbox::Action;
use hatchway_api::token::NewToken;
use hatchway_policy::Protocol;
use hatchway_testkit::manual::Manual;
use hatchway_testkit::pattern::Pattern;
use hatchway_testkit::process::Started;
use hatchway_testkit::web::{BOTH, full};
use hatchway_testkit::{soon, until};
use http::Version;
use http_body_util::BodyExt;
use serde_json::Value;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::{at_once, up};

#[tokio::test]
async fn a_port_that_allows_only_h2c_is_spoken_to_in_it_and_each_request_is_checked() {
    let up = up().await;
    let app = up.app("second").await;
    up.say(&["sandbox", "update", "second", "--port", &format!("{}:h2c", app.port)]).await;
    let narrow = NewToken { protocols: Some(vec![Protocol::H2c]), ..NewToken::default() };
    let narrow = up.operator.create_token(&app.id, &narrow).await.unwrap();
    for (version, token) in BOTH.into_iter().zip([&app.token, &narrow]) {
        let mut connection = app.visitor.holding(token.token.expose()).connect(version).await;
        let seen = connection.post("/inspect/a%2Fb?x=+").await;
        assert_eq!(
            [&seen.json()["target"], &seen.json()["body"]],
            [&format!("http://{}/inspect/a%2Fb?x=+", app.visitor.host), "body"]
        );
        assert!(!seen.text().contains("hatchway-token"));
        let before = connection.get("/").await.generation();
        app.act(Action::Move).await;
        assert_eq!(connection.get("/").await.generation(), before + 1);

        let mut events = connection.open("/events").await;
        app.act(Action::Move).await;
        for _ in 0..100 {
            events.frame().await.unwrap().unwrap();
        }
        up.operator.revoke_token(&token.about.id).await.unwrap();
        assert!(at_once(events.collect()).await.is_err());
        if version == Version::HTTP_2 {
            assert_eq!(connection.get("/").await.outcome(), (401, "unauthorized"));
        }
    }
}

#[tokio::test]
async fn forward_carries_half_closes_and_moves_and_resets_what_is_cut_short() {
    let up = up().await;
    let app = up.app("raw").await;
    let mut forward = up.command(&["forward", "raw", &app.port.to_string(), "--listen", "127.0.0.1:0", "--json"]);
    let (_forward, said) = Started::ready::<Value>(&mut forward, &up.path("forward.log")).await;
    let open = async |path| {
        let mut tcp = TcpStream::connect(said["listen"].as_str().unwrap()).await.unwrap();
        tcp.write_all(format!("GET {path} HTTP/1.1\r\nUpgrade: bytes\r\n\r\n").as_bytes()).await.unwrap();
        let mut head = Vec::new();
        while !head.ends_with(b"\r\n\r\n") {
            head.push(soon("a head", tcp.read_u8()).await.unwrap());
        }
        tcp
    };
    let (mut tcp, sent, mut back) =
        (open("/bytes/answer-after-gate").await, Pattern::pieces(5_000_000).flatten().collect::<Vec<_>>(), Vec::new());
    tcp.write_all(&sent).await.unwrap();
    tcp.shutdown().await.unwrap();
    until("the app has seen the end", async || app.tally().await.waiting == 1).await;
    app.act(Action::Move).await;
    app.open_gate().await;
    tcp.read_to_end(&mut back).await.unwrap();
    assert!(back == sent);

    let mut tcp = open("/bytes/half-a-frame").await;
    app.act(Action::Restart).await;
    assert!(soon("the reset", tcp.read_to_end(&mut back)).await.is_err());

    let web = up.operator.create_token(&app.id, &NewToken::for_link(app.port, None)).await.unwrap().token;
    let refusal =
        hatchway_client::Sandbox::new(up.proxies(), app.id.clone(), &web).unwrap().tcp(app.port).await.unwrap_err();
    assert!(refusal.to_string().contains("another protocol"), "{refusal}");
}

#[tokio::test]
async fn every_port_follows_a_move_and_no_pooled_connection_outlives_a_rollback() {
    let up = up().await;
    let app = up.app("both").await;
    let mut connections = Vec::new();
    for port in [app.port, app.second_port] {
        connections.push(app.visitor.to_port(port).connect(Version::HTTP_11).await);
    }
    for generation in 1..=3 {
        for connection in &mut connections {
            assert_eq!(connection.post("/").await.generation(), generation);
        }
        app.act(Action::Move).await;
    }

    let manual = Manual::create(&up, "rolled").await;
    let (later, mut connection) =
        (manual.launch(&up, "worker-1").await, manual.app.visitor.connect(Version::HTTP_11).await);
    connection.post("/dialler").await;
    up.orchestrator.retire(&manual.app.id, 1, Rest::Paused).await.unwrap();
    let earlier = manual.launch(&up, "worker-1").await;
    connection.post("/dialler").await;
    assert_eq!([manual.requests_through(&later).await, manual.requests_through(&earlier).await], [1, 1]);
}

#[tokio::test]
async fn an_app_that_closes_each_idle_connection_fails_no_get_and_runs_no_post_twice() {
    let up = up().await;
    let app = up.app("closing").await;
    let (mut connection, mut lost) = (app.visitor.connect(Version::HTTP_11).await, 0);
    for method in ["GET", "POST"] {
        for _ in 0..300 {
            let before = app.tally().await.requests;
            // It promises to stay open, and closes at once.
            let request = connection.request(method, "/say").header("x-say", "HTTP/1.1 200 OK|Content-Length: 0||");
            let reply = connection.exchange(request, full("")).await.unwrap();
            let ran = app.tally().await.requests - before;
            match reply.outcome() {
                (502, "outcome_unknown") if method == "POST" && ran == 0 => lost += 1,
                outcome => assert_eq!((outcome, ran), ((200, ""), 1)),
            }
        }
    }
    assert!(lost < 150, "closed tunnels stay in the pool: {lost} of 300 POSTs were lost");
}
