//! Takes connections from the host on a Unix socket, with the handshake that a VMM would answer.

use std::sync::Arc;
use std::time::Duration;

use hatchway_tunnel::Broken;
use hatchway_tunnel::hello::{GUEST_PORT, read_line};
use procfs::process::Process;
use rustix::process::getuid;
use tokio::io::AsyncWriteExt;
use tokio::net::{UnixListener, UnixStream};
use tokio::time::{sleep, timeout};

use crate::link::{GREETING_LIMIT, Guest};

pub async fn serve(listener: UnixListener, guest: Arc<Guest>) {
    loop {
        match listener.accept().await {
            Ok((socket, _)) if is_host(&socket) => drop(tokio::spawn(connection(socket, guest.clone()))),
            Ok(_) => {}
            Err(_) => sleep(Duration::from_millis(50)).await,
        }
    }
}

async fn connection(mut socket: UnixStream, guest: Arc<Guest>) -> Result<(), Broken> {
    let line = timeout(GREETING_LIMIT, read_line(&mut socket)).await.map_err(|_| Broken::Silent)??;
    if line != format!("CONNECT {GUEST_PORT}") {
        return Err(Broken::Garbled);
    }
    socket.write_all(b"OK 1\n").await?;
    guest.serve(socket).await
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
