//! Guests and apps that misbehave, on the same worker as one that does not. The test itself stands in for the VMM.

use std::future::{pending, poll_fn};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::task::Poll;

use anyhow::Result;
use bytes::Bytes;
use futures_util::future::join_all;
use hatchway_api::event::EventKind;
use hatchway_api::execution::Registration;
use hatchway_policy::Mismatch;
use hatchway_testkit::manual::{Launch, Manual, start_bridge};
use hatchway_testkit::pattern::Pattern;
use hatchway_testkit::web::full;
use hatchway_testkit::{App, Up, soon, until};
use hatchway_tunnel::connection::{self, Pings};
use hatchway_tunnel::frame::{HEADER, Kind};
use hatchway_tunnel::hello::{self, GuestHello, HostHello, Welcome};
use hatchway_tunnel::open::{GatewayCall, GuestAnswer, Incoming, Verdict};
use hatchway_tunnel::{Ending, MAX_BACKLOG, Stream, VERSION};
use http::Version;
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};

use crate::neighbour::{Neighbour, limit_reached};
use crate::{up, up_with};

#[derive(Debug, Clone, Copy, PartialEq)]
enum Trick {
    SendsGarbage,
    BreaksEachLink,
    NeverReads,
    AnswersTwice,
    ImitatesAVerdict,
    ParksUnasked,
    FloodsFrames,
    FloodsTinyWrites,
    NeverAnswers,
    /// Confirms a drain, and leaves its tunnels open.
    OnlySaysItParked,
    ClaimsAnEndlessBacklog,
}

struct Rogue {
    app: App,
    registration: Registration,
    /// Of whatever its trick repeats.
    count: Arc<AtomicU64>,
    _running: (Manual, Launch),
}

async fn rogue(up: &Up, trick: Trick) -> Rogue {
    let id = format!("{trick:?}").to_lowercase();
    let (manual, mut launch) = (Manual::create(up, &id).await, Launch::boot(up, &id, &[]).await);
    launch.bridge.interrupt();
    launch.guest.interrupt();
    _ = std::fs::remove_file(&launch.guest_socket);
    let (listener, count) = (UnixListener::bind(&launch.guest_socket).unwrap(), Arc::new(AtomicU64::new(0)));
    let counted = count.clone();
    tokio::spawn(async move {
        while let Ok((link, _)) = listener.accept().await {
            tokio::spawn(serve_link(link, trick, counted.clone()));
        }
    });
    launch.bridge = start_bridge(up, &id, &launch.activation, std::process::id() as i32).await;
    let mut registration = launch.registration(up, 0, "worker-1");
    registration.endpoint.vmm_executable = std::env::current_exe().unwrap().display().to_string();
    up.orchestrator.register(&manual.app.id, &registration).await.unwrap();
    Rogue { app: manual.app.clone(), registration, count, _running: (manual, launch) }
}

async fn serve_link(mut link: UnixStream, trick: Trick, count: Arc<AtomicU64>) -> Result<()> {
    hello::read_line(&mut link).await?;
    link.write_all(b"OK 1\n").await?;
    hello::write(&mut link, &GuestHello { last_served: None }).await?;
    let _: HostHello = hello::read(&mut link).await?;
    hello::write(&mut link, &Welcome {}).await?;
    let hello = Kind::Hello.frame(VERSION.into(), &[]);
    match trick {
        Trick::BreaksEachLink => _ = count.fetch_add(1, Relaxed),
        Trick::NeverReads => pending().await,
        Trick::SendsGarbage => loop {
            link.write_all(&Pattern::default().take(65_536)).await?;
        },
        Trick::FloodsFrames => {
            let flood = [Kind::Ping, Kind::Pong, Kind::Data].map(|kind| kind.frame(0, &[])).concat().repeat(1000);
            let (mut reader, mut writer) = link.into_split();
            tokio::spawn(async move { tokio::io::copy(&mut reader, &mut tokio::io::sink()).await });
            writer.write_all(&hello).await?;
            while count.fetch_add(3000, Relaxed) < 1_000_000 {
                writer.write_all(&flood).await?;
            }
        }
        Trick::AnswersTwice => {
            link.write_all(&hello).await?;
            // The gateway's hello, and the start of its first call.
            link.read_exact(&mut [0; 2 * HEADER]).await?;
            link.write_all(&Kind::Answer.frame(1, br#"{"opened":{"backlog":0}}"#).repeat(2)).await?;
            pending().await
        }
        _ => {
            connection::serve(BufReader::new(link), Pings::OnlyAnswer, |call| {
                drop(tokio::spawn(answer(call, trick, count.clone())))
            })
            .await?
        }
    }
    Ok(())
}

async fn answer(mut call: Incoming, trick: Trick, count: Arc<AtomicU64>) -> Result<()> {
    let open = match (call.read().unwrap(), trick) {
        (GatewayCall::Drain, _) => Err(serde_json::json!(())),
        (_, Trick::ImitatesAVerdict) => Err(serde_json::json!(Verdict::Rejected(Mismatch::Generation.into()))),
        (_, Trick::NeverAnswers) => pending().await,
        (GatewayCall::Open(open), _) => Ok(open),
    };
    let Ok(open) = open else {
        call.answer(&open.unwrap_err());
        return Ok(());
    };
    let mut stream = Stream::new(open.id, call.accept(&GuestAnswer::Opened { backlog: usize::MAX })?);
    let switch = "HTTP/1.1 101 OK\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n";
    let mut outgoing = Bytes::from(if open.resume.is_none() { switch } else { "" });
    poll_fn(|cx| {
        stream.pump(cx)?;
        if open.resume.is_some() {
            count.store(stream.counts().1, Relaxed);
        }
        stream.discard();
        match trick {
            Trick::ParksUnasked => stream.park(),
            Trick::ClaimsAnEndlessBacklog if stream.peer_end() == Some(Ending::Park) => stream.park(),
            _ if stream.counts().1 == 0 || stream.poll_send(cx, &mut outgoing).is_pending() => {}
            Trick::FloodsTinyWrites => {
                for _ in 0..1000 {
                    std::task::ready!(stream.poll_send(cx, &mut Bytes::from_static(b"x")));
                    count.fetch_add(1, Relaxed);
                }
                cx.waker().wake_by_ref();
            }
            _ => {}
        }
        if stream.has_tunnel() { Poll::Pending } else { Poll::Ready(Ok(())) }
    })
    .await
}

#[tokio::test]
async fn a_guest_that_breaks_the_protocol_gets_its_own_clients_a_clear_error_and_is_never_believed() {
    let up = up().await;
    let neighbour = Neighbour::start(&up).await;
    let tricks =
        [Trick::SendsGarbage, Trick::NeverReads, Trick::AnswersTwice, Trick::ImitatesAVerdict, Trick::ParksUnasked];
    join_all(tricks.map(async |trick| {
        let rogue = rogue(&up, trick).await;
        let reply = rogue.app.visitor.post("/").await;
        assert!(matches!(reply.outcome(), (503, "unavailable") | (502, "outcome_unknown")), "{trick:?}: {reply:?}");
    }))
    .await;
    for unmoved in ["hatchway_route_repairs_total", "hatchway_tunnel_resumes_total", "hatchway_streams_parked"] {
        assert_eq!(up.metric("proxy", unmoved, &[]).await, 0.0, "{unmoved}");
    }
    neighbour.finish(&up).await;
}

#[tokio::test]
async fn a_guest_that_breaks_each_link_keeps_neither_netgtw_nor_control_busy() {
    let up = up().await;
    let rogue = rogue(&up, Trick::BreaksEachLink).await;
    let started = std::time::Instant::now();
    join_all((0..200).map(async |number| {
        tokio::time::sleep(std::time::Duration::from_millis(10 * number)).await;
        assert_eq!(rogue.app.visitor.post("/").await.outcome(), (503, "unavailable"));
    }))
    .await;
    let (events, took) = (up.operator.events(0, false).await.unwrap().items, started.elapsed().as_millis() as u64);
    assert!(rogue.count.load(Relaxed) <= 3 + took / 100, "{:?} links in {took} ms", rogue.count);
    assert!(events.iter().filter(|event| event.kind == EventKind::LinkLost).count() as u64 <= 2 + took / 5000);
}

#[tokio::test]
async fn a_guest_that_floods_frames_or_tiny_writes_or_never_answers_harms_no_other() {
    let up = up_with(&[("MAX_TUNNELS", "32")]).await;
    let neighbour = Neighbour::start(&up).await;
    let frames = rogue(&up, Trick::FloodsFrames).await;
    let tiny = rogue(&up, Trick::FloodsTinyWrites).await;
    let _unread = join_all((0..20).map(|_| tiny.app.visitor.upgraded("/"))).await;
    until("both have flooded", async || {
        neighbour.is_well(&up).await;
        frames.count.load(Relaxed) >= 1_000_000 && tiny.count.load(Relaxed) >= 300_000
    })
    .await;

    let silent = rogue(&up, Trick::NeverAnswers).await;
    let waiting = futures_util::future::select_all((0..33).map(|_| Box::pin(silent.app.visitor.get("/"))));
    assert_eq!(waiting.await.0.outcome(), (429, "over_limit"));
    assert!(limit_reached(&up, "worker-1", "max_tunnels").await);
    neighbour.finish(&up).await;
}

#[tokio::test]
async fn a_guest_that_lies_when_parking_delays_a_drain_only_to_its_deadline_and_gets_two_windows_of_filler() {
    let up = up_with(&[("DRAIN_DEADLINE", "3s")]).await;
    let neighbour = Neighbour::start(&up).await;
    let Rogue { app, _running, .. } = rogue(&up, Trick::OnlySaysItParked).await;
    let mut client = app.visitor.upgraded("/").await;
    let drained = up.orchestrator.drain(&app.id, 1, None).await.unwrap();
    assert_eq!((drained.confirmed, drained.reset), (false, 1));
    _ = soon("its stream to end", client.read_to_end(&mut Vec::new())).await;

    let Rogue { app, registration, count, _running } = rogue(&up, Trick::ClaimsAnEndlessBacklog).await;
    let mut client = app.visitor.upgraded("/").await;
    assert!(up.orchestrator.drain(&app.id, 1, None).await.unwrap().confirmed);
    up.orchestrator.register(&app.id, &Registration { replaces: 1, ..registration }).await.unwrap();
    client.write_all(b"!").await.unwrap();
    until("the byte comes, behind the filler", async || count.load(Relaxed) > MAX_BACKLOG as u64).await;
    neighbour.finish(&up).await;
    assert_eq!(count.load(Relaxed), MAX_BACKLOG as u64 + 1);
}

#[tokio::test]
async fn an_app_that_sends_garbage_answers_twice_or_never_spoils_no_other_request() {
    let up = up_with(&[("RESPONSE_TIMEOUT", "3s")]).await;
    let (neighbour, app) = (Neighbour::start(&up).await, up.app("unruly").await);
    let twice = "HTTP/1.1 200 OK|Content-Length: 3||oneHTTP/1.1 200 OK|Content-Length: 3||two";
    let verdict = r#"HTTP/1.1 409 No|Hatchway-Error: stale_execution|Hatchway-Message: {"rejected":"key_revoked"}|Content-Length: 0||"#;
    let mut connection = app.visitor.connect(Version::HTTP_11).await;
    for (say, outcome) in
        [("garbage||", (502, "bad_gateway")), (twice, (200, "")), (verdict, (409, "")), ("", (504, "timeout"))]
    {
        let request = connection.request("GET", "/say-and-hold").header("x-say", say);
        assert_eq!(connection.exchange(request, full("")).await.unwrap().outcome(), outcome, "{say}");
        if say != verdict {
            assert_eq!(connection.get("/").await.text(), "unruly", "after {say}");
        }
    }
    assert_eq!(up.metric("proxy", "hatchway_route_repairs_total", &[]).await, 0.0);
    neighbour.finish(&up).await;
}
