//! The limits on memory for a sandbox and a tenant.

use futures_util::future::join_all;
use futures_util::stream;
use hatchway_api::sandbox::NewSandbox;
use hatchway_api::token::NewToken;
use hatchway_testkit::frames::{self, Kind};
use hatchway_testkit::manual::{Launch, Manual};
use hatchway_testkit::pattern::Pattern;
use hatchway_testkit::web::streamed;
use hatchway_testkit::{App, Up, until};
use http::Version;
use tokio::io::AsyncWriteExt;
use tokio::task::JoinSet;

use crate::neighbour::{Neighbour, limit_reached};
use crate::up_with;

/// Beside the neighbour, on its worker.
async fn greedy(up: &Up) -> (App, (Manual, Launch)) {
    let manual = Manual::create(up, "greedy").await;
    let launch = manual.launch(up, "worker-1").await;
    (manual.app.clone(), (manual, launch))
}

/// Then all that was charged has been given back.
async fn recovers(up: &Up, app: &App) {
    until("its tunnels have gone", async || up.metric("worker-1", "hatchway_tunnels_open", &[]).await < 20.0).await;
    let opens_many =
        async || join_all((0..300).map(|_| app.visitor.try_websocket("/echo"))).await.iter().all(Result::is_ok);
    until("it has its room again", opens_many).await;
}

#[tokio::test]
async fn clients_that_never_read_cost_no_more_than_their_sandboxs_memory() {
    let up = up_with(&[("SANDBOX_MEMORY", "8MiB")]).await;
    let (neighbour, (app, _running)) = (Neighbour::start(&up).await, greedy(&up).await);
    // The second has its usual limit, so there it is the worker that must keep to its own.
    let (_second, listening) = up.second_proxy().await;
    for (proxy, part) in [(up.running.https, "proxy"), (listening.0["https"], "worker-1")] {
        let (visitor, mut stalled) = (app.visitor.through(proxy), Vec::new());
        for _ in 0..200 {
            let mut tls = visitor.tls(Version::HTTP_11).await.unwrap();
            tls.write_all(visitor.head("GET /download/9999999999", "").as_bytes()).await.unwrap();
            stalled.push(tls);
        }
        until(&format!("{part} is at its limit"), async || limit_reached(&up, part, "sandbox_memory").await).await;
        neighbour.is_well(&up).await;
        drop(stalled);
        recovers(&up, &app).await;
    }
    neighbour.finish(&up).await;
}

#[tokio::test]
async fn whole_responses_that_are_given_no_window_count_though_their_tunnels_are_free() {
    let up = up_with(&[("SANDBOX_MEMORY", "8MiB")]).await;
    let (neighbour, (app, _running)) = (Neighbour::start(&up).await, greedy(&up).await);
    let no_window = frames::frame(Kind::Settings, 0, 0, &[0, 4, 0, 0, 0, 0]);
    let mut tls = app.visitor.bare_http2(&no_window).await.unwrap();
    for stream in (1..400).step_by(2) {
        tls.write_all(&app.visitor.frame("GET", "/download/60000", stream, frames::END)).await.unwrap();
        while frames::read(&mut tls).await.unwrap().1 != stream {}
    }
    assert!(limit_reached(&up, "proxy", "sandbox_memory").await);
    drop(tls);
    recovers(&up, &app).await;
    neighbour.finish(&up).await;
}

#[tokio::test]
async fn uploads_to_an_app_that_never_reads_cost_no_more_than_its_sandboxs_memory() {
    let up = up_with(&[("SANDBOX_MEMORY", "8MiB")]).await;
    let (neighbour, (app, _running)) = (Neighbour::start(&up).await, greedy(&up).await);
    let mut uploads = JoinSet::new();
    for _ in 0..100 {
        let mut connection = app.visitor.connect(Version::HTTP_2).await;
        let (request, body) =
            (connection.request("POST", "/upload-after-gate"), streamed(stream::iter(Pattern::pieces(1 << 40))));
        uploads.spawn(async move { connection.exchange(request, body).await });
    }
    for _ in 0..90 {
        let reply = hatchway_testkit::soon("a refusal", uploads.join_next()).await.unwrap().unwrap().unwrap();
        assert!(matches!(reply.outcome(), (429, "over_limit") | (502, "outcome_unknown")), "{reply:?}");
    }
    neighbour.finish(&up).await;
}

#[tokio::test]
async fn a_tenants_sandboxes_share_one_limit_for_their_tunnels_and_grants() {
    let up = up_with(&[("TENANT_MEMORY", "4MiB")]).await;
    let neighbour = Neighbour::start(&up).await;
    let of_tenant = || NewSandbox { tenant: "greedy".parse().ok(), ..NewSandbox::default() };
    let apps = [up.app_with("one", of_tenant()).await, up.app_with("two", of_tenant()).await];
    let mut sockets = Vec::new();
    let refusal = loop {
        match apps[sockets.len() % 2].visitor.try_websocket("/echo").await {
            Ok(socket) if sockets.len() < 256 => sockets.push(socket),
            other => break other.unwrap_err(),
        }
    };
    assert!(refusal.outcome() == (429, "over_limit") && sockets.len() > 200, "{}: {refusal:?}", sockets.len());
    for _ in 0..10 {
        let token = up.operator.create_token(&apps[0].id, &NewToken::default()).await.unwrap().token;
        assert!(apps[0].visitor.holding(token.expose()).get("/").await.text().contains("--tenant-memory"));
    }
    neighbour.is_well(&up).await;
    assert!(up.metric("proxy", "hatchway_grants_cached", &[]).await < 10.0);
    neighbour.finish(&up).await;
}
