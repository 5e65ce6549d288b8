//! That the socket behind a record leads to the execution in it.

use hatchway_api::Code;
use hatchway_api::event::EventKind;
use hatchway_api::execution::{ExecutionUpdate, Registration};
use hatchway_testkit::process::{self, Signal, Started, signal};
use hatchway_testkit::web::{close_code, echo};
use hatchway_testkit::{Up, found, until};

use crate::up;
use hatchway_testkit::manual::{Launch, Manual, start_bridge};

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
    launch.guest = Started::ready::<serde_json::Value>(&mut heir, &up.path("guest.log")).await.0;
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

/// Puts a VMM with a trick between a launch's bridge and its guest.
async fn stand_in(up: &Up, launch: &mut Launch, sandbox: &str, trick: &[&str]) -> (Started, Registration) {
    let inner = launch.guest_socket.with_extension("inner");
    std::fs::rename(&launch.guest_socket, &inner).unwrap();
    let mut vmm = process::command(&up.programs.witness[0]);
    vmm.arg("stand-in").arg(&launch.guest_socket).arg(trick[0]).arg(inner).args(&trick[1..]);
    let (vmm, _) = Started::ready::<serde_json::Value>(&mut vmm, &up.path("vmm.log")).await;
    launch.bridge.interrupt();
    launch.bridge = start_bridge(up, sandbox, &launch.activation, vmm.pid()).await;
    let mut registration = launch.registration(up, 0, "worker-1");
    registration.endpoint.vmm_executable.clone_from(&up.programs.witness[0]);
    (vmm, registration)
}

#[tokio::test]
async fn a_listener_that_the_vmm_has_passed_to_another_process_is_refused() {
    let up = up().await;
    let (manual, mut launch) = (Manual::create(&up, "passed").await, Launch::boot(&up, "passed", &[]).await);
    let (vmm, registration) = stand_in(&up, &mut launch, "passed", &["hand-over"]).await;
    let refusal = up.orchestrator.register(&manual.app.id, &registration).await.unwrap_err();
    process::family(vmm.pid()).into_iter().for_each(|pid| signal(pid, Signal::SIGKILL));
    assert!(refusal.to_string().contains("vmm_socket:"), "{refusal}");
}

#[tokio::test]
async fn a_vmm_that_has_become_another_program_is_refused() {
    let up = up().await;
    let (manual, mut launch) = (Manual::create(&up, "changed").await, Launch::boot(&up, "changed", &[]).await);
    let other = up.path("other");
    assert!(process::command("cp").arg(&up.programs.witness[0]).arg(&other).status().unwrap().success());
    let (vmm, registration) = stand_in(&up, &mut launch, "changed", &["exec", other.to_str().unwrap()]).await;
    up.orchestrator.register(&manual.app.id, &registration).await.unwrap();
    assert_eq!(manual.app.visitor.post("/").await.generation(), 1);

    let worker = up.part("worker-1").pid;
    signal(up.process.pid(), Signal::SIGSTOP);
    signal(worker, Signal::SIGKILL);
    let runs = || std::fs::read_link(format!("/proc/{}/exe", vmm.pid())).unwrap();
    until("it runs the other", async || runs() == other).await;
    signal(up.process.pid(), Signal::SIGCONT);
    until("it is refused", async || manual.app.visitor.post("/").await.outcome() == (502, "endpoint_unverified")).await;
    assert!(up.metric("worker-1", "hatchway_admissions_total", &["\"bridge\"", "vmm_executable"]).await >= 1.0);
    assert_eq!(manual.app.tally().await.requests, 1);
}

#[tokio::test]
async fn a_bridge_starts_its_vmm_waits_for_it_to_listen_and_shares_its_fate() {
    let up = up().await;
    let manual = Manual::create(&up, "child").await;
    let mut launch = Launch::boot(&up, "child", &[]).await;
    let start = async |launch: &mut Launch| {
        launch.guest.interrupt();
        launch.bridge.interrupt();
        let mut bridge = up.command(&["bridge", "--sandbox", "child", "--activation", &launch.activation]);
        bridge
            .arg("--socket")
            .arg(launch.guest_socket.with_extension("bridge"))
            .arg("--vsock")
            .arg(&launch.guest_socket);
        bridge.args(["--", "sh", "-c", r#"sleep 0.3; exec "$0" guest --socket "$1""#]);
        bridge.arg(&up.programs.hatchway).arg(&launch.guest_socket);
        launch.bridge = Started::ready::<serde_json::Value>(&mut bridge, &up.path("bridge.log")).await.0;
        manual.register(&up, launch, "worker-1").await;
        assert_eq!(manual.app.visitor.get("/").await.text(), "child");
        process::family(launch.bridge.pid())[1]
    };
    let vmm = start(&mut launch).await;
    assert!(launch.bridge.interrupt() && !process::is_alive(vmm));
    signal(start(&mut launch).await, Signal::SIGKILL);
    until("the bridge exits", async || !process::is_alive(launch.bridge.pid())).await;
    assert!(!launch.bridge.interrupt(), "it reports its VMM's failure");
}

#[tokio::test]
async fn the_guest_reaps_what_its_command_leaves_behind() {
    let up = up().await;
    let done = up.path("done");
    let script = r#"(sleep 0.1 &); (sleep 0.2; touch "$0") &"#;
    let launch = Launch::boot(&up, "reaped", &["sh", "-c", script, done.to_str().unwrap()]).await;
    until("no child is left, dead or alive", async || done.exists() && process::family(launch.guest.pid()).len() == 1)
        .await;
}
