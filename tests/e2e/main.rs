//! End to end, on real processes and sockets. Each test has a `hatchway up` of its own.

mod admission;
mod backup;
mod browsers;
mod bypass;
mod command_line;
mod control_api;
mod documents;
mod durability;
mod endpoints;
mod hostile_clients;
mod hostile_guests;
mod keys;
mod leases;
mod live;
mod memory;
mod moves;
mod neighbour;
mod operations;
mod protocols;
mod requests;
mod secrets;
mod stale;
mod switch;
mod terminals;
mod wake;

use hatchway_testkit::{Programs, Up};

pub fn programs() -> Programs {
    Programs::beside(env!("CARGO_BIN_EXE_hatchway"))
}

pub async fn up() -> Up {
    up_with(&[]).await
}

pub async fn up_with(settings: &[(&str, &str)]) -> Up {
    Up::start(programs(), &[], settings).await
}

/// For what must be brought by the feed. It allows for a busy machine, but not for a grant's renewal, which would
/// bring the same after a minute. The soak measures the second that is promised.
pub async fn at_once<T>(future: impl Future<Output = T>) -> T {
    tokio::time::timeout(std::time::Duration::from_secs(15), future).await.expect("it did not happen at once")
}
