//! Control, the proxy and the netgtw. Each is started again when it dies, at the same addresses.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use hatchway_api::operator::NewJoinToken;
use hatchway_api::peer::ReceiverRole;
use hatchway_client::Client;
use hatchway_node::files;
use hatchway_policy::{Name, SandboxId};
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

use crate::processes::{Process, Processes};
use crate::{DOMAIN, Settings};

const ANY_PORT: &str = "127.0.0.1:0";
/// Between one start and the next.
const RESTART_SPACING: Duration = Duration::from_millis(250);

/// Returns its URL.
pub async fn start_control(processes: &Arc<Processes>) -> Result<String> {
    let flags = [("state-dir", processes.directory.control().into()), ("listen", ANY_PORT.into())];
    let part = Part::start(processes, Plan::new("control", "control", flags)).await?;
    Ok(format!("https://{}", part.address("listen")?))
}

/// Returns where it serves HTTPS and HTTP.
pub async fn start_proxy(
    processes: &Arc<Processes>,
    operator: &Client,
    control: &str,
    settings: &Settings,
) -> Result<(SocketAddr, SocketAddr)> {
    let directory = &processes.directory;
    let name = "proxy".parse()?;
    let mut plan =
        Plan::receiver(processes, operator, control, ReceiverRole::Proxy, &name, directory.receiver("proxy")).await?;
    plan.set([
        ("domain", DOMAIN.into()),
        // No other proxy would take its clients meanwhile.
        ("shutdown-delay", "0s".into()),
        ("shutdown-deadline", "0s".into()),
        ("https", settings.https.to_string().into()),
        ("http", settings.http.to_string().into()),
        ("cert-file", directory.tls("cert.pem").into()),
        ("key-file", directory.tls("key.pem").into()),
    ]);
    let part = Part::start(processes, plan).await?;
    Ok((part.address("https")?, part.address("http")?))
}

pub async fn start_netgtw(
    processes: &Arc<Processes>,
    orchestrator: &Client,
    control: &str,
    name: &Name,
    only: Option<&SandboxId>,
) -> Result<Part> {
    let directory = &processes.directory;
    let dir = if only.is_some() { directory.run(name.as_str()) } else { directory.receiver(name.as_str()) };
    let mut plan = Plan::receiver(processes, orchestrator, control, ReceiverRole::Netgtw, name, dir).await?;
    plan.set([("listen", ANY_PORT.into())]);
    if let Some(id) = only {
        plan.set([("only", id.as_str().into())]);
        plan.log = format!("netgtw-{id}");
    }
    Part::start(processes, plan).await
}

struct Plan {
    role: &'static str,
    name: String,
    log: String,
    flags: BTreeMap<String, OsString>,
}

impl Plan {
    fn new<const N: usize>(role: &'static str, name: &str, flags: [(&str, OsString); N]) -> Self {
        let mut plan = Self { role, name: name.into(), log: name.into(), flags: BTreeMap::new() };
        plan.set([("metrics", ANY_PORT.into())]);
        plan.set(flags);
        plan
    }

    async fn receiver(
        processes: &Processes,
        client: &Client,
        control: &str,
        role: ReceiverRole,
        name: &Name,
        dir: PathBuf,
    ) -> Result<Self> {
        let token = client.create_join_token(&NewJoinToken { role, name: Some(name.clone()), ttl: None }).await?.token;
        let file = processes.directory.run(&format!("{name}.join"));
        files::write_secret(&file, &token)?;
        let flags = [
            ("control", control.into()),
            ("name", name.as_str().into()),
            ("state-dir", dir.into()),
            ("join-token-file", file.into()),
        ];
        Ok(Self::new(role.as_str(), name.as_str(), flags))
    }

    fn set<const N: usize>(&mut self, flags: [(&str, OsString); N]) {
        self.flags.extend(flags.map(|(flag, value)| (flag.to_owned(), value)));
    }

    async fn start(&self, processes: &Arc<Processes>) -> Result<Process> {
        let mut command = processes.command(self.role);
        for (flag, value) in &self.flags {
            command.arg(format!("--{flag}")).arg(value);
        }
        processes.start(command, &self.name, Some(&self.log)).await
    }
}

/// Dropped, it goes on until `up` stops.
pub struct Part {
    addresses: BTreeMap<String, SocketAddr>,
    unwanted: CancellationToken,
    supervisor: JoinHandle<()>,
}

impl Part {
    async fn start(processes: &Arc<Processes>, mut plan: Plan) -> Result<Self> {
        let process = plan.start(processes).await?;
        let addresses = process.listening.0.clone();
        plan.flags.extend(addresses.iter().map(|(flag, address)| (flag.clone(), address.to_string().into())));
        let unwanted = processes.stopping.child_token();
        let supervisor = tokio::spawn(supervise(processes.clone(), plan, process, unwanted.clone()));
        Ok(Self { addresses, unwanted, supervisor })
    }

    fn address(&self, flag: &str) -> Result<SocketAddr> {
        self.addresses.get(flag).copied().with_context(|| format!("it did not say where --{flag} is"))
    }

    pub async fn stop(self) {
        self.unwanted.cancel();
        _ = self.supervisor.await;
    }
}

async fn supervise(processes: Arc<Processes>, plan: Plan, mut process: Process, unwanted: CancellationToken) {
    let (mut started, mut spacing) = (Instant::now(), RESTART_SPACING);
    while unwanted.run_until_cancelled(process.exited()).await.is_some() {
        sleep_until(started + spacing).await;
        if unwanted.is_cancelled() {
            return;
        }
        eprintln!("hatchway: {} has exited; starting it again", plan.name);
        started = Instant::now();
        match plan.start(&processes).await {
            Ok(successor) => (process, spacing) = (successor, RESTART_SPACING),
            Err(error) => {
                eprintln!("hatchway: {error:#}");
                spacing = (spacing * 2).min(Duration::from_secs(10));
            }
        }
    }
    process.stop().await;
}
