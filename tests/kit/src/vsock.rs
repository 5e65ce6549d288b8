//! The witness's other parts: what it does with VSOCK inside the test VM, and a VMM that misbehaves on the host.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, bail, ensure};
use socket2::{Domain, SockAddr, Socket, Type};

/// On the test VM's kernel command line.
pub const MARK: &str = "hatchway.test=vm";
pub const COPY_PORT: u32 = 5000;
const ANY_CID: u32 = u32::MAX;
const LOCAL_CID: u32 = 1;

/// The machine that runs the tests may itself be a VM, whose VSOCK belongs to others.
fn socket() -> Result<Socket> {
    ensure!(std::fs::read_to_string("/proc/cmdline")?.contains(MARK), "VSOCK is only for the test VM");
    Ok(Socket::new(Domain::VSOCK, Type::STREAM, None)?)
}

/// Joins each VSOCK connection to the app's `port`, with nothing but reads and writes.
pub fn copy(port: u16) -> Result<()> {
    let listener = socket()?;
    listener.bind(&SockAddr::vsock(ANY_CID, COPY_PORT))?;
    listener.listen(16)?;
    loop {
        let (host, app) = (listener.accept()?.0, Socket::from(TcpStream::connect(("127.0.0.1", port))?));
        for (from, to) in [(host.try_clone()?, app.try_clone()?), (app, host)] {
            std::thread::spawn(move || pump(&from, &to));
        }
    }
}

fn pump(mut from: &Socket, mut to: &Socket) -> Result<()> {
    let mut buffer = vec![0; 256 * 1024];
    while let length @ 1.. = from.read(&mut buffer)? {
        to.write_all(&buffer[..length])?;
    }
    Ok(to.shutdown(Shutdown::Write)?)
}

/// Connects from inside the VM, and says whether that was taken, and if so whether anything was said.
pub fn knock(port: u32) -> Result<&'static str> {
    let mut socket = socket()?;
    if socket.connect(&SockAddr::vsock(LOCAL_CID, port)).is_err() {
        return Ok("refused");
    }
    Ok(if socket.read(&mut [0]).is_ok_and(|length| length > 0) { "greeted" } else { "closed" })
}

/// A VMM whose guest is another process, at the socket `GUEST`. It does as Firecracker does, but for its one trick:
///
/// | `then` | |
/// |---|---|
/// | `serve GUEST` | none |
/// | `hand-over GUEST` | makes the listener, and leaves a child to answer on it |
/// | `exec GUEST PROGRAM` | after its first connection has ended, goes on as `PROGRAM` |
pub fn stand_in(socket: &Path, then: &[&str]) -> Result<()> {
    let inherited = socket == Path::new("-");
    let listener = match inherited {
        true => UnixListener::from(std::os::fd::AsFd::as_fd(&std::io::stdin()).try_clone_to_owned()?),
        false => UnixListener::bind(socket)?,
    };
    let heir = |program: &Path, guest| -> Result<Command> {
        let mut command = Command::new(program);
        command.args(["stand-in", "-", "serve", guest]).stdin(OwnedFd::from(listener.try_clone()?));
        Ok(command)
    };
    if !inherited {
        println!("{{}}");
    }
    match then {
        ["serve", guest] => loop {
            _ = relay(listener.accept()?.0, guest);
        },
        ["hand-over", guest] => Ok(heir(&std::env::current_exe()?, guest)?.status().map(drop)?),
        ["exec", guest, program] => {
            relay(listener.accept()?.0, guest)?.join().ok().context("the relay failed")?;
            Err(heir(program.as_ref(), guest)?.exec().into())
        }
        _ => bail!("no such trick"),
    }
}

/// When either end stops sending, both are closed: Firecracker has no half-close.
fn relay(host: UnixStream, guest: &str) -> Result<std::thread::JoinHandle<()>> {
    let (mut line, mut guest) = (String::new(), UnixStream::connect(guest)?);
    BufReader::new(&host).read_line(&mut line)?;
    guest.write_all(line.as_bytes())?;
    let [_, last] = [(guest.try_clone()?, host.try_clone()?), (host, guest)].map(|(from, to)| {
        std::thread::spawn(move || {
            let to = Socket::from(to);
            _ = pump(&from.into(), &to);
            _ = to.shutdown(Shutdown::Both);
        })
    });
    Ok(last)
}
