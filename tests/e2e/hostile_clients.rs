//! Clients that misbehave, from the same address as one that does not.

use futures_util::future::{join_all, try_join_all};
use hatchway_api::peer::ReceiverRole;
use hatchway_node::listen::Listening;
use hatchway_testkit::frames::{self, Kind};
use hatchway_testkit::hostile::Attack;
use hatchway_testkit::process::Started;
use hatchway_testkit::web::{self, Visitor};
use hatchway_testkit::{Up, process, soon, until};
use http::Version;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;

use crate::neighbour::{Neighbour, limit_reached};
use crate::{up, up_with};

#[tokio::test]
async fn each_attack_is_refused_clearly_and_reaches_no_app_while_a_neighbour_has_no_error() {
    let up = up_with(&[("HEAD_TIMEOUT", "4s"), ("BODY_TIMEOUT", "1s")]).await;
    let (neighbour, app) = (Neighbour::start(&up).await, up.app("attacked").await);
    for attack in Attack::ALL {
        let attackers = soon("the refusals", try_join_all((0..4).map(|_| attack.make(&app.visitor))));
        tokio::join!(attackers, neighbour.is_well(&up)).0.unwrap_or_else(|error| panic!("{attack:?}: {error:#}"));
    }
    assert_eq!(app.tally().await.posts, 0);
    neighbour.finish(&up).await;
}

#[tokio::test]
async fn an_address_that_floods_has_its_guilty_connections_slowed_and_kept_from_control() {
    let up = up().await;
    let (neighbour, app) = (Neighbour::start(&up).await, up.app("guessed").await);
    let flood = |attack: Attack| try_join_all([&app.visitor; 8].map(|visitor| attack.make(visitor)));
    until("broken connections are paced", async || {
        flood(Attack::EndlessContinuations).await.unwrap();
        limit_reached(&up, "proxy", "broken_connections").await
    })
    .await;
    until("guesses are refused unasked, and read slowly", async || {
        tokio::join!(flood(Attack::RandomTokens), neighbour.is_well(&up)).0.unwrap();
        limit_reached(&up, "proxy", "unknown_credentials").await
            && limit_reached(&up, "proxy", "refused_requests").await
    })
    .await;
    neighbour.finish(&up).await;
}

async fn proxy_with(up: &Up, descriptors: u32, more: &[&str]) -> (Started, Listening) {
    let flags = up.receiver_flags(ReceiverRole::Proxy, "small").await;
    let mut command = process::command("sh");
    command
        .args(["-c", &format!("ulimit -n {descriptors} && exec \"$0\" proxy --threads 1 \"$@\"")])
        .arg(&up.programs.hatchway);
    Started::ready(
        command.args(flags.iter().map(|(flag, value)| format!("--{flag}={value}"))).args(more),
        &up.path("small.log"),
    )
    .await
}

#[tokio::test]
async fn more_connections_than_descriptors_shut_out_only_those_who_make_them() {
    let up = up().await;
    let (proxy, listening) = proxy_with(&up, 300, &[]).await;
    let (address, metrics) = (listening.0["https"], format!("http://{}/metrics", listening.0["metrics"]));
    let neighbour = Neighbour::through(&up, address, proxy.pid()).await;
    let visitor = up.app("crowded").await.visitor.through(address);

    let (mut silent, mut idle, mut busy) = (Vec::new(), Vec::new(), Vec::new());
    for _ in 0..40 {
        silent.extend(try_join_all((0..10).map(|_| TcpStream::connect(address))).await.unwrap());
        neighbour.is_well(&up).await;
    }
    assert!(web::metric(&metrics, "hatchway_limits_reached_total", &["max_connections"]).await >= 200.0);
    assert!(soon("the oldest to be closed", silent[0].read_u8()).await.is_err());
    for _ in 0..400 {
        let mut connection = visitor.connect(Version::HTTP_11).await;
        connection.get("/").await.generation();
        idle.push(connection);
    }
    until("an idle one has made room", async || idle[0].is_closed()).await;
    let refusal = loop {
        match visitor.try_websocket("/echo").await {
            Ok(socket) => busy.push(socket),
            Err(refusal) => break refusal,
        }
    };
    assert!(
        refusal.outcome() == (429, "over_limit") && refusal.text().contains("half of"),
        "{}: {refusal:?}",
        busy.len()
    );
    neighbour.finish(&up).await;
}

#[tokio::test]
async fn one_address_has_only_its_share_of_connections() {
    let up = up().await;
    let (_proxy, listening) = proxy_with(&up, 1024, &["--max-connections-per-address=16"]).await;
    let visitor = up.app("shared").await.visitor.through(listening.0["https"]);
    let greedy = Visitor { source: [127, 0, 0, 2].into(), ..visitor.clone() };
    let mut sockets = Vec::new();
    for _ in 0..14 {
        sockets.push(greedy.websocket().await);
    }
    let refusal = greedy.get("/").await;
    assert!(refusal.outcome() == (429, "over_limit") && refusal.text().contains("per-address"), "{refusal:?}");
    visitor.get("/").await.generation();
    sockets.pop();
    until("there is room again", async || greedy.get("/").await.status == 200).await;
}

#[tokio::test]
async fn tiny_frames_of_a_body_that_waits_cannot_each_keep_a_buffer_alive() {
    let up = up().await;
    let app = up.app("padded").await;
    app.act(hatchway_api::sandbox::Action::Pause).await;
    up.orchestrator.remove_webhook().await.unwrap();
    let neighbour = Neighbour::start(&up).await;
    let mut tls = app.visitor.bare_http2(&app.visitor.frame("POST", "/", 1, frames::END_HEADERS)).await.unwrap();
    until("it is held", async || up.metric("proxy", "hatchway_requests_held", &[]).await == 1.0).await;
    let padded = [frames::frame(Kind::Data, 0, 1, b"x"), frames::frame(Kind::Unknown, 0, 0, &[0; 16_000])].concat();
    let mut sent = 0;
    while sent < 8000 && tls.write_all(&padded).await.is_ok() {
        sent += 1;
    }
    assert!(limit_reached(&up, "proxy", "unread_bodies").await, "{sent} frames were taken");
    neighbour.finish(&up).await;
}

#[tokio::test]
async fn control_and_netgtw_shed_connections_that_show_nothing_and_control_a_dripped_body() {
    let up = up_with(&[("MAX_CONNECTIONS", "64"), ("BODY_TIMEOUT", "1s")]).await;
    let neighbour = Neighbour::start(&up).await;
    let control = up.running.control.trim_start_matches("https://").to_owned();
    let worker = up.operator.receivers().await.unwrap().into_iter().find(|it| it.name.as_str() == "worker-1");
    for (part, address, count) in
        [("control", &control, 100), ("worker-1", &worker.unwrap().report.address.unwrap(), 1100)]
    {
        let _silent = join_all((0..count).map(|_| TcpStream::connect(address))).await;
        until("the oldest make room", async || limit_reached(&up, part, "max_connections").await).await;
        neighbour.is_well(&up).await;
    }
    let stranger = Visitor::new(&up.running, &"demo".parse().unwrap(), 1, "");
    let stranger = Visitor { proxy: control.parse().unwrap(), host: "localhost".into(), ..stranger };
    let call = stranger.head(&format!("POST {}", hatchway_api::internal::path::JOIN), "Content-Length: 9\r\n") + "{";
    assert!(stranger.bare(call.as_bytes()).await.0.starts_with("HTTP/1.1 400"));
    neighbour.finish(&up).await;
}
