//! Both sides of the handover: one message from the bridge, with the connected socket attached.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use hatchway_api::internal::Refused;
use hatchway_policy::process::{Evidence, Expected, Pins, ProcessIdentity, Unverified};
use hatchway_policy::record::Record;
use hatchway_policy::{Activation, SandboxId};
use hatchway_tunnel::{Broken, hello, unix};
use rustix::net::*;
use serde::{Deserialize, Serialize};
use tokio::io::Interest;
use tokio::net::UnixStream;

use super::process;

/// What the bridge was started with. If it has no socket to give, why.
#[derive(Debug, Serialize, Deserialize)]
pub struct Statement {
    pub sandbox: SandboxId,
    pub activation: Activation,
    pub refused: Option<Refused>,
}

pub async fn send(netgtw: &UnixStream, statement: &Statement, socket: Option<UnixStream>) -> anyhow::Result<()> {
    let message = hello::frame(statement)?;
    let attached: Vec<_> = socket.iter().map(AsFd::as_fd).collect();
    let sending = netgtw.async_io(Interest::WRITABLE, || {
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&attached));
        Ok(sendmsg(netgtw, &[IoSlice::new(&message)], &mut control, SendFlags::NOSIGNAL)?)
    });
    Ok(sending.await.map(drop)?)
}

/// Both processes are identified from the kernel's own word on the two sockets, and not from the bridge's.
pub async fn receive(record: &Record, expected: Expected<'_>) -> Result<(Pins, UnixStream), Refused> {
    let endpoint = &record.endpoint;
    let failed = |error| connection_failed("netgtw", Path::new(&endpoint.bridge_socket), &error);
    let connection = unix::connect(Path::new(&endpoint.bridge_socket)).await.map_err(failed)?;
    let bridge = identify_peer(&connection, "bridge")?;
    let (message, socket) = read(&connection).await.map_err(failed)?;
    let statement: Statement = hello::read(&mut &message[..]).await.map_err(|broken| match broken {
        Broken::Version => Refused { reason: Unverified::Version, detail: format!("the bridge: {broken}") },
        _ => unreachable(format!("what listens at {} is not a bridge", endpoint.bridge_socket)),
    })?;
    let socket =
        socket.ok_or_else(|| statement.refused.unwrap_or_else(|| unreachable("the bridge gave no socket".into())))?;
    let socket = std::os::unix::net::UnixStream::from(socket);
    let socket = socket.set_nonblocking(true).and_then(|()| UnixStream::from_std(socket)).map_err(failed)?;
    let vmm = identify_peer(&socket, "VMM")?;

    let detail = format!(
        "the bridge is process {} of user {}, for {} and the activation {}; the VMM is process {} of user {}",
        bridge.pid, bridge.user, statement.sandbox, statement.activation, vmm.pid, vmm.user
    );
    let evidence = Evidence {
        stated_sandbox: statement.sandbox,
        stated_activation: statement.activation,
        vmm_is_registered_executable: process::runs(
            &vmm,
            Path::new(&endpoint.vmm_executable),
            &record.execution.substrate,
        ),
        found: Pins { bridge, vmm },
    };
    let pins = evidence.verify(record, expected).map_err(|reason| match reason {
        Unverified::Unreadable => {
            unreadable(format!("netgtw needs search permission on each directory above {}", endpoint.vmm_executable))
        }
        reason => Refused { reason, detail },
    });
    Ok((pins?, socket))
}

async fn read(bridge: &UnixStream) -> io::Result<(Vec<u8>, Option<OwnedFd>)> {
    let reading = bridge.async_io(Interest::READABLE, || {
        let (mut message, mut space) = (vec![0; 8192], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let length =
            recvmsg(bridge, &mut [IoSliceMut::new(&mut message)], &mut control, RecvFlags::CMSG_CLOEXEC)?.bytes;
        message.truncate(length);
        let socket = control.drain().find_map(|attached| match attached {
            RecvAncillaryMessage::ScmRights(mut sockets) => sockets.next(),
            _ => None,
        });
        Ok((message, socket))
    });
    reading.await
}

fn identify_peer(socket: &UnixStream, what: &str) -> Result<ProcessIdentity, Refused> {
    let pid = socket.peer_cred().ok().and_then(|peer| peer.pid()).filter(|pid| *pid != 0);
    let pid = pid.ok_or_else(|| unreadable(format!("the {what} is outside netgtw's pid namespace")))?;
    process::identify(pid).map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => unreachable(format!("the {what} has exited")),
        _ => unreadable(format!(
            "cannot read /proc/{pid}/exe ({error}); netgtw needs the {what}'s user, or CAP_SYS_PTRACE"
        )),
    })
}

pub fn connection_failed(who: &str, path: &Path, error: &io::Error) -> Refused {
    match error.kind() {
        io::ErrorKind::PermissionDenied => unreadable(format!(
            "{who} needs write permission on {}, and search permission on each directory above it",
            path.display()
        )),
        _ => unreachable(format!("{who} cannot connect to {}: {error}", path.display())),
    }
}

pub fn unreachable(detail: String) -> Refused {
    Refused { reason: Unverified::Unreachable, detail }
}

pub fn unreadable(detail: String) -> Refused {
    Refused { reason: Unverified::Unreadable, detail }
}
