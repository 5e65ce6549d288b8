//! The database. Writes take turns, and each is numbered from one counter, which is also the feed's position.

/// A query and its arguments.
macro_rules! sql {
    ($text:literal $(, $argument:expr)* $(,)?) => {
        sqlx::query($text)$(.bind($crate::store::Column::column(&$argument)))*
    };
}

mod credentials;
mod feed;
mod fleet;
mod sandboxes;

use std::hash::{BuildHasher, RandomState};
use std::ops::{Deref, DerefMut};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use hatchway_api::Digest;
use hatchway_api::event::Event;
use hatchway_policy::{Name, SandboxId, Time, Uid};
use serde::Serialize;
use serde::de::DeserializeOwned;
use sqlx::any::{AnyArguments, AnyPoolOptions};
use sqlx::pool::PoolConnection;
use sqlx::{Any, AnyConnection, AnyPool, ConnectOptions, Executor, Row, Transaction};
use tokio::sync::{Mutex, MutexGuard, watch};
use tokio::time::{Instant, timeout_at};

pub use self::credentials::{JoinTokenRow, TokenRow};
pub use self::feed::{Audience, EVENTS, Happening};
pub use self::fleet::ReceiverRow;
use crate::vault::Vault;

const FORMAT: i64 = 1;

pub struct Store {
    pool: AnyPool,
    vault: Arc<Vault>,
    turn: Mutex<()>,
    /// Topics share these by hash. A waiter that is woken for another's topic only looks once more.
    bells: Vec<watch::Sender<()>>,
    hasher: RandomState,
}

impl Store {
    /// A store that is corrupt, or of another format, is refused and left as it is.
    pub async fn open(path: &Path, vault: Vault) -> Result<Self> {
        sqlx::any::install_default_drivers();
        // SQLite gives its side files the mode of this one.
        if !path.exists() {
            hatchway_node::files::write(path, b"")?;
        }
        let url = sqlx::sqlite::SqliteConnectOptions::new().filename(std::path::absolute(path)?).to_url_lossy();
        // SQLite's default is to sync at every commit, in WAL mode too.
        let pool = AnyPoolOptions::new().max_connections(8).test_before_acquire(false).connect(url.as_str()).await?;

        let tables: i64 = sqlx::query_scalar("SELECT count(*) FROM sqlite_master").fetch_one(&pool).await?;
        if tables == 0 {
            let mut tx = pool.begin().await?;
            sqlx::raw_sql(include_str!("schema.sql")).execute(&mut *tx).await?;
            sqlx::query("INSERT INTO store VALUES ($1, 0)").bind(FORMAT).execute(&mut *tx).await?;
            tx.commit().await?;
        }
        let format = sqlx::query_scalar::<_, i64>("SELECT format FROM store").fetch_one(&pool).await;
        match format.context("it is not a store of Hatchway's")? {
            FORMAT => _ = pool.execute("PRAGMA journal_mode = WAL").await?,
            format => bail!("it has format {format}, and this release reads format {FORMAT}"),
        }
        let bells = (0..256).map(|_| watch::Sender::new(())).collect();
        Ok(Self { pool, vault: Arc::new(vault), turn: Mutex::new(()), bells, hasher: RandomState::new() })
    }

    pub async fn read(&self) -> Result<Db> {
        Ok(Db { connection: Connection::Reading(self.pool.acquire().await?), vault: self.vault.clone() })
    }

    pub async fn write(&self) -> Result<Tx<'_>> {
        let turn = self.turn.lock().await;
        let mut tx = self.pool.begin().await?;
        // Takes the write lock first: SQLite cannot upgrade a read lock.
        let lock = sqlx::query_scalar::<_, i64>("UPDATE store SET position = position RETURNING position");
        let position = lock.fetch_one(&mut *tx).await? as u64;
        let db = Db { connection: Connection::Writing(tx), vault: self.vault.clone() };
        Ok(Tx { db, store: self, position, topics: Vec::new(), events: Vec::new(), _turn: turn })
    }

    /// Calls `look` until it finds something or `limit` has passed, and again after each write to one of `topics`.
    pub async fn wait_for<T, Look: Future<Output = Result<Option<T>>>>(
        &self,
        topics: [&str; 2],
        limit: Duration,
        look: impl Fn(Db) -> Look,
    ) -> Result<Option<T>> {
        let deadline = Instant::now() + limit;
        let [mut one, mut other] = topics.map(|topic| self.bell(topic).subscribe());
        loop {
            let found = look(self.read().await?).await?;
            let rung = async {
                tokio::select! {
                    _ = one.changed() => {}
                    _ = other.changed() => {}
                }
            };
            if found.is_some() || timeout_at(deadline, rung).await.is_err() {
                return Ok(found);
            }
            one.mark_unchanged();
            other.mark_unchanged();
        }
    }

    fn bell(&self, topic: &str) -> &watch::Sender<()> {
        &self.bells[self.hasher.hash_one(topic) as usize % self.bells.len()]
    }

    /// Writes a consistent copy to `path`, which must be empty, without stopping other writes.
    pub async fn copy_to(&self, path: &Path) -> Result<()> {
        let path = path.to_str().context("the path is not UTF-8")?;
        self.read().await?.run(sql!("VACUUM INTO $1", path)).await.map(drop)
    }

    /// Leaves the whole store in its one file.
    pub async fn close(self) -> Result<()> {
        self.pool.execute("PRAGMA wal_checkpoint(TRUNCATE)").await?;
        self.pool.close().await;
        Ok(())
    }
}

/// A connection. The queries are its methods, in the files beside this one.
pub struct Db {
    connection: Connection,
    vault: Arc<Vault>,
}

enum Connection {
    Reading(PoolConnection<Any>),
    Writing(Transaction<'static, Any>),
}

type Query = sqlx::query::Query<'static, Any, AnyArguments>;

impl Db {
    fn connection(&mut self) -> &mut AnyConnection {
        match &mut self.connection {
            Connection::Reading(connection) => connection,
            Connection::Writing(tx) => tx,
        }
    }

    /// How many rows it changed.
    async fn run(&mut self, query: Query) -> Result<u64> {
        Ok(query.execute(self.connection()).await?.rows_affected())
    }

    async fn texts(&mut self, query: Query) -> Result<Vec<String>> {
        query.fetch_all(self.connection()).await?.iter().map(|row| Ok(row.try_get(0)?)).collect()
    }

    async fn docs<T: DeserializeOwned>(&mut self, query: Query) -> Result<Vec<T>> {
        self.texts(query).await?.iter().map(|doc| serde_json::from_str(doc).context("a row is corrupt")).collect()
    }

    async fn doc<T: DeserializeOwned>(&mut self, query: Query) -> Result<Option<T>> {
        Ok(self.docs(query).await?.pop())
    }

    pub async fn position(&mut self) -> Result<u64> {
        Ok(sql!("SELECT position FROM store").fetch_one(self.connection()).await?.try_get::<i64, _>(0)? as u64)
    }
}

/// One write. Dropped without [`Tx::commit`], it changes nothing.
pub struct Tx<'a> {
    db: Db,
    store: &'a Store,
    position: u64,
    topics: Vec<String>,
    events: Vec<Event>,
    _turn: MutexGuard<'a, ()>,
}

impl Tx<'_> {
    pub fn next_position(&mut self) -> u64 {
        self.position += 1;
        self.position
    }

    pub fn lift_position(&mut self, floor: u64) {
        self.position = self.position.max(floor);
    }

    /// Returns once it is on disk. Only then are waiters woken and the audit log written.
    pub async fn commit(mut self) -> Result<()> {
        self.db.run(sql!("UPDATE store SET position = $1", self.position)).await?;
        if let Connection::Writing(tx) = self.db.connection {
            tx.commit().await?;
        }
        for topic in &self.topics {
            self.store.bell(topic).send_replace(());
        }
        for Event { position, kind, actor, sandbox, generation, subject, .. } in self.events {
            let sandbox = sandbox.as_ref().map(SandboxId::as_str);
            tracing::info!(target: "audit", position, actor, sandbox, generation, subject, "{kind}");
        }
        Ok(())
    }
}

impl Deref for Tx<'_> {
    type Target = Db;

    fn deref(&self) -> &Db {
        &self.db
    }
}

impl DerefMut for Tx<'_> {
    fn deref_mut(&mut self) -> &mut Db {
        &mut self.db
    }
}

fn json(doc: &impl Serialize) -> String {
    serde_json::to_string(doc).expect("plain data serialises")
}

/// A value as the `TEXT` or `BIGINT` that it is stored as.
trait Column {
    type Stored;

    fn column(&self) -> Self::Stored;
}

macro_rules! columns {
    ($($kind:ty => $stored:ty, $convert:expr;)+) => {$(
        impl Column for $kind {
            type Stored = $stored;

            fn column(&self) -> $stored {
                let convert: fn(&Self) -> $stored = $convert;
                convert(self)
            }
        }
    )+};
}

columns! {
    str => String, str::to_owned;
    String => String, String::clone;
    SandboxId => String, SandboxId::to_string;
    Name => String, Name::to_string;
    Uid => String, Uid::to_string;
    Digest => String, |digest| digest.to_text();
    u64 => i64, |number| i64::try_from(*number).unwrap_or(i64::MAX);
    Time => i64, |time| time.millis() as i64;
}

impl<T: Column + ?Sized> Column for &T {
    type Stored = T::Stored;

    fn column(&self) -> T::Stored {
        T::column(self)
    }
}
