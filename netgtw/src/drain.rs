//! Has a gateway's tunnels parked. The proxies and the guest do the parking: the gateway announces it, and waits.

use std::sync::Arc;

use futures_util::future::join_all;
use hatchway_api::execution::Drained;
use hatchway_policy::record::DrainTimes;
use hatchway_tunnel::open::{Drain, News};
use tokio::time::timeout;

use crate::gateway::Gateway;
use crate::lease::Phase;

impl Gateway {
    /// With `restart`, the execution stays and netgtw is what goes. A second call shares the first one's result.
    pub async fn drain(self: Arc<Self>, restart: bool) -> Drained {
        *self.drained.get_or_init(|| self.park_all(restart)).await
    }

    async fn park_all(&self, restart: bool) -> Drained {
        let DrainTimes { grace, deadline, hold } = self.drain_times();
        // Before anyone is told: the ends may take more than a window only once no more is let into flight.
        self.epoch.advance(Phase::Draining);
        let notice = self.notice(News::Drain(Drain { grace, hold, restart }));
        let sessions = self.epoch.sessions();
        let proxies = join_all(sessions.iter().map(|session| session.announce_drain(notice.clone())));
        let guest = async {
            match self.current_link().await {
                Some(link) => link.drain().await.is_ok(),
                None => true,
            }
        };
        let parking = async { tokio::join!(proxies, guest, self.epoch.vacated()).1 };
        let confirmed = tokio::select! {
            biased;
            parked = timeout(deadline, parking) => parked.unwrap_or(false),
            () = self.epoch.reached(Phase::Cancelled) => false,
        };
        let reset = self.epoch.leases() as u64;
        self.close().await;
        tracing::info!(sandbox = %notice.sandbox, generation = notice.generation, confirmed, reset, "drained");
        Drained { confirmed, reset }
    }
}
