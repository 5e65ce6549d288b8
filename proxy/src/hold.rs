//! Counts what waits for a sandbox, and meanwhile asks control for its next route, so that nothing rests on the feed.

use std::sync::Arc;
use std::time::Duration;

use hatchway_api::internal::{RouteRequest, path};
use hatchway_policy::route::Route;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::sleep;

use crate::Proxy;
use crate::metrics::HELD;
use crate::sandboxes::Sandbox;

#[derive(Default)]
pub struct Holding {
    counts: Mutex<Counts>,
    first_waker: Notify,
}

#[derive(Default)]
struct Counts {
    requests: usize,
    parked: usize,
    wakers: usize,
    asking: bool,
}

/// One held request, or one parked stream.
pub struct Held {
    sandbox: Arc<Sandbox>,
    is_request: bool,
    wakes: bool,
}

impl Held {
    /// `None` if too many requests are held. Parked streams were already open, and do not count.
    pub fn new(proxy: &Arc<Proxy>, sandbox: &Arc<Sandbox>, is_request: bool) -> Option<Self> {
        let mut counts = sandbox.holding.counts.lock();
        if is_request && counts.requests >= proxy.settings.max_held {
            return None;
        }
        *if is_request { &mut counts.requests } else { &mut counts.parked } += 1;
        HELD.add(is_request.into());
        if !std::mem::replace(&mut counts.asking, true) {
            proxy.background.spawn(ask_while_held(proxy.clone(), sandbox.clone()));
        }
        Some(Self { sandbox: sandbox.clone(), is_request, wakes: false })
    }

    /// Control is asked to wake the sandbox for as long as this is held.
    pub fn wake(&mut self) {
        if !std::mem::replace(&mut self.wakes, true) {
            let mut counts = self.sandbox.holding.counts.lock();
            counts.wakers += 1;
            if counts.wakers == 1 {
                self.sandbox.holding.first_waker.notify_waiters();
            }
        }
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        let mut counts = self.sandbox.holding.counts.lock();
        *if self.is_request { &mut counts.requests } else { &mut counts.parked } -= 1;
        counts.wakers -= usize::from(self.wakes);
        HELD.sub(self.is_request.into());
    }
}

async fn ask_while_held(proxy: Arc<Proxy>, sandbox: Arc<Sandbox>) {
    loop {
        let first_waker = sandbox.holding.first_waker.notified();
        let wake = {
            let mut counts = sandbox.holding.counts.lock();
            counts.asking = counts.requests + counts.parked > 0;
            if !counts.asking {
                return;
            }
            counts.wakers > 0
        };
        let after = sandbox.route().as_ref().map(|route| route.position);
        let request = RouteRequest { sandbox: sandbox.id.clone(), after, wake };
        tokio::select! {
            answer = proxy.node.call::<Option<Route>>(path::ROUTE, &request) => match answer {
                Ok(Some(route)) => sandbox.offer(route),
                Ok(None) | Err(_) => sleep(Duration::from_millis(200)).await,
            },
            () = first_waker => {}
        }
    }
}
