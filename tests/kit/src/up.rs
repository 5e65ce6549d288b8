//! A running `hatchway up`, in a directory and on ports of its own.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::{Command, Output};
use std::sync::Arc;

use hatchway_api::operator::NewJoinToken;
use hatchway_api::peer::ReceiverRole;
use hatchway_api::sandbox::{Action, NewSandbox, Sandbox};
use hatchway_api::token::{IssuedToken, NewToken};
use hatchway_client::transport::trusting;
use hatchway_client::{Client, Proxies};
use hatchway_local::{ProcessInfo, Running};
use hatchway_node::files;
use hatchway_node::listen::Listening;
use hatchway_policy::profile::OpenPort;
use hatchway_policy::{Profile, Protocol, Purpose, SandboxId};
use tempfile::TempDir;

use crate::process::{self, Signal, Started};
use crate::web::{self, Visitor};
use crate::witness::Tally;
use crate::{found, free_port, postgres};

#[derive(Debug, Clone)]
pub struct Programs {
    pub hatchway: PathBuf,
    /// The command that runs [`crate::witness::main`].
    pub witness: Vec<String>,
    /// For `up` and all that it starts.
    pub environment: Vec<(&'static str, PathBuf)>,
}

impl Programs {
    /// As `cargo test` builds them.
    pub fn beside(hatchway: &str) -> Self {
        let witness = Path::new(hatchway).with_file_name("examples/witness");
        assert!(witness.exists(), "build the tests' app first, with `cargo build --examples`");
        Self { hatchway: hatchway.into(), witness: vec![witness.display().to_string()], environment: Vec::new() }
    }
}

pub struct Up {
    pub process: Started,
    pub running: Running,
    pub operator: Client,
    pub orchestrator: Client,
    pub programs: Programs,
    /// Its URL, if the store is on PostgreSQL.
    pub database: Option<String>,
    scratch: Arc<TempDir>,
}

impl Up {
    /// `settings` are `HATCHWAY_*` variables, without that prefix, which its parts read.
    pub async fn start(programs: Programs, arguments: &[&str], settings: &[(&str, &str)]) -> Self {
        let database = std::env::var(postgres::VARIABLE).ok().map(|server| postgres::database(&server));
        Self::start_in(Arc::new(TempDir::new().unwrap()), database, programs, arguments, settings).await
    }

    /// Stops it as Ctrl-C does, calls `between`, and starts another on the same directory.
    pub async fn again(mut self, settings: &[(&str, &str)], between: impl AsyncFnOnce(&Self)) -> Self {
        assert!(self.process.interrupt());
        between(&self).await;
        Self::start_in(self.scratch.clone(), self.database.clone(), self.programs.clone(), &[], settings).await
    }

    async fn start_in(
        scratch: Arc<TempDir>,
        database: Option<String>,
        programs: Programs,
        arguments: &[&str],
        settings: &[(&str, &str)],
    ) -> Self {
        hatchway_node::listen::raise_descriptor_limit();
        let dir = scratch.path().join("up");
        let mut command = process::command(&programs.hatchway);
        command
            .args(["up", "--json", "--https", "127.0.0.1:0", "--http", "127.0.0.1:0", "--dir"])
            .arg(&dir)
            .args(arguments);
        command
            .envs(settings.iter().map(|(name, value)| (format!("HATCHWAY_{name}"), value)))
            .current_dir(scratch.path());
        command.envs(programs.environment.clone());
        command.envs(database.iter().map(|url| ("HATCHWAY_DATABASE", url)));
        let (process, running) = Started::ready::<Running>(&mut command, &scratch.path().join("up.log")).await;
        let ca = files::read_text(&running.ca).unwrap();
        let client = |key: &Path| Client::new(&running.control, Some(&ca), &files::read_secret(key).unwrap()).unwrap();
        let (operator, orchestrator) = (client(&running.api_key_file), client(&dir.join("orchestrator.key")));
        Self { process, running, operator, orchestrator, programs, database, scratch }
    }

    /// In a directory that goes with it. `up`'s own is `up`.
    pub fn path(&self, name: &str) -> PathBuf {
        self.scratch.path().join(name)
    }

    pub fn log(&self, name: &str) -> String {
        files::read_text(&self.path(&format!("up/logs/{name}.log"))).unwrap()
    }

    pub fn client(&self, key: &hatchway_api::Secret) -> Client {
        Client::new(&self.running.control, Some(&files::read_text(&self.running.ca).unwrap()), key).unwrap()
    }

    /// `hatchway`, pointed at this `up`.
    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = process::command(&self.programs.hatchway);
        command.args(arguments).env("HATCHWAY_DIR", self.path("up"));
        command
    }

    pub async fn run(&self, arguments: &[&str]) -> Output {
        tokio::process::Command::from(self.command(arguments)).output().await.unwrap()
    }

    /// The standard output of a command that must succeed.
    pub async fn say(&self, arguments: &[&str]) -> String {
        let output = self.run(arguments).await;
        assert!(output.status.success(), "{arguments:?}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    pub async fn json(&self, arguments: &[&str]) -> serde_json::Value {
        serde_json::from_str(&self.say(&[arguments, &["--json"]].concat()).await).unwrap()
    }

    /// What `hatchway env` prints.
    pub async fn variables(&self) -> BTreeMap<String, String> {
        serde_json::from_value(self.json(&["env"]).await).unwrap()
    }

    pub fn proxies(&self) -> Proxies {
        let Running { https, domain, ca, .. } = &self.running;
        let tls = trusting(Some(&files::read_text(ca).unwrap())).unwrap();
        Proxies { domain: format!("{domain}:{}", https.port()), address: Some(*https), tls }
    }

    pub fn processes(&self) -> Vec<ProcessInfo> {
        Running::find(&self.path("up")).unwrap().unwrap().processes
    }

    /// Control, the proxy or a worker.
    pub fn part(&self, name: &str) -> ProcessInfo {
        self.processes().into_iter().find(|part| part.name == name && part.metrics.is_some()).unwrap()
    }

    /// Signals a part to end, and waits until `up` has started it again.
    pub async fn end_part(&self, name: &str, signal: Signal) {
        let before = self.part(name).pid;
        process::signal(before, signal);
        let is_successor = |part: &ProcessInfo| part.name == name && part.pid != before && part.metrics.is_some();
        found("the part is back", async || self.processes().into_iter().find(is_successor)).await;
    }

    /// The sum of a part's series that begin with `name` and hold every one of `labels`.
    pub async fn metric(&self, part: &str, name: &str, labels: &[&str]) -> f64 {
        web::metric(&self.part(part).metrics.unwrap(), name, labels).await
    }

    /// A sandbox that runs the witness on two ports, and a token for it.
    pub async fn app(&self, id: &str) -> App {
        self.app_with(id, NewSandbox::default()).await
    }

    pub async fn app_with(&self, id: &str, new: NewSandbox) -> App {
        let (ports, socket) = ([free_port(), free_port()], self.path(&format!("{id}.witness")));
        let spec = hatchway_local::spec(&self.witness(id, ports, &socket));
        let listed = Profile(Some(ports.map(|port| OpenPort { port, protocols: None }).into()));
        let new = NewSandbox { id: Some(id.parse().unwrap()), ports: listed, spec, ..new };
        self.operator.create_sandbox(&new).await.unwrap();
        self.reach(id, ports, socket).await
    }

    pub fn witness(&self, name: &str, [port, second]: [u16; 2], socket: &Path) -> Vec<String> {
        let arguments = [name.into(), port.to_string(), second.to_string(), socket.display().to_string()];
        [&self.programs.witness[..], &arguments].concat()
    }

    /// For a sandbox that exists.
    pub async fn reach(&self, id: &str, [port, second_port]: [u16; 2], socket: PathBuf) -> App {
        let id: SandboxId = id.parse().unwrap();
        let ttl = Some(std::time::Duration::from_secs(24 * 3600));
        let token = self.operator.create_token(&id, &NewToken { ttl, ..NewToken::default() }).await.unwrap();
        let visitor = Visitor::new(&self.running, &id, port, token.token.expose());
        App { id, port, second_port, token, visitor, socket, operator: self.operator.clone() }
    }

    /// The flags that make a process a receiver of this control's, under `name`.
    pub async fn receiver_flags(&self, role: ReceiverRole, name: &str) -> BTreeMap<&'static str, String> {
        let new = NewJoinToken { role, name: Some(name.parse().unwrap()), ttl: None };
        let file = self.path(&format!("{name}.join"));
        files::write_secret(&file, &self.operator.create_join_token(&new).await.unwrap().token).unwrap();
        let path = |path: PathBuf| path.display().to_string();
        let mut flags = BTreeMap::from([
            ("control", self.running.control.clone()),
            ("name", name.into()),
            ("state-dir", path(self.path(name))),
            ("join-token-file", path(file)),
        ]);
        flags.extend(match role {
            ReceiverRole::Netgtw => vec![("listen", "127.0.0.1:0".into())],
            ReceiverRole::Proxy => vec![
                ("https", "127.0.0.1:0".into()),
                ("domain", self.running.domain.clone()),
                ("cert-file", path(self.path("up/tls/cert.pem"))),
                ("key-file", path(self.path("up/tls/key.pem"))),
            ],
        });
        flags
    }

    /// A part beside those that `up` runs. Its log is `NAME.log`.
    pub async fn start_part(&self, role: &str, flags: &BTreeMap<&str, String>) -> (Started, Listening) {
        let mut command = process::command(&self.programs.hatchway);
        command.arg(role).args(flags.iter().map(|(flag, value)| format!("--{flag}={value}")));
        Started::ready(&mut command, &self.path(&format!("{}.log", flags.get("name").map_or(role, String::as_str))))
            .await
    }

    pub async fn second_proxy(&self) -> (Started, Listening) {
        self.start_part("proxy", &self.receiver_flags(ReceiverRole::Proxy, "proxy-2").await).await
    }
}

impl Drop for Up {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let logs =
                ["", "up/logs"].into_iter().flat_map(|dir| std::fs::read_dir(self.path(dir))).flatten().flatten();
            for log in logs.map(|file| file.path()).filter(|path| path.extension().is_some_and(|it| it == "log")) {
                let text = files::read_text(&log).unwrap_or_default();
                let lines: Vec<_> = text.lines().collect();
                eprintln!("--- {}\n{}", log.display(), lines[lines.len().saturating_sub(12)..].join("\n"));
            }
        }
        // A test may have left a part frozen.
        process::family(self.process.pid()).into_iter().for_each(|pid| process::signal(pid, Signal::SIGCONT));
    }
}

/// A witness in a sandbox.
#[derive(Clone)]
pub struct App {
    pub id: SandboxId,
    pub port: u16,
    pub second_port: u16,
    pub token: IssuedToken,
    /// Holds the token, and goes to the first port through `up`'s proxy.
    pub visitor: Visitor,
    socket: PathBuf,
    operator: Client,
}

impl App {
    /// Asked directly, and not through Hatchway.
    pub async fn tally(&self) -> Tally {
        crate::witness::ask(&self.socket, "tally").await
    }

    /// Lets everything go on that waits at the witness's gate.
    pub async fn open_gate(&self) {
        crate::witness::ask(&self.socket, "open").await;
    }

    pub async fn act(&self, action: Action) -> Sandbox {
        self.operator.act(&self.id, action, None).await.unwrap()
    }

    pub async fn show(&self) -> Sandbox {
        self.operator.sandbox(&self.id).await.unwrap()
    }

    /// For control operations.
    pub fn sandbox(&self, up: &Up) -> hatchway_client::Sandbox {
        hatchway_client::Sandbox::new(up.proxies(), self.id.clone(), &self.token.token).unwrap()
    }

    pub fn purpose(&self, protocol: Protocol) -> Purpose {
        Purpose::ServicePort { port: self.port, protocol }
    }

    /// Presents a capability for the current execution.
    pub async fn pinned(&self, protocol: Protocol) -> Visitor {
        self.visitor
            .holding(self.operator.capability(&self.id, self.purpose(protocol)).await.unwrap().capability.expose())
    }
}
