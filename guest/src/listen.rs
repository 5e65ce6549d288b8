//! Takes connections from the host, and from nothing else: on VSOCK in a VM, and otherwise on a Unix socket.

use std::io;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use hatchway_tunnel::hello::{GUEST_PORT, read_line};
use hatchway_tunnel::socket::Socket;
use hatchway_tunnel::{Broken, unix};
use procfs::process::Process;
use rustix::process::getuid;
use tokio::io::AsyncWriteExt;
use tokio::net::{UnixListener, UnixStream};
use tokio::time::{sleep, timeout};
use tokio_vsock::{VMADDR_CID_ANY, VMADDR_CID_HOST, VsockAddr, VsockListener};

use crate::link::GREETING_LIMIT;
use crate::{Guest, Settings};

pub enum Listener {
    Vsock(VsockListener),
    Unix(UnixListener),
}

impl Listener {
    pub async fn bind(settings: &Settings) -> Result<Self> {
        match &settings.socket {
            Some(path) => {
                unix::listen(path).await.map(Self::Unix).with_context(|| format!("cannot listen on {}", path.display()))
            }
            None if settings.vsock => VsockListener::bind(VsockAddr::new(VMADDR_CID_ANY, GUEST_PORT))
                .map(Self::Vsock)
                .with_context(|| format!("cannot listen on VSOCK port {GUEST_PORT}; has this VM a VSOCK device?")),
            None => anyhow::bail!("say where to listen, with --vsock or --socket"),
        }
    }

    pub async fn serve(self, guest: Arc<Guest>) {
        loop {
            if self.accept(&guest).await.is_err() {
                sleep(Duration::from_millis(50)).await;
            }
        }
    }

    /// A connection from inside the sandbox is closed unanswered.
    async fn accept(&self, guest: &Arc<Guest>) -> io::Result<()> {
        match self {
            Self::Vsock(listener) => {
                let (socket, peer) = listener.accept().await?;
                if peer.cid() == VMADDR_CID_HOST {
                    tokio::spawn(guest.clone().serve(Socket::link(socket.as_fd().try_clone_to_owned()?)?));
                }
            }
            Self::Unix(listener) => {
                let (socket, _) = listener.accept().await?;
                if is_host(&socket) {
                    tokio::spawn(stand_in(socket, guest.clone()));
                }
            }
        }
        Ok(())
    }
}

/// Answers the handshake that a VMM would.
async fn stand_in(mut socket: UnixStream, guest: Arc<Guest>) -> Result<(), Broken> {
    let line = timeout(GREETING_LIMIT, read_line(&mut socket)).await.map_err(|_| Broken::Silent)??;
    if line != format!("CONNECT {GUEST_PORT}") {
        return Err(Broken::Garbled);
    }
    socket.write_all(b"OK 1\n").await?;
    guest.serve(Socket::link(socket.into_std()?)?).await
}

/// The guest's own user, and no process of the sandbox's. Those all descend from the guest, which adopts orphans.
fn is_host(socket: &UnixStream) -> bool {
    let Ok(peer) = socket.peer_cred() else { return false };
    let mut pid = peer.pid().unwrap_or_default();
    // 0 is a process outside this one's pid namespace.
    while pid != 0 {
        match Process::new(pid).and_then(|process| process.stat()) {
            Ok(stat) if pid as u32 != std::process::id() => pid = stat.ppid,
            _ => return false,
        }
    }
    peer.uid() == getuid().as_raw()
}
