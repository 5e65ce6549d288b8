//! What takes a real VM, other users or namespaces. `make test-vm` builds the VM, and runs this as root.

mod evidence;
mod vsock;

use hatchway_api::event::EventKind;
use hatchway_api::peer::ReceiverRole;
use hatchway_testkit::process::{self, Started};
use hatchway_testkit::vm::{Commons, NETGTW_USER, as_user};
use hatchway_testkit::{Programs, Up, until};
use serde_json::Value;

async fn up() -> (Up, Commons) {
    let up = Up::start(Programs::beside(env!("CARGO_BIN_EXE_hatchway")), &[], &[]).await;
    let commons = Commons::new(&up);
    (up, commons)
}

/// The start of a command line for a netgtw with the least privilege that works.
fn least_privilege() -> Vec<String> {
    [&as_user(NETGTW_USER)[..], &["--inh-caps=+sys_ptrace".into(), "--ambient-caps=+sys_ptrace".into()]].concat()
}

/// A worker that is started through the command line `through`.
async fn worker(up: &Up, commons: &Commons, name: &str, through: &[String]) -> Started {
    let mut flags = up.receiver_flags(ReceiverRole::Netgtw, name).await;
    let token = commons.install(flags["join-token-file"].as_ref(), &format!("{name}.join"));
    flags.extend(
        [("join-token-file", token), ("state-dir", commons.path(name))]
            .map(|(flag, path)| (flag, path.display().to_string())),
    );
    let mut command = process::command(&through[0]);
    command.args(&through[1..]).arg(commons.path("hatchway")).arg("netgtw");
    command.args(flags.iter().map(|(flag, value)| format!("--{flag}={value}")));
    Started::ready::<Value>(&mut command, &up.path(&format!("{name}.log"))).await.0
}

async fn await_event(up: &Up, kind: EventKind) {
    let happened = async || up.orchestrator.events(0, false).await.unwrap().items.iter().any(|it| it.kind == kind);
    until("control is told", happened).await;
}
