//! State on disk: readable by the owner alone, replaced whole or not at all, and marked with its format.

use std::fs::{DirBuilder, File, TryLockError};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;

use anyhow::{Context, Result, bail};
use atomic_write_file::AtomicWriteFile;
use atomic_write_file::unix::OpenOptionsExt as _;
use hatchway_api::Secret;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Stored<T> {
    format: u32,
    data: T,
}

/// Returns once the file and its name are on disk.
pub fn write(path: &Path, contents: &[u8]) -> Result<()> {
    let write = || {
        let mut file = begin(path)?;
        file.write_all(contents)?;
        file.commit()
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// A file that takes the name `path` only when it is committed.
pub fn begin(path: &Path) -> std::io::Result<AtomicWriteFile> {
    AtomicWriteFile::options().preserve_mode(false).mode(0o600).open(path)
}

pub fn save(path: &Path, data: &impl Serialize) -> Result<()> {
    write(path, &serde_json::to_vec_pretty(&Stored { format: FORMAT, data })?)
}

/// [`save`], for what need not survive a loss of power, and so need not wait for the disk.
pub fn save_transient(path: &Path, data: &impl Serialize) -> Result<()> {
    let next = path.with_extension("next");
    std::fs::write(&next, serde_json::to_vec_pretty(&Stored { format: FORMAT, data })?)
        .and_then(|()| std::fs::rename(next, path))
        .with_context(|| format!("cannot write {}", path.display()))
}

/// [`save`], off the runtime's thread.
pub async fn save_async(path: &Path, data: &impl Serialize) -> Result<()> {
    let (path, data) = (path.to_owned(), serde_json::to_value(data)?);
    tokio::task::spawn_blocking(move || save(&path, &data)).await?
}

/// `None` if there is no such file. One that is corrupt, or of a newer format, is an error and is left untouched.
pub fn load<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let load = || {
        let json = match std::fs::read(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            read => read?,
        };
        let stored: Stored<serde_json::Value> = serde_json::from_slice(&json).context("it is corrupt")?;
        if stored.format != FORMAT {
            bail!("it has format {}, and this release reads format {FORMAT}", stored.format);
        }
        serde_json::from_value(stored.data).map(Some).context("it is corrupt")
    };
    load().with_context(|| format!("cannot read {}", path.display()))
}

/// Without a byte-order mark.
pub fn read_text(path: &Path) -> Result<String> {
    let text = std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(text.trim_start_matches('\u{feff}').into())
}

pub fn read_secret(path: &Path) -> Result<Secret> {
    Ok(read_text(path)?.as_str().into())
}

pub fn write_secret(path: &Path, secret: &Secret) -> Result<()> {
    write(path, format!("{}\n", secret.expose()).as_bytes())
}

pub fn make_dir(dir: &Path) -> Result<()> {
    DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(dir)
        .with_context(|| format!("cannot create {}", dir.display()))
}

/// Creates `dir`, and keeps every other process from using it for as long as the returned file is open.
pub fn claim_dir(dir: &Path) -> Result<File> {
    make_dir(dir)?;
    let lock = File::create(dir.join("lock")).with_context(|| format!("cannot write in {}", dir.display()))?;
    match lock.try_lock() {
        Ok(()) => Ok(lock),
        Err(TryLockError::WouldBlock) => {
            bail!("another process is using {}; stop it, or give another --dir", dir.display())
        }
        Err(TryLockError::Error(error)) => Err(error).with_context(|| format!("cannot lock {}", dir.display())),
    }
}
