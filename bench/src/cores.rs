//! The two cores that a benchmark uses. A process or a thread stays on the one that its parent was pinned to.

use anyhow::{Result, bail};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

pub struct Cores {
    proxies: usize,
    load: usize,
}

impl Cores {
    pub fn find() -> Result<Self> {
        let allowed = sched_getaffinity(Pid::parent())?;
        let cores: Vec<_> = (0..CpuSet::count()).filter(|core| allowed.is_set(*core) == Ok(true)).collect();
        let [proxies, .., load] = cores[..] else { bail!("this needs two cores") };
        Ok(Self { proxies, load })
    }

    pub fn pin_to_proxies(&self) -> Result<()> {
        pin(&[self.proxies])
    }

    pub fn pin_to_load(&self) -> Result<()> {
        pin(&[self.load])
    }

    pub fn pin_to_both(&self) -> Result<()> {
        pin(&[self.proxies, self.load])
    }
}

fn pin(cores: &[usize]) -> Result<()> {
    let mut only = CpuSet::new();
    cores.iter().try_for_each(|core| only.set(*core))?;
    Ok(sched_setaffinity(Pid::this(), &only)?)
}
