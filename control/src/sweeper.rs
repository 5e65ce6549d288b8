//! Does what falls due with time: ends holds, pauses idle sandboxes, ends those whose time is up,
//! notices lost workers, and forgets what is old.

use std::sync::Arc;
use std::time::Duration;

use hatchway_api::event::EventKind;
use hatchway_api::internal::report_interval;
use hatchway_api::now;
use hatchway_api::peer::ReceiverRole;
use hatchway_api::webhook::Ask;
use hatchway_node::metrics;
use hatchway_policy::SandboxId;
use hatchway_policy::route::State;
use prometheus::{IntGaugeVec, register_int_gauge_vec};
use tokio::time::{Instant, timeout};

use crate::Control;
use crate::failure::Outcome;
use crate::lifecycle::{Expiry, SandboxRow};
use crate::store::{Happening, ReceiverRow};

const TICK: Duration = Duration::from_secs(1);
const FLEET_EVERY: Duration = Duration::from_secs(5);
const PROXY_POD_KEPT: Duration = Duration::from_secs(24 * 3600);
const FORGET_EVERY: Duration = Duration::from_secs(300);
const ASK_AGAIN_AFTER: Duration = Duration::from_secs(30);

metrics! {
    RECEIVERS: IntGaugeVec = register_int_gauge_vec!(
        "hatchway_receivers", "Proxies and workers, by whether they follow the feed.", &["role", "state"]
    );
}

/// Each step logs its own failure, and is tried again at the next tick.
pub async fn run(control: Arc<Control>) {
    let (mut next_fleet, mut next_forget) = (Instant::now(), Instant::now());
    loop {
        _ = control.advance_rotation().await;
        _ = sandboxes(&control).await;
        if Instant::now() >= next_fleet {
            next_fleet = Instant::now() + FLEET_EVERY;
            _ = fleet(&control).await;
        }
        if Instant::now() >= next_forget {
            next_forget = Instant::now() + FORGET_EVERY;
            _ = forget(&control).await;
        }
        _ = timeout(TICK, control.sweep.notified()).await;
    }
}

async fn sandboxes(control: &Arc<Control>) -> Outcome<()> {
    let due = control.store.read().await?.sandboxes_due(now()).await?;
    for id in due {
        sandbox(control, &id).await?;
    }
    Ok(())
}

async fn sandbox(control: &Arc<Control>, id: &SandboxId) -> Outcome<()> {
    let mut tx = control.store.write().await?;
    let Some(mut row) = tx.sandbox(id).await?.filter(|row| row.due() <= now()) else { return Ok(()) };
    if let Some(expiry) = row.expiry.filter(|_| row.state != State::Draining && row.expires() <= now()) {
        row.expiry = Some(Expiry { next_try: now() + ASK_AGAIN_AFTER, ..expiry });
        tx.put_sandbox(&row).await?;
        tx.commit().await?;
        tokio::spawn(expire(control.clone(), row, expiry));
        return Ok(());
    }
    let (State::Running, Some(idle), Some(launch)) = (row.state, row.idle, &row.current) else {
        row.retire(&mut tx, "control", State::Paused).await?;
        return Ok(tx.commit().await?);
    };
    let activity = tx.activity(&row.identity.uid).await?;
    // The proxies could not report while control was down, and report a little late at the best of times.
    let used = activity.last_request.max(activity.last_byte).unwrap_or_default().max(launch.since).max(control.started);
    let idle_at = used + idle + report_interval(row.idle) + TICK;
    let is_idle = now() >= idle_at;
    row.next_idle_check = if is_idle { now() + ASK_AGAIN_AFTER } else { idle_at };
    tx.put_sandbox(&row).await?;
    tx.commit().await?;
    if is_idle {
        let control = control.clone();
        tokio::spawn(async move { control.ask(Ask::Pause, &row, None).await });
    }
    Ok(())
}

async fn expire(control: Arc<Control>, row: SandboxRow, expiry: Expiry) -> Outcome<()> {
    control.ask(if expiry.pauses { Ask::Pause } else { Ask::Delete }, &row, None).await?;
    if !expiry.pauses {
        control.delete("control", &row).await?;
    }
    Ok(())
}

async fn fleet(control: &Control) -> Outcome<()> {
    let receivers = control.store.read().await?.receivers("", u64::MAX).await?;
    for role in ReceiverRole::ALL {
        for (state, connected) in [("connected", true), ("silent", false)] {
            let count =
                receivers.iter().filter(|row| row.peer.role == *role && row.is_connected() == connected).count();
            RECEIVERS.with_label_values(&[role.as_str(), state]).set(count as i64);
        }
    }
    // The controller forgets a sandbox's pod. Nothing else would forget a proxy's.
    for row in receivers.iter().filter(|row| row.pod.is_some() && row.peer.role == ReceiverRole::Proxy) {
        if now() > row.last_seen.max(control.started) + PROXY_POD_KEPT {
            control.revoke_receiver("control", &row.peer.name).await?;
        }
    }
    let is_lost =
        |row: &ReceiverRow| row.peer.role == ReceiverRole::Netgtw && !row.lost && !row.is_expected(control.started);
    for seen in receivers.iter().filter(|row| is_lost(row)) {
        let mut tx = control.store.write().await?;
        if let Some(row) = tx.receiver(&seen.peer.name).await?.filter(is_lost) {
            tx.note("control", Happening::new(EventKind::WorkerLost).about(&row.peer.name)).await?;
            tx.put_receiver(&ReceiverRow { lost: true, ..row }).await?;
            tx.commit().await?;
        }
    }
    Ok(())
}

async fn forget(control: &Control) -> Outcome<()> {
    let mut tx = control.store.write().await?;
    tx.forget_expired().await?;
    Ok(tx.commit().await?)
}
