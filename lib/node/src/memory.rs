//! The limits on memory for each sandbox and each tenant.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use bytesize::ByteSize;
use hatchway_policy::Name;
use hatchway_tunnel::memory::{Account, Allowance};
use parking_lot::Mutex;

#[derive(Debug, Clone, Copy, clap::Args)]
pub struct MemorySettings {
    /// The most memory that one sandbox's tunnels and waiting bytes may take in this process
    #[arg(long, value_name = "SIZE", default_value = "512MiB", value_parser = size)]
    pub sandbox_memory: usize,
    /// The same for all the sandboxes of one tenant. Keep it under the memory that this process has
    #[arg(long, value_name = "SIZE", default_value = "4GiB", value_parser = size)]
    pub tenant_memory: usize,
}

fn size(text: &str) -> Result<usize, &'static str> {
    let bytes = text.trim().parse::<ByteSize>().ok().and_then(|size| size.as_u64().try_into().ok());
    bytes.filter(|bytes| *bytes >= 4 << 20).ok_or("it needs a number and a unit, as in 512MiB, and 4MiB is the least")
}

#[derive(Default)]
pub struct Tenants(Mutex<HashMap<Name, Weak<Allowance>>>);

impl Tenants {
    /// A new one, for a sandbox of `tenant`'s.
    pub fn account(&self, tenant: &Name, settings: MemorySettings) -> Arc<Account> {
        let mut all = self.0.lock();
        let allowance = all.get(tenant).and_then(Weak::upgrade).unwrap_or_else(|| {
            if all.len() == all.capacity() {
                all.retain(|_, allowance| allowance.strong_count() > 0);
            }
            let allowance = Arc::new(Allowance::new(settings.tenant_memory));
            all.insert(tenant.clone(), Arc::downgrade(&allowance));
            allowance
        });
        Account::new(settings.sandbox_memory, allowance)
    }
}
