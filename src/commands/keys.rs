//! `hatchway keys`.

use std::collections::HashSet;
use std::time::Duration;

use anyhow::Result;
use hatchway_api::operator::{Keys, Rotation};
use hatchway_client::{Client, Error};
use hatchway_policy::KeyId;
use tokio::time::{Instant, sleep};

use crate::print::{self, Output};

/// A rotation survives a restart of control, so this waits for one.
const CONTROL_PATIENCE: Duration = Duration::from_secs(30);

#[derive(clap::Subcommand)]
pub enum Verb {
    /// List signing keys and their states
    #[command(after_help = "Example:\n  hatchway keys list")]
    List,
    /// Have the next key sign, once every connected receiver holds it. No request fails
    #[command(after_help = "Example:\n  hatchway keys rotate")]
    Rotate,
    /// Refuse a key's capabilities at once. Token holders notice nothing
    #[command(after_help = "Examples:\n  hatchway keys revoke 9f86d081884c7d65\n  hatchway keys revoke --all")]
    Revoke {
        #[arg(required_unless_present = "all")]
        kid: Option<KeyId>,
        /// Replace every key, as after a leak of the store
        #[arg(long, conflicts_with = "kid")]
        all: bool,
    },
}

impl Verb {
    pub async fn run(self, client: &Client, output: Output) -> Result<()> {
        let keys = match self {
            Self::List => client.keys().await?,
            Self::Rotate => rotate(client).await?,
            Self::Revoke { kid: Some(kid), .. } => client.revoke_key(&kid).await?,
            Self::Revoke { kid: None, .. } => client.replace_keys().await?,
        };
        output.show(&keys, |keys| {
            let rows =
                keys.keys.iter().map(|key| [key.kid.to_string(), key.state.to_string(), print::relative(key.since)]);
            let waiting = keys.rotation.as_ref().map(|rotation| format!("\n{}", waiting(rotation))).unwrap_or_default();
            format!("{}\n\nBundle {}{waiting}", print::table(["kid", "state", "since"], rows), keys.serial)
        })
    }
}

async fn rotate(client: &Client) -> Result<Keys> {
    let mut keys = client.rotate_keys().await?;
    let (spinner, mut heard, mut answered) = (print::spinner(""), HashSet::new(), Instant::now());
    let mut silent = Vec::new();
    let promoted = keys.rotation.as_ref().map(|rotation| rotation.kid.clone());
    while let Some(rotation) = keys.rotation.as_ref().filter(|rotation| Some(&rotation.kid) == promoted.as_ref()) {
        for name in rotation.acknowledged.iter().filter(|name| heard.insert((*name).clone())) {
            spinner.suspend(|| eprintln!("{name} holds {}", rotation.kid));
        }
        spinner.set_message(waiting(rotation));
        silent.clone_from(&rotation.silent);
        sleep(Duration::from_millis(if silent.is_empty() { 5 } else { 50 })).await;
        match client.keys().await {
            Err(Error::Unreachable { .. }) if answered.elapsed() < CONTROL_PATIENCE => {}
            answer => (keys, answered) = (answer?, Instant::now()),
        }
    }
    drop(spinner);
    // Those that acknowledged between two looks, and those that never did.
    for receiver in client.receivers().await?.iter().filter(|receiver| silent.contains(&receiver.name)) {
        match &promoted {
            Some(kid) if receiver.report.bundle_serial + 1 >= keys.serial => eprintln!("{} holds {kid}", receiver.name),
            _ => eprintln!("{} stayed silent; it will fetch the key when it first meets it", receiver.name),
        }
    }
    Ok(keys)
}

fn waiting(Rotation { kid, deadline, silent, .. }: &Rotation) -> String {
    format!(
        "Rotating to {kid}: waiting for {}, and going ahead {}",
        print::list(Some(silent), ""),
        print::relative(*deadline)
    )
}
