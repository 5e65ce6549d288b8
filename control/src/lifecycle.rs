//! A sandbox as control stores it, and the steps that change it. Each step publishes what receivers must hear of it,
//! in the caller's transaction.

use std::time::Duration;

use anyhow::Result;
use hatchway_api::event::EventKind;
use hatchway_api::execution::{Drained, Registration};
use hatchway_api::internal::{Change, Refused};
use hatchway_api::now;
use hatchway_api::sandbox::{self, Activity, Spec};
use hatchway_policy::exposure::Exposure;
use hatchway_policy::record::{DrainTimes, Endpoint, Environment, Record, RecordState};
use hatchway_policy::route::{Placement, Route, State, Wake};
use hatchway_policy::{Execution, Profile, Sandbox, Time};
use serde::{Deserialize, Serialize};

use crate::store::{Happening, Tx};

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SandboxRow {
    pub identity: Sandbox,
    pub created: Time,
    pub state: State,
    pub profile: Profile,
    pub exposure: Exposure,
    pub environment: Environment,
    pub wake: Wake,
    pub idle: Option<Duration>,
    pub expiry: Option<Expiry>,
    pub spec: Spec,
    /// The feed position of its latest route.
    pub position: u64,
    /// The last generation that was routed to.
    pub generation: u64,
    /// The last generation that was given out, under this id, whether or not a worker took it.
    pub issued: u64,
    /// Running or draining.
    pub current: Option<Launch>,
    /// Sent to its worker, and not routed to until that worker acknowledges it.
    pub pending: Option<Launch>,
    /// The last pending generation and attempt that its worker refused.
    pub refused: Option<((u64, u32), Refused)>,
    pub hold_until: Time,
    pub next_idle_check: Time,
    /// The generation that the orchestrator is being asked to succeed, and until when no one else should ask.
    pub waking: Option<(u64, Time)>,
}

/// The end of a running sandbox's time.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Expiry {
    pub at: Time,
    /// What it is given again when it is resumed.
    pub life: Duration,
    /// Whether it is paused then, and not deleted.
    pub pauses: bool,
    /// The orchestrator has been asked, and is not asked again before this.
    pub next_try: Time,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Launch {
    pub placement: Placement,
    /// As it was made, to know a repeat by.
    pub registration: Registration,
    pub endpoint: Endpoint,
    pub owner: Option<String>,
    pub drain: DrainTimes,
    pub since: Time,
    /// The serial of the last record that its worker applied.
    pub acknowledged: u64,
    pub drained: Option<Drained>,
}

impl Launch {
    pub fn execution(&self) -> &Execution {
        &self.placement.execution
    }

    pub fn generation(&self) -> u64 {
        self.placement.execution.generation
    }
}

impl SandboxRow {
    /// Whether it is that sandbox still: not deleted, and not another of the same name.
    pub fn is(&self, sandbox: &Sandbox) -> bool {
        self.identity == *sandbox && self.state != State::Deleted
    }

    pub fn expires(&self) -> Time {
        self.expiry.map_or(Time::NEVER, |expiry| expiry.at.max(expiry.next_try))
    }

    pub fn route(&self) -> Route {
        Route {
            position: self.position,
            sandbox: self.identity.clone(),
            state: self.state,
            placement: self.current.as_ref().map(|launch| launch.placement.clone()),
            profile: self.profile.clone(),
            exposure: self.exposure.clone(),
            wake: self.wake,
            hold_until: self.hold_until,
            idle: self.idle,
        }
    }

    pub fn view(&self, activity: Activity) -> sandbox::Sandbox {
        let Sandbox { tenant, id, uid } = self.identity.clone();
        let execution = self.current.as_ref().map(Launch::execution);
        let Exposure { public, all_public, origins, host } = self.exposure.clone();
        sandbox::Sandbox {
            id,
            uid,
            tenant,
            state: self.state,
            generation: self.generation,
            worker: execution.map(|execution| execution.worker.clone()),
            execution: execution.cloned(),
            owner: self.current.as_ref().and_then(|launch| launch.owner.clone()),
            ports: self.profile.clone(),
            public,
            all_public,
            origins,
            host,
            env: self.environment.clone(),
            wake: self.wake,
            idle: self.idle,
            spec: self.spec.clone(),
            created: self.created,
            expires: self.expiry.map(|expiry| expiry.at),
            activity,
        }
    }

    /// When the sweeper must next look at it.
    pub fn due(&self) -> Time {
        match self.state {
            State::Draining => self.hold_until,
            State::Running if self.idle.is_some() => self.next_idle_check.min(self.expires()),
            State::Running | State::Created => self.expires(),
            _ => Time::NEVER,
        }
    }

    pub fn happening(&self, kind: EventKind) -> Happening<'_> {
        Happening::new(kind).to(&self.identity)
    }

    /// Saves it, and tells the proxies.
    pub async fn reroute(&mut self, tx: &mut Tx<'_>) -> Result<()> {
        let route = self.route();
        self.position = tx.publish(|position| Change::Route(Route { position, ..route })).await?;
        tx.put_sandbox(self).await
    }

    /// Tells the workers of its live executions how they stand now. Returns the serial of the current one's record.
    pub async fn publish_records(&self, tx: &mut Tx<'_>) -> Result<u64> {
        let mut serial = 0;
        if let Some(current) = &self.current {
            let state = if self.state == State::Draining { RecordState::Draining } else { RecordState::Active };
            serial = self.publish_record(tx, current, state).await?;
        }
        // Last, since a pending attempt takes the place of its own generation's record.
        if let Some(pending) = &self.pending {
            self.publish_record(tx, pending, RecordState::Active).await?;
        }
        Ok(serial)
    }

    async fn publish_record(&self, tx: &mut Tx<'_>, launch: &Launch, state: RecordState) -> Result<u64> {
        tx.publish(|serial| {
            Change::Record(Record {
                serial,
                execution: launch.execution().clone(),
                state,
                profile: self.profile.clone(),
                endpoint: launch.endpoint.clone(),
                environment: self.environment.clone(),
                forked_from: launch.registration.forked_from.clone(),
                drain: launch.drain,
            })
        })
        .await
    }

    /// Sends `launch` to its worker. Nothing is routed to it yet.
    pub async fn propose(&mut self, tx: &mut Tx<'_>, launch: Launch) -> Result<()> {
        self.withdraw(tx).await?;
        self.publish_record(tx, &launch, RecordState::Active).await?;
        (self.pending, self.refused) = (Some(launch), None);
        tx.put_sandbox(self).await
    }

    /// Takes back what is pending, in case its worker has installed it after all. The caller saves the row.
    pub async fn withdraw(&mut self, tx: &mut Tx<'_>) -> Result<()> {
        match self.pending.take() {
            Some(attempt) if attempt.generation() == self.generation => self.publish_records(tx).await.map(drop),
            Some(launch) => self.publish_record(tx, &launch, RecordState::Retired).await.map(drop),
            None => Ok(()),
        }
    }

    /// Routes to `launch`, which its worker has acknowledged, and retires its predecessor.
    pub async fn promote(&mut self, tx: &mut Tx<'_>, launch: Launch) -> Result<()> {
        let (generation, worker) = (launch.generation(), launch.execution().worker.clone());
        let kind = if generation == self.generation { EventKind::Changed } else { EventKind::Registered };
        if let Some(predecessor) = self.current.replace(Launch { since: now(), ..launch })
            && predecessor.generation() != generation
        {
            self.publish_record(tx, &predecessor, RecordState::Retired).await?;
        }
        if let Some(expiry) = self.expiry.as_mut().filter(|_| !matches!(self.state, State::Running | State::Draining)) {
            (expiry.at, expiry.next_try) = (expiry.at.max(now() + expiry.life), Time::default());
        }
        (self.state, self.generation, self.pending) = (State::Running, generation, None);
        (self.hold_until, self.next_idle_check) = (Time::default(), now());
        tx.note(worker.as_str(), self.happening(kind).generation(generation).about(&worker)).await?;
        self.reroute(tx).await
    }

    /// Retires the current execution, if there is one, and leaves the sandbox in `state`.
    pub async fn retire(&mut self, tx: &mut Tx<'_>, actor: &str, state: State) -> Result<()> {
        self.pending.take_if(|attempt| attempt.generation() == self.generation);
        if let Some(launch) = self.current.take() {
            self.publish_record(tx, &launch, RecordState::Retired).await?;
            tx.note(actor, self.happening(EventKind::Retired).generation(launch.generation()).about(state)).await?;
        }
        self.state = state;
        self.reroute(tx).await
    }

    pub async fn delete(&mut self, tx: &mut Tx<'_>, actor: &str) -> Result<()> {
        self.withdraw(tx).await?;
        self.spec.clear();
        self.environment.clear();
        self.retire(tx, actor, State::Deleted).await?;
        tx.remove_belongings(&self.identity.id, &self.identity.uid).await?;
        tx.note(actor, self.happening(EventKind::SandboxDeleted)).await
    }
}
