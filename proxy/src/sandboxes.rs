//! The newest route that the proxy has heard of, for each sandbox that it has a grant for.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock, Weak};

use arc_swap::{ArcSwapOption, Guard};
use hatchway_policy::SandboxId;
use hatchway_policy::route::Route;
use hatchway_tunnel::memory::Account;
use hatchway_tunnel::signal::{Listener, Signal};
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::activity::Usage;
use crate::hold::Holding;

#[derive(Default)]
pub struct Sandboxes(Mutex<HashMap<SandboxId, Weak<Sandbox>>>);

impl Sandboxes {
    /// Called before control is asked about it, so that a change which overtakes the answer has somewhere to land.
    pub fn watch(&self, id: &SandboxId) -> Arc<Sandbox> {
        let mut all = self.0.lock();
        all.get(id).and_then(Weak::upgrade).unwrap_or_else(|| {
            let (route, signal, grants_signal, changed, holding, usage, account) = Default::default();
            let sandbox =
                Arc::new(Sandbox { id: id.clone(), route, signal, grants_signal, changed, holding, usage, account });
            all.insert(id.clone(), Arc::downgrade(&sandbox));
            sandbox
        })
    }

    pub fn hear(&self, route: Route) {
        let sandbox = self.0.lock().get(&route.sandbox.id).and_then(Weak::upgrade);
        if let Some(sandbox) = sandbox {
            sandbox.offer(route);
        }
    }

    /// Also forgets those that nothing refers to any more.
    pub fn all(&self) -> Vec<Arc<Sandbox>> {
        let mut living = Vec::new();
        self.0.lock().retain(|_, sandbox| sandbox.upgrade().map(|sandbox| living.push(sandbox)).is_some());
        living
    }
}

/// All ports and all tokens of one sandbox share this, so all follow a move together.
pub struct Sandbox {
    pub id: SandboxId,
    route: ArcSwapOption<Route>,
    signal: Arc<Signal>,
    /// For the tunnels that requests take turns on, and so are no one grant's.
    pub grants_signal: Arc<Signal>,
    changed: watch::Sender<()>,
    pub holding: Holding,
    pub usage: Usage,
    /// Set with its first grant. An id never passes to another tenant.
    pub account: OnceLock<Arc<Account>>,
}

impl Sandbox {
    /// Absent until control has answered for a good credential.
    pub fn route(&self) -> Guard<Option<Arc<Route>>> {
        self.route.load()
    }

    pub fn account(&self) -> &Arc<Account> {
        self.account.get().expect("a grant is stored after its account")
    }

    /// Takes it only if it is newer.
    pub fn offer(&self, route: Route) {
        let route = Arc::new(route);
        let is_newer = |cached: &Option<Arc<Route>>| cached.as_ref().is_none_or(|cached| route.supersedes(cached));
        let before = self.route.rcu(|cached| if is_newer(cached) { Some(route.clone()) } else { cached.clone() });
        if is_newer(&before) {
            self.recheck();
        }
    }

    /// Has every stream and held request of this sandbox look again at its grant and its route.
    pub fn recheck(&self) {
        self.signal.raise();
        self.changed.send_replace(());
    }

    /// The same after a change to one grant, for all but the streams that listen to their own.
    pub fn recheck_requests(&self) {
        self.grants_signal.raise();
        self.changed.send_replace(());
    }

    pub fn listen(&self) -> Listener {
        self.signal.listen()
    }

    pub fn changes(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }
}
