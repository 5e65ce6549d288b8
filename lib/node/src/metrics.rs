//! The metrics that more than one part has. No label holds a sandbox id or anything that a client chose.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use hatchway_api::operator::Quantiles;
use hatchway_policy::{Rejection, SandboxId, Time};
use hatchway_tunnel::Broken;
use prometheus::core::Collector;
use prometheus::*;

use crate::per_thread::{self, HotCounter};

/// In seconds.
pub const BUCKETS: &[f64] = &[
    0.000_025, 0.000_05, 0.000_1, 0.000_25, 0.000_5, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5,
    5.0, 10.0, 30.0, 60.0,
];

/// Defines metrics that register themselves when first used.
#[macro_export]
macro_rules! metrics {
    ($($visibility:vis $name:ident: $kind:ty = $register:expr;)+) => {
        $($visibility static $name: std::sync::LazyLock<$kind> =
            std::sync::LazyLock::new(|| $register.expect("a metric is defined once"));)+
    };
}

metrics! {
    STAGES: HistogramVec = register_histogram_vec!(
        "hatchway_stage_duration_seconds", "Time spent in each stage of a request.", &["stage"], BUCKETS.to_vec()
    );
    ADMISSIONS: IntCounterVec = register_int_counter_vec!(
        "hatchway_admissions_total", "Verdicts at each checkpoint.", &["checkpoint", "verdict", "reason"]
    );
    CERTIFICATE_EXPIRY: IntGaugeVec = register_int_gauge_vec!(
        "hatchway_certificate_expiry_timestamp_seconds", "When each certificate in use expires.", &["certificate"]
    );
    BYTES: IntCounterVec = register_int_counter_vec!(
        "hatchway_bytes_total", "Bytes carried in tunnels, to sandboxes (in) and from them (out).", &["direction"]
    );
    REFUSED_UPDATES: IntCounterVec = register_int_counter_vec!(
        "hatchway_updates_refused_total", "Updates that were refused, so that the last good one serves.", &["what"]
    );
    LIMITS: IntCounterVec = register_int_counter_vec!(
        "hatchway_limits_reached_total", "What was refused, ended or slowed at each limit.", &["limit"]
    );
    pub TUNNELS_OPEN: IntGauge = register_int_gauge!("hatchway_tunnels_open", "Tunnels open now, idle ones included.");
    pub BUNDLE_SERIAL: IntGauge = register_int_gauge!("hatchway_key_bundle_serial", "The key bundle in use.");
    pub(crate) FEED_LAG: Gauge = register_gauge!(
        "hatchway_feed_lag_seconds", "How long the last change took to arrive from control."
    );
    pub(crate) FEED_HEARD: IntGauge = register_int_gauge!(
        "hatchway_feed_heard_timestamp_seconds", "When control last answered on the feed."
    );
    pub(crate) CLOCK_OFFSET: Gauge = register_gauge!("hatchway_clock_offset_seconds", "This clock less control's.");
    pub(crate) LOG_LINES_DROPPED: IntCounter = register_int_counter!(
        "hatchway_log_lines_dropped_total", "Log lines left out by the rate limit."
    );
}

/// Look it up once, and keep it.
pub fn stage(stage: &str) -> Histogram {
    STAGES.with_label_values(&[stage])
}

pub fn refused_updates(what: &str) -> IntCounter {
    REFUSED_UPDATES.with_label_values(&[what])
}

pub fn limit_reached(limit: &'static str) {
    LIMITS.with_label_values(&[limit]).inc();
}

/// Counts and logs it, if a stream was reset for want of memory.
pub fn note_overdraft(broken: &Broken, sandbox: &SandboxId) {
    if let Broken::Overdrawn(overdrawn) = broken {
        limit_reached(overdrawn.limit());
        crate::limited!(warn, %sandbox, limit = overdrawn.limit(), "reset a stream");
    }
}

pub fn set_certificate_expiry(certificate: &str, expires: Time) {
    CERTIFICATE_EXPIRY.with_label_values(&[certificate]).set(expires.secs() as i64);
}

/// Counts the verdicts of one checkpoint.
pub struct Checkpoint {
    name: &'static str,
    admitted: HotCounter,
}

impl Checkpoint {
    pub fn new(name: &'static str) -> Self {
        Self { name, admitted: ADMISSIONS.with_label_values(&[name, "admit", "none"]).into() }
    }

    pub fn admitted(&self) {
        self.admitted.add(1);
    }

    pub fn rejected(&self, rejection: Rejection) {
        self.refused(rejection.verdict(), rejection.reason());
    }

    pub fn refused(&self, verdict: &'static str, reason: &'static str) {
        ADMISSIONS.with_label_values(&[self.name, verdict, reason]).inc();
    }
}

/// Adds what one stream has carried to `hatchway_bytes_total`.
#[derive(Debug, Default)]
pub struct ByteMeter {
    counted: (u64, u64),
}

impl ByteMeter {
    pub fn register() {
        LazyLock::force(&DIRECTIONS);
    }

    /// Takes the stream's totals, to the sandbox and from it. True if either has grown.
    pub fn update(&mut self, (sent, taken): (u64, u64)) -> bool {
        let (was_sent, was_taken) = std::mem::replace(&mut self.counted, (sent, taken));
        for (counter, more) in DIRECTIONS.iter().zip([sent - was_sent, taken - was_taken]) {
            if more > 0 {
                counter.add(more);
            }
        }
        (was_sent, was_taken) != (sent, taken)
    }
}

static DIRECTIONS: LazyLock<[HotCounter; 2]> =
    LazyLock::new(|| ["in", "out"].map(|way| BYTES.with_label_values(&[way]).into()));

/// Each stage that has been measured, interpolated within buckets as Prometheus does it.
pub(crate) fn stage_quantiles() -> BTreeMap<String, Quantiles> {
    per_thread::add_up();
    let families = STAGES.collect();
    let stages = families.iter().flat_map(|family| family.get_metric()).filter_map(|metric| {
        let histogram = metric.get_histogram();
        let count = histogram.get_sample_count();
        let quantile = |share: f64| {
            let rank = share * count as f64;
            let (mut lower, mut below) = (0.0, 0.0);
            for bucket in histogram.get_bucket() {
                let (upper, within) = (bucket.upper_bound(), bucket.cumulative_count() as f64);
                if within >= rank {
                    return lower + (upper - lower) * (rank - below) / (within - below);
                }
                (lower, below) = (upper, within);
            }
            lower
        };
        let stage = metric.get_label().first()?.value().to_owned();
        (count > 0).then(|| (stage, Quantiles { count, p50_seconds: quantile(0.5), p99_seconds: quantile(0.99) }))
    });
    stages.collect()
}
