//! Gives a sandbox a loopback of its own.

use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use nix::fcntl::{OFlag, open};
use nix::libc;
use nix::sched::{CloneFlags, unshare};
use nix::sys::socket::{AddressFamily, SockFlag, SockType, socket};
use nix::sys::stat::Mode;
use nix::unistd::{getgid, getuid, write};

/// Some kernels and containers refuse it.
pub fn can_isolate(executable: &Path) -> bool {
    let mut probe = Command::new(executable);
    isolate(probe.arg("--version").stdout(Stdio::null()));
    probe.status().is_ok_and(|status| status.success())
}

/// Without the privilege for a network namespace it takes a user namespace too, in which the user stays the same.
#[expect(unsafe_code, reason = "a namespace must be entered between fork and exec")]
pub fn isolate(command: &mut Command) {
    let (users, groups) = (format!("{0} {0} 1", getuid()), format!("{0} {0} 1", getgid()));
    let enter = move || {
        if unshare(CloneFlags::CLONE_NEWNET).is_err() {
            unshare(CloneFlags::CLONE_NEWUSER | CloneFlags::CLONE_NEWNET)?;
            let maps =
                [(c"/proc/self/setgroups", "deny"), (c"/proc/self/uid_map", &users), (c"/proc/self/gid_map", &groups)];
            for (file, text) in maps {
                write(open(file, OFlag::O_WRONLY, Mode::empty())?, text.as_bytes())?;
            }
        }
        raise_loopback()
    };
    // SAFETY: the closure makes only system calls, and allocates nothing.
    unsafe { command.pre_exec(enter) };
}

#[expect(unsafe_code, reason = "an interface's flags are set with an ioctl")]
fn raise_loopback() -> io::Result<()> {
    let socket = socket(AddressFamily::Inet, SockType::Datagram, SockFlag::SOCK_CLOEXEC, None)?;
    let mut ifr_name = [0; libc::IFNAMSIZ];
    (ifr_name[0], ifr_name[1]) = (b'l' as _, b'o' as _);
    let request = libc::ifreq { ifr_name, ifr_ifru: libc::__c_anonymous_ifr_ifru { ifru_flags: libc::IFF_UP as _ } };
    // SAFETY: SIOCSIFFLAGS reads one `ifreq`, which outlives the call.
    let done = unsafe { libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS as _, &raw const request) };
    if done == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
