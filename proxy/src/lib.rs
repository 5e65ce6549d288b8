//! The L7 ingress. It checks every request, and then sends it down a tunnel to the selected execution.
//!
//! Start at `dispatch`, the path of a request. `grants` and `sandboxes` are what it is checked against, and are shared
//! by the whole process. `pool` and `workers` are each core's own. `journey` is all that happens when there is no
//! tunnel at hand, and `tether` watches over a stream for as long as it is open.

mod accept;
mod activity;
mod balancer;
mod body;
mod browser;
mod caller;
mod certificate;
mod client_io;
mod conduct;
mod credential;
mod decode;
mod dispatch;
mod errand;
mod exchange;
mod forward;
mod frames;
mod grants;
mod h2c;
mod handover;
mod hold;
mod inflow;
mod journey;
mod leaving;
mod lifecycle;
mod metrics;
mod pipe;
mod pool;
mod reattach;
mod receipt;
mod refusal;
mod renewal;
mod rewrite;
mod sandboxes;
mod server;
mod switch;
mod target;
mod tether;
mod upgrade;
mod upload;
mod visit;
mod workers;

use std::collections::HashMap;
use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use hatchway_node::crowd::Crowd;
use hatchway_node::memory::{MemorySettings, Tenants};
use hatchway_node::settings::duration;
use hatchway_node::{Node, ReceiverSettings};
use hatchway_policy::Time;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

pub use server::run;

/// What reads bytes that a client or an app chose, for the fuzz targets.
#[doc(hidden)]
pub mod parsers {
    pub use crate::credential::Credential;
    pub use crate::decode::{Arrivals, Decoder};
    pub use crate::frames::Scanner;
    pub use crate::rewrite::Onward;
    pub use crate::target::{Target, host};
    pub use crate::visit::Client;
}

#[derive(Debug, Clone, clap::Args)]
pub struct Settings {
    #[command(flatten)]
    pub receiver: ReceiverSettings,
    /// Sandboxes are reached at <port>-<id>.<DOMAIN>
    #[arg(long, value_parser = target::parse_domain)]
    pub domain: String,
    /// The port that clients reach HTTPS on, if a load balancer or a firewall changes it [default: that of --https]
    #[arg(long, value_name = "N")]
    pub public_port: Option<u16>,
    /// A load balancer's address or network. Only its X-Forwarded-* and Forwarded are believed
    #[arg(long = "load-balancer", value_name = "CIDR", value_delimiter = ',', value_parser = visit::parse_network)]
    pub load_balancers: Vec<ipnet::IpNet>,
    /// Load balancers begin each connection with a PROXY header, of version 1 or 2
    #[arg(long, requires = "load_balancers")]
    pub proxy_protocol: bool,
    /// Take the listeners of the proxy that is running in the state directory, if one is. It finishes its streams
    #[arg(long)]
    pub take_over: bool,
    /// After SIGTERM, how long it goes on accepting while /readyz fails
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = duration)]
    pub shutdown_delay: Duration,
    /// Once it has stopped accepting, how long it may take to finish its requests and streams
    #[arg(long, value_name = "TIME", default_value = "10m", value_parser = duration)]
    pub shutdown_deadline: Duration,
    /// Where HTTPS is served
    #[arg(long, value_name = "ADDR", default_value = "0.0.0.0:443")]
    pub https: SocketAddr,
    /// Also serve plain HTTP here, for loopback or for a load balancer that ends TLS
    #[arg(long, value_name = "ADDR")]
    pub http: Option<SocketAddr>,
    /// The public certificate and its chain, in PEM. Read again when it changes
    #[arg(long, value_name = "FILE")]
    pub cert_file: PathBuf,
    /// The public certificate's private key, in PEM
    #[arg(long, value_name = "FILE")]
    pub key_file: PathBuf,
    /// How many threads serve requests [default: one for each core]
    #[arg(long, value_name = "N")]
    pub threads: Option<NonZeroUsize>,
    /// Log each request, with its sandbox and its token's id
    #[arg(long)]
    pub access_log: bool,
    /// The largest head of a request or a response
    #[arg(long, value_name = "BYTES", default_value_t = 64 * 1024)]
    #[arg(value_parser = clap::value_parser!(u32).range(8192..=1 << 20))]
    pub max_head: u32,
    /// How long a request's head may take to arrive
    #[arg(long, value_name = "TIME", default_value = "10s", value_parser = duration)]
    pub head_timeout: Duration,
    /// How long a request's body may take to bring each KiB, if it has stated its length
    #[arg(long, value_name = "TIME", default_value = "60s", value_parser = duration)]
    pub body_timeout: Duration,
    /// How long an app may take to begin its response, once it has the whole request
    #[arg(long, value_name = "TIME", default_value = "10m", value_parser = duration)]
    pub response_timeout: Duration,
    /// How long a client's connection is kept with no request on it. Keep it above a load balancer's
    #[arg(long, value_name = "TIME", default_value = "11m", value_parser = duration)]
    pub keep_alive: Duration,
    /// How long a request waits for a sandbox that is moving, starting or being woken
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = duration)]
    pub hold: Duration,
    /// The most new requests that are held for one sandbox
    #[arg(long, value_name = "N", default_value_t = 1024)]
    pub max_held: usize,
    /// The most grants that are cached: one for each credential, port and protocol in use
    #[arg(long, value_name = "N", default_value_t = 1_000_000)]
    pub max_grants: usize,
    /// The most connections from clients. Fewer if the limit on descriptors demands it
    #[arg(long, value_name = "N", default_value_t = 1_000_000)]
    pub max_connections: usize,
    /// The most connections from one IPv4 address or IPv6 /64, other than a load balancer's
    #[arg(long, value_name = "N", default_value_t = 65_536)]
    pub max_connections_per_address: usize,
    /// The most requests at once on one HTTP/2 connection
    #[arg(long, value_name = "N", default_value_t = 1024, value_parser = clap::value_parser!(u32).range(1..))]
    pub max_streams: u32,
    #[command(flatten)]
    pub memory: MemorySettings,
}

/// What all cores share.
struct Proxy {
    settings: Settings,
    node: Arc<Node>,
    /// Where calls to control are made from, so that they never compete with requests.
    background: tokio::runtime::Handle,
    crowd: Arc<Crowd>,
    addresses: conduct::Addresses,
    tenants: Tenants,
    grants: grants::Grants,
    sandboxes: sandboxes::Sandboxes,
    lifecycle: lifecycle::Lifecycle,
    /// Workers that said they are being restarted, and until when they are waited for.
    restarting: Mutex<HashMap<u64, Time>>,
    /// Cancelled to stop accepting.
    closed: CancellationToken,
    /// The same, for each request to read with no lock.
    leaving: AtomicBool,
}

/// One thread's connections and tunnels.
struct Core {
    proxy: Arc<Proxy>,
    pool: pool::Pool,
    workers: workers::Workers,
    /// Requests whose responses have not ended.
    serving: AtomicUsize,
}
