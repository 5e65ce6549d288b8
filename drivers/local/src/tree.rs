//! All the processes of one sandbox: its guest, and what descends from it or shares its session.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use procfs::net::TcpState;
use procfs::process::{Process, all_processes};

/// For one process to heed SIGSTOP.
const STOP_LIMIT: Duration = Duration::from_millis(200);

/// Parents come before their children.
pub fn members(guest: i32) -> Vec<i32> {
    let all = all_processes().into_iter().flatten().filter_map(|process| process.ok()?.stat().ok());
    let mut rest: Vec<_> = all.filter(|stat| stat.state != 'Z').collect();
    rest.sort_by_key(|stat| stat.starttime);
    let mut members = Vec::new();
    loop {
        let known = members.len();
        rest.retain(|stat| {
            let belongs = stat.session == guest || members.contains(&stat.ppid);
            members.extend(belongs.then_some(stat.pid));
            !belongs
        });
        if members.len() == known {
            return members;
        }
    }
}

/// Stops them all, and goes round again for any that were being forked meanwhile.
pub fn freeze(guest: i32) -> Vec<i32> {
    let mut frozen = Vec::new();
    loop {
        let more: Vec<_> = members(guest).into_iter().filter(|pid| !frozen.contains(pid)).collect();
        if more.is_empty() {
            return frozen;
        }
        for pid in &more {
            signal([pid].into_iter(), Signal::SIGSTOP);
            // A shell that is still running would see its job stop, and put it in the background.
            let is_running =
                || Process::new(*pid).and_then(|it| it.stat()).is_ok_and(|stat| matches!(stat.state, 'R' | 'S'));
            let deadline = Instant::now() + STOP_LIMIT;
            while *pid != guest && Some(pid) != more.last() && is_running() && Instant::now() < deadline {
                std::thread::sleep(Duration::from_micros(50));
            }
        }
        frozen.extend(more);
    }
}

/// Children first, so that no shell wakes to find its job stopped.
pub fn thaw(guest: i32) {
    signal(members(guest).iter().rev(), Signal::SIGCONT);
}

/// Frozen first, so that none is orphaned out of reach. Returns when all have gone, or after two seconds.
pub async fn destroy(guest: i32) {
    let doomed = freeze(guest);
    signal(doomed.iter(), Signal::SIGKILL);
    let lives = |pid: &i32| Process::new(*pid).is_ok_and(|process| process.is_alive());
    for _ in 0..1000 {
        if !doomed.iter().any(lives) {
            return;
        }
        tokio::time::sleep(Duration::from_millis(2)).await;
    }
}

fn signal<'a>(pids: impl Iterator<Item = &'a i32>, signal: Signal) {
    // One that has exited needs no signal.
    pids.for_each(|pid| _ = kill(Pid::from_raw(*pid), signal));
}

/// The TCP ports that the sandbox's own processes listen on, in order. `None` if only the guest is left.
pub fn listening(guest: i32) -> Option<Vec<u16>> {
    let apps: Vec<_> = members(guest).into_iter().filter(|pid| *pid != guest).flat_map(Process::new).collect();
    let descriptors = apps.iter().flat_map(Process::fd).flatten().flatten();
    let sockets = descriptors
        .filter_map(|fd| if let procfs::process::FDTarget::Socket(inode) = fd.target { Some(inode) } else { None });
    let sockets: HashSet<_> = sockets.collect();
    let app = apps.first()?;
    if sockets.is_empty() {
        return Some(Vec::new());
    }
    let table = app.tcp().into_iter().chain(app.tcp6()).flatten();
    let own = table.filter(|socket| socket.state == TcpState::Listen && sockets.contains(&socket.inode));
    let mut ports: Vec<_> = own.map(|socket| socket.local_address.port()).collect();
    ports.sort_unstable();
    Some(ports)
}
