//! Reaps every child: those that the guest starts, and whatever they leave behind.

use std::collections::HashMap;
use std::ffi::OsString;
use std::io;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus, Stdio};

use anyhow::{Context, Result};
use parking_lot::Mutex;
use rustix::process::{Pid, Signal, WaitOptions, getpid, kill_process_group, set_child_subreaper, wait};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;

/// Each leads a process group of its own.
#[derive(Default)]
pub struct Children(Mutex<HashMap<Pid, oneshot::Sender<ExitStatus>>>);

impl Children {
    /// To be called before any is started. The future never ends.
    pub fn reap(&self) -> io::Result<impl Future<Output = ()>> {
        // Orphans stay below the guest, where they are reaped, and frozen with the rest.
        set_child_subreaper(Some(getpid()))?;
        let mut exits = signal(SignalKind::child())?;
        Ok(async move {
            while exits.recv().await.is_some() {
                while let Ok(Some((pid, status))) = wait(WaitOptions::NOHANG) {
                    self.0.lock().remove(&pid).map(|waiter| waiter.send(ExitStatus::from_raw(status.as_raw())));
                }
            }
        })
    }

    pub fn spawn(&self, command: &mut Command) -> io::Result<(Child, oneshot::Receiver<ExitStatus>)> {
        let (child, (waiter, exit)) = (command.spawn()?, oneshot::channel());
        self.0.lock().insert(Pid::from_child(&child), waiter);
        Ok((child, exit))
    }

    /// The sandbox's own command, if it has one.
    pub fn start_command(&self, command: &[OsString]) -> Result<()> {
        let [program, arguments @ ..] = command else { return Ok(()) };
        let (mut command, program) = (Command::new(program), program.display().to_string());
        command.args(arguments).process_group(0).stdin(Stdio::null()).stdout(io::stderr());
        let (_, exit) = self.spawn(&mut command).with_context(|| format!("cannot start {program}"))?;
        tokio::spawn(
            async move { exit.await.map(|status| eprintln!("hatchway guest: {program} has ended ({status})")) },
        );
        Ok(())
    }

    pub fn kill_all(&self) {
        self.0.lock().keys().for_each(|group| _ = kill_process_group(*group, Signal::KILL));
    }
}
