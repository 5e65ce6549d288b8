//! What the kernel says of a process.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use hatchway_policy::Substrate;
use hatchway_policy::process::ProcessIdentity;
use procfs::ProcError;
use procfs::process::Process;
use rustix::process::{Pid, PidfdFlags, pidfd_open};
use tokio::net::unix::pipe;

pub fn identify(pid: i32) -> io::Result<ProcessIdentity> {
    let read = || {
        // The handle stays with this process even if its id is given to another, and then fails to read.
        let process = Process::new(pid)?;
        let executable = std::fs::metadata(format!("/proc/{pid}/exe"))?;
        Ok(ProcessIdentity {
            boot_id: procfs::sys::kernel::random::boot_id()?,
            pid,
            user: process.status()?.euid,
            start_time: process.stat()?.starttime,
            executable_device: executable.dev(),
            executable_inode: executable.ino(),
        })
    };
    read().map_err(|error| match error {
        ProcError::PermissionDenied(_) => io::ErrorKind::PermissionDenied.into(),
        ProcError::NotFound(_) => io::ErrorKind::NotFound.into(),
        error => io::Error::other(error),
    })
}

/// Whether it runs the file at `path`, or the one that was there when it started.
/// `None` if netgtw may not look there.
pub fn runs(process: &ProcessIdentity, path: &Path, substrate: &Substrate) -> Option<bool> {
    // In a pod the file is in the VMM's container, and not in netgtw's.
    let root = if let Substrate::Kubernetes { .. } = substrate {
        format!("/proc/{}/root", process.pid)
    } else {
        String::new()
    };
    match std::fs::metadata(format!("{root}{}", path.display())) {
        Ok(file) if (file.dev(), file.ino()) == (process.executable_device, process.executable_inode) => Some(true),
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => None,
        _ => {
            let link = std::fs::read_link(format!("/proc/{}/exe", process.pid)).unwrap_or_default();
            let was = link.to_str().and_then(|link| link.strip_suffix(" (deleted)")).map(Path::new);
            Some(was.is_some_and(|was| was == path || path.canonicalize().is_ok_and(|target| was == target)))
        }
    }
}

/// Resolves when the process that has this id now exits.
pub fn exit_of(pid: i32) -> io::Result<impl Future<Output = ()>> {
    let pidfd = pidfd_open(Pid::from_raw(pid).ok_or(io::ErrorKind::NotFound)?, PidfdFlags::empty())?;
    // tokio has no type for a pidfd, and this one only watches a descriptor for being readable.
    let pidfd = pipe::Receiver::from_owned_fd_unchecked(pidfd)?;
    Ok(async move { _ = pidfd.readable().await })
}

/// Resolves when a pinned process has gone. The identity is compared once the id is held, in case it was reused.
pub async fn gone(pinned: &ProcessIdentity) {
    match (exit_of(pinned.pid), identify(pinned.pid)) {
        (_, Ok(found)) if !found.started_as(pinned) => {}
        (_, Err(error)) if error.kind() == io::ErrorKind::NotFound => {}
        (Ok(exit), _) => exit.await,
        (Err(_), _) => std::future::pending().await,
    }
}
