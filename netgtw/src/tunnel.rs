//! The path of one tunnel: the manager's check, the gateway's, the open in the guest, and the relay.

use std::future::poll_fn;
use std::sync::{Arc, LazyLock};
use std::task::Poll;
use std::time::Duration;

use hatchway_api::now;
use hatchway_node::limited;
use hatchway_node::metrics::{self, ByteMeter, Checkpoint, TUNNELS_OPEN};
use hatchway_policy::admission::Permit;
use hatchway_policy::process::Unverified;
use hatchway_policy::record::Slot;
use hatchway_policy::{Mismatch, Reason, Rejection, SandboxId, Signed};
use hatchway_tunnel::memory::{self, Charge};
use hatchway_tunnel::open::{GuestAnswer, Incoming, Open, Verdict};
use hatchway_tunnel::relay::Relay;
use hatchway_tunnel::{Stream, Wire};
use tokio::time::timeout;

use crate::gateway::Gateway;
use crate::lease::{Lease, Phase};
use crate::manager::Manager;
use crate::session::Session;

/// An app whose accept queue is full takes this long to refuse. A frozen guest is found sooner, by the link's pings.
const OPEN_LIMIT: Duration = Duration::from_secs(30);

static MANAGER: LazyLock<Checkpoint> = LazyLock::new(|| Checkpoint::new("manager"));
static GATEWAY: LazyLock<Checkpoint> = LazyLock::new(|| Checkpoint::new("gateway"));

pub fn register_metrics() {
    for checkpoint in [&MANAGER, &GATEWAY, &crate::link::BRIDGE] {
        LazyLock::force(checkpoint);
    }
    LazyLock::force(&TUNNELS_OPEN);
    ByteMeter::register();
}

pub struct Asked {
    pub sandbox: SandboxId,
    pub capability: String,
    pub open: Open,
}

pub async fn serve(manager: Arc<Manager>, session: Arc<Session>, call: Incoming, asked: Asked) {
    let purpose = asked.open.purpose;
    // Boxed, so that what opening needs is not kept for as long as the tunnel is.
    let Some((gateway, mut lease, mut relay)) = Box::pin(open(manager, session, call, asked)).await else { return };
    let mut meter = ByteMeter::default();
    poll_fn(|cx| {
        match lease.news(cx) {
            Some(Phase::Cancelled) => return Poll::Ready(()),
            Some(_) if !gateway.still_allows(purpose) => return Poll::Ready(()),
            Some(Phase::Draining) => relay.drain(),
            Some(Phase::Open) | None => {}
        }
        let relayed = relay.poll(cx);
        meter.update(relay.counts());
        relayed.map(|ended| _ = ended.inspect_err(|broken| metrics::note_overdraft(broken, &gateway.sandbox())))
    })
    .await;
    // Before the lease: once none is left, the retirement is acknowledged.
    drop(relay);
}

async fn open(
    manager: Arc<Manager>,
    session: Arc<Session>,
    mut call: Incoming,
    asked: Asked,
) -> Option<(Arc<Gateway>, Lease, Relay)> {
    let opening = async {
        let (gateway, lease, permit, [one, other]) = admit(&manager, &session, &asked).await?;
        let (answer, wire) = reach_guest(&manager, &gateway, permit, asked.open).await?;
        Ok((gateway, lease, answer, Stream::charged(asked.open.id, wire, one), other))
    };
    let opened = tokio::select! {
        opened = opening => opened,
        () = call.abandoned() => return None,
    };
    match opened {
        Ok((gateway, lease, answer, guest, charge)) => {
            let proxy = Stream::charged(asked.open.id, call.accept(&Verdict::Admitted(answer)).ok()?, charge);
            Some((gateway, lease, Relay::new(proxy, guest)))
        }
        Err(verdict) => {
            if !matches!(verdict, Verdict::Admitted(_)) {
                limited!(info, sandbox = %asked.sandbox, ?verdict, "refused a tunnel");
            }
            call.answer(&verdict);
            None
        }
    }
}

async fn admit(
    manager: &Manager,
    session: &Arc<Session>,
    asked: &Asked,
) -> Result<(Arc<Gateway>, Lease, Permit, [Charge; 2]), Verdict> {
    let signed = verify(manager, &asked.capability).await.map_err(rejected_at(&MANAGER))?;
    if manager.is_stopping() {
        return Err(Verdict::Stopping);
    }
    let kept = manager.find(&asked.sandbox);
    // Lease first: a replacement between the check and the open must still cancel this tunnel.
    let leased = kept.as_ref().and_then(|kept| kept.gateway.load_full()).map(|gateway| {
        let lease = gateway.epoch.lease(session);
        (gateway, lease)
    });
    let stored = kept.as_ref().map(|kept| kept.stored.load_full());

    let selected = signed.check(&manager.node.trust().bundle, now()).and_then(|valid| match &stored {
        _ if !manager.serves(&asked.sandbox) => Err(Reason::Sandbox.into()),
        Some(stored) => stored.slot.admit(&asked.sandbox, valid),
        None => Slot::default().admit(&asked.sandbox, valid),
    });
    let selected = selected.map_err(rejected_at(&MANAGER))?;
    MANAGER.admitted();

    let ((gateway, lease), kept) =
        leased.zip(kept.as_ref()).ok_or(Mismatch::Absent.into()).map_err(rejected_at(&GATEWAY))?;
    let permit = gateway.admit(selected, asked.open.purpose).map_err(rejected_at(&GATEWAY))?;
    let over = |limit| {
        GATEWAY.refused("deny", "over_limit");
        metrics::limit_reached(limit);
        Verdict::OverLimit
    };
    if gateway.epoch.leases() > manager.settings.max_tunnels as usize {
        return Err(over("max_tunnels"));
    }
    let account = manager.account(kept, &signed.claims().execution.sandbox.tenant);
    let half = || account.charge(memory::TUNNEL / 2).map_err(|overdrawn| over(overdrawn.limit()));
    let charges = [half()?, half()?];
    GATEWAY.admitted();
    Ok((gateway, lease, permit, charges))
}

fn rejected_at(checkpoint: &Checkpoint) -> impl FnOnce(Rejection) -> Verdict {
    move |rejection| {
        checkpoint.rejected(rejection);
        Verdict::Rejected(rejection)
    }
}

async fn verify(manager: &Manager, capability: &str) -> Result<Arc<Signed>, Rejection> {
    if let Some(signed) = manager.signatures.get(capability) {
        return Ok(signed);
    }
    let signed = Arc::new(manager.node.verify(capability).await?);
    manager.signatures.insert(capability.to_owned(), signed.clone());
    Ok(signed)
}

async fn reach_guest(
    manager: &Manager,
    gateway: &Arc<Gateway>,
    permit: Permit,
    open: Open,
) -> Result<(GuestAnswer, Wire), Verdict> {
    let opening = async {
        let link = gateway.link().await.map_err(|why| match why {
            Unverified::Unreachable => Verdict::Unreachable,
            why => Verdict::Unverified(why),
        })?;
        // The guest is told of a drain after every open that it must count.
        if gateway.epoch.phase() != Phase::Open {
            return Err(Verdict::Unreachable);
        }
        match link.open(permit, open).await.map_err(|_| Verdict::Unreachable)? {
            (answer @ GuestAnswer::Opened { .. }, wire) => Ok((answer, wire)),
            (answer, _) => Err(Verdict::Admitted(answer)),
        }
    };
    // A drain lets a resumption finish, since the guest may have spliced it already. It is then parked again.
    let interruption = if open.resume.is_some() { Phase::Cancelled } else { Phase::Draining };
    let opened = tokio::select! {
        biased;
        () = gateway.epoch.reached(interruption) => Err(Verdict::Unreachable),
        opened = timeout(OPEN_LIMIT, opening) => opened.unwrap_or(Err(Verdict::Unreachable)),
    };
    opened.map_err(|verdict| match (verdict, gateway.epoch.phase()) {
        (Verdict::Unreachable, _) if manager.is_stopping() => Verdict::Stopping,
        (Verdict::Unreachable, Phase::Draining) => Verdict::Rejected(Mismatch::Draining.into()),
        (Verdict::Unreachable, Phase::Cancelled) => Verdict::Rejected(Mismatch::Retired.into()),
        _ => verdict,
    })
}
