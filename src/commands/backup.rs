//! `hatchway backup` and `hatchway restore`.

use std::path::PathBuf;

use anyhow::{Context, Result};
use hatchway_client::Client;
use hatchway_control::{OPERATOR_KEY_FILE, Storage};
use hatchway_node::files;
use indicatif::HumanBytes;
use serde_json::json;

use crate::connect::up_dir;
use crate::print::{self, Output};

#[derive(clap::Args)]
pub struct Backup {
    /// Replaced only once the whole backup has arrived
    file: PathBuf,
}

impl Backup {
    pub async fn run(self, client: &Client, output: Output) -> Result<()> {
        let unwritable = || format!("cannot write {}", self.file.display());
        let file = files::begin(&self.file).with_context(unwritable)?;
        let spinner = print::spinner("Copying the store");
        let progress = |bytes| spinner.set_message(format!("Copying the store: {}", HumanBytes(bytes)));
        let bytes = client.backup(&mut tokio::fs::File::from_std(file.try_clone()?), progress).await?;
        file.commit().with_context(unwritable)?;
        drop(spinner);
        output.show(&json!({ "file": self.file, "bytes": bytes }), |_| {
            format!(
                "Saved {} to {}. Restoring it needs control's secret file too.",
                HumanBytes(bytes),
                self.file.display()
            )
        })
    }
}

#[derive(clap::Args)]
pub struct Restore {
    /// What `hatchway backup` wrote
    file: PathBuf,
    /// Control's directory. Control must be stopped [default: that of `up`'s control]
    #[arg(long, value_name = "DIR")]
    state_dir: Option<PathBuf>,
    /// The PostgreSQL database to restore to. Every replica must be stopped [default: SQLite, in the directory]
    #[arg(long, value_name = "URL", env = "HATCHWAY_DATABASE", hide_env_values = true)]
    database: Option<String>,
    /// The secret that the backup's keys are encrypted under [default: `secret` in the directory]
    #[arg(long, value_name = "FILE")]
    secret_file: Option<PathBuf>,
    #[command(flatten)]
    output: Output,
}

impl Restore {
    pub async fn run(self) -> Result<()> {
        let dir = self.state_dir.map_or_else(|| up_dir(None).map(|dir| hatchway_local::control_dir(&dir)), Ok)?;
        let key_file = dir.join(OPERATOR_KEY_FILE);
        let key = hatchway_control::restore(
            &Storage { dir, database: self.database.as_deref().map(Into::into), secret_file: self.secret_file },
            &self.file,
        )
        .await?;
        let about = format!(
            "Restored, with every key, token and receiver revoked. Start control, join the proxies and workers again, and \
             have the orchestrator register its executions again.\nThe new operator key, also in {}:",
            key_file.display()
        );
        self.output.issued(&json!({ "operator_key": key, "api_key_file": key_file }), &key, about)
    }
}
