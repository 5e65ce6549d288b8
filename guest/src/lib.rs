//! The agent inside a sandbox. It ends tunnels by dialling the app's loopback port, and keeps the app's sockets while
//! their streams are parked. Nothing on the host trusts it.
//!
//! Start at `link`, which serves one gateway. `carry` is the life of one of the app's connections, and
//! `operations` serves processes and files.

mod carry;
mod children;
mod dial;
mod link;
mod listen;
mod operations;
mod parked;

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use hatchway_api::guest::rpc::Fault;
use parking_lot::Mutex;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};

use crate::operations::users::User;

#[derive(Debug, Clone, clap::Args)]
pub struct Settings {
    // Never the default: on a host that is itself a VM, it would serve whoever runs that.
    /// Listen on VSOCK, inside a VM
    #[arg(long, conflicts_with = "socket")]
    pub vsock: bool,
    /// Listen on a Unix socket, standing in a VMM's place
    #[arg(long, value_name = "PATH", required_unless_present = "vsock")]
    pub socket: Option<PathBuf>,
    /// Who runs commands and works on files, unless a client names another [default: the guest's own user]
    #[arg(long, value_name = "NAME")]
    pub user: Option<String>,
    /// Where commands start and relative paths lead from [default: the user's home]
    #[arg(long, value_name = "DIR")]
    pub workdir: Option<PathBuf>,
    /// A command to start. The guest goes on when it ends
    #[arg(last = true)]
    pub command: Vec<OsString>,
}

struct Guest {
    settings: Settings,
    serving: Mutex<Option<link::Serving>>,
    parked: parked::Parked,
    children: children::Children,
    processes: operations::process::Processes,
    watchers: operations::watcher::Polled,
    /// The limit that it was started with. Its children get this, since they may not expect descriptors above 1,024.
    usual_descriptors: Rlimit,
}

impl Guest {
    /// The default one, if `name` is empty.
    fn user(&self, name: &str) -> Result<Arc<User>, Fault> {
        let Settings { user, workdir, .. } = &self.settings;
        User::find(if name.is_empty() { user.as_deref().unwrap_or_default() } else { name }, workdir.as_deref())
    }
}

/// Serves until it is told to stop.
pub async fn run(mut settings: Settings) -> Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    settings.workdir =
        settings.workdir.map(|dir| dir.canonicalize().map_err(hatchway_transfer::at(&dir))).transpose()?;
    let listener = listen::Listener::bind(&settings).await?;
    let (serving, parked, children, processes, watchers) = Default::default();
    let usual_descriptors = getrlimit(Resource::Nofile);
    let guest = Arc::new(Guest { settings, serving, parked, children, processes, watchers, usual_descriptors });
    guest.user("")?;
    let reaping = guest.children.reap()?;
    guest.children.start_command(&guest.settings.command)?;
    setrlimit(Resource::Nofile, Rlimit { current: usual_descriptors.maximum, ..usual_descriptors })?;
    // Tells whoever started it that the socket is there.
    println!("{{}}");
    tokio::select! {
        () = listener.serve(guest.clone()) => {}
        () = reaping => {}
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    guest.children.kill_all();
    Ok(())
}
