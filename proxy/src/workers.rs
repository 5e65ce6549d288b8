//! One core's connections to workers, and what each worker says of the executions on them.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::{Result, bail};
use hatchway_api::now;
use hatchway_api::peer::{Peer, ReceiverRole};
use hatchway_node::Node;
use hatchway_node::metrics::TUNNELS_OPEN;
use hatchway_policy::SandboxId;
use hatchway_policy::route::Placement;
use hatchway_tunnel::connection::{self, Pings};
use hatchway_tunnel::open::{Caller, Drain, News, Notice, ProxyCall};
use hatchway_tunnel::read_ahead::ReadAhead;
use hatchway_tunnel::signal::{Listener, Signal};
use hatchway_tunnel::socket::Socket;
use hatchway_tunnel::{MAX_TUNNELS, TLS_BUFFER};
use parking_lot::Mutex;
use rustls::pki_types::ServerName;
use tokio::net::TcpStream;
use tokio::time::{Instant, sleep, timeout};
use tokio_rustls::TlsConnector;

use crate::Proxy;
use crate::metrics::Counted;

const CONNECT_LIMIT: Duration = Duration::from_secs(3);
const UNUSED_AFTER: Duration = Duration::from_secs(300);

pub struct Workers {
    tls: TlsConnector,
    /// By the worker's certificate and address.
    dials: Mutex<HashMap<(u64, String), SharedDial>>,
}

/// Locked while it is dialled, so that opens share the dial.
type SharedDial = Arc<tokio::sync::Mutex<Dial>>;

#[derive(Default)]
struct Dial {
    connections: Vec<Arc<Connection>>,
    failed: Option<Instant>,
}

impl Workers {
    pub fn new(node: &Node) -> Self {
        Self { tls: TlsConnector::from(Arc::new(node.client_config())), dials: Mutex::default() }
    }

    /// A place for one tunnel to the execution, on a connection with room.
    pub async fn seat(&self, proxy: &Arc<Proxy>, placement: &Placement) -> Result<Seat> {
        let asked = Instant::now();
        let dial = self.dials.lock().entry((placement.receiver, placement.address.clone())).or_default().clone();
        let mut dial = dial.lock().await;
        dial.connections.retain(|connection| connection.is_usable());
        if let Some(connection) = dial.connections.iter().find(|connection| connection.tunnels() < MAX_TUNNELS) {
            return Ok(connection.seat(placement));
        }
        if dial.failed.is_some_and(|failed| failed >= asked) {
            bail!("a connection has just failed");
        }
        self.dials.lock().retain(|_, other| {
            let in_use = |other: &Dial| other.connections.iter().any(|connection| connection.is_usable());
            Arc::strong_count(other) > 1 || other.try_lock().is_ok_and(|other| in_use(&other))
        });
        let connected =
            timeout(CONNECT_LIMIT, self.connect(proxy, placement)).await.unwrap_or_else(|late| Err(late.into()));
        let connection = connected.inspect_err(|error| {
            dial.failed = Some(Instant::now());
            hatchway_node::limited!(warn, worker = %placement.execution.worker, %error, "cannot connect to a worker");
        })?;
        dial.connections.push(connection.clone());
        Ok(connection.seat(placement))
    }

    /// The address only locates: what answers must hold the certificate that the route names.
    async fn connect(&self, proxy: &Arc<Proxy>, placement: &Placement) -> Result<Arc<Connection>> {
        let worker =
            Peer { id: placement.receiver, name: placement.execution.worker.clone(), role: ReceiverRole::Netgtw };
        let socket = Socket::trunk(TcpStream::connect(&placement.address).await?)?;
        let mut stream = self.tls.connect(ServerName::try_from(worker.dns_name())?, ReadAhead::new(socket)).await?;
        stream.get_mut().1.set_buffer_limit(Some(TLS_BUFFER));
        let (caller, frames) = connection::connect(stream, Pings::Often);
        let (lanes, seats, used, spent) = Default::default();
        let connection = Arc::new(Connection { caller, lanes, seats, used, spent });
        let mut frames = tokio::spawn(frames);
        let (proxy, tended) = (proxy.clone(), connection.clone());
        tokio::spawn(async move {
            tokio::select! {
                _ = &mut frames => {}
                () = tended.take_notices(&proxy, worker.id) => {}
                () = tended.unused() => {}
            }
            tended.spent.store(true, Ordering::Relaxed);
            frames.abort();
        });
        Ok(connection)
    }
}

struct Connection {
    caller: Caller,
    lanes: Mutex<HashMap<(SandboxId, u64), Weak<Lane>>>,
    /// Has one clone for each tunnel.
    seats: Arc<()>,
    used: AtomicBool,
    spent: AtomicBool,
}

impl Connection {
    fn is_usable(&self) -> bool {
        !self.spent.load(Ordering::Relaxed)
    }

    fn tunnels(&self) -> usize {
        Arc::strong_count(&self.seats) - 1
    }

    fn seat(self: &Arc<Self>, placement: &Placement) -> Seat {
        self.used.store(true, Ordering::Relaxed);
        let key = (placement.execution.sandbox.id.clone(), placement.execution.generation);
        let mut lanes = self.lanes.lock();
        let lane = lanes.get(&key).and_then(Weak::upgrade).unwrap_or_else(|| {
            let (connection, heard, signal) = (self.clone(), Mutex::default(), Arc::default());
            let lane = Arc::new(Lane { connection, key: key.clone(), heard, signal });
            lanes.insert(key, Arc::downgrade(&lane));
            lane
        });
        Seat { listener: lane.signal.listen(), lane, _seat: self.seats.clone(), _open: Counted::new(&TUNNELS_OPEN) }
    }

    /// Ends when no more can be had. Tunnels must not go on without them.
    async fn take_notices(self: &Arc<Self>, proxy: &Proxy, worker: u64) {
        while let Ok(notices) = self.caller.ask::<Vec<Notice>>(&ProxyCall::Notices).await {
            for Notice { sandbox, generation, news } in notices {
                let key = (sandbox, generation);
                let lane = self.lanes.lock().get(&key).and_then(Weak::upgrade);
                if let News::Drain(Drain { restart: true, hold, .. }) = news {
                    proxy.expect_restart(worker, hold);
                }
                match (lane, news) {
                    (Some(lane), news) => lane.hear(news),
                    (None, News::Drain(_)) => self.confirm_drain(key),
                    (None, News::Attempt(_)) => {}
                }
            }
        }
    }

    fn confirm_drain(&self, (sandbox, generation): (SandboxId, u64)) {
        let caller = self.caller.clone();
        // Lanes are also dropped with their runtime, at exit.
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn(async move { caller.ask::<()>(&ProxyCall::Parked { sandbox, generation }).await });
        }
    }

    async fn unused(&self) {
        while self.used.swap(false, Ordering::Relaxed) || self.tunnels() > 0 {
            sleep(UNUSED_AFTER).await;
        }
    }
}

impl Proxy {
    pub fn expect_restart(&self, worker: u64, within: Duration) {
        let mut restarting = self.restarting.lock();
        restarting.retain(|_, until| now() < *until);
        restarting.insert(worker, now() + within);
    }

    pub fn is_restarting(&self, worker: u64) -> bool {
        self.restarting.lock().get(&worker).is_some_and(|until| now() < *until)
    }
}

/// The tunnels on one connection to one generation of a sandbox. When the last has gone, its drain is confirmed.
struct Lane {
    connection: Arc<Connection>,
    key: (SandboxId, u64),
    heard: Mutex<Heard>,
    signal: Arc<Signal>,
}

#[derive(Debug, Default, Clone, Copy)]
pub struct Heard {
    /// And when its grace ends.
    pub drain: Option<(Drain, Instant)>,
    pub attempt: Option<u32>,
}

impl Lane {
    fn hear(&self, news: News) {
        match news {
            News::Drain(drain) => self.heard.lock().drain = Some((drain, Instant::now() + drain.grace)),
            News::Attempt(attempt) => self.heard.lock().attempt = Some(attempt),
        }
        self.signal.raise();
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        self.connection.lanes.lock().remove(&self.key);
        if self.heard.get_mut().drain.is_some() {
            self.connection.confirm_drain(self.key.clone());
        }
    }
}

/// Held from before a tunnel is asked for until it has gone.
pub struct Seat {
    lane: Arc<Lane>,
    listener: Listener,
    _seat: Arc<()>,
    _open: Counted,
}

impl Seat {
    pub fn caller(&self) -> &Caller {
        &self.lane.connection.caller
    }

    /// Its connection takes no new tunnel.
    pub fn give_up_connection(&self) {
        self.lane.connection.spent.store(true, Ordering::Relaxed);
    }

    /// On the first call, and whenever there is more.
    pub fn news(&mut self, cx: &std::task::Context<'_>) -> Option<Heard> {
        self.listener.raised(cx).then(|| *self.lane.heard.lock())
    }
}
