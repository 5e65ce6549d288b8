//! The sandbox's command, and whatever it leaves behind.

use std::ffi::OsString;
use std::os::unix::process::CommandExt;
use std::process::Stdio;

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process_group, set_child_subreaper, wait};
use tokio::signal::unix::{SignalKind, signal};

/// Dropping it kills the command's process group.
pub struct Command {
    running: Option<(Pid, OsString)>,
    exits: tokio::signal::unix::Signal,
}

impl Command {
    pub fn start(command: &[OsString]) -> Result<Self> {
        // Orphans stay below the guest, where they are reaped, and frozen with the rest.
        set_child_subreaper(Some(getpid()))?;
        let exits = signal(SignalKind::child())?;
        let Some((program, arguments)) = command.split_first() else { return Ok(Self { running: None, exits }) };
        let mut child = std::process::Command::new(program);
        child.args(arguments).process_group(0).stdin(Stdio::null()).stdout(std::io::stderr());
        let child = child.spawn().with_context(|| format!("cannot start {}", program.display()))?;
        Ok(Self { running: Some((Pid::from_child(&child), program.clone())), exits })
    }

    pub async fn reap(&mut self) {
        while self.exits.recv().await.is_some() {
            while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
                let Some((_, program)) = self.running.take_if(|(command, _)| *command == pid) else { continue };
                match status.exit_status() {
                    Some(code) => eprintln!("hatchway guest: {} exited with status {code}", program.display()),
                    None => eprintln!("hatchway guest: {} was killed", program.display()),
                }
            }
        }
    }
}

impl Drop for Command {
    fn drop(&mut self) {
        if let Some((group, _)) = self.running {
            _ = kill_process_group(group, Signal::KILL);
        }
    }
}
