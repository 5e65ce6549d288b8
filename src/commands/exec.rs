//! `hatchway exec`.

use std::io::{self, ErrorKind};
use std::pin::pin;
use std::time::Duration;

use anyhow::{Result, bail};
use futures_util::{FutureExt, Stream, StreamExt, TryStreamExt, stream};
use hatchway_api::guest::process::{Output, Program, Start};
use hatchway_api::guest::rpc::Data;
use hatchway_client::exec::Said;
use hatchway_client::{Client, Sandbox};
use hatchway_policy::{Access, SandboxId};
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::sleep;

use super::session;

const SIGPIPE: i32 = 13;
/// How long a signal waits for the command that it is meant for.
const START_GRACE: Duration = Duration::from_secs(2);

/// Where a command runs, and how.
#[derive(clap::Args)]
pub struct Place {
    pub id: SandboxId,
    /// The sandbox's user to run as [default: the guest's choice]
    #[arg(long, short, value_name = "NAME", default_value = "", hide_default_value = true)]
    pub user: String,
    /// The sandbox's directory to start in
    #[arg(long, value_name = "DIR")]
    cwd: Option<String>,
    /// Set a variable
    #[arg(long, short, value_name = "NAME=VALUE", value_parser = parse_variable)]
    env: Vec<(String, String)>,
}

pub fn parse_variable(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(name, value)| (name.into(), value.into())).ok_or("it needs a name, = and a value")
}

impl Place {
    pub fn program(&self, command: Vec<String>) -> Program {
        let mut command = command.into_iter();
        let (cmd, envs) = (command.next().unwrap_or_default(), self.env.iter().cloned().collect());
        Program { cmd, args: command.collect(), envs, cwd: self.cwd.clone() }
    }
}

#[derive(clap::Args)]
pub struct Exec {
    #[command(flatten)]
    place: Place,
    /// The program and its arguments, which no shell reads
    #[arg(last = true, required = true)]
    command: Vec<String>,
}

impl Exec {
    /// Returns the command's exit status.
    pub async fn run(self, client: &Client) -> Result<i32> {
        let start = Start { process: self.place.program(self.command), paced: true, ..Start::default() };
        let Place { id, user, .. } = self.place;
        session::with(client, id, session::allowing(Access::Exec), async |sandbox| {
            attend(&sandbox, &start, &user).await
        })
        .await
    }
}

async fn attend(sandbox: &Sandbox, start: &Start, user: &str) -> Result<i32> {
    // Caught from before it starts, or an early one would end this process and leave the command running.
    let mut signals = pin!(signals()?.peekable());
    let mut running = tokio::select! {
        running = sandbox.start(start, user) => running?,
        () = signals.as_mut().peek().then(|_| sleep(START_GRACE)) => bail!("interrupted; the command was not seen to start"),
    };
    let pid = running.pid;
    // If it cannot be told, there is no use in staying.
    let forwarding = signals.map(Ok).try_for_each(|number| sandbox.signal(pid, number));
    let feeding = async {
        match sandbox.feed(pid, tokio::io::stdin()).await {
            // A command need not read its input, nor wait for the end of it.
            Ok(()) | Err(hatchway_client::Error::Guest(_) | hatchway_client::Error::Sandbox { status: 404, .. }) => {
                std::future::pending().await
            }
            Err(error) => error,
        }
    };
    let output = async {
        let (mut stdout, mut stderr) = (tokio::io::stdout(), tokio::io::stderr());
        loop {
            let written = match running.next().await? {
                Said::Output(Output::Stdout(Data(bytes)) | Output::Pty(Data(bytes))) => {
                    write(&mut stdout, &bytes).await
                }
                Said::Output(Output::Stderr(Data(bytes))) => write(&mut stderr, &bytes).await,
                Said::End(end) => return Ok(end.shell_status()),
            };
            if let Err(error) = written {
                _ = sandbox.signal(pid, SIGPIPE).await;
                return if error.kind() == ErrorKind::BrokenPipe { Ok(128 + SIGPIPE) } else { Err(error.into()) };
            }
        }
    };
    tokio::select! {
        biased;
        status = output => status,
        error = feeding => Err(anyhow::Error::from(error).context("cannot pass on standard input")),
        Err(error) = forwarding => Err(error.into()),
    }
}

fn signals() -> io::Result<impl Stream<Item = i32>> {
    let kinds = [SignalKind::interrupt(), SignalKind::terminate(), SignalKind::hangup(), SignalKind::quit()];
    let caught = kinds.into_iter().map(|kind| {
        let mut caught = signal(kind)?;
        Ok(stream::poll_fn(move |cx| caught.poll_recv(cx)).map(move |()| kind.as_raw_value()))
    });
    caught.collect::<io::Result<Vec<_>>>().map(stream::select_all)
}

pub async fn write(to: &mut (impl AsyncWrite + Unpin), bytes: &[u8]) -> io::Result<()> {
    to.write_all(bytes).await?;
    to.flush().await
}
