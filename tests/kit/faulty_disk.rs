//! Preloaded into real processes, to fail one chosen write.
//!
//! The file that `DISK_PLAN` names holds `kill N DIR` or `full N DIR`. Each write or sync of a file under DIR adds a
//! byte to the file of that name with `.count`. The Nth, which is left half done, kills the process or finds the disk
//! full. The disk stays full while the plan is there.

#![expect(unsafe_code, reason = "it stands in for functions of the C library")]

use std::fs::{self, File};
use std::io::Write;

use nix::errno::Errno;
use nix::libc::{self, c_int, c_long, c_void, off_t, size_t, ssize_t};
use nix::sys::signal::{Signal, raise};

/// `call` does the real thing, for one part in so many of the bytes.
fn guarded(descriptor: c_int, call: impl Fn(size_t) -> c_long) -> c_long {
    let due = || {
        let path = std::env::var("DISK_PLAN").ok()?;
        let plan = fs::read_to_string(&path).ok()?;
        let [fault, nth, dir] = plan.splitn(3, ' ').collect::<Vec<_>>()[..] else { return None };
        fs::read_link(format!("/proc/self/fd/{descriptor}")).ok().filter(|file| file.starts_with(dir))?;
        let mut count = File::options().append(true).open(format!("{path}.count")).ok()?;
        count.write_all(b".").ok()?;
        let past = count.metadata().ok()?.len().checked_sub(nth.parse().ok()?)?;
        Some((fault == "kill" && fs::remove_file(path).is_ok(), past))
    };
    let Some((kills, past)) = due() else { return call(1) };
    if past == 0 {
        call(2);
    }
    if kills {
        _ = raise(Signal::SIGKILL);
    }
    Errno::ENOSPC.set();
    -1
}

// SAFETY, for all four: each makes the system call that its caller asked for, with at most the length that was given.

#[unsafe(no_mangle)]
extern "C" fn write(file: c_int, bytes: *const c_void, length: size_t) -> ssize_t {
    guarded(file, |part| unsafe { libc::syscall(libc::SYS_write, file, bytes, length / part) }) as ssize_t
}

#[unsafe(no_mangle)]
extern "C" fn pwrite64(file: c_int, bytes: *const c_void, length: size_t, at: off_t) -> ssize_t {
    guarded(file, |part| unsafe { libc::syscall(libc::SYS_pwrite64, file, bytes, length / part, at) }) as ssize_t
}

#[unsafe(no_mangle)]
extern "C" fn fsync(file: c_int) -> c_int {
    guarded(file, |_| unsafe { libc::syscall(libc::SYS_fsync, file) }) as c_int
}

#[unsafe(no_mangle)]
extern "C" fn fdatasync(file: c_int) -> c_int {
    guarded(file, |_| unsafe { libc::syscall(libc::SYS_fdatasync, file) }) as c_int
}
