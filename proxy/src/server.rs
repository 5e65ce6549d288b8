//! Starts the proxy: one Pingora service for each core, and a background runtime that talks to control.

use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;
use hatchway_api::internal::Change;
use hatchway_api::peer::ReceiverRole;
use hatchway_node::crowd::Crowd;
use hatchway_node::listen::{self, Listening};
use hatchway_node::telemetry::Readiness;
use hatchway_node::{Node, files, telemetry};
use pingora_core::server::configuration::ServerConf;
use pingora_core::server::{ListenFds, RunArgs, Server, ShutdownSignal, ShutdownSignalWatch, ShutdownWatch};
use pingora_core::services::Service;
use socket2::{SockRef, TcpKeepalive};
use tokio::signal::unix::{SignalKind, signal};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;

use crate::handover::{self, Descriptors, Predecessor};
use crate::lifecycle::Lifecycle;
use crate::workers::Workers;
use crate::{Core, Proxy, Settings, accept, activity, certificate, metrics};

const LOCK: &str = "lock";
const MOST_STRANGERS: usize = 32_768;
/// What the kernel holds unsent for a client that is not reading. Left to itself it would take several megabytes.
const MOST_UNSENT: u32 = 256 * 1024;
/// A silent stream is never closed for its silence. This is how a dead client is found.
const KEEP_ALIVE: TcpKeepalive =
    TcpKeepalive::new().with_time(Duration::from_secs(60)).with_interval(Duration::from_secs(10)).with_retries(6);

/// Serves until it is told to stop.
pub fn run(settings: Settings) -> Result<()> {
    let background = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build()?;
    let entered = background.enter();
    let (tls, dir) = (certificate::acceptor(&settings)?, settings.receiver.dir.clone());
    let (predecessor, inherited) =
        settings.take_over.then(|| Predecessor::take_from(&dir)).transpose()?.flatten().unzip();
    let (mut inherited, mut offered, mut listening) =
        (inherited.unwrap_or_default(), Descriptors::new(), Listening::default());
    offered.insert(LOCK.into(), inherited.remove(LOCK).map_or_else(|| files::claim_dir(&dir).map(Into::into), Ok)?);
    let mut bind = |address, name: &str| {
        let listener = listening.inherit(inherited.remove(name).map(Into::into), address, name)?;
        offered.insert(name.into(), listener.try_clone()?.into());
        anyhow::Ok(listener)
    };
    let mut listeners = vec![(bind(settings.https, "https")?, Some(tls))];
    if let Some(address) = settings.http {
        listeners.push((bind(address, "http")?, None));
    }
    for (listener, _) in &listeners {
        SockRef::from(listener).set_tcp_keepalive(&KEEP_ALIVE)?;
        SockRef::from(listener).set_tcp_notsent_lowat(MOST_UNSENT)?;
    }
    let readiness = Readiness::default();
    // The predecessor's listener is being asked, and this proxy's answers are as good as its own.
    readiness.set(predecessor.is_some());
    let readiness = telemetry::serve_as(bind(settings.receiver.metrics, "metrics")?, readiness)?;
    drop(inherited);
    let address = match settings.public_port.unwrap_or(listening.0["https"].port()) {
        443 => settings.domain.clone(),
        port => format!("{}:{port}", settings.domain),
    };
    let node = background.block_on(Node::start(&settings.receiver, ReceiverRole::Proxy, Some(address)))?;
    let lifecycle = Lifecycle::new(node.as_stranger(&settings.receiver)?);
    let threads = settings.threads.map_or_else(std::thread::available_parallelism, Ok)?;
    let crowd = Crowd::new(settings.max_connections, settings.max_connections_per_address, MOST_STRANGERS);
    let (addresses, tenants, grants, sandboxes, restarting, closed, leaving) = Default::default();
    let proxy = Arc::new(Proxy {
        settings,
        node,
        background: background.handle().clone(),
        crowd,
        addresses,
        tenants,
        grants,
        sandboxes,
        lifecycle,
        restarting,
        closed,
        leaving,
    });
    metrics::register();
    tokio::spawn(follow_control(proxy.clone()));
    tokio::spawn(activity::report(proxy.clone()));
    let core = |_| {
        Arc::new(Core {
            proxy: proxy.clone(),
            pool: Default::default(),
            workers: Workers::new(&proxy.node),
            serving: 0.into(),
        })
    };
    let cores: Vec<_> = (0..threads.get()).map(core).collect();
    let (stop, succeeded) = (CancellationToken::new(), background.block_on(handover::offer(&dir, offered))?);
    tokio::spawn(leave(proxy, cores.clone(), readiness.clone(), succeeded, stop.clone())?);
    drop(entered);

    let mut server = Server::new_with_opt_and_conf(None, ServerConf { work_stealing: false, ..ServerConf::default() });
    for core in cores {
        let listeners = listeners.iter().map(|(listener, tls)| Ok((listener.try_clone()?, tls.clone())));
        server.add_service(CoreService { core, listeners: listeners.collect::<Result<_>>()? });
    }
    drop(listeners);
    readiness.set(true);
    listening.announce();
    predecessor.into_iter().for_each(Predecessor::dismiss);
    server.run(RunArgs { shutdown_signal: Box::new(Stop(stop)) });
    background.shutdown_background();
    Ok(())
}

/// Cancels `stop` when it is time to exit: at once on SIGINT or on a second signal, and otherwise when all is finished.
fn leave(
    proxy: Arc<Proxy>,
    cores: Vec<Arc<Core>>,
    readiness: Readiness,
    succeeded: impl Future<Output = ()>,
    stop: CancellationToken,
) -> Result<impl Future<Output = ()>> {
    let (told, mut interrupt) = (listen::told_to_stop()?, signal(SignalKind::interrupt())?);
    Ok(async move {
        let _stops = stop.drop_guard();
        let leaving = async {
            let is_succeeded = tokio::select! { () = told => false, () = succeeded => true };
            let finishing = async {
                if is_succeeded {
                    readiness.close()
                } else {
                    proxy.withdraw(&readiness).await
                }
                proxy.finish(&cores).await;
            };
            // A service manager that stops the successor signals this one too, and that is its first.
            match listen::told_to_stop() {
                Ok(again) if !is_succeeded => tokio::select! { () = finishing => {} () = again => {} },
                _ => finishing.await,
            }
        };
        tokio::select! { biased; _ = interrupt.recv() => {} () = leaving => {} }
    })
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
