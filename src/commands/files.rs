//! `hatchway cp` and `hatchway watch`.

use std::path::Path;

use anyhow::{Result, bail, ensure};
use futures_util::{SinkExt, StreamExt};
use hatchway_api::guest::Operation;
use hatchway_api::guest::socket::{Ask, Tell, text};
use hatchway_client::{Client, Sandbox};
use hatchway_node::listen;
use hatchway_policy::{Access, SandboxId};
use indicatif::ProgressStyle;
use tokio_tungstenite::tungstenite::Message;

use super::session;
use crate::print::{self, Output};

#[derive(clap::Args)]
pub struct Copy {
    /// The sandbox's user to act as [default: the guest's choice]
    #[arg(long, short, value_name = "NAME", default_value = "", hide_default_value = true)]
    user: String,
    /// Taken for scp's sake. A directory is always copied with all that is in it
    #[arg(long, short)]
    recursive: bool,
    /// What to copy, and last where to. ID:PATH is in a sandbox
    #[arg(value_name = "PATH", num_args = 2.., required = true)]
    paths: Vec<String>,
}

/// As with scp, a colon after a slash is part of a local name.
fn remote(text: &str) -> Option<(SandboxId, &str)> {
    text.split_once(':').and_then(|(id, path)| Some((id.parse().ok()?, path)))
}

impl Copy {
    pub async fn run(mut self, client: &Client) -> Result<()> {
        let (destination, user) = (self.paths.pop().unwrap_or_default(), &self.user);
        // Several things can go only into a directory.
        let slash = if self.paths.len() > 1 && !destination.ends_with(':') { "/" } else { "" };
        let destination = format!("{destination}{slash}");
        let (mut from, bar) = (self.paths.iter().map(|path| remote(path).map(|(id, _)| id)), print::spinner(""));
        let first = from.next().flatten();
        ensure!(from.all(|id| id == first), "all that is copied must come from one place");
        let (id, access) = match (first, remote(&destination)) {
            (None, Some((id, _))) => (id, Access::Write),
            (Some(id), None) => (id, Access::Read),
            _ => bail!("one side must be in a sandbox, as ID:PATH, and the other on this machine"),
        };
        bar.set_style(ProgressStyle::with_template("{spinner} {binary_bytes} at {binary_bytes_per_sec}  {wide_msg}")?);
        let copying = async |sandbox: Sandbox| {
            for source in &self.paths {
                bar.set_message(print::plain(source));
                let bar = bar.clone();
                let progress = move |bytes| bar.inc(bytes as u64);
                match (remote(source), remote(&destination)) {
                    (Some((_, source)), _) => sandbox.download(source, Path::new(&destination), user, progress).await?,
                    (_, to) => sandbox.upload(source, to.map_or("", |(_, path)| path), user, progress).await?,
                }
            }
            Ok(())
        };
        // Stopped in good order, so that no partial file stays behind.
        let stop = listen::told_to_stop()?;
        session::with(client, id, session::allowing(access), async |sandbox| {
            tokio::select! { copied = copying(sandbox) => copied, () = stop => bail!("the copy was interrupted") }
        })
        .await
    }
}

#[derive(clap::Args)]
pub struct Watch {
    id: SandboxId,
    /// A directory in the sandbox
    path: String,
    /// Watch the directories below it too
    #[arg(long, short)]
    recursive: bool,
    /// The sandbox's user to act as [default: the guest's choice]
    #[arg(long, short, value_name = "NAME", default_value = "", hide_default_value = true)]
    user: String,
}

impl Watch {
    pub async fn run(self, client: &Client, output: Output) -> Result<()> {
        let (Self { id, path, recursive, user }, stop) = (self, listen::told_to_stop()?);
        let watching = async |sandbox: Sandbox| {
            let mut socket = sandbox.socket(Operation::Watch).await?;
            socket.send(text(&Ask::Watch { path, recursive, user }).into()).await?;
            while let Some(Ok(message)) = socket.next().await {
                let Message::Text(json) = message else { continue };
                let Ok(tell) = serde_json::from_str(&json) else { continue };
                let line = match &tell {
                    Tell::Error { message, .. } => bail!(message.clone()),
                    _ if output.json => text(&tell),
                    Tell::Changed { change, path } => format!("{change} {}", print::plain(path)),
                    Tell::Rescan => "rescan".into(),
                    _ => continue,
                };
                if !print::is_read(line)? {
                    return Ok(());
                }
            }
            bail!("the connection to the sandbox was closed")
        };
        session::with(client, id, session::allowing(Access::Read), async |sandbox| {
            tokio::select! { ended = watching(sandbox) => ended, () = stop => Ok(()) }
        })
        .await
    }
}
