//! Sandboxes that a test orchestrates by hand, so that it can leave a predecessor alive or register a wrong thing.

use std::path::PathBuf;
use std::sync::Arc;

use crate::process::{self, Started};
use crate::{App, Up, free_port};
use hatchway_api::execution::{Registered, Registration};
use hatchway_api::operator::NewJoinToken;
use hatchway_api::peer::ReceiverRole;
use hatchway_api::sandbox::NewSandbox;
use hatchway_api::secret::random_hex;
use hatchway_client::Client;
use hatchway_node::{Node, ReceiverSettings, files};
use hatchway_policy::profile::OpenPort;
use hatchway_policy::record::Endpoint;
use hatchway_policy::{Name, Profile, Substrate};
use serde_json::Value;

/// Its guests all dial one witness, which tells them apart by their process ids.
pub struct Manual {
    pub app: App,
    _witness: Started,
}

impl Manual {
    pub async fn create(up: &Up, id: &str) -> Self {
        let (ports, socket) = ([free_port(), free_port()], up.path(&format!("{id}.witness")));
        let command = up.witness(id, ports, &socket);
        let (witness, _) =
            Started::ready::<Value>(process::command(&command[0]).args(&command[1..]), &up.path("witness.log")).await;
        let listed = Profile(Some(vec![OpenPort { port: ports[0], protocols: None }]));
        let new = NewSandbox { id: Some(id.parse().unwrap()), ports: listed, ..NewSandbox::default() };
        up.orchestrator.create_sandbox(&new).await.unwrap();
        Self { app: up.reach(id, ports, socket).await, _witness: witness }
    }

    /// Boots a guest and registers it.
    pub async fn launch(&self, up: &Up, worker: &str) -> Launch {
        let launch = Launch::boot(up, self.app.id.as_str(), &[]).await;
        self.register(up, &launch, worker).await;
        launch
    }

    /// In place of whichever generation is current.
    pub async fn register(&self, up: &Up, launch: &Launch, worker: &str) -> Registered {
        let registration = launch.registration(up, self.app.show().await.generation, worker);
        up.orchestrator.register(&self.app.id, &registration).await.unwrap()
    }

    /// How many requests to `/dialler` came through this launch's guest.
    pub async fn requests_through(&self, launch: &Launch) -> u64 {
        self.app.tally().await.by_dialler.get(&launch.guest.pid()).copied().unwrap_or_default()
    }
}

/// Joins as any receiver does, under the name of `dir`, and does not follow the feed.
pub async fn join(
    operator: &Client,
    control: &str,
    dir: PathBuf,
    role: ReceiverRole,
    address: Option<String>,
) -> Arc<Node> {
    let name: Name = dir.file_name().unwrap().to_str().unwrap().parse().unwrap();
    let (new, file) = (NewJoinToken { role, name: Some(name.clone()), ttl: None }, dir.with_extension("join"));
    files::write_secret(&file, &operator.create_join_token(&new).await.unwrap().token).unwrap();
    let settings = ReceiverSettings {
        control: control.into(),
        name,
        dir,
        join_token_file: Some(file),
        service_account_token_file: None,
        control_ca_file: None,
        metrics: "127.0.0.1:0".parse().unwrap(),
    };
    Node::start(&settings, role, address).await.unwrap()
}

/// A guest and its bridge.
pub struct Launch {
    pub guest: Started,
    pub bridge: Started,
    pub activation: String,
    pub guest_socket: PathBuf,
}

impl Launch {
    pub async fn boot(up: &Up, sandbox: &str, command: &[&str]) -> Self {
        let activation = random_hex(6);
        let guest_socket = up.path(&format!("{activation}.guest"));
        let mut guest = up.command(&["guest", "--socket", guest_socket.to_str().unwrap(), "--"]);
        let (guest, _) = Started::ready::<Value>(guest.args(command), &up.path("guest.log")).await;
        let bridge = start_bridge(up, sandbox, &activation, guest.pid()).await;
        Self { guest, bridge, activation, guest_socket }
    }

    pub async fn restart_bridge(&mut self, up: &Up, sandbox: &str) {
        self.bridge.interrupt();
        self.bridge = start_bridge(up, sandbox, &self.activation, self.guest.pid()).await;
    }

    pub fn registration(&self, up: &Up, replaces: u64, worker: &str) -> Registration {
        let endpoint = Endpoint {
            bridge_socket: up.path(&format!("{}.bridge", self.activation)).display().to_string(),
            bridge_user: nix::unistd::geteuid().as_raw(),
            vmm_executable: up.programs.hatchway.display().to_string(),
        };
        let (worker, activation) = (worker.parse().unwrap(), self.activation.parse().unwrap());
        Registration {
            replaces,
            worker,
            substrate: Substrate::Process,
            activation,
            endpoint,
            owner: None,
            forked_from: None,
        }
    }
}

pub async fn start_bridge(up: &Up, sandbox: &str, activation: &str, vmm: i32) -> Started {
    let mut bridge =
        up.command(&["bridge", "--sandbox", sandbox, "--activation", activation, "--vmm-pid", &vmm.to_string()]);
    bridge.arg("--socket").arg(up.path(&format!("{activation}.bridge")));
    bridge.arg("--vsock").arg(up.path(&format!("{activation}.guest")));
    Started::ready::<Value>(&mut bridge, &up.path("bridge.log")).await.0
}
