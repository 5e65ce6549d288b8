//! Unix sockets at paths of any length. A socket address holds 108 bytes, and a jail's paths can be longer.

use std::fs::Permissions;
use std::io::{self, ErrorKind};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{Mode, OFlags};
use tokio::net::{UnixListener, UnixStream};

pub async fn connect(path: &Path) -> io::Result<UnixStream> {
    let (_file, short) = shorten(path)?;
    UnixStream::connect(short).await
}

/// Takes the place of a socket that nothing listens on. Anyone may connect, so the listener checks its peers.
pub async fn listen(path: &Path) -> io::Result<UnixListener> {
    let is_socket = std::fs::symlink_metadata(path).is_ok_and(|file| file.file_type().is_socket());
    if is_socket && connect(path).await.is_err_and(|error| error.kind() == ErrorKind::ConnectionRefused) {
        std::fs::remove_file(path)?;
    }
    let path = std::path::absolute(path)?;
    let (dir, name) = path.parent().zip(path.file_name()).ok_or(ErrorKind::InvalidInput)?;
    let (_dir, short) = shorten(dir)?;
    let listener = UnixListener::bind(short.join(name))?;
    std::fs::set_permissions(&path, Permissions::from_mode(0o666))?;
    Ok(listener)
}

/// Another name for `path`, good for as long as the descriptor is open.
fn shorten(path: &Path) -> io::Result<(OwnedFd, PathBuf)> {
    let file = rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?;
    let short = format!("/proc/self/fd/{}", file.as_raw_fd()).into();
    Ok((file, short))
}
