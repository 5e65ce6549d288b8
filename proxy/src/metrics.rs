//! The proxy's own metrics. What a warm request touches is looked up once.

use std::sync::LazyLock;
use std::time::Duration;

use hatchway_api::Code;
use hatchway_node::metrics;
use hatchway_node::metrics::{BUCKETS, ByteMeter, Checkpoint, TUNNELS_OPEN, stage};
use hatchway_node::per_thread::HotHistogram;
use hatchway_policy::{Protocol, Purpose};
use prometheus::*;

metrics! {
    REQUESTS: HistogramVec = register_histogram_vec!(
        "hatchway_request_duration_seconds",
        "From a request's head to its response's head.",
        &["purpose", "protocol", "outcome"],
        BUCKETS.to_vec()
    );
    REPAIRS: IntCounterVec = register_int_counter_vec!(
        "hatchway_route_repairs_total", "Stale routes that a worker refused, by what came of the repair.", &["outcome"]
    );
    RESUMES: IntCounterVec = register_int_counter_vec!(
        "hatchway_tunnel_resumes_total", "Parked streams, by what became of them.", &["outcome"]
    );
    pub HELD: IntGauge = register_int_gauge!("hatchway_requests_held", "Requests waiting for a sandbox.");
    pub PARKED: IntGauge = register_int_gauge!("hatchway_streams_parked", "Streams waiting to be resumed.");
    pub CONNECTIONS: IntGauge = register_int_gauge!("hatchway_connections_open", "Clients' connections.");
    pub GRANTS: IntGauge = register_int_gauge!("hatchway_grants_cached", "Grants in the cache.");
}

pub struct Hot {
    pub checkpoint: Checkpoint,
    pub admit: HotHistogram,
    pub resolve: Histogram,
    pub hold: Histogram,
    pub tunnel_open: Histogram,
    pub first_byte: HotHistogram,
    http_answered: HotHistogram,
}

pub static HOT: LazyLock<Hot> = LazyLock::new(|| Hot {
    checkpoint: Checkpoint::new("proxy"),
    admit: stage("admit").into(),
    resolve: stage("resolve"),
    hold: stage("hold"),
    tunnel_open: stage("tunnel_open"),
    first_byte: stage("first_byte").into(),
    http_answered: REQUESTS.with_label_values(&["service-port", "http", "ok"]).into(),
});

/// So that a scrape shows each at zero before anything has happened.
pub fn register() {
    LazyLock::force(&HOT);
    ByteMeter::register();
    for gauge in [&HELD, &PARKED, &CONNECTIONS, &GRANTS, &TUNNELS_OPEN] {
        LazyLock::force(gauge);
    }
    for outcome in ["repaired", "failed"] {
        repairs(outcome);
    }
    for outcome in ["resumed", "no_match", "failed"] {
        resumes(outcome);
    }
}

pub fn repairs(outcome: &str) -> IntCounter {
    REPAIRS.with_label_values(&[outcome])
}

pub fn resumes(outcome: &str) -> IntCounter {
    RESUMES.with_label_values(&[outcome])
}

/// `purpose` is absent for a request that named no target. Any answer of the app's is the outcome `ok`.
pub fn observe_request(purpose: Option<Purpose>, refused: Option<Code>, took: Duration) {
    let (purpose, protocol) = match purpose {
        Some(Purpose::ServicePort { protocol: Protocol::Http, .. }) if refused.is_none() => {
            return HOT.http_answered.observe(took);
        }
        Some(Purpose::ServicePort { protocol, .. }) => ("service-port", protocol.as_str()),
        Some(Purpose::Control { .. }) => ("control", "http"),
        None => ("none", "http"),
    };
    REQUESTS.with_label_values(&[purpose, protocol, refused.map_or("ok", Code::as_str)]).observe(took.as_secs_f64());
}

/// Counts in a gauge for as long as it lives.
pub struct Counted(&'static IntGauge);

impl Counted {
    pub fn new(gauge: &'static IntGauge) -> Self {
        gauge.inc();
        Self(gauge)
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        self.0.dec();
    }
}
