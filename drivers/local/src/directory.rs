//! What `up` keeps in its directory.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use hatchway_node::files;
use hatchway_policy::SandboxId;
use serde::{Deserialize, Serialize};

use crate::processes::ProcessInfo;

const RUNNING: &str = "up.json";

/// How to reach a running `up`.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Running {
    pub https: SocketAddr,
    pub http: SocketAddr,
    pub domain: String,
    /// Verifies both the proxy and control.
    pub ca: PathBuf,
    pub control: String,
    pub api_key_file: PathBuf,
    pub processes: Vec<ProcessInfo>,
}

impl Running {
    /// `None` if no `up` is running in `dir`.
    pub fn find(dir: &Path) -> Result<Option<Self>> {
        files::load(&dir.join(RUNNING))
    }
}

/// Control's own directory, within `up`'s.
pub fn control_dir(dir: &Path) -> PathBuf {
    dir.join("control")
}

pub struct Directory(PathBuf);

impl Directory {
    /// Clears what only the last run could use.
    pub fn prepare(dir: &Path) -> Result<Self> {
        let directory = Self(dir.canonicalize()?);
        let marker = directory.0.join("directory.json");
        // Its only content is the format of the layout.
        if files::load::<()>(&marker)?.is_none() {
            let mut entries = std::fs::read_dir(dir)?.flatten().map(|entry| entry.file_name());
            let foreign =
                entries.any(|name| ["run", "logs", "sandboxes", "tls", "ca.pem"].iter().any(|own| name == *own));
            anyhow::ensure!(!foreign, "{} holds files that are not Hatchway's; give another --dir", dir.display());
            files::save(&marker, &())?;
        }
        _ = std::fs::remove_file(directory.running());
        _ = std::fs::remove_dir_all(directory.run(""));
        for part in ["run", "logs", "sandboxes", "tls"] {
            files::make_dir(&directory.0.join(part))?;
        }
        Ok(directory)
    }

    pub fn running(&self) -> PathBuf {
        self.0.join(RUNNING)
    }

    pub fn ca(&self) -> PathBuf {
        self.0.join("ca.pem")
    }

    pub fn control(&self) -> PathBuf {
        control_dir(&self.0)
    }

    pub fn control_ca(&self) -> PathBuf {
        self.control().join("ca.pem")
    }

    pub fn operator_key(&self) -> PathBuf {
        self.control().join("operator.key")
    }

    pub fn orchestrator_key(&self) -> PathBuf {
        self.0.join("orchestrator.key")
    }

    /// The state of a proxy or a netgtw that outlives a run.
    pub fn receiver(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    pub fn tls(&self, file: &str) -> PathBuf {
        self.0.join("tls").join(file)
    }

    /// Sockets, join tokens, and the state of netgtw that serve one execution.
    pub fn run(&self, file: &str) -> PathBuf {
        self.0.join("run").join(file)
    }

    pub fn log(&self, name: &str) -> PathBuf {
        self.0.join("logs").join(format!("{name}.log"))
    }

    pub fn sandbox(&self, id: &SandboxId) -> PathBuf {
        self.0.join("sandboxes").join(id.as_str())
    }

    /// Past 16 MiB, a log starts afresh with its process.
    pub fn open_log(&self, name: &str) -> Result<std::fs::File> {
        let path = self.log(name);
        if std::fs::metadata(&path).is_ok_and(|log| log.len() > 16 << 20) {
            std::fs::rename(&path, path.with_extension("log.1"))?;
        }
        let log = std::fs::File::options().create(true).append(true).open(&path);
        log.with_context(|| format!("cannot write {}", path.display()))
    }
}
