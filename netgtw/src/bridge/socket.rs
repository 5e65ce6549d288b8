//! What the kernel says of who is at the other end of the VMM's socket.

use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use hatchway_api::internal::Refused;
use hatchway_policy::process::Unverified;
use netlink_packet_core::{NLM_F_REQUEST, NetlinkHeader, NetlinkMessage, NetlinkPayload};
use netlink_packet_sock_diag::SockDiagMessage;
use netlink_packet_sock_diag::unix::{ShowFlags, StateFlags, UnixRequest};
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};
use rustix::process::geteuid;
use tokio::net::UnixStream;

use super::handover::{unreachable, unreadable};

/// Before anything is sent: the file is the VMM's user's, and the VMM is what began to listen on it.
pub fn check_listener(socket: &UnixStream, path: &Path, vmm_pid: i32) -> Result<(), Refused> {
    let unexamined = |error| unreadable(format!("the bridge cannot examine {}: {error}", path.display()));
    let owner = std::fs::metadata(path).map_err(unexamined)?.uid();
    let listener = socket.peer_cred().map_err(unexamined)?;
    let (user, pid) = (geteuid().as_raw(), listener.pid().unwrap_or_default());
    if owner == user && listener.uid() == user && pid == vmm_pid {
        return Ok(());
    }
    let detail = format!(
        "{} is user {owner}'s, and process {pid} listens on it; the VMM is process {vmm_pid}, and the bridge user {user}",
        path.display()
    );
    Err(Refused { reason: Unverified::VmmListener, detail })
}

/// Once it is accepted. A listener keeps its maker's credentials wherever it is passed, so this looks at who holds the
/// connection.
pub fn check_other_end(socket: &UnixStream, vmm_pid: i32) -> Result<(), Refused> {
    let other_end = other_end(socket).map_err(|error| {
        unreadable(format!(
            "cannot read the kernel's socket table ({error}); the bridge needs AF_NETLINK and the module unix_diag"
        ))
    })?;
    match holds(vmm_pid, other_end) {
        Ok(true) => Ok(()),
        Ok(false) => {
            let detail = format!("the VMM, process {vmm_pid}, made the listener, but another process answered");
            Err(Refused { reason: Unverified::VmmSocket, detail })
        }
        Err(error) if error.kind() == ErrorKind::NotFound => Err(unreachable("the VMM has exited".into())),
        Err(error) => Err(unreadable(format!(
            "cannot read /proc/{vmm_pid}/fd ({error}); the bridge needs the VMM's user and group, or CAP_SYS_PTRACE"
        ))),
    }
}

/// The inode of the socket that `socket` is connected to. The kernel answers within the call that asks.
fn other_end(socket: &UnixStream) -> io::Result<u32> {
    let inode = rustix::fs::fstat(socket)?.st_ino as u32;
    let query = UnixRequest { state_flags: StateFlags::all(), inode, show_flags: ShowFlags::PEER, cookie: [0xff; 8] };
    let mut header = NetlinkHeader::default();
    header.flags = NLM_F_REQUEST;
    let mut request = NetlinkMessage::new(header, SockDiagMessage::UnixRequest(query).into());
    request.finalize();
    let mut bytes = [0; 1024];
    request.serialize(&mut bytes);

    let kernel = rustix::net::socket_with(
        AddressFamily::NETLINK,
        SocketType::RAW,
        SocketFlags::CLOEXEC,
        Some(netlink::SOCK_DIAG),
    )?;
    rustix::net::send(&kernel, &bytes[..request.buffer_len()], SendFlags::empty())?;
    let (length, _) = rustix::net::recv(&kernel, &mut bytes, RecvFlags::DONTWAIT)?;
    match NetlinkMessage::<SockDiagMessage>::deserialize(&bytes[..length]).map_err(io::Error::other)?.payload {
        NetlinkPayload::InnerMessage(SockDiagMessage::UnixResponse(found)) => Ok(found.peer().unwrap_or_default()),
        NetlinkPayload::Error(error) => Err(error.to_io()),
        _ => Err(ErrorKind::InvalidData.into()),
    }
}

fn holds(pid: i32, socket_inode: u32) -> io::Result<bool> {
    let wanted = format!("socket:[{socket_inode}]");
    for descriptor in std::fs::read_dir(format!("/proc/{pid}/fd"))? {
        match std::fs::read_link(descriptor?.path()) {
            Ok(target) if target.as_os_str() == &*wanted => return Ok(true),
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
            _ => {}
        }
    }
    Ok(false)
}
