//! Writes take turns. Those that queue up share one transaction, and so one wait for the disk.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use anyhow::{Result, ensure};
use hatchway_api::event::Event;
use hatchway_policy::SandboxId;
use sqlx::Executor;
use tokio::sync::{Mutex, MutexGuard, watch};

use super::{Connection, Db, Store};

/// Well under the 64 savepoints past which PostgreSQL slows down.
const LARGEST_BATCH: usize = 32;

#[derive(Default)]
pub(super) struct Turns {
    open: Mutex<Option<Batch>>,
    /// Has one clone for each write that waits for its turn.
    queue: Arc<()>,
}

/// A transaction, and the writes in it that are finished. A savepoint follows the last of them.
struct Batch {
    db: Db,
    position: u64,
    writes: usize,
    topics: Vec<String>,
    events: Vec<Event>,
    /// A write that was not finished may have changed something since the savepoint.
    is_spoilt: bool,
    /// Dropped without having become true if the transaction fails.
    is_saved: watch::Sender<bool>,
}

/// One write. Dropped without [`Tx::commit`], it changes nothing.
pub struct Tx<'a> {
    pub(super) store: &'a Store,
    pub(super) topics: Vec<String>,
    pub(super) events: Vec<Event>,
    turn: MutexGuard<'a, Option<Batch>>,
}

impl Store {
    pub async fn write(&self) -> Result<Tx<'_>> {
        let waiting = self.turns.queue.clone();
        let mut turn = self.turns.open.lock().await;
        drop(waiting);
        let mut batch = match turn.take() {
            Some(batch) => batch.mended().await?,
            None => self.begin().await?,
        };
        batch.is_spoilt = true;
        *turn = Some(batch);
        Ok(Tx { store: self, topics: Vec::new(), events: Vec::new(), turn })
    }

    async fn begin(&self) -> Result<Batch> {
        let mut tx = self.pool.begin().await?;
        // Takes the write lock first. Replicas queue on it, and SQLite cannot upgrade a read lock.
        let lock = sqlx::query_scalar::<_, i64>("UPDATE store SET position = position RETURNING position");
        let position = lock.fetch_one(&mut *tx).await? as u64;
        let db = Db { connection: Connection::Writing(tx), vault: self.vault.clone() };
        let (writes, topics, events, is_spoilt, is_saved) = Default::default();
        Ok(Batch { db, position, writes, topics, events, is_spoilt, is_saved })
    }

    /// Only then are waiters woken and the audit log written.
    async fn save(&self, batch: Batch) -> Result<()> {
        let Batch { mut db, position, topics, events, is_saved, .. } = batch.mended().await?;
        db.run(sql!("UPDATE store SET position = $1", position)).await?;
        self.tell_replicas(&mut db, &topics).await?;
        if let Connection::Writing(tx) = db.connection {
            tx.commit().await?;
        }
        topics.iter().for_each(|topic| self.ring(topic));
        for Event { position, kind, actor, sandbox, generation, subject, .. } in events {
            let sandbox = sandbox.as_ref().map(SandboxId::as_str);
            tracing::info!(target: "audit", position, actor, sandbox, generation, subject, "{kind}");
        }
        is_saved.send_replace(true);
        Ok(())
    }
}

impl Batch {
    /// Fails if an error has made the database give up the whole transaction, as a full disk can.
    async fn mended(mut self) -> Result<Self> {
        if std::mem::take(&mut self.is_spoilt) {
            self.db.connection().execute("ROLLBACK TO SAVEPOINT finished").await?;
        }
        Ok(self)
    }
}

impl Tx<'_> {
    pub fn next_position(&mut self) -> u64 {
        self.batch().position += 1;
        self.batch().position
    }

    pub fn lift_position(&mut self, floor: u64) {
        self.batch().position = self.batch().position.max(floor);
    }

    /// Returns once it is on disk.
    pub async fn commit(mut self) -> Result<()> {
        let store = self.store;
        // Out of its place meanwhile, so that a failure here takes the whole transaction with it.
        let mut batch = self.turn.take().expect("a write has a batch");
        (batch.writes, batch.is_spoilt) = (batch.writes + 1, false);
        batch.topics.append(&mut self.topics);
        batch.events.append(&mut self.events);
        if Arc::strong_count(&store.turns.queue) == 1 || batch.writes == LARGEST_BATCH {
            return store.save(batch).await;
        }
        batch.db.connection().execute("SAVEPOINT finished").await?;
        let mut is_saved = batch.is_saved.subscribe();
        *self.turn = Some(batch);
        drop(self);
        // The last in the queue saves it. In case that one never commits, this joins the queue behind it.
        let turn = tokio::select! {
            biased;
            _ = is_saved.changed() => None,
            turn = store.turns.open.lock() => Some(turn),
        };
        if let Some(mut turn) = turn
            && let Some(batch) = turn.take_if(|batch| batch.is_saved.subscribe().same_channel(&is_saved))
        {
            return store.save(batch).await;
        }
        ensure!(*is_saved.borrow(), "the transaction that it shared with other writes failed");
        Ok(())
    }

    fn batch(&mut self) -> &mut Batch {
        self.turn.as_mut().expect("a write has a batch")
    }
}

impl Drop for Tx<'_> {
    fn drop(&mut self) {
        self.turn.take_if(|batch| batch.writes == 0);
    }
}

impl Deref for Tx<'_> {
    type Target = Db;

    fn deref(&self) -> &Db {
        &self.turn.as_ref().expect("a write has a batch").db
    }
}

impl DerefMut for Tx<'_> {
    fn deref_mut(&mut self) -> &mut Db {
        &mut self.batch().db
    }
}

#[cfg(test)]
mod tests {
    use futures_util::future::join_all;
    use hatchway_api::Secret;
    use hatchway_api::event::EventKind;

    use crate::store::{Database, Happening, Store};
    use crate::vault::Vault;

    #[tokio::test]
    async fn a_write_that_is_dropped_takes_nothing_with_it_and_leaves_nothing_behind() {
        let dir = tempfile::tempdir().unwrap();
        let vault = Vault::new(&Secret::generate("")).unwrap();
        let store = Store::open(Database::Sqlite(dir.path().join("db")), vault).await.unwrap();
        let is_kept = |number: &u64| number % 3 == 1;
        join_all((0..99).map(async |number| {
            let mut tx = store.write().await.unwrap();
            tx.note("test", Happening::new(EventKind::Changed).generation(number)).await.unwrap();
            if is_kept(&number) {
                tx.commit().await.unwrap();
                let saved = store.read().await.unwrap().events(None, 0).await.unwrap();
                assert!(saved.iter().any(|event| event.generation == Some(number)));
            }
        }))
        .await;
        let saved = store.read().await.unwrap().events(None, 0).await.unwrap();
        assert!(saved.iter().flat_map(|event| event.generation).eq((0..99).filter(is_kept)));
    }
}
