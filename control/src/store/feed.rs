//! The change feed that receivers follow, and the events that people and orchestrators do.

use std::time::Duration;

use anyhow::Result;
use hatchway_api::event::{Event, EventKind};
use hatchway_api::internal::{Change, FeedEntry};
use hatchway_api::now;
use hatchway_policy::{Name, Sandbox, SandboxId, Time};
use sqlx::Row;

use super::{Db, Tx, json};

/// The topic of every event.
pub const EVENTS: &str = "events";
pub const PAGE: u64 = 1000;
const EVENTS_KEPT: Duration = Duration::from_secs(30 * 24 * 3600);
/// Longer than a proxy can hold a grant without hearing from control.
const NEWS_KEPT: Duration = Duration::from_secs(3600);

#[derive(Debug, Clone, Copy)]
pub enum Audience<'a> {
    All,
    Proxies,
    Worker(&'a Name),
}

impl Audience<'_> {
    pub fn topic(self) -> String {
        match self {
            Self::All => "to/all".into(),
            Self::Proxies => "to/proxies".into(),
            Self::Worker(name) => format!("to/worker/{name}"),
        }
    }
}

/// An event that has yet to be given its place.
#[derive(Debug, Clone)]
pub struct Happening<'a> {
    kind: EventKind,
    sandbox: Option<&'a Sandbox>,
    generation: Option<u64>,
    subject: Option<String>,
}

impl<'a> Happening<'a> {
    pub fn new(kind: EventKind) -> Self {
        Self { kind, sandbox: None, generation: None, subject: None }
    }

    pub fn to(self, sandbox: &'a Sandbox) -> Self {
        Self { sandbox: Some(sandbox), ..self }
    }

    pub fn generation(self, generation: u64) -> Self {
        Self { generation: Some(generation), ..self }
    }

    pub fn about(self, subject: impl ToString) -> Self {
        Self { subject: Some(subject.to_string()), ..self }
    }
}

fn record_subject(sandbox: &SandboxId, generation: u64) -> String {
    format!("record/{sandbox}/{generation}")
}

impl Tx<'_> {
    /// Replaces any earlier change to the same subject. `change` is given the position that it is written at.
    pub async fn publish(&mut self, change: impl FnOnce(u64) -> Change) -> Result<u64> {
        let (position, written) = (self.next_position(), now());
        let change = change(position);
        let (subject, audience, expires) = match &change {
            Change::Bundle(_) => ("bundle".into(), Audience::All, Time::NEVER),
            Change::Rules(_) => ("rules".into(), Audience::All, Time::NEVER),
            Change::Route(route) => (format!("route/{}", route.sandbox.id), Audience::Proxies, written + NEWS_KEPT),
            Change::TokenRevoked(token) | Change::TokenExtended(token) => {
                (format!("token/{}", token.to_text()), Audience::Proxies, written + NEWS_KEPT)
            }
            Change::Record(record) => {
                let execution = &record.execution;
                let subject = record_subject(&execution.sandbox.id, execution.generation);
                (subject, Audience::Worker(&execution.worker), Time::NEVER)
            }
        };
        let entry = FeedEntry { written, change: serde_json::to_value(&change)? };
        self.topics.push(audience.topic());
        self.run(sql!(
            "INSERT INTO feed VALUES ($1, $2, $3, $4, $5) ON CONFLICT (subject)
             DO UPDATE SET audience = $2, position = $3, expires = $4, doc = $5",
            subject,
            audience.topic(),
            position,
            expires,
            json(&entry),
        ))
        .await?;
        Ok(position)
    }

    /// A retirement stays in the feed until its own worker has acknowledged it.
    pub async fn confirm_retirement(
        &mut self,
        worker: &Name,
        id: &SandboxId,
        generation: u64,
        serial: u64,
    ) -> Result<()> {
        self.topics.push(id.to_string());
        let (subject, audience) = (record_subject(id, generation), Audience::Worker(worker).topic());
        let query =
            sql!("DELETE FROM feed WHERE subject = $1 AND audience = $2 AND position <= $3", subject, audience, serial);
        self.run(query).await.map(drop)
    }

    pub async fn note(&mut self, actor: &str, happening: Happening<'_>) -> Result<()> {
        let Happening { kind, sandbox, generation, subject } = happening;
        let tenant = sandbox.map_or("", |sandbox| sandbox.tenant.as_str());
        let sandbox = sandbox.map(|sandbox| sandbox.id.clone());
        let (position, time) = (self.next_position(), now());
        let event = Event { position, time, kind, actor: actor.into(), sandbox, generation, subject };
        self.run(sql!("INSERT INTO events VALUES ($1, $2, $3, $4)", position, tenant, time, json(&event))).await?;
        self.topics.push(EVENTS.into());
        self.events.push(event);
        Ok(())
    }

    pub async fn forget_expired(&mut self) -> Result<()> {
        let now = now();
        self.run(sql!("DELETE FROM feed WHERE expires < $1", now)).await?;
        self.run(sql!("DELETE FROM events WHERE time < $1", now - EVENTS_KEPT)).await?;
        self.run(sql!("DELETE FROM tokens WHERE expires < $1", now - NEWS_KEPT)).await?;
        self.run(sql!("DELETE FROM join_tokens WHERE expires < $1", now)).await.map(drop)
    }
}

impl Db {
    /// The next changes for `audience`, and the position to go on from.
    pub async fn changes(&mut self, audience: Audience<'_>, after: u64) -> Result<(Vec<FeedEntry>, u64)> {
        let query = sql!(
            "SELECT doc, position FROM feed WHERE audience IN ($1, $2) AND position > $3 ORDER BY position LIMIT $4",
            Audience::All.topic(),
            audience.topic(),
            after,
            PAGE,
        );
        let rows = query.fetch_all(self.connection()).await?;
        let entries = rows.iter().map(|row| Ok(serde_json::from_str(&row.try_get::<String, _>(0)?)?));
        let position = rows.last().map(|row| row.try_get::<i64, _>(1)).transpose()?;
        Ok((entries.collect::<Result<_>>()?, position.map_or(after, |position| position as u64)))
    }

    /// Whether a worker may still think that this execution lives.
    pub async fn has_record(&mut self, id: &SandboxId, generation: u64) -> Result<bool> {
        let query = sql!("SELECT subject FROM feed WHERE subject = $1", record_subject(id, generation));
        Ok(!self.texts(query).await?.is_empty())
    }

    pub async fn events(&mut self, tenant: Option<&Name>, after: u64) -> Result<Vec<Event>> {
        self.docs(match tenant {
            None => sql!("SELECT doc FROM events WHERE position > $1 ORDER BY position LIMIT $2", after, PAGE),
            Some(tenant) => sql!(
                "SELECT doc FROM events WHERE tenant = $1 AND position > $2 ORDER BY position LIMIT $3",
                tenant,
                after,
                PAGE,
            ),
        })
        .await
    }
}
