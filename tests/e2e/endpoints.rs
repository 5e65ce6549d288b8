//! That the socket behind a record leads to the execution in it.

use hatchway_api::Code;
use hatchway_api::event::EventKind;
use hatchway_api::execution::{ExecutionUpdate, Registration};
use hatchway_testkit::process::{Signal, signal};
use hatchway_testkit::web::{close_code, echo};
use hatchway_testkit::{Up, found, until};

use crate::manual::{Launch, Manual, start_bridge};
use crate::up;

async fn happened(up: &Up, kind: EventKind) -> bool {
    up.orchestrator.events(0, false).await.unwrap().items.iter().any(|event| event.kind == kind)
}

#[tokio::test]
async fn a_registration_that_does_not_fit_its_bridge_is_refused_and_leaves_the_predecessor_serving() {
    let up = up().await;
    let manual = Manual::create(&up, "proved").await;
    let (app, _first) = (&manual.app, manual.launch(&up, "worker-1").await);
    let mut socket = app.visitor.websocket().await;
    let (second, foreign) = (Launch::boot(&up, "proved", &[]).await, Launch::boot(&up, "foreign", &[]).await);
    let mut misled = Launch::boot(&up, "proved", &[]).await;
    misled.bridge.interrupt();
    misled.bridge = start_bridge(&up, "proved", &misled.activation, second.guest.pid()).await;

    let with = |launch: &Launch, change: fn(&mut Registration)| {
        let mut registration = launch.registration(&up, 1, "worker-1");
        change(&mut registration);
        registration
    };
    for (registration, reason) in [
        (with(&second, |it| it.endpoint.bridge_user += 1), "bridge_user"),
        (with(&foreign, |_| ()), "bridge_sandbox"),
        (with(&second, |it| it.activation = "another".parse().unwrap()), "bridge_activation"),
        (with(&second, |it| it.endpoint.vmm_executable = "/bin/sh".into()), "vmm_executable"),
        (with(&misled, |_| ()), "vmm_listener"),
        (with(&second, |it| it.endpoint.bridge_socket += "-missing"), "unreachable"),
    ] {
        let refusal = up.orchestrator.register(&app.id, &registration).await.unwrap_err();
        assert_eq!(refusal.code(), Some(Code::EndpointUnverified));
        assert!(refusal.to_string().contains(&format!("{reason}:")), "{refusal}");
        assert_eq!(up.metric("worker-1", "hatchway_admissions_total", &["\"bridge\"", reason]).await, 1.0);
    }
    echo(&mut socket, "undisturbed").await.unwrap();
    assert_eq!(app.visitor.get("/").await.generation(), 1);
    assert_eq!(manual.register(&up, &second, "worker-1").await.execution.generation, 8, "no generation is reused");
}

#[tokio::test]
async fn another_process_at_a_pinned_path_gets_nothing() {
    let up = up().await;
    let manual = Manual::create(&up, "pinned").await;
    let (app, mut launch) = (&manual.app, manual.launch(&up, "worker-1").await);
    let attempt = async |attempt| {
        up.orchestrator
            .update_execution(&app.id, 1, &ExecutionUpdate { attempt: Some(attempt), ..Default::default() })
            .await
    };
    launch.restart_bridge(&up, "pinned").await;
    up.end_part("worker-1", Signal::SIGKILL).await;
    assert_eq!(app.visitor.post("/").await.outcome(), (502, "endpoint_unverified"));
    attempt(2).await.unwrap();
    let mut socket = app.visitor.websocket().await;

    signal(launch.guest.pid(), Signal::SIGKILL);
    assert_eq!(close_code(&mut socket).await, Some(1012));
    until("control is told", async || happened(&up, EventKind::VmmExited).await).await;
    assert_eq!(app.visitor.post("/").await.outcome(), (503, "unavailable"));

    let mut heir = up.command(&["guest", "--socket", launch.guest_socket.to_str().unwrap()]);
    launch.guest =
        hatchway_testkit::process::Started::ready::<serde_json::Value>(&mut heir, &up.path("guest.log")).await.0;
    launch.restart_bridge(&up, "pinned").await;
    assert_eq!(app.visitor.post("/").await.outcome(), (502, "endpoint_unverified"));
    assert!(attempt(3).await.unwrap_err().to_string().contains("vmm_process"));
    assert_eq!(app.tally().await.connections, 1);
    manual.register(&up, &launch, "worker-1").await;
    assert_eq!(app.visitor.post("/").await.generation(), 2);
}

#[tokio::test]
async fn a_frozen_guest_costs_a_clear_error_and_is_linked_again_when_it_thaws() {
    let up = up().await;
    let manual = Manual::create(&up, "frozen").await;
    let (app, launch) = (&manual.app, manual.launch(&up, "worker-1").await);
    let mut socket = app.visitor.websocket().await;
    signal(launch.guest.pid(), Signal::SIGSTOP);
    assert_eq!(app.visitor.post("/").await.outcome(), (503, "unavailable"));
    assert_eq!(close_code(&mut socket).await, Some(1012));
    until("control is told", async || happened(&up, EventKind::LinkLost).await).await;
    signal(launch.guest.pid(), Signal::SIGCONT);
    assert_eq!(app.visitor.post("/").await.generation(), 1);
    assert_eq!(app.tally().await.requests, 2);
}

#[tokio::test]
async fn a_process_inside_the_sandbox_cannot_open_a_link_to_the_guest() {
    let up = up().await;
    let manual = Manual::create(&up, "inside").await;
    // A bridge that would pass every check, were it not started from inside.
    let script = r#"exec "$0" bridge --sandbox inside --activation a --socket "$1" --vsock "$(tr '\0' '\n' < /proc/$PPID/cmdline | sed -n 4p)" --vmm-pid $PPID"#;
    let inner = up.path("inner.bridge");
    let launch = Launch::boot(
        &up,
        "inside",
        &["sh", "-c", script, up.programs.hatchway.to_str().unwrap(), inner.to_str().unwrap()],
    )
    .await;
    found("the inner bridge listens", async || std::os::unix::net::UnixStream::connect(&inner).ok()).await;
    let mut registration = launch.registration(&up, 0, "worker-1");
    (registration.activation, registration.endpoint.bridge_socket) =
        ("a".parse().unwrap(), inner.display().to_string());
    let refusal = up.orchestrator.register(&manual.app.id, &registration).await.unwrap_err();
    assert!(refusal.to_string().contains("unreachable:"), "{refusal}");
    manual.register(&up, &launch, "worker-1").await;
}

#[tokio::test]
async fn a_worker_that_falls_silent_is_reported_and_so_is_its_return() {
    let up = up().await;
    signal(up.part("worker-2").pid, Signal::SIGSTOP);
    until("it is lost", async || happened(&up, EventKind::WorkerLost).await).await;
    assert!(up.say(&["status"]).await.contains("last seen"));
    signal(up.part("worker-2").pid, Signal::SIGCONT);
    until("it is back", async || happened(&up, EventKind::WorkerBack).await).await;
}
