//! A real guest, over real VSOCK.

use futures_util::{StreamExt, stream};
use hatchway_api::event::EventKind;
use hatchway_testkit::pattern::Pattern;
use hatchway_testkit::process::{Signal, signal};
use hatchway_testkit::vm::Vm;
use hatchway_testkit::web::{BOTH, close_code, echo};
use hatchway_testkit::{soon, until};
use hatchway_tunnel::hello::GUEST_PORT;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::{await_event, least_privilege, up, worker};

#[tokio::test]
async fn a_jailed_vm_serves_https_and_two_thousand_connections_and_half_closes() {
    let (up, commons) = up().await;
    let _worker = worker(&up, &commons, "least", &least_privilege()).await;
    let (app, vm) = (Vm::sandbox(&up, "real").await, Vm::boot(&up, &commons, "real").await);
    assert!(vm.socket.as_os_str().len() > 108);
    vm.register(&up, &app, "least").await.unwrap();

    for version in BOTH {
        let mut connection = app.visitor.connect(version).await;
        assert_eq!(connection.get("/").await.text(), "vm");
        let download = connection.get("/download/5000000").await.body;
        assert_eq!((download.len(), Pattern::default().check(&download).ok()), (5_000_000, Some(())));
    }
    assert_eq!(app.visitor.to_port(app.second_port).get("/").await.text(), "vm");

    let mut sockets: Vec<_> = stream::iter(0..2000).map(|_| app.visitor.websocket()).buffered(50).collect().await;
    assert!(app.visitor.get("/tally").await.json()["open"].as_u64().unwrap() > 2000);
    for socket in &mut sockets {
        echo(socket, "one of many").await.unwrap();
    }
    drop(sockets);

    // The app ends its half, and goes on reading. Then the client ends its own, which the app needs to count it.
    let mut client = app.visitor.upgraded("/bytes/only-listen").await;
    assert_eq!(soon("the end of the app's half", client.read(&mut [0])).await.unwrap(), 0);
    client.write_all(&Pattern::default().take(60_000)).await.unwrap();
    client.shutdown().await.unwrap();
    until("it is counted", async || app.visitor.get("/tally").await.json()["uploads_whole"] == 1).await;

    assert_eq!(app.visitor.get(&format!("/vsock/{GUEST_PORT}")).await.text(), "closed", "a link from inside");
    assert_eq!(app.visitor.get("/vsock/4997").await.text(), "refused", "so that was the guest's own refusal");
}

#[tokio::test]
async fn a_websocket_survives_drain_stop_continue_and_another_worker_whatever_is_installed_meanwhile() {
    let (up, commons) = up().await;
    let (app, mut vm) = (Vm::sandbox(&up, "moved").await, Vm::boot(&up, &commons, "moved").await);
    vm.register(&up, &app, "worker-1").await.unwrap();
    let mut socket = app.visitor.websocket().await;
    for (generation, worker) in [(1, "worker-2"), (2, "worker-1"), (3, "worker-1")] {
        echo(&mut socket, "before").await.unwrap();
        let drained = up.orchestrator.drain(&app.id, generation, None).await.unwrap();
        assert_eq!((drained.confirmed, drained.reset), (true, 0));
        vm.tell("stop").await;
        for name in ["vmm", "hatchway"] {
            if generation == 1 {
                commons.install("/bin/true".as_ref(), name);
            }
        }
        let continued = async {
            until("the request is held", async || up.metric("proxy", "hatchway_requests_held", &[]).await == 1.0).await;
            vm.tell("cont").await;
            vm.register(&up, &app, worker).await.unwrap();
        };
        let (held, echoed, ()) =
            tokio::join!(app.visitor.post("/"), echo(&mut socket, "sent while stopped"), continued);
        assert_eq!((held.generation(), echoed.ok()), (generation + 1, Some(())));
    }
    // A new link is checked against the pins.
    up.end_part("worker-1", Signal::SIGTERM).await;
    echo(&mut socket, "after").await.unwrap();
}

#[tokio::test]
async fn a_frozen_vm_costs_a_clear_error_a_killed_one_ends_its_streams_and_its_heir_gets_nothing() {
    let (up, commons) = up().await;
    let (app, vm) = (Vm::sandbox(&up, "mortal").await, Vm::boot(&up, &commons, "mortal").await);
    vm.register(&up, &app, "worker-1").await.unwrap();

    // Not QEMU's own `stop`: the device does not survive traffic while it is stopped.
    signal(vm.qemu.pid(), Signal::SIGSTOP);
    assert_eq!(app.visitor.post("/").await.outcome(), (503, "unavailable"));
    assert!(vm.register(&up, &app, "worker-2").await.unwrap_err().to_string().contains("is the VM paused?"));
    signal(vm.qemu.pid(), Signal::SIGCONT);
    assert_eq!(app.visitor.post("/").await.generation(), 1);

    let mut socket = app.visitor.websocket().await;
    signal(vm.vmm_pid, Signal::SIGKILL);
    // Sooner than the link's pings could find it.
    let closed = tokio::time::timeout(std::time::Duration::from_secs(4), close_code(&mut socket)).await;
    assert_eq!(closed, Ok(Some(1012)));
    await_event(&up, EventKind::VmmExited).await;
    drop(vm);

    let heir = Vm::boot(&up, &commons, "mortal").await;
    assert_eq!(app.visitor.post("/").await.outcome(), (502, "endpoint_unverified"));
    heir.register(&up, &app, "worker-1").await.unwrap();
    assert_eq!(app.visitor.get("/tally").await.json()["requests"], 1, "only this one has reached it");
}

#[tokio::test]
async fn the_e2b_sdk_runs_processes_and_works_on_files_as_each_user_and_on_a_full_disk() {
    let (up, commons) = up().await;
    let (app, vm) = (Vm::sandbox(&up, "agent").await, Vm::boot(&up, &commons, "agent").await);
    vm.register(&up, &app, "worker-1").await.unwrap();
    let mut sdk = std::process::Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/target/venv/bin/python"));
    sdk.args([concat!(env!("CARGO_MANIFEST_DIR"), "/tests/outside/e2b_sdk.py"), "in_a_vm", "agent"]);
    let said = sdk.envs(up.variables().await).output().unwrap();
    assert_eq!(said.stdout, b"passed\n", "{}", String::from_utf8_lossy(&said.stderr));

    std::fs::write(up.path("large"), vec![0; 3 << 20]).unwrap();
    let refused = up.run(&["cp", up.path("large").to_str().unwrap(), "agent:/small/file"]).await;
    assert!(String::from_utf8(refused.stderr).unwrap().contains("/small/file: No space left"));
    assert_eq!(up.say(&["exec", "agent", "--user", "user", "--", "cat", "/small/file"]).await, "old");
}
