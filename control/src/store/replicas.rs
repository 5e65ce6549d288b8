//! Tells the other replicas what was written, so that their waiters look again.

use std::time::Duration;

use anyhow::Result;
use sqlx::postgres::PgListener;
use tokio::time::{sleep, timeout};

use super::{Database, Db, Store};

const CHANNEL: &str = "hatchway";
/// Stands for every topic, when they do not fit in one notification.
const EVERYTHING: &str = "*";
const LARGEST_PAYLOAD: usize = 7000;
/// A connection that has died in silence is found in twice this.
const CHECK_EVERY: Duration = Duration::from_secs(2);

impl Store {
    /// They are told when it commits.
    pub(super) async fn tell_replicas(&self, db: &mut Db, topics: &[String]) -> Result<()> {
        if matches!(self.database, Database::Postgres(_)) && !topics.is_empty() {
            let topics = Some(topics.join(" ")).filter(|all| all.len() < LARGEST_PAYLOAD).unwrap_or(EVERYTHING.into());
            db.run(sql!("SELECT count(*) FROM pg_notify($1, $2)", CHANNEL, topics)).await?;
        }
        Ok(())
    }

    /// Never returns.
    pub async fn hear_replicas(&self) {
        let Database::Postgres(url) = &self.database else { return std::future::pending().await };
        loop {
            if let Err(error) = self.listen(url.expose()).await {
                hatchway_node::limited!(warn, error = format!("{error:#}"), "cannot listen to PostgreSQL");
            }
            sleep(Duration::from_millis(200)).await;
        }
    }

    async fn listen(&self, url: &str) -> Result<()> {
        let mut listener = timeout(2 * CHECK_EVERY, PgListener::connect(url)).await??;
        listener.eager_reconnect(false);
        timeout(CHECK_EVERY, listener.listen(CHANNEL)).await??;
        // For whatever was written while nobody listened.
        self.ring(EVERYTHING);
        loop {
            match timeout(CHECK_EVERY, listener.try_recv()).await {
                Ok(heard) => match heard? {
                    Some(notification) => notification.payload().split(' ').for_each(|topic| self.ring(topic)),
                    None => return Ok(()),
                },
                Err(_) => _ = timeout(CHECK_EVERY, sqlx::query("SELECT 1").execute(&mut listener)).await??,
            }
        }
    }

    pub(super) fn ring(&self, topic: &str) {
        match topic {
            EVERYTHING => self.bells.iter().for_each(|bell| bell.send_replace(())),
            topic => self.bell(topic).send_replace(()),
        }
    }
}
