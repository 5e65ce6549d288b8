//! Starts the proxy: one Pingora service for each core, and a background runtime that talks to control.

use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;
use hatchway_api::internal::Change;
use hatchway_api::peer::ReceiverRole;
use hatchway_node::listen::{self, Listening};
use hatchway_node::{Node, telemetry};
use pingora_core::server::configuration::ServerConf;
use pingora_core::server::{ListenFds, RunArgs, Server, ShutdownSignal, ShutdownSignalWatch, ShutdownWatch};
use pingora_core::services::Service;
use socket2::{SockRef, TcpKeepalive};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

use crate::lifecycle::Lifecycle;
use crate::workers::Workers;
use crate::{Core, Proxy, Settings, accept, activity, certificate, metrics};

/// A silent stream is never closed for its silence. This is how a dead client is found.
const KEEP_ALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(60)).with_interval(Duration::from_secs(10)).with_retries(6);

/// Serves until it is told to stop.
pub fn run(settings: Settings) -> Result<()> {
    let background = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
    let entered = background.enter();
    let mut listening = Listening::default();
    let tls = certificate::acceptor(&settings)?;
    let mut listeners = vec![(listening.bind(settings.https, "https")?, Some(tls))];
    if let Some(address) = settings.http {
        listeners.push((listening.bind(address, "http")?, None));
    }
    for (listener, _) in &listeners {
        SockRef::from(listener).set_tcp_keepalive(&KEEP_ALIVE)?;
    }
    let readiness = telemetry::serve(listening.bind(settings.receiver.metrics, "metrics")?)?;
    let address = match settings.public_port.unwrap_or(listening.0["https"].port()) {
        443 => settings.domain.clone(),
        port => format!("{}:{port}", settings.domain),
    };
    let node = background.block_on(Node::start(&settings.receiver, ReceiverRole::Proxy, Some(address)))?;
    let lifecycle = Lifecycle::new(node.as_stranger(&settings.receiver)?);
    let threads = settings.threads.map_or_else(std::thread::available_parallelism, Ok)?;
    let (grants, sandboxes, restarting) = Default::default();
    let proxy = Arc::new(Proxy {
        settings,
        node,
        background: background.handle().clone(),
        grants,
        sandboxes,
        lifecycle,
        restarting,
    });
    metrics::register();
    tokio::spawn(follow_control(proxy.clone()));
    tokio::spawn(activity::report(proxy.clone()));
    let (stop, told) = (CancellationToken::new(), listen::told_to_stop()?);
    let stops = stop.clone().drop_guard();
    tokio::spawn(async move {
        told.await;
        drop(stops);
    });
    drop(entered);

    let mut server = Server::new_with_opt_and_conf(None, ServerConf { work_stealing: false, ..ServerConf::default() });
    for _ in 0..threads.get() {
        let core =
            Arc::new(Core { proxy: proxy.clone(), pool: Default::default(), workers: Workers::new(&proxy.node) });
        let listeners = listeners.iter().map(|(listener, tls)| Ok((listener.try_clone()?, tls.clone())));
        server.add_service(CoreService { core, listeners: listeners.collect::<Result<_>>()? });
    }
    readiness.set(true);
    listening.announce();
    server.run(RunArgs { shutdown_signal: Box::new(Stop(stop)) });
    background.shutdown_background();
    Ok(())
}

async fn follow_control(proxy: Arc<Proxy>) {
    let apply = |change| match change {
        Change::Route(route) => proxy.sandboxes.hear(route),
        Change::TokenRevoked(token) => proxy.grants.revoke(&token),
        Change::TokenExtended(token) => proxy.grants.renew(&token),
        Change::Bundle(_) | Change::Rules(_) | Change::Record(_) => {}
    };
    let mut trust = proxy.node.trust_changes();
    let rechecks = async {
        while trust.changed().await.is_ok() {
            proxy.sandboxes.all().iter().for_each(|sandbox| sandbox.recheck());
        }
    };
    tokio::join!(proxy.node.follow(apply), rechecks);
}

/// Pingora's own listeners hand each connection and each stream to a random thread. Here a connection, its requests
/// and their tunnels all stay on the core that accepted it.
struct CoreService {
    core: Arc<Core>,
    listeners: Vec<(TcpListener, Option<TlsAcceptor>)>,
}

#[async_trait]
impl Service for CoreService {
    async fn start_service(&mut self, _: Option<ListenFds>, _: ShutdownWatch, _: usize) {
        for (listener, tls) in self.listeners.drain(..) {
            let listener = tokio::net::TcpListener::from_std(listener).expect("a listener that does not block");
            tokio::spawn(accept::serve(self.core.clone(), listener, tls));
        }
    }

    fn name(&self) -> &str {
        "core"
    }

    fn threads(&self) -> Option<usize> {
        Some(1)
    }
}

struct Stop(CancellationToken);

#[async_trait]
impl ShutdownSignalWatch for Stop {
    async fn recv(&self) -> ShutdownSignal {
        self.0.cancelled().await;
        ShutdownSignal::FastShutdown
    }
}
