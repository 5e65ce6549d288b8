//! Control: authorises callers, records which execution of each sandbox is current, signs capabilities and rotates
//! keys. It is never on the path of a warm request.
//!
//! Start at `lifecycle`, which registers, drains and retires executions. `routes` is the API over it, and `store`
//! the database under it.

mod auth;
mod ca;
mod derived;
mod executions;
mod failure;
mod feed;
mod grants;
mod keyring;
mod lifecycle;
mod orchestrator;
mod pods;
mod receivers;
mod rotation;
mod routes;
mod server;
mod setup;
mod store;
mod sweeper;
mod vault;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use arc_swap::ArcSwap;
use hatchway_node::listen::{self, Listening};
use hatchway_node::settings::duration;
use hatchway_node::{files, telemetry};
use hatchway_policy::Time;
use tokio::sync::{Notify, Semaphore};

pub use setup::{CA_FILE, OPERATOR_KEY_FILE, Storage, restore, signing_key};

#[derive(Debug, Clone, clap::Args)]
pub struct Settings {
    /// Where the API is served, to clients and to proxies and workers
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:7400")]
    pub listen: SocketAddr,
    #[command(flatten)]
    pub storage: Storage,
    /// The file with the secret before this one. The store is encrypted again under the new secret
    #[arg(long, value_name = "FILE")]
    pub old_secret_file: Option<PathBuf>,
    /// A file with the first operator's API key, read when the store is made [default: one is made up]
    #[arg(long, value_name = "FILE")]
    pub operator_key_file: Option<PathBuf>,
    #[command(flatten)]
    pods: pods::Settings,
    /// A host name or address that clients reach control at, for its certificate. localhost is always one
    #[arg(long = "host-name", value_name = "NAME", value_delimiter = ',')]
    pub host_names: Vec<String>,
    /// How long a signing key signs before it is rotated
    #[arg(long, value_name = "TIME", default_value = "24h", value_parser = duration)]
    pub rotate_every: Duration,
    /// How long a rotation waits for a connected receiver that does not acknowledge
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = duration)]
    pub rotation_patience: Duration,
    /// The life of internal certificates. Each is renewed at half of it
    #[arg(long, value_name = "TIME", default_value = "30d", value_parser = duration)]
    pub certificate_life: Duration,
    /// How long requests and parked streams are held after a drain that names no hold
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = duration)]
    pub hold: Duration,
    /// In a drain, how long a request may go on waiting for its response before it is parked
    #[arg(long, value_name = "TIME", default_value = "2s", value_parser = duration)]
    pub drain_grace: Duration,
    /// How long a drain may take in all. What is not parked by then is reset
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = duration)]
    pub drain_deadline: Duration,
    /// The largest body that the API takes
    #[arg(long, value_name = "BYTES", default_value_t = 1 << 20)]
    pub max_body: usize,
    /// The most connections. Fewer if the limit on descriptors demands it
    #[arg(long, value_name = "N", default_value_t = 1_000_000)]
    pub max_connections: usize,
    /// How long a call's body may take to arrive
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = duration)]
    pub body_timeout: Duration,
    /// Where /metrics, /healthz and /readyz are served
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:0")]
    pub metrics: SocketAddr,
}

struct Control {
    settings: Settings,
    store: store::Store,
    authority: ca::Authority,
    pods: pods::Pods,
    keys: ArcSwap<keyring::Published>,
    /// Nobody could report to it before then.
    started: Time,
    /// Has the sweeper look now, and not at its next tick.
    sweep: Notify,
    /// Anyone can make up an API key or a token. Each kind may take only a third of the database's connections, so
    /// that renewals and repairs never wait for either.
    key_lookups: Semaphore,
    token_lookups: Semaphore,
}

/// Serves until it is told to stop.
pub async fn run(settings: Settings) -> Result<()> {
    ensure!(settings.drain_grace < settings.drain_deadline, "--drain-deadline must be above --drain-grace");
    let stop = listen::told_to_stop()?;
    let _claim = files::claim_dir(&settings.storage.dir)?;
    let mut listening = Listening::default();
    let listener = listening.bind(settings.listen, "listen")?;
    let readiness = telemetry::serve(listening.bind(settings.metrics, "metrics")?)?;

    let (store, authority, keys) = setup::open(&settings).await?;
    let (keys, pods) = (ArcSwap::from_pointee(keys), pods::Pods::new(settings.pods.clone()).await?);
    let [key_lookups, token_lookups] = [(); 2].map(|()| Semaphore::new(store.connections() / 3));
    let control = Arc::new(Control {
        settings,
        store,
        authority,
        pods,
        keys,
        started: hatchway_api::now(),
        sweep: Notify::new(),
        key_lookups,
        token_lookups,
    });
    let serving = server::serve(control.clone(), listener)?;
    orchestrator::register_metrics();
    readiness.set(true);
    listening.announce();
    tokio::select! {
        () = serving => {}
        () = sweeper::run(control.clone()) => {}
        () = control.store.hear_replicas() => {}
        () = control.follow_keys() => {}
        () = stop => {}
    }
    Ok(())
}
