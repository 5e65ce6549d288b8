//! The records on disk: one file for each sandbox.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use hatchway_node::files;
use hatchway_policy::process::Pins;
use hatchway_policy::record::Slot;
use hatchway_policy::{SandboxId, Time};
use serde::{Deserialize, Serialize};

#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub struct Stored {
    pub slot: Slot,
    /// Of the slot's record.
    pub pins: Option<Pins>,
    pub saved: Time,
}

pub struct Records(PathBuf);

impl Records {
    pub fn open(state_dir: &Path) -> Result<Self> {
        let dir = state_dir.join("records");
        files::make_dir(&dir)?;
        Ok(Self(dir))
    }

    pub fn load(&self) -> Result<Vec<(SandboxId, Stored)>> {
        let mut all = Vec::new();
        for file in std::fs::read_dir(&self.0).with_context(|| format!("cannot read {}", self.0.display()))? {
            let path = file?.path();
            // Anything else is a write that was cut short, and so never acknowledged.
            if let Some(id) = path.file_name().and_then(|name| name.to_str()?.strip_suffix(".json")?.parse().ok()) {
                all.extend(files::load(&path)?.map(|stored| (id, stored)));
            }
        }
        Ok(all)
    }

    /// Returns once it would survive a loss of power.
    pub async fn save(&self, id: &SandboxId, stored: &Stored) -> Result<()> {
        files::save_async(&self.path(id), stored).await
    }

    pub fn remove(&self, id: &SandboxId) {
        _ = std::fs::remove_file(self.path(id));
    }

    fn path(&self, id: &SandboxId) -> PathBuf {
        self.0.join(format!("{id}.json"))
    }
}
