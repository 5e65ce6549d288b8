//! One client's connection: who it is, and how far it has got with its requests.

use std::net::IpAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use hatchway_api::headers;
use hatchway_node::crowd::{Full, Place};
use http::HeaderMap;
use ipnet::IpNet;
use tokio::time::Instant;

use crate::conduct::Conduct;
use crate::credential::LastCredential;
use crate::metrics::{CONNECTIONS, Counted};
use crate::{Core, h2c};

pub struct Visit {
    pub core: Arc<Core>,
    pub client: Client,
    pub place: Place,
    pub conduct: Conduct,
    pub h2c: h2c::Connections,
    pub unread: Unread,
    pub last_credential: LastCredential,
    /// Bytes have come since the last response, and have not made a whole head yet.
    pub in_head: AtomicBool,
    /// That head states its body's length in both ways.
    pub is_ambiguous: AtomicBool,
    /// A response has been asked of the proxy, and not all of it has been written.
    pub answering: AtomicBool,
    _open: Counted,
}

impl Visit {
    pub fn new(core: Arc<Core>, place: Place, address: IpAddr, is_plain: bool) -> Arc<Self> {
        let address = address.to_canonical();
        let is_load_balancer = core.proxy.settings.is_load_balancer(address);
        let is_local = address.is_loopback() && !is_load_balancer;
        let client = Client { address: address.to_string(), is_plain, is_load_balancer, is_local };
        let own_address = (!is_load_balancer).then_some(address).inspect(|address| place.comes_from(*address));
        let conduct = core.proxy.addresses.conduct(own_address);
        let (h2c, unread, last_credential, is_ambiguous, answering) = Default::default();
        let (in_head, _open) = (true.into(), Counted::new(&CONNECTIONS));
        Arc::new(Self {
            core,
            client,
            place,
            conduct,
            h2c,
            unread,
            last_credential,
            in_head,
            is_ambiguous,
            answering,
            _open,
        })
    }

    /// It has shown a good credential.
    pub fn vouch(&self) -> Result<(), Full> {
        self.conduct.vouch();
        self.place.make_known()
    }

    pub fn serve(self: &Arc<Self>, now: Instant) -> Serving {
        self.place.begin(now);
        self.core.serving.fetch_add(1, Relaxed);
        self.in_head.store(false, Relaxed);
        self.answering.store(true, Relaxed);
        Serving { visit: self.clone(), is_fruitless: true }
    }
}

/// What a connection has sent while a body of its was stalled, and has not been taken as a body since. A frame that
/// waits keeps alive the whole buffer that it was read into, so this, and not the frames' own size, is what they hold.
#[derive(Default)]
pub struct Unread {
    stalled: AtomicUsize,
    bytes: AtomicUsize,
}

impl Unread {
    pub fn stall(&self, is_stalled: bool) {
        if is_stalled {
            self.stalled.fetch_add(1, Relaxed);
        } else if self.stalled.fetch_sub(1, Relaxed) == 1 {
            self.bytes.store(0, Relaxed);
        }
    }

    /// Gives the sum.
    pub fn read(&self, count: usize) -> usize {
        if self.stalled.load(Relaxed) == 0 { 0 } else { self.bytes.fetch_add(count, Relaxed) + count }
    }

    pub fn taken(&self, count: usize) {
        self.bytes.store(self.bytes.load(Relaxed).saturating_sub(count), Relaxed);
    }
}

/// Who is at the other end.
pub struct Client {
    pub address: String,
    /// Whether it came without TLS.
    pub is_plain: bool,
    pub is_load_balancer: bool,
    /// Whether it is a program on this machine.
    pub is_local: bool,
}

impl Client {
    /// The one that the request's sender used.
    pub fn scheme(&self, fields: &HeaderMap) -> &'static str {
        let is_told =
            self.is_load_balancer && fields.get(headers::FORWARDED_PROTO).is_some_and(|scheme| scheme == "https");
        if self.is_plain && !is_told { "http" } else { "https" }
    }
}

impl crate::Settings {
    pub(crate) fn is_load_balancer(&self, address: IpAddr) -> bool {
        self.load_balancers.iter().any(|network| network.contains(&address.to_canonical()))
    }
}

pub fn parse_network(text: &str) -> Result<IpNet, &'static str> {
    let text = text.trim();
    text.parse()
        .or_else(|_| text.parse::<IpAddr>().map(IpNet::from))
        .map_err(|_| "it is no address, and no network such as 10.0.0.0/8")
}

/// Held from a request's head to the end of its response.
pub struct Serving {
    pub visit: Arc<Visit>,
    /// True of one that is abandoned before its answer, or refused through its own fault.
    pub is_fruitless: bool,
}

impl Serving {
    pub fn core(&self) -> &Arc<Core> {
        &self.visit.core
    }
}

impl Drop for Serving {
    fn drop(&mut self) {
        let Visit { core, place, conduct, .. } = &*self.visit;
        place.end();
        core.serving.fetch_sub(1, Relaxed);
        if self.is_fruitless { conduct.strike() } else { conduct.forgive() }
    }
}
