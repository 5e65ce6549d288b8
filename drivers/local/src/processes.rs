//! Starts processes, keeps the list of those that run, and ends them.

use std::collections::BTreeMap;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use futures_util::future::join_all;
use hatchway_node::files;
use hatchway_node::listen::Listening;
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, setsid};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::sync::Notify;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::directory::{Directory, Running};
use crate::tree;

const START_LIMIT: Duration = Duration::from_secs(60);
const STOP_LIMIT: Duration = Duration::from_secs(2);

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ProcessInfo {
    pub role: String,
    /// For a bridge or a guest, its sandbox.
    pub name: String,
    pub pid: i32,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub metrics: Option<String>,
}

#[derive(Clone)]
pub struct Process {
    pub pid: i32,
    pub listening: Listening,
    is_guest: bool,
    exited: CancellationToken,
}

impl Process {
    pub async fn exited(&self) {
        self.exited.cancelled().await;
    }

    /// A guest goes with all of its sandbox.
    pub async fn stop(&self) {
        if self.is_guest {
            tree::destroy(self.pid).await;
        }
        for signal in [Signal::SIGTERM, Signal::SIGKILL] {
            if !self.exited.is_cancelled() {
                _ = kill(Pid::from_raw(self.pid), signal);
                _ = timeout(STOP_LIMIT, self.exited()).await;
            }
        }
    }
}

pub struct Processes {
    pub directory: Arc<Directory>,
    pub executable: PathBuf,
    pub stopping: CancellationToken,
    running: Mutex<BTreeMap<i32, (ProcessInfo, Process)>>,
    changed: Notify,
}

impl Processes {
    pub fn new(directory: Arc<Directory>) -> Result<Arc<Self>> {
        let (stopping, running, changed) = Default::default();
        Ok(Arc::new(Self { directory, executable: std::env::current_exe()?, stopping, running, changed }))
    }

    /// `hatchway ROLE`, in a session of its own so that Ctrl-C reaches only `up`. It is told to stop if `up` dies.
    #[expect(unsafe_code, reason = "both must be set between fork and exec")]
    pub fn command(&self, role: &str) -> Command {
        let mut command = Command::new(&self.executable);
        command.arg(role).stdin(Stdio::null()).stdout(Stdio::piped());
        // SAFETY: the closure makes only system calls, and allocates nothing.
        unsafe { command.pre_exec(|| Ok(setsid().and_then(|_| set_pdeathsig(Signal::SIGTERM))?)) };
        command
    }

    /// Returns when it says that it is ready. Its standard error goes to the log `log`, or else to `up`'s own.
    pub async fn start(self: &Arc<Self>, mut command: Command, name: &str, log: Option<&str>) -> Result<Process> {
        ensure!(!self.stopping.is_cancelled(), "up is stopping");
        let role = command.get_args().next().unwrap_or_default().to_string_lossy().into_owned();
        if let Some(log) = log {
            command.stderr(self.directory.open_log(log)?);
        }
        let mut child =
            tokio::process::Command::from(command).spawn().with_context(|| format!("cannot start the {role}"))?;
        let (pid, output) = child.id().zip(child.stdout.take()).context("it has no process id")?;
        let (pid, is_guest) = (pid as i32, role == "guest");
        let mut process = Process { pid, listening: Listening::default(), is_guest, exited: CancellationToken::new() };
        let info = ProcessInfo { role: role.clone(), name: name.into(), pid, metrics: None };
        self.running.lock().insert(pid, (info, process.clone()));
        let (processes, exited) = (self.clone(), process.exited.clone());
        tokio::spawn(async move {
            _ = child.wait().await;
            if is_guest {
                tree::destroy(pid).await;
            }
            processes.running.lock().remove(&pid);
            processes.changed.notify_one();
            exited.cancel();
        });

        let line = timeout(START_LIMIT, BufReader::new(output).lines().next_line()).await;
        let Some(listening) = line.ok().and_then(|line| serde_json::from_str::<Listening>(&line.ok()??).ok()) else {
            process.stop().await;
            return Err(anyhow!("the {role} did not start{}", self.last_words(log)));
        };
        if let Some((info, _)) = self.running.lock().get_mut(&pid) {
            info.metrics = listening.0.get("metrics").map(|address| format!("http://{address}/metrics"));
        }
        self.changed.notify_one();
        process.listening = listening;
        Ok(process)
    }

    fn last_words(&self, log: Option<&str>) -> String {
        let text = log.and_then(|log| files::read_text(&self.directory.log(log)).ok()).unwrap_or_default();
        text.lines().last().map(|line| format!(": {}", line.trim_start_matches("hatchway: "))).unwrap_or_default()
    }

    /// Writes the file that client commands find `up` by, and keeps its list of processes current.
    pub fn publish(self: &Arc<Self>, running: Running) -> Result<Running> {
        let processes = self.clone();
        let write = move || {
            let list = processes.running.lock().values().map(|(info, _)| info.clone()).collect();
            let running = Running { processes: list, ..running.clone() };
            files::save_transient(&processes.directory.running(), &running).map(|()| running)
        };
        let (first, processes) = (write()?, self.clone());
        tokio::spawn(async move {
            while processes.stopping.run_until_cancelled(processes.changed.notified()).await.is_some() {
                _ = write();
            }
        });
        Ok(first)
    }

    pub async fn stop_all(&self) {
        self.stopping.cancel();
        _ = std::fs::remove_file(self.directory.running());
        let all: Vec<_> = self.running.lock().values().map(|(_, process)| process.clone()).collect();
        join_all(all.iter().map(Process::stop)).await;
    }
}
