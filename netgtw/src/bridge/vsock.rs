//! Reaches the guest through the VMM's Unix socket, with Firecracker's handshake.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use hatchway_api::internal::Refused;
use hatchway_policy::process::Unverified;
use hatchway_tunnel::hello::{GUEST_PORT, read_line};
use hatchway_tunnel::unix;
use rustix::process::getuid;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::time::timeout;

use super::handover::unreachable;

/// A paused VM answers nothing at all.
const LIMIT: Duration = Duration::from_secs(4);

pub async fn connect(path: &Path, vmm_pid: i32) -> Result<UnixStream, Refused> {
    let failed = |error: std::io::Error| unreachable(format!("cannot connect to {}: {error}", path.display()));
    let mut socket = unix::connect(path).await.map_err(failed)?;
    let (owner, listener) = (std::fs::metadata(path).map_err(failed)?.uid(), socket.peer_cred().map_err(failed)?);
    if owner != getuid().as_raw() || listener.pid() != Some(vmm_pid) {
        let detail = format!("{} is not the socket of process {vmm_pid}", path.display());
        return Err(Refused { reason: Unverified::VmmListener, detail });
    }
    socket.write_all(format!("CONNECT {GUEST_PORT}\n").as_bytes()).await.map_err(failed)?;
    match timeout(LIMIT, read_line(&mut socket)).await {
        Ok(Ok(line)) if line.starts_with("OK ") => Ok(socket),
        Ok(_) => Err(unreachable("no guest agent listens in the VM".into())),
        Err(_) => Err(unreachable(format!("the VMM gave no answer in {LIMIT:?}; is the VM paused?"))),
    }
}
