//! How a proxy stops: it fails its readiness check, then stops accepting, and then finishes what it has.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use hatchway_node::telemetry::Readiness;
use tokio::time::{Instant, sleep, timeout};

use crate::metrics::CONNECTIONS;
use crate::{Core, Proxy};

const TICK: Duration = Duration::from_millis(100);
/// How long connections must have been idle for. A client that is using one is told to close it, and does not race.
const QUIET: Duration = Duration::from_secs(2);

impl Proxy {
    pub async fn withdraw(&self, readiness: &Readiness) {
        tracing::info!(delay = ?self.settings.shutdown_delay, "no longer ready; accepting a while longer");
        readiness.set(false);
        sleep(self.settings.shutdown_delay).await;
    }

    /// Keys and revocations are followed meanwhile, as ever.
    pub async fn finish(&self, cores: &[Arc<Core>]) {
        self.leaving.store(true, Relaxed);
        self.closed.cancel();
        tracing::info!(connections = CONNECTIONS.get(), deadline = ?self.settings.shutdown_deadline, "finishing");
        let is_busy = || {
            cores.iter().any(|core| core.serving.load(Relaxed) > 0)
                || self.sandboxes.all().iter().any(|it| it.usage.has_streams())
        };
        let finishing = async {
            let mut busy_at = Instant::now();
            loop {
                sleep(TICK).await;
                busy_at = if is_busy() { Instant::now() } else { busy_at };
                if CONNECTIONS.get() == 0 || busy_at.elapsed() >= QUIET {
                    return;
                }
            }
        };
        if timeout(self.settings.shutdown_deadline, finishing).await.is_err() {
            tracing::warn!(connections = CONNECTIONS.get(), "the deadline has passed; cutting what is left");
        }
    }
}
