//! `hatchway sandbox`.

use std::time::Duration;

use anyhow::Result;
use hatchway_api::sandbox::{Action, NewSandbox, Sandbox, SandboxUpdate, Spec};
use hatchway_client::Client;
use hatchway_node::settings::duration;
use hatchway_policy::exposure::{AppHost, Origin};
use hatchway_policy::profile::{OpenPort, parse_service_port};
use hatchway_policy::route::Wake;
use hatchway_policy::{Name, Profile, SandboxId};

use crate::print::{self, Output, or_dash};

#[derive(clap::Subcommand)]
pub enum Verb {
    /// Create a sandbox, and have the orchestrator start it
    #[command(
        after_help = "Example:\n  hatchway sandbox create web --port 8000:http,websocket -- python3 -m http.server 8000"
    )]
    Create {
        /// Made up, if absent
        id: Option<SandboxId>,
        /// Whose it is [default: the API key's tenant, or `default`]
        #[arg(long)]
        tenant: Option<Name>,
        /// Set a variable for its processes
        #[arg(long, value_name = "NAME=VALUE", value_parser = super::exec::parse_variable)]
        env: Vec<(String, String)>,
        #[command(flatten)]
        options: Options,
    },
    /// Change what is named, and leave the rest. Closing a port ends its streams
    #[command(after_help = "Example:\n  hatchway sandbox update web --port 8000 --port 9000 --idle 5m")]
    Update {
        id: SandboxId,
        /// Open every port and protocol to token holders
        #[arg(long, conflicts_with = "ports")]
        all_ports: bool,
        /// Make every port private
        #[arg(long, conflicts_with = "public")]
        private: bool,
        /// List no site
        #[arg(long, conflicts_with = "origins")]
        no_origins: bool,
        #[command(flatten)]
        options: Options,
    },
    /// List sandboxes
    #[command(after_help = "Example:\n  hatchway sandbox list --json")]
    List,
    /// Show a sandbox, its execution and its use
    #[command(after_help = "Example:\n  hatchway sandbox show web")]
    Show { id: SandboxId },
    /// Freeze it. Its open connections wait for 30 seconds
    #[command(after_help = "Example:\n  hatchway sandbox pause web")]
    Pause { id: SandboxId },
    /// Thaw it, or start it if it is stopped
    #[command(after_help = "Example:\n  hatchway sandbox resume web")]
    Resume { id: SandboxId },
    /// Move it to another worker, with its memory and its open connections
    #[command(after_help = "Example:\n  hatchway sandbox move web")]
    Move {
        id: SandboxId,
        /// The orchestrator chooses, if absent
        #[arg(long)]
        worker: Option<Name>,
    },
    /// Start it afresh. Its open connections end
    #[command(after_help = "Example:\n  hatchway sandbox restart web")]
    Restart { id: SandboxId },
    /// Delete it and its tokens
    #[command(after_help = "Example:\n  hatchway sandbox delete web")]
    Delete { id: SandboxId },
}

#[derive(clap::Args)]
pub struct Options {
    /// Open this port, for these protocols or for all. With none, a new sandbox opens every port
    #[arg(long = "port", value_name = "N[:PROTOCOL,...]")]
    ports: Vec<OpenPort>,
    /// Let anyone reach this port, with no credential
    #[arg(long, value_name = "N", value_delimiter = ',', value_parser = parse_service_port)]
    public: Option<Vec<u16>>,
    /// Let this site frame it and make requests to it, as in https://app.example
    #[arg(long = "origin", value_name = "URL")]
    origins: Option<Vec<Origin>>,
    /// With `localhost`, the app is told that it was reached there, as dev servers demand [default: kept]
    #[arg(long, value_name = "MODE")]
    host: Option<AppHost>,
    /// Which authorised requests wake it: any, navigation or never [default: any]
    #[arg(long, value_name = "MODE")]
    wake: Option<Wake>,
    /// Pause it after this long with no request and no byte. 0s is never [default: never]
    #[arg(long, value_name = "TIME", value_parser = duration)]
    idle: Option<Duration>,
    /// What it runs, from its next start
    #[arg(last = true)]
    command: Vec<String>,
}

impl Options {
    fn profile(&self) -> Profile {
        let unlisted = self.public.iter().flatten().filter(|port| self.ports.iter().all(|open| open.port != **port));
        let ports = self.ports.iter().cloned().chain(unlisted.map(|&port| OpenPort { port, protocols: None }));
        Profile((!self.ports.is_empty()).then(|| ports.collect()))
    }

    fn spec(&self) -> Option<Spec> {
        (!self.command.is_empty()).then(|| hatchway_local::spec(&self.command))
    }
}

impl Verb {
    pub async fn run(self, client: &Client, output: Output) -> Result<()> {
        let act = async |id: SandboxId, action: Action, worker| {
            let _waiting = print::spinner(format!("Waiting for the orchestrator to {action} {id}"));
            client.act(&id, action, worker).await
        };
        let sandbox = match self {
            Self::List => return output.show(&client.sandboxes().await?, |all| table(all)),
            Self::Show { id } => return output.show(&client.sandbox(&id).await?, details),
            Self::Delete { id } => return client.delete_sandbox(&id).await.map(|()| output.done(id, "deleted"))?,
            Self::Create { id, tenant, env, options } => {
                let (ports, spec) = (options.profile(), options.spec().unwrap_or_default());
                let _waiting = print::spinner("Waiting for the orchestrator to start it");
                let wake = options.wake.unwrap_or_default();
                let (public, origins) = (options.public.unwrap_or_default(), options.origins.unwrap_or_default());
                let (host, idle, env) = (options.host.unwrap_or_default(), options.idle, env.into_iter().collect());
                let new =
                    NewSandbox { id, tenant, ports, public, all_public: false, origins, host, env, wake, idle, spec };
                client.create_sandbox(&new).await?
            }
            Self::Update { id, all_ports, private, no_origins, options } => {
                let ports = Some(options.profile()).filter(|profile| all_ports || profile.0.is_some());
                let (spec, Options { public, origins, host, wake, idle, .. }) = (options.spec(), options);
                let (public, origins) = (public.or(private.then(Vec::new)), origins.or(no_origins.then(Vec::new)));
                let all_public = public.is_some().then_some(false);
                let update = SandboxUpdate { ports, public, all_public, origins, host, wake, idle, spec };
                return output.show(&client.update_sandbox(&id, &update).await?, details);
            }
            Self::Pause { id } => act(id, Action::Pause, None).await?,
            Self::Resume { id } => act(id, Action::Resume, None).await?,
            Self::Move { id, worker } => act(id, Action::Move, worker).await?,
            Self::Restart { id } => act(id, Action::Restart, None).await?,
        };
        output.show(&sandbox, |Sandbox { id, state, generation, worker, .. }| match worker {
            Some(worker) => format!("{id} is {state}: generation {generation}, on {worker}"),
            None => format!("{id} is {state}"),
        })
    }
}

fn table(sandboxes: &[Sandbox]) -> String {
    let rows = sandboxes.iter().map(|it| {
        let (worker, used) = (or_dash(it.worker.as_ref()), or_dash(it.activity.last_request.map(print::relative)));
        [
            it.id.to_string(),
            it.tenant.to_string(),
            it.state.to_string(),
            it.generation.to_string(),
            worker,
            ports(it),
            used,
        ]
    });
    print::table(["id", "tenant", "state", "generation", "worker", "ports", "last request"], rows)
}

fn details(it: &Sandbox) -> String {
    print::fields([
        ("id", it.id.to_string()),
        ("tenant", it.tenant.to_string()),
        ("state", it.state.to_string()),
        ("generation", it.generation.to_string()),
        ("worker", or_dash(it.worker.as_ref())),
        ("activation", or_dash(it.execution.as_ref().map(|execution| &execution.activation))),
        ("attempt", or_dash(it.execution.as_ref().map(|execution| execution.attempt))),
        ("owner", or_dash(it.owner.as_ref())),
        ("ports", ports(it)),
        ("public", print::list((!it.all_public).then_some(&it.public), "all")),
        ("origins", print::list(Some(&it.origins), "")),
        ("host", it.host.to_string()),
        ("expires", or_dash(it.expires.map(print::relative))),
        ("wake", it.wake.to_string()),
        ("idle", or_dash(it.idle.map(humantime::format_duration))),
        ("last request", or_dash(it.activity.last_request.map(print::relative))),
        ("last byte", or_dash(it.activity.last_byte.map(print::relative))),
        ("open streams", it.activity.open_streams.to_string()),
    ])
}

fn ports(sandbox: &Sandbox) -> String {
    let one = |open: &OpenPort| match &open.protocols {
        None => open.port.to_string(),
        protocols => format!("{}:{}", open.port, print::list(protocols.as_ref(), "").replace(' ', ",")),
    };
    print::list(sandbox.ports.0.as_ref().map(|ports| ports.iter().map(one)), "all")
}
