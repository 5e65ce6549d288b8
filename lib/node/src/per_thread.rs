//! Metrics that every request touches. Each thread counts by itself, so that cores do not take cache lines from one
//! another, and the counts are added up before they are read.

use parking_lot::Mutex;
use prometheus::local::{LocalHistogram, LocalIntCounter};
use prometheus::{Histogram, IntCounter};
use thread_local::ThreadLocal;

static ALL: Mutex<Vec<&'static (dyn Fn() + Sync)>> = Mutex::new(Vec::new());

/// Lives as long as the process, as a metric does.
pub struct PerThread<Shared, Own: Send + 'static> {
    shared: Shared,
    own: &'static ThreadLocal<Apart<Own>>,
}

pub type HotHistogram = PerThread<Histogram, LocalHistogram>;
pub type HotCounter = PerThread<IntCounter, LocalIntCounter>;

#[repr(align(128))]
struct Apart<T>(Mutex<T>);

impl<Shared, Own: Send> PerThread<Shared, Own> {
    fn new(shared: Shared, flush: fn(&Own)) -> Self {
        let own: &ThreadLocal<Apart<Own>> = Box::leak(Box::default());
        ALL.lock().push(Box::leak(Box::new(move || own.iter().for_each(|each| flush(&each.0.lock())))));
        Self { shared, own }
    }
}

impl From<Histogram> for HotHistogram {
    fn from(shared: Histogram) -> Self {
        Self::new(shared, LocalHistogram::flush)
    }
}

impl From<IntCounter> for HotCounter {
    fn from(shared: IntCounter) -> Self {
        Self::new(shared, LocalIntCounter::flush)
    }
}

impl HotHistogram {
    pub fn observe(&self, span: std::time::Duration) {
        self.own.get_or(|| Apart(self.shared.local().into())).0.lock().observe(span.as_secs_f64());
    }
}

impl HotCounter {
    pub fn add(&self, more: u64) {
        self.own.get_or(|| Apart(self.shared.local().into())).0.lock().inc_by(more);
    }
}

pub(crate) fn add_up() {
    ALL.lock().iter().for_each(|flush| flush());
}
