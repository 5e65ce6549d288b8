//! The processes of one local sandbox: a guest that stands in the VMM's place, and a bridge for each activation.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use hatchway_api::sandbox::{Sandbox, Spec};
use hatchway_api::secret::random_hex;
use hatchway_node::files;
use hatchway_policy::record::Endpoint;
use hatchway_policy::{Activation, SandboxId};
use tokio::time::{Instant, sleep};

use crate::processes::{Process, Processes};
use crate::{Network, network, tree};

pub const DEMO: &str = "demo";
/// How long an app is waited for to listen, so that the first request finds it.
const LISTEN_LIMIT: Duration = Duration::from_secs(10);

/// What the driver reads from a sandbox's `spec`.
pub fn spec(command: &[String]) -> Spec {
    Spec::from_iter([("command".to_owned(), command.into())])
}

pub fn find(program: &str, dir: &Path) -> Result<()> {
    let found = which::which_in(program, std::env::var_os("PATH"), dir);
    found.map(drop).map_err(|_| anyhow!("there is no command {program:?}; check its spelling, or give its full path"))
}

pub struct Guest {
    pub process: Process,
    socket: PathBuf,
}

impl Guest {
    pub async fn start(processes: &Arc<Processes>, sandbox: &Sandbox, network: Network) -> Result<Self> {
        let app = sandbox.spec.get("command").cloned().map(serde_json::from_value::<Vec<String>>).transpose();
        let app = app.context("the spec's command is not a list of strings")?.unwrap_or_default();
        let dir = match sandbox.id.as_str() {
            DEMO => std::env::current_dir()?,
            _ => processes.directory.sandbox(&sandbox.id),
        };
        files::make_dir(&dir)?;
        app.first().map(|program| find(program, &dir)).transpose()?;

        let socket = processes.directory.run(&format!("{}.guest", sandbox.id));
        // For the command alone: the guest is given them by its gateway, and must not take them as its settings.
        let variables = sandbox.env.iter().map(|(name, value)| format!("{name}={value}"));
        let with_variables = ["env".into(), "--".into()]
            .into_iter()
            .chain(variables)
            .filter(|_| !app.is_empty() && !sandbox.env.is_empty());
        let with_variables: Vec<String> = with_variables.collect();
        let mut command = processes.command("guest");
        command
            .arg("--socket")
            .arg(&socket)
            .args(["--workdir", ".", "--"])
            .args(with_variables)
            .args(app)
            .current_dir(dir);
        // Among them may be an API key.
        let is_ours = |name: &[u8]| name.starts_with(b"HATCHWAY_") || name.starts_with(b"E2B_");
        for (name, _) in std::env::vars_os().filter(|(name, _)| is_ours(name.as_encoded_bytes())) {
            command.env_remove(name);
        }
        if network == Network::Isolated {
            network::isolate(&mut command);
        }
        let log = format!("sandbox-{}", sandbox.id);
        let log = Some(log.as_str()).filter(|_| sandbox.id.as_str() != DEMO);
        Ok(Self { process: processes.start(command, sandbox.id.as_str(), log).await?, socket })
    }

    /// Waits until the app listens on one of `ports`, or on any if none is given, and says which.
    pub async fn await_listener(&self, ports: &[u16], limit: Option<Duration>) -> Option<u16> {
        let deadline = Instant::now() + limit.unwrap_or(LISTEN_LIMIT);
        loop {
            let found =
                tree::listening(self.process.pid)?.into_iter().find(|port| ports.is_empty() || ports.contains(port));
            if found.is_some() || Instant::now() >= deadline {
                return found;
            }
            sleep(Duration::from_millis(10)).await;
        }
    }
}

pub struct Bridge {
    pub process: Process,
    pub activation: Activation,
    pub endpoint: Endpoint,
}

impl Bridge {
    /// With a new activation, unless one is given.
    pub async fn start(
        processes: &Arc<Processes>,
        id: &SandboxId,
        guest: &Guest,
        activation: Option<Activation>,
    ) -> Result<Self> {
        let activation = activation.map_or_else(|| random_hex(8).parse(), Ok)?;
        let socket = processes.directory.run(&format!("{activation}.bridge"));
        let mut command = processes.command("bridge");
        command.args(["--sandbox", id.as_str(), "--activation", activation.as_str()]);
        command.arg("--socket").arg(&socket).arg("--vsock").arg(&guest.socket);
        command.arg("--vmm-pid").arg(guest.process.pid.to_string());
        let text =
            |path: &Path| path.to_str().map(String::from).with_context(|| format!("{} is not UTF-8", path.display()));
        let bridge_user = nix::unistd::geteuid().as_raw();
        let endpoint =
            Endpoint { bridge_socket: text(&socket)?, bridge_user, vmm_executable: text(&processes.executable)? };
        Ok(Self { process: processes.start(command, id.as_str(), Some("bridges")).await?, activation, endpoint })
    }

    pub async fn stop(self) {
        self.process.stop().await;
        _ = std::fs::remove_file(&self.endpoint.bridge_socket);
    }
}
