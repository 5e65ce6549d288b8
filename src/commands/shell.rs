//! `hatchway shell`.

use std::io::{IsTerminal, Write};

use anyhow::{Result, bail, ensure};
use futures_util::{SinkExt, StreamExt};
use hatchway_api::guest::Operation;
use hatchway_api::guest::process::Size;
use hatchway_api::guest::socket::{Ask, Tell, text};
use hatchway_client::Client;
use hatchway_client::sandbox::Socket;
use hatchway_node::listen;
use hatchway_policy::Access;
use rustix::stdio::stdin;
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};
use tokio::signal::unix::{SignalKind, signal};
use tokio_tungstenite::tungstenite::Message;
use tokio_util::io::ReaderStream;

use super::exec::Place;
use super::session;

const SIGHUP: i32 = 1;

#[derive(clap::Args)]
pub struct Shell {
    #[command(flatten)]
    place: Place,
    /// What to run on the terminal [default: the user's login shell]
    #[arg(last = true)]
    command: Vec<String>,
}

impl Shell {
    /// Returns the shell's exit status.
    pub async fn run(self, client: &Client) -> Result<i32> {
        ensure!(std::io::stdin().is_terminal(), "standard input is not a terminal; use `hatchway exec`");
        let mut program = self.place.program(self.command);
        if let Ok(kind) = std::env::var("TERM") {
            program.envs.entry("TERM".into()).or_insert(kind);
        }
        let start = Ask::Start { program, size: size(), user: self.place.user, paced: true };
        session::with(client, self.place.id, session::allowing(Access::Exec), async |sandbox| {
            let mut socket = sandbox.socket(Operation::Terminal).await?;
            socket.send(text(&start).into()).await?;
            let _raw = Raw::enter()?;
            converse(socket).await
        })
        .await
    }
}

async fn converse(socket: Socket) -> Result<i32> {
    let ((mut sink, mut source), mut resized) = (socket.split(), signal(SignalKind::window_change())?);
    let typing = async {
        let (mut keys, mut stop) = (ReaderStream::new(tokio::io::stdin()), std::pin::pin!(listen::told_to_stop()?));
        loop {
            let message = tokio::select! {
                keys = keys.next() => match keys {
                    Some(Ok(keys)) => Message::Binary(keys),
                    _ => break,
                },
                _ = resized.recv() => text(&Ask::Resize(size())).into(),
                () = &mut stop => break,
            };
            // If it is lost, the other half says why.
            _ = sink.send(message).await;
        }
        _ = tokio::time::timeout(
            std::time::Duration::from_secs(1),
            sink.send(text(&Ask::Signal { signal: SIGHUP }).into()),
        )
        .await;
        Ok(128 + SIGHUP)
    };
    let showing = async {
        let notice = |words: String| eprint!("\r\n[hatchway: {words}]\r\n");
        loop {
            match source.next().await {
                Some(Ok(Message::Binary(output))) => {
                    std::io::stdout().write_all(&output).and_then(|()| std::io::stdout().flush())?
                }
                Some(Ok(Message::Text(tell))) => match serde_json::from_str(&tell) {
                    Ok(Tell::Exit { code }) => return Ok(code),
                    Ok(Tell::Gone) => bail!("the process is gone: the sandbox was started afresh"),
                    Ok(Tell::Error { message, .. }) => bail!(message),
                    Ok(Tell::Reattached { generation, .. }) => {
                        notice(format!("reattached, to generation {generation}"))
                    }
                    Ok(Tell::Skipped { bytes }) => notice(format!("{bytes} bytes of output were lost")),
                    _ => {}
                },
                Some(Ok(Message::Ping(_) | Message::Pong(_))) => {}
                _ => bail!("the connection to the sandbox was closed"),
            }
        }
    };
    tokio::select! { status = showing => status, status = typing => status }
}

fn size() -> Size {
    tcgetwinsize(stdin()).map(|size| Size { cols: size.ws_col, rows: size.ws_row }).unwrap_or_default()
}

/// Every key goes to the sandbox, Ctrl-C too, until this is dropped.
struct Raw(Termios);

impl Raw {
    fn enter() -> Result<Self> {
        let before = tcgetattr(stdin())?;
        let mut raw = before.clone();
        raw.make_raw();
        tcsetattr(stdin(), OptionalActions::Drain, &raw)?;
        Ok(Self(before))
    }
}

impl Drop for Raw {
    fn drop(&mut self) {
        _ = tcsetattr(stdin(), OptionalActions::Drain, &self.0);
    }
}
