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
mod open;
mod replicas;
mod sandboxes;
mod writing;

use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use hatchway_api::Digest;
use hatchway_policy::{Name, SandboxId, Time, Uid};
use serde::Serialize;
use serde::de::DeserializeOwned;
use sqlx::any::AnyArguments;
use sqlx::pool::PoolConnection;
use sqlx::{Any, AnyConnection, AnyPool, Row, Transaction};
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

pub use self::credentials::{JoinTokenRow, TokenRow};
pub use self::feed::{Audience, EVENTS, Happening};
pub use self::fleet::ReceiverRow;
pub use self::open::Database;
pub use self::writing::Tx;
use crate::vault::Vault;

pub struct Store {
    database: Database,
    pool: AnyPool,
    vault: Arc<Vault>,
    turns: writing::Turns,
    /// Topics share these by hash. A waiter that is woken for another's topic only looks once more.
    bells: Vec<watch::Sender<()>>,
    hasher: RandomState,
}

impl Store {
    pub async fn open(database: Database, vault: Vault) -> Result<Self> {
        let (pool, bells) = (database.connect().await?, (0..256).map(|_| watch::Sender::new(())).collect());
        Ok(Self {
            database,
            pool,
            vault: Arc::new(vault),
            turns: Default::default(),
            bells,
            hasher: RandomState::new(),
        })
    }

    pub fn connections(&self) -> usize {
        self.pool.options().get_max_connections() as usize
    }

    pub async fn read(&self) -> Result<Db> {
        Ok(Db { connection: Connection::Reading(self.pool.acquire().await?), vault: self.vault.clone() })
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
    // PostgreSQL refuses a NUL, which a cursor from a client may hold.
    str => String, |text| text.replace('\0', "");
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
