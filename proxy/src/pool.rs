//! One core's idle tunnels, by the whole identity and purpose that each was admitted for.

use std::hash::BuildHasher;

use foldhash::HashMap;
use hatchway_policy::grant::Pass;
use hatchway_policy::{Signed, Time};
use parking_lot::Mutex;

use crate::exchange::Tunnel;

/// For one port of one execution. Idle tunnels count against the sandbox's limit, so they must leave room.
const MOST_IDLE: usize = 512;

/// By a hash, so that a request shares no count of references with other cores. The hash only locates.
#[derive(Default)]
pub struct Pool(Mutex<Shelves>);

type Shelves = HashMap<u64, Vec<Tunnel>>;

impl Pool {
    /// The one used last, since the app is least likely to be closing that.
    pub fn take(&self, pass: Pass<'_>, now: Time) -> Option<Tunnel> {
        let (pool, wanted) = (&mut *self.0.lock(), pass.capability().claims());
        let idle = pool.get_mut(&shelf(pool, pass.capability()))?;
        std::iter::from_fn(|| idle.pop()).find(|tunnel| {
            let own = tunnel.capability().claims();
            let is_same =
                std::ptr::eq(own, wanted) || (own.purpose == wanted.purpose && own.execution == wanted.execution);
            is_same && tunnel.takes_request(now)
        })
    }

    pub fn put(&self, tunnel: Tunnel) {
        let pool = &mut *self.0.lock();
        let idle = pool.entry(shelf(pool, tunnel.capability())).or_default();
        if idle.len() < MOST_IDLE {
            idle.push(tunnel);
        }
    }

    /// Drops the closed tunnels that were admitted for the same as `capability`.
    pub fn prune(&self, capability: &Signed) {
        let pool = &mut *self.0.lock();
        let shelf = shelf(pool, capability);
        if let Some(idle) = pool.get_mut(&shelf) {
            idle.retain(|tunnel| !tunnel.is_closed());
            if idle.is_empty() {
                pool.remove(&shelf);
            }
        }
    }
}

fn shelf(pool: &Shelves, capability: &Signed) -> u64 {
    let (execution, purpose) = (&capability.claims().execution, capability.claims().purpose);
    pool.hasher().hash_one((&execution.sandbox.uid, execution.age(), purpose))
}
