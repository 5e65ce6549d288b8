//! The one fixture that starts real processes for the end-to-end tests and the benchmarks, the app that they run in
//! sandboxes, and the clients that reach it.
//!
//! Start at [`Up`]. [`witness`] is the app: it, and not Hatchway, says what arrived where.

pub mod frames;
pub mod hostile;
pub mod load;
pub mod manual;
pub mod pattern;
pub mod postgres;
pub mod process;
pub mod ssh;
mod up;
pub mod vm;
pub mod vsock;
pub mod web;
pub mod witness;

use std::time::Duration;

use tokio::time::{Instant, sleep};
pub use up::{App, Programs, Up};

/// Long enough for a busy machine. Only a test that fails waits this long.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Waits until `look` finds something.
pub async fn found<T>(what: &str, mut look: impl AsyncFnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(found) = look().await {
            return found;
        }
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        sleep(Duration::from_millis(10)).await;
    }
}

pub async fn until(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    found(what, async || holds().await.then_some(())).await;
}

pub async fn soon<T>(what: &str, future: impl Future<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, future).await.unwrap_or_else(|_| panic!("gave up waiting for {what}"))
}

pub fn free_port() -> u16 {
    std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port()
}
