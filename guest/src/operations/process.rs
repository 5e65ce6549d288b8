//! Processes that clients start. Each leads a session of its own, and outlives its client.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::pin::pin;
use std::process::{Command, ExitStatus, Stdio};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt};
use hatchway_api::guest::process::{End, Listed, Selector, Size, Start};
use hatchway_api::guest::rpc::{Fault, FaultCode};
use hatchway_api::secret::random_hex;
use hatchway_transfer::at;
use hatchway_tunnel::CHUNK;
use parking_lot::Mutex;
use rustix::process::{Pid, Resource, Signal, ioctl_tiocsctty, kill_process_group, setrlimit, setsid};
use rustix::termios::{Winsize, tcsetwinsize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::process::{ChildStderr, ChildStdin, ChildStdout};
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::output::{Channel, Output, Reader};
use super::users::User;
use crate::Guest;

const MOST_RUNNING: usize = 4096;
/// Terminals that have ended, for a client that was away to learn how.
const ENDED_KEPT: usize = 16;
/// How long output is waited for from what is left of a terminal or of a killed command.
const LAST_OUTPUT: Duration = Duration::from_millis(50);
const USUAL_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

#[derive(Default)]
pub struct Processes {
    running: Mutex<Vec<Arc<Process>>>,
    ended: Mutex<VecDeque<Arc<Process>>>,
}

pub struct Process {
    /// Unlike its pid, it names nothing in a sandbox that was started afresh.
    pub id: String,
    pub about: Listed,
    pub output: Arc<Output>,
    pub has_terminal: bool,
    /// The reader of a client that was cut off, which holds its place until it is back.
    pub absent_reader: Mutex<Option<Reader>>,
    input: tokio::sync::Mutex<Option<Box<dyn AsyncWrite + Send + Unpin>>>,
    terminal: Mutex<Option<OwnedFd>>,
    ended: CancellationToken,
}

impl Processes {
    pub fn list(&self) -> Vec<Listed> {
        self.running.lock().iter().map(|process| process.about.clone()).collect()
    }

    pub fn find(&self, selector: &Selector) -> Result<Arc<Process>, Fault> {
        let is_meant = |process: &&Arc<Process>| match selector {
            Selector::Pid(pid) => process.about.pid == *pid,
            Selector::Tag(tag) => process.about.tag.as_ref() == Some(tag),
        };
        let found = self.running.lock().iter().rev().find(is_meant).cloned();
        found.ok_or_else(|| FaultCode::NotFound.saying("no such process is running"))
    }

    pub fn terminal(&self, id: &str) -> Option<Arc<Process>> {
        self.running.lock().iter().chain(&*self.ended.lock()).find(|process| process.id == id).cloned()
    }
}

/// The reader has all of its output.
pub fn start(guest: &Arc<Guest>, user: &User, start: Start) -> Result<(Arc<Process>, Reader), Fault> {
    if guest.processes.running.lock().len() >= MOST_RUNNING {
        return Err(FaultCode::ResourceExhausted.saying(format!("{MOST_RUNNING} processes are running already")));
    }
    let mut command = command(guest, user, &start)?;
    let terminal = start.pty.map(|pty| open_terminal(&mut command, user, pty.size)).transpose()?;
    let unable = |error| FaultCode::InvalidArgument.saying(format!("cannot start {:?}: {error}", start.process.cmd));
    let (mut child, exit) = guest.children.spawn(&mut command).map_err(unable)?;

    let master = terminal.as_ref().map(|terminal| terminal.as_fd().try_clone_to_owned()).transpose()?;
    let (input, output): (Option<Box<dyn AsyncWrite + Send + Unpin>>, _) = match terminal {
        Some(terminal) => {
            let (output, input) = terminal.into_split();
            (Some(Box::new(input)), pieces(Channel::Pty, Some(output)))
        }
        None => {
            let stdout = pieces(Channel::Stdout, child.stdout.take().map(ChildStdout::from_std).transpose()?);
            let stderr = pieces(Channel::Stderr, child.stderr.take().map(ChildStderr::from_std).transpose()?);
            let stdin = child.stdin.take().map(ChildStdin::from_std).transpose()?;
            (stdin.map(|stdin| Box::new(stdin) as _), stream::select(stdout, stderr).boxed())
        }
    };
    let process = Arc::new(Process {
        id: random_hex(12),
        about: Listed { config: start.process, pid: child.id(), tag: start.tag },
        output: Arc::default(),
        has_terminal: master.is_some(),
        absent_reader: Mutex::default(),
        input: input.into(),
        terminal: master.into(),
        ended: CancellationToken::new(),
    });
    guest.processes.running.lock().push(process.clone());
    let reader = process.output.reader(0, start.paced);
    tokio::spawn(attend(guest.clone(), process.clone(), output, exit));
    Ok((process, reader))
}

#[expect(unsafe_code, reason = "a session, a terminal and a user must be taken between fork and exec")]
fn command(guest: &Guest, user: &User, start: &Start) -> Result<Command, Fault> {
    let program = &start.process;
    let dir = user.resolve(program.cwd.as_deref().unwrap_or_default());
    if !dir.is_dir() {
        return Err(FaultCode::InvalidArgument.saying(format!("there is no directory {} to start in", dir.display())));
    }
    let mut command = Command::new(&program.cmd);
    command.args(&program.args).current_dir(&dir).stdout(Stdio::piped()).stderr(Stdio::piped());
    command.stdin(if start.stdin == Some(false) { Stdio::null() } else { Stdio::piped() });
    command
        .env("PATH", std::env::var_os("PATH").unwrap_or(USUAL_PATH.into()))
        .env("HOME", &user.home)
        .env_remove("PWD");
    command.envs([("USER", &user.name), ("LOGNAME", &user.name), ("SHELL", &user.shell)]);
    command.envs(start.pty.map(|_| ("TERM", "xterm-256color"))).envs(guest.environment()).envs(&program.envs);

    let (ids, has_terminal, descriptors) = (user.ids.clone(), start.pty.is_some(), guest.usual_descriptors);
    let prepare = move || {
        setsid()?;
        if has_terminal {
            ioctl_tiocsctty(rustix::stdio::stdin())?;
        }
        setrlimit(Resource::Nofile, descriptors)?;
        Ok(ids.iter().try_for_each(|ids| ids.assume())?)
    };
    // SAFETY: the closure makes only system calls, and allocates nothing.
    unsafe { command.pre_exec(prepare) };
    Ok(command)
}

fn open_terminal(command: &mut Command, user: &User, size: Size) -> io::Result<pty_process::Pty> {
    let (master, slave) = pty_process::open().map_err(io::Error::other).map_err(at("/dev/ptmx".as_ref()))?;
    tcsetwinsize(&master, window(size))?;
    rustix::fs::fchown(&slave, user.ids.as_ref().map(|ids| ids.uid), None)?;
    let slave = || slave.as_fd().try_clone_to_owned();
    command.stdin(slave()?).stdout(slave()?).stderr(slave()?);
    Ok(master)
}

fn window(Size { cols, rows }: Size) -> Winsize {
    let or = |given, usual| if given == 0 { usual } else { given };
    Winsize { ws_col: or(cols, 80), ws_row: or(rows, 24), ws_xpixel: 0, ws_ypixel: 0 }
}

/// An error is the end too: that is how a terminal says that nothing has it open.
fn pieces(
    channel: Channel,
    source: Option<impl AsyncRead + Send + Unpin + 'static>,
) -> BoxStream<'static, (Channel, Vec<u8>)> {
    let next = move |state: Option<(_, Vec<u8>)>| async move {
        let (mut source, mut buffer) = state?;
        buffer.clear();
        AsyncReadExt::read_buf(&mut source, &mut buffer).await.ok().filter(|count| *count > 0)?;
        Some(((channel, buffer.clone()), Some((source, buffer))))
    };
    stream::unfold(source.map(|source| (source, Vec::with_capacity(CHUNK))), next).boxed()
}

/// As with ssh, a command has ended when it has exited and nothing holds its output open.
async fn attend(
    guest: Arc<Guest>,
    process: Arc<Process>,
    mut output: BoxStream<'static, (Channel, Vec<u8>)>,
    exit: oneshot::Receiver<ExitStatus>,
) {
    let exit = exit.map(Result::unwrap_or_default).shared();
    let mut over = pin!(
        exit.clone()
            .then(async |status| {
                if !process.has_terminal && status.signal().is_none() {
                    std::future::pending().await
                }
            })
            .fuse()
    );
    // More than a pipe or a terminal can have held when the process ended.
    let (mut is_over, mut left) = (false, 2 << 20_usize);
    loop {
        process.output.room(|| guest.is_linked()).await;
        let next = tokio::select! {
            biased;
            () = &mut over, if !is_over => { is_over = true; continue }
            next = output.next() => next,
            () = sleep(LAST_OUTPUT), if is_over => None,
        };
        let Some((channel, bytes)) = next.filter(|_| left > 0) else { break };
        left -= if is_over { bytes.len().max(1024).min(left) } else { 0 };
        process.output.push(channel, bytes);
    }
    let status = exit.await;

    guest.processes.running.lock().retain(|other| !Arc::ptr_eq(other, &process));
    process.output.finish(End {
        exit_code: status.code().unwrap_or(-1),
        exited: status.code().is_some(),
        status: status.to_string(),
        error: (!status.success()).then(|| status.to_string()),
        signal: status.signal(),
    });
    process.ended.cancel();
    (*process.input.lock().await, *process.terminal.lock()) = (None, None);
    if process.has_terminal {
        let mut ended = guest.processes.ended.lock();
        ended.truncate(ENDED_KEPT - 1);
        ended.push_front(process.clone());
    }
}

impl Process {
    pub async fn write(&self, bytes: Bytes) -> Result<(), Fault> {
        let closed = || FaultCode::FailedPrecondition.saying("the process's standard input is not open");
        let writing = async {
            self.input.lock().await.as_mut().ok_or_else(closed)?.write_all(&bytes).await.map_err(|_| closed())
        };
        self.ended.run_until_cancelled(writing).await.ok_or_else(closed)?
    }

    pub async fn close_input(&self) -> Result<(), Fault> {
        if self.has_terminal {
            return Err(FaultCode::FailedPrecondition.saying("a terminal cannot be closed; send it Ctrl-D"));
        }
        *self.input.lock().await = None;
        Ok(())
    }

    pub fn resize(&self, size: Size) -> Result<(), Fault> {
        let terminal = self.terminal.lock();
        let terminal =
            terminal.as_ref().ok_or_else(|| FaultCode::FailedPrecondition.saying("the process has no terminal"))?;
        Ok(tcsetwinsize(terminal, window(size)).map_err(io::Error::from)?)
    }

    /// To its whole process group.
    pub fn signal(&self, number: i32) -> Result<(), Fault> {
        let signal = Signal::from_named_raw(number)
            .ok_or_else(|| FaultCode::InvalidArgument.saying("there is no such signal"))?;
        // Once it has ended, its id may be another's. A group that is empty needs no signal.
        if let Some(group) = Pid::from_raw(self.about.pid as i32).filter(|_| !self.output.has_ended()) {
            _ = kill_process_group(group, signal);
        }
        Ok(())
    }

    /// Whether or not its client is still there.
    pub fn kill_after(self: Arc<Self>, limit: Duration) {
        tokio::spawn(async move {
            timeout(limit, self.ended.cancelled()).await.or_else(|_| self.signal(Signal::KILL.as_raw()))
        });
    }
}
