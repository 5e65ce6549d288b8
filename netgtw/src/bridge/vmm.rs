//! The VMM that a bridge serves: one that it attaches to, or its own child.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use hatchway_node::files;
use rustix::process::{Pid, Signal, kill_process};
use tokio::process::{Child, Command};
use tokio::time::{Instant, sleep, timeout};

use super::process;

const PID_FILE_WAIT: Duration = Duration::from_secs(10);
/// For a child to exit once it is told to.
const STOP_LIMIT: Duration = Duration::from_secs(10);

#[derive(Debug, Clone, clap::Args)]
#[group(skip)]
pub struct Source {
    /// The process id of a running VMM
    #[arg(long, value_name = "PID", value_parser = clap::value_parser!(i32).range(1..))]
    vmm_pid: Option<i32>,
    /// A file that holds that id, or will within 10 s
    #[arg(long, value_name = "FILE")]
    vmm_pid_file: Option<PathBuf>,
    /// A VMM to start. It is stopped with the bridge
    #[arg(last = true)]
    command: Vec<OsString>,
}

pub struct Vmm {
    pub pid: i32,
    exit: BoxFuture<'static, ()>,
    child: Option<Child>,
}

impl Source {
    pub async fn find(&self) -> Result<Vmm> {
        let (pid, child) = match (self.vmm_pid, &self.vmm_pid_file, &self.command[..]) {
            (Some(pid), None, []) => (pid, None),
            (None, Some(file), []) => (read_pid(file).await?, None),
            (None, None, [program, arguments @ ..]) => {
                let child =
                    Command::new(program).args(arguments).stdin(Stdio::null()).stdout(std::io::stderr()).spawn();
                let child = child.with_context(|| format!("cannot start {}", program.display()))?;
                (child.id().context("the VMM has no process id")? as i32, Some(child))
            }
            _ => {
                anyhow::bail!("name the VMM in one way: with --vmm-pid, with --vmm-pid-file, or as a command after --")
            }
        };
        let exit = process::exit_of(pid).with_context(|| format!("cannot watch process {pid}"))?.boxed();
        Ok(Vmm { pid, exit, child })
    }
}

/// The jailer creates the file first, and writes it afterwards.
async fn read_pid(file: &Path) -> Result<i32> {
    let deadline = Instant::now() + PID_FILE_WAIT;
    while std::fs::metadata(file).map_or_else(|error| error.kind() == std::io::ErrorKind::NotFound, |it| it.len() == 0)
    {
        ensure!(Instant::now() < deadline, "nothing wrote {} in {PID_FILE_WAIT:?}", file.display());
        sleep(Duration::from_millis(5)).await;
    }
    let pid = files::read_text(file)?.trim_start_matches('\u{feff}').trim().parse().ok().filter(|pid| *pid > 0);
    pid.with_context(|| format!("{} holds no process id", file.display()))
}

impl Vmm {
    /// A child that fails is an error.
    pub async fn exited(&mut self) -> Result<()> {
        (&mut self.exit).await;
        tracing::info!("the VMM has exited");
        if let Some(mut child) = self.child.take() {
            let status = child.wait().await?;
            ensure!(status.success(), "the VMM failed ({status})");
        }
        Ok(())
    }

    /// One that the bridge only attached to is left running.
    pub async fn release(self) -> Result<()> {
        let Some((mut child, pid)) = self.child.zip(Pid::from_raw(self.pid)) else { return Ok(()) };
        kill_process(pid, Signal::TERM)?;
        if timeout(STOP_LIMIT, child.wait()).await.is_err() {
            child.kill().await?;
        }
        Ok(())
    }
}
