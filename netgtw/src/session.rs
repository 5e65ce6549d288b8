//! One proxy's connection, and the notices that it is owed.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};

use hatchway_policy::SandboxId;
use hatchway_tunnel::MAX_TUNNELS;
use hatchway_tunnel::open::{Incoming, Notice};
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;

/// Well within one frame.
const BATCH: usize = 64;

pub struct Session {
    pub id: u64,
    /// Cancelled when the connection has ended, or to end it.
    pub ended: CancellationToken,
    notices: mpsc::Sender<Notice>,
    undelivered: tokio::sync::Mutex<mpsc::Receiver<Notice>>,
    draining: Mutex<HashMap<(SandboxId, u64), oneshot::Sender<()>>>,
}

impl Session {
    pub fn new() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let (notices, undelivered) = mpsc::channel(4 * MAX_TUNNELS);
        let (id, ended) = (NEXT.fetch_add(1, Ordering::Relaxed), CancellationToken::new());
        Self { id, ended, notices, undelivered: undelivered.into(), draining: Mutex::default() }
    }

    /// A proxy that takes no notices cannot be left to go on as if there were none.
    pub fn notify(&self, notice: Notice) {
        if self.notices.try_send(notice).is_err() {
            self.ended.cancel();
        }
    }

    /// Resolves when the proxy has parked or closed all its tunnels to the execution, or has gone.
    pub async fn announce_drain(&self, notice: Notice) {
        let (confirm, confirmed) = oneshot::channel();
        self.draining.lock().insert((notice.sandbox.clone(), notice.generation), confirm);
        self.notify(notice);
        self.ended.run_until_cancelled(confirmed).await;
    }

    pub fn confirm_drain(&self, sandbox: SandboxId, generation: u64) {
        self.draining.lock().remove(&(sandbox, generation));
    }

    pub async fn deliver(&self, call: Incoming) {
        let mut batch = Vec::new();
        let waiting = async { self.undelivered.lock().await.recv_many(&mut batch, BATCH).await };
        self.ended.run_until_cancelled(waiting).await;
        call.answer(&batch);
    }
}
