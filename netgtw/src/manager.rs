//! Keeps each sandbox's record, and a gateway that follows it. Nothing is acknowledged before it is on disk.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::Result;
use arc_swap::{ArcSwap, ArcSwapOption};
use backon::{ExponentialBuilder, Retryable};
use futures_util::future::join_all;
use hatchway_api::execution::Drained;
use hatchway_api::internal::{Acknowledgement, Refused, path};
use hatchway_api::now;
use hatchway_node::Node;
use hatchway_node::memory::Tenants;
use hatchway_policy::process::{Expected, Unverified};
use hatchway_policy::record::{Change, Record, RecordState};
use hatchway_policy::{Name, SandboxId, Signed};
use hatchway_tunnel::memory::Account;
use parking_lot::Mutex;
use serde::Serialize;

use crate::gateway::Gateway;
use crate::records::{Records, Stored};
use crate::{Settings, link};

/// How long a retired record is kept. Every capability for it is long dead by then.
const RETIRED_KEPT: Duration = Duration::from_secs(24 * 3600);
const SIGNATURES_CACHED: usize = 16_384;

pub struct Manager {
    pub settings: Settings,
    pub node: Arc<Node>,
    /// Saves the signature check and nothing else.
    pub signatures: quick_cache::sync::Cache<String, Arc<Signed>>,
    records: Records,
    tenants: Tenants,
    sandboxes: Mutex<HashMap<SandboxId, Arc<Kept>>>,
    stopping: AtomicBool,
}

/// One sandbox.
#[derive(Default)]
pub struct Kept {
    pub stored: ArcSwap<Stored>,
    pub gateway: ArcSwapOption<Gateway>,
    account: OnceLock<Arc<Account>>,
    /// The latest update to each generation that has yet to be applied. Present while a task is applying them.
    updates: Mutex<Option<BTreeMap<u64, Record>>>,
}

impl Manager {
    pub fn open(settings: Settings, node: Arc<Node>) -> Result<Arc<Self>> {
        let records = Records::open(&settings.receiver.dir)?;
        let mut sandboxes = HashMap::new();
        for (id, stored) in records.load()? {
            let record = stored.slot.record.clone().filter(|record| record.state != RecordState::Retired);
            let gateway =
                record.zip(stored.pins.clone()).map(|(record, pins)| Gateway::new(node.clone(), record, pins));
            if let Some(gateway) = gateway.clone() {
                // The guest resets parked sockets that nobody claims only once it has a link.
                tokio::spawn(async move { gateway.link().await });
            }
            let kept = Kept { stored: ArcSwap::from_pointee(stored), gateway: gateway.into(), ..Kept::default() };
            sandboxes.insert(id, Arc::new(kept));
        }
        let signatures = quick_cache::sync::Cache::new(SIGNATURES_CACHED);
        Ok(Arc::new(Self {
            settings,
            node,
            signatures,
            records,
            tenants: Tenants::default(),
            sandboxes: sandboxes.into(),
            stopping: false.into(),
        }))
    }

    pub fn find(&self, id: &SandboxId) -> Option<Arc<Kept>> {
        self.sandboxes.lock().get(id).cloned()
    }

    /// An id never passes to another tenant, so all its executions share one.
    pub fn account<'a>(&self, kept: &'a Kept, tenant: &Name) -> &'a Arc<Account> {
        kept.account.get_or_init(|| self.tenants.account(tenant, self.settings.memory))
    }

    pub fn serves(&self, id: &SandboxId) -> bool {
        self.settings.only.as_ref().is_none_or(|only| only == id)
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping.load(Ordering::Acquire)
    }

    /// Each sandbox's updates are applied in turn by a task of its own, so that a slow one delays no other.
    pub fn update(self: &Arc<Self>, record: Record) {
        let kept = self.sandboxes.lock().entry(record.execution.sandbox.id.clone()).or_default().clone();
        let mut updates = kept.updates.lock();
        if updates.is_none() {
            let (manager, kept) = (self.clone(), kept.clone());
            tokio::spawn(async move {
                while let Some(record) = kept.next_update() {
                    manager.apply(&kept, record).await;
                }
            });
        }
        let waiting = updates.get_or_insert_default().entry(record.execution.generation).or_insert(record.clone());
        if record.serial > waiting.serial {
            *waiting = record;
        }
    }

    async fn apply(self: &Arc<Self>, kept: &Kept, record: Record) {
        let before = kept.stored.load_full();
        let (slot, change) = before.slot.after(&record);
        let mut after = Stored { slot, pins: before.pins.clone(), saved: now() };
        let gateway = kept.gateway.load_full();
        let own_gateway = gateway.clone().filter(|gateway| gateway.generation() == record.execution.generation);
        let mut link = None;

        // What widens admission is verified first, and takes effect once it is saved.
        let verified = match (change, &before.pins) {
            (Change::Install, _) if !self.serves(&record.execution.sandbox.id) => {
                Err(Refused { reason: Unverified::BridgeSandbox, detail: "this netgtw serves another sandbox".into() })
            }
            (Change::Install, _) => {
                link::establish(&record, before.expects_of(&record)).await.map(|(pins, greeted)| {
                    link = Some(greeted);
                    Some(pins)
                })
            }
            (Change::Reattempt, Some(pins)) => link::verify(&record, Expected::SameVmm(pins)).await.map(Some),
            _ => Ok(None),
        };
        match verified {
            Ok(pins) => after.pins = pins.or(after.pins),
            Err(refused) => return self.acknowledge(&record, None, Some(refused)),
        }
        // What narrows it takes effect at once, even if the disk is full.
        let after = Arc::new(after);
        if let (Change::Drain | Change::Retire, Some(gateway)) = (change, &own_gateway) {
            kept.stored.store(after.clone());
            gateway.follow(&record, None);
        }
        let draining = own_gateway.clone().filter(|_| record.state == RecordState::Draining);
        let draining = draining.map(|gateway| tokio::spawn(gateway.drain(false)));
        if change != Change::Nothing {
            self.save(&record.execution.sandbox.id, &after).await;
            kept.stored.store(after.clone());
            log(&record, change);
        }

        match (change, after.pins.clone(), own_gateway) {
            (Change::Install, Some(pins), _) => {
                let successor = Gateway::new(self.node.clone(), record.clone(), pins);
                successor.adopt(link).await;
                kept.gateway.store(Some(successor));
            }
            (Change::Reattempt | Change::Amend, pins, Some(gateway)) => gateway.follow(&record, pins),
            (Change::Retire, ..) => kept.gateway.store(None),
            _ => {}
        }
        if let (Change::Install | Change::Retire, Some(predecessor)) = (change, gateway) {
            predecessor.close().await;
        }
        match draining {
            Some(draining) => {
                let manager = self.clone();
                tokio::spawn(async move { manager.acknowledge(&record, draining.await.ok(), None) });
            }
            None => self.acknowledge(&record, None, after.refusal_of(&record)),
        }
    }

    async fn save(&self, id: &SandboxId, stored: &Stored) {
        let saving = (|| self.records.save(id, stored)).retry(until_it_works());
        _ = saving.notify(|error, _| tracing::error!(error = format!("{error:#}"), "cannot save a record")).await;
    }

    fn acknowledge(&self, record: &Record, drained: Option<Drained>, refused: Option<Refused>) {
        let Record { serial, state, execution, .. } = record.clone();
        let (sandbox, generation, attempt) = (execution.sandbox.id, execution.generation, execution.attempt);
        tell(
            &self.node,
            path::ACKNOWLEDGE,
            Acknowledgement { sandbox, generation, attempt, serial, state, drained, refused },
        );
    }

    fn gateways(&self) -> Vec<Arc<Gateway>> {
        self.sandboxes.lock().values().filter_map(|kept| kept.gateway.load_full()).collect()
    }

    /// Never returns. Has tunnels checked again when the operator's policy changes, and forgets old records.
    pub async fn tend(&self) {
        let mut trust = self.node.trust_changes();
        let mut policy = self.node.trust().rules.policy.clone();
        loop {
            _ = tokio::time::timeout(Duration::from_secs(3600), trust.changed()).await;
            if self.node.trust().rules.policy != policy {
                policy = self.node.trust().rules.policy.clone();
                self.gateways().iter().for_each(|gateway| gateway.epoch.recheck());
            }
            self.sandboxes.lock().retain(|id, kept| {
                let idle = kept.gateway.load().is_none() && kept.updates.lock().is_none();
                let old = idle && now() > kept.stored.load().saved + RETIRED_KEPT;
                if old {
                    self.records.remove(id);
                }
                !old
            });
        }
    }

    /// Parks every tunnel, to be resumed on the netgtw that takes this one's place. No record changes.
    pub async fn stop(&self) {
        self.stopping.store(true, Ordering::Release);
        join_all(self.gateways().into_iter().map(|gateway| gateway.drain(true))).await;
        // For the last frames of tunnels that ended by themselves.
        tokio::time::sleep(Duration::from_millis(20)).await;
    }
}

impl Kept {
    fn next_update(&self) -> Option<Record> {
        let mut updates = self.updates.lock();
        let next = updates.as_mut()?.pop_first();
        if next.is_none() {
            *updates = None;
        }
        next.map(|(_, record)| record)
    }
}

impl Stored {
    fn expects_of(&self, successor: &Record) -> Expected<'_> {
        let names_the_same = |held: &Record| held.endpoint.vmm_executable == successor.endpoint.vmm_executable;
        let pins = self.pins.as_ref().filter(|_| self.slot.record.as_ref().is_some_and(names_the_same));
        pins.map_or(Expected::Unpinned, Expected::Succeeding)
    }

    /// An execution that was passed over as old must not be acknowledged as installed.
    fn refusal_of(&self, record: &Record) -> Option<Refused> {
        let held = self.slot.record.as_ref();
        let installed = held.is_some_and(|held| held.execution == record.execution && held.state == record.state);
        let detail = "the worker has heard of a newer execution".into();
        (record.state == RecordState::Active && !installed)
            .then_some(Refused { reason: Unverified::Superseded, detail })
    }
}

fn log(Record { execution, .. }: &Record, change: Change) {
    let (sandbox, generation, attempt) = (execution.sandbox.id.as_str(), execution.generation, execution.attempt);
    tracing::info!(sandbox, generation, attempt, ?change, "applied a record");
}

fn until_it_works() -> ExponentialBuilder {
    let delays = ExponentialBuilder::new().with_min_delay(Duration::from_millis(50)).with_jitter();
    delays.with_max_delay(Duration::from_secs(1)).without_max_times()
}

/// Tells control something, for as long as it takes to be heard. It gives up only if control refuses this worker.
pub fn tell(node: &Arc<Node>, path: &'static str, message: impl Serialize + Send + Sync + 'static) {
    let node = node.clone();
    tokio::spawn(async move {
        let telling = (|| node.call::<()>(path, &message)).retry(until_it_works());
        telling.when(|error| error.code().is_none_or(|code| code.status().is_server_error())).await
    });
}
