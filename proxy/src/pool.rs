//! One core's idle tunnels, by the whole identity and purpose that each was admitted for.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use foldhash::HashMap;
use hatchway_policy::grant::Pass;
use hatchway_policy::{Signed, Time};
use parking_lot::Mutex;

use crate::exchange::Tunnel;

/// For one port of one execution. Idle tunnels count against the sandbox's limit, so they must leave room.
const MOST_IDLE: usize = 512;

#[derive(Default)]
pub struct Pool(Mutex<HashMap<Key, Vec<Tunnel>>>);

impl Pool {
    /// The one used last, since the app is least likely to be closing that.
    pub fn take(&self, pass: Pass<'_>, now: Time) -> Option<Tunnel> {
        let mut pool = self.0.lock();
        let idle = pool.get_mut(&Key::of(pass.capability()))?;
        std::iter::from_fn(|| idle.pop()).find(|tunnel| tunnel.takes_request(now))
    }

    pub fn put(&self, tunnel: Tunnel) {
        let mut pool = self.0.lock();
        match pool.get_mut(&Key::of(tunnel.capability())) {
            Some(idle) if idle.len() >= MOST_IDLE => {}
            Some(idle) => idle.push(tunnel),
            None => drop(pool.insert(Key::of(tunnel.capability()), vec![tunnel])),
        }
    }

    /// Drops the closed tunnels that were admitted for the same as `capability`.
    pub fn prune(&self, capability: &Arc<Signed>) {
        let mut pool = self.0.lock();
        if let Some(idle) = pool.get_mut(&Key::of(capability)) {
            idle.retain(|tunnel| !tunnel.is_closed());
            if idle.is_empty() {
                pool.remove(&Key::of(capability));
            }
        }
    }
}

/// Two capabilities are the same key if they differ only in their times and their signatures.
struct Key(Arc<Signed>);

impl Key {
    fn of(capability: &Arc<Signed>) -> Self {
        Self(capability.clone())
    }
}

impl PartialEq for Key {
    fn eq(&self, other: &Self) -> bool {
        let (own, other) = (self.0.claims(), other.0.claims());
        std::ptr::eq(own, other) || (own.purpose == other.purpose && own.execution == other.execution)
    }
}

impl Eq for Key {}

impl Hash for Key {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        let claims = self.0.claims();
        (&claims.execution.sandbox.uid, claims.execution.generation, claims.purpose).hash(hasher);
    }
}
