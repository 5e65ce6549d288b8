//! Has a gateway's tunnels parked. The proxies and the guest do the parking: the gateway announces it, and waits.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use hatchway_api::execution::Drained;
use hatchway_policy::record::Record;
use hatchway_tunnel::open::{Drain, News};
use tokio::time::timeout;

use crate::gateway::Gateway;
use crate::lease::Phase;
use crate::manager::Manager;

pub struct Terms {
    announced: Drain,
    deadline: Duration,
}

impl Manager {
    pub fn drain_terms(&self, record: &Record, restart: bool) -> Terms {
        let announced = Drain { grace: self.settings.drain_grace, hold: record.hold, restart };
        Terms { announced, deadline: self.settings.drain_deadline }
    }
}

impl Gateway {
    /// A second call shares the first one's result.
    pub async fn drain(self: Arc<Self>, terms: Terms) -> Drained {
        *self.drained.get_or_init(|| self.park_all(terms)).await
    }

    async fn park_all(&self, terms: Terms) -> Drained {
        // Before anyone is told: the ends may take more than a window only once no more is let into flight.
        self.epoch.advance(Phase::Draining);
        let notice = self.notice(News::Drain(terms.announced));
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
            parked = timeout(terms.deadline, parking) => parked.unwrap_or(false),
            () = self.epoch.reached(Phase::Cancelled) => false,
        };
        let reset = self.epoch.leases() as u64;
        self.close().await;
        tracing::info!(sandbox = %notice.sandbox, generation = notice.generation, confirmed, reset, "drained");
        Drained { confirmed, reset }
    }
}
