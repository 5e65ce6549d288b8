//! Passes a running proxy's listeners to its successor, so that no connection is refused between the two.
//!
//! The successor calls on a socket in the state directory. Pingora sends it the descriptors, the directory's lock among
//! them. The predecessor goes on accepting until the successor says that it does too, so one that fails costs nothing.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{ErrorKind, Write};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;

use anyhow::{Context, Result};
use hatchway_tunnel::unix;
use pingora_core::server::Fds;
use tokio::io::AsyncReadExt;

const CALLS: &str = "handover.sock";
const DESCRIPTORS: &str = "descriptors.sock";

pub type Descriptors = BTreeMap<String, OwnedFd>;

/// Goes on serving unless it is told.
pub struct Predecessor(UnixStream);

impl Predecessor {
    /// `None` if no proxy is running in `dir`.
    #[expect(unsafe_code, reason = "Pingora gives descriptors as numbers")]
    pub fn take_from(dir: &Path) -> Result<Option<(Self, Descriptors)>> {
        let called = File::open(dir).and_then(|dir| Ok((UnixStream::connect(short(&dir, CALLS))?, dir)));
        let (call, dir) = match called {
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::ConnectionRefused) => {
                return Ok(None);
            }
            called => called?,
        };
        let mut given = Fds::new();
        given.get_from_sock(&*short(&dir, DESCRIPTORS)).context("the running proxy did not hand over its listeners")?;
        let (names, numbers) = given.serialize();
        // SAFETY: each has just been received, and nothing else in this process knows it.
        let descriptors = numbers.into_iter().map(|number| unsafe { OwnedFd::from_raw_fd(number) });
        Ok(Some((Self(call), names.into_iter().zip(descriptors).collect())))
    }

    pub fn dismiss(mut self) {
        // One that has gone needs no telling.
        _ = self.0.write_all(b"\n");
    }
}

/// The future resolves when a successor has taken over. The socket is this proxy's when this returns.
pub async fn offer(dir: &Path, descriptors: Descriptors) -> Result<impl Future<Output = ()> + use<>> {
    _ = std::fs::remove_file(dir.join(CALLS));
    let (listener, dir) = (unix::listen(&dir.join(CALLS)).await?, File::open(dir)?);
    // Its directory may be one that others can enter.
    let is_own = |call: &tokio::net::UnixStream| {
        call.peer_cred().is_ok_and(|peer| peer.uid() == rustix::process::geteuid().as_raw())
    };
    Ok(async move {
        loop {
            let Ok((mut call, _)) = listener.accept().await else {
                tokio::time::sleep(std::time::Duration::from_millis(50)).await;
                continue;
            };
            if !is_own(&call) {
                continue;
            }
            let (mut offered, path) = (Fds::new(), short(&dir, DESCRIPTORS));
            descriptors.iter().for_each(|(name, descriptor)| offered.add(name.clone(), descriptor.as_raw_fd()));
            _ = tokio::task::spawn_blocking(move || offered.send_to_sock(&*path)).await;
            if call.read_u8().await.is_ok() {
                return;
            }
            tracing::warn!("a successor did not start; going on");
        }
    })
}

/// Fits a socket's address, however long the directory's path.
fn short(dir: &File, name: &str) -> String {
    format!("/proc/self/fd/{}/{name}", dir.as_raw_fd())
}
