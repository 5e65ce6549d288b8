//! Planned moves drop nothing. Restarts and rollbacks resume nothing.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::stream;
use hatchway_api::execution::{Drained, Rest};
use hatchway_api::peer::ReceiverRole;
use hatchway_api::sandbox::Action;
use hatchway_policy::Protocol;
use hatchway_policy::route::State;
use hatchway_testkit::load::Load;
use hatchway_testkit::pattern::Pattern;
use hatchway_testkit::process::{Signal, cost, signal};
use hatchway_testkit::web::{self, BOTH, close_code, echo, streamed};
use hatchway_testkit::{soon, until};
use hatchway_tunnel::open::{GuestAnswer, Notice, ProxyCall, Resume, TunnelId, Verdict};
use http::Version;
use http_body_util::BodyExt;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::bypass::{self, OPENED, Worker};
use crate::{up, up_with};
use hatchway_testkit::manual::{Launch, Manual};

const CLEAN: Drained = Drained { confirmed: true, reset: 0 };
/// More than every buffer on the way can hold.
const STALLING: u64 = 64 << 20;

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_hundred_moves_under_load_through_two_proxies_drop_nothing() {
    let up = up().await;
    let app = up.app("busy").await;
    let (_second, listening) = up.second_proxy().await;
    let visitors = [app.visitor.clone(), app.visitor.through(listening.0["https"])];
    let load = Load::default();
    let (mut not_reading, mut not_read, mut half_closed) = (Vec::new(), Vec::new(), Vec::new());
    for (visitor, version) in visitors.iter().zip(BOTH) {
        for version in [BOTH, BOTH].concat() {
            load.requests(visitor.connect(version).await, "busy");
        }
        for largest in [10, 1000, 65_000] {
            load.websocket(visitor, largest, Duration::from_millis(2)).await;
        }
        load.events(visitor, version).await;
        load.download(visitor, version).await;
        load.upload(visitor, version).await;

        let mut client = visitor.connect(version).await;
        not_reading.push((client.open(&format!("/chunks/{STALLING}")).await, client));
        let mut client = visitor.connect(version).await;
        let body = streamed(stream::iter(Pattern::pieces(STALLING)));
        not_read.push(tokio::spawn(async move {
            client.exchange(client.request("POST", "/upload-after-gate"), body).await
        }));

        let mut client_ended = visitor.upgraded("/bytes/answer-after-gate").await;
        client_ended.write_all(b"all that the client had to say").await.unwrap();
        client_ended.shutdown().await.unwrap();
        let mut app_ended = visitor.upgraded("/bytes/only-listen").await;
        assert_eq!(app_ended.read(&mut [0]).await.unwrap(), 0);
        half_closed.push((client_ended, app_ended, Pattern::default()));
    }
    until("the app has stopped reading", async || app.tally().await.waiting == 4).await;

    let mut resident = Vec::new();
    for moves in 1..=100 {
        // Every other move follows at once, without waiting for the streams of the one before to resume.
        if moves % 2 == 1 {
            load.progress().await;
        }
        assert_eq!(app.act(Action::Move).await.generation, 1 + moves);
        for (_, app_ended, pattern) in &mut half_closed {
            app_ended.write_all(&pattern.take(1000)).await.unwrap();
        }
        resident.push(cost(up.part("proxy").pid).resident >> 20);
    }
    assert!(resident[99] < resident[19] + 24, "backlogs grow with each move: {resident:?}");
    assert_eq!(load.finish().await, [""; 0]);

    app.open_gate().await;
    for (mut body, _client) in not_reading {
        let mut pattern = Pattern::default();
        while let Some(frame) = soon("the download", body.frame()).await {
            pattern.check(&frame.unwrap().into_data().unwrap()).unwrap();
        }
        assert_eq!(pattern.0, STALLING);
    }
    for upload in not_read {
        assert_eq!(soon("the upload", upload).await.unwrap().unwrap().text(), STALLING.to_string());
    }
    for (mut client_ended, mut app_ended, _) in half_closed {
        let mut answer = String::new();
        soon("the answer", client_ended.read_to_string(&mut answer)).await.unwrap();
        assert_eq!(answer, "all that the client had to say");
        app_ended.shutdown().await.unwrap();
    }
    until("the app has every upload", async || app.tally().await.uploads_whole == 6).await;
    let tally = app.tally().await;
    assert_eq!((tally.posts, tally.repeated, tally.uploads_cut), (load.counts.posts.load(Relaxed), 0, 0));
    assert!(!["worker-1", "worker-2"].iter().any(|worker| up.log(worker).contains(r#""confirmed":false"#)));
    println!("{:?}", load.counts);
}

#[tokio::test]
async fn a_drain_that_meets_a_resumption_parks_it_again() {
    let up = up().await;
    let manual = Manual::create(&up, "again").await;
    let (app, launch) = (&manual.app, manual.launch(&up, "worker-1").await);
    let mut sockets = Vec::new();
    for _ in 0..200 {
        sockets.push(app.visitor.websocket().await);
    }
    let (proxy, drain) =
        (up.part("proxy").pid, async |generation| up.orchestrator.drain(&app.id, generation, None).await.unwrap());
    assert_eq!(drain(1).await, CLEAN);

    // The resumptions have been admitted, and the guest has yet to splice them.
    signal(proxy, Signal::SIGSTOP);
    manual.register(&up, &launch, "worker-2").await;
    signal(launch.guest.pid(), Signal::SIGSTOP);
    signal(proxy, Signal::SIGCONT);
    until("all are on their way", async || up.metric("worker-2", "hatchway_tunnels_open", &[]).await == 200.0).await;
    let (drained, ()) = tokio::join!(drain(2), async {
        until("the worker is draining", async || up.log("worker-2").contains(r#""change":"Drain""#)).await;
        signal(launch.guest.pid(), Signal::SIGCONT);
    });
    assert_eq!(drained, CLEAN);

    // A whole generation passes before the proxy can resume anything.
    signal(proxy, Signal::SIGSTOP);
    manual.register(&up, &launch, "worker-1").await;
    assert_eq!(drain(3).await, CLEAN);
    signal(proxy, Signal::SIGCONT);
    manual.register(&up, &launch, "worker-2").await;
    for socket in &mut sockets {
        echo(socket, "still here").await.unwrap();
    }
    assert_eq!(up.metric("proxy", "hatchway_tunnel_resumes_total", &["resumed"]).await, 400.0);
    assert_eq!(app.tally().await.connections, 200);
}

#[tokio::test]
async fn a_request_has_its_grace_and_is_then_parked_and_an_aborted_move_resumes_it() {
    let up = up().await;
    let manual = Manual::create(&up, "slow").await;
    let (app, launch) = (&manual.app, manual.launch(&up, "worker-1").await);
    let send = |path: &'static str| {
        tokio::spawn({
            let visitor = app.visitor.clone();
            async move { visitor.post(path).await }
        })
    };
    let (quick, slow) = (send("/delay/1000"), send("/gate"));
    until("both have arrived", async || app.tally().await.requests == 2).await;
    assert_eq!(up.orchestrator.drain(&app.id, 1, None).await.unwrap(), CLEAN);
    assert_eq!(soon("the quick one", quick).await.unwrap().generation(), 1);

    let held = send("/");
    until("a new request is held", async || up.metric("proxy", "hatchway_requests_held", &[]).await == 1.0).await;
    assert_eq!(up.metric("proxy", "hatchway_streams_parked", &[]).await, 1.0);
    app.open_gate().await;
    assert!(manual.register(&up, &launch, "worker-1").await.predecessor_confirmed);
    assert_eq!((held.await.unwrap().generation(), slow.await.unwrap().text()), (2, "slow"));
    assert_eq!(app.tally().await.requests, 3);
}

#[tokio::test]
async fn a_restart_resumes_nothing() {
    let up = up().await;
    let app = up.app("restarted").await;
    let mut socket = app.visitor.websocket().await;
    let mut in_mid_frame = app.visitor.upgraded("/bytes/half-a-frame").await;
    in_mid_frame.read_exact(&mut [0; 6]).await.unwrap();
    let mut streams = Vec::new();
    for version in BOTH {
        let mut connection = app.visitor.connect(version).await;
        let mut body = connection.open("/one-event").await;
        body.frame().await.unwrap().unwrap();
        streams.push((body, connection));
    }
    // With no length and no chunks, only a reset can tell an HTTP/1.0 client.
    let (_, mut old_client) =
        app.visitor.bare(app.visitor.head("GET /one-event", "").replace("1.1", "1.0").as_bytes()).await;
    let [post, get] = ["POST", "GET"].map(|method| {
        let visitor = app.visitor.clone();
        tokio::spawn(
            async move { if method == "POST" { visitor.post("/gate").await } else { visitor.get("/gate").await } },
        )
    });
    until("both wait for their answers", async || app.tally().await.waiting == 2).await;

    up.say(&["sandbox", "restart", "restarted"]).await;
    assert_eq!(close_code(&mut socket).await, Some(1012));
    for bare in [&mut in_mid_frame, &mut old_client] {
        assert_eq!(
            soon("a reset", bare.read_to_end(&mut Vec::new())).await.unwrap_err().kind(),
            std::io::ErrorKind::ConnectionReset
        );
    }
    for (mut body, _) in streams {
        assert!(soon("an error", body.frame()).await.unwrap().is_err());
    }
    assert_eq!(post.await.unwrap().outcome(), (502, "outcome_unknown"));
    app.open_gate().await;
    assert_eq!(get.await.unwrap().generation(), 2);
    assert_eq!(app.tally().await.requests, 1, "only the GET is replayed");
}

#[tokio::test]
async fn a_rollback_resumes_nothing_and_leaves_no_socket_unclaimed() {
    let up = up_with(&[("DRAIN_GRACE", "100ms")]).await;
    let manual = Manual::create(&up, "rolled").await;
    let (app, before) = (&manual.app, manual.launch(&up, "worker-1").await);
    let mut earlier = app.visitor.websocket().await;
    assert_eq!(up.orchestrator.drain(&app.id, 1, None).await.unwrap(), CLEAN);
    // That guest now stands for a snapshot with a stream parked in it. History goes on in another.
    let _after = manual.launch(&up, "worker-2").await;
    assert_eq!(close_code(&mut earlier).await, Some(1012));

    let (mut later, visitor) = (app.visitor.websocket().await, app.visitor.clone());
    let post = tokio::spawn(async move { visitor.post("/gate").await });
    until("the POST has arrived", async || app.tally().await.waiting == 1).await;
    assert_eq!(up.orchestrator.drain(&app.id, 2, None).await.unwrap(), CLEAN);
    let broken = app.tally().await.broken;
    manual.register(&up, &before, "worker-1").await;
    assert_eq!(close_code(&mut later).await, Some(1012));
    assert_eq!(post.await.unwrap().outcome(), (502, "outcome_unknown"));
    assert_eq!(up.metric("proxy", "hatchway_tunnel_resumes_total", &["no_match"]).await, 3.0);
    assert_eq!(app.visitor.get("/dialler").await.text(), before.guest.pid().to_string());
    until("the snapshot's socket is reset, after the hold", async || app.tally().await.broken > broken).await;
}

#[tokio::test]
async fn the_guest_splices_only_the_same_id_port_protocol_and_counts() {
    let up = up().await;
    let manual = Manual::create(&up, "counted").await;
    let (app, launch) = (&manual.app, manual.launch(&up, "worker-1").await);
    let proxy = bypass::join(&up, ReceiverRole::Proxy, "bypass").await;
    let direct = Worker::find(&up, "worker-1").await.as_proxy(&proxy).await;
    let open = async |protocol, resume| {
        direct.tunnel(&app.id, &app.pinned(protocol).await.credential, app.purpose(protocol), resume).await.unwrap()
    };
    let mut streams = Vec::new();
    for _ in 0..5 {
        streams.push(open(Protocol::Http, None).await.1);
    }
    let parking = async {
        direct.0.ask::<Vec<Notice>>(&ProxyCall::Notices).await.unwrap();
        let mut accounts = Vec::new();
        for stream in &mut streams {
            stream.park();
            let parked = std::future::poll_fn(|cx| {
                stream.pump(cx).map(|()| stream.parked()).unwrap().map_or(std::task::Poll::Pending, Into::into)
            });
            accounts.push(parked.await);
        }
        direct.0.ask::<()>(&ProxyCall::Parked { sandbox: app.id.clone(), generation: 1 }).await.unwrap();
        accounts
    };
    let (drained, accounts): (_, Vec<Resume>) = tokio::join!(up.orchestrator.drain(&app.id, 1, None), parking);
    assert_eq!(drained.unwrap(), CLEAN);
    manual.register(&up, &launch, "worker-1").await;

    let no_match = Verdict::Admitted(GuestAnswer::NoSuchPark);
    assert_eq!(open(Protocol::Http, Some(Resume { park: TunnelId::fresh(), ..accounts[0] })).await.0, no_match);
    assert_eq!(open(Protocol::Http, Some(Resume { sent: 1, ..accounts[1] })).await.0, no_match);
    assert_eq!(open(Protocol::Http, Some(Resume { taken: 1, ..accounts[2] })).await.0, no_match);
    assert_eq!(open(Protocol::Tcp, Some(accounts[3])).await.0, no_match);
    assert_eq!(open(Protocol::Http, Some(accounts[4])).await.0, OPENED);
    assert_eq!(open(Protocol::Http, Some(accounts[4])).await.0, no_match, "a park is claimed once");
}

#[tokio::test]
async fn a_pinned_client_is_never_carried_over() {
    let up = up().await;
    let app = up.app("pinned").await;
    let (http, websocket) = (app.pinned(Protocol::Http).await, app.pinned(Protocol::Websocket).await);
    let (mut pinned, mut following) = (websocket.websocket().await, app.visitor.websocket().await);
    assert_eq!(http.get("/").await.generation(), 1);
    app.act(Action::Move).await;
    assert_eq!(close_code(&mut pinned).await, Some(1012));
    echo(&mut following, "still here").await.unwrap();
    assert_eq!(http.get("/").await.outcome(), (409, "stale_execution"));
    assert_eq!(
        [app.visitor.get("/").await.generation(), app.visitor.to_port(app.second_port).get("/").await.generation()],
        [2, 2]
    );
}

#[tokio::test]
async fn a_drain_ends_at_its_deadline_and_a_sandbox_left_draining_counts_as_paused() {
    let up = up_with(&[("DRAIN_GRACE", "100ms"), ("DRAIN_DEADLINE", "1s")]).await;
    let manual = Manual::create(&up, "stuck").await;
    let (app, launch) = (&manual.app, manual.launch(&up, "worker-1").await);
    let mut socket = app.visitor.websocket().await;
    signal(launch.guest.pid(), Signal::SIGSTOP);
    let drained = up.orchestrator.drain(&app.id, 1, Some(Duration::from_secs(5))).await.unwrap();
    assert_eq!(drained, Drained { confirmed: false, reset: 1 });
    assert_eq!(close_code(&mut socket).await, Some(1012));
    until("it is paused", async || app.show().await.state == State::Paused).await;
    up.orchestrator.retire(&app.id, 1, Rest::Stopped).await.unwrap();
    assert_eq!(app.visitor.get("/").await.outcome(), (503, "unavailable"));
}

#[tokio::test]
async fn a_drain_can_lengthen_the_hold_and_parked_streams_end_with_it() {
    let up = up_with(&[("HOLD", "1s")]).await;
    let manual = Manual::create(&up, "long").await;
    let (app, launch) = (&manual.app, manual.launch(&up, "worker-1").await);
    let (mut socket, visitor) = (app.visitor.websocket().await, app.visitor.clone());
    up.orchestrator.drain(&app.id, 1, Some(Duration::from_secs(600))).await.unwrap();
    let mut held = tokio::spawn(async move { visitor.post("/").await });
    assert!(
        tokio::time::timeout(Duration::from_secs(3), &mut held).await.is_err(),
        "it was not held past the usual hold"
    );
    manual.register(&up, &launch, "worker-2").await;
    assert_eq!(held.await.unwrap().generation(), 2);
    echo(&mut socket, "still here").await.unwrap();

    up.orchestrator.drain(&app.id, 2, None).await.unwrap();
    assert_eq!(close_code(&mut socket).await, Some(1012));
}

#[tokio::test]
async fn a_fork_gets_none_of_the_originals_streams() {
    let up = up().await;
    let (original, fork) = (Manual::create(&up, "original").await, Manual::create(&up, "fork").await);
    let mut launch: Launch = original.launch(&up, "worker-1").await;
    let _socket = original.app.visitor.websocket().await;
    up.orchestrator.drain(&original.app.id, 1, None).await.unwrap();
    launch.restart_bridge(&up, "fork").await;
    let mut registration = launch.registration(&up, 0, "worker-2");
    let refusal = up.orchestrator.register(&fork.app.id, &registration).await.unwrap_err();
    assert!(refusal.to_string().contains("guest_sandbox"), "{refusal}");
    assert_eq!(original.app.tally().await.broken, 0);

    registration.forked_from = Some(original.app.id.clone());
    up.orchestrator.register(&fork.app.id, &registration).await.unwrap();
    assert_eq!(fork.app.visitor.get("/").await.text(), "fork");
    assert_eq!(original.app.tally().await.broken, 1);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn a_netgtw_that_is_told_to_stop_hands_its_streams_to_its_successor() {
    let up = up().await;
    let app = up.app("steady").await;
    let load = Load::default();
    for version in BOTH {
        load.requests(app.visitor.connect(version).await, "steady");
        load.websocket(&app.visitor, 1000, Duration::from_millis(2)).await;
    }
    load.download(&app.visitor, Version::HTTP_2).await;
    for _ in 0..3 {
        load.progress().await;
        up.end_part("worker-1", Signal::SIGTERM).await;
    }
    assert_eq!(load.finish().await, [""; 0]);
    assert_eq!((app.show().await.generation, app.tally().await.posts), (1, load.counts.posts.load(Relaxed)));
    assert!(
        web::metric(&up.part("proxy").metrics.unwrap(), "hatchway_tunnel_resumes_total", &["resumed"]).await >= 3.0
    );
}
