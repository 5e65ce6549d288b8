//! netgtw: checks every tunnel twice, against local state only, and relays those that pass.
//!
//! Start at `tunnel`, the path of one open. `manager` keeps the persisted records, and each sandbox's `gateway` its
//! activation state, leases and link. [`bridge`] is the separate process that hands a gateway its socket.

mod accept;
pub mod bridge;
mod drain;
mod gateway;
mod lease;
mod link;
mod manager;
mod records;
mod session;
mod tunnel;

use std::net::SocketAddr;

use anyhow::{Result, ensure};
use hatchway_api::internal::Change;
use hatchway_api::peer::ReceiverRole;
use hatchway_node::listen::{self, Listening};
use hatchway_node::memory::MemorySettings;
use hatchway_node::{Node, ReceiverSettings, files, telemetry};
use hatchway_policy::SandboxId;
use hatchway_tunnel::MAX_TUNNELS;

use crate::manager::Manager;

#[derive(Debug, Clone, clap::Args)]
pub struct Settings {
    #[command(flatten)]
    pub receiver: ReceiverSettings,
    /// Where proxies connect
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:7401")]
    pub listen: SocketAddr,
    /// The host and port that proxies are given [default: the address of --listen]
    #[arg(long, value_name = "HOST:PORT")]
    pub advertise: Option<String>,
    /// Serve this sandbox and no other
    #[arg(long, value_name = "ID")]
    pub only: Option<SandboxId>,
    /// The most tunnels that one sandbox may have open
    #[arg(long, value_name = "N", default_value_t = MAX_TUNNELS as u32)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=2 * MAX_TUNNELS as i64 - 16))]
    pub max_tunnels: u32,
    #[command(flatten)]
    pub memory: MemorySettings,
}

/// Serves until it is told to stop, and then parks its tunnels for its successor.
pub async fn run(settings: Settings) -> Result<()> {
    ensure!(
        settings.advertise.is_some() || !settings.listen.ip().is_unspecified(),
        "proxies cannot connect to {}; say where they can with --advertise",
        settings.listen
    );
    let _claim = files::claim_dir(&settings.receiver.dir)?;
    let mut listening = Listening::default();
    let listener = listening.bind(settings.listen, "listen")?;
    let readiness = telemetry::serve(listening.bind(settings.receiver.metrics, "metrics")?)?;
    let address = settings.advertise.clone().unwrap_or(listener.local_addr()?.to_string());
    let node = Node::start(&settings.receiver, ReceiverRole::Netgtw, Some(address)).await?;
    let stop = listen::told_to_stop()?;
    let manager = Manager::open(settings, node.clone())?;
    tunnel::register_metrics();

    tokio::spawn(accept::serve(manager.clone(), listener)?);
    let apply = |change| {
        if let Change::Record(record) = change {
            manager.update(record);
        }
    };
    readiness.set(true);
    listening.announce();
    let stopping = async {
        stop.await;
        readiness.set(false);
        manager.stop().await;
    };
    tokio::select! {
        () = node.follow(apply) => {}
        () = manager.tend() => {}
        () = stopping => {}
    }
    Ok(())
}
