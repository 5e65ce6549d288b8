//! The refusals that take other users and pid namespaces to bring about. The rest are among the end-to-end tests.

use std::os::unix::fs::PermissionsExt;

use hatchway_api::execution::{ExecutionUpdate, Registration};
use hatchway_testkit::manual::{Launch, Manual};
use hatchway_testkit::process::{self, Signal, Started};
use hatchway_testkit::vm::{NETGTW_USER, VMM_USER, as_user};
use hatchway_testkit::{Up, found, until};
use serde_json::Value;

use crate::{least_privilege, up, worker};

async fn start(up: &Up, through: &[String], script: &str) -> Started {
    let mut command = process::command(&through[0]);
    Started::ready::<Value>(command.args(&through[1..]).args(["sh", "-c", script]), &up.path("started.log")).await.0
}

#[tokio::test]
async fn evidence_that_cannot_be_read_is_a_refusal_that_names_the_permission() {
    let (up, commons) = up().await;
    let manual = Manual::create(&up, "users").await;
    let _workers = (
        worker(&up, &commons, "least", &least_privilege()).await,
        worker(&up, &commons, "less", &as_user(NETGTW_USER)).await,
    );
    let template = Launch::boot(&up, "users", &[]).await.registration(&up, 0, "least");
    let dir = commons.path("").display().to_string();
    std::fs::create_dir(commons.path("jail")).unwrap();
    std::fs::hard_link(commons.path("hatchway"), commons.path("jail/vmm")).unwrap();
    let guest = start(&up, &as_user(VMM_USER), &format!("exec {dir}/jail/vmm guest --socket {dir}/v.sock")).await;
    std::fs::set_permissions(commons.path("jail"), PermissionsExt::from_mode(0o700)).unwrap();

    let register = async |through: &[String], flags: &str, worker: &str| {
        let bridge = format!(
            "exec {dir}/hatchway bridge --sandbox users --activation a --socket {dir}/b.sock --vsock {dir}/v.sock \
             --vmm-pid {} {flags}",
            guest.pid()
        );
        _ = std::fs::remove_file(commons.path("b.sock"));
        let _bridge = start(&up, through, &bridge).await;
        let mut registration =
            Registration { worker: worker.parse().unwrap(), activation: "a".parse().unwrap(), ..template.clone() };
        (registration.endpoint.bridge_socket, registration.endpoint.vmm_executable) =
            (format!("{dir}/b.sock"), format!("{dir}/jail/vmm"));
        registration.endpoint.bridge_user = VMM_USER;
        up.orchestrator.register(&manual.app.id, &registration).await.map_err(|refusal| refusal.to_string())
    };
    let (named, mut other_group) = (format!("--netgtw-user {NETGTW_USER}"), as_user(VMM_USER));
    other_group[2] = "--regid=61003".into();
    for (bridge_as, flags, worker, words) in [
        (as_user(VMM_USER), &*named, "less", ["evidence_unreadable:", "CAP_SYS_PTRACE"]),
        (as_user(VMM_USER), "", "least", ["evidence_unreadable:", "--netgtw-user"]),
        (other_group, &*named, "least", ["evidence_unreadable:", "the VMM's user and group"]),
        (as_user(VMM_USER), &*named, "least", ["evidence_unreadable:", "search permission"]),
        (as_user(0), &*named, "worker-1", ["vmm_listener:", "the bridge user 0"]),
    ] {
        let refusal = register(&bridge_as, flags, worker).await.unwrap_err();
        assert!(words.iter().all(|word| refusal.contains(word)), "{refusal}");
    }
    assert_eq!(manual.app.tally().await.connections, 0);
    std::fs::set_permissions(commons.path("jail"), PermissionsExt::from_mode(0o711)).unwrap();
    register(&as_user(VMM_USER), &named, "least").await.unwrap();
    assert_eq!(manual.app.visitor.get("/").await.text(), "users");
}

#[tokio::test]
async fn a_process_that_is_given_the_vmms_id_gets_nothing() {
    let (up, commons) = up().await;
    let manual = Manual::create(&up, "reused").await;
    let namespace = ["unshare", "--pid", "--mount-proc", "--kill-child"].map(String::from);
    let holder = start(&up, &namespace, "trap exit INT; echo {}; while :; do sleep 1; done").await;
    let first = process::family(holder.pid())[1];
    let inside = ["nsenter", "--pid", "--mount", "--target", &first.to_string()].map(String::from);
    let _worker = worker(&up, &commons, "inside", &inside).await;

    let dir = commons.path("").display().to_string();
    let launch = async || {
        // The holder's own forks may take the id first.
        let guest = format!(
            "for _ in 1 2 3 4 5; do echo 4241 > /proc/sys/kernel/ns_last_pid
               sh -c '[ $$ = 4242 ] && exec {dir}/hatchway guest --socket {dir}/v.sock' && break; done"
        );
        let guest = start(&up, &inside, &guest).await;
        let bridge =
            format!("--sandbox reused --activation a --socket {dir}/b.sock --vsock {dir}/v.sock --vmm-pid 4242");
        (guest, start(&up, &inside, &format!("exec {dir}/hatchway bridge {bridge}")).await)
    };
    let (guest, bridge) = launch().await;
    let mut registration = Launch::boot(&up, "reused", &[]).await.registration(&up, 0, "inside");
    (registration.activation, registration.endpoint.bridge_socket) = ("a".parse().unwrap(), format!("{dir}/b.sock"));
    registration.endpoint.vmm_executable = format!("{dir}/hatchway");
    up.orchestrator.register(&manual.app.id, &registration).await.unwrap();
    assert_eq!(manual.app.visitor.post("/").await.generation(), 1);

    process::signal(found("the guest", async || process::family(guest.pid()).get(2).copied()).await, Signal::SIGTERM);
    until("both have gone", async || !process::is_alive(guest.pid()) && !process::is_alive(bridge.pid())).await;
    let _heirs = launch().await;
    // The new bridge is taken on trust, so that only the VMM's start time tells.
    let update = ExecutionUpdate { attempt: Some(2), ..ExecutionUpdate::default() };
    let refusal = up.orchestrator.update_execution(&manual.app.id, 1, &update).await.unwrap_err().to_string();
    assert!(refusal.contains("vmm_process:") && refusal.contains("the VMM is process 4242 "), "{refusal}");
    assert_eq!(manual.app.visitor.post("/").await.outcome(), (502, "endpoint_unverified"));
    assert_eq!(manual.app.tally().await.requests, 1);
    process::signal(first, Signal::SIGKILL);
}
