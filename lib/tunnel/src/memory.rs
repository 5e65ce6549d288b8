//! Counts the memory that is held for a sandbox and for its tenant.
//!
//! A charge travels with the bytes that it is for, so they count wherever they wait: in a tunnel's inbox, or in the
//! queue of a library that has yet to write them.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;

/// What an open tunnel is charged, for its state and for frames too small to count.
pub const TUNNEL: usize = 16 * 1024;

/// A sandbox's.
#[derive(Debug)]
pub struct Account {
    own: Allowance,
    tenant: Arc<Allowance>,
}

#[derive(Debug)]
pub struct Allowance {
    held: AtomicUsize,
    limit: usize,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum Overdrawn {
    #[error("the sandbox is at its limit of memory")]
    Sandbox,
    #[error("the tenant is at its limit of memory")]
    Tenant,
}

impl Overdrawn {
    /// The setting's name.
    pub fn limit(self) -> &'static str {
        match self {
            Self::Sandbox => "sandbox_memory",
            Self::Tenant => "tenant_memory",
        }
    }
}

impl Allowance {
    pub fn new(limit: usize) -> Self {
        Self { held: 0.into(), limit }
    }

    fn take(&self, bytes: usize) -> bool {
        self.held.try_update(Relaxed, Relaxed, |held| Some(held + bytes).filter(|sum| *sum <= self.limit)).is_ok()
    }

    fn give_back(&self, bytes: usize) {
        self.held.fetch_sub(bytes, Relaxed);
    }
}

impl Account {
    pub fn new(limit: usize, tenant: Arc<Allowance>) -> Arc<Self> {
        Arc::new(Self { own: Allowance::new(limit), tenant })
    }

    pub fn charge(self: &Arc<Self>, bytes: usize) -> Result<Charge, Overdrawn> {
        let mut charge = Charge { account: self.clone(), bytes: 0 };
        charge.set(bytes).map(|()| charge)
    }
}

/// Given back when it is dropped.
#[derive(Debug)]
pub struct Charge {
    account: Arc<Account>,
    bytes: usize,
}

impl Charge {
    pub fn account(&self) -> &Arc<Account> {
        &self.account
    }

    /// After an error it stands as it was.
    pub fn set(&mut self, bytes: usize) -> Result<(), Overdrawn> {
        let Account { own, tenant } = &*self.account;
        let change = bytes.abs_diff(self.bytes);
        if bytes < self.bytes {
            own.give_back(change);
            tenant.give_back(change);
        } else if change > 0 && !own.take(change) {
            return Err(Overdrawn::Sandbox);
        } else if change > 0 && !tenant.take(change) {
            own.give_back(change);
            return Err(Overdrawn::Tenant);
        }
        self.bytes = bytes;
        Ok(())
    }

    /// Stands until the last of `bytes` is dropped.
    pub fn on(self, bytes: Bytes) -> Bytes {
        Bytes::from_owner(Charged { bytes, _charge: self })
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        _ = self.set(0);
    }
}

struct Charged {
    bytes: Bytes,
    _charge: Charge,
}

impl AsRef<[u8]> for Charged {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sandboxes_share_their_tenants_allowance_and_a_charge_lasts_as_long_as_its_bytes() {
        let tenant = Arc::new(Allowance::new(150));
        let [one, other] = [(); 2].map(|()| Account::new(100, tenant.clone()));
        let tail = one.charge(100).unwrap().on(vec![0; 100].into()).slice(99..);
        assert_eq!(one.charge(1).unwrap_err(), Overdrawn::Sandbox);
        assert_eq!(other.charge(51).unwrap_err(), Overdrawn::Tenant);
        drop(tail);
        assert!(other.charge(100).is_ok());
    }
}
