//! Slows a client that makes work for nothing, and nobody who only shares its address.
//!
//! A request that is refused or abandoned is a *strike*, and one that is answered takes a strike back. While an address
//! earns them too fast, those of its connections that have many are read slowly, and cannot trouble control. A connection
//! that ends with strikes, or by breaking the protocol, is a *breach*, and one that ends well takes a breach back.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use hatchway_api::Code;
use hatchway_node::{crowd, metrics};
use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::{Instant, sleep, timeout};

use crate::refusal::Refusal;
use crate::renewal::FIRST_CALL_LIMIT;

const ADDRESSES_KEPT: usize = 65_536;
/// 500 a second, after the first 2,000.
const STRIKES: Rate = Rate { every: Duration::from_millis(2), burst: 2000 };
/// 20 a second, after the first 200.
const BREACHES: Rate = Rate { every: Duration::from_millis(50), burst: 200 };
/// The new connections of an address that is past that.
const ARRIVALS: Rate = Rate { every: Duration::from_millis(10), burst: 1 };
const LONGEST_WAIT: Duration = Duration::from_secs(1);
/// Between the reads of a connection that has shown nothing yet, good or bad, while its address is past its strikes.
const PROBATION: Duration = Duration::from_millis(5);
/// One is enough for a connection that has shown no good credential.
const SUSPECT_AT: u32 = 8;
const MOST_STRIKES: u32 = 64;
/// New credentials that are checked at once. Others wait their turn.
const CHECKS_A_CONNECTION: usize = 32;
const CHECKS_AN_ADDRESS: usize = 64;

const TOO_MANY_UNKNOWN: Refusal =
    Refusal::new(Code::OverLimit, "unknown_credentials", "this client has shown too many unknown credentials");

pub struct Addresses(quick_cache::sync::Cache<IpAddr, Arc<Address>>);

struct Address {
    strikes: Debt,
    breaches: Debt,
    arrivals: Debt,
    checks: Semaphore,
}

impl Default for Addresses {
    fn default() -> Self {
        Self(quick_cache::sync::Cache::new(ADDRESSES_KEPT))
    }
}

impl Addresses {
    /// `None` is a load balancer, whose connections carry many clients' requests and so are never slowed.
    pub fn conduct(&self, address: Option<IpAddr>) -> Conduct {
        let new = || {
            let [strikes, breaches, arrivals] = [STRIKES, BREACHES, ARRIVALS].map(Debt::new);
            Ok::<_, ()>(Arc::new(Address { strikes, breaches, arrivals, checks: Semaphore::new(CHECKS_AN_ADDRESS) }))
        };
        let address = address.and_then(|address| self.0.get_or_insert_with(&crowd::network(address), new).ok());
        Conduct {
            address,
            strikes: 0.into(),
            is_vouched_for: false.into(),
            checks: Semaphore::new(CHECKS_A_CONNECTION),
        }
    }
}

/// One connection's.
pub struct Conduct {
    address: Option<Arc<Address>>,
    strikes: AtomicU32,
    is_vouched_for: AtomicBool,
    checks: Semaphore,
}

impl Conduct {
    /// Before its handshake.
    pub async fn arrive(&self) {
        if let Some(address) = self.address.as_ref().filter(|address| address.breaches.overdue().is_some()) {
            metrics::limit_reached("broken_connections");
            address.arrivals.add();
            Box::pin(sleep(address.arrivals.overdue().unwrap_or_default())).await;
        }
    }

    /// It has shown a good credential.
    pub fn vouch(&self) {
        self.is_vouched_for.store(true, Relaxed);
    }

    pub fn strike(&self) {
        self.strikes.store(MOST_STRIKES.min(self.strikes.load(Relaxed) + 1), Relaxed);
        self.address.iter().for_each(|address| address.strikes.add());
    }

    pub fn forgive(&self) {
        self.strikes.store(self.strikes.load(Relaxed).saturating_sub(1), Relaxed);
    }

    /// For a connection that makes no more requests.
    pub fn acquit(&self) {
        self.strikes.store(0, Relaxed);
    }

    /// How long it is to go unread, if it is being slowed.
    pub fn penalty(&self) -> Option<Duration> {
        let overdue = || self.address.as_ref()?.strikes.overdue();
        match (self.is_vouched_for.load(Relaxed), self.strikes.load(Relaxed)) {
            (true, ..SUSPECT_AT) => None,
            (false, 0) => overdue().map(|_| PROBATION),
            _ => overdue(),
        }
    }

    /// To be held while a new credential is checked.
    pub async fn turn_to_check(&self) -> Result<[Option<SemaphorePermit<'_>>; 2], Refusal> {
        let Some(address) = &self.address else { return Ok([None, None]) };
        let turn = async {
            let share = if self.penalty().is_some() { CHECKS_A_CONNECTION as u32 } else { 1 };
            let is_suspect = || self.penalty().is_some() && self.strikes.load(Relaxed) > 0;
            let own = self.checks.acquire_many(share).await.ok().filter(|_| !is_suspect())?;
            Some([Some(own), address.checks.acquire().await.ok()])
        };
        timeout(FIRST_CALL_LIMIT, turn).await.ok().flatten().ok_or(TOO_MANY_UNKNOWN)
    }
}

impl Drop for Conduct {
    fn drop(&mut self) {
        match (&self.address, *self.strikes.get_mut(), *self.is_vouched_for.get_mut()) {
            (Some(address), 1.., _) => address.breaches.add(),
            (Some(address), 0, true) => address.breaches.take_back(),
            _ => {}
        }
    }
}

#[derive(Clone, Copy)]
struct Rate {
    every: Duration,
    burst: u32,
}

/// Unlike a rate limiter's bucket, it counts what has already happened, and so can be overdrawn.
struct Debt {
    rate: Rate,
    paid_at: Mutex<Instant>,
}

impl Debt {
    fn new(rate: Rate) -> Self {
        Self { rate, paid_at: Instant::now().into() }
    }

    fn add(&self) {
        let (Rate { every, burst }, now, mut paid_at) = (self.rate, Instant::now(), self.paid_at.lock());
        *paid_at = (now.max(*paid_at) + every).min(now + every * burst + LONGEST_WAIT);
    }

    fn take_back(&self) {
        let mut paid_at = self.paid_at.lock();
        *paid_at = paid_at.checked_sub(self.rate.every).unwrap_or(*paid_at);
    }

    fn overdue(&self) -> Option<Duration> {
        self.paid_at.lock().checked_duration_since(Instant::now() + self.rate.every * self.rate.burst)
    }
}
