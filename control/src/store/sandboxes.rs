//! Sandboxes, and what the proxies report of their use.

use std::time::Duration;

use anyhow::Result;
use hatchway_api::now;
use hatchway_api::sandbox::Activity;
use hatchway_policy::{Name, SandboxId, Time, Uid};

use super::{Db, Tx, json};
use crate::lifecycle::SandboxRow;

/// A proxy reports a sandbox with open streams more often than this. After it, the proxy is taken to be gone.
const STREAMS_BELIEVED: Duration = Duration::from_secs(90);

impl Db {
    /// Deleted ones too.
    pub async fn sandbox(&mut self, id: &SandboxId) -> Result<Option<SandboxRow>> {
        self.doc(sql!("SELECT doc FROM sandboxes WHERE id = $1", id)).await
    }

    pub async fn sandboxes(&mut self, tenant: Option<&Name>, after: &str, limit: u64) -> Result<Vec<SandboxRow>> {
        self.docs(match tenant {
            None => sql!(
                "SELECT doc FROM sandboxes WHERE state <> 'deleted' AND id > $1 ORDER BY id LIMIT $2",
                after,
                limit
            ),
            Some(tenant) => sql!(
                "SELECT doc FROM sandboxes WHERE state <> 'deleted' AND tenant = $1 AND id > $2 ORDER BY id LIMIT $3",
                tenant,
                after,
                limit,
            ),
        })
        .await
    }

    pub async fn sandboxes_on(&mut self, worker: &Name) -> Result<Vec<SandboxRow>> {
        self.docs(sql!("SELECT doc FROM sandboxes WHERE worker = $1", worker)).await
    }

    /// Those whose hold or idle time may have run out.
    pub async fn sandboxes_due(&mut self, now: Time) -> Result<Vec<SandboxId>> {
        let ids = self.texts(sql!("SELECT id FROM sandboxes WHERE due <= $1 ORDER BY due LIMIT 1000", now)).await?;
        Ok(ids.iter().map(|id| id.parse()).collect::<Result<_, _>>()?)
    }

    /// Over all proxies.
    pub async fn activity(&mut self, uid: &Uid) -> Result<Activity> {
        let reports: Vec<(Time, Activity)> = self.docs(sql!("SELECT doc FROM activity WHERE uid = $1", uid)).await?;
        Ok(reports.into_iter().fold(Activity::default(), |sum, (reported, one)| {
            let believed = now() < reported + STREAMS_BELIEVED;
            latest(
                sum,
                Activity { open_streams: sum.open_streams + if believed { one.open_streams } else { 0 }, ..one },
            )
        }))
    }
}

impl Tx<'_> {
    pub async fn put_sandbox(&mut self, row: &SandboxRow) -> Result<()> {
        self.topics.push(row.identity.id.to_string());
        let query = sql!(
            "INSERT INTO sandboxes VALUES ($1, $2, $3, $4, $5, $6) ON CONFLICT (id)
             DO UPDATE SET state = $3, worker = $4, due = $5, doc = $6",
            row.identity.id,
            row.identity.tenant,
            row.state.as_str(),
            row.current.as_ref().map_or("", |launch| launch.execution().worker.as_str()),
            row.due(),
            json(row),
        );
        self.run(query).await.map(drop)
    }

    pub async fn remove_belongings(&mut self, id: &SandboxId, uid: &Uid) -> Result<()> {
        // They stay as long as any that have expired, so that their holders can be told what became of it.
        self.run(sql!("UPDATE tokens SET expires = $2 WHERE sandbox = $1 AND expires > $2", id, now())).await?;
        self.run(sql!("DELETE FROM activity WHERE uid = $1", uid)).await.map(drop)
    }

    pub async fn put_activity(&mut self, uid: &Uid, proxy: &Name, activity: Activity) -> Result<()> {
        let before =
            self.doc::<(Time, Activity)>(sql!("SELECT doc FROM activity WHERE uid = $1 AND proxy = $2", uid, proxy));
        let doc = json(&(now(), latest(before.await?.unwrap_or_default().1, activity)));
        let query = sql!(
            "INSERT INTO activity VALUES ($1, $2, $3) ON CONFLICT (uid, proxy) DO UPDATE SET doc = $3",
            uid,
            proxy,
            doc
        );
        self.run(query).await.map(drop)
    }
}

/// `newer`, with the later of each time.
fn latest(older: Activity, newer: Activity) -> Activity {
    Activity {
        last_request: older.last_request.max(newer.last_request),
        last_byte: older.last_byte.max(newer.last_byte),
        open_streams: newer.open_streams,
    }
}
