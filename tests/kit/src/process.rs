//! Processes that a test starts itself, and what the kernel says of any process.

use std::ffi::OsStr;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

pub use nix::sys::signal::Signal;
use nix::sys::signal::kill;
use nix::time::ClockId;
use nix::unistd::Pid;
use procfs::process::Process;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::soon;

/// Stopped when it is dropped.
pub struct Started(Child);

impl Started {
    /// With its standard error in `log`.
    pub fn spawn(command: &mut Command, log: &Path) -> Self {
        let log = std::fs::File::options().create(true).append(true).open(log).unwrap();
        let child = command.process_group(0).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(log).spawn();
        Self(child.unwrap_or_else(|error| panic!("cannot start {:?}: {error}", command.get_program())))
    }

    /// Also waits for its first line, which is JSON.
    pub async fn ready<T: DeserializeOwned>(command: &mut Command, log: &Path) -> (Self, T) {
        let mut started = Self::spawn(command, log);
        let line = started.line(|_| true).await;
        let line = line.unwrap_or_else(|| panic!("it did not start: {}", std::fs::read_to_string(log).unwrap()));
        (started, serde_json::from_str(&line).unwrap())
    }

    /// The first line of its standard output that is `wanted`. The rest is not read.
    pub async fn line(&mut self, wanted: impl Fn(&str) -> bool) -> Option<String> {
        let output = tokio::process::ChildStdout::from_std(self.0.stdout.take()?).ok()?;
        let mut lines = BufReader::new(output).lines();
        loop {
            let line = soon("a line", lines.next_line()).await.ok()??;
            if wanted(&line) {
                return Some(line);
            }
        }
    }

    pub fn pid(&self) -> i32 {
        self.0.id() as i32
    }

    /// As Ctrl-C does. True if it then exits with success.
    pub fn interrupt(&mut self) -> bool {
        if let Ok(None) = self.0.try_wait() {
            signal(self.pid(), Signal::SIGINT);
            signal(self.pid(), Signal::SIGCONT);
        }
        for _ in 0..3000 {
            if let Ok(Some(status)) = self.0.try_wait() {
                return status.success();
            }
            std::thread::sleep(Duration::from_millis(5));
        }
        _ = self.0.kill();
        _ = self.0.wait();
        false
    }
}

impl Drop for Started {
    fn drop(&mut self) {
        self.interrupt();
    }
}

/// A command that sees none of the caller's own settings for Hatchway.
pub fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    for (name, _) in std::env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"HATCHWAY_")) {
        command.env_remove(name);
    }
    command
}

pub fn signal(pid: i32, signal: Signal) {
    _ = kill(Pid::from_raw(pid), signal);
}

pub fn is_alive(pid: i32) -> bool {
    Process::new(pid).is_ok_and(|process| process.is_alive())
}

/// `pid`, and all that descends from it.
pub fn family(pid: i32) -> Vec<i32> {
    let all: Vec<_> =
        procfs::process::all_processes().unwrap().filter_map(|process| process.ok()?.stat().ok()).collect();
    let mut family = vec![pid];
    for next in 0.. {
        let Some(&parent) = family.get(next) else { break };
        family.extend(all.iter().filter(|stat| stat.ppid == parent).map(|stat| stat.pid));
    }
    family
}

#[derive(Debug, Default, Clone, Copy)]
pub struct Cost {
    /// User and system time, with that of threads which have ended.
    pub cpu: Duration,
    /// In bytes, as are the next two.
    pub resident: u64,
    pub peak_resident: u64,
    /// What is resident and backed by no file.
    pub private: u64,
    pub descriptors: usize,
}

pub fn cost(pid: i32) -> Cost {
    let process = Process::new(pid).unwrap();
    let (clock, status) = (ClockId::pid_cpu_clock_id(Pid::from_raw(pid)).unwrap(), process.status().unwrap());
    let bytes = |kibibytes: Option<u64>| kibibytes.unwrap() * 1024;
    Cost {
        cpu: clock.now().unwrap().into(),
        resident: bytes(status.vmrss),
        peak_resident: bytes(status.vmhwm),
        private: bytes(status.rssanon),
        descriptors: process.fd_count().unwrap(),
    }
}
