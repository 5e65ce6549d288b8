//! Every tunnel holds a lease on its gateway's epoch. Replacing or retiring the execution cancels them all.

use std::collections::HashMap;
use std::sync::Arc;
use std::task::Context;

use hatchway_node::metrics::TUNNELS_OPEN;
use hatchway_tunnel::signal::{Listener, Signal};
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::session::Session;

#[derive(Default)]
pub struct Epoch {
    phase: watch::Sender<Phase>,
    signal: Arc<Signal>,
    /// Has one receiver for each lease.
    leases: watch::Sender<()>,
    /// The proxies' connections that hold leases, and how many each holds.
    sessions: Mutex<HashMap<u64, (Arc<Session>, usize)>>,
}

/// Moves only forwards.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    #[default]
    Open,
    Draining,
    Cancelled,
}

impl Epoch {
    pub fn lease(self: &Arc<Self>, session: &Arc<Session>) -> Lease {
        self.sessions.lock().entry(session.id).or_insert_with(|| (session.clone(), 0)).1 += 1;
        TUNNELS_OPEN.inc();
        Lease {
            epoch: self.clone(),
            session: session.id,
            listener: self.signal.listen(),
            _counted: self.leases.subscribe(),
        }
    }

    pub fn leases(&self) -> usize {
        self.leases.receiver_count()
    }

    pub fn sessions(&self) -> Vec<Arc<Session>> {
        self.sessions.lock().values().map(|(session, _)| session.clone()).collect()
    }

    pub fn phase(&self) -> Phase {
        *self.phase.borrow()
    }

    pub fn advance(&self, to: Phase) {
        self.phase.send_modify(|phase| *phase = to.max(*phase));
        self.recheck();
    }

    /// Has every tunnel look at its gateway again before it relays anything more.
    pub fn recheck(&self) {
        self.signal.raise();
    }

    pub async fn reached(&self, wanted: Phase) {
        _ = self.phase.subscribe().wait_for(|phase| *phase >= wanted).await;
    }

    /// Resolves when no lease is left.
    pub async fn vacated(&self) {
        self.leases.closed().await;
    }
}

pub struct Lease {
    epoch: Arc<Epoch>,
    session: u64,
    listener: Listener,
    _counted: watch::Receiver<()>,
}

impl Lease {
    /// The epoch's phase, on the first call and after each [`Epoch::recheck`].
    pub fn news(&mut self, cx: &Context<'_>) -> Option<Phase> {
        self.listener.raised(cx).then(|| self.epoch.phase())
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        TUNNELS_OPEN.dec();
        let mut sessions = self.epoch.sessions.lock();
        if let Some((_, held)) = sessions.get_mut(&self.session) {
            *held -= 1;
            if *held == 0 {
                sessions.remove(&self.session);
            }
        }
    }
}
