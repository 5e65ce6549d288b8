//! Logs, and the listener for `/metrics`, `/healthz` and `/readyz`.

use std::net::TcpListener;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use axum::Router;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::routing::get;
use governor::{DefaultDirectRateLimiter, Quota, RateLimiter};
use prometheus::{TEXT_FORMAT, TextEncoder};
use tokio_util::sync::CancellationToken;
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::metrics;

/// One JSON object a line, on standard error. Libraries' own logs stay off, since some quote headers.
pub fn start_logging() {
    let lines = tracing_subscriber::fmt::layer().json().flatten_event(true).with_span_list(false);
    let ours = Targets::new().with_targets(["hatchway", "audit", "access"].map(|target| (target, Level::INFO)));
    tracing_subscriber::registry().with(lines.with_writer(std::io::stderr)).with(ours).init();
}

/// Logs at most 50 lines a second from one place in the code, after a burst of 500, and counts the rest.
#[macro_export]
macro_rules! limited {
    ($level:ident, $($line:tt)+) => {{
        static LIMIT: std::sync::LazyLock<$crate::telemetry::LogLimit> = std::sync::LazyLock::new(Default::default);
        if LIMIT.allows() {
            tracing::$level!($($line)+);
        }
    }};
}

pub struct LogLimit(DefaultDirectRateLimiter);

impl Default for LogLimit {
    fn default() -> Self {
        let quota = Quota::per_second(const { NonZeroU32::new(50).unwrap() });
        Self(RateLimiter::direct(quota.allow_burst(const { NonZeroU32::new(500).unwrap() })))
    }
}

impl LogLimit {
    pub fn allows(&self) -> bool {
        self.0.check().inspect_err(|_| metrics::LOG_LINES_DROPPED.inc()).is_ok()
    }
}

/// What `/readyz` answers.
#[derive(Debug, Default, Clone)]
pub struct Readiness {
    ready: Arc<AtomicBool>,
    closed: CancellationToken,
}

impl Readiness {
    pub fn set(&self, ready: bool) {
        self.ready.store(ready, Ordering::Relaxed);
    }

    /// Leaves the listener to a successor that has it too.
    pub fn close(&self) {
        self.closed.cancel();
    }
}

/// Serves until the runtime ends.
pub fn serve(listener: TcpListener) -> Result<Readiness> {
    serve_as(listener, Readiness::default())
}

pub fn serve_as(listener: TcpListener, readiness: Readiness) -> Result<Readiness> {
    std::sync::LazyLock::force(&metrics::LOG_LINES_DROPPED);
    let ready = readiness.ready.clone();
    let scrape = async || {
        crate::per_thread::add_up();
        let text = TextEncoder::new().encode_to_string(&prometheus::gather());
        text.map(|text| ([(CONTENT_TYPE, TEXT_FORMAT)], text)).map_err(|_| StatusCode::INTERNAL_SERVER_ERROR)
    };
    let readyz = move || {
        let ready = ready.load(Ordering::Relaxed);
        std::future::ready(if ready { Ok("ok\n") } else { Err((StatusCode::SERVICE_UNAVAILABLE, "not ready\n")) })
    };
    let routes =
        Router::new().route("/metrics", get(scrape)).route("/healthz", get("ok\n")).route("/readyz", get(readyz));
    tokio::spawn(
        axum::serve(tokio::net::TcpListener::from_std(listener)?, routes)
            .with_graceful_shutdown(readiness.closed.clone().cancelled_owned())
            .into_future(),
    );
    Ok(readiness)
}
