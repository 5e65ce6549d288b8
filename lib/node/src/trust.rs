//! The key bundle and the operator's rules that a receiver goes by. Swapped whole, and read with no lock.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use arc_swap::{ArcSwap, Guard};
use hatchway_api::internal::Rules;
use hatchway_policy::Bundle;
use hatchway_policy::bundle::JwkSet;
use serde::{Deserialize, Serialize};
use tokio::sync::{Mutex, watch};

use crate::{files, metrics};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Trust {
    pub bundle: Bundle,
    pub rules: Rules,
}

pub(crate) struct LiveTrust {
    current: ArcSwap<Trust>,
    changed: watch::Sender<()>,
    path: PathBuf,
    /// What is on disk. Held while the trust changes.
    saved: Mutex<Option<Arc<Trust>>>,
}

impl LiveTrust {
    pub fn new(trust: Trust, path: PathBuf) -> Self {
        metrics::refused_updates("bundle");
        metrics::BUNDLE_SERIAL.set(trust.bundle.serial() as i64);
        Self { current: ArcSwap::from_pointee(trust), changed: watch::Sender::new(()), path, saved: Mutex::default() }
    }

    pub fn get(&self) -> Guard<Arc<Trust>> {
        self.current.load()
    }

    pub fn changes(&self) -> watch::Receiver<()> {
        self.changed.subscribe()
    }

    pub async fn offer_bundle(&self, offered: JwkSet) {
        self.change(|trust| {
            match Bundle::try_from(offered).and_then(|new| new.succeeds(&trust.bundle).map(|()| new)) {
                Ok(bundle) => trust.bundle = bundle,
                Err(error) => refuse_bundle(&error),
            }
        })
        .await;
    }

    pub async fn offer_rules(&self, rules: Rules) {
        self.change(|trust| {
            if rules.position > trust.rules.position {
                trust.rules = rules;
            }
        })
        .await;
    }

    /// In force at once: a revocation must not wait for the disk, or fail with it.
    async fn change(&self, change: impl FnOnce(&mut Trust)) {
        let _turn = self.saved.lock().await;
        let mut trust = Trust::clone(&self.get());
        change(&mut trust);
        if trust != **self.get() {
            tracing::info!(bundle = trust.bundle.serial(), rules = trust.rules.position, "keys or rules changed");
            metrics::BUNDLE_SERIAL.set(trust.bundle.serial() as i64);
            self.current.store(Arc::new(trust));
            self.changed.send_replace(());
        }
    }

    /// Returns the serial of the bundle that is now on disk, which is the one that may be acknowledged.
    pub async fn save(&self) -> Result<u64> {
        let mut saved = self.saved.lock().await;
        let trust = self.current.load_full();
        if !saved.as_ref().is_some_and(|saved| Arc::ptr_eq(saved, &trust)) {
            files::save_async(&self.path, &trust).await?;
        }
        Ok(saved.insert(trust).bundle.serial())
    }
}

pub(crate) fn refuse_bundle(error: &dyn std::fmt::Display) {
    metrics::refused_updates("bundle").inc();
    crate::limited!(warn, %error, "refused a key bundle; the last good one still serves");
}
