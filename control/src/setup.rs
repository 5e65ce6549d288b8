//! Opens control's directory: for the first time, again, or from a backup.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use ed25519_dalek::SigningKey;
use hatchway_api::event::EventKind;
use hatchway_api::operator::{ApiKey, IssuedApiKey, Role};
use hatchway_api::secret::{API_KEY_PREFIX, STORE_PREFIX, fresh_uid};
use hatchway_api::{Secret, now};
use hatchway_node::files;
use hatchway_policy::Name;
use hatchway_policy::route::State;

use crate::ca::{self, Authority, StoredAuthority};
use crate::keyring::{Keyring, Published};
use crate::store::{Database, Happening, Store, Tx};
use crate::vault::Vault;
use crate::{Settings, orchestrator, rotation};

/// In control's directory: the certificate that clients verify control with.
pub const CA_FILE: &str = "ca.pem";
/// In control's directory: the first operator's API key.
pub const OPERATOR_KEY_FILE: &str = "operator.key";
const DATABASE: &str = "control.db";

#[derive(Debug, Clone, clap::Args)]
pub struct Storage {
    /// Where control keeps its database, and writes ca.pem and the first operator.key
    #[arg(long = "state-dir", value_name = "DIR")]
    pub dir: PathBuf,
    /// A PostgreSQL database, which replicas can share, in place of SQLite in the directory
    #[arg(long, value_name = "URL", value_parser = |text: &str| anyhow::Ok(Secret::from(text)))]
    pub database: Option<Secret>,
    /// The file with the secret that private keys are encrypted under [default: `secret` in the directory]
    #[arg(long, value_name = "FILE")]
    pub secret_file: Option<PathBuf>,
}

impl Storage {
    fn secret_path(&self) -> PathBuf {
        self.secret_file.clone().unwrap_or_else(|| self.dir.join("secret"))
    }

    async fn open(&self) -> Result<Store> {
        let database =
            self.database.clone().map_or_else(|| Database::Sqlite(self.dir.join(DATABASE)), Database::Postgres);
        let store = Store::open(database.clone(), vault(&self.secret_path())?).await;
        store.with_context(|| format!("cannot open {database}"))
    }
}

fn vault(path: &Path) -> Result<Vault> {
    Vault::new(&files::read_secret(path)?).with_context(|| format!("cannot use {}", path.display()))
}

pub(crate) async fn open(settings: &Settings) -> Result<(Store, Authority, Published)> {
    let storage = &settings.storage;
    let database = storage.dir.join(DATABASE);
    if storage.secret_file.is_none() && !storage.secret_path().exists() && !database.exists() {
        files::write_secret(&storage.secret_path(), &Secret::generate(STORE_PREFIX))?;
    }
    // It is written only once the store has been made, and a new store would take the place of one that was lost.
    let was_made = storage.database.is_none() && storage.dir.join(CA_FILE).exists();
    ensure!(
        !was_made || database.metadata().is_ok_and(|file| file.len() > 0),
        "{} is missing or empty; restore a backup, or give another --state-dir",
        database.display()
    );
    let store = storage.open().await?;
    let mut tx = store.write().await?;
    if let Some(old) = &settings.old_secret_file
        && tx.reseal(&vault(old)?).await?
    {
        tx.note("control", Happening::new(EventKind::SecretChanged)).await?;
    }
    let wrong_secret = || format!("cannot use {}", storage.secret_path().display());
    let stored = match tx.unseal(ca::SEALED).await.with_context(wrong_secret)? {
        Some(stored) => stored,
        None => {
            let stored = StoredAuthority::generate()?;
            tx.seal(ca::SEALED, &stored).await?;
            rotation::publish(&mut tx, &Keyring::generate(now())).await?;
            tx.change_rules(|_| ()).await?;
            // Before the commit, so that no store exists whose only key was lost in a crash.
            let key = match &settings.operator_key_file {
                Some(file) => files::read_secret(file)?,
                None => Secret::generate(API_KEY_PREFIX),
            };
            ensure!(
                key.expose().len() >= 32,
                "the operator's key is under 32 characters; make one with `openssl rand -hex 32`"
            );
            files::write_secret(&storage.dir.join(OPERATOR_KEY_FILE), &key)?;
            add_api_key(&mut tx, "control", Role::Operator, None, key).await?;
            stored
        }
    };
    let keys = rotation::load(&mut tx).await?.published()?;
    tx.commit().await?;
    let authority = Authority::new(stored)?;
    let ca_path = storage.dir.join(CA_FILE);
    if !files::read_text(&ca_path).is_ok_and(|pem| pem == authority.pem) {
        files::write(&ca_path, authority.pem.as_bytes())?;
    }
    Ok((store, authority, keys))
}

pub(crate) async fn issue_api_key(
    tx: &mut Tx<'_>,
    actor: &str,
    role: Role,
    tenant: Option<Name>,
) -> Result<IssuedApiKey> {
    add_api_key(tx, actor, role, tenant, Secret::generate(API_KEY_PREFIX)).await
}

async fn add_api_key(
    tx: &mut Tx<'_>,
    actor: &str,
    role: Role,
    tenant: Option<Name>,
    key: Secret,
) -> Result<IssuedApiKey> {
    let about = ApiKey { id: fresh_uid("key-"), role, tenant, created: now() };
    tx.add_api_key(&about, key.digest()).await?;
    tx.note(actor, Happening::new(EventKind::ApiKeyCreated).about(&about.id)).await?;
    Ok(IssuedApiKey { about, key })
}

/// Makes `backup` the store, with nothing in it that was revoked since, and returns the new operator key. Control must
/// not be running. A store that is already there is kept beside it.
pub async fn restore(storage: &Storage, backup: &Path) -> Result<Secret> {
    let _claim = files::claim_dir(&storage.dir)?;
    let scratch = tempfile::tempdir_in(&storage.dir)?;
    let copy = scratch.path().join(DATABASE);
    let restored = async {
        let mut file = files::begin(&copy)?;
        ensure!(std::io::copy(&mut std::fs::File::open(backup)?, &mut file)? > 0, "it is empty");
        file.commit()?;
        let store = Store::open(Database::Sqlite(copy.clone()), vault(&storage.secret_path())?).await?;
        let key = start_afresh(store.write().await?).await?;
        store.close().await.map(|()| key)
    };
    let key = restored.await.with_context(|| format!("cannot restore {}", backup.display()))?;

    let aside = format!("before-restore-{}", now().millis());
    if storage.database.is_some() {
        let store = storage.open().await?;
        store.copy_to(&storage.dir.join(format!("{aside}.db"))).await?;
        store.replace_with(&Store::open(Database::Sqlite(copy), vault(&storage.secret_path())?).await?).await?;
    } else {
        for suffix in ["", "-wal", "-shm"] {
            let file = storage.dir.join(format!("{DATABASE}{suffix}"));
            if file.exists() {
                std::fs::rename(file, storage.dir.join(format!("{aside}.db{suffix}")))?;
            }
        }
        std::fs::rename(copy, storage.dir.join(DATABASE))?;
    }
    files::write_secret(&storage.dir.join(OPERATOR_KEY_FILE), &key)?;
    Ok(key)
}

async fn start_afresh(mut tx: Tx<'_>) -> Result<Secret> {
    // Microseconds since 1970: nothing issues a million generations, serials or positions a second.
    let floor = now().millis() * 1000;
    tx.lift_position(floor);
    let mut ring = rotation::load(&mut tx).await?;
    ring.serial = ring.serial.max(floor);
    ring.revoke(now(), |_| true);
    rotation::publish(&mut tx, &ring).await?;

    tx.remove_all_credentials().await?;
    tx.remove_sealed(orchestrator::SEALED).await?;
    let restored_at = tx.next_position();
    tx.change_rules(|rules| (rules.restored_at, rules.revoked_receivers) = (restored_at, Vec::new())).await?;
    for mut row in tx.sandboxes(None, "", u64::MAX).await? {
        (row.exposure.public, row.exposure.all_public) = (Vec::new(), false);
        row.withdraw(&mut tx).await?;
        let state = if row.current.is_some() { State::Paused } else { row.state };
        row.retire(&mut tx, "control", state).await?;
    }
    tx.note("control", Happening::new(EventKind::Restored)).await?;
    let operator = issue_api_key(&mut tx, "control", Role::Operator, None).await?;
    tx.commit().await?;
    Ok(operator.key)
}

/// The key that signs now, for whoever holds both the store and its secret.
pub async fn signing_key(storage: &Storage) -> Result<SigningKey> {
    let store = storage.open().await?;
    Ok(rotation::load(&mut store.read().await?).await?.published()?.signing)
}
