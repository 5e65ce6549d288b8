//! One generation of one sandbox: its activation state, its leases and its link.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use arc_swap::ArcSwap;
use hatchway_api::event::EventKind;
use hatchway_api::execution::Drained;
use hatchway_api::internal::{Incident, path};
use hatchway_node::Node;
use hatchway_policy::admission::{ActivationState, Permit, Selected};
use hatchway_policy::process::{Expected, Pins, Unverified};
use hatchway_policy::record::{DrainTimes, Record, RecordState};
use hatchway_policy::{Purpose, Rejection, SandboxId};
use hatchway_tunnel::open::{News, Notice};
use tokio::sync::{Mutex, OnceCell};
use tokio::time::{Instant, sleep, sleep_until};

use crate::bridge::process;
use crate::lease::{Epoch, Phase};
use crate::link::{self, Greeted, Link};
use crate::manager::tell;

/// A VMM that is shutting down closes its sockets a moment before it exits, and that is one event and not two.
const EXIT_FOLLOWS_WITHIN: Duration = Duration::from_millis(200);
/// A guest that breaks each link as it is made can keep neither netgtw busy, nor control.
const LINKS_APART: Duration = Duration::from_millis(100);
const LOSSES_REPORTED_APART: Duration = Duration::from_secs(5);

pub struct Gateway {
    node: Arc<Node>,
    own: ArcSwap<Own>,
    pub epoch: Arc<Epoch>,
    /// Held while a link is being made, so that opens share one.
    link: Mutex<Linking>,
    loss_reported: parking_lot::Mutex<Option<Instant>>,
    pub drained: OnceCell<Drained>,
    vmm_exited: AtomicBool,
}

#[derive(Default)]
struct Linking {
    link: Option<Arc<Link>>,
    /// When the last try began, and why it failed, if it did.
    tried: Option<(Instant, Option<Unverified>)>,
}

/// Its own copy, apart from the manager's.
struct Own {
    activation: ActivationState,
    record: Record,
    pins: Pins,
}

impl Gateway {
    pub fn new(node: Arc<Node>, record: Record, pins: Pins) -> Arc<Self> {
        let own = ArcSwap::from_pointee(Own { activation: (&record).into(), record, pins });
        let (epoch, link, loss_reported, drained, vmm_exited) = Default::default();
        let gateway = Arc::new(Self { node, own, epoch, link, loss_reported, drained, vmm_exited });
        tokio::spawn(gateway.clone().watch_vmm());
        gateway
    }

    pub fn drain_times(&self) -> DrainTimes {
        self.own.load().record.drain
    }

    pub fn sandbox(&self) -> SandboxId {
        self.own.load().record.execution.sandbox.id.clone()
    }

    pub fn generation(&self) -> u64 {
        self.own.load().activation.execution.generation
    }

    pub fn admit(&self, selected: Selected<'_>, asked: Purpose) -> Result<Permit, Rejection> {
        self.own.load().activation.admit(selected, asked, &self.node.trust().rules.policy)
    }

    /// Whether a tunnel's port is still open.
    pub fn still_allows(&self, purpose: Purpose) -> bool {
        self.own.load().activation.profile.allows(&self.node.trust().rules.policy, purpose).is_ok()
    }

    /// Takes a newer version of its generation's record, and new pins if there are any.
    pub fn follow(&self, record: &Record, pins: Option<Pins>) {
        let before = self.own.load_full();
        let pins = pins.unwrap_or_else(|| before.pins.clone());
        self.own.store(Arc::new(Own { activation: record.into(), record: record.clone(), pins }));
        if record.execution.attempt != before.record.execution.attempt {
            let notice = self.notice(News::Attempt(record.execution.attempt));
            self.epoch.sessions().iter().for_each(|session| session.notify(notice.clone()));
        }
        match record.state {
            RecordState::Retired => self.epoch.advance(Phase::Cancelled),
            _ => self.epoch.recheck(),
        }
    }

    pub fn notice(&self, news: News) -> Notice {
        Notice { sandbox: self.sandbox(), generation: self.generation(), news }
    }

    /// The link, made anew through every check if the last has broken. Tunnels never pass from one to the next.
    pub async fn link(self: &Arc<Self>) -> Result<Arc<Link>, Unverified> {
        let (asked, mut held) = (Instant::now(), self.link.lock().await);
        if let Some(link) = held.link.as_ref().filter(|link| link.is_alive()) {
            return Ok(link.clone());
        }
        let begins = match held.tried {
            Some((began, Some(why))) if began >= asked => return Err(why),
            Some((began, _)) => Instant::now().max(began + LINKS_APART),
            None => asked,
        };
        let making = async {
            if begins > Instant::now() {
                sleep_until(begins).await;
            }
            let own = self.own.load_full();
            if own.record.state != RecordState::Active {
                return Err(Unverified::Unreachable);
            }
            Ok(link::establish(&own.record, Expected::Same(&own.pins)).await.map_err(|refused| refused.reason)?.1)
        };
        let greeted = tokio::select! {
            biased;
            () = self.epoch.reached(Phase::Draining) => Err(Unverified::Unreachable),
            greeted = making => greeted,
        };
        held.tried = Some((begins, greeted.as_ref().err().copied()));
        Ok(held.link.insert(self.start(greeted?)).clone())
    }

    /// Takes the link that was made to verify the installation.
    pub async fn adopt(self: &Arc<Self>, greeted: Option<Greeted>) {
        self.link.lock().await.link = greeted.map(|greeted| self.start(greeted));
    }

    fn start(self: &Arc<Self>, greeted: Greeted) -> Arc<Link> {
        let gateway = Arc::downgrade(self);
        Arc::new(greeted.start(move || {
            tokio::spawn(async move {
                sleep(EXIT_FOLLOWS_WITHIN).await;
                let gateway = gateway.upgrade().filter(|gateway| !gateway.vmm_exited.load(Ordering::Relaxed));
                gateway.inspect(|gateway| gateway.report_loss());
            });
        }))
    }

    /// Another process may hold the VMM's socket open, so its exit is watched for apart from the link.
    async fn watch_vmm(self: Arc<Self>) {
        let own = self.own.load_full();
        tokio::select! {
            () = self.epoch.reached(Phase::Draining) => return,
            () = process::gone(&own.pins.vmm) => self.vmm_exited.store(true, Ordering::Relaxed),
        }
        self.report(EventKind::VmmExited);
        self.close_link().await;
    }

    fn report_loss(&self) {
        let mut reported = self.loss_reported.lock();
        if reported.is_none_or(|at| at.elapsed() >= LOSSES_REPORTED_APART) {
            *reported = Some(Instant::now());
            self.report(EventKind::LinkLost);
        }
    }

    fn report(&self, kind: EventKind) {
        if self.epoch.phase() == Phase::Open {
            let (sandbox, generation) = (self.sandbox(), self.generation());
            hatchway_node::limited!(warn, %sandbox, generation, %kind, "the link to a guest ended");
            tell(&self.node, path::INCIDENT, Incident { sandbox, generation, kind });
        }
    }

    pub async fn current_link(&self) -> Option<Arc<Link>> {
        self.link.lock().await.link.clone().filter(|link| link.is_alive())
    }

    /// When this returns, no further byte is relayed in either direction.
    pub async fn close(&self) {
        self.epoch.advance(Phase::Cancelled);
        self.epoch.vacated().await;
        self.close_link().await;
    }

    async fn close_link(&self) {
        if let Some(link) = self.link.lock().await.link.take() {
            link.close().await;
        }
    }
}
