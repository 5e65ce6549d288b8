//! The agent inside a sandbox. It ends tunnels by dialling the app's loopback port, and keeps the app's sockets while
//! their streams are parked. Nothing on the host trusts it.
//!
//! Start at `link`, which serves one gateway. `carry` is the life of one of the app's connections.

mod carry;
mod command;
mod dial;
mod link;
mod listen;
mod parked;

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{SignalKind, signal};

#[derive(Debug, Clone, clap::Args)]
pub struct Settings {
    // Never the default: on a host that is itself a VM, it would serve whoever runs that.
    /// Listen on VSOCK, inside a VM
    #[arg(long, conflicts_with = "socket")]
    pub vsock: bool,
    /// Listen on a Unix socket, standing in a VMM's place
    #[arg(long, value_name = "PATH", required_unless_present = "vsock")]
    pub socket: Option<PathBuf>,
    /// A command to start. The guest goes on when it ends
    #[arg(last = true)]
    pub command: Vec<OsString>,
}

/// Serves until it is told to stop.
pub async fn run(settings: Settings) -> Result<()> {
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let listener = listen::Listener::bind(&settings).await?;
    let mut command = command::Command::start(&settings.command)?;
    // After the command has started, which may not expect descriptors above 1,024.
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit })?;
    // Tells whoever started it that the socket is there.
    println!("{{}}");
    tokio::select! {
        () = listener.serve(Arc::default()) => {}
        () = command.reap() => {}
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    Ok(())
}
