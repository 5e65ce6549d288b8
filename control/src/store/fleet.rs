//! Receivers, the operator's rules, and the documents that are stored encrypted.

use anyhow::{Context, Result};
use hatchway_api::internal::{Change, Rules};
use hatchway_api::operator::Report;
use hatchway_api::peer::{Peer, Pod, ReceiverRole};
use hatchway_policy::{Name, Time};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use super::{Database, Db, Tx, json};
use crate::vault::Vault;

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ReceiverRow {
    pub peer: Peer,
    pub certificate_expires: Time,
    pub last_seen: Time,
    pub report: Report,
    /// A `worker_lost` event was given, and no `worker_back` since.
    pub lost: bool,
    pub pod: Option<Pod>,
}

impl Db {
    pub async fn receiver(&mut self, name: &Name) -> Result<Option<ReceiverRow>> {
        self.doc(sql!("SELECT doc FROM receivers WHERE name = $1", name)).await
    }

    pub async fn receivers(&mut self, after: &str, limit: u64) -> Result<Vec<ReceiverRow>> {
        self.docs(sql!("SELECT doc FROM receivers WHERE name > $1 ORDER BY name LIMIT $2", after, limit)).await
    }

    /// The domain that the proxies serve, by the word of the oldest that is connected.
    pub async fn ingress(&mut self) -> Result<Option<String>> {
        let proxies = self.receivers("", u64::MAX).await?.into_iter();
        let proxies = proxies.filter(|row| row.peer.role == ReceiverRole::Proxy && row.report.address.is_some());
        Ok(proxies.min_by_key(|row| (!row.is_connected(), row.peer.id)).and_then(|row| row.report.address))
    }

    pub async fn rules(&mut self) -> Result<Rules> {
        Ok(self.doc(sql!("SELECT doc FROM settings WHERE name = 'rules'")).await?.unwrap_or_default())
    }

    pub async fn unseal<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>> {
        let Some(sealed) = self.sealed(name).await? else { return Ok(None) };
        serde_json::from_slice(&self.vault.open(name, &sealed)?).ok().with_context(|| format!("`{name}` is corrupt"))
    }

    async fn sealed(&mut self, name: &str) -> Result<Option<String>> {
        Ok(self.texts(sql!("SELECT doc FROM sealed WHERE name = $1", name)).await?.pop())
    }
}

impl Tx<'_> {
    pub async fn put_receiver(&mut self, row: &ReceiverRow) -> Result<()> {
        let query = sql!(
            "INSERT INTO receivers VALUES ($1, $2) ON CONFLICT (name) DO UPDATE SET doc = $2",
            row.peer.name,
            json(row)
        );
        self.run(query).await.map(drop)
    }

    pub async fn remove_receiver(&mut self, name: &Name) -> Result<()> {
        self.run(sql!("DELETE FROM receivers WHERE name = $1", name)).await.map(drop)
    }

    /// Saves them, and sends them to every receiver.
    pub async fn change_rules(&mut self, change: impl FnOnce(&mut Rules)) -> Result<()> {
        let mut rules = self.rules().await?;
        change(&mut rules);
        rules.position = self.publish(|position| Change::Rules(Rules { position, ..rules.clone() })).await?;
        let query =
            sql!("INSERT INTO settings VALUES ('rules', $1) ON CONFLICT (name) DO UPDATE SET doc = $1", json(&rules));
        self.run(query).await.map(drop)
    }

    pub async fn seal(&mut self, name: &str, doc: &impl Serialize) -> Result<()> {
        self.seal_bytes(name, Zeroizing::new(json(doc)).as_bytes()).await
    }

    async fn seal_bytes(&mut self, name: &str, plain: &[u8]) -> Result<()> {
        let sealed = self.vault.seal(name, plain)?;
        // Otherwise the value before stays in the file, under the secret before.
        if let Database::Sqlite(_) = self.store.database {
            self.run(sql!("PRAGMA secure_delete = ON")).await?;
        }
        let query = sql!("INSERT INTO sealed VALUES ($1, $2) ON CONFLICT (name) DO UPDATE SET doc = $2", name, sealed);
        self.run(query).await.map(drop)
    }

    pub async fn remove_sealed(&mut self, name: &str) -> Result<()> {
        self.run(sql!("DELETE FROM sealed WHERE name = $1", name)).await.map(drop)
    }

    /// Brings whatever opens under `old` under the store's own secret. True if anything did.
    pub async fn reseal(&mut self, old: &Vault) -> Result<bool> {
        let mut any = false;
        for name in self.texts(sql!("SELECT name FROM sealed")).await? {
            if let Ok(plain) = old.open(&name, &self.sealed(&name).await?.unwrap_or_default()) {
                self.seal_bytes(&name, &plain).await?;
                any = true;
            }
        }
        Ok(any)
    }
}
