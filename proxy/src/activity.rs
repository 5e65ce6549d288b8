//! Tells control which sandboxes are in use.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use hatchway_api::internal::{ActivityReport, path, report_interval};
use hatchway_api::now;
use hatchway_api::sandbox::Activity;
use hatchway_policy::{Time, Uid};
use parking_lot::Mutex;

use crate::Proxy;
use crate::sandboxes::Sandbox;

const TICK: Duration = Duration::from_millis(500);
/// Control stops believing in open streams that it has not heard of for three times this.
const STREAMS_REPORTED_EVERY: Duration = Duration::from_secs(30);
/// Well inside control's limit on a body.
const BATCH: usize = 2000;

/// Requests only set flags. The reporter turns them into times.
#[derive(Default)]
pub struct Usage {
    requested: AtomicBool,
    carried: AtomicBool,
    awaiting: AtomicU64,
    streams: AtomicU64,
    tally: Mutex<Tally>,
}

#[derive(Default)]
struct Tally {
    seen: Activity,
    reported: Activity,
    reported_at: Time,
}

impl Usage {
    pub fn carried(&self) {
        raise(&self.carried);
    }

    pub fn request_began(&self) {
        raise(&self.requested);
        self.awaiting.fetch_add(1, Relaxed);
    }

    pub fn request_ended(&self) {
        self.awaiting.fetch_sub(1, Relaxed);
    }

    /// Requests that await their responses, and streams.
    pub fn in_progress(&self) -> u64 {
        self.awaiting.load(Relaxed) + self.streams.load(Relaxed)
    }

    pub fn has_streams(&self) -> bool {
        self.streams.load(Relaxed) > 0
    }

    pub fn stream_began(&self) {
        self.streams.fetch_add(1, Relaxed);
    }

    pub fn stream_ended(&self) {
        self.streams.fetch_sub(1, Relaxed);
    }
}

/// Reads first, so that cores do not take the cache line from one another.
fn raise(flag: &AtomicBool) {
    if !flag.load(Relaxed) {
        flag.store(true, Relaxed);
    }
}

pub async fn report(proxy: Arc<Proxy>) {
    loop {
        tokio::time::sleep(TICK).await;
        let due: Vec<_> =
            proxy.sandboxes.all().into_iter().filter_map(|sandbox| Some((due(&sandbox)?, sandbox))).collect();
        for batch in due.chunks(BATCH) {
            let report = ActivityReport { sandboxes: batch.iter().map(|(news, _)| news.clone()).collect() };
            if proxy.node.call::<()>(path::ACTIVITY, &report).await.is_err() {
                break;
            }
            for ((_, activity), sandbox) in batch {
                let mut tally = sandbox.usage.tally.lock();
                (tally.reported, tally.reported_at) = (*activity, now());
            }
        }
    }
}

fn due(sandbox: &Sandbox) -> Option<(Uid, Activity)> {
    let (usage, route, now) = (&sandbox.usage, sandbox.route(), now());
    let route = route.as_ref()?;
    let mut tally = usage.tally.lock();
    // A request that still awaits its response is use, however silent.
    if usage.requested.swap(false, Relaxed) || usage.awaiting.load(Relaxed) > 0 {
        tally.seen.last_request = Some(now);
    }
    if usage.carried.swap(false, Relaxed) {
        tally.seen.last_byte = Some(now);
    }
    tally.seen.open_streams = usage.streams.load(Relaxed);
    let every = match tally.seen {
        seen if seen != tally.reported => report_interval(route.idle) - TICK,
        Activity { open_streams: 0, .. } => return None,
        _ => STREAMS_REPORTED_EVERY,
    };
    (now >= tally.reported_at + every).then(|| (route.sandbox.uid.clone(), tally.seen))
}
