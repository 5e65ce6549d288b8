//! Opens the database, of either kind, and copies one store to another.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use futures_util::TryStreamExt;
use sqlx::any::{AnyPoolOptions, AnyTypeInfoKind};
use sqlx::{AnyConnection, AnyPool, AssertSqlSafe, Column, ConnectOptions, Connection, Executor, Row};

use super::Store;
use crate::vault::Vault;

const FORMAT: i64 = 1;
const SCHEMA: &str = include_str!("schema.sql");

#[derive(Debug, Clone)]
pub enum Database {
    Sqlite(PathBuf),
    /// Its URL, which may hold a password.
    Postgres(hatchway_api::Secret),
}

impl std::fmt::Display for Database {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Sqlite(path) => path.display().fmt(f),
            Self::Postgres(_) => f.write_str("the PostgreSQL database"),
        }
    }
}

impl Database {
    /// Makes the tables if there are none. A store that is corrupt, or of another format, is refused and left as it is.
    pub(super) async fn connect(&self) -> Result<AnyPool> {
        sqlx::any::install_default_drivers();
        let pool = match self {
            Self::Sqlite(path) => sqlite(path).await?,
            Self::Postgres(url) => postgres(url.expose()).await?,
        };
        let mut tx = pool.begin().await?;
        let (tables, schema) = match self {
            Self::Sqlite(_) => ("SELECT count(*) FROM sqlite_master", SCHEMA.to_owned()),
            Self::Postgres(_) => {
                // Replicas may start together. Text is ordered by its bytes, as in SQLite.
                tx.execute("DO $$ BEGIN PERFORM pg_advisory_xact_lock(hashtext('hatchway')); END $$").await?;
                (
                    "SELECT count(*) FROM pg_tables WHERE schemaname = current_schema()",
                    SCHEMA.replace(" TEXT ", " TEXT COLLATE \"C\" "),
                )
            }
        };
        if sqlx::query_scalar::<_, i64>(tables).fetch_one(&mut *tx).await? == 0 {
            sqlx::raw_sql(AssertSqlSafe(schema)).execute(&mut *tx).await?;
            sqlx::query("INSERT INTO store VALUES ($1, 0)").bind(FORMAT).execute(&mut *tx).await?;
        }
        tx.commit().await?;
        let format = sqlx::query_scalar::<_, i64>("SELECT format FROM store").fetch_one(&pool).await;
        match (format.context("it is not a store of Hatchway's")?, self) {
            (FORMAT, Self::Sqlite(_)) => _ = pool.execute("PRAGMA journal_mode = WAL").await?,
            (FORMAT, Self::Postgres(_)) => {}
            (format, _) => bail!("it has format {format}, and this release reads format {FORMAT}"),
        }
        Ok(pool)
    }
}

async fn sqlite(path: &Path) -> Result<AnyPool> {
    // SQLite gives its side files the mode of this one.
    if !path.exists() {
        hatchway_node::files::write(path, b"")?;
    }
    let file = sqlx::sqlite::SqliteConnectOptions::new().filename(std::path::absolute(path)?);
    // Read-only, since a connection that may write folds the log into the file as it closes. With a journal there, a
    // crash came before the store was made, and only a writer can undo that.
    if !Path::new(&format!("{}-journal", path.display())).exists() {
        let mut reader = file.clone().read_only(true).connect().await?;
        let verdict: String = sqlx::query_scalar("PRAGMA quick_check(1)").fetch_one(&mut reader).await?;
        ensure!(verdict == "ok", "it is corrupt: {}", verdict.replace('\n', " "));
        reader.close().await?;
    }
    let url = file.to_url_lossy();
    // SQLite's default is to sync at every commit, in WAL mode too.
    Ok(AnyPoolOptions::new().max_connections(9).test_before_acquire(false).connect(url.as_str()).await?)
}

async fn postgres(url: &str) -> Result<AnyPool> {
    ensure!(url.starts_with("postgres://") || url.starts_with("postgresql://"), "its URL must begin with postgres://");
    let pool =
        AnyPoolOptions::new().max_connections(18).acquire_timeout(Duration::from_secs(3)).test_before_acquire(false);
    // No server comes back sooner than this, so a connection that is busy needs no test.
    let pool = pool.before_acquire(|connection, about| {
        Box::pin(async move { Ok(about.idle_for < Duration::from_millis(50) || connection.ping().await.is_ok()) })
    });
    // A replica that is lost in the middle of a write would keep all the others from writing.
    let pool = pool.after_connect(|connection, _| {
        Box::pin(async move { connection.execute("SET idle_in_transaction_session_timeout = '5s'").await.map(drop) })
    });
    // The pool would retry a refusal until it timed out, and then not say what it was.
    AnyConnection::connect(url).await?.close().await?;
    Ok(pool.connect(url).await?)
}

impl Store {
    /// Writes a consistent copy to `path`, which must be empty, without stopping other writes. It is SQLite's file.
    pub async fn copy_to(&self, path: &Path) -> Result<()> {
        if let Database::Sqlite(_) = self.database {
            let path = path.to_str().context("the path is not UTF-8")?;
            return self.read().await?.run(sql!("VACUUM INTO $1", path)).await.map(drop);
        }
        let copy = Self::open(Database::Sqlite(path.to_owned()), Vault::clone(&self.vault)).await?;
        copy.replace_with(self).await?;
        copy.close().await
    }

    /// All at once, or not at all.
    pub async fn replace_with(&self, source: &Self) -> Result<()> {
        let (mut from, mut to) = (source.pool.begin().await?, self.pool.begin().await?);
        if let Database::Postgres(_) = source.database {
            from.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ READ ONLY; SET LOCAL idle_in_transaction_session_timeout = 0").await?;
        }
        for table in SCHEMA.lines().filter_map(|line| line.strip_prefix("CREATE TABLE ")?.split(' ').next()) {
            sqlx::query(AssertSqlSafe(format!("DELETE FROM {table}"))).execute(&mut *to).await?;
            let mut rows = sqlx::query(AssertSqlSafe(format!("SELECT * FROM {table}"))).fetch(&mut *from);
            while let Some(row) = rows.try_next().await? {
                let places: Vec<_> = (1..=row.len()).map(|place| format!("${place}")).collect();
                let mut insert =
                    sqlx::query(AssertSqlSafe(format!("INSERT INTO {table} VALUES ({})", places.join(", "))));
                for column in row.columns() {
                    insert = match column.type_info().kind() {
                        AnyTypeInfoKind::Text => insert.bind(row.try_get::<String, _>(column.ordinal())?),
                        _ => insert.bind(row.try_get::<i64, _>(column.ordinal())?),
                    };
                }
                insert.execute(&mut *to).await?;
            }
        }
        Ok(to.commit().await?)
    }

    /// Leaves the whole of a SQLite store in its one file.
    pub async fn close(self) -> Result<()> {
        self.pool.execute("PRAGMA wal_checkpoint(TRUNCATE)").await?;
        self.pool.close().await;
        Ok(())
    }
}
