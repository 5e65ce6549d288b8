//! Keeps a server's connections within its limits, in such a way that those who fill it are the ones who lose.
//!
//! A connection is a *stranger* until it has shown a good credential, and *known* from then on. A newcomer always gets
//! in, in place of the oldest stranger if need be. Known connections leave an eighth of the places to strangers. Past
//! that, one more becomes known only in place of one that is idle.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::net::{IpAddr, Ipv6Addr};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use nix::sys::resource::{Resource, getrlimit};
use parking_lot::Mutex;
use tokio::task::AbortHandle;
use tokio::time::Instant;

use crate::metrics;

/// How many idle connections are compared to find one that has long been so, and how many are looked at to find those.
const SAMPLE: usize = 64;
const MOST_LOOKED_AT: usize = 8192;

pub struct Crowd {
    all: Limit,
    each_address: Limit,
    started: Instant,
    rooms: Mutex<Rooms>,
}

#[derive(Clone, Copy)]
struct Limit {
    name: &'static str,
    most: usize,
    most_strangers: usize,
}

#[derive(Default)]
struct Rooms {
    all: Room,
    by_address: HashMap<IpAddr, Room>,
    visitors: HashMap<u64, Visitor>,
    next: u64,
}

/// Each by its number, so the oldest is first.
#[derive(Default)]
struct Room {
    strangers: BTreeSet<u64>,
    known: BTreeMap<u64, Arc<Use>>,
    sampled_to: u64,
}

#[derive(Default)]
struct Visitor {
    address: Option<IpAddr>,
    task: Option<AbortHandle>,
}

#[derive(Default)]
struct Use {
    begun: AtomicU64,
    ended: AtomicU64,
    /// When the last request began, in microseconds.
    last: AtomicU64,
}

/// The limit that left no room.
#[derive(Debug, Clone, Copy)]
pub struct Full(pub &'static str);

impl Crowd {
    /// Whatever is asked for, an eighth of the descriptors and 64 more are kept for other uses.
    pub fn new(most: usize, most_from_one_address: usize, most_strangers: usize) -> Arc<Self> {
        let descriptors = getrlimit(Resource::RLIMIT_NOFILE).map_or(1024, |(soft, _)| soft as usize);
        let most = most.min((descriptors - descriptors / 8).saturating_sub(64)).max(8);
        let all = Limit { name: "max_connections", most, most_strangers };
        let each_address = Limit { name: "max_connections_per_address", most: most_from_one_address.max(8), ..all };
        Arc::new(Self { all, each_address, started: Instant::now(), rooms: Mutex::default() })
    }

    pub fn most_known(&self) -> usize {
        self.all.most_known()
    }

    /// Serves a new connection in a task, which is aborted if it must make room.
    pub fn spawn<F: Future<Output = ()> + Send + 'static>(self: &Arc<Self>, serve: impl FnOnce(Place) -> F) {
        let mut rooms = self.rooms.lock();
        let (number, crowded_out) = (rooms.next, rooms.all.crowded_out(self.all));
        rooms.evict(crowded_out, self.all);
        rooms.next += 1;
        rooms.all.strangers.insert(number);
        rooms.visitors.insert(number, Visitor::default());
        drop(rooms);
        let task =
            tokio::spawn(serve(Place { crowd: self.clone(), number, is_known: false.into(), used: Arc::default() }));
        match self.rooms.lock().visitors.get_mut(&number) {
            Some(visitor) => visitor.task = Some(task.abort_handle()),
            None => task.abort(),
        }
    }
}

impl Limit {
    fn most_known(self) -> usize {
        self.most - self.most / 8
    }
}

impl Room {
    /// Who must go, for one more to come.
    fn crowded_out(&self, limit: Limit) -> Option<u64> {
        let is_full = self.strangers.len() >= limit.most_strangers.min(limit.most.saturating_sub(self.known.len()));
        self.strangers.first().copied().filter(|_| is_full)
    }

    /// Who must go, for one more to be known.
    fn displaced(&mut self, limit: Limit) -> Result<Option<u64>, Full> {
        if self.known.len() < limit.most_known() {
            return Ok(None);
        }
        let sample =
            self.known.range(self.sampled_to..).chain(self.known.range(..self.sampled_to)).take(MOST_LOOKED_AT);
        let idle =
            sample.inspect(|(number, _)| self.sampled_to = **number + 1).filter(|(_, used)| used.at_rest().is_some());
        idle.take(SAMPLE)
            .min_by_key(|(_, used)| used.last.load(Relaxed))
            .map(|(number, _)| Some(*number))
            .ok_or(Full(limit.name))
    }

    /// True if it is then empty.
    fn remove(&mut self, number: u64) -> bool {
        self.strangers.remove(&number);
        self.known.remove(&number);
        self.strangers.is_empty() && self.known.is_empty()
    }

    fn make_known(&mut self, number: u64, used: &Arc<Use>) {
        self.strangers.remove(&number);
        self.known.insert(number, used.clone());
    }
}

impl Rooms {
    fn evict(&mut self, number: Option<u64>, limit: Limit) {
        let Some(visitor) = number.and_then(|number| self.remove(number)) else { return };
        visitor.task.inspect(AbortHandle::abort);
        metrics::limit_reached(limit.name);
        crate::limited!(info, limit = limit.name, "closed a connection to make room");
    }

    fn remove(&mut self, number: u64) -> Option<Visitor> {
        let visitor = self.visitors.remove(&number)?;
        self.all.remove(number);
        if let Some(address) = visitor.address
            && self.by_address.get_mut(&address).is_some_and(|room| room.remove(number))
        {
            self.by_address.remove(&address);
        }
        Some(visitor)
    }
}

impl Use {
    fn at_rest(&self) -> Option<u64> {
        Some(self.ended.load(Relaxed)).filter(|ended| *ended == self.begun.load(Relaxed))
    }
}

/// One connection's, for as long as it is open.
pub struct Place {
    crowd: Arc<Crowd>,
    number: u64,
    is_known: AtomicBool,
    used: Arc<Use>,
}

impl Place {
    /// Counts a stranger under its address too.
    pub fn comes_from(&self, address: IpAddr) {
        let (mut rooms, address, limit) = (self.crowd.rooms.lock(), network(address), self.crowd.each_address);
        let Some(visitor) = rooms.visitors.get_mut(&self.number) else { return };
        visitor.address = Some(address);
        let room = rooms.by_address.entry(address).or_default();
        let crowded_out = room.crowded_out(limit);
        room.strangers.insert(self.number);
        rooms.evict(crowded_out, limit);
    }

    /// For a connection that has shown a good credential.
    pub fn make_known(&self) -> Result<(), Full> {
        if self.is_known.load(Relaxed) {
            return Ok(());
        }
        let (crowd, mut rooms) = (&self.crowd, self.crowd.rooms.lock());
        let address = rooms.visitors.get(&self.number).ok_or(Full(crowd.all.name))?.address;
        if let Some(room) = address.and_then(|address| rooms.by_address.get_mut(&address)) {
            let displaced = room.displaced(crowd.each_address)?;
            rooms.evict(displaced, crowd.each_address);
        }
        let displaced = rooms.all.displaced(crowd.all)?;
        rooms.evict(displaced, crowd.all);
        rooms.all.make_known(self.number, &self.used);
        if let Some(room) = address.and_then(|address| rooms.by_address.get_mut(&address)) {
            room.make_known(self.number, &self.used);
        }
        self.is_known.store(true, Relaxed);
        Ok(())
    }

    /// It is not idle until as many have ended. Gives how many were under way already.
    pub fn begin(&self, now: Instant) -> u64 {
        self.used.last.store(now.duration_since(self.crowd.started).as_micros() as u64, Relaxed);
        self.used.begun.fetch_add(1, Relaxed).saturating_sub(self.used.ended.load(Relaxed))
    }

    /// From here on it is never given up for being idle.
    pub fn keep(&self) {
        self.used.begun.fetch_add(1, Relaxed);
    }

    pub fn end(&self) {
        self.used.ended.fetch_add(1, Relaxed);
    }

    /// How many requests it has made, if all have ended.
    pub fn at_rest(&self) -> Option<u64> {
        self.used.at_rest()
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.crowd.rooms.lock().remove(self.number);
    }
}

/// What counts as one address. One IPv6 host has a whole /64 to choose from.
pub fn network(address: IpAddr) -> IpAddr {
    match address.to_canonical() {
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
        address => address,
    }
}
