//! Reaches the guest through the VMM's Unix socket, with Firecracker's handshake.

use std::io::ErrorKind;
use std::path::Path;
use std::time::Duration;

use hatchway_api::internal::Refused;
use hatchway_tunnel::hello::{GUEST_PORT, read_line};
use hatchway_tunnel::unix;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::handover::{connection_failed, unreachable};
use super::socket;

/// How long a VM that is booting is waited for. A paused one answers nothing at all.
const LIMIT: Duration = Duration::from_secs(4);
const RETRY_AFTER: Duration = Duration::from_millis(20);
/// vhost-device-vsock stops serving if a connection is closed before it has been answered.
const UNANSWERED_KEPT: Duration = Duration::from_secs(60);

pub async fn connect(path: &Path, vmm_pid: i32) -> Result<UnixStream, Refused> {
    let deadline = Instant::now() + LIMIT;
    loop {
        let not_yet = match unix::connect(path).await {
            Ok(socket) => match handshake(socket, path, vmm_pid, deadline).await? {
                Some(socket) => return Ok(socket),
                None => unreachable(format!("no guest agent listens on VSOCK port {GUEST_PORT} in the VM")),
            },
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                return Err(connection_failed("the bridge", path, &error));
            }
            Err(error) => connection_failed("the bridge", path, &error),
        };
        if Instant::now() + 5 * RETRY_AFTER > deadline {
            return Err(not_yet);
        }
        sleep(RETRY_AFTER).await;
    }
}

/// `None` if the VMM closed the connection, which is how it says that nothing listens.
async fn handshake(
    mut socket: UnixStream,
    path: &Path,
    vmm_pid: i32,
    deadline: Instant,
) -> Result<Option<UnixStream>, Refused> {
    socket::check_listener(&socket, path, vmm_pid)?;
    if socket.write_all(format!("CONNECT {GUEST_PORT}\n").as_bytes()).await.is_err() {
        return Ok(None);
    }
    match timeout_at(deadline, read_line(&mut socket)).await {
        Ok(Ok(line)) if line.starts_with("OK ") => socket::check_other_end(&socket, vmm_pid).map(|()| Some(socket)),
        Ok(_) => Ok(None),
        Err(_) => {
            tokio::spawn(async move { timeout(UNANSWERED_KEPT, read_line(&mut socket)).await });
            Err(unreachable(format!("the VMM gave no answer in {LIMIT:?}; is the VM paused?")))
        }
    }
}
