//! What `hatchway up` runs: the processes of a deployment, on loopback and with every check on, and a driver that
//! stands in for an orchestrator. The driver uses only control's public API.
//!
//! Start at [`Up::start`]. `driver` is the orchestrator, and `sandbox` the processes of one local sandbox.

mod certificate;
mod directory;
mod driver;
mod hook;
mod network;
pub mod page;
mod parts;
mod processes;
mod sandbox;
mod tree;

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use hatchway_api::operator::{NewApiKey, Role};
use hatchway_api::sandbox::{NewSandbox, SandboxUpdate, Spec};
use hatchway_api::token::NewToken;
use hatchway_api::{Code, Secret};
use hatchway_client::Client;
use hatchway_node::{files, listen};
use hatchway_policy::profile::{OpenPort, parse_service_port};
use hatchway_policy::{OperatorPolicy, Profile, SandboxId};

use crate::directory::Directory;
pub use crate::directory::{Running, control_dir};
use crate::driver::Driver;
pub use crate::processes::ProcessInfo;
use crate::processes::Processes;
pub use crate::sandbox::spec;

const DOMAIN: &str = "hatchway.localhost";
const DEMO_TOKEN_LIFE: Duration = Duration::from_secs(24 * 3600);

#[derive(Debug, Clone, clap::Args)]
pub struct Settings {
    /// Where HTTPS is served. Port 0 picks a free one
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8443")]
    pub https: SocketAddr,
    /// Where plain HTTP is served. Port 0 picks a free one
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8080")]
    pub http: SocketAddr,
    /// The port that COMMAND listens on
    #[arg(long, value_name = "N", value_parser = parse_service_port)]
    pub port: Option<u16>,
    #[arg(long, value_enum, default_value_t)]
    pub netgtw: Netgtw,
    #[arg(long, value_enum, default_value_t)]
    pub network: Network,
    /// What the sandbox `demo` runs [default: a small built-in page]
    #[arg(last = true)]
    pub command: Vec<String>,
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Netgtw {
    /// Two netgtw, each serving many sandboxes, as on plain hosts
    #[default]
    PerHost,
    /// One netgtw for each execution, as in Kubernetes
    PerSandbox,
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Network {
    /// Each sandbox has a loopback of its own, and no outside network
    #[default]
    Isolated,
    /// Sandboxes share this machine's network, and only listed ports are open
    Host,
}

/// Owns every process that it starts. [`Up::stop`] must be called, however far [`Up::start`] got.
pub struct Up {
    directory: Arc<Directory>,
    processes: Arc<Processes>,
    _claim: std::fs::File,
}

/// What there is to tell the user.
pub struct Ready {
    pub running: Running,
    pub network: Network,
    /// Where `demo` listens, if it does.
    pub demo_port: Option<u16>,
    pub demo_token: Secret,
    /// For a browser, if it listens.
    pub demo_link: Option<Secret>,
}

impl Up {
    /// Refuses what cannot work before anything is started.
    pub fn prepare(dir: &Path, settings: &Settings) -> Result<Self> {
        if let Some(program) = settings.command.first() {
            sandbox::find(program, &std::env::current_dir()?)?;
        }
        let claim = files::claim_dir(dir)?;
        let _both = (listen::bind(settings.https, "--https")?, listen::bind(settings.http, "--http")?);
        let directory = Arc::new(Directory::prepare(dir)?);
        Ok(Self { processes: Processes::new(directory.clone())?, directory, _claim: claim })
    }

    pub async fn start(&self, settings: &Settings) -> Result<Ready> {
        let Self { directory, processes, .. } = self;
        let network = match settings.network {
            Network::Isolated if network::can_isolate(&processes.executable) => Network::Isolated,
            _ => Network::Host,
        };
        let (port, command) = demo(settings, network, &processes.executable)?;
        let control = parts::start_control(processes).await?;
        let ca = files::read_text(&directory.control_ca())? + &certificate::ensure(directory, DOMAIN)?;
        files::write(&directory.ca(), ca.as_bytes())?;
        let connect = |key: &Path| anyhow::Ok(Client::new(&control, Some(&ca), &files::read_secret(key)?)?);
        let operator = connect(&directory.operator_key())?;
        let policy =
            operator.policy().await.with_context(|| format!("cannot use {}", directory.operator_key().display()))?;
        if policy.shared_network != (network == Network::Host) {
            operator.set_policy(&OperatorPolicy { shared_network: network == Network::Host, ..policy }).await?;
        }
        let orchestrator = match connect(&directory.orchestrator_key()) {
            Ok(client) if client.policy().await.is_ok() => client,
            _ => {
                let issued = operator.create_api_key(&NewApiKey { role: Role::Orchestrator, tenant: None }).await?;
                files::write_secret(&directory.orchestrator_key(), &issued.key)?;
                connect(&directory.orchestrator_key())?
            }
        };

        let starting =
            Driver::start(processes.clone(), orchestrator.clone(), control.clone(), settings.netgtw, network);
        let ((https, http), driver) =
            tokio::try_join!(parts::start_proxy(processes, &operator, &control, settings), starting)?;
        hook::serve(driver.clone(), &orchestrator).await?;

        let id: SandboxId = sandbox::DEMO.parse()?;
        let listed = port.filter(|_| network == Network::Host).map(|port| vec![OpenPort { port, protocols: None }]);
        ensure_demo(&orchestrator, &id, Profile(listed), spec(&command)).await?;
        let demo_port = driver.start_demo(&id, port).await?;
        let ttl = Some(DEMO_TOKEN_LIFE.min(policy.longest_token_life));
        let demo_token = operator.create_token(&id, &NewToken { ttl, ..NewToken::default() }).await?.token;

        let mut demo_link = None;
        if let Some(port) = demo_port {
            let issued = operator.create_token(&id, &NewToken::for_link(port, ttl)).await?;
            demo_link = Some(issued.link("http", &format!("{DOMAIN}:{}", http.port()), port));
        }
        let (ca, api_key_file) = (directory.ca(), directory.operator_key());
        let running = Running { https, http, domain: DOMAIN.into(), ca, control, api_key_file, processes: Vec::new() };
        Ok(Ready { running: processes.publish(running)?, network, demo_port, demo_token, demo_link })
    }

    /// Leaves no process behind.
    pub async fn stop(self) {
        self.processes.stop_all().await;
    }
}

/// The port that `demo` is to listen on, if that is known, and its command.
fn demo(settings: &Settings, network: Network, executable: &Path) -> Result<(Option<u16>, Vec<String>)> {
    let port = match (settings.port, settings.command.is_empty(), network) {
        (None, false, Network::Host) => {
            bail!("sandboxes share this machine's network here, so say with --port where the command listens")
        }
        (port, false, _) => return Ok((port, settings.command.clone())),
        (Some(port), true, _) => port,
        (None, true, Network::Isolated) => 8000,
        (None, true, Network::Host) => std::net::TcpListener::bind("127.0.0.1:0")?.local_addr()?.port(),
    };
    Ok((Some(port), vec![executable.display().to_string(), "page".into(), port.to_string()]))
}

async fn ensure_demo(orchestrator: &Client, id: &SandboxId, ports: Profile, spec: Spec) -> Result<()> {
    let update = SandboxUpdate { ports: Some(ports.clone()), spec: Some(spec.clone()), ..SandboxUpdate::default() };
    match orchestrator.update_sandbox(id, &update).await {
        Err(error) if error.code() == Some(Code::NotFound) => {
            orchestrator
                .create_sandbox(&NewSandbox { id: Some(id.clone()), ports, spec, ..NewSandbox::default() })
                .await?
        }
        updated => updated?,
    };
    Ok(())
}
